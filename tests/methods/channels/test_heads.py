import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from building import noise
from safetensors.torch import load, load_file, save
from torch import nn

import automl
from automl.analysis.counting import count_flops, count_params, flops_by_module
from automl.analysis.layers import find_layers
from automl.analysis.padding import real_tokens
from automl.analysis.statistics import collect_statistics
from automl.data.batch import Batch, run_model
from automl.errors import InputError
from automl.export.weights_file import dump_weights, restore_weights
from automl.methods.channels.cutting import cut_channels
from automl.methods.channels.method import ChannelCosts
from automl.methods.channels.proof import proved_groups
from automl.methods.cost import CostModel
from automl.models.huggingface import make_compressible
from automl.repair.candidate import Candidate
from automl.repair.sequential import THOROUGH, SequentialRepair
from automl.task.outputs import main_output
from automl.task.regression import Regression

TINY_VIT = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 4}


def texts(count=2, length=8):
    generator = torch.Generator().manual_seed(0)
    mask = (torch.arange(length) < 3 + torch.arange(count).unsqueeze(1) % 5).long()
    tokens = torch.randint(3, 50, mask.shape, generator=generator)
    return Batch({"input_ids": tokens * mask, "attention_mask": mask})


def text_model(kind, **options):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 4, "vocab_size": 50}
    sizes[{"distilbert": "hidden_dim", "gpt2": "n_inner"}.get(kind, "intermediate_size")] = 24
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **sizes, **options)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    return make_compressible(model).eval(), texts()


def timm_model(name, size, **options):
    return timm.create_model(name, **options).eval(), Batch(torch.randn(2, 3, size, size))


class EinsumAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.qkv, self.out = 3, nn.Linear(5, 36), nn.Linear(12, 2)

    def forward(self, x):
        q, k, v = (part.unflatten(2, (self.heads, 4)) for part in self.qkv(x).chunk(3, 2))
        weights = torch.einsum("bihd,bjhd->hbij", q, k).softmax(-1)
        return self.out(torch.einsum("hbij,bjhd->bihd", weights, v).flatten(2))


SWIN = {"img_size": 16, "window_size": 2, "embed_dim": 12, "depths": [2], "num_heads": [3]}
MODELS = {
    "bert": (lambda: text_model("bert"), [4, 24, 16]),
    "distilbert": (lambda: text_model("distilbert", attn_implementation="eager"), [4, 24, 16]),
    "gpt2": (lambda: text_model("gpt2"), [4, 24]),
    "llama with shared keys": (lambda: text_model("llama", num_key_value_heads=2), [2, 24]),
    "qwen3 with normed heads": (
        lambda: text_model("qwen3", num_key_value_heads=4, head_dim=6),
        [4, 24],
    ),
    "vit": (lambda: timm_model("vit_tiny_patch16_224", 8, qk_norm=True, **TINY_VIT), [4, 64]),
    "swin": (lambda: timm_model("swin_tiny_patch4_window7_224", 16, **SWIN), [3, 48, 3, 48]),
    "einsum": (lambda: (EinsumAttention(), Batch(torch.randn(2, 6, 5))), [3]),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_heads_and_mlps_are_cut_costed_and_restored(name):
    make, expected = MODELS[name]
    original, example = make()
    layers = find_layers(original, example)
    groups = [group for group in proved_groups(original, layers, example) if not group.frozen]
    assert [group.width for group in groups] == expected
    assert groups[0].name.endswith(":heads")

    model, kept = copy.deepcopy(original), [range(1, group.width, 2) for group in groups]
    cut_channels(model, zip(groups, kept, strict=True))
    costs = CostModel(original, layers, flops_by_module(original, example))
    plan = costs.untouched()
    ChannelCosts(original, layers, groups).write(np.array([len(each) for each in kept]), plan)
    assert costs.cost(plan)["flops"] == count_flops(model, example)
    assert costs.cost(plan)["params"] == count_params(model)

    whole, outputs = dump_weights(original), main_output(run_model(original, example.inputs))
    restore_weights(original, dump_weights(model))
    restored, cut = (main_output(run_model(each, example.inputs)) for each in (original, model))
    assert torch.equal(restored, cut)
    restore_weights(original, whole)
    assert torch.equal(main_output(run_model(original, example.inputs)), outputs)


def test_heads_that_cannot_be_cut_are_named_and_the_mlp_still_is():
    model, example = nn.TransformerEncoderLayer(8, 2, 12).eval(), Batch(torch.randn(2, 5, 8))
    groups = {g.name: g for g in proved_groups(model, find_layers(model, example), example)}
    assert "nn.MultiheadAttention" in groups["self_attn:heads"].frozen
    assert groups["linear1"].frozen is None


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"forward": 2}, "differ at forward"),
        ({"no.heads": 2}, "no.heads"),
        ({"heads": 0}, "damaged"),
    ],
)
def test_a_weights_file_sets_only_sizes_that_the_model_has(sizes, message):
    model = EinsumAttention()
    described = {"automl": json.dumps({"format": 1, "sizes": sizes})}
    with pytest.raises(InputError, match=message):
        restore_weights(model, save(load(dump_weights(model)), described))
    assert model.heads == 3


@pytest.mark.slow
def test_a_model_with_fewer_heads_loads_in_a_fresh_process(tmp_path):
    source = {"source": "timm:vit_tiny_patch16_224", "args": {**TINY_VIT, "num_classes": 3}}
    source["random_weights"] = True
    result = automl.apply(
        source,
        "uniform",
        data=noise(3, 8, 8, count=200),
        budget={"flops": 0.6},
        out=tmp_path / "run",
        export={"formats": ["pt2"]},
        progress=False,
    )
    script = (
        "import automl, torch; from safetensors.torch import save_file;"
        "save_file({'y': automl.load('run')(torch.ones(2, 3, 8, 8))}, 'outputs')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    exported = torch.export.load(tmp_path / "run" / "model" / "model.pt2").module()
    assert result.model.blocks[0].attn.num_heads < 4
    torch.testing.assert_close(
        load_file(tmp_path / "outputs")["y"], exported(torch.ones(2, 3, 8, 8))
    )


def with_more_padding(batch):
    return batch.map(lambda tensor: nn.functional.pad(tensor, (0, 7)))


@torch.no_grad()
def test_more_padding_changes_neither_statistics_nor_repair():
    model, example = text_model("distilbert")
    layers = find_layers(model, example)
    heads = next(group for group in proved_groups(model, layers, example) if not group.frozen)

    def measured(batch):
        found = collect_statistics(model, layers, Regression(), batch.chunks(32))
        candidate = Candidate(copy.deepcopy(model), layers)
        candidate.kept = cut_channels(candidate.model, [(heads, [0, 2])])
        SequentialRepair(model, layers, batch, THOROUGH).repair(candidate)
        moments = [(each.moments.covariances, each.importance) for each in found.values()]
        return moments, candidate.model.state_dict()

    batch = texts(64)
    torch.testing.assert_close(
        measured(with_more_padding(batch)), measured(batch), rtol=1e-2, atol=1e-4
    )


def test_padding_counts_where_the_model_reads_it():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.layer = nn.Embedding(50, 4), nn.Linear(4, 2)

        def forward(self, input_ids, attention_mask):
            return self.layer(self.embedding(input_ids)).mean(1)

    model = Averaging()
    assert real_tokens(model, find_layers(model, texts()), texts()) is None
