"""Transformers models and a tokenizer that are small enough to be made on the spot."""

import json
import random

import tokenizers
import torch
import transformers

GOOD, BAD = ("fine", "great", "moving"), ("dull", "awful", "flat")
FILLERS = ("the", "film", "is", "a", "plot", "and", "café", "very")
WORDS = ("[PAD]", "[UNK]", *GOOD, *BAD, *FILLERS)


def reviews(count, seed=0):
    """Texts, each with 1 if it is favourable."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        label = draw.randrange(2)
        words = [*draw.choices(FILLERS, k=draw.randint(2, 9)), draw.choice((BAD, GOOD)[label])]
        rows.append((" ".join(words), label))
    return rows


def write_reviews(path, count, seed=0):
    path.write_text("".join(f"{text}\t{label}\n" for text, label in reviews(count, seed)), "utf-8")
    return path


def save_tokenizer(folder, pads=True):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token" if pads else "eos_token": "[PAD]", "unk_token": "[UNK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    return folder


def save_classifier(folder):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS),
        dim=16,
        n_layers=1,
        n_heads=2,
        hidden_dim=32,
        max_position_embeddings=32,
        id2label={0: "NEGATIVE", 1: "POSITIVE"},
        initializer_range=0.2,
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    return save_tokenizer(folder)


def save_bert(folder, kind, words=WORDS, **settings):
    """One layer, with weights so large that its outputs vary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 32}
    depth = {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = transformers.BertConfig(vocab_size=len(words), **sizes, **depth, **settings)
    kind(config).save_pretrained(folder)


def save_embedder(folder, modules=("Pooling", "Normalize"), **pooling):
    """A folder as sentence-transformers writes it."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=64,
        max_position_embeddings=32,
        initializer_range=0.2,
    )
    transformers.BertModel(config).save_pretrained(folder)
    listed = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(("Transformer", *modules))
    ]
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": [{"idx": n, "name": str(n), **each} for n, each in enumerate(listed)],
        "sentence_bert_config.json": {"max_seq_length": 24},
        "1_Pooling/config.json": {"word_embedding_dimension": 32}
        | (pooling or {"pooling_mode_mean_tokens": True}),
    }.items():
        (folder / name).write_text(json.dumps(content))
    return save_tokenizer(folder)


def save_language_model(folder):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, n_positions=32, initializer_range=0.2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return save_tokenizer(folder, pads=False)
