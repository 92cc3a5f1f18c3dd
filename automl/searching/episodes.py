"""The agent's search: it proposes policies, workers screen them, and a journal records them."""

from collections import deque
from concurrent.futures import Future
from functools import cached_property
from typing import NamedTuple

import numpy as np

from automl.agents.protocol import Agent, SearchProblem
from automl.agents.registry import make_agent
from automl.config.section import number
from automl.envs.budget import positions_of
from automl.envs.moves import untried
from automl.envs.protocol import Levels
from automl.envs.rewards import log_scale
from automl.envs.surrogate import Surrogate
from automl.errors import AutomlError
from automl.methods.budgeted import BudgetedSpace
from automl.models.torch_state import torch_threads
from automl.runs.episodes import EPISODES_JOURNAL, Episode
from automl.runs.folder import read_episodes
from automl.runs.storage.store import Journal, Store
from automl.runs.work_results import Scores
from automl.searching.context import RunContext
from automl.searching.deadline import Pieces
from automl.searching.error_model import ErrorModel
from automl.searching.goals import WithinBudget
from automl.searching.planner import Planner
from automl.searching.stages import SEARCHING
from automl.searching.transfer import SearchStart, carried_over, carried_scales, save_agent
from automl.workers.candidates import Screen
from automl.workers.work import WorkFailed

_HOPELESS_EPISODES = 24
"""A search whose first episodes all fail is stopped, with their error."""
_TIME_CUT = "more episodes"


