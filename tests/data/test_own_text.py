"""A language model writes its own data, alone or beside a user's."""

import io
import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers
from rich.console import Console
from tiny_hf import save_classifier, write_reviews

import automl
from automl.api.arguments import gather_inputs
from automl.commands.own_text import planned_texts
from automl.data.openings import CHATS, Openings, Script, written_openings
from automl.data.own_text import GIVEN, SPLITS
from automl.errors import InputError
from automl.models.generating import Decoding, drawn_tokens, write_texts
from automl.reporting.terminal import print_result
from automl.runs.folder import read_result
from automl.runs.migrations import upgraded_job
from automl.runs.storage.locations import cache_folder, open_store
from automl.runs.storage.store import MemoryStore
from tests.export.tiny_decoders import save_decoder, text

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("decoder")).parent


@pytest.fixture
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "model")


def inputs_of(folder, source=None, **settings):
    data = {"source": source and str(folder / source), "length": 24} | settings
    return gather_inputs(str(folder / "model"), data, {"effort": "quick"}, ())


def ids_of(split):
    return split.batch(range(len(split))).inputs["input_ids"]


def test_a_model_alone_gives_three_splits_that_share_no_text(folder):
    data = gather_inputs(str(folder / "model"), None, {"effort": "quick"}, ["data.length=48"])
    data = data.load().data
    rows = [tuple(row) for name in SPLITS for row in ids_of(getattr(data, name)).tolist()]
    assert len(set(rows)) == len(rows) == 96
    assert {len(row) for row in rows} == {48}
    assert set(data.test_kinds[:4]) == {"prose", "code", "other languages", CHATS}
    for kind, row in zip(data.test_kinds, ids_of(data.test), strict=True):
        assert data.tokenizer.decode(row).startswith("<s>") == (kind == CHATS)


def test_every_split_has_openings_of_its_own(tokenizer):
    for kind, texts in written_openings().items():
        each = [Openings(tokenizer, [], name, 1024, [0]) for name in SPLITS]
        found = [{tuple(own.first(kind, {})) for _ in texts} for own in each]
        assert min(map(len, found)) >= 2
        assert sum(map(len, found)) == len(set.union(*found)) == len(texts)


def test_a_chat_is_what_the_template_makes_of_its_turns(tokenizer):
    tokenizer.chat_template += "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    script = Script(Openings(tokenizer, [], "train", 1024, [0]), CHATS)
    word, ids = tokenizer.convert_tokens_to_ids("Z"), []
    while ids.count(word) < 3 or ids[-1] != word or ids[-2] != word:
        ids.append(script(tokenizer.eos_token_id if ids[-2:] == [word, word] else word))
    turns = [each.split(": ", 1) for each in tokenizer.decode(ids)[3:].split("</s><s>")]
    assert [role for role, _ in turns] == ["user", "assistant"] * 2
    assert turns[1][1] == turns[3][1] == "ZZ"
    assert turns[0][1] in written_openings()[CHATS]


def test_a_base_model_gets_no_conversations(tokenizer):
    tokenizer.chat_template = None
    kinds = Openings(tokenizer, [], "test", 64, [0]).kinds(8)
    assert set(kinds) == {"prose", "code", "other languages"}


def test_the_text_is_repeatable_and_follows_the_seed(folder):
    first = inputs_of(folder).load().data
    shutil.rmtree(cache_folder() / "text")
    assert inputs_of(folder).load().data.fingerprint == first.fingerprint
    assert not torch.equal(ids_of(inputs_of(folder, seed=1).load().data.test), ids_of(first.test))


def test_stored_text_is_not_written_again(folder):
    """A run's text outranks the cache's, as another processor would have written another."""
    shutil.rmtree(cache_folder() / "text", ignore_errors=True)
    [(name, content)] = inputs_of(folder).load().data.kept_files.items()
    [cached] = (cache_folder() / "text").iterdir()
    cached.write_bytes(content[:-4] + (300).to_bytes(4, "little"))
    assert ids_of(inputs_of(folder).load().data.test)[-1, -1] == 300
    (run := MemoryStore()).write(name, content[:-4] + (301).to_bytes(4, "little"))
    assert ids_of(replace(inputs_of(folder), run=run).load().data.test)[-1, -1] == 301
    cached.write_bytes(b"damaged")
    assert inputs_of(folder).load().data.kept_files == {name: content}


@pytest.mark.parametrize(("setting", "share"), [("auto", 0.5), (0.25, 0.25)])
def test_given_text_is_mixed_with_the_models_own(folder, setting, share):
    given = inputs_of(folder, "text.txt", own_text=0).load().data
    mixed = inputs_of(folder, "text.txt", own_text=setting).load().data
    assert not given.test_kinds
    for name in ("calibration", "reward", "test", "train"):
        known = set(map(tuple, ids_of(getattr(given, name)).tolist()))
        rows = list(map(tuple, ids_of(getattr(mixed, name)).tolist()))
        assert known <= set(rows)
        is_given = [row in known for row in rows]
        assert is_given[:8].count(False) == 8 * share
    assert is_given.count(False) / len(rows) == pytest.approx(share, abs=0.01)
    assert Counter(mixed.test_kinds)[GIVEN] == len(given.test)


