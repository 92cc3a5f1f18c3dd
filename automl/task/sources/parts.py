"""The names that people give to the parts of their data."""

from collections.abc import Iterable

from automl.errors import InputError

PARTS = ("train", "val", "test")
_SYNONYMS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
}


def part_named(name: str) -> str | None:
    return next((part for part, names in _SYNONYMS.items() if name.lower() in names), None)


def parts_among(names: Iterable[str], where: str) -> dict[str, str]:
    """The written name of each part that is present."""
    found: dict[str, str] = {}
    for name in names:
        if part := part_named(name):
            if part in found:
                raise InputError(f"{where} has both {found[part]} and {name}. Keep one of them.")
            found[part] = name
    return {part: found[part] for part in PARTS if part in found}
