import pytest
import timm
import torch
import transformers
from torch import nn

from automl.analysis.repeats import trace_repeating
from automl.analysis.tracing import module_of, trace
from automl.data.batch import Batch
from automl.models.huggingface import make_compressible

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx, self.fc = layer_idx, nn.Linear(4, 4)

    def forward(self, x, mask):
        return self.fc(x) * mask


class Alternating(Block):
    def forward(self, x, mask):
        return self.fc(x).relu() if self.layer_idx % 2 else self.fc(x)


class Leaking(Block):
    def forward(self, x, mask):
        self.__dict__["inner"] = [self.fc(x)]
        return self.inner[0].relu()


class Tapped(nn.Module):
    """Every block's result is an output, and the last block has a mask of its own."""

    def __init__(self, kind):
        super().__init__()
        self.blocks = nn.ModuleList(map(kind, range(5)))

    def forward(self, x):
        results = [x]
        for block, mask in zip(self.blocks, [x > 0] * 4 + [x < 0], strict=True):
            results.append(block(results[-1], mask))
        return results + [each for block in self.blocks for each in vars(block).pop("inner", [])]


def tapped(kind):
    return Tapped(kind), Batch(torch.randn(2, 4))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=4, **sizes))
    return make_compressible(model), Batch({"input_ids": torch.ones(2, 3, dtype=torch.long)})


def vit():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 6, "depth": 3}
    return timm.create_model("vit_tiny_patch16_224", **sizes), Batch(torch.randn(2, 3, 8, 8))


def outline(program):
    places = {node: index for index, node in enumerate(program.graph.nodes)}
    return [
        (node.target, module_of(node), [places[each] for each in node.all_input_nodes])
        for node in program.graph.nodes
    ]


@pytest.mark.parametrize(
    ("make", "watched", "is_traced"),
    [
        (llama, "layers.3.mlp", False),
        (vit, "blocks.2.mlp", False),
        (lambda: tapped(Block), "blocks.3.fc", False),
        (lambda: tapped(Alternating), "blocks.3.fc", True),
        (lambda: tapped(Leaking), "blocks.3.fc", True),
    ],
)
def test_the_graph_is_that_of_a_whole_trace_and_only_blocks_alike_are_skipped(
    make, watched, is_traced
):
    (model, example), calls = make(), []
    model.eval().get_submodule(watched).register_forward_hook(lambda *_: calls.append(1))
    program = trace_repeating(model, example)
    assert bool(calls) == is_traced
    assert outline(program) == outline(trace(model, example))
