"""The attributes in which an attention module keeps the number of its heads.

They are known by their names. A wrong or missing one is harmless, as the proof then fails.
"""

import re
from collections.abc import Iterable
from itertools import takewhile

from torch import nn

_GROWS_WITH_HEADS = re.compile(
    r"_?((\w+_)?n?heads(_q|_kv)?|(n|num)_?(kv_)?head|all_head_size|split_size|inner_dim"
    r"|(\w+_)?(attn|attention)_(dim|hidden_size))"
)


def head_attributes(model: nn.Module, modules: Iterable[str], heads: int) -> dict[str, int]:
    """What each head adds to each attribute, sought from the modules up to their common parent."""
    paths = [name.split(".") if name else [] for name in modules]
    top = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
    owners = {tuple(path[:depth]) for path in paths for depth in range(top, len(path) + 1)}
    return {
        ".".join([*owner, name]): value // heads
        for owner in sorted(owners)
        for name, value in vars(model.get_submodule(".".join(owner))).items()
        if type(value) is int and value % heads == 0 and _GROWS_WITH_HEADS.fullmatch(name)
    }
