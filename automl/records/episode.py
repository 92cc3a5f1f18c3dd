"""A line of episodes.jsonl."""

from automl.records.record import Record

EPISODES_JOURNAL = "episodes"


class Episode(Record):
    episode: int
    values: tuple[int, ...]
    """The policy: a value for every slot, fixed ones included."""
    actions: tuple[float, ...]
    """What the agent did, before leftover budget was spent. Resuming replays these."""
    cost: dict[str, float]
    reward: float | None = None
    """On the screening samples, as is the score. None if the candidate failed."""
    score: float | None = None
    divergence: float | None = None
    error: str | None = None
