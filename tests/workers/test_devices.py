"""What a GPU needs, as far as the CPU can show it."""

import numpy as np
import pytest
import torch
from building import evaluator_of, noise
from tiny_hf import save_language_model
from torch import nn
from torch.overrides import TorchFunctionMode

from automl.config.execution import WorkerSettings
from automl.errors import InputError
from automl.models.huggingface import load_pretrained, make_compressible
from automl.models.placing import allow_gradients_in_evaluation, moved
from automl.task.regression import Regression
from automl.task.user_objective import UserObjective
from automl.training import recipe
from automl.workers.devices import cuda_arithmetic, gpu_or_cpu


def test_a_gpu_that_torch_cannot_use_is_said_to_be_idle():
    device, warning = gpu_or_cpu()
    assert (device.type == "cuda") == torch.cuda.is_available() == (warning is None)
    assert warning is None or "A GPU stands idle" in warning


def test_tensors_in_plain_attributes_move_with_the_model():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].stride, model[0].grids = torch.ones(3), [torch.ones(2), {"anchors": torch.ones(1)}]
    head = moved(model, torch.device("meta"))[0]
    assert all(
        e.is_meta for e in (head.weight, head.stride, head.grids[0], head.grids[1]["anchors"])
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_differentiated_in_training_mode_without_dropout(kind):
    layer, inputs, calls = kind(3, 4, 2, dropout=0.5).eval(), torch.randn(5, 2, 3), []

    class Calls(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.lstm, torch.gru):
                calls.append(args[5:7])
            return func(*args, **(kwargs or {}))

    expected = layer(inputs)[0]
    allow_gradients_in_evaluation(layer)
    with Calls():
        torch.testing.assert_close(layer(inputs)[0], expected)
        torch.no_grad()(layer)(inputs)
        layer.train()(inputs)
    assert calls == [(0.0, True), (0.5, False), (0.5, True)]


def test_users_code_gets_float32_from_autocast():
    def score(outputs, target):
        return np.abs(outputs["logits"].detach().numpy() - target.numpy()).mean()

    def loss(outputs, target):
        return nn.BCELoss()(outputs["logits"], target)

    objective = UserObjective(Regression(), Regression.metric, score, loss)
    outputs, target = {"logits": torch.full((4,), 0.5, dtype=torch.bfloat16)}, torch.ones(4)
    metric = objective.new_metric()
    metric.add(outputs, target, 4)
    assert (metric.result(), objective.loss(outputs, target)) == pytest.approx((0.5, np.log(2)))


@pytest.mark.parametrize("precision", ["mixed", "float32"])
def test_the_loss_scale_of_float16_goes_through_a_checkpoint(monkeypatch, precision):
    monkeypatch.setattr(recipe, "half_precision", lambda device, on_cpu: torch.float16)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    evaluator, seen = evaluator_of(model, noise(4), workers={"precision": precision}), set()
    student = evaluator.restore(None)
    student[2].register_forward_hook(lambda _, inputs, outputs: seen.add(outputs.dtype))
    nn.init.constant_(student[2].weight[0], 100)  # Its first gradients overflow.
    first, second = evaluator.trainer(student, 4), evaluator.trainer(student, 4)
    first.train(evaluator.training_batches.steps(0, 3), 0)
    second.load_state(first.state())
    scale = second.state().get("scaler/scale")
    if precision == "mixed":
        assert (seen, scale) == ({torch.float16}, first.state()["scaler/scale"])
        assert scale < 2**16
    else:
        assert (seen, scale) == ({torch.float32}, None)


def test_determinism_and_full_precision_hold_for_a_block_only():
    def state():
        return (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.conv.fp32_precision == "tf32",
        )

    before = state()
    with cuda_arithmetic(WorkerSettings(deterministic=True, precision="float32")):
        assert state() == (True, False)
        with torch.backends.cudnn.flags(enabled=False):  # As Wav2Vec2's loss does.
            pass
        assert state() == (True, False)
    with (
        pytest.raises(InputError, match=r"for put_\. Set workers\.deterministic=false"),
        cuda_arithmetic(WorkerSettings(deterministic=True)),
    ):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert state() == before


def test_transformers_models_take_no_kernels_from_the_hub(tmp_path):
    model = load_pretrained(str(save_language_model(tmp_path)), {})
    assert not model.use_kernels
    assert not make_compressible(type(model).from_pretrained(tmp_path)).use_kernels
