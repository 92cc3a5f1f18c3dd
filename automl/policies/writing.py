"""Writing a run's policies as policy.json and as ratio lists."""

from collections.abc import Sequence

from automl.methods.space import Space
from automl.policies.ratio_list import format_ratio_list
from automl.runs.policy import POLICY_FILE, RATIOS_FILE, Policy, PolicyFile
from automl.runs.result import FRONT_FOLDER, Point


def policy_files(space: Space, policy: Policy, architecture: str, weights: str) -> dict[str, bytes]:
    """policy.json and the ratio list. `architecture` and `weights` fingerprint the original."""
    settings = {
        each.name: each.recorded_settings for each in space.methods if each.recorded_settings
    }
    file = PolicyFile(architecture=architecture, weights=weights, settings=settings, slots=policy)
    return {POLICY_FILE: file.dump(), RATIOS_FILE: _ratio_list(space, policy)}


def front_files(space: Space, front: Sequence[Point]) -> dict[str, bytes]:
    """A ratio list for each point of the Pareto front, by path in the run."""
    return {
        f"{FRONT_FOLDER}/{p.name}.txt": _ratio_list(space, space.policy(p.values)) for p in front
    }


def with_ratios(space: Space, front: Sequence[Point]) -> tuple[Point, ...]:
    """The points of the Pareto front, each with the values of its ratio list."""
    ratios = (tuple(map(float, _ratios(space, space.policy(each.values)))) for each in front)
    return tuple(p.model_copy(update={"ratios": r}) for p, r in zip(front, ratios, strict=True))


def _ratios(space: Space, policy: Policy) -> list[str]:
    return [space.method(choice.method).to_ratio(choice) for choice in policy]


def _ratio_list(space: Space, policy: Policy) -> bytes:
    methods = "+".join(method.name for method in space.methods)
    ratios = _ratios(space, policy)
    return format_ratio_list(methods, space.labels, ratios, is_auto=bool(space.picks)).encode()
