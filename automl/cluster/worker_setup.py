"""Gives a process on the cluster the view that it would have on the submitter's machine."""

import os
import sys
from pathlib import Path

from automl.cluster.order import ORDER_FILE, Order


def read_order(bundle: Path) -> Order:
    return Order.parse((bundle / ORDER_FILE).read_bytes(), ORDER_FILE)


def enter_bundle() -> None:
    """Ray calls it in each worker, for code that imports or opens a neighbour as it runs."""
    bundle = Path(__file__).absolute().parents[2]
    order = read_order(bundle)
    os.chdir(bundle / order.working_folder)
    # Last, so that a user's file cannot hide a library.
    sys.path += [str(bundle / folder) for folder in order.code_folders]
