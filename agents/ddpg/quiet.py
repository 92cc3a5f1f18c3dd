"""Keeping RLlib from logging about its internals, or probing the network, while it is set up."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ray._private import ray_constants

_LOGGERS = (
    "ray._common.deprecation",
    "ray.rllib.algorithms.algorithm_config",
    "ray.tune.trainable.trainable",
)
_NOTICES = ("RLModule(config=", "on the new API stack! This is the new default", "setup took")


@contextmanager
def without_rllib_notices() -> Iterator[None]:
    """Drop the notices that no setting avoids; anything else is still logged."""

    def is_news(record: logging.LogRecord) -> bool:
        return not any(notice in record.getMessage() for notice in _NOTICES)

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(is_news)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(is_news)


@contextmanager
def without_address_probe() -> Iterator[None]:
    """Label results with the loopback address unless Ray is running and knows a better one.

    Otherwise Ray opens a socket towards a public DNS server to find out, and warns when offline.
    """
    enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = enabled
