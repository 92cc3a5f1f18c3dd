"""Where a transformers model came from, and so where its tokenizer and other files are."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from automl.errors import import_extra

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_ATTRIBUTE = "_automl_origins"


class Origin(NamedTuple):
    """A folder, or a name on the hub at one revision."""

    location: str
    revision: str = "main"

    def find(self, name: str) -> Path | None:
        """A local copy of one of its files. A model in memory may have outlived its folder."""
        cached_file = import_extra("transformers", "hf").utils.cached_file
        with suppress(OSError, ValueError):
            return Path(cached_file(self.location, name, revision=self.revision))
        return None


def note_origin(model: Any, origin: Origin) -> None:
    """Puts it before those that the model has, as an adapter's files outrank its base's."""
    vars(model)[_ATTRIBUTE] = (origin, *vars(model).get(_ATTRIBUTE, ()))


def origins_of(model: Any) -> tuple[Origin, ...]:
    name = getattr(model, "name_or_path", "")
    noted: tuple[Origin, ...] = vars(model).get(_ATTRIBUTE, ())
    is_known = not name or name in (each.location for each in noted)
    return noted if is_known else (*noted, Origin(name))


def origin_with(model: Any, *names: str) -> Origin | None:
    """The first of the model's origins that has one of these files."""
    return next((each for each in origins_of(model) if any(map(each.find, names))), None)
