"""Reading a stored run, and keeping a new one from overwriting anything."""

import shlex

from automl.errors import InputError
from automl.runs.episodes import AGENT_FILES, EPISODES_JOURNAL, Episode
from automl.runs.model_card import SOURCE_FILE
from automl.runs.policy import DIALECTS_FOLDER, POLICY_FILE, RATIOS_FILE, PolicyFile
from automl.runs.result import (
    FRONT_FOLDER,
    JOB_FILE,
    MODEL_FOLDER,
    REPORT_FILE,
    RESULT_FILE,
    RunResult,
)
from automl.runs.state import (
    BEST_FOLDER,
    CLOCK_FILE,
    FILES_FOLDER,
    LEDGER_JOURNAL,
    STATUS_FILE,
    WORK_FOLDER,
    Clock,
    Status,
)
from automl.runs.storage.store import Journal, Store
from automl.runs.sweep import SWEEP_FILE

_OUR_NAMES = (
    RESULT_FILE,
    SWEEP_FILE,
    JOB_FILE,
    f"{EPISODES_JOURNAL}.jsonl",
    *AGENT_FILES,
    POLICY_FILE,
    RATIOS_FILE,
    DIALECTS_FOLDER,
    FRONT_FOLDER,
    REPORT_FILE,
    STATUS_FILE,
    MODEL_FOLDER,
    SOURCE_FILE,
    WORK_FOLDER,
)


def require_unused(store: Store) -> None:
    taken = next((name for name in _OUR_NAMES if store.exists(name)), None)
    if taken is None:
        return
    advice = "Give another --out, or move that folder away."
    if taken in (JOB_FILE, SWEEP_FILE):
        advice += f" To carry on a stopped run: {resume_command(store)}"
    raise InputError(
        f"{store.location} already holds {taken}, which would be overwritten. {advice}"
    )


def require_run(store: Store) -> None:
    if not store.exists(JOB_FILE):
        raise InputError(f"{store.location} holds no run. Give the folder that --out named.")


def resume_command(store: Store) -> str:
    return shlex.join(["automl", "resume", store.location])


def apply_command(job: str, policy: str) -> str:
    """The command that builds a run's model again, from the paths of its job and a policy."""
    return shlex.join(["automl", "apply", job, policy, "--out", "applied"])


def close_run(store: Store) -> None:
    """Frees the space that a finished run needed only in order to be resumed."""
    for name in (*store.names(FILES_FOLDER), *store.names(BEST_FOLDER)):
        store.delete(name)
    for journal in (LEDGER_JOURNAL, EPISODES_JOURNAL):
        Journal(store, journal).merge()
    if (status := read_status(store)) is not None and status != status.finished():
        store.write(STATUS_FILE, status.finished().dump())


def read_clock(store: Store) -> Clock:
    content = store.read(CLOCK_FILE)
    return Clock() if content is None else Clock.parse(content, store.locate(CLOCK_FILE))


def read_status(store: Store) -> Status | None:
    content = store.read(STATUS_FILE)
    return None if content is None else Status.parse(content, store.locate(STATUS_FILE))


def read_result(store: Store) -> RunResult:
    content = store.read(RESULT_FILE)
    if content is not None:
        return RunResult.parse(content, store.locate(RESULT_FILE))
    require_run(store)
    raise InputError(
        f"The run in {store.location} has not finished ({len(read_episodes(store))} episodes "
        f"so far), so it has no report yet. If it has stopped: {resume_command(store)}"
    )


def read_policy(store: Store) -> PolicyFile | None:
    content = store.read(POLICY_FILE)
    return None if content is None else PolicyFile.parse(content, store.locate(POLICY_FILE))


def read_episodes(store: Store) -> list[Episode]:
    return [
        Episode.parse(line, f"Line {number} of {store.location}/{EPISODES_JOURNAL}.jsonl")
        for number, line in enumerate(Journal(store, EPISODES_JOURNAL).read(), 1)
    ]
