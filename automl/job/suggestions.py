"""Help for misspelt names."""

import difflib
from collections.abc import Iterable


def did_you_mean(written: str, known: Iterable[str], count: int = 1, cutoff: float = 0.6) -> str:
    """A sentence with a leading space, or nothing when no name is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(written.lower(), by_lower_case, count, cutoff)
    return f" Did you mean {' or '.join(by_lower_case[name] for name in close)}?" if close else ""
