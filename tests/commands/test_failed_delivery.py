"""A run that does not deliver what its job asked for fails, and keeps what it made."""

import errno
import os

import pytest
import torch
from building import noise
from torch import nn
from typer.testing import CliRunner

import automl
from automl.cli.main import make_app
from automl.commands.finish import failures_of
from automl.config.schema import Job
from automl.export.pt2 import Pt2
from automl.runs.result import Figures, MetricInfo, RunResult, Timing

QUIET = {"compress": ["channels"], "progress": False}


class Rescaling(nn.Sequential):
    """Cannot be traced."""

    def forward(self, x):
        return super().forward(x / 255 if x.abs().max() > 100 else x)


def net(kind=nn.Sequential):
    torch.manual_seed(0)
    return kind(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def test_a_format_that_cannot_be_written_fails_the_run_and_keeps_the_model(tmp_path):
    job = QUIET | {"compress": ["bits"], "data": noise(4), "out": tmp_path}
    with pytest.raises(automl.AutomlError, match=r"pt2 file could not be written.*trace") as caught:
        automl.apply(net(Rescaling), [4, 4], **job)
    assert caught.value.exit_status == 1
    weight = caught.value.result.model[0].weight
    assert not weight.equal(net()[0].weight)
    assert weight.equal(automl.load(tmp_path, net(Rescaling))[0].weight)
    assert "Failed" in str(automl.report(tmp_path))
    with pytest.raises(automl.AutomlError, match="pt2 file could not be written"):
        automl.resume(tmp_path)


def test_a_file_over_its_budget_gives_status_3(tiny_job, tmp_path):
    (tmp_path / "ratios.txt").write_text("1,1,1")
    command = ["apply", str(tiny_job), str(tmp_path / "ratios.txt"), "--out", str(tmp_path / "run")]
    settings = ["compress=[channels]", "budget.bytes=9000", "export.formats=[]"]
    done = CliRunner().invoke(make_app(), [*command, *settings])
    size = (tmp_path / "run/model/weights.safetensors").stat().st_size
    assert done.exit_code == 3
    assert f"weights.safetensors has {size:,} bytes, and budget.bytes allows 9,000" in done.stderr


@pytest.mark.parametrize(
    ("budget", "measured", "fails"),
    [
        ({"latency": 0.5}, {"timing": Timing(original_ms=4, share=0.6, low=0, high=1)}, True),
        ({"latency": "3ms"}, {"timing": Timing(original_ms=4, share=0.6, low=0, high=1)}, False),
        ({"flops": 0.5}, {"flops": 9}, True),
        ({"score_drop": 0.01}, {"score": 0.85, "margin": 0.02}, True),
        ({"score_drop": 0.01}, {"score": 0.88, "margin": 0.02}, False),
    ],
)
def test_a_budget_is_judged_as_measured(budget, measured, fails):
    sources = {"model": {"source": "m"}, "data": {"source": "d"}}
    job = Job(**sources, budget=budget, export={"formats": []})
    original = Figures(score=0.9, flops=10, params=1, bytes=1)
    result = RunResult(
        command="search",
        name="net",
        metric=MetricInfo(name="accuracy", higher_is_better=True, is_share=True),
        original=original,
        best=original.model_copy(update=measured),
        best_from="agent",
        budget={key: 5 if key != "score_drop" else each for key, each in budget.items()},
    )
    assert [each.kind for each in failures_of(result, job, {})] == ["budget"] * fails


class TracesOnlyWhole(nn.Sequential):
    def forward(self, x):
        is_cut = self[0].out_features < 8
        return super().forward(x / 255 if is_cut and x.abs().max() > 100 else x)


@pytest.mark.parametrize("command", ["search", "apply"])
def test_a_format_is_rehearsed_on_the_compressed_model_before_the_work(tmp_path, command):
    job = {"budget": {"flops": 0.5}, "finetune": {"steps": 5}, "out": tmp_path / "run", **QUIET}
    given = ["uniform"] if command == "apply" else []
    with pytest.raises(automl.InputError, match=r"No work was started.*export\.formats=\[\]"):
        getattr(automl, command)(net(TracesOnlyWhole), *given, data=noise(4), **job)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("steps", [0, 4])
def test_an_apply_that_could_not_write_its_files_is_finished_by_the_same_command(tmp_path, steps):
    job = {"data": noise(4), "export": {"formats": []}, "finetune": {"steps": steps}, **QUIET}
    replace = os.replace

    def onto_a_full_disk(source, target):
        if str(target).endswith("report.html"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", onto_a_full_disk)
        with pytest.raises(automl.AutomlError, match="run the same `apply` again"):
            automl.apply(net(), [0.5], out=tmp_path, **job)
    with pytest.raises(automl.InputError, match="run the same `apply` again"):
        automl.resume(tmp_path)
    finished = automl.apply(net(), [0.5], out=tmp_path, **job)
    unbroken = automl.apply(net(), [0.5], **job)
    torch.testing.assert_close(finished.model.state_dict(), unbroken.model.state_dict())
    assert not (tmp_path / "training/checkpoint.zip").exists()
    with pytest.raises(automl.InputError, match="already holds"):
        automl.apply(net(), [0.5], out=tmp_path, **job)


def test_a_full_disk_is_not_blamed_on_the_format(tmp_path, monkeypatch):
    def write(self, source, folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = {"data": noise(4), "out": tmp_path, "export": {"formats": ["pt2"]}, **QUIET}
    with monkeypatch.context() as patch:
        patch.setattr(Pt2, "write", write)
        with pytest.raises(automl.AutomlError, match="TMPDIR"):
            automl.apply(net(), [0.5], **job)
    assert "pt2" in automl.apply(net(), [0.5], **job).summary["exports"]
