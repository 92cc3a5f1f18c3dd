"""Models as chains of blocks: finding them, and calibrating and repairing one at a time."""

import copy

import pytest
import torch
import transformers
from building import build, divergence, evaluator_of, noise
from torch import nn

from automl.analysis import statistics, stored_statistics
from automl.analysis.blocks import Activations, find_blocks
from automl.analysis.calls import LayerInterceptor
from automl.analysis.layers import find_layers
from automl.analysis.statistics import collect_statistics
from automl.analysis.stored_statistics import pack_statistics, unpack_statistics
from automl.data.batch import Batch, run_model
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.proof import proved_groups
from automl.models.edits import Remove
from automl.repair import least_squares, sequential
from automl.repair.candidate import Candidate
from automl.repair.sequential import THOROUGH, SequentialRepair
from automl.repair.targets import target_rows
from automl.task.classification import Classification
from automl.task.regression import Regression
from automl.zoo.resnet import demo


def llama(*, tied=True, vocabulary=40):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        initializer_range=0.2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).eval()


def texts(count=24):
    mask = torch.arange(12) < torch.randint(6, 13, (count, 1))
    return Batch({"input_ids": torch.randint(40, (count, 12)), "attention_mask": mask.long()})


class Steps(nn.Module):
    """Three layers, with whatever a test wants around them."""

    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.dropout, self._forward = nn.Dropout(0), forward

    def forward(self, x):
        return self._forward(self, x)


def starts(model, batch):
    blocks = find_blocks(model, find_layers(model, batch.slice(0, 2)), batch)
    return [block.start.module for block in blocks[1:]]


@pytest.fixture
def in_blocks(monkeypatch):
    """Has even a tiny model repaired as a large one is, in pieces of two samples."""

    def switch():
        monkeypatch.setattr(sequential, "_KEPT_BYTES", 0)
        monkeypatch.setattr("automl.analysis.blocks._PIECE_BYTES", 0)

    return switch


def test_a_resnet_has_its_stem_its_residual_blocks_and_its_head():
    found = starts(demo().eval(), Batch(torch.randn(4, 1, 12, 12)))
    assert found == ["bn1", "layer2", "layer2.1", "layer3", "linear"]


def test_a_language_model_has_a_block_for_each_attention_and_each_mlp():
    inner = "model.layers.{}.post_attention_layernorm".format
    first, *others = starts(llama(), texts())
    assert others == [inner(0), "model.layers.1", inner(1), "model.norm"]
    assert first == "model.layers.0.self_attn.o_proj"  # Its shortcut comes from no layer.


def _through_a_list(m, x):
    hidden = m.a(x)
    leaked = torch.tensor(hidden.tolist())
    return m.c(m.b(hidden)) + leaked


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: m.c(m.b(m.a(x).sin()).sin()), ["b", "c"]),
        (lambda m, x: m.c(((h := m.a(x).sin()) * m.b(h)).sin()), ["b", "c"]),
        (lambda m, x: m.c(m.b(m.a(x).transpose(0, 1)).sin()).transpose(0, 1), ["b", "c"]),
        (lambda m, x: (h := m.a(x)) * m.c(m.b(h).sin()), ["b"]),
        (lambda m, x: m.c(m.b(m.a(x).relu()).sin()), ["c"]),
        (lambda m, x: m.c(m.b(m.a(x).mean(0, keepdim=True)).sin()) * x, []),
        (lambda m, x: m.c(m.b(m.a(x).transpose(0, 1).flatten(0, 1)).sin()), []),
        (_through_a_list, []),
        (lambda m, x: m.c(m.b(m.dropout(m.a(x)) + x).sin()), ["b", "c"]),
    ],
    ids=[
        "chain",
        "shortcut",
        "time first",
        "long skip",
        "pair",
        "pooled",
        "interleaved",
        "leak",
        "sum",
    ],
)
def test_a_boundary_must_carry_all_that_is_needed_sample_by_sample(forward, expected):
    assert starts(Steps(forward), Batch(torch.randn(6, 3, 4))) == expected


