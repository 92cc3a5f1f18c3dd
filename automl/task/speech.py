"""Speech recognition, by an encoder-decoder such as Whisper or a CTC model such as wav2vec2."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from automl.data.audio import EXTRA, open_audio, transcript_of
from automl.data.batch import Batch
from automl.data.decoder_inputs import with_decoder_inputs
from automl.data.loading import Data
from automl.data.own_decoding import with_own_decoding
from automl.errors import InputError, import_extra
from automl.models.huggingface import is_transformers_model
from automl.models.seq2seq import DECODER_IDS, Greedy, generates
from automl.runs.result import MODEL_FOLDER, MetricInfo
from automl.task.generation import Generation, Written
from automl.task.kind import TaskKind, Trial
from automl.task.objective import Decoder
from automl.task.outputs import stored_output
from automl.task.usage import Usage

_SOUND = ("input_features", "input_values")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff]")
"""In scripts without spaces each character counts as a word."""
_WORD_ERRORS = MetricInfo(
    name="word error rate",
    higher_is_better=False,
    is_share=True,
    meaning="The words that are wrong, missing or added, for each word of the transcripts.",
    large_drop=0.03,
    counts_answers=False,
)
_WORD_CHANGES = MetricInfo(
    name="words changed",
    higher_is_better=False,
    is_share=True,
    meaning="The word error rate, with what the original writes in place of transcripts.",
    large_drop=0.15,  # Every change counts, harmful or not.
    counts_answers=False,
)


@dataclass(frozen=True)
class Words:
    """Makes the words that are counted, without regard to case or punctuation."""

    tokenizer: Any
    english: Any = None
    """Whisper's normaliser (Radford et al., 2023), which also unifies numbers and spellings."""

    def of_text(self, text: str) -> list[str]:
        text = text.replace("\u2019", "'")
        if self.english is not None:
            return str(self.english(text)).split()
        letters = unicodedata.normalize("NFKC", text).casefold()
        kept = (" " if unicodedata.category(e)[0] in "PS" else e for e in letters.replace("'", ""))
        return _UNSPACED.sub(r" \g<0> ", "".join(kept)).split()


@dataclass(frozen=True)
class Transcription(Generation):
    """An encoder-decoder that is fed the original's own decoding, scored by its word errors."""

    words: Words = field(default=Words(None), compare=False)

    @property
    def metric(self) -> MetricInfo:
        return _WORD_CHANGES if self.labels == "none" else _WORD_ERRORS

    def check_target(self, target: Any) -> None:
        """Any text is a transcript."""

    def loss(self, outputs: Any, target: Any) -> Tensor:
        if not isinstance(target, Tensor):
            raise InputError(
                "Transcripts only score a speech model. To train it on what the original writes, "
                "set finetune.distill=1."
            )
        return super().loss(outputs, target)

    def _generated(self, sample: Batch, decoder: Decoder) -> Written:
        [own] = sample.inputs[DECODER_IDS].tolist()
        is_known = decoder.is_original and own[-1] in self.greedy.stops
        return Written(own[1:]) if is_known else super()._generated(sample, decoder)

    def _real_tokens(self, outputs: Any, batch: Batch) -> Tensor:
        """What the model would write in place of its prompt is never used."""
        real = super()._real_tokens(outputs, batch)
        real[:, [n for n, each in enumerate(self.greedy.prompt[1:]) if len(each) == 1]] = False
        return real

    def _wanted(self, target: Any) -> list[list[Any]]:
        if isinstance(target, list) and isinstance(target[0], Tensor):
            return [self.words.of_text(transcript_of(each)) for each in target]
        return super()._wanted(target)

    def _units(self, tokens: Sequence[int]) -> list[Any]:
        kept = super()._units(tokens)
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return self.words.of_text(self.words.tokenizer.decode(kept, **options))

    def _edits(self, wanted: Sequence[Any], written: Sequence[Any]) -> int:
        if not wanted:
            return len(written)
        found = import_extra("jiwer", EXTRA).process_words(" ".join(wanted), " ".join(written))
        return int(found.substitutions + found.deletions + found.insertions)


