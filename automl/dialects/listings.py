"""Finding another tool's list in its text, and the layer of each entry."""

import re
from collections.abc import Sequence

from automl.dialects.outline import ListedLayer
from automl.errors import InputError
from automl.job.ratio_list import RatioList, parse_ratio_list
from automl.job.ratio_order import in_order

_LOGGED = re.compile(r"best[ _]policy: *(\[.*)", re.IGNORECASE)
_NUMPY_SCALAR = re.compile(r"\b(?:np|numpy)\.\w{1,10}\(([^()]{1,40})\)")


def logged_list(text: str) -> str:
    """The list on a log's last `best policy` line, or all of a text that is no log."""
    if logged := _LOGGED.findall(text):
        text, depth = logged[-1], 0
        for bracket in re.finditer(r"[\[\]]", text):
            depth += 1 if bracket[0] == "[" else -1
            if depth == 0:
                return _NUMPY_SCALAR.sub(r"\1", text[: bracket.end()])
        raise InputError("its last `best policy` line is cut off. Remove that line.")
    if re.search(r"episode_reward|best[ _]reward", text):
        raise InputError("it is a log with no `best policy: [...]` line. Give a finished one.")
    return _NUMPY_SCALAR.sub(r"\1", text)


def parse_numbers(text: str) -> RatioList:
    listed = parse_ratio_list(text)
    if listed.method:
        raise InputError("it is automl's own ratio list. Leave out the dialect.")
    return listed


def require_shares(listed: RatioList, meaning: str) -> RatioList:
    for position, value in enumerate(listed.values, start=1):
        if value > 1:
            raise InputError(
                f"entry {position} is {value:g}. Give the share of input channels {meaning}: "
                "from 0 to 1, or a percentage such as 50%."
            )
    return listed


def entries_for(
    listed: RatioList, layers: Sequence[ListedLayer], order: str, if_short: str = ""
) -> list[float]:
    """One value for each layer. `order` says which layers the dialect lists."""
    names = [layer.name for layer in layers]
    if listed.names is not None:
        return in_order(listed.names, listed.values, names, "listed layer")
    if (count := len(listed.values)) != len(layers):
        ends = f", from {names[0]} to {names[-1]}" if names else ""
        raise InputError(
            f"The list has {count} entries but the model needs {len(layers)}: {order}{ends}. "
            + (if_short if if_short and count < len(layers) else "Check the dialect and the model.")
        )
    return listed.values
