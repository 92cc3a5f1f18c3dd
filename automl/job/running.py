"""The settings that say what a job may take: workers and time."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from automl.job.section import Auto, Section


class WorkerSettings(Section):
    count: PositiveInt | Auto = "auto"
    gpus_per_worker: NonNegativeFloat | Auto = "auto"
    threads: PositiveInt = 1
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    start_timeout: PositiveFloat = 600.0
    work_timeout: PositiveFloat = 3600.0
    retries: NonNegativeInt = 2


TimeLimit = PositiveFloat
