"""What calibration lends to an expert that few tokens reach: its block's other tokens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.data.batch import tensors_in

_KEPT_ROWS = 2048
_SHARED_IMPORTANCE = 0.1


class BlockRows:
    """A sample of the rows that each mixture's experts were given, to run any of them on."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        self._experts = {e.expert: model.get_submodule(e.expert) for e in layers if e.expert}
        self._rows: dict[str, Tensor] = {}
        self._lots: dict[str, Tensor] = {}
        """A random number for each row. The rows with the lowest stay, which is a fair sample."""
        self._arguments: dict[str, tuple[Any, Any]] = {}
        self._generator = torch.Generator().manual_seed(0)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, expert in self._experts.items():
                hook = partial(self._record, name.rpartition(".")[0])
                hooks.enter_context(expert.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _record(self, mixture: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not (args and isinstance(args[0], Tensor)) or tensors_in((args[1:], kwargs)):
            return  # A further tensor would belong to other rows.
        rows = torch.atleast_2d(args[0])
        kept = self._rows.get(mixture, rows[:0])
        if kept.shape[1:] != rows.shape[1:] or not len(rows):
            return
        drawn = torch.rand(len(rows), generator=self._generator)
        lots = torch.cat([self._lots.get(mixture, drawn[:0]), drawn])
        positions = rows[0].numel() // max(rows.shape[1:])
        self._lots[mixture], stay = lots.topk(
            min(len(lots), max(_KEPT_ROWS // positions, 2)), largest=False
        )
        self._rows[mixture] = torch.cat([kept, rows])[stay.to(rows.device)]
        self._arguments[mixture] = args[1:], kwargs

    def run(self, expert: str) -> None:
        """Runs an expert on its mixture's rows, if any were seen."""
        if (mixture := expert.rpartition(".")[0]) in self._rows:
            args, kwargs = self._arguments[mixture]
            self._experts[expert](self._rows[mixture].clone(), *args, **kwargs)


def with_shared_importance(
    importance: Mapping[str, Tensor], layers: Sequence[Layer]
) -> dict[str, Tensor]:
    """Moves each expert's importance towards its block's mean, as other data may reach any."""
    roles, shared = defaultdict[str, list[str]](list), dict(importance)
    for layer in filter(lambda each: each.expert, layers):
        roles[layer.role].append(layer.name)
    for names in roles.values():
        if reached := [importance[name] for name in names if name in importance]:
            mean, none = torch.stack(reached).mean() * len(reached) / len(names), 0 * reached[0]
            shared |= {n: importance.get(n, none).lerp(mean, _SHARED_IMPORTANCE) for n in names}
    return shared
