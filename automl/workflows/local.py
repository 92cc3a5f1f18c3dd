"""Running work in this process, for the commands that need no Ray."""

import torch

from automl.evaluation.bench import Bench
from automl.evaluation.evaluator import Evaluator
from automl.evaluation.work import LocalPool
from automl.job.schema import Job
from automl.searching.context import Context
from automl.searching.tracker import Tracker
from automl.task.task import Task
from automl.training.shards import local_feed


def local_device(job: Job) -> torch.device:
    """A GPU if there is one. A job written for GPU workers still applies on a laptop."""
    use_gpu = job.workers.gpus_per_worker != 0 and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if use_gpu else torch.device("cpu")


def local_context(bench: Bench, task: Task, tracker: Tracker) -> Context:
    evaluator = Evaluator(bench, local_feed(task.data), local_device(bench.job))
    return Context(bench, LocalPool(evaluator), tracker)
