"""What has to be timed for a job's latency table, and timing it here or packing it as a kit."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from automl.config.execution import LatencySettings
from automl.config.schema import Job
from automl.data.batch import tensors_in
from automl.envs.budget import nearest_level
from automl.export.onnx_kernels import uses_n_bit
from automl.latency import measure
from automl.latency.cache import TimeCache
from automl.latency.onnx_probes import onnx_probe
from automl.latency.prediction import BLOCK, PRECISIONS, TERMS, precision_levels
from automl.latency.probes import (
    Call,
    Kernel,
    Probe,
    conversion_probe,
    layer_probe,
    merge_probes,
    operation_probe,
    stand_in,
)
from automl.latency.runtimes import open_probe, require_device, target_of
from automl.latency.sketch import PRODUCTS, Node, sketch_of, without_folded_norms
from automl.methods.cost import Plan
from automl.methods.space import Space
from automl.models.tensors import architecture_fingerprint
from automl.models.torch_state import torch_threads
from automl.runs.latency import LatencyTable, Precision
from automl.task.task import Task

_WIDTH_STEP = 4
"""The factor between timed widths. Time is nearly bilinear in them, and layers share probes."""
_POSITION_POINTS = 4
_FEWEST_MODELS, _MOST_MODELS, _MODEL_WORK = 24, 64, 1.2e11
"""As many stand-ins are timed as have so many multiplications between them."""
_WORK_TO_LOAD = 100
"""Loading a weight takes about as long as timing so many multiplications."""
_PULL = 0.05
"""A time's relative error, over how far a term's factor may plausibly be from its plain value."""
_OWN_SHARE = 0.9
"""Times are kept for other runs only if the process had so much of a core while it took them."""


def identity_fields(job: Job, task: Task, space: Space) -> dict[str, Any]:
    """What a table must have in common with a job that uses it."""
    return {
        "target": target_of(job.latency),
        "architecture": architecture_fingerprint(task.model),
        "input_shapes": tuple(tuple(t.shape[1:]) for t in tensors_in(task.example.inputs)),
        "slots": tuple(f"{slot.method}/{slot.name}" for slot in space.slots),
    }


def precisions(job: Job, plan: Plan) -> list[Precision]:
    """Each layer's. Torch only simulates integers."""
    levels = precision_levels(plan) * (job.latency.runtime == "onnxruntime")
    return [PRECISIONS[level] for level in levels]


def smallest_plan(space: Space) -> Plan:
    return space.plan([int(slot.values[0]) for slot in space.slots])


@dataclass(frozen=True)
class Profile:
    """A table that has the names of probes in place of its times, with those probes."""

    settings: LatencySettings
    table: Mapping[str, Any]
    probes: Mapping[str, Probe]

    @property
    def plan(self) -> dict[str, Any]:
        """What `measure` needs to know."""
        return {"table": self.table, "copies": {n: each.copies for n, each in self.probes.items()}}

    def measured(self, begin: Callable[[int], None], advance: Callable[[], None]) -> LatencyTable:
        """Times what this machine has not timed before. `begin` is told how many steps that is."""
        require_device(self.settings)
        kept, plan = TimeCache(self.table["target"]), self.plan
        clock = measure.clock_for(self.table["target"])
        known, started = kept.read(), (clock(), time.process_time())
        begin(len(measure.untimed(plan, known)))
        with torch_threads(self.settings.threads):
            times = measure.measure_times(plan, known, self._open, advance)
        own, passed = time.process_time() - started[1], clock() - started[0]
        if times and own >= _OWN_SHARE * passed:
            kept.add(times)
        return LatencyTable.model_validate(measure.filled_table(plan, known | times))

    def kit(self) -> dict[str, bytes]:
        """The files of a folder that measures the table on a device without this package."""
        return {
            "measure.py": Path(measure.__file__).read_bytes(),
            measure.PLAN_FILE: json.dumps(self.plan).encode(),
            **{f"models/{name}": onnx_probe(probe) for name, probe in self.probes.items()},
        }

    def _open(self, name: str) -> measure.Run:
        return open_probe(self.settings, self.probes[name])


