"""A model that generates, in optimum's ONNX layout: an encoder, and a decoder with a cache.

The decoder has two graphs over one copy of its weights. The first reads any number of tokens and
makes the keys and values of cross-attention. The second reads one token, given all that.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from automl.analysis.tracing import Axis, trace
from automl.config.schema import ExportSettings
from automl.data.batch import Batch, run_model
from automl.export.axes import trace_freely
from automl.export.onnx_branches import BRANCH, merged
from automl.export.onnx_graph import onnx_graph, save_graph
from automl.export.onnx_guards import Guards
from automl.models.attachments import attachments_of
from automl.models.precision import dtypes_of
from automl.models.seq2seq import DECODER_IDS, Step, decoded, encoder_inputs
from automl.models.upcasting import float32_products

FOLDER = "onnx"
ENCODER, DECODER = f"{FOLDER}/encoder_model.onnx", f"{FOLDER}/decoder_model_merged.onnx"
_PARTS = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
_STATES, _MASK, _PAST = "encoder_hidden_states", "encoder_attention_mask", "past_key_values"
_CHECKED_TOKENS = 4
_ROUNDING_ERROR, _QUANTISED_ERROR = 1e-3, 0.05


class _Encoder(nn.Module):
    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self._names = model.get_encoder(), names

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        given = dict(zip(self._names, inputs, strict=True))
        return {"last_hidden_state": self.encoder(**given)[0]}


class _Decoder(nn.Module):
    """Takes the tokens, the encoder's states, any mask of those, and any cache, in that order."""

    def __init__(self, model: nn.Module, has_mask: bool) -> None:
        super().__init__()
        self.model, self._has_mask = model, has_mask

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        ids, states, *past = inputs
        mask = past.pop(0) if self._has_mask else None
        logits, cache = decoded(self.model, ids, states, mask, _cache_of(past) if past else None)
        outputs = {"logits": logits}
        layers = (cache.self_attention_cache.layers, cache.cross_attention_cache.layers)
        filled = ([each for each in own if each.keys is not None] for own in layers)
        for number, (own, cross) in enumerate(zip(*filled, strict=True)):
            tensors = (own.keys, own.values, *(() if past else (cross.keys, cross.values)))
            outputs |= {f"present.{number}.{n}": t for n, t in zip(_PARTS, tensors, strict=False)}
        return outputs


def _cache_of(past: Sequence[Tensor]) -> Any:
    """The library's own way to fill a cache would copy cross-attention's keys at every step."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

    caches = DynamicCache(), DynamicCache()
    for place in range(0, len(past), 2):
        layer: Any = DynamicLayer()
        layer.keys, layer.values = past[place : place + 2]
        layer.is_initialized, layer.dtype, layer.device = True, past[0].dtype, past[0].device
        caches[place // 2 % 2].layers.append(layer)
    return EncoderDecoderCache(*caches)


@torch.no_grad()
def write_seq2seq(
    lowered: nn.Module,
    example: Batch,
    settings: ExportSettings,
    rewrite: Callable[[Any], None] | None,
    folder: Path,
) -> None:
    """Writes both files of a model that is ready to be traced to ONNX's operators."""
    (folder / FOLDER).mkdir()
    inputs = encoder_inputs(example.resized(settings.batch_size or 2).inputs)
    if "input_ids" in inputs:  # Users' texts are padded, even if the job's are not.
        inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    encoder, given = _Encoder(lowered, list(inputs)), Batch(tuple(inputs.values()))
    program, free = trace_freely(encoder, given, settings)
    guards = Guards.of(program)
    graph = onnx_graph(program, settings.opset, rewrite)
    guards.add_to(graph)
    save_graph(_with_inputs(graph, list(inputs)), folder / ENCODER)

    [states] = _blank_outputs(program)
    read = {_STATES: states}
    read |= {_MASK: inputs["attention_mask"]} if "attention_mask" in inputs else {}
    lengths = {each.shape[1] for each in read.values()} if free else set()
    save_graph(_decoder_graph(lowered, read, lengths, settings, rewrite), folder / DECODER)


