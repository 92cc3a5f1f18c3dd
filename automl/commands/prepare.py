"""What the commands share before their first piece of work."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from automl.analysis.layers import continues_text, predicts_tokens
from automl.analysis.survey import survey_of
from automl.commands.estimates import make_deadline, planned_work
from automl.commands.goals import with_limits
from automl.commands.inputs import Inputs
from automl.commands.preflight import warn_of_randomness
from automl.commands.remote_inputs import with_downloads
from automl.commands.resume_checks import training_facts
from automl.config.inputs import is_uri
from automl.config.schema import Job
from automl.config.section import number, with_settings
from automl.data.batch import run_model
from automl.data.typical import takes_any_length
from automl.errors import InputError
from automl.export.model_folder import load_model_folder
from automl.export.shaping import job_and_space
from automl.export.weights_file import weight_bytes
from automl.methods.method import EVEN_GRIDS
from automl.methods.registry import makes
from automl.methods.space import Space
from automl.models.checkpoints import read_weights
from automl.models.cloning import share_model
from automl.models.torch_state import release_freed_memory, seeded
from automl.runs.episodes import AGENT_FILE, AGENT_FILES, SavedAgent
from automl.runs.policy import Policy
from automl.runs.state import Clock
from automl.runs.storage.locations import download, local_path, open_store
from automl.runs.storage.store import MemoryStore, Store
from automl.searching.context import RunContext
from automl.searching.progress import ProgressTracker
from automl.searching.transfer import require_same_methods, with_usable_networks
from automl.task.task import Task
from automl.training.augmentation import check_augmentable, is_augmentable
from automl.training.batches import local_feed, steps_per_epoch
from automl.training.initialisation import fitting_tensors
from automl.training.monitor import monitored_layers
from automl.training.recipe import Recipe, Teacher, make_teacher
from automl.training.recovery import (
    RECOVERY_BATCH,
    can_recover,
    last_block,
    with_recovery_settings,
    with_varied_images,
)
from automl.training.scales import TOKENS_PER_STEP
from automl.training.state import Checkpoint
from automl.workers.devices import gpu_or_cpu
from automl.workers.distributed.demand import hardware_of, this_machine
from automl.workers.effort import (
    Hardware,
    Settings,
    Trainable,
    effort_of,
    leaves_training_open,
    left_open,
    planned_search,
    recovery_steps,
)
from automl.workers.evaluator import Evaluator
from automl.workers.work import LocalPool, Pool, local_threads
from automl.workers.worker_log import WorkerLog
from automl.workers.workload import Workload

_MOST_TRAINED_BYTES = 2**30
"""Training needs several times the weights' memory, which a larger model may not have."""


class Prepared(NamedTuple):
    """A job with its model and data loaded, and the space of its policies."""

    job: Job
    task: Task
    space: Space


def prepare(inputs: Inputs, tracker: ProgressTracker) -> Prepared:
    """`resolve` for this machine, for a command that needs no more."""
    return resolve(inputs, tracker, local_hardware(inputs.job), {})[0]


def resolve(
    inputs: Inputs, tracker: ProgressTracker, hardware: Hardware, earlier: Settings
) -> tuple[Prepared, Settings]:
    """Loads and analyses the inputs, and decides what the job leaves to its effort and formats.

    It also returns what `effort` made of the settings at `auto`, and `earlier` is a stopped run's.
    The space holds only what the formats can store. Sample counts follow in `plan_workload`.
    """
    task = inputs.load(earlier.get("effort") or effort_of(inputs.job, hardware), tracker)
    tracker.begin("analysing")
    warn_of_randomness(task)
    job = with_steps(with_limits(inputs.job, task), task)
    trainable = _trainable(job, task, effort_of(job, hardware))
    resolved = left_open(job, {**planned_search(job, hardware, trainable), **earlier})
    recovering = _scale_settings(task) if _tunes_scales(job, task) else {}
    job = with_recovery_settings(with_settings(job, resolved), recovering)
    job, space = job_and_space(job, task)
    release_freed_memory()
    return Prepared(job, task, space), resolved


