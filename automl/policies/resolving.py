"""Fitting a parsed policy to the job and to the model's slots."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, get_args

from torch import nn

from automl.config.budget import Budget
from automl.config.methods import MethodName
from automl.config.reading import job_from_mapping
from automl.config.schema import Job
from automl.errors import InputError
from automl.methods.budgeted import BudgetedSpace, reachable_limits
from automl.methods.space import Space
from automl.models.constants import constant_modules
from automl.models.folding import folded_weights
from automl.models.tensors import architecture_fingerprint, weights_fingerprint
from automl.policies.dialects.dialect import ForeignPolicy
from automl.policies.dialects.outline import outline_of
from automl.policies.ratio_list import RatioList, in_order
from automl.policies.reading import GivenPolicy
from automl.runs.policy import Choice, Policy, PolicyFile

_NO_MATRICES = {"matrices": False}


def job_for_policy(job: Job, given: GivenPolicy) -> Job:
    """The job with the policy's methods and settings.

    The job's own settings outrank those that a policy file recorded, but not those of a
    dialect, which say what its text means.
    """
    own = job.model_dump(exclude_unset=True)
    methods, sections = list[str](), {}
    if "auto" in job.compress and isinstance(given, RatioList):
        if given.is_auto or not given.method or "compress" in own:
            return job  # Ratios carry no settings, so `auto` must decide them again.
    elif "auto" in job.compress and "compress" in own:
        # A stored job spells out its defaults, which `auto` was free to change.
        own |= {name: {} for name in own.keys() & get_args(MethodName)}
        own |= job.model_dump(include=set(get_args(MethodName)), exclude_defaults=True)
    if isinstance(given, PolicyFile):
        methods = list(dict.fromkeys(choice.method for choice in given.slots))
        sections = {name: _merged(name, its, own) for name, its in given.settings.items()}
    elif isinstance(given, RatioList):
        methods = given.method.split("+") if given.method else []
    elif not isinstance(given, str):
        methods = [given.method]
        # Other tools list only convolutions and linear layers.
        plain = _NO_MATRICES if given.method in _with_matrices(job) else {}
        sections = {given.method: {**own.get(given.method, {}), **plain, **given.settings(job)}}
    if unknown := {*methods, *sections} - set(get_args(MethodName)):
        raise InputError(
            f"The policy is for the method {min(unknown)!r}, which this release does not have. "
            "Check its spelling, or upgrade automl-compress."
        )
    if methods and set(methods) < set(own.get("compress", ())):
        missing = min(set(job.compress) - set(methods))
        raise InputError(
            f"The job's `compress` has {missing}, which the policy says nothing about. Add "
            f'"compress=[{",".join(methods)}]" to apply the policy alone.'
        )
    return job_from_mapping({**own, **sections, "compress": methods or job.compress}, Path.cwd())


def _merged(method: str, recorded: Mapping[str, Any], job: Mapping[str, Any]) -> dict[str, Any]:
    """A job's `auto` leaves the choice open, so it gives way to what the policy recorded."""
    given = job.get(method, {})
    own = {key: value for key, value in given.items() if value != "auto" or key not in recorded}
    return {**recorded, **own}


def leaves_out_matrices(given: GivenPolicy, space: Space) -> bool:
    """Whether this is a ratio list for the layers alone, as `matrices: false` gives them."""
    matrices = {matrix.name for matrix in space.matrices}
    count = sum(slot.name not in matrices for slot in space.slots)
    return isinstance(given, RatioList) and len(given.values) == count < len(space.slots)


def without_constants(given: RatioList, space: Space, unprotected: Space) -> RatioList:
    """A list that has entries for layers that are constants, without those. Others as they are.

    `unprotected` is the space that the model would have with no constants.
    """
    skipped = {
        each.name for each in unprotected.matrices if leaves_out_matrices(given, unprotected)
    }
    pairs = zip(unprotected.labels, unprotected.slots, strict=True)
    labels = [label for label, slot in pairs if slot.name not in skipped]
    if len(labels) != len(given.values):
        return given
    values = in_order(given.names, given.values, labels, "slot") if given.names else given.values
    kept = {n: value for n, value in zip(labels, values, strict=True) if n in space.labels}
    return replace(given, values=list(kept.values()), names=list(kept))


def without_matrices(job: Job) -> Job:
    """The job with no slots for embeddings, recurrent weights or attention's projections."""
    sections = {n: getattr(job, n).model_copy(update=_NO_MATRICES) for n in _with_matrices(job)}
    return job.model_copy(update=sections)


def _with_matrices(job: Job) -> list[str]:
    return [name for name in get_args(MethodName) if hasattr(getattr(job, name), "matrices")]


