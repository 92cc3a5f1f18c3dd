"""A policy as the two files that a user gets."""

from automl.job.ratio_list import format_ratio_list
from automl.records.policy import POLICY_FILE, RATIOS_FILE, Policy, PolicyFile
from automl.space.space import Space


def policy_files(space: Space, policy: Policy, architecture: str, weights: str) -> dict[str, bytes]:
    """`architecture` and `weights` are the original model's fingerprints."""
    settings = {
        each.name: each.recorded_settings for each in space.methods if each.recorded_settings
    }
    file = PolicyFile(architecture=architecture, weights=weights, settings=settings, slots=policy)
    ratios = format_ratio_list(
        "+".join(method.name for method in space.methods),
        [choice.slot for choice in policy],
        [space.method(choice.method).to_ratio(choice) for choice in policy],
    )
    return {POLICY_FILE: file.dump(), RATIOS_FILE: ratios.encode()}
