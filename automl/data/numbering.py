"""Which of a model's outputs each class name stands for, where only its predictions can tell."""

import importlib.util
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from automl.data.batch import Batch, run_model, tensors_in
from automl.data.splits import ClassNames, DataSource, Samples, Wrapped
from automl.errors import InputError, import_extra
from automl.models.conventions import IMAGENET_CLASSES, Conventions
from automl.models.precision import as_dtype
from automl.models.torch_state import seeded

_Numbers = NDArray[np.integer]
_SAMPLES, _SAMPLES_PER_CLASS, _SINGLE_SAMPLES, _BATCH = 128, 8, 24, 8
_LEAST_GAIN, _GAIN_OF_ANOTHER_ORDER = 0.1, 0.5
"""Shares of the way from chance to a perfect score."""
_ADVICE = (
    "List a name for each of the model's outputs, in order, in data.classes, or set "
    "data.label=false to do without labels."
)


@dataclass(frozen=True)
class _Reading:
    """One way to number the classes: the output of each name, and how that is said."""

    outputs: tuple[int, ...]
    rule: str
    is_order: bool = False
    """Whether it only counts the names off, so that a missing class shifts all after it."""


@dataclass(frozen=True, eq=False)
class Renumbered(Wrapped):
    """A split whose class numbers go through a table or, without one, are left out."""

    samples: Samples
    table: torch.Tensor | None

    def changed(self, batch: Batch) -> Batch:
        return Batch(batch.inputs, None if self.table is None else self.table[batch.target])

    def fingerprint(self) -> str:
        return self.samples.fingerprint()


def are_self_numbering(names: Sequence[str]) -> bool:
    """Whether each name gives its own output, whichever other classes are present."""
    return all(map(str.isdecimal, names)) or _are_wordnet_ids(names)


def numbered_for(model: nn.Module, source: DataSource, known: Conventions) -> DataSource:
    """The source with the numbering that the model's predictions bear out, or without labels."""
    found = source.class_names
    if found is None or known.targets not in ("auto", "classes"):
        return source
    first = next(iter(source.parts.values()))
    if (tried := _logits(model, first, [0, 0])) is None:
        return source  # It is no classifier of this data, and the task will say why.
    width = tried.shape[1]
    try:
        reading = _chosen(model, first, found, known, width)
    except _Unnumbered as problem:
        return replace(
            source,
            parts={part: Renumbered(each, None) for part, each in source.parts.items()},
            preprocessing=source.preprocessing | {"classes": known.classes},
            label_problem=f"{problem} {_ADVICE}",
        )
    source = replace(source, label_origin=f"{source.label_origin}, {reading.rule}")
    if reading.outputs == tuple(range(len(found.names))):
        return source
    names = dict(enumerate(known.classes or ())) | dict(
        zip(reading.outputs, found.names, strict=True)
    )
    classes = [names.get(output, f"output {output}") for output in range(max(width, 2))]
    is_quantity = width == 1 and len(found.names) > 2
    table = torch.tensor(reading.outputs, dtype=torch.float32 if is_quantity else torch.int64)
    return replace(
        source,
        parts={part: Renumbered(each, table) for part, each in source.parts.items()},
        preprocessing=source.preprocessing | {"classes": None if is_quantity else classes},
    )


class _Unnumbered(Exception):
    """Why the classes cannot be numbered."""


def _chosen(
    model: nn.Module, samples: Samples, found: ClassNames, known: Conventions, width: int
) -> _Reading:
    names, count = found.names, max(width, 2)
    if width == 1 and len(names) > 2 and all(map(str.isdecimal, names)):
        return _Reading(tuple(map(int, names)), "as the quantity that the one output predicts")
    counts = f"The data has {len(names)} classes ({_few(names)}) and the model {width} output(s)"
    if not (readings := _readings(found, count)):
        raise _Unnumbered(f"{counts}.")
    rows = _probed_rows(found.codes, readings)
    logits = _logits(model, samples, rows)
    assert logits is not None
    codes, predicted = found.codes[rows], _predictions(logits)
    labels = {each: np.array(each.outputs)[codes] for each in readings}
    best = max(readings, key=lambda each: (labels[each] == predicted).sum())
    is_borne_out = _gain(predicted, labels[best]) >= _LEAST_GAIN

    # A class that looks like one which was not tried is no sign of another order.
    untried = set(best.outputs) - set(labels[best].tolist()) if is_borne_out else set()
    fitted = _fitted_labels(codes, predicted, untried)
    is_better = _gain(predicted, fitted) >= _GAIN_OF_ANOTHER_ORDER
    if is_better and _beats(fitted, labels[best], predicted, 3) and not known.is_untrained:
        moved = (fitted == predicted) & (fitted != labels[best])
        code, output = Counter(zip(codes[moved], fitted[moved], strict=True)).most_common(1)[0][0]
        raise _Unnumbered(
            f"{counts}. Numbered {best.rule}, {names[code]!r} is output {best.outputs[code]}, but "
            f"the model gives its samples output {output}: a class is missing, or the order is "
            "another."
        )
    if not is_borne_out:
        is_plain = len(readings) == 1 and len(names) == count and not known.classes
        if is_plain or known.may_guess:
            return readings[0]
        own = f" Its own classes are {_few(known.classes)}." if known.classes else ""
        raise _Unnumbered(
            f"{counts}, and its predictions bear out no numbering of them.{own} "
            "Check data.mean and data.std too."
        )
    if not known.may_guess:
        for rival in (each for each in readings if each != best):
            if not _beats(labels[best], labels[rival], predicted, 2):
                raise _Unnumbered(
                    f"{counts}. They may be numbered {best.rule} or {rival.rule}, and the model's "
                    "predictions do not tell which."
                )
        # If the last class is in its place, no class before it is missing.
        last = max(best.outputs)
        commonest = Counter(predicted[labels[best] == last].tolist()).most_common(1)
        if best.is_order and last + 1 < count and last not in dict(commonest):
            raise _Unnumbered(f"{counts}, and it is not clear which classes are missing.")
    return replace(best, rule=f"{best.rule}, which the model's predictions bear out")


