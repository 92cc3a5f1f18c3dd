"""Loading a job's data, and dividing it into disjoint train, reward and test splits."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from automl.config.inputs import IN_MEMORY, DataSettings, is_uri, split_callable
from automl.config.schema import SampleSettings
from automl.data.array_files import (
    CIFAR_NAME_FILES,
    is_cifar_file,
    is_idx_file,
    read_cifar_folder,
    read_idx_folder,
    read_npz,
)
from automl.data.arrays import open_arrays
from automl.data.folders import EXTENSIONS, has_images, open_image_folder
from automl.data.hf_datasets import is_dataset, written_out
from automl.data.layouts import files_under, is_stray, unused_files
from automl.data.numbering import numbered_for
from automl.data.objects import open_objects
from automl.data.splits import PARTS, DataSource, Split, Subset, Unlabelled, part_named, unused_note
from automl.data.tables import TABLE_EXTENSIONS, TEXT_EXTENSIONS, open_tables, tables_in, texts_in
from automl.data.text_files import JSON_LINES
from automl.errors import InputError, did_you_mean
from automl.models.conventions import Conventions, use_padding
from automl.models.user_code import call_user_code

_FORMS = (
    "a folder of images, CIFAR or IDX files, an .npz, CSV, TSV, Parquet, .jsonl or .txt file, "
    "hf:NAME or file.py:callable"
)
NO_DATA = (
    "Give some of the model's inputs as the data (--data, or data.source): a few hundred, with or "
    "without labels."
)
_MAX_WRAPPERS = 4
MAX_HELD_OUT_TEST = 10_000
MIN_SAMPLES = 2

Reader = Callable[[Path, DataSettings, Conventions], DataSource]


def open_path(path: Path, settings: DataSettings, model: Conventions) -> DataSource:
    """The general reader, which tells the form of the data by its names or its content."""
    return (_open_folder if path.is_dir() else _open_file)(path, settings, model)


def _open_source(
    place: str, settings: DataSettings, model: Conventions, read: Reader
) -> DataSource:
    if is_uri(place):
        raise InputError(f"{place} is not local. Download it and set data.source to it.")
    path = Path(place).expanduser().absolute()
    try:
        if not path.exists():
            hint = did_you_mean(path.name, (each.name for each in path.parent.glob("*")))
            raise InputError(f"There is no data at {path}.{hint} Set data.source to {_FORMS}.")
        source = read(path, settings, model)
    except OSError as error:
        raise InputError(f"The data at {path} cannot be read ({error}). Check it.") from error
    # The notes go into the report, which is shared.
    above = f"{path.parent}{os.sep}"
    return replace(source, notes=[note.replace(above, "") for note in source.notes])


def _open_dataset(
    name: str, settings: DataSettings, model: Conventions, read: Reader
) -> DataSource:
    with written_out(name, settings.args, as_text=model.predicts_next_token) as (folder, notes):
        source = _open_source(str(folder), settings, model, read)
    return replace(source, notes=[*notes, *source.notes])


def _open_file(path: Path, settings: DataSettings, model: Conventions) -> DataSource:
    if path.suffix.lower() == ".npz":
        arrays, unused = read_npz(path)
        source = open_arrays(arrays, str(path), settings, model)
        return replace(source, notes=unused_note(f"Arrays in {path}", unused))
    if path.suffix.lower() in (*TABLE_EXTENSIONS, *TEXT_EXTENSIONS):
        return open_tables({"train": [path]}, settings, model)
    if is_idx_file(path.name) or is_cifar_file(path.name):
        return _open_folder(path.parent, settings, model)
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2"):
        raise InputError(f"{path} is an archive. Unpack it and set data.source to the folder.")
    raise InputError(f"{path} is not a form of data that is read. Set data.source to {_FORMS}.")


def _open_folder(root: Path, settings: DataSettings, model: Conventions) -> DataSource:
    def noting_the_rest(source: DataSource, *read: Iterable[Path]) -> DataSource:
        used = {path.relative_to(root).as_posix() for paths in read for path in paths}
        rest = unused_files(root, set(files_under(root)) - used)
        return replace(source, notes=[*source.notes, *rest])

    folder, visited = root, []
    # Archives and torchvision's downloads wrap the data in folders of their own.
    for _ in range(_MAX_WRAPPERS):
        visited.append(folder)
        entries = [entry for entry in os.scandir(folder) if not is_stray(entry.name)]
        files = [entry.name for entry in entries if entry.is_file()]
        inner = [entry.name for entry in entries if entry.is_dir()]
        if any(map(is_idx_file, files)):
            source = open_arrays(read_idx_folder(folder), str(folder), settings, model)
            return noting_the_rest(source, (folder / name for name in files if is_idx_file(name)))
        if any(map(is_cifar_file, files)):
            arrays, classes = read_cifar_folder(folder)
            source = open_arrays(arrays, str(folder), settings, model, classes)
            own = (name for name in files if is_cifar_file(name) or name in CIFAR_NAME_FILES)
            return noting_the_rest(source, (folder / name for name in own))
        archives = [name for name in files if name.lower().endswith(".npz")]
        # A table beside images or arrays only describes them.
        if not archives and not has_images(folder) and (tables := tables_in(folder)):
            return noting_the_rest(open_tables(tables, settings, model), *tables.values())
        if len(inner) > 1 or any(map(part_named, inner)):
            break
        if any(name.lower().endswith(EXTENSIONS) for name in files):
            break
        if len(archives) == 1:
            path = folder / archives[0]
            return noting_the_rest(_open_file(path, settings, model), [path])
        if archives:
            raise InputError(f"{folder} holds several .npz files. Set data.source to one of them.")
        if not inner or _texts_outweigh(folder, files, folder / inner[0]):
            break
        folder = folder / inner[0]
    # Text files come last, as they also lie beside every other kind of data.
    if not has_images(root) and (texts := texts_in(visited[::-1])):
        return noting_the_rest(open_tables(texts, settings, model), *texts.values())
    return open_image_folder(root, settings, model)


def _texts_outweigh(folder: Path, files: Iterable[str], inner: Path) -> bool:
    """Whether the inner folder only describes these files, as judgements do a corpus."""
    texts = (folder / name for name in files if name.lower().endswith(JSON_LINES))
    size = sum(path.stat().st_size for path in texts)
    return size > 0 and size > sum((inner / name).stat().st_size for name in files_under(inner))


@dataclass(frozen=True)
class Data:
    """A job's splits and their preprocessing. `calibration` is the start of `train`."""

    train: Split
    calibration: Split
    reward: Split
    test: Split
    rewards_from_train: bool
    test_held_out: bool
    preprocessing: dict[str, Any]
    preprocessing_files: dict[str, bytes]
    fingerprint: str
    label_problem: str | None = None
    label_origin: str = ""
    notes: tuple[str, ...] = ()
    tokenizer: Any = None
    test_kinds: Sequence[str] = ()
    """The kind of each test text, where a language model wrote some of them."""
    kept_files: Mapping[str, bytes] = field(default_factory=dict)
    """What a run has to store in order to get this data again, by its path there."""
    label_samples: int = 64
    """How many samples show a task what the labels are. Fewer, where each takes long to make."""

    def wrapped(self, wrap: Callable[[Split], Split]) -> "Data":
        names = ("train", "calibration", "reward", "test")
        splits: dict[str, Any] = {name: wrap(getattr(self, name)) for name in names}
        return replace(self, **splits)

    def without_labels(self) -> "Data":
        return replace(self.wrapped(Unlabelled), label_problem=None)


