"""A transformers tokenizer as the vocabulary of a GGUF file.

llama.cpp does not read a tokenizer's rules for splitting text: a file names one of the sets of
rules that it has built in. The right one is found by trying each on texts that tell them apart.
"""

import json
import re
import subprocess
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from automl.errors import InputError
from automl.export.gguf.file import Keys, keys_of, write_header
from automl.export.gguf.generation import name_of, sampling_settings, stop_settings, stop_tokens
from automl.methods.gguf.ggml import gguf_package, llama_program

_SPLITTERS = {
    "gpt-4o": r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i",
    "tekken": r"\p{Lu}",
    "llama-bpe": r"\p{N}{1,3}",
    "dbrx": r"\p{N}{1,3}",
    "qwen2": r"\p{L}+|\p{N}|",
    "smollm": "Digits",
    "gpt-2": "ByteLevel",
    "falcon3": "Punctuation",
    "deepseek-v3": "一-龥",
    "deepseek-llm": "一-龥",
}
"""Each with a part of the rules that it stands for, which decides only what is tried first."""
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_STOP_LINE = re.compile(rb"EOG token += (\d+)")
_STRIPPING_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
"""For a model of such a name, llama.cpp drops the spaces that follow a special token."""
_SAMPLED_TOKENS = 1000
TRIAL_TEXT = (
    "Hello there: it's 1234567 or  89, DON'T they'LL say?\n\nThe McDonald iPhone (2024) costs "
    "$1,000.50...\n\n\tdef camelCase(x_1):\n        return   x_1/2 # a/b\r\n\n  7 naïve café, "
    "привет, 你好!\n/usr .com -dash   end"
)
_CHAT = (
    ("system", "You answer briefly."),
    ("user", "How much is 12 + 30?"),
    ("assistant", "It's 42.\n\nAnything else?"),
    ("user", "the same in words"),
)


@dataclass(frozen=True)
class Vocabulary:
    """A file's entries for its tokenizer, its name and generating text."""

    entries: Keys
    size: int
    """The bytes that they take."""
    warnings: tuple[str, ...] = ()


class _Reading(NamedTuple):
    """Where llama.cpp's ids differ from the tokenizer's, the worst first."""

    is_unusable: bool
    in_chats: bool = True
    in_rare_words: bool = True
    at_the_start: bool = True


def vocabulary_of(tokenizer: Any, model: Any, given: Keys | None = None) -> Vocabulary:
    """Raises InputError unless llama.cpp gives the tokenizer's own ids with it.

    `given` are the entries of a user's file, which are added to and not changed.
    """
    size = getattr(model.config, "text_config", model.config).vocab_size
    stops, name = stop_tokens(tokenizer, model, size), name_of(model)
    shared = keys_of({"name": name, **sampling_settings(model), **_chat_template(tokenizer)})
    options = [given] if given else _options(tokenizer, model, size, name)
    with TemporaryDirectory(prefix="automl-") as folder:
        path = Path(folder, "vocabulary.gguf")
        reading, keys = _best(tokenizer, (shared | each for each in options), path)
        # A key takes the place of a token that llama.cpp would have guessed for it.
        while (lost := _not_stopped_at(stops, keys, path)) and (more := stop_settings(lost, keys)):
            keys |= keys_of(more)
        vocabulary = Vocabulary(keys, 0, tuple(_warnings(tokenizer, reading, lost)))
        _write_alone(vocabulary, path)
        return replace(vocabulary, size=path.stat().st_size)


def _warnings(tokenizer: Any, reading: _Reading, lost_stops: list[int]) -> Iterator[str]:
    if reading.in_chats:
        yield (
            "llama.cpp has no rule that gives a chat this tokenizer's very tokens: they differ in "
            "the spaces beside special tokens. For the exact ones, send llama.cpp ids."
        )
    if lost_stops:
        yield (
            "A GGUF file has room for no more stop tokens, so llama.cpp will not stop at "
            f"{', '.join(tokenizer.convert_ids_to_tokens(lost_stops))}. Give it those as `stop`."
        )


def _best(tokenizer: Any, options: Iterable[Keys], path: Path) -> tuple[_Reading, Keys]:
    best, chosen = _Reading(is_unusable=True), dict[str, Any]()
    chat, rare = _chat(tokenizer), _rare_words(tokenizer)
    for keys in options:
        write_header(path, keys)
        if (reading := _reading(tokenizer, path, chat, rare)) < best:
            best, chosen = reading, keys
        if not any(best):
            break
    if best.is_unusable:
        raise InputError(
            "llama.cpp would split text into other tokens than this model's tokenizer does, so a "
            "GGUF file would get the wrong inputs. Use another of export.formats, such as hf."
        )
    return best, chosen


def _reading(tokenizer: Any, path: Path, chat: str | None, rare: str) -> _Reading:
    # A tokenizer may put a space before a text, and none after a special token. llama.cpp does
    # both or neither, and a chat matters more.
    expected = tokenizer(TRIAL_TEXT).input_ids
    start = next((s for s in ("", " ") if llama_ids(path, s + TRIAL_TEXT) == expected), None)
    if start is None:
        return _Reading(is_unusable=True)
    own, theirs = (tokenizer(chat).input_ids, llama_ids(path, chat) or []) if chat else ([], [])
    added = tokenizer.added_tokens_decoder
    marks = [[n for n in ids if n in added and added[n].special] for ids in (own, theirs)]
    in_rare_words = llama_ids(path, start + rare) != tokenizer(rare, verbose=False).input_ids
    return _Reading(marks[0] != marks[1], own != theirs, in_rare_words, bool(start))


