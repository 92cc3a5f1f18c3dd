"""The public functions, one for each command.

Each imports only what it needs, as torch and Ray load slowly.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from automl.api.result import Result, SweepResult
from automl.config.goals import goal_sections
from automl.config.inputs import JOB_SUFFIXES, is_uri
from automl.errors import AutomlError, InputError
from automl.runs.folder import close_run, read_result, require_run
from automl.runs.latency import LATENCY_FILE
from automl.runs.result import RESULT_FILE
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import MemoryStore, Store
from automl.runs.sweep import SWEEP_FILE
from automl.signals import sigterm_as_interrupt

if TYPE_CHECKING:
    from torch import nn

    from automl.api.arguments import ModelArgument
    from automl.commands.finish import Finished
    from automl.commands.inputs import Inputs
    from automl.policies.reading import PolicyArgument

Location = str | os.PathLike[str]


@contextmanager
def _as_command() -> Iterator[None]:
    """Stops on SIGTERM, and leaves any `torch.inference_mode`, in which nothing could train."""
    # A caller that has not imported torch is in no mode, and need not wait for it.
    torch = sys.modules.get("torch")
    with sigterm_as_interrupt(), torch.inference_mode(False) if torch else nullcontext():
        try:
            yield
        except AutomlError as error:
            if isinstance(error.result, tuple):
                error.result = Result(*error.result)
            raise


def compress(
    model: "ModelArgument",
    data: Any = None,
    *,
    within: float | str | None = None,
    speedup: float | str | None = None,
    size: int | str | None = None,
    to: str | None = None,
    effort: str | None = None,
    **options: Any,
) -> Result:
    """Makes a model faster or smaller, to a goal. It is `search` with no job to write.

    Args:
        model: As for `search`.
        data: As for `search`.
        within: The fastest model that loses at most so much, such as `"1%"`, which is the goal if
            there is no other. For a language model it is the smallest.
        speedup: The best model that is so many times as fast, as measured in its runtime.
        size: The best model whose file is this small, such as `"100MB"`.
        to: `onnx`, `hf`, `gguf` or `pt2`. The default is `hf` for a language model, else `onnx`.
        effort: `quick`, `standard` or `thorough`.
        **options: Any other arguments of `search`, such as `out`.

    Returns:
        The finished run, with the compressed model and its policy.

    Raises:
        InputError: The model or the data cannot be used, or `out` holds a run.
        BudgetError: The goal cannot be met, was missed, or ruins the model.
        AutomlError: The search failed, or the format was not written.
    """
    if data is None:
        if isinstance(model, str | os.PathLike) and str(model).lower().endswith(JOB_SUFFIXES):
            raise InputError(f"{model} is a job file, which is run by `search`. Give a model.")
        data = {"source": None}
    sections = goal_sections(within=within, speedup=speedup, size=size, to=to, effort=effort)
    for name in sections.keys() & options.keys():
        sections[name] = sections[name] | dict(options.pop(name))
    return search(model, data, **sections, **options)


@_as_command()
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

    Args:
        model: An `nn.Module`, which is never changed; a source as in a job file; the job's `model`
            section as a dict; or the path or URI of a job file.
        data: A `DataLoader` or `Dataset`; a dict of them under train, val and test; a source; or
            the job's `data` section as a dict. A job file needs none, nor does a language model.
        budget: The limits to meet, such as `{"flops": 0.5}`.
        out: A new folder or URI for the run. Without it nothing is written.
        address: `auto` or host:port, on a node of a Ray cluster. Without it, the search runs on the
            Ray that this process has started, or else on an embedded one.
        overrides: `key.path=value` strings, applied to the job last.
        progress: Whether to show progress on stderr.
        **sections: Other sections of the job, such as `search={"episodes": 50}`.

    Returns:
        The finished run, with the compressed model and its policy.

    Raises:
        InputError: The job, the model or the data cannot be used, or `out` holds a run.
        BudgetError: No policy within the bounds meets the budget, or the model misses it.
        AutomlError: The search failed, or a format was not written. With an `out`, `resume`
            carries on one that has not finished.
    """
    from automl.api.progress import tracking

    # First, as the time limit counts the seconds that torch and Ray take to load.
    with tracking(progress) as tracker:
        from automl.commands.search import run_search

        inputs = _inputs_of(model, data, {"budget": budget, **sections}, overrides)
        return _result_of(run_search(inputs, _store(out), tracker, address))


