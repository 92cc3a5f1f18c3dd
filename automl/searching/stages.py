"""A search from its first look at the data to its winner."""

from collections.abc import Mapping
from dataclasses import dataclass

from automl.records.episode import Episode
from automl.records.result import Origin
from automl.searching.calibration import calibrate, measure_sensitivity
from automl.searching.context import Context
from automl.searching.effort import TRAINING, finalist_steps
from automl.searching.finalists import Finalist, fine_tune
from automl.searching.goals import make_goal
from automl.searching.screening import Screening
from automl.searching.shortlist import choose_proposals
from automl.storage.store import Store


@dataclass(frozen=True)
class Searched:
    winner: Finalist
    rivals: Mapping[Origin, Finalist]
    """The best finalist of each origin."""
    episodes: list[Episode]
    screening_rewards: dict[str, float | None]


def run_stages(context: Context, limits: Mapping[str, float], store: Store) -> Searched:
    goal = make_goal(context, limits, measure_sensitivity(context, calibrate(context)))
    start = goal.start()
    baselines = {
        name: context.screen(start.space.values(levels))
        for name, levels in (("uniform", start.uniform), ("prior", start.prior))
    }
    # Submitted now, they keep the workers busy while the agent's libraries load.
    screened = {name: context.pool.submit(work) for name, work in baselines.items()}
    episodes = Screening(context, store, start).run()
    screening_rewards = {
        name: context.reward(baselines[name].values, context.collect(future, 0))
        for name, future in screened.items()
    }
    finalists = goal.finalists(start, choose_proposals(context, start.space, episodes))
    winner = goal.winner(finalists)
    rivals = {
        origin: max((each for each in finalists if each.origin == origin), key=goal.merit)
        for origin in dict.fromkeys(each.origin for each in finalists)
    }
    if context.job.delivery_steps > finalist_steps(context.bench):
        context.tracker.begin(TRAINING)
        [winner] = fine_tune(context, [winner], context.job.delivery_steps)
    return Searched(winner, rivals, episodes, screening_rewards)
