"""What a run's report offers: snippets that run, generated texts, errors and timings."""

import json
import math
import statistics

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from tiny_hf import save_classifier, save_embedder, save_language_model, write_reviews
from torch import nn

import automl
from automl.api.arguments import gather_inputs
from automl.commands.next_steps import snippets
from automl.config.inputs import DataSettings
from automl.data.batch import Batch, tensors_in
from automl.data.pixels import ImageTransform
from automl.export.pretrained import write_files
from automl.runs.work_results import Scores
from automl.task.classification import Classification
from automl.task.usage import Usage

JOB = {"budget": {"flops": 0.8}, "progress": False}


def outputs_of_snippets(result):
    own = (each for each in result.summary["snippets"] if "optimum" not in each["title"])
    preparation, *loaders = (each["code"] for each in own)
    for code in loaders:
        names = {}
        exec(f"{preparation}\n{code}", names)
        outputs = names["outputs"]
        assert not isinstance(outputs, list) or len(outputs) == 1
        yield torch.as_tensor(outputs[0] if isinstance(outputs, list) else tensors_in(outputs)[0])


@pytest.mark.slow
def test_an_embedding_model_s_files_run_on_texts_of_their_own_length(tmp_path, monkeypatch):
    folder, data = save_embedder(tmp_path / "model"), write_reviews(tmp_path / "texts.tsv", 400)
    result = automl.apply(str(folder), "uniform", data=str(data), out=tmp_path / "run", **JOB)
    monkeypatch.chdir(tmp_path / "run")
    pt2, onnx, module = outputs_of_snippets(result)
    torch.testing.assert_close([pt2, onnx], [module, module])
    summary = result.summary
    assert [each["free_axes"] for each in summary["exports"].values()] == [["sequence"]] * 2
    single = [row for row in summary["latency"] if row["batch_size"] == 1]
    assert [row["against_torch"] for row in single] == [True, False]
    assert all(3 <= row["tokens"] <= 10 for row in single)
    assert 0 < summary["best"]["margin"] < 0.1
    assert "mean cosine" in " ".join(str(result).split())


def test_a_language_model_s_texts_are_shown_before_and_after(tmp_path, monkeypatch):
    folder, data = save_language_model(tmp_path / "model"), write_reviews(tmp_path / "a.tsv", 200)
    job = JOB | {"budget": {"flops": 0.5}, "export": {"formats": []}}
    result = automl.apply(str(folder), "uniform", data=str(data), out=tmp_path / "run", **job)
    texts = result.summary["generations"]
    assert len(texts) == 3
    assert any(each["original"] != each["best"] for each in texts)
    assert texts[0]["best"] in (tmp_path / "run" / "report.html").read_text("utf-8")


def prepared(code, **replacements):
    for old, new in replacements.items():
        code = code.replace({"text": "Your text.", "pair": "Its pair."}[old], new)
    names = {}
    exec(code, names)
    return names["inputs"]


@pytest.mark.parametrize("kind", ["plain", "turned", "16 bits", "palette"])
@pytest.mark.parametrize("fitting", [{"resize": 40}, {"crop": False}, {"interpolation": "bicubic"}])
def test_the_snippet_prepares_a_photo_as_the_job_did(tmp_path, monkeypatch, kind, fitting):
    monkeypatch.chdir(tmp_path)
    colours = np.random.default_rng(0).integers(256, size=(61, 94, 3), dtype=np.uint8)
    image, exif = Image.fromarray(colours), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6 if kind == "turned" else 1
    if kind == "16 bits":
        image = Image.fromarray(colours[..., 0].astype(np.uint16) * 257)
    (image.quantize() if kind == "palette" else image).save("photo.jpg", "PNG", exif=exif)
    normalising = {"mean": [0.5, 0.4, 0.3], "std": [0.2], "channels": 3}
    pixels = ImageTransform.of(DataSettings(source="", size=(32, 24), **normalising, **fitting))
    expected = pixels.normalise(pixels.decode(Image.open("photo.jpg")).unsqueeze(0) / 255)
    usage = Usage(nn.Identity(), Batch(expected), pixels.describe((3, 32, 24), None))
    torch.testing.assert_close(torch.tensor(prepared(usage.preparation())[0]), expected)


@pytest.mark.parametrize("kind", ["cut", "pair", "lower case", "chat"])
def test_the_snippet_gives_the_tokens_that_were_scored(tmp_path, monkeypatch, kind):
    text, pair, folder = "The film is a GREAT plot " * 5, "very dull", tmp_path / "model"
    row, settings = {"text": text, "label": 1}, {"length": 8} if kind == "cut" else {}
    if kind == "chat":
        row = {
            "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": pair}]
        }
        template = "{% for m in messages %}{{ m.content }} fine {% endfor %}"
        (save_language_model(folder) / "chat_template.jinja").write_text(template)
    elif kind == "lower case":
        row, own = {"text": text}, {"max_seq_length": 16, "do_lower_case": True}
        (save_embedder(folder) / "sentence_bert_config.json").write_text(json.dumps(own))
    else:
        save_classifier(folder)
    if kind == "pair":
        row = {"sentence1": text, "sentence2": pair, "label": 1}
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(row)}\n" * 40)
    data = {"source": str(tmp_path / "data.jsonl"), **settings}
    inputs = gather_inputs(str(folder), data, {}, ())
    task = inputs.load()
    write_files(task.data.preprocessing_files, tmp_path / "run" / "model")
    monkeypatch.chdir(tmp_path / "run")
    code = next(snippets(inputs.job, task, inputs.card(task), {})).code
    if kind == "chat":
        code = code.replace('[{"role": "user", "content": "Your text."}]', repr(row["messages"]))
    scored = task.example.inputs
    real = scored["attention_mask"][0].bool()
    found = prepared(code, text=text, pair=pair)
    assert {k: v[0].tolist() for k, v in found.items()} == {
        name: each[0][real].tolist() for name, each in scored.items()
    }


def test_the_snippet_gives_a_detector_a_list_of_images():
    usage = Usage(nn.Identity(), Batch([torch.ones(3, 8, 6), torch.ones(3, 5, 7)]), {})
    names = {"torch": torch, "model": nn.Identity()}
    exec(f"{usage.preparation()}\nimages = model({usage.torch_arguments})", names)
    torch.testing.assert_close(names["images"], [torch.zeros(3, 8, 6)])


def test_the_sampling_error_is_that_of_the_paired_difference():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 5, generator=generator)
    labels, other = logits.argmax(1), logits + 0.3 * torch.randn(4000, 5, generator=generator)

    def scores(outputs):
        metric = Classification(5).new_metric()
        for rows, wanted in zip(outputs.split(40), labels.split(40), strict=True):
            metric.add(rows, wanted, len(rows))
        return Scores(left_out=metric.left_out())

    lost = (other.argmax(1) != labels).float().tolist()
    expected = 1.96 * statistics.stdev(lost) / math.sqrt(4000)
    assert scores(other).margin_from(scores(logits)) == pytest.approx(expected, rel=0.15)
    assert scores(other).margin_from(scores(other)) == 0
    assert scores(other).margin_from(Scores()) is None
