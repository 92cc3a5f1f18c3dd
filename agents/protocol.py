"""What a search needs from an agent."""

from typing import Protocol


class Agent(Protocol):
    """Plays episodes in the environment it was made for."""

    def run_episode(self) -> None:
        """Play episode k, knowing the rewards of exactly the episodes up to k minus the lag."""

    def learnt_actions(self) -> list[float]:
        """What it would do at each step without exploring, once it has played an episode."""

    def close(self) -> None:
        """Release resources. Rewards still outstanding are left for the caller to collect."""
