"""What differs between executors, and what to say when one fails. Dask is imported only if used."""

import concurrent.futures
import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from pgmbm.ir.errors import InvalidValueError, PgmbmError

if TYPE_CHECKING:
    from distributed import Client

Executor: TypeAlias = "concurrent.futures.Executor | Client"

_CONNECT_SECONDS = 10.0
#: The tasks that an executor is taken to run at once, if it does not tell.
_USUAL_SLOTS = 32


class ExecutorError(PgmbmError):
    """The executor or its workers failed, and not the work itself."""


def check_executor(executor: object) -> None:
    if executor is None:
        return
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        address = getattr(executor, "scheduler_address", executor)
        hint = f"; for Dask, give Client({address!r})" if isinstance(address, str) else ""
        raise InvalidValueError(
            f"executor must be a concurrent.futures.Executor or a distributed.Client, "
            f"not {executor!r}{hint}"
        )
    if getattr(dask_client(executor), "asynchronous", False):
        raise InvalidValueError("executor is an asynchronous Dask client; give a plain one")


def dask_client(executor: object) -> Any:
    """The client itself, or the one behind its `get_executor()`; else None."""
    distributed = sys.modules.get("distributed")
    client = getattr(executor, "_client", executor)
    return client if distributed and isinstance(client, distributed.Client) else None


def count_slots(executor: Executor) -> int:
    """How many tasks it runs at once. This paces the work, and no result depends on it."""
    return sum(slots_by_worker(executor).values())


def slots_by_worker(executor: Executor) -> dict[str | None, int]:
    """By address. An executor that cannot send a task to a given worker has all under None."""
    if (client := dask_client(executor)) is None:
        return {None: getattr(executor, "_max_workers", None) or _USUAL_SLOTS}
    if client.status != "running":
        raise ExecutorError(f"the Dask client is {client.status}, not connected to a scheduler")
    try:
        return client.nthreads()
    except OSError as error:
        raise failure(error) from error


def keys_with_workers(executor: Executor) -> set[str]:
    """Of the tasks that a Dask scheduler has given to a worker."""
    try:
        return set().union(*dask_client(executor).processing().values())
    except OSError as error:
        raise failure(error) from error


def submit(
    executor: Executor, key: str, argument: bytes, worker: str | None
) -> concurrent.futures.Future[Any]:
    """Unpickle `argument` on this worker, if one is named and for as long as it lives."""
    try:
        future = _submit(executor, key, argument, worker)
    except Exception as error:
        raise failure(error) from error
    if not isinstance(future, concurrent.futures.Future):
        kind = type(future)
        raise InvalidValueError(
            f"the executor's submit must return a concurrent.futures.Future, not a "
            f"{kind.__module__}.{kind.__name__}; to wrap a Dask client, wrap its get_executor()"
        )
    return future


def _submit(executor: Any, key: str, argument: bytes, worker: str | None) -> object:
    if (client := dask_client(executor)) is None:
        return executor.submit(pickle.loads, argument)
    import dask.config

    plain = client.get_executor() if executor is client else executor
    place = {} if worker is None else {"workers": [worker], "allow_other_workers": True}
    # Dask advises scattering large data, but cannot recover that from a worker that dies.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
        return plain.submit(pickle.loads, argument, key=key, **place)


def is_fatal_task(error: BaseException | None) -> bool:
    """Whether Dask gave a task up because it killed every worker that tried it."""
    return type(error).__name__ == "KilledWorker"


def failure(error: BaseException) -> ExecutorError:
    """Explain what an executor raised."""
    if is_fatal_task(error):
        cause = "a task killed each worker that tried it, perhaps for lack of memory"
    elif isinstance(error, concurrent.futures.BrokenExecutor):
        cause = (
            "the executor is broken: a worker died, or could not start. Make a new one, in a "
            'script under `if __name__ == "__main__":`'
        )
    elif isinstance(error, concurrent.futures.CancelledError):
        cause = "the executor cancelled the work; it was shut down, or lost its scheduler"
    elif isinstance(error, ImportError):
        cause = "a worker cannot import pgmbm; install the same version on every worker"
    else:
        cause = "the executor failed"
    return ExecutorError(f"{cause} ({': '.join(filter(None, [type(error).__name__, str(error)]))})")


@contextmanager
def connected(address: str | None) -> Iterator["Client | None"]:
    """A client of the Dask scheduler at this address, if one is given."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise ExecutorError(
            '--scheduler needs Dask; install pgmbm with its extra, as in pip install ".[dask]"'
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ExecutorError(
            f"no Dask scheduler answers at {address!r} ({error or 'timed out'}); give the address "
            f"that `dask scheduler` printed, such as tcp://HOST:8786"
        ) from None
    # Closed while it seeks a lost scheduler, a client logs a traceback above the command's error.
    for name in ("client", "batched"):
        logging.getLogger(f"distributed.{name}").addFilter(_has_no_traceback)
    with client:
        yield client


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info
