"""A library's model has its library's weights, the job's, or random ones that were asked for."""

import pytest
import timm
import torch
import torchvision
from building import noise
from safetensors.torch import save_file
from tiny_hf import save_language_model

import automl
from automl.api.arguments import gather_inputs
from automl.config.reading import read_job


def model_of(**settings):
    return gather_inputs(settings, noise(3, 32, 32, count=8), {}, ()).load_model()


@pytest.fixture
def published(tmp_path):
    """Arguments with which timm finds its pretrained weights in a file, and those weights."""
    weights = timm.create_model("test_resnet").state_dict()
    weights["fc.bias"] += 7
    save_file(weights, tmp_path / "published.safetensors")
    return {"pretrained_cfg_overlay": {"file": str(tmp_path / "published.safetensors")}}, weights


@pytest.mark.parametrize("source", ["timm:test_resnet", "timm:test_resnet.r160_in1k"])
def test_a_timm_model_is_pretrained(published, source):
    args, weights = published
    assert torch.equal(model_of(source=source, args=args).fc.bias, weights["fc.bias"])
    assert model_of(source=source, args=args, random_weights=True).fc.bias.max() < 1
    assert model_of(source=source, args=args | {"pretrained": False}).fc.bias.max() < 1


def test_a_torchvision_model_is_pretrained(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    weights = torchvision.models.squeezenet1_1().state_dict()
    weights["classifier.1.bias"] += 7
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    torch.save(weights, cache / url.rpartition("/")[2])
    source = "torchvision:squeezenet1_1"
    assert (model_of(source=source).classifier[1].bias == 7).all()
    assert (model_of(source=source, args={"weights": None}).classifier[1].bias == 0).all()


def test_the_jobs_weights_need_no_download(published, tmp_path):
    args = {"pretrained_cfg_overlay": {"file": str(tmp_path / "absent.safetensors")}}
    path = str(tmp_path / "published.safetensors")
    assert model_of(source="timm:test_resnet", args=args, weights=path).fc.bias.min() > 6


def test_weights_that_are_missing_must_be_asked_for(published, tmp_path):
    head = {"architecture": "GPT2ForSequenceClassification"}
    for settings, lack in [
        ({"source": "zoo:demo"}, "comes without weights"),
        ({"source": "timm:test_resnet", "args": published[0] | {"num_classes": 3}}, "3 classes"),
        ({"source": str(save_language_model(tmp_path / "lm")), "args": head}, r"score\.weight"),
    ]:
        with pytest.raises(automl.InputError, match=rf"{lack}.*model\.random_weights"):
            model_of(**settings)
        assert isinstance(model_of(**settings, random_weights=True), torch.nn.Module)


def test_a_stored_job_keeps_its_random_weights(tmp_path):
    text = "model: {source: 'timm:test_resnet'}\ndata: {source: d}\n"
    text += "finetune: {teacher: {source: 'zoo:demo'}}\n"
    for version, is_random in ((1, True), (3, False)):
        (tmp_path / "job.yaml").write_text(f"format: {version}\n{text}")
        job = read_job(tmp_path / "job.yaml")
        assert job.model.random_weights is job.finetune.teacher.random_weights is is_random
