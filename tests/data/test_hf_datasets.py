"""Data sets of the datasets library, from local folders."""

import datasets
import pytest

import automl
from automl.api.arguments import gather_inputs
from tests.task.test_tagging import TAGS, by_seqeval, sentences, tagger  # noqa: F401
from tests.tiny_hf import reviews, save_classifier, save_language_model, write_reviews


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def review_set(seed):
    """Its classes are numbered in another order than the model's."""
    label = datasets.ClassLabel(names=["positive", "negative"])
    rows = [{"text": text, "label": 1 - number} for text, number in reviews(41, seed)]
    return datasets.Dataset.from_list(rows).cast_column("label", label)


def test_saved_and_named_sets_score_as_their_tables_do(tmp_path):
    model = str(save_classifier(tmp_path / "model"))
    splits = {"train": review_set(0), "test": review_set(1), "unsupervised": review_set(2)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for folder in ("tables", "named"):
        (tmp_path / folder).mkdir()
    for seed, split in enumerate(("train", "test")):
        write_reviews(tmp_path / f"tables/{split}.tsv", 41, seed)
        splits[split].to_parquet(tmp_path / f"named/{split}.parquet")
    sources = (f"{tmp_path}/tables", f"{tmp_path}/saved", f"hf:{tmp_path}/named")
    assert len({automl.evaluate(model, each)["score"] for each in sources}) == 1
    assert "unsupervised" in gather_inputs(model, sources[1], {}, ()).load().data.notes[0]


def test_numbered_tags_are_read_by_their_names(tagger, by_seqeval, tmp_path):  # noqa: F811
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")),
        ner_tags=datasets.List(datasets.ClassLabel(names=names)),
    )
    splits = {
        split: datasets.Dataset.from_list(
            [{"tokens": e, "ner_tags": [*map(names.index, TAGS[: len(e)])]} for e in sentences(n)],
            features,
        )
        for n, split in enumerate(("train", "test"))
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert automl.evaluate(tagger, str(tmp_path / "saved"))["score"] == pytest.approx(by_seqeval)


def test_a_language_models_text_is_packed(tmp_path):
    model = str(save_language_model(tmp_path / "model"))
    datasets.Dataset.from_list([{"text": e} for e, _ in reviews(200)]).save_to_disk(tmp_path / "a")
    task = gather_inputs(model, str(tmp_path / "a"), {}, ("data.own_text=0",)).load()
    assert task.data.train.batch(range(4)).token_mask is None


def test_a_sets_own_code_never_runs(tmp_path):
    (folder := tmp_path / "own").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(automl.InputError, match="Loading hf:"):
        automl.evaluate(str(save_classifier(tmp_path / "model")), f"hf:{folder}")
    assert not (tmp_path / "ran").exists()
