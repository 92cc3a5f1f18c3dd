import copy

import torch
from torch import nn

from automl.analysis.tracing import Axis
from automl.data.batch import Batch
from automl.export.axes import Comparison
from automl.methods.quantisation.activations import DynamicActivation


def test_a_file_may_differ_at_another_size_by_as_much_as_rounding_does_and_no_more():
    torch.manual_seed(0)
    plain, example = nn.Sequential(nn.Linear(8, 8)), Batch(torch.randn(2, 6, 8))
    DynamicActivation("0", bits=3).install(model := copy.deepcopy(plain))

    def agrees(elsewhere):
        comparison = Comparison(
            lambda x: (model if x.shape[1] == 6 else elsewhere)(x), model, example
        )
        return comparison.agrees(Axis(1, 6), 12)

    assert agrees(plain)
    assert not agrees(lambda x: 2 * plain(x))
