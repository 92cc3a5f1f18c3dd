"""The memory that one process may hold without thought, and each cache's share of it.

Only what changes no result may follow it: a run must give the same bytes on any worker. Limits that
decide how many samples or rows are used are constants beside the code that they limit.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

import psutil

Cache = Literal["refits", "bases", "rounded", "references", "shards", "batches"]

_MOST_BUDGET = 3 * 2**30
"""A large machine runs as many more workers."""
_MEGABYTES: dict[Cache, int] = {
    "refits": 64,
    "bases": 256,
    # The four or five widths that a search tries for each layer of a model with 135M weights.
    "rounded": 384,
    "references": 1024,
    "shards": 192,
    "batches": 512,
}
"""At the largest budget."""


@cache
def memory_budget() -> int:
    """An eighth of the machine's memory, or of its container's, up to 3 GiB."""
    total = min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])
    return min(total // 8, _MOST_BUDGET)


def cache_bytes(name: Cache) -> int:
    """What this cache may hold in one process."""
    return _MEGABYTES[name] * 2**20 * memory_budget() // _MOST_BUDGET


def cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's control group and of those around it, v1 or v2."""
    lines: list[str] = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):  # A container sees its own group as the outermost.
            with suppress(OSError, ValueError):  # No limit is written as "max".
                yield int((root / "sys/fs/cgroup" / controllers / group / name).read_text())
