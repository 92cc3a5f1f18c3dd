"""The settings that a sweep varies."""

from typing import Any

SweepSettings = dict[str, Any]
