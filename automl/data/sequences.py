"""Text packed for a language model: one stream of tokens, cut into sequences without padding."""

import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from automl.data.batch import Batch
from automl.data.records import Records
from automl.data.spool import Spool, StoredArray
from automl.data.tokens import TextTransform
from automl.errors import InputError

MAX_TEXT_BYTES = 32 * 2**20
"""Of a split, about 8 million tokens. Every command would take minutes to tokenise a corpus."""
_BYTES_AT_ONCE = 2**19
USUAL_LENGTH, _SHORTEST_DEFAULT = 256, 16
_FEW_SEQUENCES = 32
_TOKEN = np.dtype(np.int32)


class TokenStream:
    """The tokens of a split's texts, one after another, with an end-of-text token between them."""

    def __init__(self, records: Records, tokenizer: Any) -> None:
        self.where, self.spool, self.checksum = records.where, Spool(), 0
        self.start = start_token(tokenizer)
        """What the model expects in front of every sequence, if anything."""
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        between = [] if records.has_chats else [*end, *self.start]  # A template writes its own.
        step = math.ceil(records.nbytes / MAX_TEXT_BYTES)
        sampled = f"{self.where} is large: one part in {step} is used, from all over it."
        self.notes = [sampled] if step > 1 else []
        for texts in _groups(records, range(0, len(records), step)):
            encoded = tokenizer(list(texts.values()), add_special_tokens=False, verbose=False)
            for row, ids in zip(texts, encoded["input_ids"], strict=True):
                goes_on = row == 0 or (step == 1 and row in records.continuations)
                content = np.array(ids if goes_on else between + ids, _TOKEN).tobytes()
                self.spool.append(content)
                self.checksum = zlib.crc32(content, self.checksum)
        self.spool.finish()

    def __len__(self) -> int:
        return self.spool.size // _TOKEN.itemsize


@dataclass(frozen=True, eq=False)
class PackedSamples:
    """One split as full sequences. They share no token, so neither do splits cut from them."""

    tokens: StoredArray | NDArray[np.int32]
    start: list[int]
    arguments: tuple[str, ...]
    checksum: int
    where: str

    @classmethod
    def of(cls, stream: TokenStream, text: TextTransform) -> "PackedSamples":
        text.require_next_token()
        width = text.length - len(stream.start)
        if len(stream) < width:
            raise InputError(
                f"{stream.where} holds {len(stream)} tokens, too few for one sequence of "
                f"{text.length}. Give more text, or lower data.length."
            )
        tokens = StoredArray(stream.spool, (len(stream) // width, width), _TOKEN)
        return cls(tokens, stream.start, text.arguments, stream.checksum, stream.where)

    def __len__(self) -> int:
        return len(self.tokens)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        start = torch.tensor(self.start, dtype=torch.int64).expand(len(indices), -1)
        ids = torch.cat([start, torch.from_numpy(self.tokens[list(indices)]).long()], 1)
        # With the mask, an exported file takes padded texts too.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        taken = {key: each for key, each in inputs.items() if key in (self.arguments or inputs)}
        return Batch(taken, ids.clone())

    def origin(self, index: int) -> str:
        return f"sequence {index + 1} of {self.where}"

    def fingerprint(self) -> str:
        return f"packed {len(self)} {self.checksum}"


def usual_length(streams: Collection[TokenStream]) -> int:
    """256 tokens, or fewer where the text is so short that they would leave too few sequences."""
    length, sizes = USUAL_LENGTH, [len(stream) for stream in streams]
    while length > _SHORTEST_DEFAULT and (
        sum(sizes) < _FEW_SEQUENCES * length or min(sizes) < 4 * length
    ):
        length //= 2
    return length


def start_token(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts in front of every text, if any."""
    full, bare = (tokenizer("a", add_special_tokens=each)["input_ids"] for each in (True, False))
    return list(full[:1]) if full[:1] != bare[:1] else []


def _groups(records: Records, rows: Sequence[int]) -> Iterator[dict[int, str]]:
    """Texts by their row, in groups: a tokenizer needs a hundred times a text's size."""
    group: dict[int, str] = {}
    size, columns = 0, [records.column(rows, number) for number in range(records.width)]
    for row, *cells in zip(rows, *columns, strict=True):
        group[row] = b"\n".join(cells).decode()
        if (size := size + len(group[row])) > _BYTES_AT_ONCE:
            yield group
            group, size = {}, 0
    if group:
        yield group
