"""A quantised activation on a model: a hook at a module's input or output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from automl.methods.quantisation.onnx_ops import onnx_operator
from automl.models.attachments import Attachment, TrainingStep, attachments_of

Side = Literal["input", "output"]


@dataclass(eq=False)
class QuantisedActivation(Attachment):
    """Fake quantisation of a module's input or output, with one step and zero point."""

    kind = "activation"
    stored_bytes = 8

    target: str
    side: Side
    bits: int
    step: float
    zero: int
    delay: int = 0
    symmetric: bool = False
    """Whether it exports as int8 with a zero point of 0, as TensorRT needs. `zero` is then 128."""
    mode: Literal["on", "off", "onnx"] = "on"

    def install(self, model: nn.Module) -> None:
        super().install(model)
        module = model.get_submodule(self.target)
        if self.side == "input":
            self._hook = module.register_forward_pre_hook(self._on_input).id
        else:
            self._hook = module.register_forward_hook(self._on_output).id

    def uninstall(self, model: nn.Module) -> None:
        super().uninstall(model)
        module = model.get_submodule(self.target)
        del (module._forward_pre_hooks if self.side == "input" else module._forward_hooks)[
            self._hook
        ]

    def store(
        self, model: nn.Module, *, resumable: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        facts = {
            "side": self.side,
            "bits": self.bits,
            **({"delay": self.delay} if self.delay else {}),
            **({"symmetric": True} if self.symmetric else {}),
        }
        return facts, {f"{self.side}_range": torch.tensor([self.step, self.zero])}

    @classmethod
    def restore(
        cls,
        target: str,
        facts: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        earlier: Sequence[Attachment] = (),
    ) -> tuple[Self, dict[str, Tensor]]:
        step, zero = tensors[f"{facts['side']}_range"].tolist()
        options = facts.get("delay", 0), facts.get("symmetric", False)
        return cls(target, facts["side"], facts["bits"], step, int(zero), *options), {}

    def at_step(
        self, model: nn.Module, now: TrainingStep, earlier: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        self.mode = "on" if now.step >= self.delay else "off"
        return {}

    def end_training(self, model: nn.Module) -> None:
        self.mode = "on"

    def lower(
        self, target: str, model: nn.Module, unfolded: nn.Module, factors: Mapping[str, Tensor]
    ) -> None:
        if target == "onnx":
            self.mode = "onnx"

    def _on_input(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._quantise(args[0]), *args[1:])

    def _on_output(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._quantise(output)

    def _quantise(self, values: Tensor) -> Tensor:
        top = 2**self.bits - 1
        if self.mode != "on":
            return values if self.mode == "off" else self._in_onnx(values, top)
        if values.requires_grad and not torch.compiler.is_exporting():
            # The gradient passes straight through, except where the value is clipped.
            return torch.fake_quantize_per_tensor_affine(
                values.float(), self.step, self.zero, 0, top
            ).to(values.dtype)
        levels = (values.float() / self.step).round_().clamp_(-self.zero, top - self.zero)
        return levels.mul_(self.step).to(values.dtype)

    def _in_onnx(self, values: Tensor, top: int) -> Tensor:
        dtype, zero = (torch.int8, 0) if self.symmetric else (torch.uint8, self.zero)
        grid = torch.tensor(self.step), torch.tensor(zero, dtype=dtype)
        levels = onnx_operator("QuantizeLinear", values, *grid, dtype=dtype, like=values)
        if self.bits < 8:
            # Clipping the integers leaves the layer before fused with its QuantizeLinear.
            ends = (torch.tensor(end, dtype=torch.uint8) for end in (0, top))
            levels = onnx_operator("Clip", levels, *ends, dtype=torch.uint8, like=values)
        return onnx_operator("DequantizeLinear", levels, *grid, dtype=torch.float32, like=values)


@dataclass(eq=False)
class DynamicActivation(QuantisedActivation):
    """Fake quantisation over each call's own range, as ONNX's DynamicQuantizeLinear does it."""

    kind = "dynamic"
    stored_bytes = 0

    side: Side = "input"
    bits: int = 8
    step: float = 0.0
    zero: int = 0

    @property
    def is_fine(self) -> bool:
        return True  # Unlike a fixed range, it follows whatever training does to the activations.

    scales: Tensor | None = None
    """What each channel is divided by while it is rounded. The layer's weights store it."""

    def install(self, model: nn.Module) -> None:
        readers = (self.target, f"{self.target}.first")
        own = (
            getattr(e, "column_scale", None) for e in attachments_of(model) if e.target in readers
        )
        self.scales = next((each for each in own if each is not None and (each != 1).any()), None)
        super().install(model)

    def store(
        self, model: nn.Module, *, resumable: bool
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"bits": self.bits, **({"delay": self.delay} if self.delay else {})}, {}

    @classmethod
    def restore(
        cls,
        target: str,
        facts: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        earlier: Sequence[Attachment] = (),
    ) -> tuple[Self, dict[str, Tensor]]:
        return cls(target, bits=facts["bits"], delay=facts.get("delay", 0)), {}

    def _quantise(self, values: Tensor) -> Tensor:
        if self.mode == "off":
            return values
        plain, top = values.detach().float(), 2**self.bits - 1
        scales = None if self.scales is None else self.scales.to(plain.device)
        plain = plain if scales is None else plain / scales
        low, high = plain.min().clamp_max(0), plain.max().clamp_min(0)
        step = ((high - low) / top).clamp_min(1e-30)
        zero = (-low / step).round()
        levels = (plain / step).round_().clamp_(-zero, top - zero)
        rounded = levels.mul_(step if scales is None else step * scales).to(values.dtype)
        if values.requires_grad and not torch.compiler.is_exporting():
            return values + (rounded - values.detach())
        return rounded
