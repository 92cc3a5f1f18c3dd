"""The commands as functions. Each imports only what it needs, as torch and Ray load slowly."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from automl.api.result import Result
from automl.storage.locations import open_store
from automl.storage.store import MemoryStore, Store

if TYPE_CHECKING:
    from torch import nn

    from automl.api.arguments import ModelArgument
    from automl.workflows.finishing import Finished
    from automl.workflows.policies import PolicyArgument

Location = str | os.PathLike[str]


def search(
    model: "ModelArgument",
    data: Any = None,
    *,
    budget: Mapping[str, float | str] | None = None,
    out: Location | None = None,
    address: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
    **sections: Any,
) -> Result:
    """Searches for the best policy, then fine-tunes, exports and reports its model.

    `model` is an `nn.Module`, which is never changed, or a source as in a job file, or the path
    of a job file. `data` is a `DataLoader` or `Dataset`, a dict of them under train, val and
    test, or a source. Other keywords are sections of the job, such as `search={"episodes": 50}`;
    `overrides` are `key.path=value` strings. Without `out`, nothing is written.

    It runs on the Ray that this process has started, or the cluster at `address`, or else an
    embedded one.
    """
    from automl.api.arguments import gather_inputs
    from automl.api.progress import tracking
    from automl.workflows.search_run import run_search

    inputs = gather_inputs(model, data, {"budget": budget, **sections}, overrides)
    with tracking(progress) as tracker:
        return _result_of(run_search(inputs, _store(out), tracker, address))


def apply(
    model: "ModelArgument",
    policy: "PolicyArgument",
    *,
    data: Any = None,
    out: Location | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
    **sections: Any,
) -> Result:
    """Builds the model that a policy describes. It needs no Ray.

    `policy` is `Result.policy`, the path of a policy file, ratio list or run, a list of ratios,
    or "uniform". The other arguments are those of `search`.
    """
    from automl.api.arguments import gather_inputs
    from automl.api.progress import tracking
    from automl.workflows.apply_run import run_apply

    inputs = gather_inputs(model, data, sections, overrides)
    with tracking(progress) as tracker:
        return _result_of(run_apply(inputs, policy, _store(out), tracker))


def train(
    model: "ModelArgument",
    data: Any = None,
    *,
    out: Location | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
    **sections: Any,
) -> Result:
    """Trains a copy of the model by the `finetune` section. The arguments are those of `search`."""
    from automl.api.arguments import gather_inputs
    from automl.api.progress import tracking
    from automl.workflows.train_run import run_train

    inputs = gather_inputs(model, data, sections, overrides)
    with tracking(progress) as tracker:
        return _result_of(run_train(inputs, _store(out), tracker))


def evaluate(
    model: "ModelArgument", data: Any = None, *, overrides: Sequence[str] = (), **sections: Any
) -> dict[str, Any]:
    """The model's test score and costs, as `automl evaluate --json` prints them."""
    from automl.api.arguments import gather_inputs
    from automl.workflows.inspection import evaluate_job

    return evaluate_job(gather_inputs(model, data, sections, overrides))


def inspect(
    model: "ModelArgument", data: Any = None, *, overrides: Sequence[str] = (), **sections: Any
) -> dict[str, Any]:
    """The slots, their costs and what is frozen, as `automl inspect --json` prints them."""
    from automl.api.arguments import gather_inputs
    from automl.workflows.inspection import inspect_job

    return inspect_job(gather_inputs(model, data, sections, overrides))


def demo(
    out: Location | None = None, *, overrides: Sequence[str] = (), progress: bool = True
) -> Result:
    """A whole search on the packaged model and data."""
    job = Path(__file__).parents[1] / "zoo" / "demo" / "job.yaml"
    return search(job, out=out, overrides=overrides, progress=progress)


def report(run: Location) -> Result:
    """Opens a finished run."""
    return Result(open_store(run), lambda: load(run))


def load(
    folder: Location, model: "nn.Module | None" = None, *, trust_code: bool = False
) -> "nn.Module":
    """The trainable model in a run or its `model` folder.

    Library models are rebuilt. For a class of your own, pass an uncompressed `model`, which is
    copied, or let the recorded source be imported with `trust_code=True`.
    """
    from automl.exporting.model_folder import load_model_folder

    return load_model_folder(Path(folder).expanduser(), model, trust_code)


def _store(out: Location | None) -> Store:
    return MemoryStore() if out is None else open_store(out)


def _result_of(finished: "Finished") -> Result:
    return Result(finished.store, lambda: finished.model)
