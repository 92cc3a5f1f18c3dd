"""A pool that gives data-parallel legs to a team, and all other work to another pool."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from automl.distributed.session import check_machine, ray_session
from automl.distributed.shipping import pack
from automl.distributed.team import Team
from automl.evaluation.bench import Bench
from automl.evaluation.tuning import Tune
from automl.evaluation.work import P, Pool, Work
from automl.task.data import Data


class _TeamPool:
    def __init__(self, others: Pool, bench: Bench, data: Data, stack: ExitStack) -> None:
        self._others, self._job, self._stack = others, bench.job, stack
        self._packed = pack(bench, "model"), pack(data, "data")
        self._team: Team | None = None

    def share(self, study: bytes) -> None:
        self._others.share(study)

    def submit(self, work: Work[P]) -> Future[P]:
        if not isinstance(work, Tune) or work.workers == 1:
            self._team = None
            self._stack.close()  # The team's processors are needed here.
            return self._others.submit(work)
        if self._team is None:
            self._stack.enter_context(ray_session(self._job, None))
            bench, data = self._stored = [ray.put(each) for each in self._packed]
            self._team = Team(bench, data, work.workers, self._job.workers)
            self._stack.callback(self._team.close)
        future: Future[Any] = Future()
        future.set_result(self._team.run(work))
        return future


@contextmanager
def team_pool(others: Pool, bench: Bench, data: Data) -> Iterator[Pool]:
    """Ray runs only while the team trains."""
    check_machine(bench.job, None)
    with ExitStack() as stack:
        yield _TeamPool(others, bench, data, stack)