def plan_profile(job: Job, task: Task, space: Space) -> Profile:
    planner = Planner(job, task, space)
    table = {
        "format": LatencyTable.NEWEST_FORMAT,
        **identity_fields(job, task, space),
        "target": target_of(job.latency).model_dump(),
        "layers": dict(planner.layers()),
        "operations": list(planner.operations()),
        "links": list(planner.links()),
        "merges": list(planner.merges()),
        "models": [
            {"values": values, "ms": planner.named(planner.stand_in(values))}
            for values in dict.fromkeys(_reference_policies(space, job.latency.batch_size))
        ],
        "terms": TERMS,
        "pull": _PULL,
    }
    return Profile(job.latency, table, planner.probes)


class Planner:
    """Writes the parts of a table, and gathers the probes that they name."""

    def __init__(self, job: Job, task: Task, space: Space) -> None:
        self._job, self._space, self._batch_size = job, space, job.latency.batch_size
        self._whole, self._smallest = space.plan(space.full_values), smallest_plan(space)
        self._has_blocks = uses_n_bit(task.model, job.export)
        self._is_onnx, typical = job.latency.runtime == "onnxruntime", task.typical_input(job)
        nodes = sketch_of(task.model, space.layers, self._whole, task.example, typical)
        self._nodes = without_folded_norms(nodes, space.layers) if self._is_onnx else nodes
        self._is_padded = isinstance(typical.inputs, Mapping) and "attention_mask" in typical.inputs
        self.probes: dict[str, Probe] = {}
        self._layer_probe = cache(self._name_layer_probe)

    def named(self, probe: Probe) -> str:
        self.probes[name := probe.name] = probe
        return name

    def stand_in(self, values: Sequence[int]) -> Probe:
        plan, layers = self._space.plan(values), self._space.layers
        kernels = [self._kernel(row, each) for row, each in enumerate(precisions(self._job, plan))]
        return stand_in(self._nodes, layers, plan, kernels, self._batch_size)

    def layers(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each layer, and its two factors if it may have any, in float and in its integers."""
        space, ranks = self._space, _rank_ranges(self._space)
        for row, integer in enumerate(precisions(self._job, self._smallest)):
            name, own = space.layers[row].name, [PRECISIONS[0], integer]
            parts = {each: self._layer_times(row, each, ranks.get(row)) for each in own}
            for part in parts["float"]:
                yield name + part, {precision: times[part] for precision, times in parts.items()}

    def operations(self) -> Iterator[dict[str, Any]]:
        """All that is no layer, but for what ONNX Runtime does inside a convolution."""
        for node in self._nodes:
            layer = self._space.layers[node.row]
            is_fused = {"relu": True, "add": layer.residual}.get(node.kind, False) and node.is_map
            if node.kind != "layer" and not (is_fused and self._is_onnx):
                yield {
                    "kind": node.kind,
                    "module": node.module,
                    "layer": layer.name,
                    "is_cut": node.is_cut,
                    "is_product": node.kind in PRODUCTS,
                    "power": node.power,
                    "ms": self.named(operation_probe(node, self._batch_size)),
                }

    def links(self) -> Iterator[dict[str, Any]]:
        """Each layer that may have fixed ranges, or follows one that may, with the one before."""
        layers, integers = self._space.layers, precisions(self._job, self._smallest)
        for node in self._nodes:
            before = self._nodes[node.sources[0]].row if node.sources else None
            rows = [node.row] if before is None else [node.row, before]
            if node.kind == "layer" and any(integers[row] == "integer" for row in rows):
                yield {
                    "source": None if before is None else layers[before].name,
                    "reader": layers[node.row].name,
                    "ms": self.named(conversion_probe(node.shape, self._batch_size)),
                }

    def merges(self) -> Iterator[dict[str, Any]]:
        """Each block that may merge tokens, by its first layer."""
        space, may_merge = self._space, self._whole.merges.copy()
        for index, slot in enumerate(space.slots):
            if slot.chain:
                may_merge |= space.plan(space.alone(index, slot.values[0])).merges
        for node in self._nodes:
            if node.kind == "layer" and may_merge[node.row]:
                probes = merge_probes(node.shape, self._batch_size, is_padded=self._is_padded)
                yield {"layer": space.layers[node.row].name, "ms": list(map(self.named, probes))}

    def _kernel(self, row: int, precision: Precision) -> Kernel:
        """Without a kernel of their own, integer weights are widened when the file is loaded."""
        if precision == "integer weights":
            return (
                "blocks"
                if self._has_blocks and self._space.layers[row].kind == "linear"
                else "float"
            )
        return "static" if precision == "integer" else precision

    def _name_layer_probe(self, call: Call, kernel: Kernel) -> str:
        return self.named(layer_probe(call, kernel, self._batch_size))

    def _layer_times(
        self, row: int, precision: Precision, ranks: tuple[int, int] | None
    ) -> dict[str, Any]:
        layer, kernel = self._space.layers[row], self._kernel(row, precision)
        calls = [node for node in self._nodes if node.kind == "layer" and node.row == row]
        node, full = max(calls, key=_size), layer.weight_shape[:2]
        mean = sum(map(_size, calls)) / layer.calls / _size(node)

        def named(outputs: int, inputs: int, share: float = 1.0) -> str:
            return self._layer_probe(Call.of(node, layer, (outputs, inputs), mean * share), kernel)

        def factor(which: int, outputs: int, inputs: int, rank: int) -> str:
            parts = Call.of(node, layer, (outputs, inputs), mean).factors(rank)
            return self._layer_probe(parts[which], kernel)

        in_blocks = layer.kind == "depthwise" or (layer.kind, layer.groups) == ("conv", 1)
        widths = partial(_widths, step=BLOCK if in_blocks else 1)
        outputs, inputs = map(widths, self._smallest.sizes[row].astype(int).tolist(), full)
        fewest = math.sqrt(min(self._smallest.positions[row] / layer.positions, 1))
        sides = np.linspace(fewest, 1, _POSITION_POINTS)
        positions = sorted({max(round(side**2 * layer.positions), 1) for side in sides})
        positions = positions if positions[1:] else []
        resized = [named(full[0], full[1], each / positions[-1]) for each in positions]

        def grid(rows: list[int], columns: list[int], cell: Callable[..., str]) -> dict[str, Any]:
            ms = [[cell(each, column) for column in columns] for each in rows]
            return {"outputs": rows, "inputs": columns, "ms": ms} | {
                "positions": positions,
                "resized_ms": resized,
            }

        parts = {"": grid(outputs, inputs, named)}
        if ranks:
            between = widths(*ranks)
            parts[".first"] = grid(between, inputs, lambda r, i: factor(0, full[0], i, r))
            parts[".second"] = grid(outputs, between, lambda o, r: factor(1, o, full[1], r))
        return parts


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _rank_ranges(space: Space) -> dict[int, tuple[int, int]]:
    """By row, the lowest and the highest rank of each layer that may be factorised."""
    ranges = {}
    for index, slot in enumerate(space.slots):
        lowest = space.plan(space.alone(index, slot.values[0])).ranks
        if lowest.any():
            plans = (space.plan(space.alone(index, value)).ranks for value in slot.values[::-1])
            highest = next(ranks for ranks in plans if ranks.any())
            for row in np.flatnonzero(lowest).tolist():
                ranges[row] = int(lowest[row]), int(max(highest[row], lowest[row]))
    return ranges


def _widths(lowest: int, full: int, step: int) -> list[int]:
    """Whole blocks where there are any, as the cost of a part of one is fitted by itself."""
    if lowest >= full:
        return [full]
    full = math.ceil(full / step) * step if full > step else full
    ladder = [BLOCK * _WIDTH_STEP**power for power in range(full.bit_length())]
    first = max((each for each in ladder if each <= lowest), default=lowest)
    return [first, *(each for each in ladder if first < each <= 0.75 * full), full]


def _reference_policies(space: Space, batch_size: int) -> Iterator[tuple[int, ...]]:
    """The original, and random ones that differ in how far each method goes."""
    yield tuple(space.full_values)
    work = space.original["flops"] * batch_size + _WORK_TO_LOAD * space.original["params"]
    random = np.random.default_rng(0)
    for number in range(int(np.clip(_MODEL_WORK / work, _FEWEST_MODELS, _MOST_MODELS))):
        yield varied_policy(space, random, (1, 0.5, 0, 1)[number % 4], min(number / 4, 1))


def varied_policy(
    space: Space, random: np.random.Generator, integers: float, reach: float = 1.0
) -> tuple[int, ...]:
    """Random values, with about this share of the layers in integers, where any may be."""
    chosen = {layer.name for layer in space.weights if random.random() < integers}
    extents = {method.name: reach * random.random(2) for method in space.methods}
    values = []
    for slot in space.slots:
        often, far = extents[slot.method]
        if space.method(slot.method).measure != "flops":
            values.append(slot.full if chosen.isdisjoint(slot.layers) else slot.values[0])
        else:
            share = 1 - far * random.random() * (random.random() < math.sqrt(often))
            values.append(slot.values[nearest_level(slot.positions, share)])
    return tuple(map(int, values))
