"""The one place that knows every method, and which combinations of them make sense."""

import math
from typing import Any

from automl.analysis.matrices import other_weights
from automl.analysis.survey import survey_of
from automl.config.schema import Job
from automl.config.sparsity import WHOLE_DIMENSION
from automl.errors import InputError
from automl.methods.channels.selecting import SelectingChannels
from automl.methods.cost import CostModel
from automl.methods.depth.method import Depth
from automl.methods.gguf.method import TensorTypes
from automl.methods.inherited import Inherited
from automl.methods.method import Method
from automl.methods.quantisation.bits import Bits
from automl.methods.quantisation.weight_method import Codebooks
from automl.methods.rank.method import Rank
from automl.methods.resolution.method import Resolution
from automl.methods.space import Space
from automl.methods.sparsity.method import Sparsity
from automl.methods.tokens.method import Tokens
from automl.models.attachments import Attachment
from automl.task.task import Task

_IN_TWO_JOBS = (
    "train the sparse model first. Then give its model folder to a job that quantises it, which "
    "keeps the zeros."
)


# In the order in which they are applied, whatever order the job names them in.
METHODS: tuple[type[Method], ...] = (
    Resolution,
    SelectingChannels,
    Depth,
    Tokens,
    Rank,
    Sparsity,
    Bits,
    Codebooks,
)


def require_sensible_mix(job: Job) -> None:
    """Raises InputError for methods and settings that cannot work together."""
    methods, sparsity = set(job.compress), job.sparsity
    quantises = job.quantiser is not None
    sides = [side for block in (sparsity.block, *sparsity.blocks.values()) for side in block]
    tile = math.lcm(sparsity.run or 1, *(side for side in sides if side != WHOLE_DIMENSION))
    refusals = (
        (
            {"bits", "codebook"} <= methods,
            "bits and codebook both set each weight's values. Keep one in `compress`.",
        ),
        (
            "channels" in methods and quantises and job.budget.bits is not None,
            "budget.bits is a mean, which removing channels may raise or lower and does not "
            "reward. With channels in `compress`, limit budget.bytes or budget.bitops.",
        ),
        (
            {"channels", "sparsity"} <= methods and job.channels.multiple % tile != 0,
            f"The sparsity pattern would not tile the layers once channels are cut. "
            f"Set channels.multiple={tile}.",
        ),
        (
            quantises and job.learns_masks and not job.trains_from_scratch,
            f"sparsity.training={sparsity.training} changes which weights stay, and their levels "
            "are fitted before training. Use `fixed`, or " + _IN_TWO_JOBS,
        ),
        (
            quantises and job.trains_from_scratch,
            "sparsity.training=scratch starts from new weights, which the levels would not fit. "
            "Instead, " + _IN_TWO_JOBS,
        ),
        (
            "channels" in methods and len(methods) > 1 and job.channels.group_steps > 0,
            "channels.group_steps trains the model before the other methods see it, which their "
            "statistics would not fit. Use it with channels alone.",
        ),
        (
            job.search.reward == "sparsity" and bool(methods) and "sparsity" not in methods,
            "The sparsity reward counts zeros. Add sparsity to `compress`.",
        ),
    )
    for applies, reason in refusals:
        if applies:
            raise InputError(reason)


def make_space(job: Job, task: Task) -> Space:
    """The search space of the job's methods on the task's model."""
    require_sensible_mix(job)
    layers, matrices, _, flops, flow, _ = survey_of(task)
    takers = [name for name in job.compress if getattr(getattr(job, name), "matrices", False)]
    if job.compress and not layers and not (matrices and takers == job.compress):
        advice = (
            "Its embeddings or recurrent weights take only bits, codebook or sparsity."
            if matrices
            else "Check model.keep and model.fold, and remove any code that computes its weights."
        )
        raise InputError(
            f"The model has no convolution or linear layer that can be changed. {advice}"
        )
    if not takers:  # They then count only if they have zeros or levels to keep.
        kept = Inherited(job, task.model, matrices).names
        matrices = [each for each in matrices if each.name in kept]
    # A limit on bits or non-zeros under `matrices: false` is for the layers alone.
    is_for_layers = not takers and bool(job.budget.bits or job.budget.nonzeros)
    others = [] if is_for_layers else other_weights(flow, task.model, [*layers, *matrices])
    inherited = Inherited(job, task.model, [*layers, *matrices])
    methods: list[Method] = [
        each(job, task, [*layers, *matrices] if each.name in takers else layers)
        for each in _methods_of(job)
        if each.name in job.compress
    ]
    costs = CostModel(task.model, layers, flops, matrices, others)
    return Space(methods, layers, costs, inherited)


def _methods_of(job: Job) -> list[Any]:
    """For a GGUF file, `bits` chooses among that format's own types."""
    is_gguf = "gguf" in job.export.formats
    return [TensorTypes if is_gguf and each is Bits else each for each in METHODS]


def makes(job: Job, what: str) -> bool:
    """Whether one of the job's methods leaves this in a model, as `Method.makes` says."""
    return any(each.makes == what and each.name in job.compress for each in METHODS)


def method_named(name: str) -> type[Method]:
    return next(each for each in METHODS if each.name == name)


def attachment_kinds() -> dict[str, type[Attachment]]:
    """Every kind of attachment, by its name in a weights file."""
    methods: list[type[Method]] = [*METHODS, TensorTypes]
    return {kind.kind: kind for method in methods for kind in method.attachments}
