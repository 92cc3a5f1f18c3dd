"""Running a language model a token at a time, and sampling many texts from it at once."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from automl.models.cloning import with_parameters
from automl.models.huggingface import computed_buffer_dtypes, quiet_transformers
from automl.models.placing import moved
from automl.models.precision import Dtypes, dtypes_of, in_own_dtypes
from automl.models.torch_state import half_precision, release_freed_memory
from automl.models.upcasting import float32_products, held
from automl.models.user_code import blamed_on_input

_STATES = ("cache", "past_key_values", "cache_params", "state")
"""What transformers' families call that which they carry from token to token."""
_MOST_ROWS = 128
_MOST_CACHE_BYTES = 2.5e9
_MOST_COPIED_BYTES = 2**31
"""A larger model runs in the type that it has, as a faster one would take a second copy."""
_WORDS_PER_GROUP = 256


class Decoding:
    """A batch of texts that a transformers model reads a token at a time, with its cache."""

    def __init__(self, model: nn.Module, room: int = 0) -> None:
        """`room` is for so many tokens, if the cache is to be allocated once."""
        self._model, self._room = model, room
        self._state: dict[str, Any] = {}
        self._takes_cache = "cache" in inspect.signature(model.forward).parameters
        self._read: list[Tensor] = []

    def __call__(self, tokens: Tensor) -> Tensor:
        """Takes each text's next token, and gives the logits of the one after it."""
        self._read.append(tokens)
        # A model that keeps no state reads the whole text again.
        ids = tokens[:, None] if self._state else torch.stack(self._read, 1)
        outputs = self._model(input_ids=ids, use_cache=True, return_dict=True, **self._state)
        if name := next((each for each in outputs if each in _STATES), None):
            self._state = {"cache" if self._takes_cache else name: outputs[name]}
        if len(self._read) == 1 and self._room:
            _preallocate(self._layers, self._room)
        return outputs.logits[:, -1]

    @property
    def cache_bytes(self) -> int:
        kept = (getattr(each, name, None) for each in self._layers for name in ("keys", "values"))
        return sum(each.nbytes for each in kept if isinstance(each, Tensor))

    @property
    def _layers(self) -> list[Any]:
        return getattr(next(iter(self._state.values()), None), "layers", [])


def _preallocate(layers: list[Any], room: int) -> None:
    """The library's growing cache is copied at every token, and its static one is read whole."""
    from transformers.cache_utils import DynamicLayer

    class Preallocated(DynamicLayer):
        def __init__(self, first: Any) -> None:
            vars(self).update(vars(first))
            self._rooms = [
                functional.pad(each, (0, 0, 0, room - each.shape[-2]))
                for each in (first.keys, first.values)
            ]

        def update(
            self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
        ) -> tuple[Tensor, Tensor]:
            start = self.get_seq_length()
            stop = start + key_states.shape[-2]
            for whole, new in zip(self._rooms, (key_states, value_states), strict=True):
                whole[..., start:stop, :] = new
            self.keys, self.values = (whole[..., :stop, :] for whole in self._rooms)
            return self.keys, self.values

    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = Preallocated(layer)


