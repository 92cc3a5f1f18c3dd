"""`search`: everything that can be checked is checked, and only then does the work begin."""

import logging
import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from automl.commands.estimates import make_deadline, planned_work
from automl.commands.finish import Finished, Run, conclude
from automl.commands.goals import eased_speedup
from automl.commands.inputs import Inputs
from automl.commands.pools import SearchPool
from automl.commands.preflight import require_sound_samples, require_useful_score
from automl.commands.prepare import plan_recipe, read_saved_agent, resolve
from automl.commands.profile import TimedSpace, timed_space
from automl.commands.rehearsal import rehearse
from automl.commands.resume import reopen, saying_how_to_resume
from automl.commands.resume_checks import (
    as_started,
    calibration_digest,
    fixed_settings,
    identity_of,
    read_identity,
    require_same_inputs,
    require_same_settings,
    with_saved_agent,
    with_teacher,
)
from automl.config.reading import dump_job
from automl.config.schema import Job
from automl.config.section import number, with_settings
from automl.envs.rewards import needs_budget
from automl.errors import InputError
from automl.methods.budgeted import reachable_limits
from automl.methods.space import Space
from automl.models.torch_state import settled_heap
from automl.policies.writing import policy_files, with_ratios
from automl.reporting import formatting as fmt
from automl.reporting.verdict import is_large_loss, ruin_of
from automl.runs.episodes import SavedAgent
from automl.runs.folder import apply_command, close_run, read_clock, require_unused
from automl.runs.latency import LATENCY_FILE
from automl.runs.migrations import FORMAT, forget_old_work
from automl.runs.policy import POLICY_FILE
from automl.runs.result import FRONT_FOLDER, JOB_FILE, RESULT_FILE, Goal, RunResult, SearchSummary
from automl.runs.state import BEST_FOLDER, CLOCK_FILE, IDENTITY_FILE, STATUS_FILE, Identity
from automl.runs.status_writer import writing_status
from automl.runs.storage.store import MemoryStore, Store
from automl.searching.context import RunContext, SearchCallbacks
from automl.searching.deadline import Deadline
from automl.searching.episodes import forget_hopeless_episodes
from automl.searching.finalists import Finalist
from automl.searching.progress import ProgressTracker
from automl.searching.search import SearchOutcome, Workers, run_stages
from automl.searching.sizing_goals import make_goal
from automl.searching.stages import STARTING
from automl.task.task import Task
from automl.workers.caching import CachingPool, Ledger
from automl.workers.candidates import Score
from automl.workers.effort import sets_own_length
from automl.workers.worker_log import WorkerLog
from automl.workers.workload import Workload, make_workload

_REPEATED = ("effort", "finetune.steps", "finetune.recovery", "search.candidate_steps")
"""What a `thorough` run's job file records, so that `apply` trains as it did on any machine."""
_TOY_PARAMS = 100_000
"""Up to so many, work is too light to call the garbage collector, and one call costs as much."""


def run_search(
    inputs: Inputs,
    store: Store,
    tracker: ProgressTracker,
    address: str | None,
    *,
    resume: bool = False,
    shared: Store | None = None,
    callbacks: SearchCallbacks | None = None,
) -> Finished:
    """Runs a search into the store, or with `resume` carries on the one that it holds.

    In `shared`, searches of the same model and data leave their calibration for each other.
    """
    job = inputs.job
    goes_on = resume and store.exists(JOB_FILE)
    if not goes_on:
        require_unused(store)
    require_goal(job)
    with ExitStack() as stack:
        if goes_on:
            stack.enter_context(store.exclusive())
            stack.enter_context(saying_how_to_resume(store, inputs))
            if (earlier := read_identity(store)) is not None:
                require_same_settings(
                    earlier.settings, inputs.recorded or job, store, earlier.resolved
                )
            if store.exists(RESULT_FILE):
                return reopen(inputs, store, tracker)
        pool = stack.enter_context(closing(SearchPool(address)))
        search = _checked(inputs, store, tracker, pool)
        if not goes_on:
            # Only now, so that bad input leaves nothing behind.
            stack.enter_context(store.exclusive())
            require_unused(store)
            stack.enter_context(saying_how_to_resume(store, inputs))
        if search.workload.space.original["params"] > _TOY_PARAMS:
            stack.enter_context(settled_heap())
        finished = _run(search, store, tracker, pool, shared, callbacks or SearchCallbacks())
        close_run(store)
    tracker.finish()
    return finished


@dataclass(frozen=True)
class _Search:
    """A search whose inputs have passed every check. Its workload has the resolved job."""

    inputs: Inputs
    task: Task
    workload: Workload
    limits: dict[str, float]
    timed: TimedSpace | None
    identity: Identity
    saved_agent: SavedAgent | None


