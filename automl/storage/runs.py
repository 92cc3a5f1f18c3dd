"""Reading a stored run, and keeping a new one from overwriting anything."""

from automl.errors import InputError
from automl.records.episode import EPISODES_JOURNAL, Episode
from automl.records.identity import WORK_FOLDER
from automl.records.policy import POLICY_FILE, RATIOS_FILE, PolicyFile
from automl.records.result import JOB_FILE, MODEL_FOLDER, REPORT_FILE, RESULT_FILE, RunResult
from automl.records.status import STATUS_FILE
from automl.storage.journal import Journal
from automl.storage.store import Store

_OUR_NAMES = (
    RESULT_FILE,
    JOB_FILE,
    f"{EPISODES_JOURNAL}.jsonl",
    POLICY_FILE,
    RATIOS_FILE,
    REPORT_FILE,
    STATUS_FILE,
    MODEL_FOLDER,
    WORK_FOLDER,
)


def require_unused(store: Store) -> None:
    taken = next((name for name in _OUR_NAMES if store.exists(name)), None)
    if taken is not None:
        raise InputError(
            f"{store.location} already holds {taken}, which would be overwritten. "
            "Give another --out, or move that folder away."
        )


def read_result(store: Store) -> RunResult:
    content = store.read(RESULT_FILE)
    if content is not None:
        return RunResult.parse(content, f"{store.location}/{RESULT_FILE}")
    if not store.exists(JOB_FILE):
        raise InputError(f"{store.location} holds no run. Give the folder that --out named.")
    raise InputError(
        f"The run in {store.location} has not finished ({len(read_episodes(store))} episodes "
        "so far), so it has no report yet."
    )


def read_policy(store: Store) -> PolicyFile | None:
    content = store.read(POLICY_FILE)
    return None if content is None else PolicyFile.parse(content, f"{store.location}/{POLICY_FILE}")


def read_episodes(store: Store) -> list[Episode]:
    return [
        Episode.parse(line, f"Line {number} of {store.location}/{EPISODES_JOURNAL}.jsonl")
        for number, line in enumerate(Journal(store, EPISODES_JOURNAL).read(), 1)
    ]