def local_hardware(job: Job) -> Hardware:
    """The workers that this machine gives the job."""
    has_gpus = job.workers.gpus_per_worker != 0 and torch.cuda.device_count() > 0
    if job.workers.count == 0 or effort_of(job, Hardware(1, has_gpus)) != "thorough":
        return Hardware(1, has_gpus)  # Counting processors as Ray does would import it.
    return hardware_of(job, [this_machine()])


def _trainable(job: Job, task: Task, effort: str) -> Trainable | None:
    """None if the model is not to be trained unless the job says so."""
    is_large = weight_bytes(task.model) > _MOST_TRAINED_BYTES
    if effort == "quick" or is_large or job.workers.offload is True:
        return None
    flops = max(survey_of(task).flops, 1)
    if _tunes_scales(job, task) and leaves_training_open(job):
        batch_size = _scale_settings(task)["batch_size"]
        return Trainable(flops * task.example.filled, len(task.data.train), batch_size)
    if "gguf" in job.export.formats:
        return None
    if leaves_training_open(job):
        trainable = Trainable(flops * task.example.filled, len(task.data.train))
        is_wanted = effort == "thorough" or recovery_steps(trainable)
        return trainable if is_wanted and can_recover(task) else None
    if effort != "thorough":
        return None
    try:
        with torch.no_grad(), seeded(0):
            outputs = run_model(
                share_model(task.model).train(), task.example.map(torch.clone).inputs
            )
            if task.example.target is not None:
                task.objective.loss(outputs, task.example.target)
    except Exception:  # The model may need more than its inputs, or the task have no loss.
        return None
    return Trainable(flops, len(task.data.train))


def _tunes_scales(job: Job, task: Task) -> bool:
    """Whether the job quantises a language model, which then recovers by its scales alone."""
    is_sized = not job.budget.limits().keys().isdisjoint({"bytes", "bits"})
    is_rounded = is_sized if "auto" in job.compress else makes(job, EVEN_GRIDS)
    is_suited = continues_text if job.budget.latency else predicts_tokens
    return is_rounded and is_suited(task.model, survey_of(task).layers)


def _scale_settings(task: Task) -> dict[str, Any]:
    tokens = survey_of(task).layers[-1].positions * task.example.filled
    return {
        "batch_size": min(math.ceil(TOKENS_PER_STEP / tokens), RECOVERY_BATCH),
        "temperature": 1.0,
    }


def with_steps(job: Job, task: Task) -> Job:
    """The job with `epochs` turned into steps, which are all that later stages know."""
    settings = job.finetune
    if settings.epochs is None:
        return job
    steps = math.ceil(round(settings.epochs * steps_per_epoch(task.data, settings.batch_size), 6))
    settings = settings.model_copy(update={"steps": max(steps, 1), "epochs": None})
    return job.model_copy(update={"finetune": settings})


def plan_recipe(
    job: Job, task: Task, space: Space, store: Store, *, is_search: bool = False
) -> Recipe:
    """The training recipe of a prepared job, checked before any work is done."""
    settings, recipe = job.finetune, Recipe(job.finetune, from_scratch=job.trains_from_scratch)
    if recipe.recovers:
        epoch = steps_per_epoch(task.data, settings.batch_size)
        if number(settings.recovery) > epoch and is_augmentable(task.example):
            recipe = replace(recipe, settings=with_varied_images(settings))
        tunes_scales = _tunes_scales(job, task)
        recipe = replace(
            recipe,
            tunes_scales=tunes_scales,
            hidden=None if settings.teacher or tunes_scales else last_block(task.model),
            period=None if recipe.settings.augment.is_on else epoch,
            unpads=takes_any_length(task.model, task.example),
        )
    elif job.delivery_steps == 0:
        return recipe
    if settings.augment.is_on:
        check_augmentable(task.example)
    if settings.monitor.every is not None:
        monitored_layers(settings.monitor, [layer.name for layer in space.layers])
        if isinstance(store, MemoryStore):
            raise InputError("finetune.monitor writes files, so it needs a folder. Give `out`.")
    if settings.workers > len(task.data.train):
        raise InputError("There are fewer training samples than finetune.workers. Lower that.")
    if settings.warm_start is not None and is_search:
        raise InputError(
            "finetune.warm_start holds one model's weights, and a search trains many models. "
            "Put them in model.weights, or warm-start `automl apply` on the search's policy."
        )
    if settings.teacher is None and settings.warm_start is None:
        return recipe
    local = with_downloads(job)
    return replace(recipe, teacher=_teacher(local, task), warm_start=_warm_start(local, task))


