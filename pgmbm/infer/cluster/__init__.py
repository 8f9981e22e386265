"""Running the pieces of a job on a `concurrent.futures` executor or a Dask cluster."""

from pgmbm.infer.cluster.executors import Executor, check_executor, connected, count_slots
from pgmbm.infer.cluster.tasks import as_they_end, in_order

__all__ = ["Executor", "as_they_end", "check_executor", "connected", "count_slots", "in_order"]