def load_data(
    settings: DataSettings,
    samples: SampleSettings,
    conventions: Conventions | None = None,
    model: nn.Module | None = None,
    read: Reader = open_path,
) -> Data:
    """Loads `data.source`. Files, but not a callable's data, get the model's preprocessing.

    A `model` decides how classes are numbered, and is told which token pads the texts.
    """
    if settings.source is None:
        raise InputError(NO_DATA)
    if settings.source == IN_MEMORY:
        raise InputError("This job's data was passed from Python. Set data.source to its files.")
    is_set = is_dataset(settings.source)
    if split_callable(settings.source) and not is_set:
        returned = call_user_code(settings.source, settings.args, "data", settings.seed)
        return data_from_objects(returned, settings, samples, model)
    if settings.args and not is_set:
        raise InputError(
            "data.args are for a file.py:callable, and the source is not. Remove them."
        )
    conventions = conventions or Conventions()
    source = (_open_dataset if is_set else _open_source)(
        settings.source, settings, conventions, read
    )
    if model is not None:
        if source.tokenizer is not None:
            use_padding(model, source.tokenizer.pad_token_id)
        source = numbered_for(model, source, conventions)
    return _divide(source, settings.seed, samples)


def data_from_objects(
    data: Any, settings: DataSettings, samples: SampleSettings, model: nn.Module | None = None
) -> Data:
    """From a Dataset, DataLoader or list, or a mapping of train, val and test to such."""
    return _divide(open_objects(data, settings, samples, model), settings.seed, samples)


