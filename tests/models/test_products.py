"""Products by oneDNN, against float64."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

from automl.models.products import onednn_products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def layouts(rows, columns):
    wider = torch.randn(rows + 1, 2 * columns)
    yield from (torch.randn(rows, columns), torch.randn(columns, rows).T)
    yield from (wider[1:, :columns], wider[1:, ::2], torch.randn(columns).expand(rows, -1))


def is_close(result, exact):
    return result.shape == exact.shape and (result - exact).norm() < 1e-5 * exact.norm()


def test_every_layout_gives_the_product():
    bias = torch.randn(600)[::2]
    with onednn_products():
        for left in layouts(260, 270):
            for right in layouts(270, 300):
                exact = left.double() @ right.double()
                assert is_close(left @ right, exact)
                assert is_close(torch.bmm(left[None], right[None]), exact[None])
                assert is_close(torch.addmm(bias, left, right), exact + bias)
        assert is_close(torch.addmm(bias, left, right, beta=2, alpha=3), 3 * exact + 2 * bias)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            left @ left


def test_a_layer_and_its_gradients_use_it_only_inside_the_block():
    layer, inputs = nn.Linear(270, 300), torch.randn(2, 130, 270, requires_grad=True)

    def gradients():
        with profile() as seen:
            found = torch.autograd.grad(layer(inputs).square().sum(), [inputs, layer.weight])
        return found, sum(each.name == "mkldnn::_linear_pointwise" for each in seen.events())

    with onednn_products():
        mine, calls = gradients()
    theirs, calls_after = gradients()
    assert (calls, calls_after) == (3, 0)
    assert all(map(is_close, mine, theirs))
