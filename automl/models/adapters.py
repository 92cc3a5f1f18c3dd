"""PEFT's adapter folders, such as a LoRA's (Hu et al., 2022), which PEFT merges into the base."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from automl.errors import InputError, import_extra
from automl.models.checkpoints import read_weights
from automl.models.origins import Origin, note_origin
from automl.models.torch_state import seeded
from automl.models.user_code import blamed_on_input
from automl.text import read_text

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_GENERATION_FILE = "generation_config.json"
_MOST_CONFIG_BYTES = 2**22
_MERGE_IT = "Merge it with peft's merge_and_unload(), and give the folder that it is then saved in."
_KINDS = ("LORA", "IA3", "LOHA", "LOKR")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other initialisations also change the base's weights, which the adapter does not hold."""
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora")
_HARMLESS_CONFIGS = ("eva_config", "runtime_config")
"""Any other setting called `*_config` turns on a variant. Megatron's imports a module."""
_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}
"""For a task type, transformers' table of the classes that have its head."""


def is_adapter(folder: str | Path) -> bool:
    return Path(folder, ADAPTER_CONFIG).is_file()


@dataclass(frozen=True)
class Adapter:
    """An adapter's settings, and its tensors by their names in the base model."""

    folder: Path
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    origin: Origin

    @classmethod
    def read(cls, folder: Path, origin: Origin | None = None) -> Self:
        try:
            config = dict(json.loads(read_text(folder / ADAPTER_CONFIG, _MOST_CONFIG_BYTES)))
        except (TypeError, ValueError) as error:
            raise InputError(f"{folder / ADAPTER_CONFIG} is not a JSON object: {error}.") from error
        variants = [key for key in config if key.endswith("_config") or key in _VARIANTS]
        unusual = [key for key in variants if config[key] and key not in _HARMLESS_CONFIGS]
        unusual += ["peft_type"] * (config.get("peft_type") not in _KINDS)
        start = "init_lora_weights"
        unusual += [start] * (config.get(start, True) not in _PLAIN_STARTS)
        if unusual:
            setting = f"{unusual[0]}={config.get(unusual[0])}"
            raise InputError(f"The adapter in {folder} has {setting}. {_MERGE_IT}")
        files = [folder / name for name in ADAPTER_WEIGHTS]
        saved = read_weights(next(filter(Path.is_file, files), files[0]))
        tensors = {
            key.removeprefix("base_model.model.").replace(".base_layer.", "."): value
            for key, value in saved.items()
        }
        return cls(folder, config, tensors, origin or Origin(str(folder)))

    def architecture(self, model_type: str) -> str | None:
        """The transformers class that it was trained on, if that may not be the base's own."""
        from transformers.models.auto import modeling_auto

        if table := _HEADS.get(str(self.config.get("task_type"))):
            return getattr(modeling_auto, table).get(model_type)
        return (self.config.get("auto_mapping") or {}).get("base_model_class")

    @property
    def classes(self) -> int | None:
        """The outputs of the classifier that it holds."""
        head = re.compile(r"(classifier|score|classification_head)(\.out_proj)?\.weight")
        return next((len(each) for key, each in self.tensors.items() if head.fullmatch(key)), None)

    def merge_into(self, model: Any) -> None:
        """Changes the base model, in place, to compute what it does with the adapter."""
        peft = import_extra("peft", "hf")
        _fit_vocabulary(model, self.tensors)
        holders = defaultdict[int, list[str]](list)
        for name, weight in model.named_parameters(remove_duplicate=False):
            holders[id(weight)].append(name)
        trains = {n: w.requires_grad for n, w in model.named_parameters(remove_duplicate=False)}
        base = self.config.get("base_model_name_or_path")
        advice = f"Check that its base is {base}. Or: {_MERGE_IT}"
        with (
            blamed_on_input(f"Merging the adapter in {self.folder}", advice),
            warnings.catch_warnings(action="ignore"),
            seeded(0),
        ):
            adapted = peft.PeftModel.from_pretrained(
                model,
                str(self.folder),
                config=self._peft_config(peft),
                torch_device="cpu",
                strict_adapter_check="error",
            )
            _untie_targets(adapted, {n for names in holders.values() if names[1:] for n in names})
            adapted.merge_and_unload(safe_merge=True)
        for names in holders.values():
            _tie_if_equal(model, names)
        for name, weight in model.named_parameters():  # PEFT freezes them all.
            weight.requires_grad_(trains.get(name, True))
        note_origin(model, self.origin)
        if hasattr(model, "generation_config") and (file := self.origin.find(_GENERATION_FILE)):
            model.generation_config = type(model.generation_config).from_pretrained(file.parent)

    def _peft_config(self, peft: Any) -> Any:
        kind, settings = peft.PEFT_TYPE_TO_CONFIG_MAPPING[self.config["peft_type"]], {**self.config}
        # A later release's setting would be dropped, whatever it changes.
        for key in settings.keys() - kind.__dataclass_fields__.keys():
            if settings.pop(key):
                raise InputError(
                    f"The adapter in {self.folder} has {key}, which peft {peft.__version__} does "
                    f"not know. Upgrade peft. Or: {_MERGE_IT}"
                )
        if not settings.get("target_modules"):
            adapted = (key.partition(".lora_")[0] for key in self.tensors if ".lora_" in key)
            settings["target_modules"] = sorted(set(adapted)) or settings.get("target_modules")
        return kind(**settings)


def _untie_targets(adapted: nn.Module, tied: set[str]) -> None:
    """Or what is merged into a head would also change the embedding that shares its weight."""
    for name, module in adapted.named_modules():
        own = re.sub(r"^base_model\.model\.|\.base_layer|\.token_adapter", "", name)
        is_target = name.endswith(".base_layer") and not hasattr(module, "base_layer")
        if is_target and f"{own}.weight" in tied:
            module.weight = nn.Parameter(module.get_parameter("weight").detach().clone())


def _tie_if_equal(model: Any, names: list[str]) -> None:
    """A weight stays tied only if every module that held it has ended with the same value."""
    first, *others = map(model.get_parameter, names)
    is_tied = all(torch.equal(first, each) for each in others)
    for name in names[1:] if is_tied else ():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, first)
    if others and hasattr(model, "get_output_embeddings"):
        head = getattr(model.get_output_embeddings(), "weight", None)
        if any(model.get_parameter(name) is head for name in names):
            model.config.tie_word_embeddings = is_tied


def _fit_vocabulary(model: Any, saved: Mapping[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole table."""
    if not hasattr(model, "resize_token_embeddings") or model.main_input_name != "input_ids":
        return
    table = model.get_input_embeddings().weight
    name = next(name for name, each in model.named_parameters() if each is table)
    if name in saved and len(saved[name]) != len(table):
        model.resize_token_embeddings(len(saved[name]), mean_resizing=False)
