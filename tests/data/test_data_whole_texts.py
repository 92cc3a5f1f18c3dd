"""Every column and every word of a text reaches the model, or the user is told."""

import csv
import json
from dataclasses import replace

import pytest
import torch
import transformers
from test_data_text import END, TEMPLATE, WORDS, all_words, language_model, load, write_rows
from tiny_hf import WORDS as REVIEW_WORDS
from tiny_hf import reviews, save_classifier, save_embedder, save_tokenizer, write_reviews

import automl
from automl.api.arguments import gather_inputs
from automl.config.reading import read_job
from automl.data.preview import first_sample
from automl.errors import InputError

QUERIES = [" ".join(WORDS[n : n + 3]) for n in range(0, 90, 3)]
PASSAGES = [" ".join(WORDS[n : n + 6]) for n in range(100, 280, 6)]
PAIRS = sorted(f"{query} {text}".split() for query, text in zip(QUERIES, PASSAGES, strict=True))


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("causal"), template=TEMPLATE)


@pytest.fixture(scope="module")
def encoder(causal):
    return replace(causal, predicts_next_token=False)


def write_table(path, header, *columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([*([header] if header else []), *zip(*columns, strict=True)])
    return path


@pytest.mark.parametrize(
    "header", [("query", "passage"), ("Query", "Text"), ("question", "answer"), ("frage", "x"), ()]
)
@pytest.mark.parametrize("labels", [[], [[0, 1] * 15]])
def test_both_texts_of_a_pair_reach_the_model(tmp_path, encoder, header, labels):
    header = header and (*header, *["relevant"] * len(labels))
    data = load(write_table(tmp_path / "a.csv", header, QUERIES, PASSAGES, *labels), encoder)
    assert sorted(all_words(data)) == PAIRS
    assert (data.test.batch([0]).target is not None) == bool(labels)


def test_an_answer_of_yes_or_no_is_a_label(tmp_path, encoder):
    path = write_table(tmp_path / "a.csv", ("question", "answer"), PASSAGES, ["no", "yes"] * 15)
    assert load(path, encoder).preprocessing["classes"] == ["no", "yes"]


def test_a_further_column_is_refused_if_it_is_text_and_else_named(tmp_path, encoder):
    labels, header = [0, 1] * 15, ("title", "text", "label")
    path = write_table(tmp_path / "a.csv", header, QUERIES, PASSAGES, labels)
    with pytest.raises(InputError, match=r"Column 1 .* holds text too.*data\.columns"):
        load(path, encoder)
    assert sorted(all_words(load(path, encoder, columns=["title", "text"]))) == PAIRS
    write_table(path, header, range(30), ["", *PASSAGES[1:]], labels)
    assert load(path, encoder).notes == (
        "Columns of a.csv that are not used: 'title'.",
        "Rows without text, or comments, that are not used: a.csv, line 2.",
    )


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.txt", "{word} {span}"),
        ("a.tsv", "{word}\t{span}"),
        ("a.txt", "{word} NN I-NP {span}"),
        ("a.txt", "{word}\tNOUN"),
        ("a.conllu", "{number}\t{word}\t_\tNOUN"),
    ],
)
def test_tags_of_words_are_refused_or_left_out_on_request(tmp_path, encoder, causal, name, line):
    spans = ("B-PER", "O", "O")
    blocks = [
        [line.format(number=n + 1, word=word, span=spans[n]) for n, word in enumerate(text.split())]
        for text in QUERIES
    ]
    (tmp_path / name).write_text("-DOCSTART- O\n\n" + "\n\n".join(map("\n".join, blocks)))
    for model in (encoder, causal):
        with pytest.raises(InputError, match=r"a tag for each word.*data\.label=false"):
            load(tmp_path, model)
    assert sorted(all_words(load(tmp_path, encoder, label=False))) == sorted(
        map(str.split, QUERIES)
    )


def test_the_length_holds_the_longest_text_of_any_split(tmp_path, encoder):
    (tmp_path / "train.csv").write_text("\n".join(["text", *QUERIES]))
    (tmp_path / "test.csv").write_text("\n".join(["text", *PASSAGES * 5, " ".join(WORDS[:700])]))
    data = load(tmp_path, encoder)
    assert (WORDS[:700] in all_words(data), data.notes) == (True, ())
    cut = "1 of the 151 texts in {}/test.csv are cut to {} tokens ({})."
    assert load(tmp_path, replace(encoder, longest=64)).notes == (
        cut.format(tmp_path.name, 64, "all that the model takes"),
    )
    assert load(tmp_path, encoder, length="most").notes == (
        cut.format(tmp_path.name, 8, "data.length"),
    )
    (tmp_path / "val.csv").write_text("\n".join(["text", "w1", " ".join(WORDS)]))
    with pytest.raises(InputError, match=r"over 2048 tokens.*data\.length"):
        load(tmp_path, encoder)


