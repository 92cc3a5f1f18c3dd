"""Data sets of the `datasets` library, written out as the files that every task reads."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from automl.config.inputs import split_library
from automl.data.splits import PARTS, part_named, spread_rows, unused_note
from automl.errors import InputError, import_extra
from automl.models.user_code import blamed_on_input

_ARGUMENTS = ("name", "revision", "data_dir")
_MOST_ROWS = 100_000


def is_dataset(source: str) -> bool:
    """Whether it is `hf:NAME`, or a folder that `save_to_disk` wrote."""
    if library := split_library(source):
        return library[0] == "hf"
    folder = Path(source).expanduser()
    is_split = all((folder / name).is_file() for name in ("state.json", "dataset_info.json"))
    return is_split or (folder / "dataset_dict.json").is_file()


@contextmanager
def written_out(
    source: str, args: Mapping[str, Any], *, as_text: bool
) -> Iterator[tuple[Path, list[str]]]:
    """A temporary folder with a Parquet or JSON Lines file for each split, and what it lacks."""
    splits = _loaded(source, args)
    chosen = _by_part(list(splits))
    notes = unused_note(f"Splits of {Path(source).name}", splits.keys() - set(chosen.values()))
    with TemporaryDirectory() as temporary:
        folder = Path(temporary, re.split(r"[:/\\]", source.rstrip("/\\"))[-1] or "data")
        folder.mkdir()
        for part, name in chosen.items():
            if len(rows := splits[name]) > _MOST_ROWS:
                notes.append(f"{_MOST_ROWS:,} of the {len(rows):,} rows of {name} are used.")
                rows = rows.select(spread_rows(len(rows), _MOST_ROWS), keep_in_memory=True)
            with blamed_on_input(f"Reading the {name} split of {source}", "Check it."):
                if as_text:
                    rows.to_json(folder / f"{part}.jsonl")
                else:
                    rows.to_parquet(folder / f"{part}.parquet")
        try:
            yield folder, notes
        except InputError as error:
            raise InputError(str(error).replace(str(folder), source)) from error


def _loaded(source: str, args: Mapping[str, Any]) -> dict[str, Any]:
    library, named = import_extra("datasets"), split_library(source)
    if int(library.__version__.partition(".")[0]) < 4:
        raise InputError("Before release 4, datasets can run a data set's own code. Upgrade it.")
    if unknown := args.keys() - set(_ARGUMENTS if named else ()):
        raise InputError(
            f"data.args.{min(unknown)} is not for {source}. hf:NAME takes {', '.join(_ARGUMENTS)}."
        )
    advice = "Check the name and the network. A configuration is chosen by data.args.name."
    with blamed_on_input(f"Loading {source}", advice if named else "Save it again."):
        if named:
            found = library.load_dataset(named[1], **args)
        else:
            found = library.load_from_disk(str(Path(source).expanduser()))
    return dict(found) if isinstance(found, Mapping) else {"train": found}


def _by_part(names: list[str]) -> dict[str, str]:
    """The split for each part: the one of that name, or else such as `validation_matched`."""
    found: dict[str | None, str] = {}
    for name in sorted(names, key=lambda each: part_named(each) is None):
        found.setdefault(next(filter(None, map(part_named, re.split(r"[\W_]+", name))), None), name)
    parts = {part: found[part] for part in PARTS if part in found}
    return parts or dict(zip(["train"], names, strict=False))
