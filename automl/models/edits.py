"""Structural edits: changes to a model's modules, its input size or its tokens, as plain data.

`apply_edit` makes an edit and records it on the model. A weights file stores the record, and
`replay_edits` gives a model the same structure before the weights load. The kinds of edit are a
closed set, and an edit holds only a module's name and a few numbers, so a file can run no code.
"""

import inspect
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator
from torch import Tensor, nn
from torch.nn import functional

from automl.errors import InputError, did_you_mean
from automl.models.attachments import attachments_of
from automl.models.cloning import named_tensors, share_model, unique_state
from automl.models.merging import WHOLE, Rule
from automl.models.merging_blocks import MergingForward
from automl.models.patches import Patches
from automl.models.resizing import replace_tensors, reset_sizes

_ATTRIBUTE = "_automl_edits"
_FACTORISABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_Size = Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]


class _Edit(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    version: Literal[1] = 1
    """Raised whenever the same fields come to build something else."""
    target: str = Field(min_length=1)
    """The dotted name of the module that is replaced."""


class Factorise(_Edit):
    """Replaces a linear layer or an ungrouped convolution by a `Factorised` pair of layers."""

    kind: Literal["factorise"] = "factorise"
    rank: int = Field(ge=1)
    """The number of channels between the two."""


class Remove(_Edit):
    """Replaces a module whose output is shaped like its input by a `Removed` placeholder."""

    kind: Literal["remove"] = "remove"
    leaves: Literal["identity", "zeros"]
    """`identity` for a whole block; `zeros` for a branch that is added to a shortcut."""
    tuple_length: int | None = Field(default=None, ge=1, le=16)
    """For a module that returns a tuple, as attention does. The other entries become None."""
    passes: list[int | str | None] = Field(default_factory=list, max_length=15)
    """Or they are these arguments, by position or keyword, which the module only handed on."""
    cache_layer: int | None = Field(default=None, ge=0, le=4096)
    """The layer of a transformers cache that the module wrote to."""


class Resize(_Edit):
    """Has the model crop and resize its images before it reads them. The last such edit counts.

    Each size is a height and a width. Images of other sizes are treated in proportion.
    """

    kind: Literal["resize"] = "resize"
    target: Literal[""] = ""
    argument: int | str
    """The position or keyword by which the model takes its images."""
    given: _Size
    window: _Size
    """The part in the middle that is kept."""
    size: _Size
    patches: Patches | None = Field(default=None, exclude_if=lambda patches: patches is None)
    """For a vision transformer that takes only the size for which it has positions."""

    @model_validator(mode="after")
    def _only_shrinks(self) -> Self:
        if any(map(operator.gt, (*self.window, *self.size), self.given * 2)):
            raise ValueError("it would enlarge the images")
        return self

    def resized(self, images: Tensor) -> Tensor:
        sizes = []
        for axis, given, window, size in zip(
            (-2, -1), self.given, self.window, self.size, strict=True
        ):
            length = images.shape[axis]
            if margin := length * (given - window) // (2 * given):
                images = images.narrow(axis, margin, length - 2 * margin)
            sizes.append((length * size + given - 1) // given)
        return functional.interpolate(images, sizes, mode="bilinear")


class Merge(_Edit):
    """Has a run of transformer blocks merge their tokens. `Rule` explains the settings."""

    kind: Literal["merge"] = "merge"
    target: Literal[""] = ""
    shares: dict[str, Annotated[int, Field(ge=0, le=WHOLE)]] = Field(min_length=1)
    """Each block in order, with the percentage of the original tokens left after its attention.

    At 100 it merges none, and at 0 it keeps only the leading ones.
    """
    leading: int = Field(ge=0)
    by_first: bool
    drops: bool = False
    restores: bool
    is_causal: bool = False
    tokens_first: bool = False

    @model_validator(mode="after")
    def _only_falls(self) -> Self:
        *earlier, last = [each for each in self.shares.values() if each < WHOLE] or [WHOLE]
        if any(map(operator.le, earlier, (*earlier[1:], last))):
            raise ValueError("the shares do not fall")
        if last == 0 and (self.restores or not self.leading):
            raise ValueError("it would leave none of the tokens that are read")
        return self

    @property
    def rule(self) -> Rule:
        return Rule(*(getattr(self, name) for name in Rule._fields))


Edit = Factorise | Remove | Resize | Merge
_KINDS: dict[str, type[Edit]] = {e.model_fields["kind"].default: e for e in get_args(Edit)}


class Factorised(nn.Module):
    """A low-rank layer: `first` maps the inputs to a few channels, and `second` to the outputs.

    A k x k convolution becomes k x 1 and then 1 x k (Jaderberg et al., 2014; Tai et al., 2016),
    each with the stride, padding and dilation of its own axis. Any other layer keeps its geometry
    in `first`, and `second` is pointwise. The bias is in `second`.
    """

    def __init__(self, first: Any, second: Any) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, input: Tensor) -> Tensor:  # Named as in the layers that it replaces.
        return self.second(self.first(input))

    @property
    def weight(self) -> Tensor:
        """The weight of the one equivalent layer, for a parent that reads its child's."""
        first, second = self.first.weight, self.second.weight
        product = self.as_matrix(second) @ first.flatten(1)
        kernel = map(max, first.shape[2:], second.shape[2:])
        return self._from_matrix(product, (len(second), first.shape[1], *kernel))

    @property
    def bias(self) -> Tensor | None:
        return self.second.bias

    def as_matrix(self, weight: Tensor) -> Tensor:
        """The whole layer's weight, laid out as the matrix that the factors multiply to.

        It has a row for each output and kernel tap of `second`.
        """
        by_tap = weight.reshape(len(weight), -1, self._taps)
        return by_tap.mT.flatten(0, 1)

    @torch.no_grad()
    def set_factors(self, left: Tensor, right: Tensor) -> None:
        """Sets both weights, so that `as_matrix(self.weight)` is `left @ right`."""
        self.second.weight.copy_(self._from_matrix(left, self.second.weight.shape))
        self.first.weight.copy_(right.reshape(self.first.weight.shape))

    @property
    def _taps(self) -> int:
        return math.prod(self.second.weight.shape[2:])

    def _from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        return matrix.unflatten(0, (-1, self._taps)).mT.reshape(tuple(shape))


class Removed(nn.Module):
    """Takes the arguments of a removed module, and returns the first tensor or zeros like it.

    It keeps that module's plain settings, which a parent may read.
    """

    def __init__(self, edit: Remove, removed: nn.Module) -> None:
        super().__init__()
        plain = {k: v for k, v in vars(removed).items() if isinstance(v, int | float | str)}
        vars(self).update(plain | dict.fromkeys(removed._parameters))
        self.edit = edit

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        edit = self.edit
        arguments: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        source = next(each for each in arguments.values() if isinstance(each, Tensor))
        if edit.cache_layer is not None:
            _count_tokens(arguments.values(), edit.cache_layer, source)
        result = source if edit.leaves == "identity" else torch.zeros_like(source)
        if edit.tuple_length is None:
            return result
        return result, *map(arguments.get, edit.passes or [None] * (edit.tuple_length - 1))

    def extra_repr(self) -> str:
        return self.edit.leaves


def _count_tokens(arguments: Iterable[Any], layer: int, hidden: Tensor) -> None:
    """Gives a cache one number for each new token, as positions and masks follow its length."""
    for argument in arguments:
        cache = getattr(argument, "self_attention_cache", argument)
        if not hasattr(cache, "get_seq_length"):
            continue
        blank = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
        own = getattr(cache, "layers", [])[layer : layer + 1]
        if any(hasattr(each, "update_conv_state") for each in own):  # Linear attention's.
            cache.update_conv_state(blank[..., 0], layer, conv_kernel_size=1)
        if all(hasattr(each, "update") for each in own):
            cache.update(blank, blank, layer)


class _Applied(NamedTuple):
    edit: Edit
    replaced: nn.Module | None
    """Without its weights, so that the edit can be undone at no cost in memory."""


def edits_of(model: nn.Module) -> tuple[Edit, ...]:
    """The edits made since the model was built, in order."""
    return tuple(each.edit for each in vars(model).get(_ATTRIBUTE, ()))


def resize_of(model: nn.Module) -> Resize | None:
    """How the model resizes its images, if it does."""
    return next((each for each in reversed(edits_of(model)) if isinstance(each, Resize)), None)


def is_within(name: str, module: str) -> bool:
    """Whether a dotted name is that of the module, or of something inside it."""
    return name == module or name.startswith(f"{module}.")


def splits_kernel(kernel: Sequence[int]) -> bool:
    """Whether factorising gives this kernel's last axis to the second factor."""
    return math.prod(kernel[:-1]) > 1 and kernel[-1] > 1


def factor_shapes(shape: Sequence[int], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the two weights that replace one of this shape."""
    outputs, inputs, *kernel = shape
    ones = [1] * len(kernel)
    if splits_kernel(kernel):
        return (rank, inputs, *kernel[:-1], 1), (outputs, rank, *ones[:-1], kernel[-1])
    return (rank, inputs, *kernel), (outputs, rank, *ones)


def full_rank(shape: Sequence[int]) -> int:
    """The rank at which the factors can give any weight of this shape exactly."""
    return min(map(math.prod, factor_shapes(shape, 1)))


def apply_edit(model: nn.Module, edit: Edit, *, blank: bool = False) -> None:
    """Edits the model in place, or raises InputError and changes nothing.

    Factors start as the truncated singular value decomposition of the layer's weight, or with
    `blank` as zeros. The module that is replaced gives up its weights. Whether the model still runs
    is for the caller to prove.
    """
    if not isinstance(edit, Factorise):
        _make_blank(model, edit)
        return
    old = _editable(model, edit)
    weight = old.weight.detach()
    if edit.rank > (most := full_rank(weight.shape)):
        raise _refusal(edit, f"its rank is at most {most}, not {edit.rank}")
    new = _blank_factors(old, edit.rank)
    if not blank:
        left, values, right = torch.linalg.svd(new.as_matrix(weight).double(), full_matrices=False)
        roots = values[: edit.rank].sqrt()
        new.set_factors(left[:, : edit.rank] * roots, roots.unsqueeze(1) * right[: edit.rank])
    _replace(model, edit, new)


def resized_copy(model: nn.Module, edit: Resize) -> nn.Module:
    """A model that shares this one's weights, and reads its images at another size."""
    apply_edit(copied := share_model(model), edit)
    return copied


def why_not_editable(model: nn.Module, edit: Edit) -> str | None:
    """The reason for which `apply_edit` would refuse the edit's target, if it would."""
    try:
        _editable(model, edit)
    except _Refusal as refusal:
        return refusal.reason
    return None


def replay_edits(model: nn.Module, edits: Sequence[Edit]) -> None:
    """Makes these the model's edits, undoing any others. Weights must be loaded afterwards."""
    while (made := edits_of(model)) != tuple(edits[: len(made)]):
        _undo_last(model)
    for edit in edits[len(made) :]:
        _make_blank(model, edit)


def parse_edits(entries: Any) -> tuple[Edit, ...]:
    """Edits from the JSON that their `model_dump` gave, which may come from an untrusted file."""
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise InputError("The stored edits are damaged: they are no list of objects.")
    edits = []
    for entry in entries:
        kind, version = entry.get("kind"), entry.get("version")
        if not isinstance(kind, str) or type(version) is not int:
            raise InputError("The stored edits are damaged: one has no kind or no version.")
        if kind not in _KINDS or version > 1:
            raise InputError(
                f"The edit {kind!r}, version {version}, was written by a later release. "
                "Upgrade automl-compress."
            )
        try:
            edits.append(_KINDS[kind].model_validate(entry))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, (kind, *fault["loc"][:1])))
            raise InputError(f"The stored edits are damaged at {place}: {fault['msg']}.") from error
    return tuple(edits)


