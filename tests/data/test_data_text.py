"""Plain text, JSON Lines and conversations."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tiny_hf import reviews, save_language_model, write_reviews

import automl
from automl.config.inputs import DataSettings
from automl.config.schema import SampleSettings
from automl.data import sequences, spool, text_files
from automl.data.loading import load_data
from automl.errors import InputError
from automl.models.conventions import Conventions

END, START = "</s>", "<s>"
WORDS = [f"w{number}" for number in range(3000)]
TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('the user must begin') }}"
    "{% endif %}<s>{% for m in messages %} {{ m.role }} {{ m.content }} </s>{% endfor %}"
)
CHAT = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
WRITTEN_CHAT = [START, "user", "w1", "w2", END, "assistant", "w3", END]
VOCABULARY = [END, START, "[UNK]", "user", "assistant", "café", *WORDS]


def language_model(folder, starts=False, template=None):
    numbers = {word: number for number, word in enumerate(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if starts:
        processing = tokenizers.processors.TemplateProcessing
        inner.post_processor = processing(f"{START} $A", special_tokens=[(START, 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=END, bos_token=START, chat_template=template
    ).save_pretrained(folder)
    return Conventions(tokenizer=str(folder), predicts_next_token=True)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("instruct"), True, TEMPLATE)


def load(source, model, **settings):
    return load_data(DataSettings(source=str(source), **settings), SampleSettings(), model)


def words_in(split):
    """Each sample's words without padding, in the order of the file."""
    batch = split.batch(np.argsort(split.rows))
    rows = zip(batch.inputs["input_ids"], batch.inputs["attention_mask"], strict=True)
    return [[VOCABULARY[n] for n in ids[mask.bool()]] for ids, mask in rows]


def all_words(data):
    return [row for split in (data.train, data.reward, data.test) for row in words_in(split)]


def write_lines(path, words, each=7):
    lines = (" ".join(words[start : start + each]) for start in range(0, len(words), each))
    path.write_text("\n".join(lines))
    return path


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_a_single_file_gives_full_sequences_that_no_two_splits_share(tmp_path, plain, monkeypatch):
    monkeypatch.setattr(text_files, "_PIECE", 100)
    monkeypatch.setattr(sequences, "_BYTES_AT_ONCE", 1000)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 2000)
    data = load(write_lines(tmp_path / "book.txt", WORDS), plain)
    assert data.preprocessing["length"] == 64  # 256 would leave 11 sequences.
    assert sorted(all_words(data)) == sorted(WORDS[n : n + 64] for n in range(0, 46 * 64, 64))
    batch = pickle.loads(pickle.dumps(data.test)).batch([0, 1])
    assert torch.equal(batch.target, batch.inputs["input_ids"])


def test_a_folder_names_its_splits_and_every_sequence_has_the_start_token(tmp_path, instruct):
    (tmp_path / "wiki").mkdir()
    write_lines(tmp_path / "wiki" / "wiki.train.txt", WORDS * 4)
    write_lines(tmp_path / "wiki" / "test.txt", WORDS[::-1])
    (tmp_path / "README.txt").write_text("w1")
    expected = [[START, *WORDS[::-1][n : n + 255]] for n in range(0, 11 * 255, 255)]
    assert words_in(load(tmp_path, instruct).test) == expected
    assert load(tmp_path, replace(instruct, longest=32)).preprocessing["length"] == 32


def test_documents_are_joined_by_the_end_token(tmp_path, plain):
    texts = [" ".join(WORDS[n : n + 4]) for n in range(0, 400, 4)]
    rows = [{"id": n, "text": text, "meta": {}} for n, text in enumerate(texts)]
    (tmp_path / "files").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / "files" / f"{number:03}.txt").write_text(text)
    (tmp_path / "a.csv").write_text("\n".join(["text", *texts]))
    data = load(write_rows(tmp_path / "a.jsonl", rows), plain, length=10)
    assert [*WORDS[:4], END, *WORDS[4:8], END] in all_words(data)
    assert load(tmp_path / "files", plain, length=10).fingerprint == data.fingerprint
    assert load(tmp_path / "a.csv", plain, length=10, pack=True).fingerprint == data.fingerprint
    unpacked = all_words(load(tmp_path / "a.jsonl", plain, pack=False))
    assert sorted(unpacked) == sorted(text.split() for text in texts)


def test_a_large_corpus_is_sampled_from_all_over(tmp_path, plain, monkeypatch, caplog):
    monkeypatch.setattr(text_files, "_PIECE", 200)
    monkeypatch.setattr(sequences, "MAX_TEXT_BYTES", 4000)
    data = load(write_lines(tmp_path / "a.txt", WORDS), plain)
    used = [int(word[1:]) for row in all_words(data) for word in row if word != END]
    assert 400 < len(used) == len(set(used)) < 800
    assert max(used) > 2700
    assert "one part in 5" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_line_ends_change_nothing(tmp_path, plain, encoding):
    text = "café w1 w2\n" * 100
    for name, content in (("a.txt", text), ("a.jsonl", '{"text": "café w1"}\n\n' * 100)):
        (tmp_path / name).write_text(content, "utf-8")
        expected = load(tmp_path / name, plain).fingerprint
        (tmp_path / name).write_text(content, encoding, newline="\r\n")
        assert load(tmp_path / name, plain).fingerprint == expected


def test_what_was_a_table_stays_one(tmp_path, plain):
    labelled = "".join(f"w{n} w{n + 1}\t{n % 2}\n" for n in range(50))
    (tmp_path / "a.txt").write_text(labelled)
    (tmp_path / "a.tsv").write_text(labelled)
    expected = load(tmp_path / "a.tsv", plain).fingerprint
    assert load(tmp_path / "a.txt", plain).fingerprint == expected
    write_lines(tmp_path / "train.txt", WORDS)
    assert load(tmp_path, plain).fingerprint == expected


