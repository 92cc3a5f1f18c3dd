"""Text that a language model writes for itself, as data alone or mixed with a user's text.

A model's own text calibrates it as well as real text does (Williams et al., 2024).
"""

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor, nn

from automl.data.batch import Batch
from automl.data.loading import Data
from automl.data.openings import Openings, Script, written_openings
from automl.data.sequences import PackedSamples
from automl.data.splits import Split, Subset, origin
from automl.data.tokens import NO_TARGET, TextTransform
from automl.errors import AutomlError
from automl.models.generating import stop_tokens, write_texts
from automl.models.tensors import from_bytes, to_bytes, weights_fingerprint
from automl.runs.state import WORK_FOLDER
from automl.runs.storage.local import LocalStore
from automl.runs.storage.locations import cache_folder
from automl.runs.storage.store import Store

SPLITS = ("train", "reward", "test")
GIVEN = "your text"
_VERSION = 1
"""To be raised when the same settings come to give other text."""
_WHERE = "the model's own text"


@dataclass(frozen=True)
class OwnText:
    """The tokens of each split, as [text, token], and the kind of each test text."""

    tokens: Mapping[str, Tensor]
    test_kinds: Sequence[str]
    files: Mapping[str, bytes]
    """What a run stores so as to find this text again."""

    @property
    def checksum(self) -> int:
        return zlib.crc32(b"".join(self.files.values()))


def own_text(
    model: nn.Module,
    tokenizer: Any,
    counts: Mapping[str, int],
    length: int,
    seed: int,
    device: torch.device,
    run: Store | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> OwnText:
    """So many texts for each split: from a stopped `run`, from the cache, or written now.

    Another processor rounds differently and so draws other tokens, which is why runs keep theirs.
    """
    stops = stop_tokens(model)
    openings = {
        name: Openings(tokenizer, stops, name, length, (seed, number))
        for number, name in enumerate(SPLITS)
    }
    kinds = {name: openings[name].kinds(counts[name]) for name in SPLITS}
    described = [
        *(_VERSION, weights_fingerprint(model), stops, written_openings(), kinds, length, seed),
        *(tokenizer.get_vocab(), tokenizer.chat_template),
    ]
    key = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]
    file, cache = f"text-{key}.safetensors", LocalStore(cache_folder() / "text")
    in_run, shape = f"{WORK_FOLDER}/{file}", (sum(counts.values()), length)
    tokens = _stored(run, in_run, shape) if run else None
    if tokens is None and (tokens := _stored(cache, file, shape)) is None:
        scripts = [Script(openings[name], kind) for name in SPLITS for kind in kinds[name]]
        tokens = write_texts(model, scripts, length, len(tokenizer), seed, device, progress)
        with suppress(AutomlError):  # That costs only time.
            cache.write(file, to_bytes({"tokens": tokens}))
    parts = tokens.split([counts[name] for name in SPLITS])
    files = {in_run: to_bytes({"tokens": tokens})}
    return OwnText(dict(zip(SPLITS, parts, strict=True)), kinds["test"], files)


def _stored(store: Store, name: str, shape: tuple[int, int]) -> Tensor | None:
    with suppress(AutomlError, SafetensorError, KeyError):
        if (tokens := from_bytes(store.read(name) or b"")["tokens"]).shape == shape:
            return tokens
    return None


def data_of(own: OwnText, text: TextTransform, most_calibration: int) -> Data:
    """The data of a job that gives none."""
    train, reward, test = (
        PackedSamples(own.tokens[name].numpy(), [], text.arguments, own.checksum, _WHERE)
        for name in SPLITS
    )
    return Data(
        train=train,
        calibration=_start_of(train, most_calibration),
        reward=reward,
        test=test,
        rewards_from_train=False,
        test_held_out=False,
        preprocessing={"length": text.length, "classes": None},
        preprocessing_files=text.files(),
        fingerprint=_fingerprint(own.checksum),
        label_origin="the text's own next tokens",
        tokenizer=text.tokenizer,
        test_kinds=own.test_kinds,
        kept_files=own.files,
    )


def mixed_with(data: Data, own: OwnText, given: Mapping[str, int], most_calibration: int) -> Data:
    """Each split starts with so many of its `given` samples, evenly among the model's own.

    The rest of them follow. Training draws from all over its split, so there the own ones repeat.
    """

    def mixed(name: str, own_rows: int = 0) -> Mixed:
        samples, tokens = getattr(data, name), own.tokens[name]
        own_rows = max(own_rows, len(tokens))
        places = [np.arange(len(samples)) / given[name], (np.arange(own_rows) + 0.5) / len(tokens)]
        order = np.concatenate(places).argsort(kind="stable")
        rows = np.where(order < len(samples), order, ~((order - len(samples)) % len(tokens)))
        return Mixed(samples, tokens, rows)

    test, repeats = mixed("test"), len(data.train) / given["train"]
    return replace(
        data,
        train=mixed("train", math.floor(repeats * len(own.tokens["train"]))),
        calibration=_start_of(mixed("train"), most_calibration),
        reward=mixed("reward"),
        test=test,
        fingerprint=_fingerprint(own.checksum, data.fingerprint, given),
        test_kinds=[GIVEN if row >= 0 else own.test_kinds[~row] for row in test.rows],
        kept_files=own.files,
    )


@dataclass(frozen=True, eq=False)
class Mixed:
    """A user's texts, and the model's own among them."""

    samples: Split
    own: Tensor
    rows: NDArray[np.integer]
    """A row of `samples`, or the complement (~) of one of `own`."""

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        rows = torch.from_numpy(self.rows[np.asarray(indices)])
        # The own ones are written over a given one, and so have its fields and its length.
        batch = self.samples.batch(rows.clamp_min(0).tolist(), seed).map(torch.clone)
        is_own, length = rows < 0, self.own.shape[1]
        tokens = self.own[~rows[is_own]].long()
        batch.inputs["input_ids"][is_own, :length] = tokens
        batch.target[is_own] = NO_TARGET
        batch.target[is_own, :length] = tokens
        if (mask := batch.inputs.get("attention_mask")) is not None:
            mask[is_own] = (torch.arange(mask.shape[1]) < length).to(mask.dtype)
        return batch

    def origin(self, index: int) -> str:
        row = int(self.rows[index])
        return origin(self.samples, row) if row >= 0 else f"sequence {-row} of {_WHERE}"


def _start_of(split: Split, count: int) -> Subset:
    return Subset(split, np.arange(min(count, len(split))))


def _fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