def _decoder_graph(
    lowered: nn.Module,
    read: Mapping[str, Tensor],
    lengths: set[int],
    settings: ExportSettings,
    rewrite: Callable[[Any], None] | None,
) -> Any:
    """`read` is what the decoder reads of the encoder, and `lengths` are the free ones in that."""
    decoder, samples = _Decoder(lowered, _MASK in read), len(read[_STATES])
    tokens = next(each for each in count(3) if each not in read[_STATES].shape)

    def graph_of(inputs: Mapping[str, Tensor], free: Sequence[Axis]) -> tuple[Any, Any]:
        batch, any_size = Batch(tuple(inputs.values())), settings.batch_size is None
        program = trace(decoder, batch, any_batch_size=any_size, free=free)
        return _with_inputs(onnx_graph(program, settings.opset, rewrite), list(inputs)), program

    ids = torch.zeros(samples, tokens, dtype=torch.int64)
    free = [Axis(1, each) for each in lengths]
    first, program = graph_of({"input_ids": ids, **read}, [*free, Axis(1, tokens)])
    _, *cache = zip(first.graph.outputs, _blank_outputs(program), strict=True)
    past = {value.name.replace("present", _PAST): blank for value, blank in cache}
    free += [Axis(2, each) for each in (tokens, *lengths)]
    later, _ = graph_of({"input_ids": ids[:, :1].clone(), **read, **past}, free)
    return merged(first, later)


def _blank_outputs(program: Any) -> list[Tensor]:
    """Zeros in the shapes that a traced program gives for its example."""
    shapes = (each.meta["val"].shape for each in program.graph.output_node().args[0])
    return [torch.zeros([n if isinstance(n, int) else n.node.hint for n in own]) for own in shapes]


def _with_inputs(model: Any, names: Sequence[str]) -> Any:
    for value, name in zip(model.graph.inputs, names, strict=True):
        value.name = name
    return model


class Seq2SeqRunner:
    """The two sessions. A call makes one pass, for the logits and the encoder's states."""

    def __init__(self, encoder: Any, decoder: Any) -> None:
        self._encoder, self._decoder = encoder, decoder
        self._reads = [each.name for each in decoder.get_inputs()]
        self._past = [name for name in self._reads if name.startswith(_PAST)]

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        feed = self._first_feed(inputs) | {"input_ids": _array(inputs[DECODER_IDS])}
        [logits] = self._decoder.run(["logits"], feed)
        return [torch.from_numpy(logits), torch.from_numpy(feed[_STATES])]

    def steps(self, inputs: Mapping[str, Tensor]) -> Step:
        feed = self._first_feed(inputs)

        def step(tokens: Tensor) -> Tensor:
            feed["input_ids"] = _array(tokens[:, None])
            kept = [name for name in self._past if ".decoder." in name or not feed[BRANCH][0]]
            wanted = [name.replace(_PAST, "present") for name in kept]
            logits, *cache = self._decoder.run(["logits", *wanted], feed)
            feed.update(zip(kept, cache, strict=True), **{BRANCH: np.array([True])})
            return torch.from_numpy(logits[:, -1])

        return step

    def _first_feed(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        given = {name: _array(each) for name, each in inputs.items()}
        if "input_ids" in given:
            given.setdefault("attention_mask", np.ones_like(given["input_ids"]))
        [states] = self._encoder.run(
            None, {e.name: given[e.name] for e in self._encoder.get_inputs()}
        )
        feed = {_STATES: states, BRANCH: np.array([False])}
        feed |= {_MASK: given["attention_mask"]} if _MASK in self._reads else {}
        return feed | dict.fromkeys(self._past, np.zeros((len(states), 1, 0, 1), np.float32))


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous().numpy()


@torch.no_grad()
def require_same_steps(runner: Seq2SeqRunner, model: nn.Module, sample: Batch) -> None:
    """Raises unless a token at a time gives the model's logits, about as well as one pass does."""
    ids = sample.inputs[DECODER_IDS][:, :_CHECKED_TOKENS].contiguous()
    inputs = encoder_inputs(sample.inputs) | {DECODER_IDS: ids}
    with float32_products(dtypes_of(model).usual):
        wanted = run_model(model, inputs).logits.float()
    step = runner.steps(inputs)
    stepped = torch.stack([torch.as_tensor(step(tokens)) for tokens in ids.T], 1)

    def error(logits: Tensor) -> float:
        return float((logits - wanted).norm() / wanted.norm().clamp_min(1e-30))

    least = _QUANTISED_ERROR if attachments_of(model) else _ROUNDING_ERROR
    if not (error(stepped) <= least or error(stepped) <= 3 * error(runner(inputs)[0])):
        raise ValueError("With its cache, the decoder's outputs differ from the model's.")
