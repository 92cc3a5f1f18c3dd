"""Tells a worker's own death from the loss of its node."""

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def is_listed_alive(node: str) -> bool:
    return any(each["NodeID"] == node and each["Alive"] for each in ray.nodes())


def ask_node(node: str) -> "ray.ObjectRef[None]":
    """Ray may report an actor's death well before its node's, so the node itself is asked."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(_answer).options(num_cpus=0, scheduling_strategy=there, max_retries=0)
    return task.remote()


def has_answered(question: "ray.ObjectRef[None]") -> bool:
    try:
        ray.get(question)
    except RayError:
        return False
    return True


def _answer() -> None:
    """That it runs at all is the answer."""