def _divide(source: DataSource, seed: int, samples: SampleSettings) -> Data:
    parts: dict[str, Subset] = {}
    fingerprints: dict[str, str] = {}
    notes = list(source.notes)
    for number, name in enumerate(PARTS):
        if name not in source.parts:
            continue
        if len(source.parts[name]) == 0:
            raise InputError(f"The data's {name} split is empty. Fill it or leave it out.")
        fingerprint = source.parts[name].fingerprint()
        # The same samples given twice count once, or the test would have chosen the policy.
        if fingerprint not in fingerprints.values():
            fingerprints[name] = fingerprint
            parts[name] = Subset.shuffled(source.parts[name], (seed, number))
        else:
            notes.append(f"The data's {name} split repeats another, and is not used.")
    for note in notes:
        logging.getLogger(__name__).warning(note)

    train, reward, test = _fill_missing(parts, samples)
    if min(len(train), len(reward), len(test)) < min(
        MIN_SAMPLES, samples.most_calibration, samples.most_reward
    ):
        counts = ", ".join(f"{len(part)} in {name}" for name, part in parts.items())
        raise InputError(
            f"The data has too few samples ({counts}) to give calibration, rewards and the test "
            f"{MIN_SAMPLES} each. Give more; a few hundred are a useful minimum."
        )
    described = json.dumps([fingerprints, source.preprocessing, seed], sort_keys=True)
    return Data(
        train=train,
        calibration=train.cut(samples.most_calibration)[0],
        reward=reward,
        test=test,
        rewards_from_train="train" in parts and "val" not in parts,
        test_held_out="test" not in parts,
        preprocessing=source.preprocessing,
        preprocessing_files=source.files,
        fingerprint=hashlib.sha256(described.encode()).hexdigest(),
        label_problem=source.label_problem,
        label_origin=source.label_origin,
        notes=tuple(notes),
        tokenizer=source.tokenizer,
    )


def _fill_missing(
    parts: dict[str, Subset], samples: SampleSettings
) -> tuple[Subset, Subset, Subset]:
    """Train, val and test, with those that the source lacks cut from the others."""
    parts = dict(parts)

    def carve(name: str, donor: str, divisor: int, limit: int) -> None:
        parts[name], parts[donor] = parts[donor].cut(min(limit, len(parts[donor]) // divisor))

    if "train" not in parts:
        carve("train", "val" if "val" in parts else "test", 3, samples.most_calibration)
        if "val" not in parts:
            carve("val", "test", 2, samples.most_reward)
    if "test" not in parts:
        donor, divisor = ("val", 2) if "val" in parts else ("train", 5)
        carve("test", donor, divisor, MAX_HELD_OUT_TEST)
    if "val" not in parts:
        carve("val", "train", 5, samples.most_reward)
    return parts["train"], parts["val"], parts["test"]