def test_a_stored_job_keeps_its_rule_for_the_length(tmp_path):
    (tmp_path / "job.yaml").write_text("format: 1\nmodel: {source: 'a:b'}\ndata: {source: d}")
    assert read_job(tmp_path / "job.yaml").data.length == "most"


def test_a_conversation_that_is_cut_keeps_its_answer(tmp_path, causal):
    rows = [{"prompt": " ".join(WORDS[:600]), "completion": "w900 w901"}] * 20
    path = write_rows(tmp_path / "a.jsonl", rows)
    assert {len(words) for words in all_words(load(path, causal))} == {607}
    data = load(path, causal, length=6)
    assert all_words(data) == [["w599", END, "assistant", "w900", "w901", END]] * 20
    assert "20 of the 20 conversations in a.jsonl are cut to their last 6" in data.notes[0]


def test_tables_that_are_not_read_are_named(tmp_path, encoder):
    for name in ("train.tsv", "extra.tsv"):
        write_reviews(tmp_path / name, 40)
    (tmp_path / "test.tsv").write_text("sentence\nfine\ndull\n")
    bare, extra = load(tmp_path, encoder).notes
    assert bare == f"Files without labels that are not used: {tmp_path.name}/test.tsv."
    assert extra.endswith("not used: extra.tsv.")


def test_a_tokenizer_keeps_its_padding_side(tmp_path, causal):
    tokenizer = transformers.AutoTokenizer.from_pretrained(causal.tokenizer, padding_side="left")
    tokenizer.save_pretrained(tmp_path / "left")
    path = write_table(tmp_path / "a.csv", ["text"], QUERIES)
    data = load(path, replace(causal, tokenizer=str(tmp_path / "left")))
    assert data.test.batch([0]).inputs["attention_mask"].tolist() == [[1] * 3 + [0] * 5]
    assert json.loads(data.preprocessing_files["tokenizer_config.json"])["padding_side"] == "left"


@pytest.mark.parametrize(("own_pad", "pads"), [(None, False), (1, False), (1, True)])
def test_padding_does_not_change_a_decoders_classes(tmp_path, own_pad, pads):
    config = transformers.GPT2Config(
        vocab_size=len(REVIEW_WORDS), n_embd=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    config.pad_token_id, config.num_labels = own_pad, 3
    model = transformers.GPT2ForSequenceClassification(config).eval()
    model.save_pretrained(folder := save_tokenizer(tmp_path / "model", pads))
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(folder), dict(reviews(100))
    alone = [model(torch.tensor([tokenizer(text).input_ids])).logits.argmax() for text in texts]
    path = write_table(tmp_path / "a.csv", ("text", "label"), texts, map(int, alone))
    assert automl.evaluate(str(folder), str(path))["score"] == 1


def test_inspect_shows_a_text_as_the_model_gets_it(tmp_path):
    folder = str(save_classifier(tmp_path / "model"))
    path = write_table(
        tmp_path / "a.csv", ("text", "mood"), ["a zany film"] * 30, ["positive"] * 30
    )
    sample = automl.inspect(folder, str(path), compress=["bits"], budget={"bits": 8})["sample"]
    shown = [sample[key] for key in ("text", "label", "class", "label_origin")]
    assert shown == ["a [UNK] film", 1, "POSITIVE", "column 'mood'"]


def test_an_embedding_model_gets_the_letter_case_that_it_asks_for(tmp_path):
    folder = save_embedder(tmp_path / "model")
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    (tmp_path / "a.txt").write_text("A Fine CAFÉ\n" * 30, "utf-8")
    task = gather_inputs(str(folder), str(tmp_path / "a.txt"), {}, ()).load()
    assert first_sample(task.data)["text"] == "a fine café"


def test_a_corpus_is_read_and_not_the_judgements_beside_it(tmp_path, encoder):
    write_rows(tmp_path / "corpus.jsonl", [{"text": text} for text in PASSAGES])
    (tmp_path / "qrels").mkdir()
    write_table(tmp_path / "qrels" / "test.csv", ("query-id", "corpus-id"), range(30), range(30))
    data = load(tmp_path, encoder)
    assert sorted(all_words(data)) == sorted(map(str.split, PASSAGES))
    assert data.notes[0].endswith("not used: qrels/test.csv.")
