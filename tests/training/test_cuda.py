import pytest
import torch
from building import divergence, evaluator_of

import automl
from automl.workers.candidates import Build, Screen

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_gpu_repairs_as_the_cpu_does(tiny_job):
    on_cpu, on_gpu = (evaluator_of(tiny_job, device=device) for device in ("cpu", "cuda"))
    assert on_gpu.calibration.inputs.is_cuda
    expected = divergence(on_cpu, [12, 6, 24], "sequential")
    assert divergence(on_gpu, [12, 6, 24], "sequential") == pytest.approx(expected, rel=0.3)


def test_fine_tuning_on_a_gpu_helps(tiny_job):
    evaluator = evaluator_of(tiny_job, device="cuda")
    before, after = (Screen((6, 4, 8), 160, steps).run(evaluator) for steps in (0, 60))
    assert after.divergence < before.divergence


def test_training_steps_never_wait_for_the_gpu(tiny_job):
    evaluator = evaluator_of(tiny_job, device="cuda")
    built = Build(evaluator.workload.space.policy([6, 4, 8])).run(evaluator)
    trainer = evaluator.trainer(evaluator.restore(built.files["weights"]), 16)
    trainer.train(evaluator.training_batches.steps(0, 8), 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.train(evaluator.training_batches.steps(8, 16), 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.is_cuda
    assert loss.isfinite()


def test_apply_on_a_gpu_delivers_files_for_the_cpu(tiny_job):
    result = automl.apply(tiny_job, "uniform", finetune={"steps": 20}, progress=False)
    assert result.summary["device"] == "cuda"
    assert result.summary["exports"]["pt2"]["score"] > 0.6
    assert not next(result.model.parameters()).is_cuda
