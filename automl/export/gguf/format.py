"""The gguf format: one file for llama.cpp, and the list of its tensors' types."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from automl.config.methods import FLOAT_BITS
from automl.config.schema import Job
from automl.config.section import with_settings
from automl.errors import InputError
from automl.export.format import ExportSource, Format, Runner
from automl.export.gguf.architecture import Architecture, StoredTensor, require_convertible
from automl.export.gguf.runner import LlamaRunner
from automl.export.gguf.vocabulary import vocabulary_of
from automl.export.pretrained import companion_files, tokenizer_in
from automl.methods.cost import Cost, ModuleRows, Plan
from automl.methods.gguf.ggml import SMALL_BLOCK, SUPER_BLOCK, gguf_package, llama_library
from automl.methods.method import EVEN_GRIDS, FEWER_BLOCKS, NARROWER_LAYERS, Slot
from automl.methods.registry import makes
from automl.methods.space import Space
from automl.models.precision import dtypes_of
from automl.runs.result import MODEL_FOLDER
from automl.task.task import Task
from automl.task.usage import Usage

TYPES_FILE = "tensor-types.txt"
_SETTINGS_BYTES = 1024
_TENSOR_BYTES = 112
"""At most, for a tensor's entry in the header and its line in the list of types, or its padding."""


class Gguf(Format):
    """A language model for llama.cpp. With `bits`, each tensor has one of GGUF's own types."""

    name = "gguf"
    path = "model.gguf"
    is_traced = False
    only_holds = (NARROWER_LAYERS, FEWER_BLOCKS, EVEN_GRIDS)

    def adapt(self, job: Job, task: Task) -> Job:
        require_convertible(task.model)
        gguf_package()
        for library in ("ggml-base", "llama"):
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
        config: Any = task.model.config
        takes_k_types = math.gcd(config.hidden_size, config.intermediate_size) % SUPER_BLOCK == 0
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
        self._vocabulary = vocabulary_of(tokenizer, model)
        self._outputs = {layer.name: layer.weight_shape[0] for layer in space.layers}
        self._multiple = job.channels.multiple if makes(job, EVEN_GRIDS) else 1
        self._blocks = {f"model.layers.{index}" for index in range(len(model.model.layers))}
        modules, dtypes = ModuleRows(model), dtypes_of(model)
        weights = {id(model.get_parameter(layer.weight_name)) for layer in space.layers}
        self._matrices = {
            each.name: (each.size, 8 * dtypes.of(each.weight_name).itemsize)
            for each in space.matrices
        }
        # What each module adds to a file in which every parameter but the layers' takes 4 bytes.
        self._extras = np.zeros(len(modules))
        for name, tensor in model.named_parameters():
            is_narrow = tensor.ndim > 1 and id(tensor) not in weights
            saved = is_narrow * max(4 - dtypes.element_size(name, tensor), 0) * tensor.numel()
            self._extras[modules.row(name)] += _TENSOR_BYTES - saved

    def why_whole(self, slot: Slot) -> str | None:
        is_part = slot.removes and slot.name not in self._blocks
        return "the gguf format can leave out only whole blocks" if is_part else None

    def holds(self, slot: Slot) -> NDArray[np.bool_]:
        if not slot.narrows or slot.frozen:
            return super().holds(slot)
        rows = slot.values * self._outputs[slot.layers[0]] // slot.full
        return np.asarray((rows % self._multiple == 0) | (slot.values == slot.full))

    def cost(self, plan: Plan, cost: Cost) -> Cost:
        weights = plan.weights
        bits = weights.counts @ plan.stored_bits[weights.rows]
        for name, (size, float_bits) in self._matrices.items():
            bits -= size * max(float_bits - plan.matrix_bits.get(name, FLOAT_BITS), 0)
        others = 4 * plan.other_params + self._extras @ plan.module_stays
        return {"bytes": float(bits / 8 + others + self._vocabulary.size + _SETTINGS_BYTES)}

    def write(self, source: ExportSource, folder: Path) -> None:
        gguf, architecture = gguf_package(), Architecture(source.model)
        tensors = list(architecture.tensors())
        writer = gguf.GGUFWriter(folder / self.path, architecture.name)
        architecture.add_settings(writer)
        writer.add_file_type(_file_type(tensors))
        self._vocabulary.add_to(writer)
        for name, rows, type_name in tensors:
            writer.add_tensor(name, rows.numpy(), raw_dtype=gguf.GGMLQuantizationType[type_name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        (folder / TYPES_FILE).write_text(_types_list(tensors), encoding="ascii")

    def snippet(self, usage: Usage) -> str:
        return f'# In a shell:\nllama-cli -m {MODEL_FOLDER}/{self.path} -p "Your text."'

    def why_not_run(self) -> None:
        return None

    def open(self, folder: Path, device: torch.device, threads: int) -> Runner:
        return LlamaRunner(folder / self.path, threads)


def _file_type(tensors: Sequence[StoredTensor]) -> int:
    """The preset of the commonest type, by which tools label the file."""
    counts = Counter(each.type_name for each in tensors if each.rows.ndim > 1)
    name, presets = counts.most_common(1)[0][0], gguf_package().LlamaFileType
    known = (f"MOSTLY_{name}", f"MOSTLY_{name}_M", "ALL_F32")
    return next(int(presets[each]) for each in known if each in presets.__members__)


def _types_list(tensors: Sequence[StoredTensor]) -> str:
    """What `llama-quantize --tensor-type-file` reads: a pattern and a type for each matrix."""
    matrices = (each for each in tensors if each.rows.ndim > 1)
    return "".join(f"^{re.escape(each.name)}$={each.type_name.lower()}\n" for each in matrices)