class AgentSearch:
    """An agent with its episodes, which it plays a round at a time.

    Proposal k is made from the rewards of exactly the episodes up to k - lag and of earlier rounds,
    so the result does not depend on the number of workers or their speed. A resumed search tells a
    new agent the journal's episodes in place of what it proposes, at no cost to the workers.
    """

    def __init__(self, context: RunContext, goal: WithinBudget, planner: Planner) -> None:
        self._context, self._planner, self._log = context, planner, _EpisodeLog(context)
        self._search, self._curves = context.job.search, planner.sensitivity.curves
        sensitivities = [float(curve[len(curve) // 2]) ** 0.5 for curve in self._curves]
        self._space = BudgetedSpace(context.space, goal.limits, sensitivities)
        sized = self._space if goal.fills_limits else goal.space_of(goal.race.incumbent)
        self._start = SearchStart(self._space, planner.guess(sized), goal.fills_limits)
        self._to_beat = self._start.prior if self._search.prior else sized.uniform()
        self._tried = {self._to_beat}
        self._wanted = number(self._search.episodes)
        self.told, self.stopped_early = 0, False
        self.prior_reward: float | None = None

    @property
    def episodes(self) -> list[Episode]:
        return self._log.episodes

    def run(self, count: int, afterwards: Pieces) -> bool:
        """Plays up to so many more episodes, if they leave time for `afterwards`. False if none."""
        first, lag = self.told, number(self._search.lag)
        asked, last = first, min(first + count, self._wanted)
        if first == last or not self._has_time(asked, lag, afterwards):
            return False
        self._context.begin(SEARCHING, last - first)
        # One thread: the cores belong to the workers, and the result must not depend on them.
        with torch_threads(1):
            surrogate, correction = self._problem.surrogate, self._planner.correction
            if self._search.prior:
                fidelity = self._planner.fidelity
                surrogate.correct(correction.log_factors(fidelity), correction.traits(fidelity))
            while asked < last and self._has_time(asked, asked - self.told + 1, afterwards):
                if asked - self.told >= lag:
                    self._tell_next()
                if not self._ask(asked):
                    self.stop(asked)
                    break
                asked += 1
            while self.told < asked:
                self._tell_next()
        return asked > first

    def stop(self, after: int | None = None) -> None:
        """Ends the search, though the job would allow more episodes."""
        after = self.told if after is None else after
        self.stopped_early |= after < self._wanted
        self._wanted = after

    def best_policies(self) -> list[Levels]:
        """Its policies that did not fail, the most promising first."""
        estimates = self._problem.surrogate.estimates
        own = (levels for levels in estimates if levels != self._to_beat)
        return sorted(own, key=lambda levels: -estimates[levels])

    def close(self) -> None:
        """Saves the agent."""
        if "_agent" in vars(self):
            if self.told and not self._log.in_flight:
                networks, store = self._agent.networks(), self._context.store
                save_agent(store, self._search, self._start, self._problem, networks, self.told)
                self._log.journal.merge()
            self._agent.close()

    def _has_time(self, asked: int, screens: int, afterwards: Pieces) -> bool:
        needed = {**afterwards, Screen.kind: afterwards.get(Screen.kind, 0) + screens}
        return asked < len(self.episodes) or self._context.has_time(_TIME_CUT, needed)

    def _ask(self, index: int) -> bool:
        """Starts an episode with a policy that is new. False if none is left."""
        levels: Levels | None = self._agent.ask(self._tried)
        if index < len(self.episodes):
            levels = self._space.levels(self.episodes[index].values)
        elif levels is not None:
            rng, spends = (
                np.random.default_rng([self._search.seed, index]),
                self._start.spends_leftover,
            )
            if levels := untried(self._space, levels, self._tried, rng, spends=spends):
                self._log.submit(self._space, levels)
        if levels:
            self._tried.add(levels)
        return bool(levels)

    def _tell_next(self) -> None:
        episode, surrogate = self._log.wait_for(self.told), self._problem.surrogate
        levels = self._space.levels(episode.values)
        surrogate.observe(levels, log_scale(self._search.reward, episode.reward))
        self._agent.tell(levels, surrogate.corrected(levels))
        self.told += 1

    @cached_property
    def _problem(self) -> SearchProblem:
        context, search, start = self._context, self._search, self._start
        saved, to_beat = context.saved_agent, self._to_beat
        is_alike = saved is not None and saved.prior == search.prior
        surrogate = Surrogate(
            self._space,
            to_beat,
            ErrorModel(self._space, self._curves).parts if search.prior else None,
            prices_size=not start.spends_leftover,
            log_scales=carried_scales(saved, start) if saved and is_alike else None,
        )
        works = [context.screen(self._space.values(each)) for each in (start.prior, to_beat)]
        pairs = zip(works, context.gather(works, 0), strict=True)
        self.prior_reward, first = (context.reward(work.values, scores) for work, scores in pairs)
        surrogate.observe(to_beat, log_scale(search.reward, first))
        return SearchProblem(
            self._space,
            carried_over(saved, start, corrects_prior=search.prior) if saved else to_beat,
            surrogate,
            is_guided=search.prior or saved is not None,
            spends_leftover=start.spends_leftover,
            networks=saved.networks if saved else {},
        )

    @cached_property
    def _agent(self) -> Agent:
        search = self._search
        return make_agent(
            search.agent,
            self._problem,
            seed=search.seed,
            episodes=number(search.episodes),
            settings=search.agent_settings,
        )


def forget_hopeless_episodes(store: Store) -> bool:
    """Clears a journal in which every episode failed, and returns whether it is now empty.

    The cause of such failures was likely outside the episodes, and may have been put right.
    """
    episodes = read_episodes(store)
    if any(episode.reward is not None for episode in episodes):
        return False
    if episodes:
        Journal(store, EPISODES_JOURNAL).clear()
    return True


class _InFlight(NamedTuple):
    values: tuple[int, ...]
    actions: tuple[float, ...]
    scores: Future[Scores]


class _EpisodeLog:
    """A search's episodes in order: those recorded in the journal, then those being scored."""

    def __init__(self, context: RunContext) -> None:
        self.journal = Journal(context.store, EPISODES_JOURNAL)
        self.episodes = read_episodes(context.store)
        self.in_flight: deque[_InFlight] = deque()
        self._context, self._wanted = context, number(context.job.search.episodes)
        self._best: Episode | None = None
        for episode in self.episodes:
            self._announce(episode)

    def submit(self, space: BudgetedSpace, levels: Levels) -> None:
        work = self._context.screen(space.values(levels))
        scores = self._context.pool.submit(work)
        self.in_flight.append(_InFlight(work.values, positions_of(space, levels), scores))

    def wait_for(self, index: int) -> Episode:
        """An episode, once it is recorded. Later ones that have finished are recorded too."""
        while len(self.episodes) <= index or (self.in_flight and self.in_flight[0].scores.done()):
            self._record_oldest()
        return self.episodes[index]

    def _record_oldest(self) -> None:
        """Waits for the oldest episode in flight, and writes it to the journal."""
        flight = self.in_flight.popleft()
        try:
            scores = flight.scores.result()
            error = "its outputs or its loss were NaN" if scores.divergence is None else None
        except WorkFailed as failure:
            scores, error = Scores(), str(failure)
        episode = Episode(
            episode=len(self.episodes),
            values=flight.values,
            actions=flight.actions,
            cost=self._context.space.cost(flight.values),
            reward=self._context.reward(flight.values, scores),
            score=scores.score,
            divergence=scores.divergence,
            error=error,
        )
        self.journal.append(episode.model_dump_json().encode())
        self.episodes.append(episode)
        self._announce(episode)
        hopeless = min(_HOPELESS_EPISODES, self._wanted)
        if self._best is None and len(self.episodes) >= hopeless:
            hint = " Lower finetune.lr." if self._context.job.search.candidate_steps else ""
            raise AutomlError(f"The first {hopeless} candidates all failed: {error}.{hint}")

    def _announce(self, episode: Episode) -> None:
        if episode.reward is not None and (
            self._best is None or self._best.reward is None or episode.reward > self._best.reward
        ):
            self._best = episode
        best = self._best or episode
        self._context.tracker.advance(
            episodes=episode.episode + 1, best_reward=best.reward, best_score=best.score
        )
        self._context.callbacks.on_episode(episode.episode + 1, self._wanted, best.reward)
