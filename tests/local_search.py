"""Searches whose work runs in this process, for tests that are not about Ray."""

from unittest.mock import patch

from automl.commands.pools import SearchPool


def without_ray():
    def load(self, workload, data):
        self._job, self._here = workload.job, (workload, data)

    return patch.object(SearchPool, "load", load)