def _checked(inputs: Inputs, store: Store, tracker: ProgressTracker, pool: SearchPool) -> _Search:
    earlier = read_identity(store)
    started = replace(inputs, job=as_started(inputs.job, store), run=store if earlier else None)
    (job, task, space), resolved = resolve(
        started, tracker, pool.hardware(started.job), earlier.resolved if earlier else {}
    )
    identity = identity_of(inputs.recorded or inputs.job, task, space)
    if earlier is not None:
        require_same_inputs(earlier, identity, store)
    _require_timed_format(job)
    timed = timed_space(job, task, space, store, tracker) if job.budget.latency else None
    space = timed.space if timed else space
    limits = reachable_limits(space, job.budget)
    _require_searchable(job, task, space)
    workload = make_workload(job, task, space, plan_recipe(job, task, space, store, is_search=True))
    settings, saved_agent = fixed_settings(workload.job), read_saved_agent(job, space)
    resolved = {key: settings[key] for key in (*resolved, *workload.open_samples)}
    identity = with_teacher(identity, workload.recipe.teacher, task)
    identity = with_saved_agent(identity, saved_agent).model_copy(update={"resolved": resolved})
    if earlier is not None:
        require_same_inputs(earlier, identity, store)
    else:  # A resumed run has been through this.
        require_useful_score(workload)
        require_sound_samples(workload, task)
        rehearse(workload)
    pool.load(workload, task.data)
    return _Search(inputs, task, workload.without_samples(), limits, timed, identity, saved_agent)


def _run(
    search: _Search,
    store: Store,
    tracker: ProgressTracker,
    pool: SearchPool,
    shared: Store | None,
    callbacks: SearchCallbacks,
) -> Finished:
    workload, timed, job = search.workload, search.timed, search.workload.job
    _begin(search, store)
    deadline = make_deadline(workload, job.time_limit, read_clock(store), tracker.began)
    deadline.has_allowance = sets_own_length(job, search.identity.resolved)
    tracker.forecast = partial(deadline.seconds_left, planned_work(job, workload.space))
    log = WorkerLog(store, job.cluster.env)
    # A sweep's other trials would disturb the clock.
    is_timed = timed is not None and timed.is_local and shared is None
    with writing_status(store, partial(_status_files, search, tracker, deadline)), log.explaining():
        pool.start(deadline, log, partial(tracker.begin, STARTING))
        context = RunContext(
            workload,
            CachingPool(pool, Ledger(store, retry_failures=forget_hopeless_episodes(store))),
            tracker,
            store,
            deadline,
            saved_agent=search.saved_agent,
            callbacks=callbacks,
            worker_log=log,
        )
        searched = run_stages(
            context,
            make_goal(context, search.limits, is_timed=is_timed),
            shared=shared and shared.child(calibration_digest(search.identity)),
            on_first_build=partial(_warn_of_ruin, context),
            workers=Workers(pool.spread_if_time, pool.come_back),
        )
        result, delivery = conclude(context, searched.winner, searched.rivals, "search")
        devices = pool.devices()
        pool.close()
        command = partial(_apply_command, search.inputs, job, store)
        facts = {
            "search": _summary(job, searched, max(len(devices), 1)),
            "device": "+".join(sorted(set(devices))) or result.device,
            "apply_command": command(POLICY_FILE),
            "front": with_ratios(context.space, searched.front),
            "front_command": command(f"{FRONT_FOLDER}/NAME.txt"),
            "latency_basis": timed and timed.basis(is_timed),
            "goal": result.goal and _with_nearest(result, result.goal, searched),
            "notes": (*result.notes, *deadline.notes(), *_idle_workers_note(job)),
        }
        run = Run(search.inputs, search.task, store, deadline.origin)
        result = result.model_copy(update=facts)
        return run.finish(context, searched.winner, result, delivery, searched.episodes)


def _begin(search: _Search, store: Store) -> None:
    """Writes what a resume needs."""
    job, resolved = search.inputs.recorded or search.inputs.job, search.identity.resolved
    if resolved.get("effort", job.effort) == "thorough":
        job = with_settings(job, {key: resolved[key] for key in _REPEATED if key in resolved})
    store.write(JOB_FILE, dump_job(job).encode())
    for name, content in search.task.data.kept_files.items():
        store.write(name, content)
    if (earlier := read_identity(store)) is None or earlier.format < FORMAT:
        if earlier is not None:
            forget_old_work(store)
        store.write(IDENTITY_FILE, search.identity.dump())
    if search.timed is not None:
        store.write(LATENCY_FILE, search.timed.table.dump())


def _status_files(
    search: _Search, tracker: ProgressTracker, deadline: Deadline, error: str | None
) -> dict[str, bytes]:
    """The policy that would be delivered now, the status and the clock."""
    space, identity, files = search.workload.space, search.identity, {}
    if (values := tracker.best) is not None:
        best = policy_files(space, space.policy(values), identity.architecture, identity.weights)
        files = {f"{BEST_FOLDER}/{name}": content for name, content in best.items()}
    status, clock = tracker.current().stopped_by(error), deadline.clock()
    return {**files, STATUS_FILE: status.dump(), CLOCK_FILE: clock.dump()}


