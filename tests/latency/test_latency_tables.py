"""Nothing here asserts how long something took: tables with known times stand in for a device."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from building import noise, space_of
from torch import nn

import automl
from automl.config.budget import parse_limit
from automl.errors import BudgetError, InputError
from automl.latency.measure import quiet_times, time_in_turns
from automl.latency.prediction import LatencyModel
from automl.latency.widths import with_fast_widths, with_round_widths
from automl.runs.latency import LatencyTable
from automl.runs.result import Timing
from automl.searching import goals, timing

TIMED = {"budget": {"flops": None, "latency": 0.6}, "export": {"formats": ["onnx"]}}
WITHOUT_US = (
    "import runpy, sys; sys.modules.update(torch=None, automl=None, onnx=None); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


@pytest.fixture(scope="module")
def measured(tiny_job, tmp_path_factory):
    """The table that a kit measures, with neither torch nor this package."""
    kit = tmp_path_factory.mktemp("kit")
    automl.profile(tiny_job, out=kit, bundle=True, latency={"multiple": 4}, progress=False)
    subprocess.run([sys.executable, "-c", WITHOUT_US, kit / "measure.py"], check=True)
    return json.loads((kit / "latency.json").read_text())


def layer_ms(outputs, inputs):
    return outputs * inputs / 100


def whole_ms(space, values):
    return 1.5 * sum(layer_ms(*sizes) for sizes in space.plan(values).sizes) + 0.4


def with_known_times(table, space):
    table = json.loads(json.dumps(table))
    for layer in table["layers"].values():
        times = layer["float"]
        times["ms"] = [[layer_ms(o, i) for i in times["inputs"]] for o in times["outputs"]]
    table["operations"] = []
    for model in table["models"]:
        model["ms"] = whole_ms(space, model["values"])
    return table


@pytest.fixture(scope="module")
def space(tiny_job):
    return with_round_widths(space_of(tiny_job)[0], 4)


def table_file(folder, table, **machine):
    path = folder / "table.json"
    path.write_text(json.dumps({**table, "machine": table["machine"] | machine}))
    return {"table": str(path), "multiple": 4}


def test_a_kit_times_every_layer_and_records_its_device(measured, space):
    table = LatencyTable.from_content(measured, "the table")
    assert list(table.layers) == [layer.name for layer in space.layers]
    assert table.layers["conv1"]["float"].outputs == (4, 16)
    assert [each.kind for each in table.operations] == ["mean"]
    assert table.machine.runtime_version == onnxruntime.__version__
    assert table.models[0].values == tuple(space.full_values)


def test_whole_models_teach_the_prediction_what_layers_leave_out(measured, space):
    model = LatencyModel(LatencyTable.from_content(with_known_times(measured, space), ""), space)
    random = np.random.default_rng(0)
    for _ in range(20):
        values = [random.integers(4, slot.full + 1) for slot in space.slots]
        assert model(space.plan(values)) == pytest.approx(whole_ms(space, values), rel=0.03)


def test_a_width_that_is_no_faster_than_a_wider_one_is_not_offered(measured, space):
    table = with_known_times(measured, space)
    times = {"outputs": [4, 8, 12, 16], "inputs": [12], "ms": [[0.5], [1], [6], [2]]}
    table["layers"]["conv1"] = {"float": times}
    table["models"] = table["models"][:1]
    timed = space.timed(LatencyModel(LatencyTable.from_content(table, ""), space))
    offered = {slot.name: slot.values.tolist() for slot in with_fast_widths(timed).slots}
    assert offered["conv1"] == [4, 8, 16]


def test_another_devices_table_drives_a_search_and_is_called_a_prediction(
    tiny_job, measured, space, tmp_path
):
    latency = table_file(tmp_path, with_known_times(measured, space), processor="Cortex <A53>")
    budget = {"flops": None, "latency": "9ms", "params": 0.6}
    result = automl.search(
        tiny_job,
        out=tmp_path / "run",
        latency=latency,
        progress=False,
        **TIMED | {"budget": budget},
    )
    best, original = result.summary["best"], result.summary["original"]
    assert whole_ms(space, best["values"]) < 9.2
    assert best["latency"] <= 9
    assert best["params"] <= 0.6 * original["params"]
    assert best["timing"] is None
    assert (result.episodes.latency <= 9).all()
    page = (tmp_path / "run" / "report.html").read_text()
    assert "Latency is predicted for Cortex &lt;A53&gt;" in page
    assert json.loads((tmp_path / "run" / "latency.json").read_text())["layers"]


def test_a_winner_that_misses_when_measured_is_tightened(
    tiny_job, measured, space, tmp_path, monkeypatch
):
    real, timed_for_real = timing.timed, []

    def slower_than_predicted(context, finalists):
        for each in real(context, finalists):
            timed_for_real.append(each.timing)
            share = 1.25 * whole_ms(space, each.values) / whole_ms(space, space.full_values)
            slower = Timing(original_ms=1, share=share, low=share, high=share)
            yield replace(each, timing=slower)

    monkeypatch.setattr(goals, "timed", lambda *given: list(slower_than_predicted(*given)))
    monkeypatch.setattr(timing, "_SECONDS", 0.01)
    latency = table_file(tmp_path, with_known_times(measured, space))
    brief = {"search": {"episodes": 0}, "finetune": {"steps": 2}, "time_limit": "1h"}
    result = automl.search(tiny_job, latency=latency, progress=False, **brief, **TIMED)
    best = result.summary["best"]
    assert best["timing"]["share"] <= 0.606
    assert best["latency"] < 0.5 * result.summary["original"]["latency"]
    assert all(0 < each.low <= each.share <= each.high for each in timed_for_real)
    assert "Measured latency" in str(result)


def test_a_busy_spell_of_the_machine_does_not_shrink_the_model(
    tiny_job, measured, space, tmp_path, monkeypatch
):
    latency = table_file(tmp_path, with_known_times(measured, space))

    def delivered(busy_timings):
        quiet = Timing(original_ms=1, share=0.59, low=0.59, high=0.59)
        busy = iter([Timing(original_ms=1.1, share=0.8, low=0.8, high=0.8)] * busy_timings)
        monkeypatch.setattr(timing, "timings", lambda *_: [next(busy, quiet)])
        brief = {"search": {"episodes": 0}, "progress": False}
        result = automl.search(tiny_job, latency=latency, **brief, **TIMED)
        return result.summary["best"]["values"], result.summary["best"]["timing"]["share"]

    assert delivered(2) == delivered(0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "other"}, "made for another model"),
        ({"input_shapes": [[3, 9, 9]]}, "inputs of another size"),
        ({"layers": {}}, "no float times of stem.0"),
        ({"models": [{"values": [1], "ms": -1}]}, "models.0.ms"),
        ({"format": 4}, "Upgrade"),
        ({"links": [{"source": None, "reader": "gone", "ms": 1}]}, "names gone"),
        ({"format": 2, "layers": {"head": 3}}, "layers.head"),
        (
            {"target": {"runtime": "onnxruntime", "device": "cpu", "batch_size": 8, "threads": 1}},
            "latency.batch_size=8",
        ),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tiny_job, measured, tmp_path, change, cause):
    latency = table_file(tmp_path, measured | change)
    with pytest.raises(InputError, match=cause):
        automl.apply(tiny_job, "uniform", latency=latency, progress=False, **TIMED)


def test_a_time_below_the_smallest_models_is_unreachable(tiny_job, measured, space, tmp_path):
    latency = table_file(tmp_path, with_known_times(measured, space))
    with pytest.raises(BudgetError, match=r"0\.5 ms cannot be reached"):
        automl.apply(tiny_job, "uniform", latency=latency, budget={"latency": "500us"})


def test_torch_is_profiled_in_place_and_a_table_is_never_overwritten(tmp_path):
    model, path = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)), tmp_path / "t.json"
    settings = {"latency": {"runtime": "torch", "batch_size": 4}, "out": path, "progress": False}
    automl.profile(model, noise(6), **settings)
    table = LatencyTable.parse(path.read_text(), "the table")
    assert (table.target.batch_size, table.layers["0"]["float"].outputs) == (4, (8, 16))
    with pytest.raises(InputError, match="would be overwritten"):
        automl.profile(model, noise(6), **settings)


@pytest.mark.parametrize("written", ["2ms", "2 MS", "0.002s", "2000us", "2000 \u00b5s"])
def test_a_time_is_read_in_milliseconds(written):
    assert parse_limit("latency", written).absolute(99) == pytest.approx(2)


def test_rounds_that_other_work_slowed_are_left_out_even_if_they_are_most():
    quiet, shared = [[1.0, 0.7], [1.04, 0.73]] * 5, [[1.6, 1.25]] * 60
    assert quiet_times(shared + quiet + shared) == [[1.0, 1.04] * 5, [0.7, 0.73] * 5]
    assert quiet_times([[1.0], [9.0], [2.0], [3.0]]) == [[1.0, 2.0, 3.0]]


def test_an_old_table_of_integers_serves_both_kinds_of_range_and_keeps_its_float_original(
    tiny_job, measured
):
    space = space_of(tiny_job, compress=["bits"], bits={"activations": "dynamic"})[0]
    lowest = [int(slot.values[0]) for slot in space.slots]
    times = {"precision": "integer", "outputs": [1], "inputs": [1], "ms": [[0.5]]}
    old = {key: measured[key] for key in ("target", "machine", "architecture", "input_shapes")}
    old |= {"format": 2, "slots": [], "layers": {layer.name: times for layer in space.layers}}
    old["models"] = [{"values": space.full_values, "ms": 9}, {"values": lowest, "ms": 3}]
    table = LatencyTable.from_content(old, "")
    assert set(table.layers["head"]) == {"integer", "dynamic"}
    predict = LatencyModel(LatencyTable.parse(table.dump(), ""), space)
    assert predict(space.plan(space.full_values)) == 9
    assert predict(space.plan(lowest)) == pytest.approx(3, rel=1e-3)


def test_a_model_that_only_long_repetition_speeds_up_is_timed_at_its_usual_speed():
    now, streak = [0.0], {"name": None, "calls": 0}

    def call(name):
        """It takes 3 ms cold, then 2, and 1 once nothing else has run for long."""
        streak["calls"] = streak["calls"] + 1 if streak["name"] == name else 0
        streak["name"] = name
        now[0] += 0.003 if streak["calls"] == 0 else 0.002 if streak["calls"] <= 8 else 0.001

    models = [[lambda name=name: call(name)] * 8 for name in "ab"]
    assert time_in_turns(models, 0, lambda: now[0]) == [pytest.approx([2] * 3)] * 2
