"""A model in host memory with its activations elsewhere. The meta device stands in for a GPU."""

import gc
import weakref

import pytest
import torch
from building import divergence, evaluator_of
from torch import nn
from torch.overrides import TorchFunctionMode

from automl.api.arguments import gather_inputs
from automl.errors import InputError
from automl.models.offloading import offloading, offloading_device
from automl.workers.devices import offloads

META = torch.device("meta")


def test_a_model_runs_where_its_inputs_are_and_stays_where_it_was():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))
    with offloading(META):
        assert model.eval()(torch.empty(5, 3, 3, 3, device=META)).is_meta
        assert model(torch.zeros(5, 3, 3, 3)).is_cpu
    assert all(each.is_cpu for each in model.state_dict().values())


def test_a_backward_pass_keeps_no_weight_on_the_device():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).requires_grad_(False)
    inputs, copies = torch.empty(5, 3, device=META, requires_grad=True), []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.linear:
                copies.append(weakref.ref(args[1].untyped_storage()))
            return func(*args, **(kwargs or {}))

    with Watcher(), offloading(META):
        outputs = model(inputs)
        gc.collect()
        assert [each() for each in copies] == [None, None]
        outputs.sum().backward()
    assert inputs.grad.shape == inputs.shape


def test_auto_offloads_what_would_crowd_the_workers_share_of_a_gpu(tiny_job, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 16_000))

    def decided(width, *settings, device="cuda"):
        job = gather_inputs(tiny_job, None, {}, settings).job
        return offloads(nn.Linear(width, 1), job, torch.device(device))

    assert decided(2000)
    assert not decided(1000)
    assert decided(1000, "workers.gpus_per_worker=0.5")
    assert not decided(2000, "finetune.steps=5")
    assert not decided(2000, "workers.offload=true", device="cpu")
    with pytest.raises(InputError, match="fine-tuning needs them"):
        decided(2000, "workers.offload=true", "finetune.steps=5")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_offloaded_model_is_repaired_as_one_on_the_gpu_is(tiny_job):
    whole, offloaded = (
        evaluator_of(tiny_job, device="cuda", workers={"offload": each}) for each in (False, True)
    )
    assert all(each.is_cpu for each in offloaded.original.parameters())
    with offloaded.fetching():
        actual = divergence(offloaded, [8, 16, 24], "sequential")
    assert actual == pytest.approx(divergence(whole, [8, 16, 24], "sequential"), rel=0.1)


def test_the_device_whose_generator_is_to_be_seeded_is_known_inside_the_block():
    device = torch.device("cuda", 1)
    assert offloading_device() is None
    with offloading(device):
        assert offloading_device() == device
