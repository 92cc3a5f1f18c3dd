"""A batch of samples, and the one way a model is called on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

JOINED = "+"
"""Ends the keyword of an input without an axis of samples, such as all their pictures' patches."""
APART = "*"
"""Ends the keyword of a list of samples that differ in size, which a model runs on one by one."""
_BRIEF_TOKENS = 16


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class Batch:
    """The inputs and targets of several samples.

    `inputs` is a tensor, a tuple of positional arguments or a dict of keyword arguments.
    A list, among the inputs or the target, has one item for each sample, of any shape. The model
    gets a list under a keyword that is marked `JOINED` as one tensor, with all the samples' rows.
    """

    inputs: Any
    target: Any = None
    groups: Tensor | None = None
    """A number for each sample, where some are scored together, as a query's passages are."""

    def __len__(self) -> int:
        fields = tree_leaves(self.inputs, is_leaf=_is_ragged)
        return next(len(each) for each in fields if isinstance(each, Tensor | list))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in((self.inputs, self.target)))

    @property
    def token_mask(self) -> Tensor | None:
        """[sample, token]: which tokens are real by the attention mask, if some are padding."""
        mask = self.inputs.get("attention_mask") if isinstance(self.inputs, Mapping) else None
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.all() or not mask.any():
            return None
        return mask.bool()

    @property
    def filled(self) -> float:
        """The share of the tokens that are not padding."""
        return 1.0 if (mask := self.token_mask) is None else float(mask.float().mean())

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*tree_map_only(Tensor, change, (self.inputs, self.target, self.groups)))

    def slice(self, start: int, stop: int) -> "Batch":
        return self._map_fields(lambda field: field[start:stop])

    def resized(self, size: int) -> "Batch":
        """Exactly `size` samples, repeating these as needed."""
        return self.select([row % len(self) for row in range(size)])

    def select(self, rows: list[int]) -> "Batch":
        return self._map_fields(lambda f: [f[row] for row in rows] if _is_ragged(f) else f[rows])

    def chunks(self, size: int) -> list["Batch"]:
        return [self.slice(start, start + size) for start in range(0, len(self), size)]

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def _map_fields(self, change: Callable[[Any], Any]) -> "Batch":
        def changed(field: Any) -> Any:
            return change(field) if isinstance(field, Tensor | list) else field

        fields = (self.inputs, self.target, self.groups)
        return Batch(*tree_map(changed, fields, is_leaf=_is_ragged))


def _is_ragged(field: Any) -> bool:
    return isinstance(field, list)


def call_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch's inputs as positional and keyword arguments."""
    if isinstance(inputs, Mapping):
        joined = {key: torch.cat(inputs[key]) for key in inputs if key.endswith(JOINED)}
        plain = {key: each for key, each in inputs.items() if key not in joined}
        # A model takes no input at all for pictures that a batch does not have.
        return (), plain | {key.removesuffix(JOINED): e for key, e in joined.items() if len(e)}
    return (inputs if isinstance(inputs, tuple) else (inputs,)), {}


def run_model(model: nn.Module | Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping) and (key := next(iter(inputs), "")).endswith(APART):
        return [model(**{key.removesuffix(APART): each[None]}) for each in inputs[key]]
    args, kwargs = call_arguments(inputs)
    return model(*args, **kwargs)


@torch.no_grad()
def briefly(model: nn.Module, example: Batch) -> Batch:
    """The start of each text, which takes the same paths as the whole in a fraction of the time.

    It is the example itself if that is no text, or if the model needs its length.
    """
    inputs, mask = example.inputs, example.token_mask
    is_text = isinstance(inputs, Mapping) and inputs.keys() <= {"input_ids", "attention_mask"}
    if not is_text or (mask is not None and not mask[:, 0].all()):
        return example
    brief = Batch(inputs).map(lambda each: each[:, :_BRIEF_TOKENS].contiguous())
    try:
        run_model(model, brief.inputs)
    except Exception:  # The model's own code may raise anything.
        return example
    return brief