def _chat(tokenizer: Any) -> str | None:
    """A conversation as the model is trained on it."""
    messages = [{"role": role, "content": content} for role, content in _CHAT]
    for turns in (messages, messages[1:]) if tokenizer.chat_template else ():
        with suppress(Exception):  # A template raises what it likes, as for a system's turn.
            return str(
                tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            )
    return None


def _rare_words(tokenizer: Any) -> str:
    """Tokens of all kinds, and every number: two rules may differ only in a few of them."""
    added = tokenizer.added_tokens_decoder
    words = tokenizer.backend_tokenizer.decode_batch(
        [[number] for number in range(len(tokenizer)) if number not in added]
    )
    numbers = [each for each in words if each[1:].isnumeric()]
    chosen = (*numbers[:_SAMPLED_TOKENS], *words[:: len(words) // _SAMPLED_TOKENS + 1])
    text = "a " + " ".join(each for each in chosen if each.isprintable() and "\ufffd" not in each)
    return unicodedata.normalize("NFC", text)  # A tokenizer may do so, and llama.cpp does not.


def _not_stopped_at(stops: list[int], keys: Keys, path: Path) -> list[int]:
    """llama.cpp knows many stop tokens by their text, and says which."""
    write_header(path, keys)
    known = set(map(int, _STOP_LINE.findall(_tokenize(path, "a").stderr)))
    return [each for each in stops if each not in known]


def _options(tokenizer: Any, model: Any, size: int, name: str) -> Iterator[Keys]:
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    if (kind := described["model"]["type"]) != "BPE":
        raise InputError(
            f"The gguf format needs a BPE tokenizer, and this model's is {kind}. Give a file from "
            "llama.cpp's converter as export.float_gguf."
        )
    tokens = _tokens(tokenizer, size, described["model"])
    settings = tokens | _special_tokens(tokenizer, model, size)
    names = [_STRIPPING_NAME.sub(r"\1 \2", name)]
    if any(each.rstrip for each in tokenizer.added_tokens_decoder.values()):
        stripping = name if _STRIPPING_NAME.search(name) else f"{name} (Phi-3)"
        names = [stripping, *names] if described["model"].get("byte_fallback") else names
    for rules in _rules(described, tokens["token_list"]):
        yield from (keys_of(settings | rules | {"name": each}) for each in names)


def _tokens(tokenizer: Any, size: int, described: dict[str, Any]) -> dict[str, Any]:
    kinds, added = gguf_package().TokenType, tokenizer.added_tokens_decoder
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    has_bytes, unknown = described.get("byte_fallback"), tokenizer.unk_token_id

    def kind_of(number: int) -> Any:
        if number not in known:  # An embedding often has spare rows.
            return kinds.UNUSED
        if has_bytes and number == unknown:
            return kinds.UNKNOWN
        if has_bytes and _BYTE_TOKEN.fullmatch(known[number]):
            return kinds.BYTE
        # Gemma adds runs of spaces, and llama.cpp prints only a normal token's ▁ as a space.
        if number not in added or (has_bytes and not known[number].strip("▁")):
            return kinds.NORMAL
        return kinds.CONTROL if added[number].special else kinds.USER_DEFINED

    return {
        "token_list": [known.get(number, f"[PAD{number}]") for number in range(size)],
        "token_types": [int(kind_of(number)) for number in range(size)],
    }


def _special_tokens(tokenizer: Any, model: Any, size: int) -> dict[str, Any]:
    numbers = {name: getattr(tokenizer, name) for name in ("unk_token_id", "pad_token_id")}
    numbers["eos_token_id"] = end = next(iter(stop_tokens(tokenizer, model, size)), None)
    # Without one, llama.cpp would take some ordinary token for the start of a text.
    starts = (tokenizer.bos_token_id, getattr(model.generation_config, "bos_token_id", None), end)
    numbers["bos_token_id"] = next((each for each in starts if each is not None), None)
    marked = tokenizer("a").input_ids
    return {name: each for name, each in numbers.items() if each is not None and each < size} | {
        "add_bos_token": marked[0] == tokenizer.bos_token_id,
        "add_eos_token": marked[-1] == tokenizer.eos_token_id,
    }


def _chat_template(tokenizer: Any) -> dict[str, Any]:
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": each} for name, each in template.items()]
    return {"chat_template": template} if template else {}


def _rules(described: dict[str, Any], tokens: list[str]) -> Iterator[dict[str, Any]]:
    """The ways in which llama.cpp might split and merge as the tokenizer does."""
    model, own = described["model"], json.dumps(described["pre_tokenizer"], ensure_ascii=False)
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    if not model.get("byte_fallback"):
        joined, own = [" ".join(pair) for pair in merges], own.replace("\\\\", "\\")
        for name in sorted(_SPLITTERS, key=lambda each: _SPLITTERS[each] not in own):
            yield {"tokenizer_model": "gpt2", "tokenizer_pre": name, "token_merges": joined}
        return
    # SentencePiece makes the piece with the highest score first, as BPE makes the earliest merge.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    for prefix in (True, False):
        yield {"tokenizer_model": "llama", "token_scores": scores, "add_space_prefix": prefix}


def _write_alone(vocabulary: Vocabulary, path: Path) -> None:
    write_header(path, vocabulary.entries)


def llama_ids(path: Path, text: str) -> list[int] | None:
    """The ids that llama.cpp gives the text with a file's vocabulary; None if it cannot."""
    done = _tokenize(path, text)
    return None if done.returncode else list(json.loads(done.stdout.splitlines()[-1]))


def _tokenize(path: Path, text: str) -> subprocess.CompletedProcess[bytes]:
    options = ["--model", str(path), "--stdin", "--ids", "--no-escape"]
    command = [str(llama_program("llama-tokenize")), *options]
    return subprocess.run(command, input=text.encode(), capture_output=True)