class _GroupedQueries(TorchFunctionMode):
    """Heads that share their keys attend as one head's several queries: thrice as fast on a CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_grouped = func is functional.scaled_dot_product_attention and kwargs.get("enable_gqa")
        is_masked = kwargs.get("attn_mask") is not None or kwargs.get("is_causal")
        if not is_grouped or is_masked or len(args) != 3:
            return func(*args, **kwargs)
        queries, keys, values = args
        grouped = queries.reshape(*keys.shape[:2], -1, queries.shape[-1])
        return func(grouped, keys, values, **kwargs).reshape(*queries.shape[:3], -1)


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)


def drawn_tokens(logits: Tensor, chances: Tensor) -> Tensor:
    """A token for each row, from its softmax, by two numbers in [0, 1) for each.

    A group of words is drawn first and then one in it, as sorting or summing up all takes long.
    """
    odds = functional.pad(logits.float().softmax(1), (0, -logits.shape[1] % _WORDS_PER_GROUP))
    groups = odds.unflatten(1, (-1, _WORDS_PER_GROUP))
    totals = groups.sum(2)
    if not totals.isfinite().all():
        raise FloatingPointError("its outputs are NaN or infinite")
    group = _drawn(totals, chances[:, 0])
    within = groups[torch.arange(len(groups), device=groups.device), group]
    return group * _WORDS_PER_GROUP + _drawn(within, chances[:, 1])


def _drawn(odds: Tensor, chances: Tensor) -> Tensor:
    sums = odds.double().cumsum(1)
    return (sums <= chances[:, None] * sums[:, -1:]).sum(1)


@torch.no_grad()
def write_texts(
    model: nn.Module,
    scripts: Sequence[Callable[[int], int]],
    length: int,
    words: int,
    seed: int,
    device: torch.device,
    progress: Callable[[int, int], None],
) -> Tensor:
    """[text, token]: a text for each script, sampled at a temperature of 1 from the first `words`.

    A script is given each token that is drawn, and returns the one to take. It must choose the
    first itself. All texts advance together, so nothing is padded and nothing is thrown away.
    """
    chances = torch.from_numpy(np.random.default_rng(seed).random((len(scripts), length, 2)))
    tokens = torch.empty(len(scripts), length, dtype=torch.int64)
    tokens[:, 0] = torch.tensor([script(0) for script in scripts])
    advice = "Give it text as the data (--data), and set data.own_text=0."
    with quiet_transformers(), blamed_on_input("Sampling text from the model", advice):
        model, device = _for_sampling(model, device)
        on_cpu = _GroupedQueries() if device.type == "cpu" else nullcontext()
        with float32_products(dtypes_of(model).usual), on_cpu:
            (probe := Decoding(model))(tokens[:1, 0].to(device))
            most = min(
                max(int(_MOST_CACHE_BYTES / (probe.cache_bytes * length + 1)), 1), _MOST_ROWS
            )
            batches = torch.arange(len(scripts)).tensor_split(math.ceil(len(scripts) / most))
            progress(0, total := len(scripts) * (length - 1))
            for rows in batches:
                decode, own = Decoding(model, length), [scripts[row] for row in rows.tolist()]
                for place in range(1, length):
                    logits = decode(tokens[rows, place - 1].to(device))[:, :words]
                    drawn = drawn_tokens(logits, chances[rows, place].to(device)).tolist()
                    taken = [script(token) for script, token in zip(own, drawn, strict=True)]
                    tokens[rows, place] = torch.tensor(taken)
                    progress(int(rows[0]) * (length - 1) + len(rows) * place, total)
    del model, probe, decode, logits
    release_freed_memory(always=True)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return tokens.int()


def _for_sampling(model: nn.Module, device: torch.device) -> tuple[nn.Module, torch.device]:
    """The model in the device's fastest type, on the CPU if it does not fit the GPU.

    It shares the weights wherever their type and their device stay.
    """
    own, size = dtypes_of(model), sum(held(each).nbytes for each in model.parameters())
    if device.type == "cuda" and size + 2 * _MOST_CACHE_BYTES > torch.cuda.mem_get_info(device)[0]:
        device = torch.device("cpu")
    # A model that was not made for float16 may overflow in it.
    has_bfloat = half_precision(device, on_cpu=True) == torch.bfloat16
    dtype = torch.bfloat16 if has_bfloat else torch.float32 if device.type == "cpu" else own.usual
    copied = dtype.itemsize * sum(each.numel() for each in model.parameters())
    if device.type == "cpu" and copied > _MOST_COPIED_BYTES:
        dtype = own.usual
    views = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    dtypes = Dtypes(dtype, {**own.others, **computed_buffer_dtypes(model)})
    return moved(in_own_dtypes(with_parameters(model, views), dtypes), device).eval(), device
