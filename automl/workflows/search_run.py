"""`search`: everything that can be checked is checked, and only then does Ray start."""

import shlex
import time

from automl.distributed.pool import RayPool
from automl.distributed.session import check_machine, ray_session
from automl.distributed.shipping import pack
from automl.envs.rewards import needs_budget
from automl.errors import InputError
from automl.evaluation.bench import make_bench
from automl.job.reading import dump_job
from automl.job.schema import Job
from automl.methods.catalog import make_space
from automl.records.policy import POLICY_FILE
from automl.records.result import JOB_FILE, SearchSummary
from automl.searching.context import Context
from automl.searching.effort import search_stages
from automl.searching.ledger import Ledger
from automl.searching.stages import Searched, run_stages
from automl.searching.tracker import Tracker
from automl.space.budgeted import reachable_limits
from automl.space.space import Space
from automl.storage.runs import require_unused
from automl.storage.store import MemoryStore, Store
from automl.training.recipe import Recipe
from automl.workflows.finishing import Finished, Run
from automl.workflows.inputs import Inputs
from automl.workflows.results import conclude


def run_search(
    inputs: Inputs,
    store: Store,
    tracker: Tracker,
    address: str | None,
    *,
    resume: bool = False,
    shared: Store | None = None,
) -> Finished:
    started, job = time.monotonic(), inputs.job
    if not resume:
        require_unused(store)
    require_goal(job)
    check_machine(job, address)
    task = inputs.load()
    tracker.begin("analysing")
    space = make_space(job, task)
    limits = reachable_limits(space, job.budget)
    _require_choice(space)
    bench = make_bench(job, task, space, Recipe(job.finetune))
    job_text, packed = (
        dump_job(inputs.recorded or job),
        (pack(bench, "model"), pack(task.data, "data")),
    )
    tracker.expect(search_stages(bench))
    with store.exclusive():
        if not resume:
            require_unused(store)
        tracker.begin("starting Ray")
        with ray_session(job, address) as demand, RayPool(*packed, demand, job.workers) as pool:
            store.write(JOB_FILE, job_text.encode())
            ledger = Ledger(pool, store)
            context = Context(bench, ledger, tracker)
            searched = run_stages(context, limits, store)
            result, delivery = conclude(context, searched.winner, searched.rivals, "search")
        facts = {
            "search": _summary(job, searched, len(pool.devices)),
            "device": "+".join(sorted(set(pool.devices))) or result.device,
            "apply_command": _apply_command(inputs, store),
        }
        finished = Run(inputs, task, store, started).finish(
            context, searched.winner, result.model_copy(update=facts), delivery, searched.episodes
        )
        ledger.discard_files()
    return finished


def require_goal(job: Job) -> None:
    has_budget = job.budget.limits() or job.budget.score_drop is not None
    if needs_budget(job.search.reward) and not has_budget:
        raise InputError(
            f"The {job.search.reward} reward needs a budget. Give one, such as budget.flops=0.5, "
            "or use search.reward=flops, which needs none."
        )
    if not needs_budget(job.search.reward) and job.budget.score_drop is not None:
        raise InputError(
            f"budget.score_drop and the {job.search.reward} reward each decide the model's size. "
            "Remove one of them."
        )


def _require_choice(space: Space) -> None:
    if all(len(slot.values) == 1 for slot in space.slots):
        raise InputError(
            "There is nothing to search: every slot is frozen or pinned. `automl inspect` says "
            "why; `automl apply JOB uniform` builds a model from the pins alone."
        )


def _summary(job: Job, searched: Searched, workers: int) -> SearchSummary:
    return SearchSummary(
        **job.search.model_dump(include={"agent", "reward", "seed", "prior", "candidate_steps"}),
        episodes=len(searched.episodes),
        failed_episodes=sum(episode.reward is None for episode in searched.episodes),
        workers=workers,
        screening_rewards=searched.screening_rewards,
    )


def _apply_command(inputs: Inputs, store: Store) -> str:
    if inputs.in_memory or isinstance(store, MemoryStore):
        return "automl.apply(model, result.policy, data=data)"
    job, policy = (f"{store.location}/{name}" for name in (JOB_FILE, POLICY_FILE))
    return shlex.join(["automl", "apply", job, policy, "--out", "applied"])
