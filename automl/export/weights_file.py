"""The weights file: a compressed model's tensors as safetensors, and how to put them back.

Its metadata lists the model's structural edits, its changed size attributes, and its attachments,
which store masked or quantised weights in their own compact form.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from automl.errors import InputError
from automl.methods.registry import attachment_kinds
from automl.models.attachments import Attachment, attachments_of, remove_attachments, weight_name
from automl.models.cloning import clone_without_weights, named_tensors, unique_state
from automl.models.edits import Edit, edits_of, parse_edits, replay_edits
from automl.models.experts import split_state
from automl.models.precision import Dtypes, dtypes_of, remembers_dtypes, stays_packed, stored_bytes
from automl.models.resizing import first_sizes, replace_tensors, set_sizes, size_at
from automl.models.state_matching import load_state
from automl.models.tensors import file_size, from_bytes, metadata_of, to_bytes, to_file
from automl.models.torch_state import release_memory_after
from automl.models.upcasting import Packed, held_like
from automl.runs.artifacts import Artifact

_PLAIN_FORMAT, _EDITED_FORMAT = 1, 2
"""Only a file with edits, a packed fused matrix or other types than float32 needs the second."""
_METADATA_KEY = "automl"
_LARGE_WEIGHT = 2**19


class _Stored(NamedTuple):
    weights: dict[str, Tensor]
    attachments: list[Attachment]
    sizes: dict[str, int]
    edits: tuple[Edit, ...]


def dump_weights(model: nn.Module, *, resumable: bool = False) -> bytes:
    """The file's content. A `resumable` one also holds what only further training needs."""
    return to_bytes(*_tensors_and_metadata(model, resumable))


def weights_artifact(model: nn.Module, *, resumable: bool = False) -> Artifact:
    """The same file, to be passed between stages."""
    return Artifact.written_by(partial(to_file, *_tensors_and_metadata(model, resumable)))


def _tensors_and_metadata(
    model: nn.Module, resumable: bool
) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors, packed, entries = _contents(model, resumable)
    described = described_structure(model) | {"attachments": entries}
    if any(weight_name(model, target) == target for _, target, _ in entries):
        described["format"] = _EDITED_FORMAT
    if not resumable:
        dtypes = dtypes_of(model)
        tensors = {name: dtypes.stored(name, each) for name, each in tensors.items()}
    return tensors | packed, {_METADATA_KEY: json.dumps(described, separators=(",", ":"))}


def described_structure(model: nn.Module) -> dict[str, Any]:
    """The file's metadata, without any attachment."""
    sizes = {path: size_at(model, path) for path in sorted(first_sizes(model))}
    described = {"format": _PLAIN_FORMAT, "attachments": [], "sizes": sizes}
    if edits := edits_of(model):
        described |= {"format": _EDITED_FORMAT, "edits": [edit.model_dump() for edit in edits]}
    if (dtypes := dtypes_of(model)) != Dtypes() or remembers_dtypes(model):
        described |= {"format": _EDITED_FORMAT, "dtypes": dtypes.dump()}
    return described


def file_bytes(model: nn.Module) -> int:
    """The size of the model's weights file, header included."""
    return file_size(*_tensors_and_metadata(model, resumable=False))


def weight_bytes(model: nn.Module) -> int:
    """The size of the tensors in the model's weights file."""
    tensors, packed, _ = _contents(model, resumable=False)
    return stored_bytes(model, tensors) + sum(tensor.nbytes for tensor in packed.values())


