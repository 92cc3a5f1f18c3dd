"""Sets up what an agent works with: where it starts, and the surrogate of its rewards."""

from collections.abc import Sequence

from automl.agents.protocol import SearchProblem
from automl.config.schema import JOINT_REPAIRS
from automl.envs.protocol import Levels
from automl.envs.rewards import log_scale
from automl.envs.surrogate import Surrogate
from automl.runs.episodes import Episode
from automl.searching.context import RunContext
from automl.searching.goals import SearchStart
from automl.searching.transfer import carried_over, carried_scales


def make_problem(context: RunContext, start: SearchStart) -> SearchProblem:
    """The search before its first episode. It waits for the reward of the policy to beat."""
    search, saved, final = context.job.search, context.saved_agent, context.job.repair.final
    to_beat = start.prior if search.prior else start.uniform
    is_mixed = len({slot.method for slot in start.space.slots}) > 1
    is_rough = context.workload.effort.screening_repair not in (*JOINT_REPAIRS, final)
    surrogate = Surrogate(
        start.space,
        to_beat,
        start.errors.parts if search.prior and start.errors else None,
        prices_size=not start.spends_leftover,
        log_scales=carried_scales(saved, start) if saved and saved.prior == search.prior else None,
        keeps_balance=search.prior and is_mixed and is_rough,
    )
    work = context.screen(start.space.values(to_beat))
    [scores] = context.gather([work], 0)
    surrogate.observe(to_beat, log_scale(search.reward, context.reward(work.values, scores)))
    return SearchProblem(
        start.space,
        carried_over(saved, start, corrects_prior=search.prior) if saved else to_beat,
        surrogate,
        is_guided=search.prior or saved is not None,
        spends_leftover=start.spends_leftover,
        networks=saved.networks if saved else {},
    )


def ranked_policies(
    context: RunContext, start: SearchStart, episodes: Sequence[Episode]
) -> list[Levels]:
    """The policies of the episodes that did not fail, the most promising first."""
    name, levels = context.job.search.reward, start.space.levels
    rewards = {levels(each.values): each.reward for each in episodes if each.reward is not None}
    if rewards and context.workload.effort.confirms:
        surrogate = make_problem(context, start).surrogate
        for policy, reward in rewards.items():
            surrogate.observe(policy, log_scale(name, reward))
        rewards = {policy: surrogate.estimates[policy] for policy in rewards}
    return sorted(rewards, key=lambda policy: -rewards[policy])
