"""The hf format: what it lets a search choose, and running its folder in transformers."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from automl.config.inputs import ModelSettings
from automl.config.methods import FLOAT_BITS
from automl.config.schema import Job
from automl.config.section import with_settings
from automl.config.task import TaskSettings
from automl.errors import InputError, import_extra
from automl.export.format import ExportSource, Format, Runner
from automl.export.hf.compressed_tensors import is_dequantised_on_load, quantisable_modules
from automl.export.hf.experts import fused_layers
from automl.export.hf.folder import own_state, pooling_files, save_model
from automl.export.hf.size import FolderSize
from automl.export.hf.structure import Structure
from automl.export.hf.vllm import VllmRules
from automl.export.pretrained import companion_files, write_files
from automl.export.torch_runner import TorchRunner
from automl.methods.cost import Cost, Plan
from automl.methods.method import EVEN_GRIDS, FEWER_BLOCKS, NARROWER_LAYERS, ZEROS, Slot
from automl.methods.registry import makes
from automl.methods.space import Space
from automl.models.hf_config import as_stock, is_stock
from automl.models.huggingface import is_language_model, quiet_transformers
from automl.models.pooling import pooled_for_job, pooling_of
from automl.runs.result import MODEL_FOLDER
from automl.task.outputs import plain_outputs
from automl.task.task import Task
from automl.task.usage import Usage

_GROUP_SIZES = (64, 32, 16)
_MOST_UNDIVIDED = 0.1
"""The share of the weights whose rows the groups need not divide, such as a vision tower's."""


class HuggingFace(Format):
    """A transformers folder: fewer blocks, one width for all, and bits as compressed-tensors."""

    name = path = "hf"
    is_traced = False
    runs_in_torch = True
    only_holds = (NARROWER_LAYERS, FEWER_BLOCKS, ZEROS, EVEN_GRIDS)

    def adapt(self, job: Job, task: Task) -> Job:
        model: Any = task.model
        if not is_stock(model):
            raise InputError(
                f"The hf format is for the transformers library's own classes, and this model is "
                f"a {type(model).__name__}. Use another of export.formats."
            )
        as_stock(model, own_state(model))
        if not makes(job, EVEN_GRIDS):
            return job
        import_extra("compressed_tensors", "hf")
        if job.bits.activations != FLOAT_BITS:
            raise InputError(
                "The hf format holds no quantised activations. Remove bits.activations."
            )
        if job.bits.range == "auto":
            job = with_settings(job, {"bits.range": _group_size(model)})
        if not isinstance(job.bits.range, int):
            raise InputError(
                f"The hf format stores groups with a whole zero point, which bits.range="
                f"{job.bits.range} does not give. Remove it, or give a group size such as 64."
            )
        multiple = math.lcm(job.channels.multiple, job.bits.range)
        if job.bits.first_and_last == "auto" and is_dequantised_on_load(model):
            job = with_settings(job, {"bits.first_and_last": "search"})
        return with_settings(job, {"channels.multiple": multiple})

    def fit(self, job: Job, task: Task, space: Space) -> None:
        model = task.model
        if job.compress and (space.plan(space.full_values).bits < FLOAT_BITS).any():
            raise InputError(
                "The hf format cannot keep the levels that this model came with. Add bits to "
                "`compress`, or set model.inherit=false."
            )
        self._files = companion_files(job, task)
        self._structure = Structure(model, space)
        self._on_load = is_dequantised_on_load(model)
        self._quantisable = quantisable_modules(model)
        self._experts, bits = fused_layers(model), job.bits
        odd = {w.name for w in space.weights if bits.range_size(w.size, w.columns) != bits.range}
        if self._on_load:  # One scheme has one size of group.
            self._quantisable -= odd
        if odd & self._experts:
            self._quantisable -= self._experts
        self._size = FolderSize(model, space, job.bits, self._files, self._on_load)
        self._vllm = VllmRules(job, model, space)

    def why_whole(self, slot: Slot) -> str | None:
        if slot.rounds and slot.name not in self._quantisable:
            return "transformers cannot load this kind of layer quantised"
        return self._structure.why_whole(slot)

    def holds(self, slot: Slot) -> NDArray[np.bool_]:
        return self._structure.holds(slot)

    def ties(self, slots: Sequence[Slot]) -> Iterator[Sequence[int]]:
        channels = {s.name: index for index, s in enumerate(slots) if s.narrows}
        yield from ([channels[name] for name in names] for names in self._structure.alike)
        rounded = [i for i, s in enumerate(slots) if s.rounds and not s.frozen]
        experts = [index for index in rounded if slots[index].name in self._experts]
        others = [i for i in sorted({*rounded} - {*experts}) if slots[i].values[0] < FLOAT_BITS]
        sets = [others] if self._on_load else self._vllm.fused(slots)
        yield from filter(None, [experts, *sets])

    def offered(self, slot: Slot) -> Slot:
        return self._vllm.offered(slot)

    def loosen(self) -> bool:
        return self._vllm.loosen()

    def cost(self, plan: Plan, cost: Cost) -> Cost:
        return {"bytes": self._size(plan), "bits": self._vllm.mean_bits(plan, cost["bits"])}

    def warnings(self, plan: Plan) -> Iterator[str]:
        return self._vllm.warnings(plan)

    def notes(self, plan: Plan) -> Iterator[str]:
        return self._vllm.notes(plan)

    def write(self, source: ExportSource, folder: Path) -> None:
        save_model(source.model, folder / self.path, dequantised_on_load=self._on_load)
        write_files(self._files | pooling_files(source.model), folder / self.path)

    def snippet(self, usage: Usage) -> str:
        folder, kind = f'"{MODEL_FOLDER}/{self.path}"', type(usage.model).__name__
        if pooling_of(usage.model):
            return (
                "from sentence_transformers import SentenceTransformer\n\n"
                f'outputs = SentenceTransformer({folder}).encode(["Your text."])'
            )
        call = f"outputs = model({usage.torch_arguments})"
        if is_language_model(usage.model) and usage.has_tokenizer:
            call = (
                f"outputs = model.generate({usage.torch_arguments}, max_new_tokens=16)\n"
                "print(tokenizer.decode(outputs[0]))"
            )
        return (
            f"import torch\nfrom transformers import {kind}\n\n"
            f"model = {kind}.from_pretrained({folder})\n{call}"
        )

    def why_not_run(self) -> None:
        return None

    def open(self, folder: Path, device: torch.device, threads: int) -> Runner:
        location = str(folder / self.path)
        # compressed-tensors draws progress bars, here and on the first call.
        with quiet_transformers() as transformers, redirect_stderr(io.StringIO()):
            [class_name] = transformers.AutoConfig.from_pretrained(location).architectures
            model = getattr(transformers, class_name).from_pretrained(location, dtype="auto")
        model.config.use_cache = False
        model = pooled_for_job(model, ModelSettings(source=location), TaskSettings()).to(device)
        return _FolderRunner(model, device)


class _FolderRunner(TorchRunner):
    def __call__(self, inputs: Any) -> Any:
        with redirect_stderr(io.StringIO()):
            return plain_outputs(super().__call__(inputs))


def _group_size(model: Any) -> int:
    """The largest that divides nearly all rows."""
    matrices = [each for each in model.parameters() if each.ndim == 2]
    most = _MOST_UNDIVIDED * sum(each.numel() for each in matrices)
    undivided = {n: sum(m.numel() for m in matrices if m.shape[1] % n) for n in _GROUP_SIZES}
    return next((size for size in _GROUP_SIZES if undivided[size] <= most), _GROUP_SIZES[-1])
