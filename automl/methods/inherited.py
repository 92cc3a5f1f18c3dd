"""The compression that a model came with, which its candidates inherit (`model.inherit`)."""

from collections.abc import Iterator, Sequence

from torch import nn

from automl.analysis.layers import Layer
from automl.config.schema import Job
from automl.methods.cost import Plan
from automl.methods.gguf.weights import GgufWeights
from automl.methods.quantisation.given import GivenLevels
from automl.methods.sparsity.given import GivenZeros
from automl.models.attachments import Attachment, attachments_of
from automl.models.precision import dtypes_of
from automl.repair.candidate import Candidate


class Inherited:
    """A model's zeros and an earlier run's quantisation. Like a method with no slots, it writes
    into each plan and constrains each candidate, after all the methods.
    """

    def __init__(self, job: Job, model: nn.Module, weights: Sequence[Layer]) -> None:
        """`weights` are the layers and then the matrices."""
        pruning = job.sparsity if "sparsity" in job.compress else None
        attachments = attachments_of(model)
        self.dropped = _why_dropped(job, attachments)
        """What the job does not keep, and why."""
        weights = weights if job.model.inherit else ()
        self.zeros = GivenZeros(model, weights, pruning)
        if self.zeros.patterns and "bits" in job.compress and "gguf" in job.export.formats:
            self.zeros = GivenZeros(model, (), None)
            self.dropped = "zeros are not kept, as GGUF's types have no mask"
        self._levels = GivenLevels(
            model, () if self.dropped else weights, trains=job.delivery_steps > 0
        )
        if not job.model.inherit and attachments:
            self.dropped = "masks and quantisation are not kept, as model.inherit is false"
        self.packed_savings = 0 if self.dropped else _packed_savings(model)
        """The bytes by which the given model's file is smaller than a dense one in float."""

    @property
    def names(self) -> set[str]:
        """The layers and matrices that have anything to keep."""
        return {*self.zeros.patterns, *(each.name for each, _ in self._levels.kept.values())}

    def write(self, plan: Plan) -> None:
        self.zeros.write(plan)
        self._levels.write(plan)

    def apply(self, candidate: Candidate) -> None:
        self.zeros.apply(candidate)
        self._levels.apply(candidate)

    def report_notes(self, plan: Plan) -> Iterator[str]:
        if count := len(self.zeros.patterns):
            exceptions = ["in layers that were factorised"] * bool(plan.ranks.any())
            exceptions += ["inside the blocks that stay"] * self.zeros.prunes_blocks
            yield (
                f"{count} of the given model's weights were sparse, and keep their zeros"
                + (f", except {' and '.join(exceptions)}" if exceptions else "")
                + ". model.inherit=false lets repair and training fill them."
            )
        if self._levels.kept:
            yield (
                "The given model was already quantised, and each layer keeps its bits. One that "
                "was cut or repaired was rounded again, which adds error: it is better to name "
                "both methods in one job's `compress`."
            )


def _why_dropped(job: Job, attachments: Sequence[Attachment]) -> str | None:
    if not any(each.weight_bits for each in attachments):
        return None
    if job.quantiser:
        return f"levels are replaced by those of {job.quantiser}"
    if any(isinstance(each, GgufWeights) for each in attachments):
        return "GGUF types are not kept unless `compress` has bits"
    if job.learns_masks:
        return (
            f"levels are not kept, as sparsity.training={job.sparsity.training} needs free weights"
        )
    return None


def _packed_savings(model: nn.Module) -> int:
    attachments, dtypes = attachments_of(model), dtypes_of(model)
    replaced = {id(tensor) for each in attachments for tensor in each.replaces(model)}
    dense = (
        p.numel() * dtypes.element_size(n, p)
        for n, p in model.named_parameters()
        if id(p) in replaced
    )
    stored = (each.store(model, resumable=False)[1] for each in attachments)
    return sum(dense) - sum(tensor.nbytes for own in stored for tensor in own.values())