def _teacher(job: Job, task: Task) -> Teacher | None:
    if job.finetune.teacher is None:
        return None
    try:
        model = Inputs(job.model_copy(update={"model": job.finetune.teacher})).load_model()
    except InputError as error:
        raise InputError(f"finetune.teacher, which is read as `model` is: {error}") from error
    return make_teacher(model, task)


def _warm_start(job: Job, task: Task) -> dict[str, Tensor]:
    if job.finetune.warm_start is None:
        return {}
    path = Path(job.finetune.warm_start)
    try:
        is_run = path.is_dir()
        saved = (
            load_model_folder(path, task.model, False).state_dict()
            if is_run
            else read_weights(path)
        )
    except InputError as error:
        raise InputError(f"finetune.warm_start: {error}") from error
    if not any(each.ndim for each in fitting_tensors(task.model, saved).values()):
        raise InputError(
            f"finetune.warm_start: no tensor in {path} has the name and shape of one of the "
            f"model's, such as {next(iter(task.model.state_dict()))}."
        )
    return dict(saved)


def local_device(job: Job, log: WorkerLog | None = None) -> torch.device:
    """A GPU if there is one. A job written for GPU workers still applies on a laptop."""
    if job.workers.gpus_per_worker == 0 or not torch.cuda.device_count():
        return torch.device("cpu")
    device, warning = gpu_or_cpu()
    if warning is not None and log is not None:
        log.warn(warning)
    return device


def local_context(workload: Workload, task: Task, tracker: ProgressTracker) -> RunContext:
    """A context that runs work in this process."""
    log = WorkerLog()
    evaluator = Evaluator(workload, local_feed(task.data), local_device(workload.job, log))
    return RunContext(workload, LocalPool(evaluator, log=log), tracker, worker_log=log)


@contextmanager
def local_training(
    workload: Workload, task: Task, tracker: ProgressTracker, store: Store, policy: Policy | None
) -> Iterator[RunContext]:
    """The context of `apply`, or with no policy of `train`. It uses Ray only for several workers.

    Its training goes on from the store's checkpoint, which is deleted when the block ends well.
    """
    checkpoint = Checkpoint(store, training_facts(workload, task, policy))
    log = WorkerLog(store, workload.job.cluster.env)
    device = local_device(workload.job, log)
    deadline = make_deadline(workload, None, Clock(), tracker.began)
    deadline.threads = local_threads(workload.job)
    tracker.forecast = partial(deadline.seconds_left, planned_work(workload.job, None))
    pool: Pool = LocalPool(
        Evaluator(workload, local_feed(task.data), device), deadline.observe, log
    )
    with ExitStack() as stack, log.explaining():
        if workload.job.finetune.workers > 1 and workload.job.training_steps:
            from automl.workers.distributed.data_parallel import data_parallel_pool

            pool = stack.enter_context(
                data_parallel_pool(pool, workload, task.data, deadline.observe, log)
            )
        yield RunContext(
            workload, pool, tracker, store, deadline, checkpoint=checkpoint, worker_log=log
        )
    checkpoint.delete()


def read_saved_agent(job: Job, space: Space) -> SavedAgent | None:
    """The agent that `search.start_from` names."""
    if (written := job.search.start_from) is None:
        return None
    if is_uri(written) and local_path(written) is None:
        run = open_store(written)
        written = next((run.child(n).location for n in AGENT_FILES if run.exists(n)), written)
    path = download(written) if is_uri(written) else Path(written)
    if path.is_dir():
        path = next((path / n for n in AGENT_FILES if (path / n).is_file()), path / AGENT_FILE)
    if not path.is_file():
        raise InputError(
            f"search.start_from: there is no {path}. Give a search's run, or its {AGENT_FILE}."
        )
    saved = SavedAgent.read(path, f"search.start_from: {path}")
    require_same_methods(saved, space)
    return with_usable_networks(saved, job.search)
