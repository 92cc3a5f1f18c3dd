"""How a language model is rounded and recovered, and how that scales."""

import json
import shutil

import pytest
import torch
from tiny_decoders import prepared, save_decoder
from torch import nn

import automl
from automl.analysis.layers import find_layers
from automl.analysis.statistics import collect_statistics
from automl.commands.prepare import local_context, plan_recipe
from automl.data.batch import Batch
from automl.export.weights_file import dump_weights
from automl.methods.gguf import ggml
from automl.methods.gguf.weights import column_costs, expected_error, rounded_blocks
from automl.models import precision
from automl.models.attachments import attachments_of, weight_of
from automl.models.upcasting import Packed
from automl.repair import constraints
from automl.runs.storage.store import MemoryStore
from automl.searching import finalists
from automl.searching.progress import ProgressTracker
from automl.searching.sensitivity import calibrate
from automl.task.classification import Classification
from automl.workers.candidates import Build, Round
from automl.workers.finetune import Finetune
from automl.workers.workload import make_workload

needs_llama = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
BITS = {"compress": ["bits"], "budget": {"bits": 4}, "effort": "standard"}


def context_for(job, export_format="hf", **sections):
    own, task, space = prepared(job, export_format, **BITS | sections)
    workload = make_workload(own, task, space, plan_recipe(own, task, space, MemoryStore()))
    calibrate(context := local_context(workload, task, ProgressTracker()))
    return context


def lowest(space):
    return space.policy([int(slot.values[0]) for slot in space.slots])


def count_solved(monkeypatch):
    solved, solve = [], constraints.CachedConstraints._solve
    monkeypatch.setattr(
        constraints.CachedConstraints, "_solve", lambda *e: solved.append(e[2].name) or solve(*e)
    )
    return solved


class FirstTokenUnread(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9)
        self.table.weight.data[0] = torch.tensor([1000.0, 0, 0, 0])

    def forward(self, ids):
        return self.head(self.inner(self.table(ids)) * (ids > 0)[..., None])


def test_a_token_whose_errors_do_no_harm_does_not_rule_the_moments():
    torch.manual_seed(0)
    model, ids = FirstTokenUnread(), torch.randint(1, 9, (16, 12)).index_fill(1, torch.tensor(0), 0)
    layers, batches = find_layers(model, Batch(ids)), Batch(ids).chunks(4)

    def largest(objective):
        moments = collect_statistics(model, layers, objective, batches)["inner"].moments
        return float(moments.blocks(centred=False)[0][1].max())

    assert largest(None) > 50_000
    assert largest(Classification(9, axis=-1)) < 10


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["hf", pytest.param("gguf", marks=needs_llama)])
def test_recovery_moves_only_the_scales_and_lowers_the_divergence(tmp_path, export_format):
    context = context_for(save_decoder(tmp_path, hidden_size=128), export_format)
    assert context.workload.recipe.tunes_scales
    assert context.job.finetune.recovery
    built = context.pool.submit(Build(lowest(context.space))).result()
    tuned = context.pool.submit(Finetune(built.files["weights"], None, 0, 40, 40)).result()
    assert tuned.scores.divergence < 0.99 * built.scores.divergence
    evaluator = context.pool._evaluator
    before, after = (evaluator.restore(each.files["weights"]) for each in (built, tuned))
    assert len(dump_weights(before)) == len(dump_weights(after))
    assert evaluator.reward_scores(after).divergence == pytest.approx(tuned.scores.divergence, 1e-3)
    rounded = {id(weight_of(before, each.target)) for each in attachments_of(before)}
    for old, new in zip(before.parameters(), after.parameters(), strict=True):
        assert torch.equal(old, new) == (id(old) not in rounded)
        assert (old - new).norm() < 0.1 * old.norm()


@needs_llama
@pytest.mark.parametrize("kind", ggml.TENSOR_TYPES, ids=lambda each: each.name)
def test_every_gguf_type_is_linear_in_its_scales(kind):
    weights = torch.randn(4, 512, generator=torch.Generator().manual_seed(0))
    blocks = ggml.quantise(kind, weights, torch.ones(512))
    doubled = ggml.rescaled(kind, blocks, [2.0] * len(kind.scales))
    torch.testing.assert_close(ggml.dequantise(kind, doubled), 2 * ggml.dequantise(kind, blocks))


@needs_llama
@pytest.mark.parametrize("kind", ggml.TENSOR_TYPES, ids=lambda each: each.name)
def test_blocks_stand_for_the_same_weights_without_llama_cpp(kind, monkeypatch):
    blocks = ggml.quantise(kind, torch.randn(4, 512), torch.ones(512))[::2]
    with_library = ggml._decoder.__wrapped__(kind)
    monkeypatch.setenv("PATH", "")
    without = ggml._decoder.__wrapped__(kind)
    assert with_library.__name__ != without.__name__
    torch.testing.assert_close(with_library(blocks), without(blocks))
    with pytest.raises(RuntimeError):
        with_library(blocks[:, 1:])


