"""Running the pieces of a job on a `concurrent.futures` executor or a Dask cluster."""

from pgmbm.infer.cluster.crew import Crew
from pgmbm.infer.cluster.executors import (
    Executor,
    ExecutorError,
    check_executor,
    connected,
    count_slots,
)
from pgmbm.infer.cluster.tasks import as_they_end, in_order
from pgmbm.infer.cluster.worker import compute

__all__ = [
    "Crew",
    "Executor",
    "ExecutorError",
    "as_they_end",
    "check_executor",
    "compute",
    "connected",
    "count_slots",
    "in_order",
]
