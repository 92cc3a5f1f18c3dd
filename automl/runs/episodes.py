"""What a search stores of its episodes: episodes.jsonl, and the saved agent."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field

from automl.errors import InputError
from automl.runs.migrations import OLD_AGENT_FILE, old_agent_text
from automl.runs.record import Part, Record

EPISODES_JOURNAL = "episodes"
AGENT_FILE = "agent.safetensors"
AGENT_FILES = (AGENT_FILE, OLD_AGENT_FILE)
"""A search starts from the first of these that a run has."""
_HEADER = "agent"

_Share = Annotated[float, Field(ge=0, le=1)]


class Episode(Record):
    """One policy that the agent proposed, and how it scored: a line of episodes.jsonl."""

    episode: int
    values: tuple[int, ...]
    """The policy: a value for every slot, fixed ones included."""
    actions: tuple[float, ...]
    """The policy on the agent's scale, from 0 to 1, for the slots that offer a choice."""
    cost: dict[str, float]
    reward: float | None = None
    """On the screening samples, as is the score. None if the candidate failed."""
    score: float | None = None
    divergence: float | None = None
    error: str | None = None


class SavedStep(Part):
    """A saved agent's action for one slot, beside the prior's."""

    method: str
    slot: str
    traits: dict[str, _Share]
    """What the slot is like, relative to the model's other slots of its method."""
    action: _Share
    prior: _Share
    log_scale: Annotated[float, Field(ge=-20, le=20)] = 0.0
    """The logarithm of the factor by which the slot's errors were found to be off."""


class SavedAgent(Record):
    """What an agent has learnt, for `search.start_from`.

    agent.safetensors holds its networks, if it has any, with this record in the header.
    """

    agent: str
    episodes: int
    steps: Annotated[tuple[SavedStep, ...], Field(min_length=1)]
    prior: bool | None = None
    """Whether the search had the prior, whose errors the steps' scales then refer to."""
    preset: str | None = None
    networks: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)

    def fingerprint(self) -> str:
        """A digest of all that a search takes from it."""
        content = json.dumps([(s.method, s.traits, s.action, s.prior) for s in self.steps]).encode()
        if self.prior is not None:  # The first release saved no more than the above.
            content += json.dumps([self.prior, *(s.log_scale for s in self.steps)]).encode()
            content += safetensors.numpy.save(self.networks)
        return hashlib.sha256(content).hexdigest()

    def dump(self) -> bytes:
        return safetensors.numpy.save(self.networks, {_HEADER: self.model_dump_json()})

    @classmethod
    def read(cls, path: Path, origin: str) -> Self:
        """Raises InputError, which names the file's `origin`."""
        if (text := old_agent_text(path)) is not None:
            return cls.parse(text, origin)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if _HEADER not in (header := file.metadata() or {}):
                    raise InputError(f"{origin} holds no agent. Give a run, or its {AGENT_FILE}.")
                networks = {name: file.get_tensor(name) for name in sorted(file.keys())}
        except (safetensors.SafetensorError, TypeError) as error:
            raise InputError(f"{origin} cannot be read: {error}.") from error
        if not all(np.isfinite(tensor).all() for tensor in networks.values()):
            raise InputError(f"{origin} has weights that are not finite.")
        return cls.parse(header[_HEADER], origin).model_copy(update={"networks": networks})
