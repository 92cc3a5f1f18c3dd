"""Speech: reading audio and transcripts, and word error rates that transformers and jiwer share."""

import json
import sys

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers
from building import evaluator_of
from tiny_speech import RATE, save_wav2vec2, save_whisper, sound, write_clips
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

import automl
from automl.config.inputs import DataSettings
from automl.data.audio import open_audio, transcript_of
from automl.models.conventions import Conventions
from automl.models.seq2seq import CachedSteps
from automl.task.speech import Words
from automl.workers.candidates import ScoreOnTest

TEST = range(20, 26)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return save_wav2vec2(tmp_path_factory.mktemp("ctc") / "model")


def opened(folder, model, **settings):
    known = Conventions(tokenizer=str(model), arguments=("input_values", "input_features"))
    return open_audio(folder, DataSettings(**settings), known)


def transcripts(source):
    clips = source.parts["train"]
    return [transcript_of(each) for each in clips.batch(range(len(clips))).target]


@torch.no_grad()
def heard(folder, numbers, model=None):
    """By the library's own decoding."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    each = [processor(sound(n), sampling_rate=RATE, return_tensors="pt") for n in numbers]
    if "input_values" in each[0]:
        model = model or transformers.AutoModelForCTC.from_pretrained(folder)
        texts = [processor.decode(model(**inputs).logits[0].argmax(1)) for inputs in each]
        return [text.replace("<s>", "").replace("</s>", "").replace("<unk>", "") for text in texts]
    model = model or transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    written = (model.generate(**inputs, max_new_tokens=20)[0] for inputs in each)
    return [processor.decode(tokens, skip_special_tokens=True) for tokens in written]


def job_on(folder, model):
    write_clips(folder / "train", range(12))
    write_clips(folder / "test", TEST)
    return {"model": model, "data": folder, "compress": ["bits"]}


def word_errors(evaluator, wanted, written):
    words = evaluator.workload.objective.words
    return jiwer.wer(*([" ".join(words.of_text(t)) for t in each] for each in (wanted, written)))


def test_any_rate_and_number_of_channels_gives_the_same_input(tmp_path, wav2vec2):
    soundfile.write(tmp_path / "a.wav", sound(0), RATE)
    loud, other = sound(0, 44_100), sound(5, 44_100)
    soundfile.write(tmp_path / "b.flac", np.stack([loud + other, loud - other], 1), 44_100)
    soundfile.write(tmp_path / "c.WAV", sound(0, 8_000), 8_000)
    batch = opened(tmp_path, wav2vec2).parts["train"].batch(range(3))
    assert batch.target is None
    assert (batch.inputs["input_values"] - batch.inputs["input_values"][0]).abs().max() < 0.02


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": 'file_name,transcription\nx/1.wav,"Öl, two"\nx/0.wav,one\n'},
        {"x/metadata.csv": "Title\n\nid;Text;File Name\n7;one;0.wav\n8;Öl, two;./1.wav\n"},
        {
            "metadata.jsonl": json.dumps({"file_name": "x\\0.wav", "sentence": "one"})
            + f"\n{json.dumps({'sentence': 'Öl, two', 'file_name': 'x/1.wav'})}"
        },
        {"x/0.txt": "one\n", "x/1.txt": "\ufeffÖl,\r\ntwo"},
        {"x/a.trans.txt": "0 one\n1 Öl, two\n"},
    ],
)
def test_transcripts_are_found_in_each_layout(tmp_path, wav2vec2, files):
    write_clips(tmp_path / "x", range(2))
    for name, content in files.items():
        (tmp_path / name).write_text(content, "utf-8")
    source = opened(tmp_path, wav2vec2)
    assert (transcripts(source), source.notes) == (["one", "Öl, two"], [])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata.csv", "file_name,text\n0.wav,a\n9.wav,b\n", "line 3 names '9.wav'"),
        ("metadata.csv", "file_name,text\n0.wav,a\n1.wav,b, c\n", "line 3 has 3 cells"),
        ("metadata.csv", "file_name,text\n0.wav,a\n0.wav,b\n", "a second transcript"),
        ("metadata.csv", "file_name,speaker\n0.wav,a\n", "Set data.label"),
        ("metadata.csv", "0.wav,a\n1.wav,b\n", "no file_name column"),
        ("2.wav", "no sound", "2.wav"),
        ("2.m4a", "", "Convert it"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, wav2vec2, name, content, cause):
    (write_clips(tmp_path / "x", range(2)) / name).write_text(content)
    with pytest.raises(automl.InputError, match=cause):
        opened(tmp_path, wav2vec2)


def test_a_missing_library_names_the_extra(tmp_path, wav2vec2, monkeypatch):
    write_clips(tmp_path / "x", range(2))
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(automl.InputError, match=r"automl-compress\[speech\]"):
        opened(tmp_path, wav2vec2)


def test_a_long_recording_is_cut_unless_it_has_a_transcript(tmp_path, whisper):
    folder = write_clips(tmp_path / "x", range(2))
    soundfile.write(folder / "long.wav", sound(0, seconds=2.5), RATE)
    assert len(opened(folder, whisper).parts["train"]) == 2 + 3
    (folder / "metadata.csv").write_text("file_name,text\n0.wav,one\nlong.wav,many\n")
    source = opened(folder, whisper)
    assert transcripts(source) == ["one"]
    assert [note.split()[-1] for note in source.notes] == ["1.wav.", "long.wav."]


def test_words_are_counted_in_any_script():
    words = Words(None).of_text("L\u2019été, हिन्दी! 你好")
    assert words == ["lété", "हिन्दी", "你", "好"]
    english = Words(None, EnglishTextNormalizer({})).of_text
    assert english("Mr. Smith\u2019s got 2") == english("MISTER SMITH'S GOT TWO")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_the_score_is_that_of_the_librarys_own_decoding(tmp_path, request, kind):
    model = request.getfixturevalue(kind)
    job, wanted = job_on(tmp_path, model), {}
    said = heard(model, range(TEST.stop))
    for path in tmp_path.glob("*/*.wav"):
        text = said[number := int(path.stem)]
        wanted[number] = f"{text.upper()}, b." if number % 2 else text
        path.with_suffix(".txt").write_text(wanted[number])
    evaluator = evaluator_of(**job)
    expected = word_errors(evaluator, [wanted[n] for n in TEST], said[TEST.start :])
    assert evaluator.workload.objective.metric.name == "word error rate"
    assert 0 < expected < 0.5
    assert ScoreOnTest().run(evaluator).score == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_without_transcripts_the_originals_decoding_is_the_reference(tmp_path, request, kind):
    folder = request.getfixturevalue(kind)
    evaluator = evaluator_of(**job_on(tmp_path, folder))
    assert ScoreOnTest().run(evaluator).score == evaluator.original_scores().score == 0
    model = evaluator.restore(None)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data = weight.data * (1 + 0.1 * torch.randn_like(weight))
    expected = word_errors(evaluator, heard(folder, TEST), heard(folder, TEST, model))
    assert expected > 0
    # With a cache, and as a file without one is scored.
    for steps in (lambda inputs: CachedSteps(model, inputs), None):
        scores = evaluator.test_scores(lambda inputs: model(**inputs), steps=steps)
        assert scores.score == pytest.approx(expected)
        assert scores.expected_loss > 0
