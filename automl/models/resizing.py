"""Resizing: giving modules tensors of other shapes, and the size attributes that go with them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from automl.models.cloning import named_tensors

_FIRST_SIZES = "_automl_first_sizes"


class _OwnConfig:
    """A config that modules share, as one of them sees it: with some sizes of its own."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        if name == "_shared" or name.startswith("__"):  # Asked of a copy that is not yet filled.
            raise AttributeError(name)
        return getattr(self._shared, name)


def replace_tensors(model: nn.Module, replacements: Mapping[str, Tensor]) -> None:
    """Swaps parameters and buffers in place. Ties are kept, and size attributes follow."""
    tensors = named_tensors(model)
    new: dict[int, Tensor] = {}
    for name, value in replacements.items():
        old = tensors[name]
        is_parameter = isinstance(old, nn.Parameter)
        new[id(old)] = nn.Parameter(value, old.requires_grad) if is_parameter else value
    for module in model.modules():
        owned = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        changed = [(name, tensor) for name, tensor in owned if id(tensor) in new]
        for name, tensor in changed:
            setattr(module, name, new[id(tensor)])
        if changed:
            _refresh_sizes(module, changed[0][1], new[id(changed[0][1])])


def _refresh_sizes(module: Any, old: Tensor, new: Tensor) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.modules.conv._ConvNd):
        if module.groups == module.in_channels > 1:
            module.groups = module.groups * len(new) // len(old)
        first, second = len(module.weight), module.weight.shape[1] * module.groups
        sizes = (first, second) if module.transposed else (second, first)
        module.in_channels, module.out_channels = sizes
    elif isinstance(module, nn.modules.batchnorm._NormBase):
        module.num_features = len(new)
    elif isinstance(module, nn.Embedding):
        module.num_embeddings, module.embedding_dim = new.shape
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(new)
    elif isinstance(module, nn.GroupNorm):
        module.num_groups = max(module.num_groups * len(new) // len(old), 1)
        module.num_channels = len(new)
    elif isinstance(getattr(module, "normalized_shape", None), tuple):
        module.normalized_shape = tuple(new.shape)


def size_at(model: nn.Module, path: str) -> int | None:
    """The whole number that a module or its `config` keeps under this dotted name, if any."""
    try:
        module, in_config, name = _place(model, path)
        value = getattr(module.config, name) if in_config else vars(module).get(name)
    except (AttributeError, RuntimeError):  # A config refuses a size that varies by layer.
        return None
    return value if type(value) is int else None


def _place(model: nn.Module, path: str) -> tuple[Any, bool, str]:
    """A size's module, whether it is in that module's config, and its name."""
    *owner, name = path.split(".")
    in_config = owner[-1:] == ["config"]
    return model.get_submodule(".".join(owner[: len(owner) - in_config])), in_config, name


def set_sizes(model: nn.Module, sizes: Mapping[str, int]) -> None:
    """Sets attributes that no tensor's shape gives away, such as a number of heads."""
    for path, value in sizes.items():
        vars(model).setdefault(_FIRST_SIZES, {}).setdefault(path, size_at(model, path))
        module, in_config, name = _place(model, path)
        if in_config and not isinstance(module.config, _OwnConfig):
            module.config = _OwnConfig(module.config)
        setattr(module.config if in_config else module, name, value)


def reset_sizes(model: nn.Module, module: str) -> None:
    """Takes back what `set_sizes` did inside one module, and forgets it."""
    inside = {path: n for path, n in first_sizes(model).items() if path.startswith(f"{module}.")}
    set_sizes(model, inside)
    for path in inside:
        del vars(model)[_FIRST_SIZES][path]


def first_sizes(model: nn.Module) -> dict[str, int]:
    """The attributes that `set_sizes` has changed, as the model was built."""
    return dict(vars(model).get(_FIRST_SIZES, {}))
