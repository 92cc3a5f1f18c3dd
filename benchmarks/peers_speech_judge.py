"""For peers_speech.py: reads the clips, decodes them in one runtime, or scores what that wrote."""

import csv
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

RATE = 16_000
Opened = tuple[Callable[[np.ndarray], str], int]
"""What transcribes a clip, and the bytes of its files."""


def read(folder: str, clips: str, most: str) -> None:
    import soundfile
    import soxr

    with Path(folder, "metadata.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[: int(most)]
    sounds = (soundfile.read(Path(folder, row["file_name"]), always_2d=True) for row in rows)
    mono = [soxr.resample(each.mean(1), rate, RATE).astype(np.float32) for each, rate in sounds]
    np.savez(clips, *mono, texts=[row["transcription"] for row in rows])


def score(model: str, clips: str, path: str) -> None:
    import jiwer
    from transformers import AutoTokenizer

    judged, plain = json.loads(Path(path).read_text()), AutoTokenizer.from_pretrained(model)
    both = (np.load(clips)["texts"].tolist(), judged["texts"])
    judged["errors"] = jiwer.wer(*(list(map(plain.normalize, each)) for each in both))
    Path(path).write_text(json.dumps(judged))


def size(paths: Iterable[Path]) -> int:
    return sum(each.stat().st_size for each in paths)


def session_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return options


def processing(location: str, write: Callable[[Any], Any]) -> Callable[[np.ndarray], str]:
    import torch
    from transformers import WhisperProcessor, logging

    torch.set_num_threads(1)
    logging.set_verbosity_error()
    processor = WhisperProcessor.from_pretrained(location)

    def transcribe(sound: np.ndarray) -> str:
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        return processor.tokenizer.decode(write(features), skip_special_tokens=True)

    return transcribe


def in_transformers(location: str, language: str | None, _: Path) -> Opened:
    from transformers import AutoModelForSpeechSeq2Seq

    model = AutoModelForSpeechSeq2Seq.from_pretrained(location)
    transcribe = processing(location, lambda each: model.generate(each, language=language)[0])
    return transcribe, sum(each.nbytes for each in model.parameters())


def in_optimum(location: str, language: str | None, _: Path) -> Opened:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq

    model = ORTModelForSpeechSeq2Seq.from_pretrained(location, session_options=session_options())
    transcribe = processing(location, lambda each: model.generate(each, language=language)[0])
    return transcribe, size(Path(location, "onnx").iterdir())


def in_onnx_runtime(location: str, language: str | None, _: Path) -> Opened:
    from onnxruntime import InferenceSession

    encoder, decoder = (
        InferenceSession(Path(location, "onnx", name), session_options())
        for name in ("encoder_model.onnx", "decoder_model_merged.onnx")
    )
    config = json.loads(Path(location, "generation_config.json").read_text())
    languages = config["lang_to_id"]
    prompt = [
        [languages[f"<|{language}|>"]] if language else list(languages.values()),
        [config["task_to_id"]["transcribe"]],
        [config["no_timestamps_token_id"]],
    ]
    past = [each.name for each in decoder.get_inputs() if each.name.startswith("past")]

    def write(features: Any) -> list[int]:
        [states] = encoder.run(None, {"input_features": features.numpy()})
        feed = dict.fromkeys(past, np.zeros((1, 1, 0, 1), np.float32))
        feed["encoder_hidden_states"], tokens = states, [config["decoder_start_token_id"]]
        while tokens[-1] != config["eos_token_id"] and len(tokens) < config["max_length"]:
            place = len(tokens) - 1
            feed |= {
                "input_ids": np.array([tokens[-1:]]),
                "use_cache_branch": np.array([place > 0]),
            }
            kept = [name for name in past if not place or ".decoder." in name]
            wanted = [name.replace("past_key_values", "present") for name in kept]
            [[logits]], *cache = decoder.run(["logits", *wanted], feed)
            feed |= zip(kept, cache, strict=True)
            if place < len(prompt):
                tokens.append(prompt[place][logits[prompt[place]].argmax()])
                continue
            first = config["begin_suppress_tokens"] * (place == len(prompt))
            logits[config["suppress_tokens"] + first] = -np.inf
            tokens.append(int(logits.argmax()))
        return tokens

    return processing(location, write), size(Path(location, "onnx").iterdir())


def in_faster_whisper(location: str, language: str | None, folder: Path) -> Opened:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    converted = folder / "ctranslate2"
    if not (converted / "model.bin").exists():
        copied = ["tokenizer.json", "preprocessor_config.json"]
        converter = TransformersConverter(location, copy_files=copied)
        converter.convert(str(converted), quantization="int8", force=True)
    model = WhisperModel(str(converted), device="cpu", compute_type="int8", cpu_threads=1)
    greedily = {"beam_size": 1, "temperature": 0, "without_timestamps": True}

    def transcribe(sound: np.ndarray) -> str:
        return "".join(each.text for each in model.transcribe(sound, language, **greedily)[0])

    return transcribe, size([converted / "model.bin"])


RUNTIMES = {
    "generate": in_transformers,
    "onnx": in_onnx_runtime,
    "optimum": in_optimum,
    "faster-whisper": in_faster_whisper,
}


def decode(kind: str, model: str, clips: str, path: str, language: str) -> None:
    """The process's own time stands still while other work has the core."""
    transcribe, stored = RUNTIMES[kind](model, language or None, Path(path).parent)
    with np.load(clips) as arrays:
        sounds = [arrays[f"arr_{number}"] for number in range(len(arrays["texts"]))]
    transcribe(sounds[0])
    started = time.process_time()
    texts = list(map(transcribe, sounds))
    ms = 1000 * (time.process_time() - started) / len(sounds)
    Path(path).write_text(json.dumps({"texts": texts, "ms": ms, "bytes": stored}))


if __name__ == "__main__":
    if sys.argv[1] in RUNTIMES:
        decode(*sys.argv[1:])
    else:
        {"read": read, "score": score}[sys.argv[1]](*sys.argv[2:])
