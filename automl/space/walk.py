"""A forward pass that stops at each layer, with the shortcut that its output will meet."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from automl.analysis.calls import LayerCall, LayerInterceptor
from automl.analysis.dataflow import operation_name
from automl.analysis.layers import ADDITIONS, Layer

Visit = Callable[[LayerCall, Tensor | None], None]
"""Gets a call that has not run yet and its shortcut. It may change the layer's weights."""


class LayerWalk(LayerInterceptor):
    """A shortcut is often computed after the layer that it joins. Such a layer is therefore put
    off: a placeholder travels to the addition, where the layer is visited and then run.
    """

    sees_transposed = True

    def __init__(
        self, model: nn.Module, layers: Sequence[Layer], visit: Visit, tokens: Tensor | None = None
    ) -> None:
        super().__init__(model, [layer for layer in layers if layer.calls == 1], tokens)
        self._visit = visit
        self._put_off: dict[int, tuple[Tensor, Callable[[], Tensor], LayerCall]] = {}

    def on_layer(self, call: LayerCall) -> Tensor:
        if not call.layer.residual:
            self._visit(call, None)
            return call.run()
        source, shape = call.arguments["input"], call.output_shape
        is_channels_last = (
            source.ndim == 4 and call.layer.kind != "linear" and source.stride(1) == 1
        )
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        placeholder = torch.empty(
            shape, dtype=source.dtype, device=source.device, memory_format=layout
        )
        self._put_off[id(placeholder)] = (placeholder, call.run, call)
        return placeholder

    def on_other(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [*args, *kwargs.values()]
        waiting = next((id(each) for each in operands if id(each) in self._put_off), None)
        if waiting is None:
            return func(*args, **kwargs)
        placeholder, compute, call = self._put_off[waiting]
        operation = operation_name(func)
        if operation in ADDITIONS:
            del self._put_off[waiting]
            others = [each for each in operands if isinstance(each, Tensor)]
            self._visit(call, others[1] if others[0] is placeholder else others[0])
            placeholder.copy_(compute())
            return func(*args, **kwargs)
        result = placeholder if operation == "batch_norm" else func(*args, **kwargs)
        if not isinstance(result, Tensor):  # A question about its shape or type.
            return result
        # The norm, and whatever hooks do to the output, are put off with the layer.
        self._put_off[waiting] = (placeholder, lambda: func(compute(), *args[1:], **kwargs), call)
        return placeholder