def stored_dtypes(content: bytes) -> Dtypes | None:
    """The types of the model in a weights file, unless they always were all float32."""
    try:
        return Dtypes.parse(json.loads(metadata_of(content)[_METADATA_KEY])["dtypes"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return None  # If the file is damaged, restoring it says so.


def _contents(
    model: nn.Module, resumable: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor], list[Any]]:
    """The model's plain tensors, its attachments' tensors, and their entries in the metadata."""
    attachments = attachments_of(model)
    replaced = {id(tensor) for each in attachments for tensor in each.replaces(model)}
    tensors = {name: each for name, each in unique_state(model).items() if id(each) not in replaced}
    packed, entries = dict[str, Tensor](), []
    for attachment in attachments:
        facts, own = attachment.store(model, resumable=resumable)
        entries.append([attachment.kind, attachment.target, facts])
        packed |= {f"{attachment.target}:{name}": tensor for name, tensor in own.items()}
        for weight in attachment.replaces(model):
            release_memory_after(weight)
    return tensors, packed, entries


def restore_weights(model: nn.Module, content: bytes) -> None:
    """Makes the model the one that was stored: its edits, its shapes, its weights.

    The model may be the original or any compressed form of it. If the file is damaged or for
    another architecture, this raises InputError and leaves the model as it was.
    """
    stored = _unpack(content, packs=stays_packed(model))
    if stored.edits != edits_of(model):
        trial = clone_without_weights(model)
        try:
            _restructure(trial, stored)
        except InputError as error:
            raise InputError(
                f"The stored weights are for another architecture. {error} "
                "Pass the model that was compressed."
            ) from error
        _matched_weights(trial, stored)
        _restructure(model, stored)
    weights = _matched_weights(model, stored)
    own, tensors = unique_state(model), named_tensors(model)
    stored.weights.clear()
    # Large weights are swapped one at a time, so that the model is never in memory twice.
    swapped = {}
    for name in filter(tensors.__contains__, own):
        if own[name].shape != weights[name].shape or own[name].numel() >= _LARGE_WEIGHT:
            swapped[name] = held_like(own[name], weights.pop(name))
            release_memory_after(swapped[name])
    remove_attachments(model)
    replace_tensors(model, swapped)
    set_sizes(model, first_sizes(model) | stored.sizes)
    load_state(model, weights, strict=False)
    for attachment in stored.attachments:
        attachment.install(model)


def _restructure(model: nn.Module, stored: _Stored) -> None:
    remove_attachments(model)
    replay_edits(model, stored.edits)


def _matched_weights(model: nn.Module, stored: _Stored) -> dict[str, Tensor]:
    """The stored weights under the model's names, which differ where tensors are tied."""
    own, tensors, weights = (
        unique_state(model),
        named_tensors(model),
        split_state(model, stored.weights),
    )
    first_names = {id(tensor): name for name, tensor in own.items()}
    # An attachment restores `weight`, also where its target is itself the parameter.
    targets = {f"{a.target}.weight": a.target for a in stored.attachments if a.target in tensors}
    weights = {targets.get(name, name): each for name, each in weights.items()}
    weights = {first_names.get(id(tensors.get(name)), name): each for name, each in weights.items()}
    different = sorted(own.keys() ^ weights.keys())
    different += [name for name in own if name in weights and own[name].ndim != weights[name].ndim]
    different += [path for path in stored.sizes if size_at(model, path) is None]
    if different:
        raise InputError(
            f"The stored weights are for another architecture: they differ at {different[0]}. "
            "Pass the model that was compressed."
        )
    return weights


def _unpack(content: bytes, *, packs: bool) -> _Stored:
    weights, kinds = from_bytes(content), attachment_kinds()
    attachments: list[Attachment] = []
    try:
        described = json.loads(metadata_of(content).get(_METADATA_KEY, "{}"))
        entries = described.get("attachments", [])
        is_later = described.get("format", _PLAIN_FORMAT) > _EDITED_FORMAT
        if is_later or any(kind not in kinds for kind, *_ in entries):
            raise InputError(
                "The weights were written by a later release. Upgrade automl-compress."
            )
        sizes, edits = described.get("sizes", {}), parse_edits(described.get("edits", []))
        if not all(type(size) is int and size > 0 for size in sizes.values()):
            raise ValueError("a size is not a positive whole number")
        dtypes = Dtypes.parse(described["dtypes"]) if "dtypes" in described else None
        last_entries, packed = {entry[1]: entry for entry in entries}, _packed_names(weights)
        for entry in entries:
            kind, target, facts = entry
            own = {name: weights[f"{target}:{name}"] for name in packed[target]}
            attachment, replaced = kinds[kind].restore(target, facts, own, attachments)
            decode = partial(attachment.decoded, target, facts, own, attachments.copy())
            attachments.append(attachment)
            for name, tensor in replaced.items():
                path = f"{target}.{name}".lstrip(".")
                weights[path] = dtypes.stored(path, tensor) if dtypes else tensor
                if packs and name == "weight" and tensor.numel() >= _LARGE_WEIGHT:
                    weights[path] = Packed([decode], tensor.shape, weights[path].dtype)
                release_memory_after(tensor)
            if last_entries[target] is entry:
                for name in own:
                    del weights[f"{target}:{name}"]
    except InputError:
        raise
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The packed weights are damaged ({error!r}). Copy them again.") from error
    return _Stored(weights, attachments, sizes, edits)


def _packed_names(stored: Mapping[str, Tensor]) -> defaultdict[str, list[str]]:
    """By their target, the names of the attachments' tensors."""
    names = defaultdict[str, list[str]](list)
    for target, colon, name in (each.rpartition(":") for each in stored):
        names[target] += [name] if colon else []
    return names