@dataclass(frozen=True)
class Ctc(Transcription):
    """Logits for each frame, decoded by dropping repeats and then blanks (Graves et al., 2006)."""

    def decoded(self, outputs: Any, batch: Batch, decoder: Decoder | None) -> list[Written]:
        if decoder is None:
            return [Written(each) for each in stored_output(outputs).argmax(2).tolist()]
        # Padding changes what such a model hears, so each clip runs at its own length.
        alone = (decoder.run(_unpadded(batch.slice(n, n + 1))) for n in range(len(batch)))
        return [Written(stored_output(each)[0].argmax(1).tolist()) for each in alone]

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor:
        """Half the divergence of all of a word's frames, as any one of them may spoil it."""
        best = self.stand_in_target(reference)
        words = sum(len(self._units(each)) for each in best.tolist())
        return self.divergence(outputs, reference) / 2 * best.numel() / max(words, 1)

    def _real_tokens(self, outputs: Any, batch: Batch) -> Any:
        return None

    def _units(self, tokens: Sequence[int]) -> list[Any]:
        tokenizer = self.words.tokenizer
        silent = {self.pad, *tokenizer.all_special_ids}
        silent.discard(getattr(tokenizer, "word_delimiter_token_id", None))
        kept = [each for each, _ in groupby(tokens) if each not in silent]
        return self.words.of_text(tokenizer.decode(kept, group_tokens=False))


def _unpadded(sample: Batch) -> dict[str, Tensor]:
    inputs: dict[str, Tensor] = sample.inputs
    sound = inputs.get("attention_mask", next(iter(inputs.values())))
    heard = sound[0].reshape(sound.shape[1], -1).any(1).nonzero()
    length = int(heard.max()) + 1 if len(heard) else None
    return {name: each[:, :length] for name, each in inputs.items()}


def speech(trial: Trial) -> Transcription | None:
    model: Any = trial.model
    if not _recognises(model, trial.score) or trial.tokenizer is None:
        return None
    if trial.score != "auto":
        raise InputError(
            f"Audio is scored by its word error rate. Remove task.score={trial.score}."
        )
    shared: dict[str, Any] = {
        "classes": stored_output(trial.outputs).shape[2],
        "labels": "none" if trial.labelled.target is None else "indices",
    }
    if not generates(model):
        return Ctc(pad=model.config.pad_token_id, words=_words(trial), **shared)
    return Transcription(greedy=Greedy.of(model), words=_words(trial), **shared)


def _words(trial: Trial) -> Words:
    """English is what a multilingual Whisper mostly hears, or all that another model can spell."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    model: Any = trial.model
    tokenizer, config = trial.tokenizer, getattr(model, "generation_config", None)
    if languages := getattr(config, "lang_to_id", None):
        heard = trial.labelled.inputs[DECODER_IDS][:, 1] == languages.get("<|en|>", -1)
        is_english = bool(heard.to(torch.float32).mean() > 0.5)
    else:
        letters = "".join(tokenizer.get_vocab()).replace("\u2581", "")
        is_english = getattr(config, "is_multilingual", None) is False or letters.isascii()
    spellings = getattr(tokenizer, "english_spelling_normalizer", None) or {}
    return Words(tokenizer, EnglishTextNormalizer(spellings) if is_english else None)


def _recognises(model: nn.Module, score: str) -> bool:
    hears = is_transformers_model(model) and model.main_input_name in _SOUND
    is_ctc = any(kind.__name__.endswith("ForCTC") for kind in type(model).__mro__)
    return hears and (is_ctc or generates(model))


def _collated(data: Data, model: nn.Module) -> Data:
    """A user's own samples come with their tokens."""
    if "sample_rate" in data.preprocessing and generates(model):
        return with_own_decoding(data, model)
    return with_decoder_inputs(data, model)


def _preparation(usage: Usage) -> str:
    if (rate := usage.preprocessing.get("sample_rate")) is None:
        return usage.preparation()
    names = [name for name in usage.example.inputs if name != DECODER_IDS]
    times = f" * {usage.batch_size}" if usage.batch_size > 1 else ""
    lines = [
        "import numpy as np, soundfile, soxr",
        "from transformers import AutoFeatureExtractor, AutoTokenizer\n",
        f'extractor = AutoFeatureExtractor.from_pretrained("{MODEL_FOLDER}")',
        f'tokenizer = AutoTokenizer.from_pretrained("{MODEL_FOLDER}")  # Decodes what it writes.',
        'sound, rate = soundfile.read("clip.wav", dtype="float32", always_2d=True)',
        f"sound = soxr.resample(sound.mean(1), rate, {rate})",
        f'features = extractor([sound]{times}, sampling_rate={rate}, return_tensors="np")',
        f"inputs = {{name: features[name] for name in {names}}}",
    ]
    if "attention_mask" in names:
        lines.append('inputs["attention_mask"] = inputs["attention_mask"].astype(np.int64)')
    if DECODER_IDS in usage.example.inputs:
        start = usage.example.inputs[DECODER_IDS][0, : len(Greedy.of(usage.model).prompt)].tolist()
        lines.append(f'inputs["{DECODER_IDS}"] = np.array([{start}]{times})  # For one pass.')
    return "\n".join(lines)


TASK = TaskKind(
    speech,
    (_WORD_ERRORS, _WORD_CHANGES),
    _recognises,
    targets="other",
    read=open_audio,
    collated=_collated,
    preparation=_preparation,
)