@needs_llama
@pytest.mark.parametrize("kind", ggml.types_for(512).values(), ids=lambda each: each.name)
def test_a_types_expected_error_is_near_what_rounding_leaves(kind):
    torch.manual_seed(0)
    inputs = (
        torch.randn(4096, 512) * torch.rand(512) + torch.randn(4096, 40) @ torch.randn(40, 512) / 9
    )
    weights, second = torch.randn(32, 512), inputs.T @ inputs / len(inputs)
    moments = [(slice(0, 512), second[None])]
    error = ggml.dequantise(kind, rounded_blocks(kind, weights, moments, feedback=True)) - weights
    expected = expected_error(kind, weights, column_costs(moments, kind.block, feedback=True))
    assert expected == pytest.approx(float((error @ second * error).sum()), rel=0.25)


def test_layers_that_overflow_the_memory_are_not_solved_again(tmp_path, monkeypatch):
    monkeypatch.setattr(constraints, "cache_bytes", lambda name: 5000)
    context, solved = context_for(save_decoder(tmp_path)), count_solved(monkeypatch)
    first, again = (context.pool.submit(Build(lowest(context.space))).result() for _ in "12")
    assert len(solved) == len(set(solved)) == sum(e.value < e.full for e in first.policy) > 7
    assert first.files["weights"] == again.files["weights"]


def test_layers_that_other_workers_rounded_give_the_same_build(tmp_path, monkeypatch):
    job = save_decoder(tmp_path)
    one, other = context_for(job), context_for(job)
    policy = lowest(one.space)
    parts = [one.pool.submit(Round((n,), each.value)).result() for n, each in enumerate(policy)]
    rounded = tuple(file for part in parts for file in part.files.values())
    alone, solved = context_for(job).pool.submit(Build(policy)).result(), count_solved(monkeypatch)
    assert other.pool.submit(Build(policy, None, rounded)).result().files == alone.files
    assert not solved


@pytest.mark.slow
def test_a_search_spreads_a_large_models_layers_over_rays_workers(
    tmp_path, monkeypatch, shared_ray
):
    monkeypatch.setattr(finalists, "is_large", lambda model: True)
    monkeypatch.setattr("automl.commands.search.close_run", lambda store: None)
    job, settings = save_decoder(tmp_path), BITS | {"effort": "quick", "export": {"formats": []}}
    settings["task"] = {"allow_chance": True}
    for count in (0, 2):
        out = tmp_path / f"run{count}"
        automl.search(job, **settings, workers={"count": count}, out=out, progress=False)
    lines = (out / "work" / "ledger.jsonl").read_text().splitlines()
    assert sum(json.loads(each)["key"].startswith("round") for each in lines) > 4
    weights = ((tmp_path / f"run{n}/model/weights.safetensors").read_bytes() for n in (0, 2))
    assert next(weights) == next(weights)


@pytest.mark.parametrize("export_format", ["hf", pytest.param("gguf", marks=needs_llama)])
def test_a_large_models_candidate_stays_packed_and_is_the_same(
    tmp_path, monkeypatch, export_format
):
    for name in ("_LARGE_MODEL", "_LARGE_WEIGHT"):
        monkeypatch.setattr(precision, name, 1024)
    monkeypatch.setattr("automl.export.weights_file._LARGE_WEIGHT", 1024)
    job = save_decoder(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True)
    context = context_for(job, export_format, effort="quick")
    policy, evaluator = lowest(context.space), context.pool._evaluator
    plain = context.pool.submit(Build(policy)).result()
    monkeypatch.setattr(precision, "memory_budget", lambda: 0)
    evaluator.release()
    torch.set_num_threads(2)
    try:
        built, _ = evaluator.builder.build(policy, "cached")
    finally:
        torch.set_num_threads(1)
    for model in (built, evaluator.restore(plain.files["weights"])):
        packed = [each for each in model.parameters() if isinstance(each, Packed)]
        assert len(packed) == len(attachments_of(model)) >= 7
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert evaluator.reward_scores(model).divergence == plain.scores.divergence
        assert dump_weights(model) == plain.files["weights"].read()


def test_a_write_into_packed_weights_is_kept_or_refused():
    def packed():
        return Packed([lambda: torch.ones(2, 3)], torch.Size([2, 3]), torch.bfloat16)

    weight = packed()
    copy = weight.clone()
    weight.detach().mul_(2)
    assert (weight.sum(), copy.sum()) == (12, 6)
    with pytest.raises(RuntimeError, match="would be lost"):
        packed()[0].zero_()
