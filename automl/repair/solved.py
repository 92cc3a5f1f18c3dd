"""Layers whose constraints were solved, kept so that none is solved twice."""

import copy
import json
import weakref
from collections.abc import Mapping
from functools import cached_property, partial
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from cachetools import LRUCache
from torch import Tensor

from automl.analysis.layers import Layer
from automl.models.attachments import Attachment, attachments_of
from automl.models.resizing import replace_tensors
from automl.models.tensors import from_bytes, metadata_of, to_bytes
from automl.models.torch_state import release_memory_after
from automl.models.upcasting import Packed, Upcast
from automl.repair.candidate import Candidate
from automl.repair.least_squares import shift_outputs

Kinds = Mapping[str, type[Attachment]]
_OFFSETS = "/offsets"


class Solved(NamedTuple):
    """One layer's weights under all its constraints, ready to be written into a candidate."""

    weight: Tensor
    offsets: Tensor | None
    """What brings the outputs' means back to where they were."""
    attachments: list[Attachment]

    def write(self, candidate: Candidate, layer: Layer) -> None:
        candidate.model.get_parameter(layer.weight_name).copy_(self.weight)
        if self.offsets is not None:
            shift_outputs(candidate.model, layer, self.offsets)
        for attachment in copy.deepcopy(self.attachments):
            attachment.install(candidate.model)
        release_memory_after(self.weight)

    def compact(self, candidate: Candidate) -> "Solved | Stored":
        """Its smallest form, just after it was written into the candidate."""
        last = attachments_of(candidate.model)[-1]
        if last.weight_bits is None:
            return self
        facts, tensors = last.store(candidate.model, resumable=True)
        return Stored(type(last), facts, _cloned(tensors), self.offsets, self.attachments[:-1])

    @property
    def nbytes(self) -> int:
        return _bytes([self.weight, self.offsets], self.attachments)


class Stored(NamedTuple):
    """A solved layer whose last constraint set its bits, as a weights file would hold it."""

    kind: type[Attachment]
    facts: dict[str, Any]
    tensors: dict[str, Tensor]
    offsets: Tensor | None
    earlier: list[Attachment]

    def write(self, candidate: Candidate, layer: Layer) -> None:
        last, own = self.kind.restore(layer.name, self.facts, _cloned(self.tensors), self.earlier)
        Solved(own["weight"], self.offsets, self.earlier).write(candidate, layer)
        last.install(candidate.model)

    def pack(self, candidate: Candidate, layer: Layer) -> None:
        """Frees the weight that was written. The candidate then decodes it whenever it is read."""
        if isinstance(weight := candidate.model.get_parameter(layer.weight_name), Upcast):
            decode = partial(self.kind.decoded, layer.name, self.facts, self.tensors, self.earlier)
            packed = Packed([decode], weight.shape, weight.stored_dtype)
            replace_tensors(candidate.model, {layer.weight_name: packed})

    @property
    def nbytes(self) -> int:
        return _bytes([*self.tensors.values(), self.offsets], self.earlier)


class SolvedLayers(LRUCache[str, Solved | Stored]):
    """Solved layers by key. Quantised ones that do not fit in memory go to a temporary file."""

    def __init__(self, room: int, kinds: Kinds) -> None:
        super().__init__(room, lambda each: each.nbytes)
        self._kinds, self._places = kinds, dict[str, tuple[int, int]]()

    def has(self, key: str) -> bool:
        return key in self or key in self._places

    def find(self, key: str, device: Any) -> Solved | Stored | None:
        if key in self or key not in self._places:
            return self.get(key)
        content = self.dump(key)
        described = json.loads(metadata_of(content)["layer"])
        tensors = {name: each.to(device) for name, each in from_bytes(content).items()}
        offsets = tensors.pop(_OFFSETS, None)
        return Stored(self._kinds[described["kind"]], described["facts"], tensors, offsets, [])

    def keep(self, key: str, layer: Solved | Stored) -> None:
        if layer.nbytes <= self.maxsize:
            self[key] = layer
        else:
            self._spill(key, layer)

    def popitem(self) -> tuple[str, Solved | Stored]:
        self._spill(*(item := super().popitem()))
        return item

    def release(self) -> None:
        """Frees the memory."""
        while self:
            self.popitem()

    def dump(self, key: str) -> bytes:
        """A layer as another worker's `adopt` takes it. It is empty for one that has no file."""
        if key not in self._places:
            return _dumped(key, self[key]) if key in self else b""
        start, size = self._places[key]
        self._file.seek(start)
        return self._file.read(size)

    def adopt(self, content: bytes) -> None:
        if (
            content
            and (key := json.loads(metadata_of(content)["layer"])["key"]) not in self._places
        ):
            self._places[key] = self._file.seek(0, 2), self._file.write(content)

    def _spill(self, key: str, layer: Solved | Stored) -> None:
        if key not in self._places:
            self.adopt(_dumped(key, layer))

    @cached_property
    def _file(self) -> IO[bytes]:
        file = TemporaryFile(prefix="automl-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _dumped(key: str, layer: Solved | Stored) -> bytes:
    if isinstance(layer, Solved) or layer.earlier:
        return b""
    described = {"key": key, "kind": layer.kind.kind, "facts": layer.facts}
    offsets = {} if layer.offsets is None else {_OFFSETS: layer.offsets}
    return to_bytes(layer.tensors | offsets, {"layer": json.dumps(described)})


def _cloned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Training moves the floats in place. The packed integers, which are nearly all, are shared."""
    return {name: e.clone() if e.is_floating_point() else e for name, e in tensors.items()}


def _bytes(tensors: list[Tensor | None], attachments: list[Attachment]) -> int:
    masks = (each.weight_mask for each in attachments)
    return sum(each.nbytes for each in (*tensors, *masks) if each is not None)
