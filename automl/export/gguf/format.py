"""The gguf format: one file for llama.cpp, and the list of its tensors' types."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from automl.config.inputs import is_uri
from automl.config.methods import FLOAT_BITS
from automl.config.schema import Job
from automl.config.section import with_settings
from automl.errors import InputError
from automl.export.format import ExportSource, Format, Runner
from automl.export.gguf.architecture import Architecture, require_plain_layers
from automl.export.gguf.families import FAMILIES, family_of
from automl.export.gguf.file import Layout, types_list, write_file
from automl.export.gguf.float_file import layout_of
from automl.export.gguf.proof import prove_architecture, prove_file
from automl.export.gguf.runner import LlamaRunner
from automl.export.gguf.size import FileSize
from automl.export.gguf.vocabulary import TRIAL_TEXT, vocabulary_of
from automl.export.pretrained import companion_files, tokenizer_in
from automl.methods.cost import Cost, Plan
from automl.methods.gguf.ggml import (
    SMALL_BLOCK,
    SUPER_BLOCK,
    gguf_package,
    llama_library,
    types_for,
)
from automl.methods.method import EVEN_GRIDS, FEWER_BLOCKS, NARROWER_LAYERS, Slot
from automl.methods.registry import makes
from automl.methods.space import Space
from automl.models.huggingface import is_language_model
from automl.runs.result import MODEL_FOLDER
from automl.runs.storage.locations import download
from automl.task.task import Task
from automl.task.usage import Usage

TYPES_FILE = "tensor-types.txt"
_WIDTHS = {"attn_q": "heads", "attn_qkv": "heads", "ffn_up": "mlp"}
"""The tensors whose rows a file's settings count."""


