"""What a submitted job takes with it."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field, field_serializer, field_validator

from automl.job.section import Section

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_WRITTEN_PASSWORD = re.compile(r"://[^/@\s:]*:(?!\$\{\w+\}@)[^/@\s]+@")


class ClusterSettings(Section):
    pip: list[str] = []
    """Requirements that Ray installs for this job."""
    env: dict[str, str | None] = Field(default_factory=dict, repr=False)
    """Environment variables. One without a value takes the submitter's."""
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
