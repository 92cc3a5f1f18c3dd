"""Checkpoints that were published quantised, loaded as the floats that their weights stand for."""

import copy
from collections.abc import Mapping
from typing import Any

from automl.errors import InputError, import_extra

_COMPRESSED_TENSORS = "compressed-tensors"
_METHODS = (_COMPRESSED_TENSORS, "fp8", "mxfp4")
"""Those that transformers undoes on a CPU, with no kernel from elsewhere."""


def loading_settings(stored: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The `quantization_config` under which `from_pretrained` gives what `in_float` takes."""
    if (method := stored.get("quant_method")) not in _METHODS:
        raise InputError(
            f"{where} is already quantised, by {method or 'an unnamed method'}, and only "
            f"{', '.join(_METHODS)} can be read. Start from its floating-point weights."
        )
    if method != _COMPRESSED_TENSORS:
        return {**stored, "dequantize": True}
    import_extra("compressed_tensors", "hf")
    # Dequantising on load would give every layer the first group's scheme.
    return {**stored, "use_optimized_inference": False}


def in_float(loaded: Any) -> Any:
    """A plain model of the same class, without scales and without hooks that round activations."""
    if compressor := getattr(getattr(loaded, "hf_quantizer", None), "compressor", None):
        compressor.decompress_model(loaded)
    config = copy.deepcopy(loaded.config)
    vars(config).pop("quantization_config", None)
    model = type(loaded).from_pretrained(
        None, config=config, state_dict=loaded.state_dict(), dtype=loaded.dtype, use_kernels=False
    )
    if model.can_generate():
        model.generation_config = loaded.generation_config
    return model
