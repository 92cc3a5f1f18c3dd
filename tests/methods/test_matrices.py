"""Bits and zeros for embeddings, recurrent weights and nn.MultiheadAttention."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import automl
from automl.export.weights_file import dump_weights, restore_weights, weight_bytes
from tests.building import build, evaluator_of, space_of

QUICK = {"progress": False, "samples": {"calibration": 32, "screening": 16, "reward": 16}}


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.types = nn.Embedding(200, 16, padding_idx=0), nn.Embedding(1, 16)
        self.bag = nn.EmbeddingBag(200, 16)
        self.rnn = nn.LSTM(16, 8, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.cell, self.unused = nn.GRUCell(16, 16), nn.GRU(4, 4)
        self.out = nn.Linear(16, 4)

    def forward(self, ids):
        x = self.rnn(self.table(ids) + self.types(ids * 0))[0]
        return self.out(self.cell(self.attention(x, x, x)[0].mean(1), self.bag(ids)))


def reader():
    torch.manual_seed(0)
    return Reader().eval(), TensorDataset(torch.randint(200, (96, 6)))


def test_every_matrix_that_runs_has_a_slot_after_the_layers():
    space, _, _ = space_of(*reader(), compress=["bits"])
    recurrent = [f"rnn.weight_{k}_l0{way}" for way in ("", "_reverse") for k in ("ih", "hh")]
    assert [slot.name for slot in space.slots] == [
        *("out", "table", "bag", *recurrent),
        *("attention.in_proj_weight", "attention.out_proj", "cell.weight_ih", "cell.weight_hh"),
    ]


@pytest.mark.parametrize(
    "sections",
    [
        {"compress": ["bits"]},
        {"compress": ["bits"], "bits": {"range": 8, "activations": 8}},
        {"compress": ["codebook"]},
        {"compress": ["sparsity"]},
        {"compress": ["sparsity", "bits"], "sparsity": {"n_of_m": "2:4"}},
    ],
)
def test_the_predicted_bytes_are_the_files_and_it_restores_exactly(sections):
    model, data = reader()
    evaluator = evaluator_of(model, data, **sections)
    space = evaluator.workload.space
    values = [int(slot.values[len(slot.values) // 3]) for slot in space.slots]
    for _ in range(2):  # The second comes from the cache.
        built, _ = build(evaluator, values)
        assert weight_bytes(built) == space.cost(values)["bytes"] < 0.5 * space.original["bytes"]
    restore_weights(model, dump_weights(built))
    assert torch.equal(model(data.tensors[0]), built(data.tensors[0]))


def test_matrices_keep_their_zeros_and_levels_through_training():
    model, data = reader()
    result = automl.apply(
        model,
        "uniform",
        data=data,
        compress=["sparsity", "bits"],
        sparsity={"target": 0.5},
        bits={"pins": {"*": 3}},
        finetune={"steps": 3, "keep": "last"},
        export={"formats": []},
        **QUICK,
    )
    built = result.model
    for weight in (built.table.weight, built.rnn.weight_hh_l0, built.attention.in_proj_weight):
        assert (weight == 0).float().mean() >= 0.5
        assert max(len(row.unique()) for row in weight) <= 2**3 + 1
    total = sum(each.numel() for each in model.parameters() if each.squeeze().ndim > 1)
    unused = model.unused.weight_ih_l0.numel() + model.unused.weight_hh_l0.numel()
    assert result.summary["best"]["bits"] == pytest.approx(3 + (32 - 3) * unused / total)


class Factorisation(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(200, 16, sparse=True), nn.Embedding(200, 16)

    def forward(self, ids):
        return (self.users(ids[:, 0]) * self.items(ids[:, 1])).sum(1)


def test_a_model_of_tables_alone_is_compressed_and_trained():
    job = {"compress": ["sparsity", "bits"], "budget": {"bytes": 0.2}, "finetune": {"steps": 2}}
    result = automl.apply(
        Factorisation(), "uniform", data=reader()[1], export={"formats": []}, **job, **QUICK
    )
    assert result.summary["best"]["bytes"] <= 0.2 * result.summary["original"]["bytes"]


def test_a_policy_or_list_without_matrices_means_what_it_did():
    model, data = reader()
    job = {"data": data, "export": {"formats": []}, **QUICK}
    plain = automl.apply(
        model, "uniform", compress=["bits"], bits={"matrices": False}, budget={"bits": 8}, **job
    )
    policy = json.loads(json.dumps(plain.policy))
    del policy["settings"]["bits"]["matrices"]
    for given, sections in ((policy, {}), ([8], {"compress": ["bits"]})):
        result = automl.apply(model, given, **sections, **job)
        assert result.summary["best"]["values"] == [8]
        assert result.summary["best"]["bits"] > 31
        assert torch.equal(result.model.table.weight, model.table.weight)
