"""One sample as the model gets it, so that a user can see whether the data was understood."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from automl.data.batch import tensors_in
from automl.data.loading import Data
from automl.data.splits import origin


def first_sample(data: Data) -> dict[str, Any]:
    """The first training sample's place, its decoded inputs, its label and the label's origin."""
    batch = data.train.batch([0])
    text = None
    if data.tokenizer is not None and isinstance(batch.inputs, Mapping):
        ids, mask = batch.inputs["input_ids"][0], batch.inputs.get("attention_mask")
        text = data.tokenizer.decode(ids if mask is None else ids[mask[0].bool()])
    label: float | str | None = None
    classes = data.preprocessing.get("classes") or ()
    if isinstance(batch.target, Tensor) and batch.target.numel() == 1:
        label = batch.target.item()
    elif batch.target is not None:
        label = "; ".join(map(_described, tensors_in(batch.target)))
    return {
        "origin": origin(data.train, 0),
        "inputs": [_described(each) for each in tensors_in(batch.inputs)],
        "text": text,
        "label": label,
        "class": classes[label] if isinstance(label, int) and 0 <= label < len(classes) else None,
        "label_origin": None if label is None else data.label_origin,
        "label_problem": data.label_problem,
    }


def _described(values: Tensor) -> str:
    shape = "x".join(map(str, values.shape[1:] if values.shape[:1] == (1,) else values.shape))
    form = ".4g" if values.is_floating_point() else "d"
    ends = [format(end.item(), form) for end in values.aminmax()] if values.numel() else []
    span = f" from {' to '.join(ends)}" if ends else ""
    return f"{shape or 1} {str(values.dtype).removeprefix('torch.')}{span}"
