"""What lets a reader check a report: what the run was made of and on, and samples that changed."""

import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor, nn

from automl.config.schema import Job
from automl.data.folders import ImageFiles
from automl.data.splits import Split, Subset, Wrapped, origin
from automl.data.tables import TableSamples
from automl.latency.measure import describe_machine
from automl.models.huggingface import is_transformers_model
from automl.models.origins import origins_of
from automl.runs.model_card import ModelCard
from automl.runs.result import ChangedSample, Provenance
from automl.runs.sharing import shared_card, shared_text
from automl.runs.work_results import ChangedAnswer
from automl.task.task import Task

_PACKAGES = ("automl-compress", "torch", "onnxruntime")
_LONGEST_TEXT = 160
_DIGEST = 12


def provenance(job: Job, task: Task, card: ModelCard, weights: str) -> Provenance:
    """`weights` is the original's fingerprint. Sources lose their folders and queries."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(task.model).__mro__}
    versions = {"Python": platform.python_version()}
    for name in (*_PACKAGES, *sorted(libraries & {"transformers", "timm", "torchvision"})):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    data = card.model_copy(update={"source": job.data.source or "the model's own text"})
    return Provenance(
        date=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        processor=describe_machine({"device": "cpu", "runtime": "torch"})["processor"],
        versions=versions,
        model=shared_card(card).source,
        revision=None if job.model.weights else _hub_revision(task.model),
        weights=weights[:_DIGEST],
        data=shared_card(data).source,
        data_fingerprint=task.data.fingerprint[:_DIGEST],
        test_split=len(task.data.test),
    )


def _hub_revision(model: nn.Module) -> str | None:
    """The commit that the hub's cache has for the model, which asks nothing of the network."""
    places = [(*each, "config.json") for each in origins_of(model)]
    if name := getattr(model, "pretrained_cfg", {}).get("hf_hub_id"):
        name, _, revision = name.partition("@")
        places.append((name, revision or "main", "model.safetensors"))
    for location, revision, file in places if find_spec("huggingface_hub") else ():
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # A folder is no name on the hub.
            if isinstance(path := try_to_load_from_cache(location, file, revision=revision), str):
                return Path(path).parent.name
    return None


def changed_samples(task: Task, answers: Sequence[ChangedAnswer]) -> Iterator[ChangedSample]:
    """The test samples with these answers, in the user's own terms."""
    kind, test, names = task.objective.answer, task.data.test, _class_names(task)

    def said(answer: float) -> str:
        if kind == "neighbour":
            return _described(test, int(answer))
        if kind == "class":
            return names.get(int(answer), str(int(answer)))
        return f"{answer:.4g}"

    for each in answers:
        label = test.batch([each.sample]).target
        is_single = isinstance(label, Tensor) and label.numel() == 1
        is_single &= kind != "neighbour"
        yield ChangedSample(
            sample=_described(test, each.sample),
            before=said(each.before),
            after=said(each.after),
            label=said(label.item()) if is_single else None,
        )


def _class_names(task: Task) -> Mapping[int, str]:
    names = dict(enumerate(task.data.preprocessing.get("classes") or ()))
    if is_transformers_model(task.model):
        own: Mapping[int, str] = getattr(task.model.config, "id2label", None) or {}
        names |= {n: str(name) for n, name in own.items() if name != f"LABEL_{n}"}
    if find_spec("timm") and any(re.fullmatch(r"n\d{8}", each) for each in names.values()):
        from timm.data import ImageNetInfo

        known = ImageNetInfo()
        words = dict(zip(known.label_names(), known.label_descriptions(), strict=True))
        names = {n: words.get(name, name).partition(",")[0] for n, name in names.items()}
    return names


def _described(split: Split, index: int) -> str:
    """A sample's text, or else its file's name or its place."""
    while isinstance(split, Subset | Wrapped):
        index = int(split.rows[index]) if isinstance(split, Subset) else index
        split = split.samples
    if isinstance(split, ImageFiles):
        return Path(split.origin(index)).relative_to(split.folder).as_posix()
    if not isinstance(split, TableSamples):
        return shared_text(origin(split, index))
    if (records := split.records).has_images:
        return f"sample {index + 1} of {records.paths[0].name}"
    cells = (next(records.column([index], n)).decode() for n in range(records.width))
    texts = (" ".join(shared_text(each).split()) for each in cells)
    return " | ".join(t if len(t) <= _LONGEST_TEXT else f"{t[:_LONGEST_TEXT]}..." for t in texts)
