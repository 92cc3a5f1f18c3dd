"""Tiny language models, with tokenizers of the usual kinds."""

import copy
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import tokenizers
import torch
import transformers
from building import build
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from automl.api.arguments import gather_inputs
from automl.commands.prepare import prepare
from automl.export.format import ExportSource
from automl.export.gguf.runner import LlamaRunner
from automl.export.shaping import require_held
from automl.searching.progress import ProgressTracker
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
from automl.workers.candidates import Calibrate
from automl.workers.evaluator import Evaluator
from automl.workers.workload import make_workload

SAMPLES = {"calibration": 32, "screening": 4, "reward": 4, "test": 8, "batch_size": 16}
TEMPLATE = "{% for m in messages %}<s>{{ m['role'] }}: {{ m['content'] }}</s>{% endfor %}"
_WORDS = "the a film plot It's DON'T café great dull very and 12 2024 1234567 x_1 , . ! (so) \n\n"
_LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS.split(" "), k=words))


def byte_level(split=_LLAMA_3_SPLIT, extra=""):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    inner.decoder = decoders.ByteLevel()
    return _trained(inner, extra, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def sentence_piece():
    """As Llama 2's and Mistral's: spaces are a letter, and unknown letters fall back to bytes."""
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    described = json.loads(_trained(inner).to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    described["model"] |= {"byte_fallback": True, "unk_token": "<unk>"}
    inner = tokenizers.Tokenizer.from_str(json.dumps(described | {"pre_tokenizer": None}))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return inner


def _trained(inner, extra="", **options):
    special = list(_SPECIAL.values())
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, show_progress=False, **options
    )
    inner.train_from_iterator([text(2000), extra], trainer)
    return inner


def save_decoder(folder, family="Llama", tokenizer=None, dtype=torch.float32, **settings):
    """A model with a chat template in `folder/model`, and text beside it. Returns its job."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 384}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    kind, settings = getattr(transformers, f"{family}ForCausalLM"), copy.deepcopy(settings)
    model = kind(
        kind.config_class(
            **sizes | settings, initializer_range=0.08, bos_token_id=1, eos_token_id=2
        )
    )
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.data += 0.3 * torch.randn_like(vector)
    model.generation_config.eos_token_id = [2, 0]
    model.to(dtype).save_pretrained(folder / "model")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_level(), chat_template=TEMPLATE, **_SPECIAL
    ).save_pretrained(folder / "model")
    (folder / "text.txt").write_text(text(6000, seed=1), "utf-8")
    job = {
        "model": {"source": str(folder / "model")},
        "data": {"source": str(folder / "text.txt"), "length": 32, "own_text": 0},
        "compress": ["channels"],
        "samples": SAMPLES,
        "repair": {"final": "cached"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


class Written(NamedTuple):
    model: torch.nn.Module
    folder: Path
    priced: float
    """The bytes that the search would have counted."""


def prepared(job, export_format, data=None, **sections):
    sections |= {"export": {**sections.get("export", {}), "formats": [export_format]}}
    return prepare(gather_inputs(job, data, sections, ()), ProgressTracker())


def written(job, ratio_of, export_format, folder=None, **sections):
    """Builds the model with `ratio_of(slot)` for each slot, and writes it, with no report."""
    own, task, space = prepared(job, export_format, **sections)
    values = [space.method(s.method).from_ratio(s, ratio_of(s)) for s in space.slots]
    require_held(space, space.formats, space.policy(values))
    workload = make_workload(own, task, space, Recipe(own.finetune))
    evaluator = Evaluator(workload, local_feed(task.data), torch.device("cpu"))
    evaluator.adopt(Calibrate().run(evaluator).files["statistics"])
    model, _ = build(evaluator, values, own.repair.final)
    folder = folder or job.parent / "written"
    folder.mkdir()
    space.formats[0].write(ExportSource(model, space.layers, task.example, own.export), folder)
    return Written(model, folder, space.cost(values)["bytes"])


def ratios(*, cut="", removed="none", bits=None):
    """For `written`: halves the widths and removes the blocks whose names match these patterns."""

    def ratio_of(slot):
        if slot.method == "bits":
            return 32 if slot.frozen else bits(slot.name)
        if slot.method == "depth":
            return int(not re.search(removed, slot.name))
        return 0.5 if re.search(cut, slot.name) and not slot.frozen else 1

    return ratio_of


def token_ids():
    return torch.randint(3, 300, (2, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def disagreement(model, folder):
    """The error of llama.cpp's logits, relative to those of the model that was scored."""
    [logits] = LlamaRunner(folder / "model.gguf", 1)({"input_ids": token_ids()})
    expected = model.float()(token_ids()).logits
    return float((logits - expected).norm() / expected.norm())


def tensors_in(path):
    return {each.name: each for each in gguf.GGUFReader(path).tensors}
