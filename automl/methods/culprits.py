"""Finds by halving which of several changes to a model make a trial fail."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Change = TypeVar("Change")
Fault = TypeVar("Fault")


def culprits(
    check: Callable[[Sequence[Change]], Fault | None], changes: Sequence[Change]
) -> Iterator[tuple[Change, Fault]]:
    """Each change that cannot be made together with the sound ones before it, and its fault.

    Nearly always one trial proves them all. No trial is run beyond the last culprit that is taken.
    """
    sound, waiting = list[Change](), [changes] if changes else []
    while waiting:
        doubted = waiting.pop()
        if (fault := check([*sound, *doubted])) is None:
            sound += doubted
        elif len(doubted) == 1:
            yield doubted[0], fault
        else:
            middle = len(doubted) // 2
            waiting += [doubted[middle:], doubted[:middle]]
