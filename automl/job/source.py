"""The forms that `model.source` and `data.source` take."""

import re

LIBRARIES = ("zoo", "torchvision", "timm", "hf")
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def is_uri(source: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+://", source) is not None


def split_library(source: str) -> tuple[str, str] | None:
    """The library and the model's name in `timm:resnet50`."""
    library, colon, name = source.partition(":")
    return (library.lower(), name.strip()) if colon and library.lower() in LIBRARIES else None


def split_callable(source: str) -> tuple[str, str] | None:
    """The file or module, and the name, in `file.py:callable` or `package.module:callable`."""
    match = re.fullmatch(rf"(.+\.py|{_DOTTED}): ?({_DOTTED})", source)
    if match is None or is_uri(source) or re.fullmatch("[A-Z]", match[1]):  # A Windows drive.
        return None
    return match[1], match[2]
