"""Migrations: what an earlier release stored becomes today's data when it is opened.

Format 1 is that of release 5480846, and format 2 that of 40f7b26. Nothing outside this file knows
what they lacked. To change a setting, add a line to the last function in `_JOB_STEPS`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from automl.config.yaml_text import WrittenScalar
from automl.runs.storage.store import Journal, Store
from automl.text import read_text

FORMAT = 3
"""Of a job, and of every stored file that has changed since the last release."""
_STARTED_IN = "started in format"
_MOST_AGENT_BYTES = 16 * 2**20
_ABSENT = object()


class _Settings:
    """A job's settings by `key.path`: in sections, as in a job file, or flat, as a run records."""

    def __init__(self, content: Mapping[str, Any], *, is_flat: bool) -> None:
        self.content, self._is_flat = dict(content), is_flat

    def __contains__(self, key: str) -> bool:
        return self.get(key, _ABSENT) is not _ABSENT

    def get(self, key: str, default: Any = None) -> Any:
        value: Any = self.content
        for name in self._path(key):
            if not isinstance(value, Mapping) or name not in value:
                return default
            value = value[name]
        return value.value if isinstance(value, WrittenScalar) else value

    def set(self, key: str, value: Any) -> None:
        *sections, name = self._path(key)
        self._section(sections)[name] = value

    def default(self, key: str, value: Any) -> None:
        """For a new setting or a changed default: the value that an old job meant by silence."""
        if key not in self:
            self.set(key, value)

    def remove(self, *keys: str) -> None:
        """For settings or whole sections that are gone. A sweep over one is left to be refused."""
        for key in keys:
            if self._is_flat:
                self.content = {
                    k: v for k, v in self.content.items() if not f"{k}.".startswith(f"{key}.")
                }
            elif key in self:
                *sections, name = self._path(key)
                del self._section(sections)[name]

    def swept(self, key: str) -> list[Any]:
        """The values that a sweep gives the key."""
        sweep = self.get("sweep")
        values = sweep.get(key) if isinstance(sweep, Mapping) else None
        return values if isinstance(values, list) else []

    def _path(self, key: str) -> list[str]:
        return [key] if self._is_flat else key.split(".")

    def _section(self, path: list[str]) -> dict[str, Any]:
        """A copy in the section's place, as a YAML alias may share the original."""
        section = self.content
        for name in path:
            inner = section.get(name) or {}
            if not isinstance(inner, Mapping):
                return {}  # A mistake, which validation reports.
            section[name] = dict(inner)
            section = section[name]
        return section


def _job_to_format_2(job: _Settings) -> None:
    """Format 1 lacked these settings, and worked as they do at these values."""
    job.default("model.dtype", "float32")
    job.default("model.keep", [])
    job.default("task.pooling", "none")
    for key in (
        "model.fold",
        "model.inherit",
        "budget.whole_file",
        "bits.reduce_range",
        "bits.matrices",
        "codebook.matrices",
        "sparsity.matrices",
        "export.free_axes",
        "export.ort_operators",
    ):
        job.default(key, False)
    if str(job.get("data.source")).lower().endswith(".txt"):
        job.default("data.pack", False)


def _job_to_format_3(job: _Settings) -> None:
    job.default("compress", ["channels"])
    job.default("effort", "standard")
    job.default("finetune.steps", 0)
    job.default("search.candidate_steps", 0)
    job.default("workers.threads", 1)
    job.default("data.own_text", 0.0)
    job.default("export.vllm", False)
    job.default("repair.equalise", False)
    job.remove("search.shortlist", "search.finalists", "repair.screening")
    if job.get("repair.final") in ("quick", "light"):
        job.set("repair.final", "sequential")
    job.default("model.random_weights", True)
    if job.get("data.length") is None:
        job.set("data.length", "most")
    if "finetune.teacher.source" in job:
        job.default("finetune.teacher.random_weights", True)
    is_random = "random" in (job.get("search.agent"), *job.swept("search.agent"))
    noise = job.get("search.ddpg.noise")
    if is_random and noise is not None and job.get("search.random.noise") is None:
        job.set("search.random.noise", noise)
    # The weights file was what counted, unless a format priced itself.
    formats = job.get("export.formats", ["pt2", "onnx"])
    if isinstance(formats, list) and (job.get("budget.bytes") or job.swept("budget.bytes")):
        is_whole = job.get("budget.whole_file", True)
        priced_onnx = "pt2" not in formats and is_whole
        if not ("hf" in formats or "gguf" in formats or ("onnx" in formats and priced_onnx)):
            job.set("budget.file", "weights" if is_whole else "tensors")
    job.remove("budget.whole_file")


_JOB_STEPS = {1: _job_to_format_2, 2: _job_to_format_3}
"""What takes a job from each format to the next."""


def upgraded_job(job: Mapping[str, Any]) -> dict[str, Any]:
    """A job file's content, with the meaning that it had. One without a `format` is today's."""
    settings = _Settings(job, is_flat=False)
    return _upgraded(settings, _format_of(settings))