def is_for_unfolded(given: GivenPolicy, model: nn.Module) -> bool:
    """Whether this may be a policy that was made before the model's weights were folded."""
    is_other = isinstance(given, PolicyFile) and given.architecture != architecture_fingerprint(
        model
    )
    return is_other and bool(folded_weights(model))


def without_folding(job: Job) -> Job:
    return job.model_copy(update={"model": job.model.model_copy(update={"fold": False})})


def resolve_policy(
    given: GivenPolicy, space: Space, model: nn.Module, job: Job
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
        policy = _from_ratios(given, space, constant_modules(model))
    elif isinstance(given, str):
        policy = _uniform(space, job.budget)
    else:
        policy, notes = _from_dialect(given, space, model, job)
    for choice in policy:
        space.method(choice.method).check(choice)
    return policy, notes


def _uniform(space: Space, budget: Budget) -> Policy:
    budgeted = BudgetedSpace(space, reachable_limits(space, budget))
    values = budgeted.values(budgeted.uniform() if budgeted.limits else budgeted.highest)
    if values == space.full_values and not budgeted.limits:
        raise InputError("`uniform` needs a budget to fill. Give one, such as budget.flops=0.5.")
    return space.policy(values)


def _from_dialect(
    given: ForeignPolicy, space: Space, model: nn.Module, job: Job
) -> tuple[Policy, list[str]]:
    conversion = given.convert(outline_of(job, space, model, given.method))
    if (values := conversion.values) is None:
        values = {slot.name: int(slot.values[-1]) for slot in space.slots}
    return space.policy([values.get(s.name, s.full) for s in space.slots]), conversion.notes


def _from_file(file: PolicyFile, space: Space, model: nn.Module) -> Policy:
    """A slot that the file does not have, such as one that a later release found, stays whole."""
    whole = space.policy(space.full_values)
    if file.architecture != architecture_fingerprint(model):
        raise _other_model(_first_difference(file.slots, whole))
    chosen = {(choice.method, choice.slot): choice for choice in whole}
    uses = Counter((choice.method, choice.slot) for choice in file.slots)
    for choice in file.slots:
        own = chosen.get((choice.method, choice.slot))
        if uses[choice.method, choice.slot] > 1:
            raise InputError(f"The policy has the slot {choice.slot} twice. Keep one of them.")
        if own is None and choice.value != choice.full and not _is_constant(choice, model):
            raise _other_model(f"this one has no slot {choice.slot}")
        if own is not None and own.full != choice.full:
            raise _other_model(_first_difference((choice,), (own,)))
        if own is not None:
            chosen[choice.method, choice.slot] = choice.model_copy(update={"layers": own.layers})
    return tuple(chosen.values())


def _is_constant(choice: Choice, model: nn.Module) -> bool:
    """Whether the slot is of a layer that now stays as it is, which the report says."""
    return choice.slot.partition(":")[0] in constant_modules(model)


def _first_difference(theirs: Policy, ours: Policy) -> str:
    names = {choice.slot for choice in ours}
    for their, our in zip_longest(theirs, ours):
        if their is not None and (our is None or their.slot not in names):
            return f"this one has no slot {their.slot}"
        if their is None or their.slot != our.slot:
            return f"it has no slot {our.slot}" + (f" before {their.slot}" if their else "")
        if their.full != our.full:
            return f"{our.slot} is {their.full} wide there and {our.full} here"
        if their.layers and (odd := set(their.layers) ^ set(our.layers)):
            return f"{min(odd)} belongs to {our.slot} in only one of them"
    return "the slots agree, but other tensors do not"


def _other_model(difference: str) -> InputError:
    return InputError(
        f"The policy was made for another model: {difference}. Use the job that made it, or "
        "give a ratio list with an entry for each of this model's slots."
    )


def _from_ratios(ratios: RatioList, space: Space, constants: list[str]) -> Policy:
    slots, values = space.slots, ratios.values
    names = space.labels
    if ratios.names is not None and ratios.names != names:
        values = in_order(ratios.names, values, names, "slot")
    if len(values) != len(slots):
        frozen = sum(slot.frozen is not None for slot in slots)
        raise InputError(
            f"The ratio list has {len(values)} entries but the model has {len(slots)} slots"
            + (f", counting {frozen} frozen ones that take a 1" if frozen else "")
            + ". Give one for each, in the order that `automl inspect` prints. If another tool "
            "wrote the list, name its dialect with --dialect."
            + "".join(f" {name} has no slot unless model.keep=[]." for name in constants[:1])
        )
    pairs = zip(slots, values, strict=True)
    return space.policy([space.method(s.method).from_ratio(s, ratio) for s, ratio in pairs])
