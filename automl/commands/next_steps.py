"""What a report offers for using the model: snippets that load it, and a few of its texts."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from automl.config.inputs import IN_MEMORY
from automl.config.schema import Job
from automl.data.pixels import ImageTransform
from automl.data.splits import Split
from automl.export.loader_files import loader_snippet
from automl.export.pretrained import tokenizer_in
from automl.export.registry import format_named
from automl.models.cloning import share_model
from automl.models.conventions import stored_conventions
from automl.models.huggingface import is_language_model, quiet_transformers
from automl.models.loading import is_library_source
from automl.models.pooling import pooling_of
from automl.models.precision import dtypes_of, in_own_dtypes
from automl.models.upcasting import float32_products
from automl.runs.model_card import ModelCard
from automl.runs.result import MODEL_FOLDER, ExportedFile, Generation, Snippet
from automl.task.registry import kind_of
from automl.task.task import Task
from automl.task.usage import TextForm, Usage

# Not the job's own texts, which may be private.
_QUESTIONS = (
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that adds two numbers.",
)
_OPENINGS = ("The capital of France is", "Once upon a time, there was", "Water boils when")
_NEW_TOKENS, _MOST_SECONDS = 32, 15
_NO_LIMIT = 2**31
"""A tokenizer that has no limit names a still larger number."""


def snippets(
    job: Job,
    task: Task,
    card: ModelCard,
    exports: Mapping[str, ExportedFile],
    has_loaders: bool = False,
) -> Iterator[Snippet]:
    """The code that prepares the inputs, and then that which runs each file on them."""
    samples = _stored(task.data.test)
    pixels = next(
        (each for each in vars(samples).values() if isinstance(each, ImageTransform)), None
    )
    usage = Usage(
        task.model,
        task.example,
        task.data.preprocessing,
        text=_text_form(job, task, exports),
        batch_size=job.export.batch_size or 1,
        whites=pixels.whites if pixels else {},
    )
    preparation = kind_of(task.model, job.task.score).preparation(usage)
    yield Snippet(title="Prepare the inputs", code=preparation)
    for name, file in exports.items():
        if code := format_named(name).snippet(usage):
            yield Snippet(title=f"Run {MODEL_FOLDER}/{file.file}", code=code)
    if has_loaders and (code := loader_snippet(usage)):
        yield Snippet(title="Or open the folder, with optimum-onnx installed", code=code)
    how = ""
    if card.transformers is None and not is_library_source(card.source):
        how = ", original" if card.source == IN_MEMORY else ", trust_code=True"
    remark = "  # A fresh, uncompressed model." if how == ", original" else ""
    yield Snippet(
        title="Load it as a trainable module",
        code=(
            f'import automl, torch\n\nmodel = automl.load("{MODEL_FOLDER}"{how}){remark}\n'
            f"outputs = model({usage.torch_arguments})"
        ),
    )


def _stored(split: Split) -> Split:
    """The samples behind any subsets and views of them."""
    inner = getattr(split, "samples", None)
    return _stored(inner) if inner is not None else split


def _text_form(job: Job, task: Task, exports: Mapping[str, ExportedFile]) -> TextForm | None:
    if "length" not in task.data.preprocessing:  # A tokenizer may be only for what it writes.
        return None
    if (tokenizer := tokenizer_in(task.data.preprocessing_files)) is None:
        return None
    # Without a mask, or in front of the text, padding is a part of what the model reads.
    reads_padding = "attention_mask" not in task.example.inputs or tokenizer.padding_side == "left"
    pads = (reads_padding and not is_language_model(task.model)) or any(
        each.free_axes is not None and "sequence" not in each.free_axes for each in exports.values()
    )
    longest = task.data.preprocessing["length"]
    if job.data.length is None and not pads:  # The job cut texts only at the model's own limit.
        positions = stored_conventions(task.model, {}, None).longest
        longest = min(positions or _NO_LIMIT, tokenizer.model_max_length)
    records, pooling = getattr(_stored(task.data.test), "records", None), pooling_of(task.model)
    return TextForm(
        longest if longest < _NO_LIMIT else None,
        pads,
        is_pair=records is not None and records.width == 2,
        is_chat=records is not None and records.has_chats,
        lower_case=pooling is not None and pooling.card.lower_case,
    )


def generations(task: Task, compressed: nn.Module) -> tuple[Generation, ...]:
    """What a language model writes before and after, taking the likeliest token each time."""
    if not is_language_model(task.model):
        return ()
    if (tokenizer := tokenizer_in(task.data.preprocessing_files)) is None:
        return ()
    prompts = _QUESTIONS if tokenizer.chat_template else _OPENINGS
    try:
        with quiet_transformers(), float32_products(dtypes_of(task.model).usual):
            before = _continued(in_own_dtypes(share_model(task.model)), tokenizer, prompts)
            after = _continued(compressed, tokenizer, prompts)
    except Exception as error:  # The run's files matter more than these.
        logging.getLogger(__name__).warning("The report has no generated texts: %s", error)
        return ()
    return tuple(
        Generation(prompt=prompt, original=original, best=best)
        for prompt, original, best in zip(prompts, before, after, strict=True)
    )


@torch.no_grad()
def _continued(model: Any, tokenizer: Any, prompts: tuple[str, ...]) -> list[str]:
    options = {"padding": True, "return_tensors": "pt"}
    tokenizer.padding_side = "left"
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": each}] for each in prompts]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)
    else:
        encoded = tokenizer(list(prompts), **options)
    given = encoded["input_ids"].shape[1]
    room = getattr(model.config, "max_position_embeddings", given + _NEW_TOKENS) - given
    written = model.generate(
        encoded["input_ids"],
        attention_mask=encoded["attention_mask"],
        max_new_tokens=min(_NEW_TOKENS, room),
        max_time=_MOST_SECONDS,
        do_sample=False,
        use_cache=True,
        pad_token_id=tokenizer.pad_token_id,
    )
    return [each.strip() for each in tokenizer.batch_decode(written[:, given:], True)]
