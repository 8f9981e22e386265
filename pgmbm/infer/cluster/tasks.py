"""The caller's side: function(*shared, *item) for each item, wherever an executor runs it.

The function must depend on its arguments alone, so that a task that was lost can run again.
"""

import hashlib
import pickle
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from pgmbm.infer.cluster import executors
from pgmbm.infer.cluster.executors import Executor, ExecutorError
from pgmbm.infer.cluster.worker import PROTOCOL, Reply, compute, release, serve
from pgmbm.ir.errors import warn

T = TypeVar("T")

#: A shared part of up to this many bytes goes with every task, and a larger one on request.
_LIGHT_BYTES = 2**18
_RECOUNT_SECONDS = 1.0


def in_order(
    executor: "Executor | None",
    function: Callable[..., T],
    shared: tuple[Any, ...],
    items: Iterable[tuple[Any, ...]],
) -> Generator[T, None, None]:
    """The results. Without an executor they are computed here, one by one."""
    if executor is None:
        yield from (compute(function, *shared, *item) for item in items)
        return
    early, due = {}, 0
    with closing(as_they_end(executor, function, shared, items)) as replies:
        for number, reply in replies:
            early[number] = reply.result()
            while due in early:
                yield early.pop(due)
                due += 1


def as_they_end(
    executor: Executor,
    function: Callable[..., Any],
    shared: tuple[Any, ...],
    items: Iterable[tuple[Any, ...]],
) -> Generator[tuple[int, Reply], None, None]:
    """Each item's number and reply. Items are read as workers come free; closing cancels."""
    waiting = enumerate(items)
    with closing(Tasks(executor, shared)) as tasks:
        while True:
            # A spare task hides the delay between two, but may cost a copy of the shared part.
            room = max(1, tasks.n_slots) * (2 if tasks.is_light else 1) - len(tasks)
            for number, item in islice(waiting, max(0, room)):
                tasks.send(number, function, item)
            if not tasks:
                return
            yield from tasks.ended()


class _Sent(NamedTuple):
    number: int
    call: bytes
    worker: str | None
    key: str


class Tasks:
    """Those under way on an executor, with arguments that they share. Closing cancels them."""

    def __init__(self, executor: Executor, shared: tuple[Any, ...] = ()) -> None:
        self._executor, self._parcel = executor, pickle.dumps(shared, PROTOCOL)
        self._key = hashlib.sha256(self._parcel).hexdigest()
        self.is_light = len(self._parcel) <= _LIGHT_BYTES
        self._running: dict[Future[Any], _Sent] = {}
        self._count_slots()
        if not self.slots:
            warn("the cluster has no workers; waiting for one to join")

    def _count_slots(self) -> None:
        self.slots, self._counted = executors.slots_by_worker(self._executor), time.monotonic()
        self.n_slots = sum(self.slots.values())

    def __len__(self) -> int:
        return len(self._running)

    def send(
        self,
        number: int,
        function: Callable[..., Any],
        item: tuple[Any, ...],
        worker: str | None = None,
    ) -> None:
        self._submit(number, pickle.dumps((function, item), PROTOCOL), worker, self.is_light)

    def _submit(self, number: int, call: bytes, worker: str | None, with_parcel: bool) -> None:
        parcel = self._parcel if with_parcel else None
        key = f"pgmbm-{uuid.uuid4().hex}"
        message = pickle.dumps(_Request(self._key, parcel, call, key), PROTOCOL)
        future = executors.submit(self._executor, key, message, worker)
        self._running[future] = _Sent(number, call, worker, key)

    def ended(self) -> Iterator[tuple[int, Reply]]:
        """The number and reply of those that have ended, or of the first to, within a moment."""
        ended = wait(self._running, _RECOUNT_SECONDS, FIRST_COMPLETED).done
        # Replies that came in before a failure are still worth having.
        for future in sorted(ended, key=lambda f: f.cancelled() or f.exception() is not None):
            number, call, worker, _ = self._running.pop(future)
            if (reply := _reply(future)) is None:
                self._submit(number, call, worker, True)
            else:
                yield number, reply
        if time.monotonic() > self._counted + _RECOUNT_SECONDS:
            self._count_slots()
            self._resend_stranded()

    def _resend_stranded(self) -> None:
        """Dask moves a lost worker's tasks to another only if one is running at that moment.

        If none is, they wait for the worker that they name, whoever joins later.
        """
        present = {None, *self.slots}
        orphans = {f: sent for f, sent in self._running.items() if sent.worker not in present}
        placed = executors.keys_with_workers(self._executor) if orphans else set()
        for future, sent in orphans.items():
            if sent.key not in placed and not future.done():
                del self._running[future]
                future.cancel()
                self._submit(sent.number, sent.call, None, self.is_light)

    def close(self) -> None:
        for future in self._running:
            future.cancel()


class _Request(NamedTuple):
    """Unpickling one serves it. The executor thus sees only `pickle.loads` and bytes: a scheduler
    needs no pgmbm, and a worker that lacks it raises an error instead of dying.
    """

    key: str
    parcel: bytes | None
    call: bytes
    #: Dask, even behind a user's wrapper, takes equal tasks for one, and cancels them together.
    nonce: str

    def __reduce__(self) -> tuple[Any, ...]:
        return serve, (release(), *self)


def _reply(future: Future[Any]) -> Reply | None:
    try:
        answer = future.result()
    except Exception as error:
        if executors.is_fatal_task(error):
            return Reply(error=executors.failure(error))
        raise executors.failure(error) from error
    if isinstance(answer, str):
        raise ExecutorError(
            f"a worker runs pgmbm {answer}, but this is {release()}; install the same one "
            f"everywhere, and restart the workers"
        )
    return None if answer is None else pickle.loads(answer)
