"""From a policy file, a ratio list or `uniform` to a policy for this model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from torch import nn

from automl.analysis.fingerprints import architecture_fingerprint, weights_fingerprint
from automl.errors import InputError
from automl.job.budget import Budget
from automl.job.methods import MethodName
from automl.job.ratio_list import RatioList, read_ratio_list
from automl.job.reading import job_from_mapping
from automl.job.schema import Job
from automl.job.suggestions import did_you_mean
from automl.job.text import read_text
from automl.records.policy import POLICY_FILE, Choice, Policy, PolicyFile
from automl.space.budgeted import BudgetedSpace, reachable_limits
from automl.space.space import Space

PolicyArgument = str | os.PathLike[str] | Mapping[str, Any] | Sequence[float]
GivenPolicy = PolicyFile | RatioList | Literal["uniform"]


def read_given_policy(given: PolicyArgument) -> GivenPolicy:
    if isinstance(given, Mapping):
        return PolicyFile.from_content(dict(given), "The policy")
    if not isinstance(given, str | os.PathLike):
        try:
            return RatioList([float(ratio) for ratio in given])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"A policy is a file, `uniform` or a list of numbers: {error}."
            ) from None
    if isinstance(given, str) and given.lower() == "uniform":
        return "uniform"
    path = Path(given).expanduser()
    path = path / POLICY_FILE if path.is_dir() else path
    text = read_text(path)
    if text.lstrip().startswith("{") and '"format"' in text:
        return PolicyFile.parse(text, str(path))
    return read_ratio_list(path)


def _methods_named(given: GivenPolicy) -> list[str]:
    """The methods that the policy says it is for; none if it does not say."""
    if isinstance(given, PolicyFile):
        return list(dict.fromkeys(choice.method for choice in given.slots))
    return given.method.split("+") if isinstance(given, RatioList) and given.method else []


def job_for_policy(job: Job, given: GivenPolicy) -> Job:
    """The job with the policy's methods, and the policy's settings where the job has none."""
    methods = _methods_named(given)
    recorded = given.settings if isinstance(given, PolicyFile) else {}
    if unknown := {*methods, *recorded} - set(get_args(MethodName)):
        raise InputError(
            f"The policy is for the method {min(unknown)!r}, which this release does not have. "
            "Check its spelling, or upgrade automl-compress."
        )
    own = job.model_dump(exclude_unset=True)
    sections = {name: {**settings, **own.get(name, {})} for name, settings in recorded.items()}
    return job_from_mapping({**own, **sections, "compress": methods or job.compress}, Path.cwd())


def resolve_policy(
    given: GivenPolicy, space: Space, model: nn.Module, budget: Budget
) -> tuple[Policy, list[str]]:
    """The policy, and anything that the user should be told about it."""
    notes = []
    if isinstance(given, PolicyFile):
        policy = _from_file(given, space, model)
        if given.weights != weights_fingerprint(model):
            policy = space.policy([choice.value for choice in policy])
            notes.append(
                "The policy was made for other weights of this architecture. Its widths were "
                "kept; what stays within them was chosen anew and repaired for these weights."
            )
    elif isinstance(given, RatioList):
        policy = _from_ratios(given, space)
    else:
        budgeted = BudgetedSpace(space, reachable_limits(space, budget))
        values = budgeted.values(budgeted.uniform() if budgeted.limits else budgeted.highest)
        if values == space.full_values and not budgeted.limits:
            raise InputError(
                "`uniform` needs a budget to fill. Give one, such as budget.flops=0.5."
            )
        policy = space.policy(values)
    for choice in policy:
        space.method(choice.method).check(choice)
    return policy, notes


def _from_file(file: PolicyFile, space: Space, model: nn.Module) -> Policy:
    """A slot that the file does not have, such as one that a later release found, stays whole."""
    chosen: dict[tuple[str, str], Choice] = {
        (choice.method, choice.slot): choice for choice in space.policy(space.full_values)
    }
    for choice in file.slots:
        own = chosen.get((choice.method, choice.slot))
        if own is None and choice.value != choice.full:
            raise _other_model(f"this one has no slot {choice.slot}")
        if own is not None and own.full != choice.full:
            raise _other_model(f"{choice.slot} is {choice.full} wide there and {own.full} here")
        if own is not None:
            chosen[choice.method, choice.slot] = choice.model_copy(update={"layers": own.layers})
    if file.architecture != architecture_fingerprint(model):
        listed = {choice.slot for choice in file.slots}
        extra = next((slot.name for slot in space.slots if slot.name not in listed), None)
        raise _other_model(
            f"it has no slot {extra}" if extra else "the slots agree, but other tensors do not"
        )
    return tuple(chosen.values())


def _other_model(difference: str) -> InputError:
    return InputError(
        f"The policy was made for another model: {difference}. Use the job that made it, or "
        "give a ratio list with an entry for each of this model's slots."
    )


def _from_ratios(ratios: RatioList, space: Space) -> Policy:
    slots, values = space.slots, ratios.values
    if len(values) != len(slots):
        frozen = sum(slot.frozen is not None for slot in slots)
        raise InputError(
            f"The ratio list has {len(values)} entries but the model has {len(slots)} slots"
            + (f", counting {frozen} frozen ones that take a 1" if frozen else "")
            + ". Give one for each, in the order that `automl inspect` prints."
        )
    names = [slot.name for slot in slots]
    if ratios.names is not None and ratios.names != names:
        values = _in_order(ratios.names, values, names)
    pairs = zip(slots, values, strict=True)
    return space.policy([space.method(s.method).from_ratio(s, ratio) for s, ratio in pairs])


def _in_order(written: Sequence[str], values: Sequence[float], names: list[str]) -> list[float]:
    spellings = {name.casefold(): name for name in names} | {name: name for name in names}
    by_name: dict[str, float] = {}
    for entry, value in zip(written, values, strict=True):
        name = spellings.get(entry) or spellings.get(entry.casefold())
        if name is None:
            hint = did_you_mean(entry, names) or " `automl inspect` lists them."
            raise InputError(f"The ratio list names {entry!r}, which is not a slot here.{hint}")
        if name in by_name:
            raise InputError(f"The ratio list names {name} twice. Keep one of them.")
        by_name[name] = value
    return [by_name[name] for name in names]
