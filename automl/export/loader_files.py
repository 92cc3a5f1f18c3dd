"""The files beside model.onnx by which optimum and sentence-transformers open a model folder."""

import json
import logging
from typing import Any

from torch import nn

from automl.config.schema import Job
from automl.data.tokens import TOKENIZER_FILE
from automl.export.hf.folder import pooling_files
from automl.export.hf.older_readers import with_older_keys, with_older_tokenizer_keys
from automl.export.pretrained import companion_files
from automl.models.hf_config import is_stock
from automl.models.huggingface import is_language_model, quiet_transformers
from automl.models.pooling import pooling_of
from automl.models.seq2seq import generates
from automl.runs.result import MODEL_FOLDER
from automl.runs.sharing import shared_config, shared_files
from automl.task.task import Task
from automl.task.usage import Usage

_OPTIMUM_CLASSES = (
    "SequenceClassification",
    "TokenClassification",
    "QuestionAnswering",
    "MaskedLM",
    "ImageClassification",
    "SemanticSegmentation",
)
_PIPELINES = {
    "SequenceClassification": ("text-classification", '"Your text."'),
    "TokenClassification": ("token-classification", '"Your text."'),
    "ImageClassification": ("image-classification", '"photo.jpg"'),
}


def has_loaders(model: nn.Module) -> bool:
    """Whether they can run its file. They want a language model's cache, which it lacks."""
    any_model: Any = model
    if generates(model):
        return is_stock(model)
    if not is_stock(model) or is_language_model(model) or any_model.config.is_encoder_decoder:
        return False
    if (pooling := pooling_of(model)) is None:
        return True
    # sentence-transformers applies these layers itself, and knows only plain ones.
    return all(
        type(layer := pooling.get_submodule(name)) is nn.Linear
        and layer.weight.shape == (dense.outputs, dense.inputs)
        for number, dense in enumerate(pooling.card.dense)
        for name in pooling.layer_names(number).values()
    )


def loader_files(job: Job, task: Task, compressed: nn.Module) -> dict[str, bytes]:
    """The config with the label names, and any tokenizer, processor and pooling.

    The config is the original's, as these loaders take the graph and every width from the file.
    """
    if not has_loaders(compressed):
        return {}
    model: Any = task.model
    with quiet_transformers():
        config = with_older_keys(json.loads(model.config.to_json_string()), model.config)
    config["architectures"] = [type(model).__name__]
    labels, classes = model.config.id2label or {}, task.data.preprocessing.get("classes") or ()
    if len(classes) == len(labels) and all(name == f"LABEL_{n}" for n, name in labels.items()):
        labels = dict(enumerate(classes))
    config |= {"id2label": labels, "label2id": {name: number for number, name in labels.items()}}
    files = shared_files(task.data.preprocessing_files)
    try:
        files = companion_files(job, task) | files
    except Exception as error:  # Such as one with code of its own. The run's files matter more.
        logging.getLogger(__name__).warning("The model's own tokenizer is left out: %s", error)
    configs = {"config.json": shared_config(config)}
    if generates(model):  # `generate` would otherwise rerun the decoder on all tokens so far.
        config["use_cache"] = True
        settings = json.loads(model.generation_config.to_json_string()) | {"use_cache": True}
        configs = {"config.json": shared_config(config), "generation_config.json": settings}
    if TOKENIZER_FILE in files:  # optimum-onnx needs transformers 4.
        configs[TOKENIZER_FILE] = with_older_tokenizer_keys(json.loads(files[TOKENIZER_FILE]))
    files |= {name: json.dumps(each, indent=2).encode() for name, each in configs.items()}
    return files | pooling_files(compressed, builds_encoder=False)


def loader_snippet(usage: Usage) -> str | None:
    """Code that opens the model folder as the model's users are used to."""
    model: Any = usage.model
    folder, name = f'"{MODEL_FOLDER}"', type(model).__name__
    if pooling_of(model):
        return _in_sentence_transformers("SentenceTransformer", 'encode(["Your text."])')
    if (kind := next((each for each in _OPTIMUM_CLASSES if name.endswith(each)), None)) is None:
        return None
    if usage.text and usage.text.is_pair and model.config.num_labels == 1:
        return _in_sentence_transformers("CrossEncoder", 'predict([("Your text.", "Its pair.")])')
    opening = (
        f"from optimum.onnxruntime import ORTModelFor{kind}\n\n"
        f"model = ORTModelFor{kind}.from_pretrained({folder})\n"
    )
    if kind not in _PIPELINES:
        return f"import torch\n{opening}outputs = model({usage.torch_arguments})"
    task, example = _PIPELINES[kind]
    preparer = "tokenizer" if usage.has_tokenizer else "image_processor"
    return (
        f"from transformers import pipeline\n{opening}"
        f'outputs = pipeline("{task}", model, {preparer}={folder})({example})'
    )


def generating_snippet(usage: Usage) -> str:
    """Code that generates with the ONNX files of an encoder-decoder."""
    kinds = {"input_ids": "Seq2SeqLM", "pixel_values": "Vision2Seq"}
    kind = f"ORTModelFor{kinds.get(str(usage.model.main_input_name), 'SpeechSeq2Seq')}"
    lines = [
        f"import torch\nfrom optimum.onnxruntime import {kind}  # pip install optimum-onnx\n",
        f'model = {kind}.from_pretrained("{MODEL_FOLDER}", use_io_binding=False)',
        'given = {n: torch.from_numpy(x) for n, x in inputs.items() if "decoder" not in n}',
        "outputs = model.generate(**given)",
    ]
    if "sample_rate" in usage.preprocessing:
        lines.append("texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)")
    return "\n".join(lines)


def _in_sentence_transformers(kind: str, call: str) -> str:
    return (
        f"from sentence_transformers import {kind}\n\n"
        f'model = {kind}("{MODEL_FOLDER}", backend="onnx")\noutputs = model.{call}'
    )
