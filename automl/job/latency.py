"""The section that says where and how a latency budget is measured."""

from typing import Literal

from pydantic import PositiveInt

from automl.job.section import Section


class LatencySettings(Section):
    runtime: Literal["onnxruntime", "torch"] = "onnxruntime"
    device: Literal["cpu", "cuda"] = "cpu"
    batch_size: PositiveInt = 1
    threads: PositiveInt = 1
    table: str | None = None
    multiple: PositiveInt = 8

    @property
    def format(self) -> Literal["onnx", "pt2"]:
        """The exported file that the runtime runs."""
        return "onnx" if self.runtime == "onnxruntime" else "pt2"