def _warn_of_ruin(context: RunContext, first: Finalist) -> None:
    """Says at once what the rest of the search is unlikely to mend."""
    original, metric = context.pool.submit(Score()).result(), context.workload.objective.metric
    before, after = original.score, first.scores.score
    job = context.job  # A recovery that is not thorough's is too short to undo a ruin.
    steps = job.training_steps if job.effort == "thorough" else job.delivery_steps
    if before is None or after is None or steps > first.steps:
        return
    # Only beyond the sampling error, as the reward samples may be few.
    margin = (first.scores.margin_from(original) or 0.0) * (1 if metric.higher_is_better else -1)
    if is_large_loss(metric, before, after + margin):
        logging.getLogger(__name__).warning(
            "This budget does much harm: in the first model, %s goes from %s to %s on the reward "
            "samples. More search seldom wins much of that back. Consider stopping here, to "
            "loosen the budget or to set effort=thorough, which trains for longer.",
            *(metric.name, fmt.score(metric, before), fmt.score(metric, after)),
        )


def require_goal(job: Job) -> None:
    """Raises `InputError` unless the job's budget and reward say what to search for."""
    if job.sweep:
        raise InputError(
            "This job has a sweep section. Run it with `automl sweep`, or search once without "
            "it by adding sweep=null."
        )
    budget = job.budget
    has_budget = budget.limits() or budget.holds_score or budget.speedup or budget.size
    if needs_budget(job.search.reward) and not has_budget:
        raise InputError(
            f"The {job.search.reward} reward needs a budget. Give one, such as budget.flops=0.5, "
            "or use search.reward=flops, which needs none."
        )
    if not needs_budget(job.search.reward) and budget.holds_score:
        raise InputError(
            f"A limit on the score's drop and the {job.search.reward} reward each decide the size. "
            "Remove one of them."
        )


def _require_timed_format(job: Job) -> None:
    if job.budget.latency is not None and job.latency.format not in job.export.formats:
        raise InputError(
            f"A latency or a speed-up is measured on the {job.latency.format} file. "
            f"Add {job.latency.format} to export.formats."
        )


def _require_searchable(job: Job, task: Task, space: Space) -> None:
    if job.search.reward == "sparsity" and not task.objective.metric.higher_is_better:
        raise InputError(
            f"The sparsity reward multiplies the score, and less {task.objective.metric.name} is "
            "better. Give budget.nonzeros and keep the accuracy reward."
        )
    if all(len(slot.values) == 1 for slot in space.slots):
        raise InputError(
            "There is nothing to search: every slot is frozen or pinned. `automl inspect` says "
            "why; `automl apply JOB uniform` builds a model from the pins alone."
        )


def _with_nearest(result: RunResult, goal: Goal, searched: SearchOutcome) -> Goal:
    """If the goal has ruined the model, the goal with the nearest one that is expected not to."""
    if not (excess := ruin_of(result)):
        return goal
    cost, best = searched.cost_with_less_error(excess), result.best
    nearest = {}
    if goal.speedup and best.latency:
        reached = 1 / best.timing.share if best.timing else goal.speedup
        nearest["speedup"] = eased_speedup(goal.speedup, reached, cost["latency"] / best.latency)
    if goal.size:
        nearest["size"] = math.ceil(cost["bytes"])
    return goal.model_copy(update={"nearest": nearest})


def _summary(job: Job, searched: SearchOutcome, workers: int) -> SearchSummary:
    return SearchSummary(
        **job.search.model_dump(include={"agent", "reward", "seed", "prior", "candidate_steps"}),
        effort=job.effort,
        episodes=len(searched.episodes),
        failed_episodes=sum(episode.reward is None for episode in searched.episodes),
        workers=workers,
        screening_rewards=searched.screening_rewards,
        stopped_early=searched.stopped_early,
        gain=searched.gain,
    )


def _idle_workers_note(job: Job) -> list[str]:
    count, lag = number(job.workers.count), number(job.search.lag)
    if count <= lag or not job.search.episodes:
        return []
    return [
        f"Only search.lag={lag} episodes are ever scored at once, so {count - lag} of the "
        f"{count} workers had none. Set search.lag to {2 * count} to keep them all busy."
    ]


def _apply_command(inputs: Inputs, prepared: Job, store: Store, file: str) -> str:
    if inputs.in_memory or isinstance(store, MemoryStore):
        policy = "result.policy" if file == POLICY_FILE else "result.front.ratios[NAME]"
        # Unlike a policy, ratios do not carry the settings that say what they mean.
        job = prepared if "auto" in inputs.job.compress else inputs.job
        settings = job.model_dump(include=set[str](job.compress), exclude_defaults=True)
        sections = {} if file == POLICY_FILE else {"compress": job.compress, **settings}
        keywords = "".join(f", {key}={value!r}" for key, value in sections.items())
        return f"automl.apply(model, {policy}, data=data{keywords})"
    return apply_command(store.locate(JOB_FILE), store.locate(file))