class _Refusal(InputError):
    reason: str


def _refusal(edit: Edit, reason: str) -> InputError:
    refusal = _Refusal(f"Cannot {edit.kind} {edit.target}: {reason}.")
    refusal.reason = reason
    return refusal


def _editable(model: nn.Module, edit: Edit) -> Any:
    """The edit's target, once it is known that it may be replaced."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if (module := modules.get(edit.target)) is None:
        hint = did_you_mean(edit.target, modules)
        raise InputError(f"Cannot {edit.kind} {edit.target}: the model has no such module.{hint}")
    own = set(map(id, unique_state(module).values()))
    for path, other in modules.items():  # Walking a large model again for each edit takes long.
        for key, tensor in (*other._parameters.items(), *other._buffers.items()):
            if id(tensor) in own and not is_within(path, edit.target):
                raise _refusal(edit, f"it shares a tensor with {path}{'.' * bool(path)}{key}")
    if any(is_within(each.target, edit.target) for each in attachments_of(model)):
        raise _refusal(edit, "it is already sparse or quantised")
    if isinstance(edit, Remove):
        if type(module).forward is nn.Module.forward:
            raise _refusal(edit, f"a {type(module).__name__} only holds other modules")
        if isinstance(modules[edit.target.rpartition(".")[0]], Factorised):
            raise _refusal(edit, "it is one of two factors")
    elif type(module) not in _FACTORISABLE:  # A subclass may compute something else.
        raise _refusal(edit, f"it is a {type(module).__name__}, not a plain Linear or Conv")
    elif getattr(module, "groups", 1) > 1:
        raise _refusal(edit, "it is a grouped convolution")
    elif module._forward_hooks or module._forward_pre_hooks:
        raise _refusal(edit, "its forward hooks would be lost")
    return module


def _blank_factors(layer: Any, rank: int) -> Factorised:
    shapes = factor_shapes(layer.weight.shape, rank)
    factors = []
    for shape, geometry in zip(shapes, _geometries(layer), strict=True):
        # On the meta device, initialising draws no random numbers.
        factor = type(layer)(shape[1], shape[0], **geometry, bias=False, device="meta")
        factor.weight = nn.Parameter(layer.weight.new_zeros(shape), layer.weight.requires_grad)
        factors.append(factor)
    factors[1].bias = layer.bias
    return Factorised(*factors)


def _geometries(layer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each factor's arguments. Padding between them is exact, as the first has no bias."""
    if isinstance(layer, nn.Linear):
        return {}, {}
    neutral = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
    whole = {key: getattr(layer, key) for key in (*neutral, "padding_mode")}
    if not splits_kernel(layer.kernel_size):
        return whole, neutral
    first, second = dict(whole), dict(whole)
    for key, value in neutral.items():
        if not isinstance(whole[key], str):  # "same" and "valid" suit both.
            *leading, last = whole[key]
            first[key], second[key] = (*leading, value), (*[value] * len(leading), last)
    return first, second


