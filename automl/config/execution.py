"""The sections that say where a job runs: workers, time, the cluster and the timed device."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from automl.config.section import Auto, Section

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+\.?\d*|\.\d+) ?(s|min|m|h|d) ?"
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_WRITTEN_PASSWORD = re.compile(r"://[^/@\s:]*:(?!\$\{\w+\}@)[^/@\s]+@")


def _seconds(written: Any) -> Any:
    if not isinstance(written, str):
        return written
    text = written.strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(_DURATION_PART, text))
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{written!r} is not a time. Write seconds, or 90s, 10m or 2h") from None


Duration = Annotated[PositiveFloat, BeforeValidator(_seconds)]
TimeLimit = Duration


class WorkerSettings(Section):
    """`workers`: the number of Ray workers, their resources, retries and arithmetic."""

    count: NonNegativeInt | Auto = "auto"
    """The most workers. `auto` takes what the nodes can hold, up to `search.lag`. With 0 there is
    no Ray, and all work runs in the process that searches."""
    gpus_per_worker: NonNegativeFloat | Auto = "auto"
    """A share of a GPU, or whole ones. `auto` uses GPUs if the nodes that are up have any."""
    threads: PositiveInt | Auto = "auto"
    """`auto` is one for a Ray worker, and all of torch's for work in this process."""
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Ray's custom resources that each worker holds."""
    start_timeout: Duration = 600.0
    """The seconds to wait for a worker before the run stops."""
    work_timeout: Duration = 3600.0
    """The seconds after which a piece of work counts as hung."""
    retries: NonNegativeInt = 2
    """How often failed work is tried again."""
    precision: Literal["mixed", "float32"] = "mixed"
    """`mixed` trains, and screens unquantised models, under autocast on a GPU, and recovers in
    bfloat16 on a CPU that has it. `float32` also turns TF32 off."""
    deterministic: bool = False
    """Whether a GPU uses only kernels that give the same result every time, which is slower."""
    offload: bool | Auto = "auto"
    """Whether weights stay in host memory, and go to the GPU only while they are used. `auto` does
    so if they would take over a third of its memory, unless the job fine-tunes."""

    @property
    def threads_each(self) -> int:
        """Of a Ray worker."""
        return 1 if self.threads == "auto" else self.threads

    @model_validator(mode="after")
    def _ray_can_give_it(self) -> Self:
        for name, key in (("CPU", "threads"), ("GPU", "gpus_per_worker")):
            if name in self.resources:
                raise ValueError(f"{name} is not a custom resource. Use workers.{key}")
        for name, amount in {"gpus_per_worker": self.gpus_per_worker, **self.resources}.items():
            if amount != "auto" and amount > 1 and amount % 1:
                raise ValueError(f"{name} is {amount:g}. Give a share below 1 or a whole number")
        return self


class ClusterSettings(Section):
    """`cluster`: the packages, variables and files that a job submitted to Ray Jobs needs."""

    pip: list[str] = []
    """Requirements that Ray installs for this job."""
    env: dict[str, str | None] = Field(default_factory=dict, repr=False)
    """Environment variables, as names or a mapping. One without a value takes the submitter's."""
    files: list[str] = []
    """Files, folders or patterns to send, besides those that the job names."""
    paths: list[str] = []
    """Places that the cluster has itself. Nothing under them is sent."""

    @field_validator("env", mode="before")
    @classmethod
    def _checked_without_quoting(cls, given: Any) -> Any:
        """Pydantic's own messages would repeat the value."""
        if isinstance(given, str):
            given = [given]
        if isinstance(given, list) and all(isinstance(name, str) for name in given):
            given = dict.fromkeys(given)
        if not isinstance(given, Mapping) or not all(
            _VARIABLE_NAME.fullmatch(str(name)) and isinstance(value, str | None)
            for name, value in given.items()
        ):
            raise ValueError(
                "write a list of names, such as [HF_TOKEN], or a mapping of names to text"
            )
        return given

    @field_validator("pip")
    @classmethod
    def _without_passwords(cls, requirements: list[str]) -> list[str]:
        if any(_WRITTEN_PASSWORD.search(each) for each in requirements):
            raise ValueError(
                "a password there would be stored with the run. Write ${NAME} in its place, "
                "and list NAME in cluster.env"
            )
        return requirements

    @field_serializer("env")
    def _names_only(self, env: dict[str, str | None]) -> dict[str, None]:
        return dict.fromkeys(env)


class LatencySettings(Section):
    """`latency`: the runtime and device on which the model is timed, or a table of timings."""

    runtime: Literal["onnxruntime", "torch"] = "onnxruntime"
    """It runs `model.onnx`, or for `torch` `model.pt2`. That format must be in `export.formats`."""
    device: Literal["cpu", "cuda"] = "cpu"
    """What is timed. `cuda` has never been run."""
    batch_size: PositiveInt = 1
    """The samples in a timed call."""
    threads: PositiveInt = 1
    """The runtime's threads."""
    table: str | None = None
    """A file from `automl profile`. Without one, the search measures its own, in seconds."""
    multiple: PositiveInt = 8
    """Widths and ranks are multiples of this, doubled for every doubling of a layer beyond 32 times
    it."""

    @property
    def format(self) -> Literal["onnx", "pt2"]:
        """The exported file that the runtime runs."""
        return "onnx" if self.runtime == "onnxruntime" else "pt2"