class Gguf(Format):
    """A language model for llama.cpp. With `bits`, each tensor has one of GGUF's own types."""

    name = "gguf"
    path = "model.gguf"
    is_traced = False
    only_holds = (NARROWER_LAYERS, FEWER_BLOCKS, EVEN_GRIDS)

    def adapt(self, job: Job, task: Task) -> Job:
        model: Any = task.model
        if not is_language_model(model) or not (job.export.float_gguf or family_of(model)):
            raise InputError(
                f"The gguf format knows the language models of the types {', '.join(FAMILIES)}, "
                f"and this model is a {type(model).__name__}. For any other that llama.cpp runs, "
                "convert it with llama.cpp's convert_hf_to_gguf.py, and give the file as "
                "export.float_gguf."
            )
        require_plain_layers(model)
        gguf_package()
        for library in ("ggml-base", "ggml", "llama"):
            llama_library(library)
        if not makes(job, EVEN_GRIDS):
            return job
        if others := set(job.export.formats) - {self.name, "pt2"}:
            raise InputError(
                f"With gguf among export.formats, bits are GGUF's own types, which the "
                f"{min(others)} format cannot hold. Search for each format in a job of its own."
            )
        if job.bits.activations != FLOAT_BITS:
            raise InputError("llama.cpp quantises activations itself. Remove bits.activations.")
        config = model.config.get_text_config()
        widths = (getattr(config, key, None) for key in ("hidden_size", "intermediate_size"))
        takes_k_types = all(each % SUPER_BLOCK == 0 for each in widths if isinstance(each, int))
        block = SUPER_BLOCK if takes_k_types and job.channels.multiple == 1 else SMALL_BLOCK
        return with_settings(job, {"channels.multiple": math.lcm(job.channels.multiple, block)})

    def fit(self, job: Job, task: Task, space: Space) -> None:
        model: Any = task.model
        if job.compress and space.inherited.names:
            raise InputError(
                "The gguf format cannot keep the zeros or levels that this model came with. "
                "Set model.inherit=false."
            )
        if (tokenizer := tokenizer_in(companion_files(job, task))) is None:
            raise InputError(
                "A GGUF file holds its tokenizer, and this model comes with none. Give text as "
                "data.source, and set data.tokenizer to hf:NAME or to a tokenizer's folder."
            )
        self._given: Layout | None = None
        self._removable, self._cuttable, self._has_free_widths = set[str](), set[str](), False
        self._short_context: int | None = None
        if job.export.float_gguf:
            layout = self._fit_given(job.export.float_gguf, model, tokenizer)
        else:
            layout = self._fit_family(model, tokenizer)
        self._size = FileSize(model, space, layout, self._vocabulary.size)
        self._outputs = {layer.name: layer.weight_shape[0] for layer in space.layers}
        self._multiple = job.channels.multiple if makes(job, EVEN_GRIDS) else 1
        names = {id(model.get_parameter(each.weight_name)): each.name for each in space.weights}
        self._layers = [
            (source, [names[key] for key in dict.fromkeys(keys) if key in names])
            for source in layout.sources
            if (keys := [id(model.get_parameter(each.parameter)) for each in source.pieces])
        ]
        self._sources = {name: source for source, layers in self._layers for name in layers}

    def _fit_given(self, location: str, model: Any, tokenizer: Any) -> Layout:
        path = download(location) if is_uri(location) else Path(location)
        self._given = layout_of(path, model)
        self._vocabulary = vocabulary_of(tokenizer, model, self._given.keys)
        advice = "Convert the model again, with the converter of this llama.cpp."
        prove_file(model, path, tokenizer(TRIAL_TEXT).input_ids, advice)
        return self._given

    def _fit_family(self, model: Any, tokenizer: Any) -> Layout:
        architecture = Architecture(model)
        family, layout = architecture.family, architecture.layout()
        self._vocabulary = vocabulary_of(tokenizer, model)
        prove_architecture(model, self._vocabulary.entries, tokenizer(TRIAL_TEXT).input_ids)
        blocks = set() if family.has_period else set(model.get_decoder().layers)
        self._removable = {name for name, module in model.named_modules() if module in blocks}
        self._cuttable = {"heads", "mlp"} if family.has_free_heads else {"mlp"}
        self._has_free_widths = architecture.has_free_widths
        length = architecture.positions.context_length
        if length < model.config.get_text_config().max_position_embeddings:
            self._short_context = length
        return layout

    def _width_of(self, slot: Slot) -> str | None:
        """Which of a block's widths a slot of channels sets."""
        roles = (self._sources[n].name.split(".")[-2] for n in slot.layers if n in self._sources)
        return next((_WIDTHS[each] for each in roles if each in _WIDTHS), None)

    def why_whole(self, slot: Slot) -> str | None:
        if slot.removes or slot.narrows:
            if self._given:
                return "the file of export.float_gguf fixes the model's shapes"
            if slot.narrows and self._width_of(slot) not in self._cuttable:
                return "a GGUF file of this family has no setting for this width"
            if slot.removes and not self._removable:
                return "llama.cpp tells this family's blocks apart by their places"
            if slot.removes and slot.name not in self._removable:
                return "the gguf format can leave out only whole blocks"
        elif (source := self._sources.get(slot.name)) is None:
            return "no tensor of the GGUF file has its rows"
        elif source.is_float32:
            return "llama.cpp takes this tensor only in float32"
        elif not self.holds(slot).any():
            return "the GGUF file has its columns in an order that parts every block"
        return None

    def holds(self, slot: Slot) -> NDArray[np.bool_]:
        source = self._sources.get(slot.name) if slot.rounds else None
        if source and (order := source.columns) is not None:
            kinds = types_for(len(order)).items()
            split = [size for size, kind in kinds if not _keeps_runs(order, kind.block)]
            return ~np.isin(slot.values, split)
        if not slot.narrows or slot.frozen:
            return super().holds(slot)
        rows = slot.values * self._outputs[slot.layers[0]] // slot.full
        return np.asarray((rows % self._multiple == 0) | (slot.values == slot.full))

    def ties(self, slots: Sequence[Slot]) -> Iterator[Sequence[int]]:
        rounded = {slot.name: index for index, slot in enumerate(slots) if slot.rounds}
        # A tensor has one type, for all of a block's experts or for layers that the file joins.
        for _, layers in self._layers:
            if len(tie := [rounded[name] for name in layers if name in rounded]) > 1:
                yield tie
        widths = defaultdict[str | None, list[int]](list)
        for index, slot in enumerate(slots):
            if slot.narrows and not self._has_free_widths and not self.why_whole(slot):
                widths[self._width_of(slot)].append(index)
        yield from widths.values()

    def cost(self, plan: Plan, cost: Cost) -> Cost:
        return {"bytes": self._size(plan)}

    def write(self, source: ExportSource, folder: Path) -> None:
        layout = self._given or Architecture(source.model).layout()
        layout = replace(layout, keys=layout.keys | self._vocabulary.entries)
        types = write_file(folder / self.path, layout, source.model)
        (folder / TYPES_FILE).write_text(types_list(types), encoding="utf-8")

    def warnings(self, plan: Plan) -> Iterable[str]:
        return self._vocabulary.warnings

    def notes(self, plan: Plan) -> Iterator[str]:
        if self._short_context:
            yield (
                f"{self.path} has a context of {self._short_context} tokens, the model's sliding "
                "window: llama.cpp has no window for this family, and is exact only within it."
            )

    def snippet(self, usage: Usage) -> str:
        return f'# In a shell:\nllama-cli -m {MODEL_FOLDER}/{self.path} -p "Your text."'

    def why_not_run(self) -> None:
        return None

    def open(self, folder: Path, device: torch.device, threads: int) -> Runner:
        return LlamaRunner(folder / self.path, threads)


def _keeps_runs(order: torch.Tensor, length: int) -> bool:
    """Whether an order of columns moves only whole runs of this length."""
    runs = order.view(-1, length)
    return torch.equal(runs, runs[:, :1] // length * length + torch.arange(length))
