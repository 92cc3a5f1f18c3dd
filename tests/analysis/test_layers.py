import gc
import weakref

import pytest
import torch
from torch import nn

from automl.analysis import statistics
from automl.analysis.calls import LayerInterceptor, output_rows
from automl.analysis.counting import count_flops
from automl.analysis.layers import find_layers
from automl.analysis.norms import align_norms, fold_norms
from automl.analysis.stored_statistics import pack_statistics, unpack_statistics
from automl.analysis.tracing import trace
from automl.data.batch import Batch
from automl.errors import InputError
from automl.task.regression import Regression
from automl.zoo.catalog import build


def used_model():
    model = build("demo").eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                tensor.data.uniform_(0.5, 1.5)
    return model, Batch(torch.randn(32, 1, 28, 28))


def test_layers_know_their_norm_shortcut_and_activation():
    layers = {layer.name: layer for layer in find_layers(*used_model())}
    facts = {name: (each.norm, each.residual, each.rectified) for name, each in layers.items()}
    assert facts["layer2.0.conv1"] == ("layer2.0.bn1", False, True)
    assert facts["layer2.0.conv2"] == ("layer2.0.bn2", True, True)
    assert facts["layer2.0.shortcut.0"] == ("layer2.0.shortcut.1", False, False)
    assert facts["linear"] == (None, False, False)
    assert layers["conv1"].positions == 14 * 14


def test_a_norm_is_not_claimed_when_the_output_has_another_reader():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)

        def forward(self, x):
            inner = self.conv(x)
            return self.norm(inner), inner

    [layer] = find_layers(Tapped().eval(), Batch(torch.randn(2, 2, 3, 3)))
    assert layer.norm is None


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 6, 3, stride=2, padding=1), (4, 9, 7)),
        (nn.Conv2d(4, 6, (1, 3), dilation=2, groups=2), (4, 6, 8)),
        (nn.Conv2d(4, 4, 3, padding="same", groups=4), (4, 5, 5)),
        (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (4, 5, 5)),
        (nn.Conv1d(4, 6, 5, stride=3, padding=2), (4, 11)),
        (nn.Conv3d(2, 3, 2, padding=(1, 0, 1)), (2, 3, 4, 3)),
        (nn.Linear(4, 6), (5, 4)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1), (4, 3, 5)),
        (nn.ConvTranspose1d(4, 6, 4, stride=3, padding=2, dilation=2), (4, 5)),
    ],
)
def test_patches_times_weights_are_the_layers_outputs(layer, shape):
    model, batch = nn.Sequential(layer), Batch(torch.randn(3, *shape))

    class Keeper(LayerInterceptor):
        sees = staticmethod(lambda layer: layer.repairable)

        def on_layer(self, call):
            self.call = call
            return call.run()

    with Keeper(model, find_layers(model, batch)) as keeper:
        output = model(batch.inputs)
    call = keeper.call
    weight = call.layer.by_output(layer.weight).flatten(1).unflatten(0, (call.groups, -1))
    product = (call.patches(torch.arange(call.position_count)) @ weight.mT).transpose(0, 1)
    assert call.output_shape == output.shape
    torch.testing.assert_close(product.flatten(1) + layer.bias, output_rows(call.layer, output))


def test_folding_keeps_the_outputs_and_leaves_no_norm_to_run():
    model, batch = used_model()
    expected = model(batch.inputs)
    fold_norms(model, find_layers(model, batch))
    torch.testing.assert_close(model(batch.inputs), expected, rtol=1e-4, atol=1e-3)
    assert "batch_norm" not in str(trace(model, batch).graph)


def test_aligned_norms_compute_the_same_in_training_as_in_evaluation():
    model, batch = used_model()
    expected = model(batch.inputs)
    align_norms(model, batch)
    torch.testing.assert_close(model(batch.inputs), expected, rtol=1e-3, atol=1e-2)
    torch.testing.assert_close(model.train()(batch.inputs), expected, rtol=1e-3, atol=1e-2)


def test_with_fewer_samples_than_inputs_no_input_seems_to_follow_from_the_others():
    model, batch = nn.Sequential(nn.Linear(64, 2)), Batch(torch.randn(24, 64))
    found = statistics.collect_statistics(model, find_layers(model, batch), Regression(), [batch])
    [covariance] = found["0"].moments.covariances[0]
    torch.testing.assert_close(covariance.diagonal(), batch.inputs.var(0, correction=0))
    unexplained = 1 / covariance.inverse().diagonal()
    assert (unexplained > 0.5 * covariance.diagonal()).all()


@pytest.mark.parametrize("panel", [2, 384])
def test_wide_inputs_keep_blocks_of_the_true_moments(panel, monkeypatch):
    monkeypatch.setattr(statistics, "_PANEL", panel)
    monkeypatch.setattr(statistics, "BLOCK_COLUMNS", 6)
    model, batch = nn.Sequential(nn.Linear(10, 2)), Batch(100 + torch.randn(640, 10))
    found = statistics.collect_statistics(
        model, find_layers(model, batch), Regression(), batch.chunks(16)
    )
    moments = unpack_statistics(pack_statistics(found))["0"].moments
    covariance = batch.inputs.double().T.cov(correction=0).float()
    torch.testing.assert_close(moments.mean[0], batch.inputs.mean(0))
    assert len(moments.covariances) == 2
    for columns, block in moments.blocks(centred=True):
        torch.testing.assert_close(block[0], covariance[columns, columns], atol=1e-4, rtol=0)


def test_attention_is_counted():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    projections, attention, mlp = 4 * 5 * 8 * 8, 2 * 5 * 5 * 8, 2 * 5 * 8 * 16
    assert count_flops(model, Batch(torch.randn(2, 5, 8))) == projections + attention + mlp


def test_work_on_a_learned_query_is_counted_in_full_for_one_input():
    class Querying(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.layer = nn.Parameter(torch.ones(1, 3, 4)), nn.Linear(4, 6)

        def forward(self, x):
            return x + self.layer(self.query[0])

    model, batch = Querying(), Batch(torch.randn(2, 3, 6))
    assert count_flops(model, batch) == find_layers(model, batch)[0].positions * 24 == 72


def test_a_model_that_cannot_be_traced_is_told_where():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(InputError, match=r"test_layers\.py, line \d+"):
        trace(Branching(), Batch(torch.randn(2, 3)))


def test_finding_layers_leaves_no_activation_to_the_garbage_collector():
    model, outputs = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), []
    model[1].register_forward_hook(lambda *call: outputs.append(weakref.ref(call[-1])))
    gc.disable()
    try:
        find_layers(model, Batch(torch.randn(2, 4)))
        assert {each() for each in outputs} == {None}
    finally:
        gc.enable()


def test_the_products_inside_an_lstm_are_counted():
    lstm = nn.LSTM(6, 8, batch_first=True).eval()
    assert count_flops(lstm, Batch(torch.randn(2, 5, 6))) == 5 * 4 * 8 * (6 + 8)
