import json
import math

import numpy as np
import onnxruntime
import pytest
import torch
from building import build, divergence, evaluator_of, space_of, weights_in
from safetensors.torch import load

import automl
from automl.errors import InputError
from automl.export.weights_file import dump_weights, restore_weights, weight_bytes
from automl.methods.budgeted import BudgetedSpace
from automl.models.cloning import clone_model

SPARSE = {"compress": ["sparsity"], "budget": {"flops": None}}
QUIET = {"export": {"formats": []}, "progress": False}


def weights_of(model):
    return {name: each for name, each in model.named_parameters() if each.ndim > 1}


def sparsities(model):
    return {n[:-7]: float((w == 0).float().mean()) for n, w in weights_of(model).items()}


def nonzeros(model):
    return sum(int(each.count_nonzero()) for each in weights_of(model).values())


def sparse(job, out=None, finetune=None, **sparsity):
    sections = {**SPARSE, **QUIET, "sparsity": sparsity, "finetune": finetune or {}}
    return automl.apply(job, "uniform", out=out, **sections)


def test_each_repair_beats_the_one_below(tiny_job):
    evaluator = evaluator_of(tiny_job, **SPARSE)
    values = [s.full // (4 if s.full > 1000 else 1) for s in evaluator.workload.space.slots]
    none, cached, sequential = (
        divergence(evaluator, values, repair) for repair in ("none", "cached", "sequential")
    )
    assert 2 * cached < none
    assert sequential < cached


@pytest.mark.parametrize(
    "sections",
    [
        {"compress": ["sparsity"]},
        {"compress": ["sparsity"], "sparsity": {"block": [4, 2]}},
        {"compress": ["sparsity"], "sparsity": {"n_of_m": "N:4"}},
        {"compress": ["channels", "sparsity"], "sparsity": {"block": [1, -1]}},
        {"compress": ["channels", "bits"], "bits": {"activations": 8}},
        {"compress": ["sparsity", "codebook"], "codebook": {"range": "bucket", "bucket": 50}},
        {"compress": ["channels", "sparsity", "bits"]},
    ],
    ids=str,
)
def test_costs_are_those_of_the_built_model_and_its_file_gives_it_back(tiny_job, sections):
    evaluator, random = evaluator_of(tiny_job, **sections), np.random.default_rng(0)
    space, inputs = evaluator.workload.space, evaluator.workload.example.inputs
    for repair in ("none", "cached", "sequential"):
        values = [int(random.choice(slot.values)) for slot in space.slots]
        model, cost = build(evaluator, values, repair)[0], space.cost(values)
        assert weight_bytes(model) == cost["bytes"]
        assert sum(each.numel() for each in model.parameters()) == cost["params"]
        assert nonzeros(model) <= cost["nonzeros"]
        if sections["compress"] == ["sparsity"]:
            assert nonzeros(model) == cost["nonzeros"]
        again = clone_model(evaluator.original)
        restore_weights(again, dump_weights(model))
        assert torch.equal(again(inputs), model(inputs))


def test_the_file_is_as_small_as_reported_and_loads_with_its_zeros(tiny_job, tmp_path):
    result = sparse(tiny_job, tmp_path / "run", target=0.8)
    figures = json.loads((tmp_path / "run" / "result.json").read_text())
    stored = len(weights_in(tmp_path / "run"))
    assert figures["best"]["bytes"] == stored < 0.35 * figures["original"]["bytes"]
    files = weights_in(tmp_path / "run"), (tiny_job.parent / "weights.safetensors").read_bytes()
    ours, original = (sum(each.nbytes for each in load(file).values()) for file in files)
    assert ours < 0.3 * original
    assert figures["best"]["nonzeros"] == nonzeros(result.model)
    assert any("storage, not time" in note for note in figures["notes"])
    loaded = automl.load(tmp_path / "run" / "model", trust_code=True)
    assert sparsities(loaded) == pytest.approx(dict.fromkeys(sparsities(loaded), 0.8), abs=0.006)
    again = automl.apply(tiny_job, tmp_path / "run" / "ratios.txt", **QUIET)
    assert all(map(torch.equal, again.model.parameters(), loaded.parameters()))


def allocated(job, **sparsity):
    space, task, _ = space_of(job, **SPARSE, sparsity=sparsity)
    budgeted = BudgetedSpace(space, {})
    pairs = zip(space.slots, budgeted.values(budgeted.highest), strict=True)
    return {slot.name: (slot.full, value) for slot, value in pairs}, task.model


def test_log_size_sparsities_follow_the_logarithm_and_meet_the_target(tiny_job):
    kept, _ = allocated(tiny_job, target=0.7, allocation="log-size")
    slopes = [(1 - value / full) / math.log(full) for full, value in kept.values()]
    assert max(slopes) == pytest.approx(min(slopes), rel=0.02)
    full, value = np.sum(list(kept.values()), 0)
    assert 0.299 < value / full <= 0.3001


def test_the_global_allocation_is_one_threshold(tiny_job):
    kept, model = allocated(tiny_job, target=0.7, allocation="global")
    magnitudes = {name[:-7]: each.abs().flatten() for name, each in weights_of(model).items()}
    border = torch.cat(list(magnitudes.values())).quantile(0.7)
    for name, (_, value) in kept.items():
        assert abs(value - int((magnitudes[name] > border).sum())) <= 1


def test_names_and_the_ends_override_the_target(tiny_job):
    kept, _ = allocated(tiny_job, target=0.5, first_and_last=0, by_name={"conv[12]": 0.75})
    shares = {name: value / full for name, (full, value) in kept.items()}
    assert shares == {"stem.0": 1, "conv1": 0.25, "conv2": 0.25, "last": 0.5, "head": 1}


def test_two_of_four_holds_through_fine_tuning_and_spares_what_it_does_not_fit(tiny_job):
    model = sparse(tiny_job, finetune={"steps": 10, "keep": "last"}, n_of_m="2:4").model
    assert ((model.conv1.weight != 0).unflatten(1, (-1, 4)).sum(2) == 2).all()
    assert sparsities(model)["stem.0"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("training", ["fixed", "gradual", "variational-dropout", "l0", "scratch"])
def test_every_training_ends_at_its_target_within_15_points(tiny_job, tmp_path, training):
    # Variational dropout trains under noise, and takes longer to recover from it.
    steps = 200 if training == "variational-dropout" else 120
    finetune = {"steps": steps, "keep": "last", "checkpoint_every": 50, "seed": 1}
    result = sparse(tiny_job, tmp_path / "run", finetune, target=0.7, training=training)
    assert sparsities(result.model) == pytest.approx(
        dict.fromkeys(sparsities(result.model), 0.7), abs=0.006
    )
    figures = json.loads((tmp_path / "run" / "result.json").read_text())
    assert figures["best"]["finetune_steps"] == steps
    assert figures["best"]["score"] > figures["original"]["score"] - 0.15
    original = space_of(tiny_job)[1].model.conv1.weight
    survivors = result.model.conv1.weight != 0
    likeness = torch.cosine_similarity(original[survivors], result.model.conv1.weight[survivors], 0)
    assert (likeness < 0.5) == (training == "scratch")


@pytest.mark.slow
@pytest.mark.parametrize("training", ["variational-dropout", "l0"])
def test_a_fixed_penalty_decides_the_sparsity_itself(tiny_job, training):
    def left(weight):
        finetune, penalty = {"steps": 60, "keep": "last"}, {"weight": weight}
        return nonzeros(
            sparse(tiny_job, None, finetune, target=0.01, training=training, penalty=penalty).model
        )

    assert left(3e-3) < 0.7 * left(1e-8)


@pytest.mark.slow
def test_sparse_integer_weights_run_in_onnx_runtime_after_fine_tuning(tiny_job, tmp_path):
    result = automl.apply(
        tiny_job,
        "uniform",
        out=tmp_path / "run",
        compress=["sparsity", "bits"],
        budget={"flops": None},
        sparsity={"target": 0.6},
        bits={"max": 3},
        finetune={"steps": 5, "keep": "last"},
        export={"formats": ["onnx"]},
        progress=False,
    )
    assert min(sparsities(result.model).values()) > 0.59
    assert len(result.model.conv1.weight[0].unique()) <= 2**3 + 1
    session = onnxruntime.InferenceSession(tmp_path / "run" / "model" / "model.onnx")
    inputs = torch.randn(4, 3, 8, 8)
    [outputs] = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    assert torch.allclose(torch.from_numpy(outputs), result.model(inputs), atol=1e-3)


@pytest.mark.slow
def test_the_sparsity_reward_needs_no_budget(tiny_job, tmp_path):
    automl.search(tiny_job, out=tmp_path / "run", search={"reward": "sparsity"}, **SPARSE, **QUIET)
    figures = json.loads((tmp_path / "run" / "result.json").read_text())
    best, zeros = figures["best"], 1 - figures["best"]["nonzeros"] / figures["original"]["nonzeros"]
    assert zeros > 0.5
    assert best["reward"] == pytest.approx(best["reward_score"] * math.log(1 + zeros))


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"sparsity": {"by_name": {"conv7": 0.5}}}, "'conv7' matches no layer"),
        ({"sparsity": {"blocks": {"stem": [4, 4]}}}, "4x4 blocks do not tile its 27 inputs"),
        ({"sparsity": {"block": [1000, 1]}}, "fits no layer"),
        ({"sparsity": {"allocation": "global"}}, "needs a total"),
        ({"sparsity": {"gradual": {"last": 1}}}, "Write 1.0"),
        ({"sparsity": {"training": "l0"}}, "Set finetune.steps"),
        (
            {
                "sparsity": {"training": "gradual", "gradual": {"begin": 80}},
                "finetune": {"steps": 100},
            },
            "ends before it begins: end is step 50 and begin is step 80",
        ),
        ({"compress": ["channels", "sparsity"], "sparsity": {"n_of_m": "2:4"}}, "multiple=4"),
        ({"compress": ["channels", "bits"], "budget": {"bits": 3}}, "budget.bytes"),
        ({"compress": ["bits", "sparsity"], "sparsity": {"training": "l0"}}, "fitted before"),
    ],
)
def test_bad_settings_name_their_cause(tiny_job, sections, cause):
    with pytest.raises(InputError, match=cause):
        space_of(tiny_job, **{**SPARSE, **sections})
