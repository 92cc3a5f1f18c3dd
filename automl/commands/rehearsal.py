"""Tries before the work what a run would otherwise first do at its end."""

import torch
from torch import nn

from automl.analysis.layers import layers_of
from automl.data.batch import run_model
from automl.envs.budget import fit
from automl.errors import AutomlError, InputError
from automl.export.format import ExportSource
from automl.export.registry import trace_failures, write_formats
from automl.export.shaping import fitted_formats
from automl.export.weights_file import dump_weights, restore_weights, weight_bytes
from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.methods.builder import Builder, calibration_stats
from automl.models.cloning import share_model
from automl.models.torch_state import seeded
from automl.runs.policy import Policy
from automl.workers.workload import Workload

_MOST_BYTES = 256 * 2**20
"""A larger model is not saved twice: that takes several copies of it, and minutes."""


@torch.no_grad()
def rehearse(workload: Workload, policy: Policy | None = None) -> None:
    """Raises InputError if the model cannot be saved, loaded, exported, or trained if it is to be.

    `policy` is that of an `apply`, whose own export comes soon enough unless it trains first.
    """
    is_small = weight_bytes(workload.model) <= _MOST_BYTES
    if is_small:
        try:
            restore_weights(share_model(workload.model), dump_weights(workload.model))
        except Exception as error:  # A module's own hooks may raise anything.
            raise InputError(
                f"The model's weights cannot be saved and loaded again: {_cause(error)} Its "
                "state_dict() must hold dense tensors that load_state_dict() takes back."
            ) from error
    if workload.job.delivery_steps:
        try:
            with seeded(0):
                run_model(
                    share_model(workload.model).train(), workload.example.map(torch.clone).inputs
                )
        except Exception as error:
            raise InputError(
                f"The model fails in training mode: {_cause(error)} Fine-tuning gives it only the "
                "inputs. Wrap it in a module that needs no more, or set finetune.steps=0."
            ) from error
    if workload.job.export.formats and (policy is None or workload.job.delivery_steps):
        is_long = bool(workload.job.search.episodes or workload.job.delivery_steps)
        with seeded(0):
            _export(workload, policy, writes=is_small and is_long)


def _export(workload: Workload, policy: Policy | None, *, writes: bool) -> None:
    """Writes each format, at fixed sizes, for a model that is compressed without any repair.

    Without `writes` the model is only traced, as it is: it is large, or its first export comes
    soon anyway. Formats that need no trace have checked it in `fit`.
    """
    space, settings = workload.space, workload.job.export
    formats = fitted_formats(space, workload.job)
    model = _compressed(workload, policy) if writes else share_model(workload.model)
    settings = settings.model_copy(update={"free_axes": False})
    source = ExportSource(model, layers_of(model, space.layers), workload.example, settings)
    failures = write_formats(source, formats)[1] if writes else trace_failures(source, formats)
    if failures:
        others = ",".join(name for name in settings.formats if name not in failures)
        name, cause = next(iter(failures.items()))
        raise InputError(
            f"The {name} file could not be written: {cause.rstrip('.')}. No work was started. "
            f'To go on without it, set "export.formats=[{others}]"; automl.load needs no format.'
        )


def _compressed(workload: Workload, policy: Policy | None) -> nn.Module:
    """The policy's model, or one that every method has had a part in."""
    space, model = workload.space, workload.model
    if not space.methods:
        return share_model(model)
    if policy is None:
        halfway = (lowest_cost(space)[space.measure] + space.original[space.measure]) / 2
        budgeted = BudgetedSpace(
            space, space.limits(workload.job.budget) or {space.measure: halfway}
        )
        policy = space.policy(budgeted.values(fit(budgeted, [1.0] * len(budgeted.slots))))
    samples = workload.example.map(torch.clone)
    stats = calibration_stats(space, model, {}, samples)
    return Builder(model, space, lambda: stats, samples).build(policy, "none")[0]


def _cause(error: Exception) -> str:
    text = str(error) if isinstance(error, AutomlError) else f"{type(error).__name__}: {error}"
    return text.strip().splitlines()[0].rstrip(".") + "."
