"""Text through a tokenizer, padded to one length so that every batch costs the same."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from automl.config.inputs import DataSettings, split_library
from automl.data.batch import Batch
from automl.data.records import Records
from automl.data.splits import spread_rows
from automl.errors import InputError
from automl.models.conventions import Conventions
from automl.models.huggingface import quiet_transformers
from automl.models.user_code import blamed_on_input

TOKENIZER_FILE = "tokenizer_config.json"
_LONGEST_DEFAULT = 2048
"""Every text is padded to the longest, so beyond this the job has to choose."""
_BYTES_MEASURED = 2**23
_MOST_ROWS, _MOST_SHARE, _MOST_LONGEST = 2000, 0.99, 512
"""What `data.length: most` holds: this share of so many texts, in so many tokens at most."""
_ROWS_AT_ONCE = 32
_CHARACTERS_PER_TOKEN = 32
"""More than any text has on average. What lies beyond would be cut, and is not tokenised."""
NO_TARGET = -100


@dataclass(frozen=True, eq=False)
class TextTransform:
    """A Hugging Face tokenizer, with the length to which every text is padded or cut."""

    tokenizer: Any
    length: int
    arguments: tuple[str, ...]
    """The model's; a tokenizer may give more than it takes."""
    predicts_next_token: bool

    @classmethod
    def fitted(
        cls,
        tokenizer: Any,
        splits: Sequence[Records],
        settings: DataSettings,
        model: Conventions,
        usual: int | None = None,
    ) -> tuple["TextTransform", list[str]]:
        """The transform for the padded `splits`, and a note for each in which it cuts texts.

        Unless the job gives a length, it holds every text, or is the `usual` one of packed text.
        """
        limit = min(tokenizer.model_max_length, model.longest or tokenizer.model_max_length)
        length = settings.length if isinstance(settings.length, int) else model.length
        if length and length > limit:
            raise InputError(f"data.length is {length}, and the model takes {limit} tokens.")
        if length is None and settings.length == "most" and not usual:
            rows = spread_rows(len(splits[0]), _MOST_ROWS)
            counts = _token_counts(tokenizer, splits[0], rows, min(limit, _MOST_LONGEST))
            length = min(8 * math.ceil(np.quantile(counts, _MOST_SHARE) / 8), limit)
        most = length or min(limit, _LONGEST_DEFAULT)
        longest = [_token_counts(tokenizer, each, _longest_rows(each), most + 1) for each in splits]
        if length is None:
            needed = max([usual or 0, *map(max, longest)])
            if needed > most and limit > most:
                raise InputError(
                    f"Some texts have over {most} tokens, and all are padded to the longest. Set "
                    "data.length to the tokens that are to be read of each."
                )
            length = min(8 * math.ceil(needed / 8), limit)
        notes = [
            _cut_note(records, counts, length, limit)
            for records, counts in zip(splits, longest, strict=True)
            if max(counts) > length
        ]
        return cls(tokenizer, length, model.arguments, model.predicts_next_token), notes

    def require_next_token(self) -> None:
        if self.length < 2:
            raise InputError("With data.length=1 there is no next token to predict. Raise it.")

    def batch(self, records: Records, rows: Sequence[int]) -> Batch:
        encoded = self.tokenizer.pad(
            list(_encoded(self.tokenizer, records, rows, self.length)),
            padding="max_length",
            max_length=self.length,
            # Padding in front would be asked to predict the first word.
            padding_side="right" if self.predicts_next_token else None,
            return_attention_mask=True,
            return_tensors="np",
        )
        tensors = {key: torch.from_numpy(each).long() for key, each in encoded.items()}
        inputs = {key: each for key, each in tensors.items() if key in (self.arguments or tensors)}
        if not self.predicts_next_token:
            return Batch(inputs)
        is_padding = tensors["attention_mask"] == 0
        return Batch(inputs, tensors["input_ids"].masked_fill(is_padding, NO_TARGET))

    def files(self) -> dict[str, bytes]:
        """What `AutoTokenizer.from_pretrained` needs in a model folder, chat templates too."""
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            saved = (each for each in sorted(Path(folder).rglob("*")) if each.is_file())
            return {each.relative_to(folder).as_posix(): each.read_bytes() for each in saved}


def _encoded(
    tokenizer: Any, records: Records, rows: Sequence[int], length: int
) -> Iterator[dict[str, list[int]]]:
    """Each row's tokens, cut to the length. A conversation keeps its end, which is the answer."""
    room = _CHARACTERS_PER_TOKEN * length
    keeps_end = records.has_chats or tokenizer.truncation_side == "left"
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        columns = (map(bytes.decode, records.column(some, n)) for n in range(records.width))
        texts = [[e[-room:] if keeps_end else e[:room] for e in column] for column in columns]
        if records.has_chats:  # The template has written the special tokens already.
            encoded = tokenizer(*texts, add_special_tokens=False, verbose=False)
        else:
            encoded = tokenizer(*texts, truncation=True, max_length=length)
        for row in range(len(some)):
            yield {key: each[row][-length:] for key, each in encoded.items()}


def _token_counts(tokenizer: Any, records: Records, rows: Sequence[int], most: int) -> list[int]:
    return [len(each["input_ids"]) for each in _encoded(tokenizer, records, rows, most)]


def _longest_rows(records: Records) -> list[int]:
    """All the rows or, as every command would wait for a corpus, those with the most bytes."""
    sizes = records.sizes()
    order = np.argsort(-sizes, kind="stable")
    return list(order[: 1 + np.searchsorted(sizes[order].cumsum(), _BYTES_MEASURED)].tolist())


def _cut_note(records: Records, counts: Sequence[int], length: int, limit: int) -> str:
    cut = f"{'At least ' * (len(counts) < len(records))}{sum(n > length for n in counts):,}"
    kind, kept = ("conversations", "their last ") if records.has_chats else ("texts", "")
    why = "all that the model takes" if length == limit else "data.length"
    return (
        f"{cut} of the {len(records):,} {kind} in {records.where} are cut to {kept}{length} "
        f"tokens ({why})."
    )


def load_tokenizer(settings: DataSettings, model: Conventions) -> Any:
    """The one that the job names, or else the model's."""
    location, revision = model.tokenizer, model.revision
    if settings.tokenizer:
        location, revision = (
            (split_library(settings.tokenizer) or ("", settings.tokenizer))[1],
            "main",
        )
    advice = "Set data.tokenizer to hf:NAME or to a tokenizer's folder."
    if location is None:
        raise InputError(f"The data is text, and the model comes with no tokenizer. {advice}")
    with (
        quiet_transformers() as transformers,
        blamed_on_input(f"Loading the tokenizer of {location}", advice),
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location, revision=revision, trust_remote_code=False
        )
    # Given only a config, the library makes up a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{location} has no tokenizer files. {advice}")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = _spare_token(tokenizer, model)
    if tokenizer.pad_token is None:
        raise InputError(
            f"The tokenizer of {location} has no token to pad with. Set its pad_token."
        )
    return tokenizer


def _spare_token(tokenizer: Any, model: Conventions) -> str | None:
    """A token to pad with. A classifier looks for the last token that is not this one."""
    if model.predicts_next_token:
        return tokenizer.eos_token or tokenizer.unk_token
    if model.pad_id is not None and 0 <= model.pad_id < len(tokenizer):
        return str(tokenizer.convert_ids_to_tokens(model.pad_id))
    last = tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"][-1:])
    spare = filter(None, (tokenizer.eos_token, tokenizer.bos_token, tokenizer.unk_token))
    return min(spare, key=lambda each: each in last, default=None)
