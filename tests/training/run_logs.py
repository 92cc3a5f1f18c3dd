"""Reads what a training wrote, with the tools that users read it with."""

import pandas
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

QUIET = {"export": {"formats": []}, "progress": False}


def table(run, name="history.csv", training="final"):
    return pandas.read_csv(run / "training" / training / name)


def series(run, training="final"):
    events = EventAccumulator(str(run / "training" / training)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
