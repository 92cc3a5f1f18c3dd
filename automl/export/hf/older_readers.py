"""The keys by which transformers 4 and Ollama's importer know what transformers 5 has renamed.

They do not fail without them: they assume a `rope_theta` of 10,000, and give wrong outputs.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

_ROPE = "rope_parameters"


def with_older_keys(saved: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The content of a config.json, with its rotary settings also in their older spelling."""
    inner = {
        name: with_older_keys(saved[name], getattr(config, name))
        for name in config.sub_configs
        if isinstance(saved.get(name), Mapping)
    }
    content = {**saved, **inner}
    if not saved.get(_ROPE):
        return content
    # The library still reads a family's old keys, so it can say which spelling is that family's.
    without = {key: value for key, value in content.items() if key != _ROPE}
    spellings = list(_spellings(saved[_ROPE]))
    fitting = (keys for keys in spellings if _rope_of(config, without | keys) == saved[_ROPE])
    return content | next(fitting, spellings[0] if "rope_theta" in saved[_ROPE] else {})


def with_older_tokenizer_keys(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a tokenizer_config.json, in the words that both releases read."""
    content = dict(saved)
    if content.get("tokenizer_class") == "TokenizersBackend":
        content["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(content.get("extra_special_tokens"), list):
        content["additional_special_tokens"] = content.pop("extra_special_tokens")
    return content


def _spellings(rope: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    full = rope.get("full_attention") or rope
    theta, share = full.get("rope_theta"), full.get("partial_rotary_factor")
    scaling = {k: v for k, v in full.items() if k not in ("rope_theta", "partial_rotary_factor")}
    usual = {"rope_theta": theta}
    usual |= {"rope_scaling": scaling} if scaling.get("rope_type", "default") != "default" else {}
    usual |= {} if share is None else {"partial_rotary_factor": share}
    if local := (rope.get("sliding_attention") or {}).get("rope_theta"):
        yield usual | {"rope_local_base_freq": local}
        yield usual | {"global_rope_theta": theta, "local_rope_theta": local}
    else:
        yield usual
        yield usual | {"rotary_emb_base": theta, "rotary_pct": share}


def _rope_of(config: Any, content: Mapping[str, Any]) -> Any:
    try:
        return type(config).from_dict(copy.deepcopy(content)).to_dict().get(_ROPE)
    except Exception:  # Each config raises what it likes.
        return None