@torch.no_grad()
def test_samples_that_join_late_or_sit_a_block_out_arrive_with_the_right_activations(in_blocks):
    in_blocks()
    model, batch, seen = demo().eval(), Batch(torch.randn(11, 1, 12, 12)), []
    layers = find_layers(model, batch)
    blocks = find_blocks(model, layers, batch)
    model.linear.register_forward_hook(lambda *call: seen.append(call[-1]))
    activations = Activations(model, layers, batch, None, 1)
    for block, count in zip(blocks[1:], (4, 8, 2, 4, 11), strict=True):
        activations.run(block, count, LayerInterceptor(model, layers))
    [outputs] = seen
    torch.testing.assert_close(outputs, model(batch.inputs))


@pytest.mark.slow
def test_repair_in_blocks_gives_what_one_pass_gives(in_blocks):
    model, data, repair = demo().eval(), noise(1, 12, 12, count=200), "sequential"
    whole = evaluator_of(model, data)
    values = [slot.values[len(slot.values) * 2 // 3] for slot in whole.workload.space.slots]
    expected = divergence(whole, values, repair)
    in_blocks()
    evaluator = evaluator_of(model, data)
    assert divergence(evaluator, values, repair) == pytest.approx(expected, rel=0.02)
    assert len(evaluator.builder._sequential["None"]._blocks) == 6
    first, second = (build(evaluator, values, repair)[0].state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_saving_memory_on_a_large_model_changes_no_result(tiny_job, monkeypatch):
    def built():
        evaluator = evaluator_of(tiny_job)
        repairs = ("cached", "sequential", "cached")
        return [divergence(evaluator, [12, 6, 24], each) for each in repairs]

    expected = built()
    monkeypatch.setattr(stored_statistics, "_LARGE_BYTES", 0)
    monkeypatch.setattr(least_squares, "_SOLVED_ELEMENTS", 0)
    monkeypatch.setattr(least_squares, "_FEWEST_SOLVED_OUTPUTS", 5)
    assert built() == pytest.approx(expected, rel=0.01)


def test_early_blocks_hold_fewer_samples_than_late_ones(in_blocks, monkeypatch):
    in_blocks()
    monkeypatch.setattr(sequential, "_USUAL_BYTES", 1)
    model, batch, most = demo().eval(), Batch(torch.randn(64, 1, 28, 28)), {}
    layers = find_layers(model, batch.slice(0, 2))
    candidate = Candidate(copy.deepcopy(model), layers)
    candidate.edit(Remove(target="layer2.1", leaves="identity"))

    def note(module, args, output):
        if output.stride(0):  # A dry run's blanks hold nothing.
            most[module] = max(most.get(module, 0), len(output))

    for module in (early := candidate.model.layer1), (late := candidate.model.linear):
        module.register_forward_hook(note)
    few_rows = THOROUGH._replace(rows_per_column=6, rounds=1, joint_passes=0)
    SequentialRepair(model, layers, batch, few_rows).repair(candidate)
    assert most[early] <= 6
    assert most[late] == 64


@torch.no_grad()
def test_a_padded_language_model_is_repaired_in_blocks_as_it_is_whole(in_blocks, monkeypatch):
    model, batch, made = llama(), texts(), []
    layers = find_layers(model, batch.slice(0, 2))
    groups = proved_groups(model, layers, batch.slice(0, 2))
    mlp = next(group for group in groups if group.width == 24)

    def repaired():
        candidate = Candidate(copy.deepcopy(model), layers)
        candidate.kept = cut_channels(candidate.model, [(mlp, range(12))])
        SequentialRepair(model, layers, batch, THOROUGH).repair(candidate)
        return candidate.model.state_dict()

    expected, gram = repaired(), least_squares.gram
    in_blocks()
    monkeypatch.setattr(least_squares, "gram", lambda patches: made.append(1) or gram(patches))
    torch.testing.assert_close(repaired(), expected, rtol=1e-3, atol=1e-4)
    assert len(made) == len(["down", "q k v", "o", "gate up", "down"])


@torch.no_grad()
def test_an_edit_may_take_a_boundary_away(in_blocks):
    model, batch = llama(), texts()
    layers = find_layers(model, batch.slice(0, 2))

    def logits():
        candidate = Candidate(copy.deepcopy(model), layers)
        candidate.edit(Remove(target="model.layers.0", leaves="identity"))
        SequentialRepair(model, layers, batch, THOROUGH).repair(candidate)
        return run_model(candidate.model, batch.inputs).logits

    expected = logits()
    in_blocks()
    torch.testing.assert_close(logits(), expected, rtol=1e-2, atol=1e-3)


def test_a_head_over_a_vocabulary_is_fitted_on_few_rows():
    *_, down, head = find_layers(llama(tied=False, vocabulary=50_000), texts(2))
    assert target_rows(head, 48) < target_rows(down, 48) / 10


@pytest.mark.parametrize("make", [llama, demo])
def test_importance_is_the_same_block_by_block(make, monkeypatch):
    model = make().eval()
    batch = texts(6) if make is llama else Batch(torch.randn(6, 1, 12, 12))
    objective = Classification(40, axis=-1)
    layers = find_layers(model, batch)

    def importance():
        found = collect_statistics(model, layers, objective, batch.chunks(2))
        return {name: each.importance for name, each in found.items()}

    expected = importance()
    monkeypatch.setattr("automl.analysis.importance._GRAPH_BYTES", 0)
    torch.testing.assert_close(importance(), expected, rtol=1e-3, atol=1e-7)


def test_layers_with_one_input_share_their_moments_in_the_stored_statistics_too():
    model, batch = llama(), texts()
    found = collect_statistics(model, find_layers(model, batch), None, [batch])
    packed = pack_statistics(found)
    stored = unpack_statistics(packed)
    assert len(stored) == 15
    assert "lm_head:tied" in stored
    assert len({id(each.moments) for each in stored.values()}) == 9
    assert sum(key.endswith("/mean") for key in packed) == 9
    for name, each in found.items():
        torch.testing.assert_close(stored[name].moments.covariances, each.moments.covariances)
        assert torch.equal(stored[name].importance, each.importance)


def test_an_input_that_is_changed_in_place_is_not_shared():
    model = Steps(lambda m, x: m.a(h := x.clone()) * m.b(h) * m.c(h.add_(1)))
    batch = Batch(torch.randn(16, 4))
    with torch.no_grad():
        found = collect_statistics(model, find_layers(model, batch), Regression(), [batch])
    assert found["b"].moments is found["a"].moments
    torch.testing.assert_close(found["c"].moments.mean, found["a"].moments.mean + 1)


def test_blocks_of_columns_narrow_until_the_statistics_fit(monkeypatch):
    monkeypatch.setattr(statistics, "_STATISTICS_BYTES", 2**20)
    model, batch = nn.Sequential(nn.Linear(600, 2)), Batch(torch.randn(8, 600))
    found = collect_statistics(model, find_layers(model, batch), Regression(), [batch])
    assert [each.shape[-1] for each in found["0"].moments.covariances] == [300, 300]


def test_moments_that_are_too_large_are_measured_block_by_block_and_stay_whole(monkeypatch):
    model, batch = llama(), texts()
    layers = find_layers(model, batch)
    expected = collect_statistics(model, layers, None, batch.chunks(4))
    whole = sum(each.moments.covariances[0].nbytes for each in expected.values())
    monkeypatch.setattr(statistics, "_STATISTICS_BYTES", whole // 3)
    monkeypatch.setattr(statistics, "_NARROWEST_COLUMNS", 4)
    packed = pack_statistics(collect_statistics(model, layers, None, batch.chunks(4)))
    assert sum(each.nbytes for each in packed.values()) < whole // 3
    found = unpack_statistics(packed)
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        [own], [wanted] = found[name].moments.covariances, each.moments.covariances
        torch.testing.assert_close(own, wanted, rtol=0, atol=1e-4 * float(wanted.max()))
        torch.testing.assert_close(found[name].moments.mean, each.moments.mean)


def test_on_few_tokens_a_language_models_correlations_are_hardly_trusted():
    model, batch = llama(), Batch({"input_ids": torch.randint(40, (2, 8))})
    layers, name = find_layers(model, batch), "model.layers.1.mlp.up_proj"
    found = collect_statistics(model, layers, Classification(40, axis=2), [batch])
    [covariance] = found[name].moments.covariances[0]
    unexplained = 1 / covariance.inverse().diagonal()
    assert (unexplained > 0.75 * covariance.diagonal()).all()
