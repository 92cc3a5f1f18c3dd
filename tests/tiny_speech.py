"""Speech models with their processors, and clips, that are small enough to be made on the spot."""

import json
import string

import numpy as np
import soundfile
import torch
import transformers

RATE = 16_000
_LETTERS = ["Ġ", *string.ascii_lowercase]
_SPECIAL = ("endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps")


def save_whisper(folder):
    """It hears one second, and its random weights write several words that depend on the clip."""
    words = [*_LETTERS, *(f"Ġ{each}" for each in "bcdfghjklnpqrstv")]
    special = [f"<|{each}|>" for each in _SPECIAL]
    tokenizer = transformers.WhisperTokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    ids = dict(zip(_SPECIAL, tokenizer.convert_tokens_to_ids(special), strict=True))
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=20,
        d_model=32,
        max_source_positions=50,
        max_target_positions=24,
        init_std=0.3,
        begin_suppress_tokens=None,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **tokens,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        max_length=24,
        is_multilingual=True,
        forced_decoder_ids=[[1, None], [2, ids["transcribe"]]],
        lang_to_id={f"<|{each}|>": ids[each] for each in ("en", "de")},
        task_to_id={each: ids[each] for each in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[ids[each] for each in _SPECIAL[1:]],
        begin_suppress_tokens=[0, ids["endoftext"]],
        **tokens,
    )
    for each in (model, tokenizer, transformers.WhisperFeatureExtractor(20, chunk_length=1)):
        each.save_pretrained(folder)
    return folder


def save_wav2vec2(folder):
    folder.mkdir()
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCD"]
    (folder / "vocab.json").write_text(json.dumps({each: n for n, each in enumerate(letters)}))
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=(8, 8),
        conv_stride=(20, 10),
        conv_kernel=(20, 10),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.3,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def sound(number, rate=RATE, seconds=None):
    """A few tones, which are the same at any rate."""
    random = np.random.default_rng(number)
    times = np.arange(int(rate * (seconds or 0.5 + number % 5 / 10))) / rate
    tones = [np.sin(2 * np.pi * pitch * times) for pitch in random.uniform(100, 3000, 4)]
    return (0.1 * sum(tones) * np.sin(np.pi * times / times[-1])).astype(np.float32)


def write_clips(folder, numbers):
    folder.mkdir(parents=True)
    for number in numbers:
        soundfile.write(folder / f"{number}.wav", sound(number), RATE, "FLOAT")
    return folder