def job_for_stopped_run(job: Mapping[str, Any], started_with: Mapping[str, Any]) -> dict[str, Any]:
    """A user's job file, read as by the release that started the run which it is to carry on."""
    version = None if "format" in job else started_with.get(_STARTED_IN)
    return _upgraded(_Settings(job, is_flat=False), version)


def _upgraded_flat(content: dict[str, Any]) -> dict[str, Any]:
    settings = _Settings(content, is_flat=True)
    version = _format_of(settings)
    return content if version is None else _upgraded(settings, version) | {_STARTED_IN: version}


StoredSettings = Annotated[dict[str, Any], AfterValidator(_upgraded_flat)]
"""The settings that a run started with, by `key.path`. They take the same steps as its job."""


def _upgraded(job: _Settings, version: int | None) -> dict[str, Any]:
    if version is None:
        return job.content
    for each in range(version, FORMAT):
        _JOB_STEPS[each](job)
    return job.content | {"format": FORMAT}


def _format_of(job: _Settings) -> int | None:
    """None unless it is an older one. Both releases wrote `format: 1`, and all their settings."""
    version = job.get("format")
    if type(version) is not int or version not in _JOB_STEPS:
        return None
    is_whole = "task.peak" in job and "finetune.monitor.channel" in job
    is_first = is_whole and "model.keep" not in job and "model.fold" not in job
    return 2 if version == 1 and not is_first else version


def _upgraded_policy(settings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    unrecorded = {
        "bits": {"reduce_range": False, "matrices": False},
        "codebook": {"matrices": False},
        "sparsity": {"matrices": False},
    }
    return {method: unrecorded.get(method, {}) | own for method, own in settings.items()}


PolicySettings = Annotated[dict[str, dict[str, Any]], AfterValidator(_upgraded_policy)]
"""Each method's settings in policy.json. One that format 1 did not record was off."""


def upgraded_metric(metric: Any) -> Any:
    """Formats 1 and 2 stored a score's name, by which the report knew the rest."""
    if not isinstance(metric, dict) or "meaning" in metric:
        return metric
    meanings = {
        "map": "Mean average precision: how well predicted boxes match the true ones.",
        "miou": "Intersection over union of the predicted and true pixels, averaged over classes.",
        "mse": "Mean squared error.",
        "neighbours kept": (
            "The share of a sample's ten nearest neighbours that the original has too."
        ),
        "perplexity": "How many tokens a language model is in effect choosing among.",
        "psnr": "Peak signal-to-noise ratio, in decibels.",
        "top1": "The share of samples whose label is the model's first choice.",
        "top5": "The share of samples whose label is among the model's first five choices.",
        "top5 agreement": (
            "The share of samples whose original answer is among the model's first five."
        ),
    }
    verdicts: dict[str, dict[str, Any]] = {
        "agreement": {"large_drop": 0.15},
        "top5 agreement": {"large_drop": 0.15},
        "psnr": {"large_drop": 1.0, "decibels": (100.0, 30.0)},
        "neighbours kept": {
            "large_drop": 0.3,
            "counts_answers": False,
            "closeness": "The mean cosine to the original's vectors",
            "changes": "Test samples that have another nearest neighbour than before.",
        },
    }
    name = str(metric.get("name"))
    return {"meaning": meanings.get(name, "")} | verdicts.get(name, {}) | metric


def upgraded_latency_table(table: Any) -> Any:
    """Formats 1 and 2 timed each layer in one precision, and whole models for all else.

    Their `integer` stood for dynamic ranges too.
    """
    if not isinstance(table, dict) or table.get("format") not in (1, 2):
        return table

    def by_precision(times: Any) -> Any:
        precision = str(times.get("precision")) if isinstance(times, dict) else "float"
        return dict.fromkeys([precision, *["dynamic"] * (precision == "integer")], times)

    if isinstance(layers := table.get("layers"), dict):
        layers = {name: by_precision(times) for name, times in layers.items()}
    added = {"operations": (), "links": (), "terms": ("products", "activations", "constant")}
    return table | added | {"format": FORMAT, "layers": layers, "pull": 0.01}


OLD_AGENT_FILE = "agent.json"
"""Formats 1 and 2 saved an agent as this, and networks only in the file that is now the agent."""


def old_agent_text(path: Path) -> str | None:
    """The record of an agent that was saved as JSON; None for today's kind of file."""
    return None if path.suffix == ".safetensors" else read_text(path, _MOST_AGENT_BYTES)


def forget_old_work(store: Store) -> None:
    """Readies a stopped search of an earlier format to go on: its work is computed again.

    Its episodes' rewards were of another repair, so they are kept only for people to read.
    """
    if episodes := Journal(store, "episodes").read():
        store.write("earlier-episodes.jsonl", b"".join(line + b"\n" for line in episodes))
    for journal in ("episodes", "work/ledger"):
        Journal(store, journal).clear()
    for name in (*store.names("work/files"), "work/decisions.json", "work/clock.json"):
        store.delete(name)
