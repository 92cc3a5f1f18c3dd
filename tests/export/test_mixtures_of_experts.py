"""Mixtures of experts, fused and plain: their layers, moments, costs and files."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from building import noise, space_of
from safetensors.torch import load_file, save
from tiny_decoders import prepared, ratios, save_decoder, token_ids, written
from torch import nn

from automl.analysis.blocks import find_blocks
from automl.analysis.counting import count_flops
from automl.analysis.layers import find_layers
from automl.analysis.statistics import collect_statistics
from automl.data.batch import Batch, tensors_in
from automl.export.hf.folder import for_its_user
from automl.export.registry import format_named
from automl.export.weights_file import dump_weights, restore_weights, weight_bytes
from automl.methods.budgeted import BudgetedSpace
from automl.models.experts import fused_state
from automl.models.huggingface import make_compressible

FAMILIES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 16},
    "GptOss": {"num_local_experts": 4, "head_dim": 16},  # Transposed, interleaved, with biases.
}


def job_of(folder, family, **settings):
    return save_decoder(folder, family, **FAMILIES[family] | settings, num_experts_per_tok=2)


def stock(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def assert_same_logits(model, other, atol=1e-4):
    logits = [each(token_ids()).logits for each in (model, other)]
    torch.testing.assert_close(*logits, atol=atol, rtol=0)


class Routed(nn.Module):
    """Each row goes to one of eight experts, but never to the last."""

    def __init__(self, dispatch="hit"):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.router, self.last = nn.Linear(16, 32), nn.Linear(32, 7), nn.Linear(32, 5)
        self.parts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)) for _ in range(8)
        )
        self.dispatch = dispatch

    def forward(self, x):
        hidden = self.first(x)
        picks, mixed = self.router(hidden).argmax(-1), torch.zeros_like(hidden)
        if self.dispatch == "by row":
            pairs = zip(picks.tolist(), hidden.split(1), strict=True)
            return self.last(hidden + torch.cat([self.parts[n](row) for n, row in pairs]))
        for number in picks.unique().tolist() if self.dispatch == "hit" else range(8):
            mixed[picks == number] = self.parts[number](hidden[picks == number])
        return self.last(hidden + mixed)


@pytest.mark.parametrize("dispatch", ["hit", "all", "by row"])
def test_every_plain_expert_has_slots_and_a_role_takes_one_value(dispatch):
    space, *_ = space_of(Routed(dispatch), noise(16), compress=["bits"])
    assert sum(layer.expert is not None for layer in space.layers) == 16
    assert space.original["flops"] == 16 * 32 + 32 * 7 + 2 * 32 * 48 + 32 * 5
    names = [slot.name for slot in BudgetedSpace(space, {}).slots]
    assert names == ["router", "parts.0.0", "parts.0.2"]


def test_a_pinned_expert_keeps_its_own_value():
    space, *_ = space_of(Routed(), noise(16), compress=["bits"], bits={"pins": {"parts.0.*": 8}})
    follows = {slot.name: slot.follows for slot in space.slots}
    assert (follows["parts.0.0"], follows["parts.1.0"]) == (None, None)
    assert follows["parts.7.0"] == "parts.1.0"


def test_a_stack_that_reads_picked_rows_is_no_mixture():
    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(4, 1)
            self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            rows = x[0][self.router(x[0]).flatten().topk(2).indices]
            return self.blocks[1](self.blocks[0](rows).relu())

    layers = find_layers(Stacked(), Batch(torch.randn(1, 6, 4)))
    assert [each.role for each in layers] == ["router", "blocks.0", "blocks.1"]


@pytest.mark.parametrize("dispatch", ["hit", "all"])
@torch.no_grad()
def test_an_expert_has_its_own_tokens_moments_or_else_its_blocks(dispatch):
    model, inputs = Routed(dispatch), noise(16, count=4096).tensors[0]
    space, task, _ = space_of(model, noise(16), compress=["bits"])
    batches = Batch(inputs).chunks(512)
    statistics = collect_statistics(task.model, space.layers, task.objective, batches)
    hidden = model.first(inputs)
    picks = model.router(hidden).argmax(-1)
    busiest = int(picks.bincount().argmax())

    def error(name, rows):
        """In the mean and the correlations, of which shrinking changes only the strength."""
        moments = statistics[name].moments
        found, wanted = (each.triu(1) for each in (moments.covariances[0][0], rows.T.cov()))
        turn = (found / found.norm() - wanted / wanted.norm()).norm()
        return max(turn, (moments.mean[0] - rows.mean(0)).norm() / rows.std(0).norm())

    assert error(f"parts.{busiest}.0", hidden[picks == busiest]) < 0.1
    assert error(f"parts.{busiest}.0", hidden) > 0.3
    assert error("parts.7.0", hidden) < 0.3
    assert error("parts.7.2", model.parts[7][:2](hidden)) < 0.3
    # The 32 inputs span 16 dimensions, and a rare expert must not rely on that.
    spectra = [
        torch.linalg.eigvalsh(statistics[f"parts.{n}.0"].moments.covariances[0])
        for n in (7, busiest)
    ]
    assert spectra[0].min() > 0.5 * spectra[0].mean()
    assert spectra[1].min() < 0.15 * spectra[1].mean()
    unreached, most = (statistics[f"parts.{n}.2"].importance for n in (7, busiest))
    assert 0 < unreached.min() <= unreached.max() < most.mean()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_split_experts_compute_count_and_save_as_fused_ones(family, tmp_path):
    job_of(tmp_path, family)
    given = stock(tmp_path / "model")
    for name, parameter in given.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * name.endswith("_bias")
    split = pickle.loads(pickle.dumps(make_compressible(copy.deepcopy(given))))
    assert_same_logits(split, given)
    example = Batch({"input_ids": token_ids()})
    experts = [each for each in find_layers(split, example) if each.expert]
    inner = getattr(given.config, "moe_intermediate_size", 128)
    assert sum(each.size * each.positions for each in experts) == 24 * 2 * 3 * 64 * inner
    for_its_user(split).save_pretrained(tmp_path / "saved")
    assert_same_logits(stock(tmp_path / "saved"), given)
    # An earlier release's weights file has them fused.
    fused = fused_state(split, split.state_dict())
    split.get_parameter(experts[-1].weight_name).data.zero_()
    restore_weights(split, save({name: each.contiguous() for name, each in fused.items()}))
    assert_same_logits(split, given)


@pytest.mark.slow
def test_many_experts_give_few_open_slots_and_still_run_block_by_block(tmp_path):
    job = job_of(tmp_path, "Qwen3Moe", num_experts=32, num_hidden_layers=2)
    _, task, space = prepared(job, "pt2", compress=["bits"])
    assert sum("experts" in slot.name for slot in BudgetedSpace(space, {}).slots) == 4
    assert space.original["flops"] == count_flops(task.model, task.example)
    assert len(find_blocks(task.model, space.layers, task.example)) > 2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_hf_folder_has_packed_experts_where_transformers_reads_them(family, tmp_path):
    job = job_of(tmp_path, family, num_hidden_layers=2)
    ratio_of = ratios(removed="0", bits=lambda name: 4 if "experts" in name else 8)
    sections = {"compress": ["depth", "bits"], "export": {"vllm": False}}
    model, folder, priced = written(job, ratio_of, "hf", **sections)
    assert_same_logits(stock(folder / "hf"), model)
    assert 0 <= priced - sum(each.stat().st_size for each in (folder / "hf").iterdir()) < 12000
    packed = [n for n in load_file(folder / "hf/model.safetensors") if n.endswith("_packed")]
    assert sum("experts" in name for name in packed) == (0 if family == "GptOss" else 12)
    again = make_compressible(stock(tmp_path / "model"))
    restore_weights(again, dump_weights(model))
    assert_same_logits(again, model)
    assert family == "GptOss" or weight_bytes(model) < sum(p.nbytes for p in model.parameters()) / 4


@pytest.mark.slow
def test_the_experts_channels_are_cut_alike_for_an_hf_folder(tmp_path):
    model, folder, _ = written(job_of(tmp_path, "Qwen3Moe"), ratios(cut="experts"), "hf")
    assert json.loads((folder / "hf/config.json").read_text())["moe_intermediate_size"] == 32
    assert_same_logits(stock(folder / "hf"), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pt2", "onnx"])
def test_a_traced_file_routes_any_tokens(name, tmp_path):
    job = job_of(tmp_path, "Mixtral", num_local_experts=3)
    model, folder, _ = written(job, ratios(bits=lambda _: 8), name, compress=["bits"])
    run = format_named(name).open(folder, torch.device("cpu"), 1)
    # One token over and over leaves an expert with no rows.
    for ids in (token_ids(), torch.full((3, 5), 7)):
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        [logits], wanted = tensors_in(run(inputs)), model(**inputs).logits
        assert (logits - wanted).norm(dim=2).median() < 0.03 * wanted.norm(dim=2).median()
