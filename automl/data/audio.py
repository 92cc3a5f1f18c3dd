"""A folder of audio at any sample rate, prepared by a speech model's own feature extractor."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from automl.config.inputs import DataSettings, split_library
from automl.data.batch import Batch
from automl.data.layouts import files_under, split_up, unused_files
from automl.data.loading import open_path
from automl.data.splits import DataSource, spread_rows, unused_note
from automl.data.tokens import load_tokenizer
from automl.data.transcripts import read_transcripts
from automl.errors import InputError, import_extra
from automl.models.conventions import Conventions
from automl.models.huggingface import quiet_transformers
from automl.models.user_code import blamed_on_input

EXTRA = "speech"
_READ = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph")
_UNREAD = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr")
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 30
_FILES_HASHED = 8


class Clip(NamedTuple):
    """A stretch of a file, in its own frames, with its transcript if it has one."""

    name: str
    start: int
    stop: int
    text: str | None


@dataclass(frozen=True, eq=False)
class Clips:
    """A split's clips. A target is a list, with each transcript's UTF-8 bytes."""

    root: Path
    clips: Sequence[Clip] = field(repr=False)
    extractor: Any
    arguments: tuple[str, ...]
    """Those that the model takes."""

    def __len__(self) -> int:
        return len(self.clips)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        each = [self._features(self.clips[index]) for index in indices]
        inputs = {name: pad_sequence([own[name] for own in each], True) for name in each[0]}
        return Batch(inputs, self.skim(indices).target)

    def skim(self, indices: Sequence[int]) -> Batch:
        texts = [self.clips[index].text for index in indices]
        stored = [torch.tensor(list(t.encode()), dtype=torch.uint8) for t in texts if t is not None]
        return Batch(None, stored or None)

    def origin(self, index: int) -> str:
        return self.clips[index].name

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(list(map(tuple, self.clips))).encode())
        for row in spread_rows(len(self), _FILES_HASHED):
            with (self.root / self.clips[row].name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _features(self, clip: Clip) -> dict[str, Tensor]:
        """Of one clip by itself, so that they do not depend on the others in its batch."""
        rate = self.extractor.sampling_rate
        sound = _sound(self.root / clip.name, clip, rate)
        made = self.extractor(sound, sampling_rate=rate, return_tensors="pt")
        return {
            name: each[0].float() if each.is_floating_point() else each[0].long()
            for name, each in made.items()
            if name in self.arguments
        }


def transcript_of(stored: Tensor) -> str:
    return bytes(stored.tolist()).decode()


def _sound(path: Path, clip: Clip, rate: int) -> NDArray[np.float32]:
    with blamed_on_input(f"Reading {path}", "Replace or remove it."):
        frames, own_rate = import_extra("soundfile", EXTRA).read(
            path, start=clip.start, stop=clip.stop, dtype="float32", always_2d=True
        )
    mono = frames.mean(1)
    return np.asarray(
        mono if own_rate == rate else import_extra("soxr", EXTRA).resample(mono, own_rate, rate)
    )


def open_audio(path: Path, settings: DataSettings, model: Conventions) -> DataSource:
    """A folder of clips or one long recording. Anything else goes to the general reader."""
    root = path if path.is_dir() else path.parent
    files = sorted(files_under(root)) if path.is_dir() else [path.name]
    if unread := [name for name in files if name.lower().endswith(_UNREAD)]:
        raise InputError(f"{root / unread[0]} cannot be read. Convert it to WAV, FLAC, Ogg or MP3.")
    if not (names := [name for name in files if name.lower().endswith(_READ)]):
        return open_path(path, settings, model)
    for library in ("soundfile", "soxr", "jiwer"):
        import_extra(library, EXTRA)
    texts, used = dict[str, str](), set[str]()
    if settings.label is not False:
        column = None if settings.label is None else str(settings.label)
        texts, used = read_transcripts(root, files, names, column)
    tokenizer, extractor = load_tokenizer(settings, model), _extractor(settings, model)
    seconds = getattr(extractor, "chunk_length", None) or _LONGEST_SECONDS
    parts, notes = {}, list[str]()
    for part, found in split_up(root, names, None).items():
        own = [(found.folder / name).relative_to(root).as_posix() for name in found.names]
        if texts and texts.keys().isdisjoint(own):
            raise InputError(
                f"The {part} clips in {found.folder} have no transcripts, and others have. "
                "Add them, or set data.label=false."
            )
        used.update(own)
        clips = list(_clips(root, own, texts, seconds, notes))
        parts[part] = Clips(root, clips, extractor, model.arguments)
    return DataSource(
        dict(parts),
        {"sample_rate": extractor.sampling_rate},
        _files_of(tokenizer, extractor),
        label_origin="the transcripts",
        notes=[*notes, *unused_files(root, set(files) - used)],
        tokenizer=tokenizer,
    )


def _clips(
    root: Path, names: Sequence[str], texts: Mapping[str, str], seconds: float, notes: list[str]
) -> Iterator[Clip]:
    """A long file is cut into equal clips, unless it has a transcript, which cannot be cut."""
    soundfile, left = import_extra("soundfile", EXTRA), dict[str, list[str]]()
    for name in names:
        with blamed_on_input(f"Reading {root / name}", "Replace or remove it."):
            info = soundfile.info(root / name)
        count, why = math.ceil(info.duration / seconds), None
        if texts and name not in texts:
            why = "without a transcript"
        elif info.duration < _SHORTEST_SECONDS:
            why = f"of under {_SHORTEST_SECONDS} s"
        elif texts and count > 1:
            why = f"of over {seconds} s with a transcript"
        if why:
            left.setdefault(why, []).append(name)
            continue
        for piece in range(count):
            start, stop = (info.frames * each // count for each in (piece, piece + 1))
            yield Clip(name, start, stop, texts.get(name))
    own = [note for why, each in left.items() for note in unused_note(f"Clips {why}", each)]
    if sum(map(len, left.values())) == len(names):
        raise InputError(f"{' '.join(own)} That leaves none: cut them, or set data.label=false.")
    notes += own


def _extractor(settings: DataSettings, model: Conventions) -> Any:
    location, revision = model.tokenizer, model.revision
    if named := settings.tokenizer:
        location, revision = (split_library(named) or ("", named))[1], "main"
    advice = "Set data.tokenizer to hf:NAME or to a folder with the model's processor."
    with (
        quiet_transformers() as transformers,
        blamed_on_input(f"Loading the feature extractor of {location}", advice),
    ):
        return transformers.AutoFeatureExtractor.from_pretrained(
            location, revision=revision, trust_remote_code=False
        )


def _files_of(tokenizer: Any, extractor: Any) -> dict[str, bytes]:
    with TemporaryDirectory(prefix="automl-") as folder, quiet_transformers():
        for each in (tokenizer, extractor):
            each.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("*.*"))}
