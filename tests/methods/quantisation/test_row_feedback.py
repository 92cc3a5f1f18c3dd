import shutil

import pytest
import torch

from automl.analysis.layers import Layer
from automl.config.methods import BitsSettings
from automl.methods.gguf.weights import GgufRounding
from automl.methods.quantisation.rounding import Rounding
from automl.repair.candidate import LayerFit

ROWS, COLUMNS, WIDTH = 96, 128, 48
needs_llama = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")


@pytest.mark.parametrize(
    "constraint",
    [
        Rounding(4, BitsSettings(range=64)),
        Rounding(4, BitsSettings(range="channel")),
        pytest.param(GgufRounding(144, True), marks=needs_llama),
    ],
)
def test_rows_whose_errors_add_up_later_make_up_for_each_other(constraint):
    torch.manual_seed(0)
    weight = torch.randn(1, ROWS, COLUMNS) * torch.logspace(-1, 1, ROWS)[torch.randperm(ROWS), None]
    readers = torch.randn(ROWS // WIDTH, WIDTH, 6) / weight.std(2).view(-1, WIDTH, 1)
    couplings = readers @ readers.mT
    couplings.diagonal(dim1=1, dim2=2).mul_(1.05)
    layer = Layer("own", "linear", (ROWS, COLUMNS), 1, 1, 1, 1, True, False, None, False, False)
    blocks = [(slice(0, COLUMNS), torch.eye(COLUMNS)[None])]

    def harm(known):
        bound, attachment = constraint.impose(
            LayerFit(layer, weight, blocks, None, couplings=known)
        )
        model = torch.nn.ModuleDict({"own": torch.nn.Linear(COLUMNS, ROWS)})
        model["own"].weight.data.copy_(bound[0])
        attachment.install(model)
        _, stored = attachment.restore("own", *attachment.store(model, resumable=False))
        assert torch.allclose(stored["weight"], bound[0], rtol=1e-5)
        errors = (bound - weight).view(-1, WIDTH, COLUMNS)
        return float((errors * (couplings @ errors)).sum())

    assert harm(couplings) < 0.5 * harm(None)