def test_without_packing_each_line_is_a_sample(tmp_path, plain):
    settings = DataSettings(source=str(write_lines(tmp_path / "a.txt", WORDS[:140])), pack=False)
    lines = all_words(load_data(settings, SampleSettings(), plain))
    assert sorted(lines) == sorted(WORDS[n : n + 7] for n in range(0, 140, 7))


def test_json_lines_give_a_classifier_what_a_table_does(tmp_path, plain):
    model = replace(plain, predicts_next_token=False, classes=["NEGATIVE", "POSITIVE"])
    rows = [{"Sentence": text, "label": model.classes[n].lower()} for text, n in reviews(40)]
    expected = load(write_reviews(tmp_path / "a.tsv", 40), model).fingerprint
    assert load(write_rows(tmp_path / "a.jsonl", rows), model).fingerprint == expected
    del rows[30]["label"]
    with pytest.raises(InputError, match=r"a\.jsonl, line 31 has no label"):
        load(write_rows(tmp_path / "a.jsonl", rows), model)
    with pytest.raises(InputError, match="line 1: meta is no single label"):
        load(write_rows(tmp_path / "a.jsonl", [{"text": "w1", "meta": {}}]), model)
    with pytest.raises(InputError, match=r"data\.pack is for"):
        load(tmp_path / "a.tsv", model, pack=True)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "w9", "messages": CHAT}, {}),
        ({"prompt": "w1 w2", "completion": "w3"}, {}),
        ({"prompt": CHAT[:1], "completion": [CHAT[1] | {"role": "Assistant"}]}, {}),
        ({"messages": [CHAT[0], CHAT[1] | {"content": [{"type": "text", "text": "w3"}]}]}, {}),
        ({"chosen": CHAT, "rejected": CHAT[:1]}, {"columns": ["chosen"]}),
    ],
)
def test_conversations_go_through_the_chat_template(tmp_path, instruct, row, settings):
    data = load(write_rows(tmp_path / "a.jsonl", [row] * 20), instruct, length=12, **settings)
    assert all_words(data) == [WRITTEN_CHAT] * 20
    assert data.test.batch([0]).target[0, 8:].tolist() == [-100] * 4
    assert data.preprocessing_files["chat_template.jinja"] == TEMPLATE.encode()


def test_a_base_model_is_told_how_to_read_prompts_as_plain_text(tmp_path, plain):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "w1 w2", "completion": "w3"}] * 40)
    with pytest.raises(InputError, match=r"no chat template.*columns=\[prompt, completion\]"):
        load(path, plain)
    data = load(path, plain, columns=["prompt", "completion"], length=4)
    assert all_words(data)[0] == ["w1", "w2", "w3", END]


@pytest.mark.parametrize(
    ("first", "third", "message"),
    [
        ({"text": "w1"}, '{"text": "w1"', r"line 3 is not JSON \(Expecting .* column 14"),
        ({"text": "w1"}, "[" * 10**5, "line 3 is not JSON"),
        ({"text": "w1"}, '"w1"', "line 3 holds no object"),
        ({"text": "w1"}, '{"txet": "w1"}', "line 3 has no field 'text'"),
        ({"text": "w1"}, '{"text": 12}', "line 3: text holds 12, which is no text"),
        ({"text": "w1"}, "\0", "line 3 is not text"),
        ({"text": "w1"}, r'{"text": "\ud83d"}', "holds 4 tokens, too few"),
        ({"messages": CHAT}, '{"messages": "w1"}', "line 3: messages must be a list"),
        ({"messages": CHAT}, '{"messages": [{"from": "gpt"}]}', "line 3, message 1 has no role"),
        ({"messages": CHAT}, '{"messages": [{"role": "Bot"}]}', "has the role 'bot'"),
        ({"messages": CHAT}, '{"messages": [{"role": "user"}]}', "message 1 has no text"),
        ({"messages": CHAT}, json.dumps({"messages": CHAT[1:]}), "line 3: .*the user must begin"),
    ],
    ids=range(12),
)
def test_mistakes_in_json_lines_are_named(tmp_path, instruct, first, third, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(first)}\n\n{third}\n")
    with pytest.raises(InputError, match=rf"a\.jsonl.*{message}"):
        load(tmp_path / "a.jsonl", instruct)


def test_a_folder_with_a_split_in_two_forms_is_refused(tmp_path, plain):
    write_lines(tmp_path / "train.txt", WORDS)
    write_rows(tmp_path / "train.jsonl", [{"text": "w1"}])
    with pytest.raises(InputError, match=r"holds train\.jsonl and train\.txt"):
        load(tmp_path, plain)


@pytest.mark.slow
def test_a_result_keeps_its_chat_templates_and_can_be_compressed_again(tmp_path):
    folder = save_language_model(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    templates = {"default": "{% for m in messages %}{{ m.content }} {% endfor %}", "rag": "rag"}
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": text, "completion": "the plot"} for text, _ in reviews(60)]
    job = {
        "data": str(write_rows(tmp_path / "a.jsonl", rows)),
        "budget": {"flops": 0.8},
        "finetune": {"steps": 2, "batch_size": 8},
        "export": {"formats": []},
    }
    automl.apply(str(folder), "uniform", out=tmp_path / "run", progress=False, **job)
    saved = tmp_path / "run" / "model"
    assert transformers.AutoTokenizer.from_pretrained(saved).chat_template == templates
    automl.apply(str(saved), "uniform", out=tmp_path / "again", progress=False, **job)