def _make_blank(model: nn.Module, edit: Edit) -> None:
    """Makes the edit, and leaves any new weights to be loaded."""
    if isinstance(edit, Resize | Merge):
        if isinstance(edit, Merge):
            _merge_tokens(model, edit)
        elif edit.patches:
            edit.patches.regrid(model, _inner_size(model, edit), edit.size)
        if isinstance(edit, Resize) and _resize_images not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_resize_images, with_kwargs=True)
        vars(model).setdefault(_ATTRIBUTE, []).append(_Applied(edit, None))
        return
    old = _editable(model, edit)
    reset_sizes(model, edit.target)  # First, so that a built and a loaded placeholder are alike.
    # The stored weights bring their own shapes, so a file's rank allocates nothing.
    _replace(
        model, edit, Removed(edit, old) if isinstance(edit, Remove) else _blank_factors(old, 1)
    )


def _inner_size(model: nn.Module, edit: Resize) -> list[int]:
    """The size at which the model reads its images without this edit."""
    return earlier.size if (earlier := resize_of(model)) else edit.given


def _merge_tokens(model: nn.Module, edit: Merge) -> None:
    modules = dict(model.named_modules())
    for name in edit.shares:
        if name not in modules or "forward" in vars(modules[name]):
            reason = "it does so already" if name in modules else "the model has no such module"
            raise InputError(f"Cannot merge tokens in {name}: {reason}.")
    for number, (name, share) in enumerate(edit.shares.items(), 1):
        ends = {"is_first": number == 1, "is_last": number == len(edit.shares)}
        vars(modules[name])["forward"] = MergingForward(modules[name], edit.rule, share, **ends)


