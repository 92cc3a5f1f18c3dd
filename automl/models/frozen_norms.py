"""Detectors' frozen batch norms as real ones, which can be folded into the layers before them."""

from typing import Any, Self

from torch import nn

_LIBRARIES = ("transformers.", "torchvision.")
_TENSORS = ("weight", "bias", "running_mean", "running_var")
_USUAL_EPS = 1e-5


class FrozenNorm(nn.BatchNorm2d):
    """A batch norm that never trains. It has the buffers of the one that it replaces."""

    def __init__(self, given: nn.Module) -> None:
        eps = getattr(given, "eps", _USUAL_EPS)
        super().__init__(len(given.get_buffer("weight")), eps, affine=False)
        for name in _TENSORS:
            delattr(self, name)
            self.register_buffer(name, given.get_buffer(name))
        self.num_batches_tracked, self.training = None, False

    def train(self, mode: bool = True) -> Self:
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.pop(f"{prefix}num_batches_tracked", None)
        nn.Module._load_from_state_dict(self, state, prefix, *rest)


def with_real_norms(model: nn.Module) -> nn.Module:
    """In place. The libraries' own multiply and add, which keeps an int8 file in float there."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            kind = type(child)
            if kind.__name__.endswith("FrozenBatchNorm2d") and kind.__module__.startswith(
                _LIBRARIES
            ):
                setattr(parent, name, FrozenNorm(child))
    return model
