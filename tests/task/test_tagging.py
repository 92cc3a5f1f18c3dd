"""Taggers: their files, tag schemes and entity F1."""

import json
import random
import sys

import pytest
import torch
import transformers
from seqeval.metrics import f1_score

import automl
from automl.api.arguments import gather_inputs
from automl.data.tag_schemes import Tagset
from automl.runs.result import RunResult
from tests.tiny_hf import save_bert

NAMES = ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")
PIECES = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ann", "##a", "lee", "in", "rome", ".", "#")
WORDS = ("anna", "lee", "in", "rome", "romeaa", "lee.in", "#")
SCHEMES = {
    "BIO": "B-PER I-PER O B-LOC O B-LOC I-LOC",
    "IO": "I-PER I-PER O I-LOC O I-LOC I-LOC",
    "BIOES": "B-PER E-PER O S-LOC O B-LOC E-LOC",
    "BILOU": "B-person L-person O U-Location O B-Location L-Location",
    "bare": "PERSON PERSON O LOCATION O LOCATION LOCATION",
}
TAGS = SCHEMES["BIO"].split()


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    save_bert(
        folder, transformers.BertForTokenClassification, PIECES, id2label=dict(enumerate(NAMES))
    )
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


def sentences(seed, count=60):
    draw = random.Random(seed)
    return [draw.choices(WORDS, k=draw.choice((2, 4, 7))) for _ in range(count)]


def conll(line, tags=TAGS):
    def written(own):
        rows = ([line.format(n=n + 1, w=w, t=tags[n]) for n, w in enumerate(e)] for e in own)
        return "-DOCSTART- O\n\n" + "\n\n".join(map("\n".join, rows))

    return written


def listed(tags):
    return lambda own: "\n".join(json.dumps({"tokens": e, "ner_tags": tags[: len(e)]}) for e in own)


def write(folder, suffix, written):
    for seed, split in enumerate(("train", "test")):
        (folder / f"{split}{suffix}").write_text(written(sentences(seed)))
    return str(folder)


@pytest.fixture(scope="module")
def by_seqeval(tagger):
    model = transformers.AutoModelForTokenClassification.from_pretrained(tagger)
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(tagger), []
    for words in sentences(1):
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = model(**encoded).logits[0].argmax(1)
        found.append([NAMES[best[encoded.word_ids().index(n)]] for n in range(len(words))])
    return f1_score([TAGS[: len(each)] for each in found], found)


@pytest.mark.parametrize(
    ("suffix", "written"),
    [
        *((".txt", conll("{w} {t}", each.split())) for each in SCHEMES.values()),
        (".conll", conll("{w} NN I-NP {t}")),
        (".conllu", conll("{n}\t{w}\t{t}\t_")),
        (".jsonl", listed(TAGS)),
    ],
)
def test_the_score_is_seqevals_by_words(tagger, by_seqeval, tmp_path, suffix, written):
    facts = automl.evaluate(tagger, write(tmp_path, suffix, written))
    assert facts["metric"]["name"] == "entity f1"
    assert 0 < facts["score"] == pytest.approx(by_seqeval)


def test_tags_are_restated_in_the_models_scheme():
    names = ("O", "B-X", "I-X", "E-X", "S-X")
    numbers = Tagset(names).numbers(["I-X", "B-X", "I-X", "I-X", "O"])
    assert [names[each] for each in numbers] == ["S-X", "B-X", "I-X", "E-X", "O"]
    assert Tagset(("NOUN", "VERB")).numbers(["verb", "verb", "NOUN"]) == [1, 1, 0]


def test_numbered_tags_need_their_names(tagger, by_seqeval, tmp_path):
    own = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    data = write(tmp_path, ".jsonl", listed(list(map(own.index, TAGS))))
    with pytest.raises(automl.InputError, match=r"the tags are numbers.*data\.classes"):
        automl.evaluate(tagger, data)
    job = {"model": {"source": tagger}, "data": {"source": data, "classes": own}}
    (path := tmp_path / ".job.json").write_text(json.dumps(job))
    assert automl.evaluate(str(path))["score"] == pytest.approx(by_seqeval)


@pytest.mark.parametrize(
    ("suffix", "written", "message"),
    [
        (".txt", conll("{w} {t}", [*TAGS[:3], "B-DATE", *TAGS[4:]]), "no tag like 'B-DATE'"),
        (".conll", lambda own: conll("{w} {t}")(own) + "\nlee", "has 1 column"),
        (".txt", conll("{w};{t}"), "needs a space or a tab"),
        (".txt", lambda own: "A long title\n" * 30 + conll("{w} {t}")(own), "line 1 has 3 column"),
        (".jsonl", listed(TAGS[:3]), "no list of as many tags"),
    ],
)
def test_faulty_tags_are_refused(tagger, tmp_path, suffix, written, message):
    with pytest.raises(automl.InputError, match=message):
        automl.evaluate(tagger, write(tmp_path, suffix, written))


def test_a_missing_library_is_named(tagger, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "seqeval.metrics.sequence_labeling", None)
    with pytest.raises(automl.InputError, match=r"automl-compress\[tagging\]"):
        automl.evaluate(tagger, write(tmp_path, ".txt", conll("{w} {t}")))


def test_without_labels_only_words_count_and_padding_never(tagger, tmp_path):
    (path := tmp_path / "a.txt").write_text("anna lee in romeaa\n" * 20)
    task = gather_inputs(tagger, str(path), {}, ()).load()
    objective, batch = (
        task.objective,
        task.example.map(lambda t: torch.nn.functional.pad(t, (0, 3))),
    )
    logits = task.model(**batch.inputs).logits.detach()
    reference = objective.reference(logits, batch)
    assert objective.metric.name == "entity agreement"
    assert (objective.stand_in_target(reference) >= 0).sum(1).tolist() == [4, 4]
    spoilt = logits.where(batch.token_mask[..., None], -logits)
    assert objective.divergence(spoilt, reference) == 0
    assert objective.expected_loss(spoilt, reference, False)[0] == 0
    assert objective.expected_loss(-logits, reference, False)[0] > 0


@pytest.mark.slow
def test_an_int8_file_is_scored_by_its_entities(tagger, by_seqeval, tmp_path):
    data = write(tmp_path, ".txt", conll("{w} {t}"))
    job = {"compress": ["bits"], "budget": {"bits": 8}, "effort": "quick", "progress": False}
    job["export"] = {"formats": ["onnx"]}
    automl.apply(tagger, "uniform", data=data, out=tmp_path / ".run", **job)
    result = RunResult.model_validate_json((tmp_path / ".run/result.json").read_text())
    assert result.original.score == pytest.approx(by_seqeval)
    assert 0 < result.best.expected_loss < 0.05
    assert result.best.agreement > 0.9
    assert result.exports["onnx"].score == pytest.approx(by_seqeval, abs=0.05)
