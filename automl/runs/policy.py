"""policy.json: the choice for every slot, and which model it was made for."""

import json

from automl.runs.migrations import PolicySettings
from automl.runs.record import Part, Record
from automl.units import share_text

POLICY_FILE = "policy.json"
RATIOS_FILE = "ratios.txt"
DIALECTS_FOLDER = "dialects"


class Choice(Part):
    """One slot's part of a policy."""

    method: str
    slot: str
    value: int
    full: int
    """The value that would leave the slot's layers as they are."""
    layers: tuple[str, ...] = ()
    kept: tuple[int, ...] | None = None
    """The indices that stay, once a method has picked them."""

    def share_as_text(self) -> str:
        return share_text(self.value, self.full)


Policy = tuple[Choice, ...]


def values_of(policy: Policy) -> tuple[int, ...]:
    return tuple(choice.value for choice in policy)


def canonical_text(policy: Policy) -> str:
    """The text that stands for a policy in stored digests. It must never change."""
    choices = [
        f"Choice(method={c.method!r}, slot={c.slot!r}, value={c.value!r}, full={c.full!r}, "
        f"layers={c.layers!r}, kept={c.kept!r})"
        for c in policy
    ]
    return f"({', '.join(choices)}{',' * (len(choices) == 1)})"


class PolicyFile(Record):
    """A policy, with digests of the architecture and weights that it was made for."""

    architecture: str
    weights: str
    settings: PolicySettings = {}
    """For each method, the settings that say what its slots' values mean."""
    slots: Policy

    def dump(self) -> bytes:
        """A line for each slot; indented JSON would give a line to each index."""
        head = self.model_dump_json(indent=2, exclude={"slots"}).removesuffix("\n}")
        slots = ",".join(f"\n    {json.dumps(choice.model_dump())}" for choice in self.slots)
        return f'{head},\n  "slots": [{slots}\n  ]\n}}\n'.encode()