def _readings(found: ClassNames, count: int) -> list[_Reading]:
    """The usual numberings that fit `count` outputs, each once and the likeliest first."""
    names, readings = found.names, []
    if all(map(str.isdecimal, names)):
        readings += [
            _Reading(tuple(int(name) for name in names), "by their own numbers"),
            _Reading(tuple(int(name) - 1 for name in names), "by their own numbers, from 1"),
        ]
    if count == IMAGENET_CLASSES and _are_wordnet_ids(names) and importlib.util.find_spec("timm"):
        ids = import_extra("timm").data.ImageNetInfo().label_names()
        places = {name: place for place, name in enumerate(ids)}
        readings.append(_Reading(tuple(places.get(n, -1) for n in names), "as in ImageNet"))
    orders: dict[str, Any] = {
        "in alphabetical order": None,
        "in alphabetical order, ignoring case": str.casefold,
        "in the order of the numbers in their names": _natural,
    }
    with_empty = [*names, *found.empty]
    for listed in (with_empty, names) if len(with_empty) == count else (names, with_empty):
        for rule, key in orders.items():
            places = {name: place for place, name in enumerate(sorted(listed, key=key))}
            readings.append(_Reading(tuple(places[name] for name in names), rule, True))
    distinct: dict[tuple[int, ...], _Reading] = {}
    for each in readings:
        is_one_each = len(set(each.outputs)) == len(names)
        if is_one_each and min(each.outputs) >= 0 and max(each.outputs) < count:
            distinct.setdefault(each.outputs, each)
    return list(distinct.values())


def _natural(name: str) -> list[Any]:
    return [int(e) if n % 2 else e for n, e in enumerate(re.split(r"(\d+)", name.casefold()))]


def _are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def _probed_rows(codes: _Numbers, readings: Sequence[_Reading]) -> list[int]:
    """Several samples of each class, starting with the classes that tell the most."""
    tables = np.array([each.outputs for each in readings])
    is_disputed, last = (tables != tables[0]).any(0), set(tables.argmax(1).tolist())
    present = np.unique(codes).tolist()
    each = max(_SAMPLES_PER_CLASS, _SAMPLES // len(present))
    wanted = _SAMPLES if len(codes) > len(present) else _SINGLE_SAMPLES
    generator = np.random.default_rng(0)
    rows: list[int] = []
    for code in sorted(present, key=lambda c: (c in last, is_disputed[c], c), reverse=True):
        if len(rows) < wanted:
            rows += generator.permutation(np.flatnonzero(codes == code))[:each].tolist()
    return rows


@torch.no_grad()
def _logits(model: nn.Module, samples: Samples, rows: Sequence[int]) -> torch.Tensor | None:
    """[sample, output], or None if the model gives nothing of that shape."""
    dtype = next((each.dtype for each in model.parameters()), torch.float32)
    found = []
    for start in range(0, len(rows), _BATCH):
        batch = samples.batch(rows[start : start + _BATCH])
        try:
            with seeded(0):
                outputs = run_model(model, as_dtype(batch.inputs, dtype))
            has_logits = isinstance(outputs, dict) and "logits" in outputs
            logits = tensors_in(outputs["logits"] if has_logits else outputs)[0]
        except InputError:
            raise
        except Exception:  # The model's own code may raise anything.
            return None
        if logits.shape[:1] != (len(batch),) or sum(size > 1 for size in logits.shape[1:]) > 1:
            return None
        found.append(logits.float().reshape(len(batch), -1))
    return torch.cat(found)


def _predictions(logits: torch.Tensor) -> _Numbers:
    if logits.shape[1] > 1:
        return logits.argmax(1).numpy()
    are_probabilities = bool(((logits >= 0) & (logits <= 1)).all())
    return (logits[:, 0] > (0.5 if are_probabilities else 0)).long().numpy()


def _gain(predicted: _Numbers, labels: _Numbers) -> float:
    """How far the hits are from chance towards all; 0 if luck could explain them."""
    chance, count = float((predicted[:, None] == labels).mean()), len(labels)
    excess = int((predicted == labels).sum()) - chance * count
    luck = max(2.5 * math.sqrt(count * chance * (1 - chance)), 2)
    return excess / (count * (1 - chance)) if excess > luck else 0.0


def _beats(one: _Numbers, other: _Numbers, predicted: _Numbers, errors: float) -> bool:
    """A sign test: whether `one` has more hits, by this many standard errors."""
    ahead = (one == predicted).astype(int) - (other == predicted)
    return bool(ahead.sum() >= errors * math.sqrt(max(np.abs(ahead).sum(), 1)))


def _fitted_labels(codes: _Numbers, predicted: _Numbers, barred: set[int]) -> _Numbers:
    """Each sample's label by the numbering that best fits the other half of the samples."""
    labels, is_odd = np.full(len(codes), -1), np.arange(len(codes)) % 2 == 1
    for half in (is_odd, ~is_odd):
        outputs: dict[int, int] = {}
        pairs = Counter(zip(codes[~half].tolist(), predicted[~half].tolist(), strict=True))
        for (code, output), _ in pairs.most_common():
            if output not in barred and output not in outputs.values():
                outputs.setdefault(code, output)
        labels[half] = [outputs.get(code, -1) for code in codes[half].tolist()]
    return labels


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