@_as_command()
def sweep(
    model: "ModelArgument",
    data: Any = None,
    *,
    budget: Mapping[str, float | str] | None = None,
    out: Location | None = None,
    address: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
    **sections: Any,
) -> SweepResult:
    """Runs a search for each combination of some settings, under Ray Tune.

    Args:
        model: As for `search`.
        data: As for `search`.
        budget: The limits that all trials share.
        out: A new folder or URI for the sweep. Without it nothing is kept.
        address: As for `search`.
        overrides: `key.path=value` strings, applied to the job last.
        progress: Whether to show progress on stderr.
        **sections: Sections of the job. `sweep={"budget.flops": [0.3, 0.5]}` gives the values.

    Returns:
        The finished sweep. A trial that failed is marked in its table.

    Raises:
        InputError: The job, the model or the data cannot be used, or `out` holds a run.
        BudgetError: No trial finished, as no budget could be met.
        AutomlError: No trial finished, or the storage failed.
    """
    from automl.api.progress import tracking
    from automl.sweeping.run import run_sweep

    inputs = _inputs_of(model, data, {"budget": budget, **sections}, overrides)
    store = _store(out)
    with tracking(progress) as tracker:
        run_sweep(inputs, store, tracker, address)
    # The model's source is the caller's own, and has just been run.
    return SweepResult(store, inputs.model, trust_code=True)


