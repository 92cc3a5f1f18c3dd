"""What a sweep leaves behind once every trial has ended."""

from automl.errors import AutomlError, BudgetError, InputError
from automl.records.result import REPORT_FILE
from automl.records.sweep import SHARED_FOLDER, TABLE_FILE
from automl.searching.tracker import Tracker
from automl.storage.store import Store
from automl.sweeping.html import render_sweep
from automl.sweeping.rows import render_csv
from automl.sweeping.standings import Standings, read_standings
from automl.sweeping.table import label


def write_outputs(store: Store) -> Standings:
    standings = read_standings(store)
    store.write(TABLE_FILE, render_csv(standings))
    store.write(REPORT_FILE, render_sweep(standings).encode())
    return standings


def conclude(store: Store, tracker: Tracker) -> None:
    """Raises if no trial gave a model."""
    standings = write_outputs(store)
    for name in store.names(SHARED_FOLDER):
        store.delete(name)
    if not standings.finished:
        failed = [each for each in standings.trials if each.trial.state == "failed"]
        statuses = {each.trial.exit_status for each in failed}
        kinds = (kind for kind in (InputError, BudgetError) if statuses == {kind.exit_status})
        causes = "".join(f" Trial {label(each)} failed: {each.trial.error}" for each in failed[:3])
        if (kind := next(kinds, None)) is not None:
            raise kind(f"No trial finished.{causes}")
        raise AutomlError(f"No trial finished.{causes} A resume needs sweep.retry_failed=true.")
    tracker.status = tracker.status.model_copy(
        update={"episodes": sum(each.trial.episodes for each in standings.trials)}
    )
    tracker.finish()