def _resize_images(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """A hook, so that the model keeps its class and the names of its weights."""
    if (edit := resize_of(model)) is None:
        return None
    # A caller may pass by keyword what the job's data passed by position, or the reverse.
    key, names = edit.argument, list(inspect.signature(model.forward).parameters)
    if isinstance(key, int) and key >= len(args):
        key = names[key]
    elif isinstance(key, str) and key not in kwargs:
        key = names.index(key)
    if isinstance(key, str):
        return args, {**kwargs, key: edit.resized(kwargs[key])}
    return (*args[:key], edit.resized(args[key]), *args[key + 1 :]), kwargs


def _replace(model: nn.Module, edit: Edit, new: nn.Module) -> None:
    reset_sizes(model, edit.target)
    old = _swap(model, edit.target, new)
    _blank_weights(old, torch.device("meta"))
    vars(model).setdefault(_ATTRIBUTE, []).append(_Applied(edit, old))


def _undo_last(model: nn.Module) -> None:
    edit, old = vars(model)[_ATTRIBUTE].pop()
    for name in edit.shares if isinstance(edit, Merge) else ():
        del vars(model.get_submodule(name))["forward"]
    if isinstance(edit, Resize) and edit.patches:
        edit.patches.regrid(model, edit.size, _inner_size(model, edit))
    if old is None:
        return
    device = next(model.parameters(), torch.empty(0)).device
    _blank_weights(old, device)
    _swap(model, edit.target, old.to(device))


def _swap(model: nn.Module, target: str, new: nn.Module) -> nn.Module:
    parent, _, name = target.rpartition(".")
    old = model.get_submodule(target)
    model.get_submodule(parent).register_module(name, new.train(old.training))
    return old


def _blank_weights(module: nn.Module, device: torch.device) -> None:
    """Buffers that a weights file would not bring back keep their values."""
    state, tensors = unique_state(module), named_tensors(module)
    blanks = {n: torch.zeros_like(t, device=device) for n, t in state.items() if n in tensors}
    replace_tensors(module, blanks)