@_as_command()
def resume(
    run: Location,
    *,
    model: "nn.Module | None" = None,
    data: Any = None,
    task: Mapping[str, Any] | None = None,
    address: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Any:
    """Carries on a stopped search, sweep or training, without repeating finished work.

    Args:
        run: The folder or URI that `out` named.
        model: The same model again, if it was passed from Python.
        data: The same data again, if it was passed from Python.
        task: The same `task` section again, if it held Python objects.
        address: As for `search`.
        overrides: Only changes that leave the result alone: workers, `time_limit`, and paths that
            have moved.
        progress: Whether to show progress on stderr.

    Returns:
        What the stopped call would have: a `Result`, or for a sweep a `SweepResult`.

    Raises:
        InputError: There is no run, another process is working on it, or its model, data or
            settings have changed.
        BudgetError: No policy within the bounds meets the budget.
        AutomlError: The run failed again.
    """
    from automl.api.progress import tracking

    store, overrides = open_store(run), [overrides] if isinstance(overrides, str) else overrides
    if store.exists(SWEEP_FILE):
        from automl.sweeping.run import resume_sweep

        with tracking(progress) as tracker:
            resume_sweep(store, overrides, tracker, address, model=model, data=data, task=task)
        return SweepResult(store, model, trust_code=True)
    require_run(store)
    if store.exists(RESULT_FILE):
        with store.exclusive():
            close_run(store)
        # Resuming imports the job's code in any case.
        get_model = partial(load, run, model, trust_code=True)
        if (result := read_result(store)).failures:
            from automl.commands.finish import require_delivered

            require_delivered(result, store, get_model)
        return Result(store, get_model)

    from automl.commands.apply import require_no_stopped_apply
    from automl.commands.resume import stored_inputs
    from automl.commands.resume_checks import holds_stopped_train
    from automl.commands.train import run_train

    require_no_stopped_apply(store)
    inputs = stored_inputs(store, model, data, overrides, task)
    with tracking(progress) as tracker:
        if holds_stopped_train(store):
            return _result_of(run_train(inputs, store, tracker))

        from automl.commands.search import run_search

        return _result_of(run_search(inputs, store, tracker, address, resume=True))


@_as_command()
def apply(
    model: "ModelArgument",
    policy: "PolicyArgument",
    *,
    data: Any = None,
    dialect: str | None = None,
    out: Location | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
    **sections: Any,
) -> Result:
    """Builds the model that a policy describes, then fine-tunes and exports it. It needs no Ray.

    Args:
        model: As for `search`.
        policy: `Result.policy`; the path or URI of a policy file, ratio list or run; a list of
            ratios; or "uniform", which cuts all layers alike until the budget is met.
        data: As for `search`.
        dialect: The tool that wrote the policy, which may then be a file, text or a list:
            "pocketflow", "pocketflow-gpu", "amc", "haq" or "tf-pruning".
        out: A new folder or URI for the run. Without it nothing is written.
        overrides: `key.path=value` strings, applied to the job last.
        progress: Whether to show progress on stderr.
        **sections: Sections of the job, as for `search`.

    Returns:
        The finished run, with the compressed model.

    Raises:
        InputError: The policy does not fit the model, an input cannot be used, or `out` holds a
            run.
        BudgetError: The policy is "uniform" and cannot meet the budget, or the model misses it.
        AutomlError: Building, training, exporting or storing the model failed.
    """
    from automl.api.progress import tracking
    from automl.commands.apply import run_apply
    from automl.commands.remote_inputs import local_policy
    from automl.policies.reading import read_given_policy

    if isinstance(policy, str) and is_uri(policy):
        policy = local_policy(policy)
    given = read_given_policy(policy, dialect)
    inputs = _inputs_of(model, data, sections, overrides)
    with tracking(progress) as tracker:
        return _result_of(run_apply(inputs, given, _store(out), tracker))


@_as_command()
def train(
    model: "ModelArgument",
    data: Any = None,
    *,
    out: Location | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
    **sections: Any,
) -> Result:
    """Trains a copy of the model, without compressing it, as the `finetune` section says.

    Args:
        model: As for `search`.
        data: As for `search`.
        out: A new folder or URI for the run. Without it nothing is written.
        overrides: `key.path=value` strings, applied to the job last.
        progress: Whether to show progress on stderr.
        **sections: Sections of the job, as for `search`.

    Returns:
        The finished run, with the trained model.

    Raises:
        InputError: The job, the model or the data cannot be used, or `out` holds a run.
        AutomlError: Training or storing the model failed.
    """
    from automl.api.progress import tracking
    from automl.commands.train import run_train

    inputs = _inputs_of(model, data, sections, overrides)
    with tracking(progress) as tracker:
        return _result_of(run_train(inputs, _store(out), tracker))


def evaluate(
    model: "ModelArgument", data: Any = None, *, overrides: Sequence[str] = (), **sections: Any
) -> dict[str, Any]:
    """Scores the model on the test split, and counts its costs.

    Args:
        model: As for `search`.
        data: As for `search`.
        overrides: `key.path=value` strings, applied to the job last.
        **sections: Sections of the job, as for `search`.

    Returns:
        What `automl evaluate --json` prints: `metric`, `score`, `samples`, `flops`, `params` and
        `bytes`.

    Raises:
        InputError: The job, the model or the data cannot be used.
        AutomlError: Scoring failed.
    """
    from automl.commands.inspect import evaluate_job

    return evaluate_job(_inputs_of(model, data, sections, overrides))


def inspect(
    model: "ModelArgument", data: Any = None, *, overrides: Sequence[str] = (), **sections: Any
) -> dict[str, Any]:
    """Checks a job, and lists its slots: the widths, sparsities and bits that a policy sets.

    Args:
        model: As for `search`.
        data: As for `search`.
        overrides: `key.path=value` strings, applied to the job last.
        **sections: Sections of the job, as for `search`.

    Returns:
        What `automl inspect --json` prints: `slots`, `metric`, `measure`, `samples`, and the costs
        `original`, `lowest` and `budget`. If the budget cannot be met, `unreachable` says why.
        `sample` is one decoded sample with its label, and `unused` names data that is not read.
        `auto` has sentences on what `compress: auto` picked and left out.
        `effort` has a search's episodes and samples, and `estimate` its `seconds` and `bytes` here.

    Raises:
        InputError: The job, the model or the data cannot be used.
    """
    from automl.commands.inspect import inspect_job

    return inspect_job(_inputs_of(model, data, sections, overrides))


def profile(
    model: "ModelArgument",
    data: Any = None,
    *,
    out: Location | None = None,
    bundle: bool = False,
    overrides: Sequence[str] = (),
    progress: bool = True,
    **sections: Any,
) -> Path:
    """Measures a latency table on this machine, for searches with a latency budget.

    Args:
        model: As for `search`.
        data: As for `search`.
        out: A new local path. The default is latency.json, or latency-kit with `bundle`.
        bundle: Whether to write a kit instead: a folder that measures the table on a device that
            has only numpy and ONNX Runtime.
        overrides: `key.path=value` strings, applied to the job last.
        progress: Whether to show progress on stderr.
        **sections: Sections of the job, as for `search`.

    Returns:
        The path of the table, or of the kit's folder.

    Raises:
        InputError: An input or the runtime cannot be used, or `out` is taken or a URI.
        AutomlError: The model could not be exported or timed.
    """
    from automl.api.progress import tracking
    from automl.commands.profile import run_profile

    if isinstance(out, str) and is_uri(out):
        raise InputError(f"`profile` writes to this machine, not to {out}. Give a path.")
    path = Path(out or ("latency-kit" if bundle else LATENCY_FILE)).expanduser()
    with tracking(progress) as tracker:
        run_profile(_inputs_of(model, data, sections, overrides), path, bundle, tracker)
    return path


def demo(
    out: Location | None = None, *, overrides: Sequence[str] = (), progress: bool = True
) -> Result:
    """Runs a whole search on the packaged model and data.

    Args:
        out: A new folder or URI for the run. Without it nothing is written.
        overrides: `key.path=value` strings, applied to the job last.
        progress: Whether to show progress on stderr.

    Returns:
        The finished run.

    Raises:
        InputError: An override cannot be used, or `out` holds a run.
        BudgetError: An override sets a budget that cannot be met.
        AutomlError: The search failed.
    """
    job = Path(__file__).parents[1] / "zoo" / "demo" / "job.yaml"
    return search(job, out=out, overrides=overrides, progress=progress)


def report(run: Location) -> Result:
    """Opens a finished run.

    Args:
        run: The folder or URI that `out` named.

    Returns:
        The run. Its model is loaded on first use, as by `load(run)`.

    Raises:
        InputError: There is no run, or it has not finished.
        AutomlError: The storage cannot be read.
    """
    return Result(open_store(run), lambda: load(run))


def load(
    folder: Location, model: "nn.Module | None" = None, *, trust_code: bool = False
) -> "nn.Module":
    """Loads the trainable model that a run delivered.

    A library's model is rebuilt. A class of your own needs `model` or `trust_code`.

    Args:
        folder: A run or its `model` folder, as a path or a URI.
        model: An uncompressed instance of your own class, which is copied.
        trust_code: Whether to import and run the source that the run recorded.

    Returns:
        The compressed model, on the CPU and in eval mode.

    Raises:
        InputError: The folder holds no model, `model` has another architecture, or the model
            needs code and neither `model` nor `trust_code` is given.
        AutomlError: The storage cannot be read.
    """
    from automl.commands.remote_inputs import local_model_folder, local_source
    from automl.config.inputs import ModelSettings
    from automl.export.hf.folder import for_its_user
    from automl.export.model_folder import load_model_folder, read_card
    from automl.models.loading import load_model

    path = local_model_folder(os.fspath(folder))
    if model is None and trust_code and is_uri((card := read_card(path)).source):
        source = local_source(card.source, is_model=True)
        model = load_model(ModelSettings(source=source, args=card.args))
    return for_its_user(load_model_folder(path, model, trust_code))


def _inputs_of(
    model: "ModelArgument", data: Any, sections: Mapping[str, Any], overrides: Sequence[str]
) -> "Inputs":
    from automl.api.arguments import gather_inputs
    from automl.commands.remote_inputs import read_job_at
    from automl.config.reading import dump_job

    is_remote = isinstance(model, str) and is_uri(model)
    if not is_remote or not (data is None or str(model).endswith(JOB_SUFFIXES)):
        return gather_inputs(model, data, sections, overrides)
    with TemporaryDirectory() as folder:
        path = Path(folder) / "job.yaml"
        path.write_text(dump_job(read_job_at(str(model))), encoding="utf-8")
        return gather_inputs(path, data, sections, overrides)


def _store(out: Location | None) -> Store:
    return MemoryStore() if out is None else open_store(out)


def _result_of(finished: "Finished") -> Result:
    return Result(*finished)
