"""For peers.py: quantises the plain float export with one peer. It needs no torch."""

import json
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnxruntime import quantization as ort

read_samples = runpy.run_path(str(Path(__file__).with_name("peers_judge.py")))["read_samples"]
_PRODUCTS = ["MatMul", "Gemm", "Attention"]
_FOR_HISTOGRAMS = 96
_AT_ONCE = 8


def is_transformer(folder: Path) -> bool:
    return bool(json.loads((folder / "about.json").read_text())["is_transformer"])


def prepared(folder: Path, *, fused: bool = False) -> Path:
    """The export after the pre-processing that ONNX Runtime recommends."""
    path = folder / ("fused.onnx" if fused else "prepared.onnx")
    if path.exists():
        return path
    if fused:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(folder / "original.onnx"), opt_level=0).save_model_to_file(str(path))
    else:
        ort.quant_pre_process(folder / "original.onnx", path, skip_symbolic_shape=True)
    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantiser infers its own, and refuses others.
    onnx.save(model, path)
    return path


def dynamic(folder: Path, path: Path, *, fused: bool = False, **settings: Any) -> None:
    """Convolutions stay in float, where they are faster than as ConvInteger."""
    ort.quantize_dynamic(
        prepared(folder, fused=fused),
        path,
        op_types_to_quantize=[*_PRODUCTS, "Gather", "EmbedLayerNormalization"],
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        **settings,
    )


class Reader(ort.CalibrationDataReader):
    """Gives samples a few at a time, as the calibrator holds all their activations."""

    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples[: len(samples) // _AT_ONCE * _AT_ONCE]
        self._coming = iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._coming = iter(self._samples[start_index:end_index])

    def get_next(self) -> Any:
        return next(self._coming, None)


def static(folder: Path, path: Path, *, percentile: bool = False) -> None:
    """A transformer's residual sums and norms stay in float, as they do not survive 8 bits."""
    samples = read_samples(folder / "calibration.npz")
    has_one_size = len({x.shape for sample in samples for x in sample.values()}) == 1
    at_once = _AT_ONCE if has_one_size else 1  # Its histograms take one shape at a time.
    ort.quantize_static(
        prepared(folder),
        path,
        Reader(samples[:_FOR_HISTOGRAMS] if percentile else samples),
        op_types_to_quantize=[*_PRODUCTS, "Conv"] if is_transformer(folder) else None,
        per_channel=True,
        activation_type=ort.QuantType.QUInt8,
        calibrate_method=ort.CalibrationMethod["Percentile" if percentile else "MinMax"],
        extra_options={"CalibStridedMinMax": at_once, "MatMulConstBOnly": True},
    )


def by_nncf(folder: Path, path: Path, *, mixed: bool = False) -> None:
    import nncf

    model = nncf.quantize(
        onnx.load(folder / "original.onnx"),
        nncf.Dataset(read_samples(folder / "calibration.npz")),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer(folder) else None,
        preset=nncf.QuantizationPreset.MIXED if mixed else None,
    )
    onnx.save(model, path)


class Peer(NamedTuple):
    tool: str
    settings: str
    make: Callable[[Path, Path], None]
    for_transformers: bool | None = None
    """Whether it is tried only on them, or only on others."""


_DYNAMIC, _STATIC = "`quantize_dynamic`", "`quantize_static`"
PEERS = {
    "dynamic": Peer(_DYNAMIC, "per channel", partial(dynamic, per_channel=True)),
    "dynamic-tensor": Peer(_DYNAMIC, "per tensor", dynamic, True),
    "dynamic-fused": Peer(
        _DYNAMIC, "per channel, fused", partial(dynamic, per_channel=True, fused=True), True
    ),
    "static": Peer(_STATIC, "per channel, min-max", static),
    "static-percentile": Peer(_STATIC, "per channel, percentile", partial(static, percentile=True)),
    "nncf": Peer("NNCF", "defaults", by_nncf, False),
    "nncf-mixed": Peer("NNCF", "mixed preset", partial(by_nncf, mixed=True), False),
    "nncf-transformer": Peer("NNCF", "for transformers", by_nncf, True),
}


def main() -> None:
    folder, name = Path(sys.argv[1]), sys.argv[2]
    started, unfinished = time.monotonic(), folder / "unfinished.onnx"
    PEERS[name].make(folder, unfinished)
    assert "automl" not in sys.modules
    (folder / f"{name}.seconds").write_text(f"{time.monotonic() - started:.0f}")
    unfinished.rename(folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