def test_own_text_fits_among_padded_chats_and_makes_up_for_few(folder):
    chats = ([{"role": "user", "content": text(3 + 5 * n, n)}] for n in range(20))
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    data = inputs_of(folder, "chats.jsonl", length=320).load().data
    batch = data.test.batch(range(len(data.test)))
    is_own = torch.tensor([kind != GIVEN for kind in data.test_kinds])
    real = batch.inputs["attention_mask"].bool()
    assert (len(batch), int(is_own.sum())) == (24, 20)
    assert real[is_own].sum(1).unique().tolist() == [256]
    assert torch.equal(batch.target, batch.inputs["input_ids"].where(real, -100))


@pytest.mark.slow
@pytest.mark.parametrize("source", [None, "text.txt"])
def test_the_report_has_each_kind_of_text_and_the_speed_of_generating(folder, tmp_path, source):
    data = source and str(folder / source)
    overrides = ["data.length=32", "workers.count=0", "compress=bits", "task.allow_chance=true"]
    options = {"size": "50%", "effort": "quick", "overrides": overrides, "progress": False}
    automl.compress(folder / "model", data, out=tmp_path, **options)
    result = read_result(open_store(tmp_path))
    kinds = {each.kind: each for each in result.text_kinds}
    assert kinds.keys() == {"prose", "code", "other languages", CHATS, *[GIVEN] * bool(source)}
    tokens = sum(each.tokens for each in kinds.values())
    assert tokens == 32 * result.samples["test"]
    for figure in ("divergence", "agreement"):
        mean = sum(each.tokens * getattr(each, figure) for each in kinds.values()) / tokens
        assert mean == pytest.approx(getattr(result.best, figure), rel=1e-3)
    assert len({each.divergence for each in kinds.values()}) == len(kinds)
    [speed] = result.generation_speeds
    print_result(console := Console(file=io.StringIO()), result)
    for page in (console.file.getvalue(), (tmp_path / "report.html").read_text("utf-8")):
        assert f"{speed.best:,.1f}" in page
        assert f"{kinds['code'].agreement:.1%}" in page
    if source is None:  # It goes on with its own text, though this machine would now give another.
        [kept] = tmp_path.glob("work/text-*")
        (cache_folder() / "text" / kept.name).write_bytes(kept.read_bytes()[:-8] + bytes(8))
        (tmp_path / "result.json").unlink()
        automl.resume(tmp_path, progress=False)
        assert read_result(open_store(tmp_path)).text_kinds == result.text_kinds


def test_an_earlier_releases_job_gets_no_own_text():
    assert upgraded_job({"format": 2, "data": {"source": "a.txt"}})["data"]["own_text"] == 0


def test_other_models_still_need_data(tmp_path, folder):
    model = save_classifier(tmp_path / "classifier")
    with pytest.raises(InputError, match="Give some of the model's inputs"):
        automl.compress(model, progress=False)
    data = {"source": str(write_reviews(tmp_path / "a.tsv", 40)), "own_text": 0.5}
    with pytest.raises(InputError, match="own_text is for a language model"):
        gather_inputs(model, data, {}, ()).load()
    with pytest.raises(InputError, match="has no text"):
        inputs_of(folder, own_text=0).load()


def test_the_amount_follows_the_model_and_the_effort(folder):
    job = inputs_of(folder).job
    quick, standard = (planned_texts(job, e, 135_000_000, 256) for e in ("quick", "standard"))
    large = planned_texts(job, "quick", 1_700_000_000, 256)
    assert standard["train"] > quick["train"] > large["train"] >= 40
    assert min(large.values()) >= 8


def test_tokens_are_drawn_as_often_as_they_are_likely():
    logits = torch.full((700,), -torch.inf)
    logits[[0, 255, 256, 699]] = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    chances = torch.rand(4000, 2, dtype=torch.float64)
    chances[0] = 0
    tokens, counts = drawn_tokens(logits.expand(4000, -1), chances).unique(return_counts=True)
    assert tokens.tolist() == [0, 255, 256, 699]
    assert (counts / 4000).tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)


_SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_HEADS = {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": _HEADS,
    "gemma3_text": _HEADS | _WINDOW | {"head_dim": 8},
    "lfm2": _HEADS | {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_decoding_gives_the_logits_of_a_whole_pass(family):
    config = transformers.AutoConfig.for_model(family, **_SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids, decode = torch.randint(3, 64, (3, 10)), Decoding(model, room=10)
    logits = torch.stack([decode(tokens) for tokens in ids.T], 1)
    torch.testing.assert_close(logits, model(ids).logits, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_a_sure_model_writes_its_likeliest_tokens_and_is_left_as_it_was():
    config = transformers.LlamaConfig(**_SIZES, **_HEADS)
    model = transformers.LlamaForCausalLM(config).eval()
    model.lm_head.weight *= 100
    firsts = [iter([first]) for first in range(12)]
    scripts = [lambda drawn, first=first: next(first, drawn) for first in firsts]
    ids = write_texts(model, scripts, 12, 64, 0, CPU, lambda done, total: None).long()
    assert ids[:, 0].tolist() == list(range(12))
    assert (model(ids).logits.argmax(2)[:, :-1] == ids[:, 1:]).float().mean() > 0.9
    assert model.dtype == torch.float32
