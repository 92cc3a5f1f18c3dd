"""A GGUF file's tokenizer, stop tokens, name and sampling, as llama.cpp reads them."""

import json
import re
import shutil
import subprocess

import pytest
import transformers
from tiny_decoders import byte_level, sentence_piece
from tokenizers import AddedToken

from automl.export.gguf.file import write_header
from automl.export.gguf.vocabulary import llama_ids, vocabulary_of
from automl.methods.gguf.ggml import llama_library

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
CHAT = [{"role": "user", "content": "a film"}, {"role": "assistant", "content": "dull"}]
TEMPLATE = "{% for m in messages %}<|turn|>\n{{ m.content }}<|over|>\n{% endfor %}"


def header(tmp_path, tokenizer, name="maker/tiny-chat", **generation):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    config.name_or_path = name
    model = transformers.LlamaForCausalLM(config)
    vars(model.generation_config).update({"eos_token_id": None} | generation)
    vocabulary = vocabulary_of(tokenizer, model)
    write_header(tmp_path / "header.gguf", vocabulary.entries)
    return vocabulary, tmp_path / "header.gguf"


def parts(inner):
    model = json.loads(inner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


@needs_llama_cpp
@pytest.mark.parametrize("strips", [False, True], ids=["as Mistral", "as Phi-3"])
def test_a_chat_gets_the_ids_that_the_model_was_trained_on(tmp_path, strips):
    tokenizer = transformers.LlamaTokenizer(**parts(sentence_piece()), legacy=False)
    marks = [AddedToken(each, rstrip=strips, special=True) for each in ("<|turn|>", "<|over|>")]
    tokenizer.add_tokens([*marks, "<|endoftext|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    vocabulary, path = header(tmp_path, tokenizer, "tiny" if strips else "not-phi-3")
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert (llama_ids(path, chat), vocabulary.warnings) == (tokenizer(chat).input_ids, ())


@needs_llama_cpp
def test_rules_that_differ_in_one_rare_number_are_told_apart(tmp_path):
    ten = "\uff11\uff10"  # In full width, which Qwen2 has a token for, and never makes.
    own = parts(byte_level(r"\p{N}|[^\p{N}]+", extra=f"{ten} " * 500))
    plain = transformers.Qwen2Tokenizer(**own)
    one, zero = plain.tokenize(ten)
    own["vocab"][one + zero] = len(own["vocab"])
    tokenizer = transformers.Qwen2Tokenizer(own["vocab"], [*own["merges"], (one, zero)])
    path = header(tmp_path, tokenizer)[1]
    assert llama_ids(path, f"{ten}月") == tokenizer(f"{ten}月").input_ids


@needs_llama_cpp
def test_the_name_the_sampling_and_every_stop_token_with_room_are_kept(tmp_path):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level(), eos_token="</s>"
    )
    ends = ["<|im_end|>", *(f"<|stop{number}|>" for number in range(6))]
    tokenizer.add_tokens(ends, special_tokens=True)
    sampling = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}
    numbers = tokenizer.convert_tokens_to_ids(ends)
    vocabulary, path = header(tmp_path, tokenizer, eos_token_id=numbers, **sampling)
    done = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True)
    stops = re.findall(r"EOG token += \d+ '(.*)'", done.stderr.decode(errors="replace"))
    assert set(stops) == {"</s>", *ends[:-1]}
    assert "will not stop at <|stop5|>." in vocabulary.warnings[0]
    general = {k: v.value for k, v in vocabulary.entries.items() if k.startswith("general.")}
    assert general == {
        "general.name": "tiny-chat",
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.25,
    }


@pytest.mark.parametrize(
    "files",
    [
        ("Cellar/llama/bin/llama-quantize", "Cellar/ggml/lib/libggml-base.dylib"),
        ("release/llama-quantize", "release/libggml-base.so.0"),
    ],
    ids=["Homebrew", "release"],
)
def test_the_libraries_are_found_behind_a_linked_program(tmp_path, monkeypatch, files):
    for name, place in zip(files, ("bin", "lib"), strict=True):
        real = tmp_path / name
        for folder in (real.parent, tmp_path / place):
            folder.mkdir(parents=True, exist_ok=True)
        real.touch(0o755)
        if place == "bin" or "Cellar" in name:
            (tmp_path / place / real.name).symlink_to(f"../{name}")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert llama_library("ggml-base").resolve() == tmp_path / files[1]
