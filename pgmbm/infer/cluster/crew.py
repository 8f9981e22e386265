"""Tasks that come back to the same data and state again and again, so workers hold on to both.

What a worker holds is only a copy. It reports what it lacks and is sent that, so any worker can
take any task, and one that is lost takes nothing with it but the task that it was running.
"""

import math
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple, Self

from pgmbm.infer.cluster.executors import Executor, ExecutorError
from pgmbm.infer.cluster.tasks import Tasks
from pgmbm.infer.cluster.worker import compute
from pgmbm.ir.errors import collected_warnings

_STATE = "state"
#: A caller that dies cannot tell workers to let go, so they keep only the latest crews' things.
_CREWS_HELD = 2
_SECONDS_TO_LET_GO = 2.0


class _Kept(NamedTuple):
    version: int
    value: Any


class _Lacking(NamedTuple):
    names: set[str]


class Crew:
    """Members, each with named belongings and a state. Leaving its context frees the workers."""

    def __init__(self, executor: "Executor | None", size: int) -> None:
        self._executor, self._name, self._version = executor, uuid.uuid4().hex, 0
        self._kept: list[dict[str, _Kept]] = [{_STATE: _Kept(0, None)} for _ in range(size)]
        #: Each member's worker, and the versions that were last sent there or made there.
        self._homes: list[str | None] = [None] * size
        self._sent: list[dict[str, int]] = [{} for _ in range(size)]

    def has(self, name: str) -> bool:
        return name in self._kept[0]

    def give(self, name: str, values: Sequence[Any]) -> None:
        """One for each member, in place of any that it had under this name."""
        self._version += 1
        for kept, value in zip(self._kept, values, strict=True):
            kept[name] = _Kept(self._version, value)

    @property
    def states(self) -> list[Any]:
        return [kept[_STATE].value for kept in self._kept]

    @states.setter
    def states(self, values: Sequence[Any]) -> None:
        self.give(_STATE, values)

    def call(
        self, function: Callable[..., tuple[Any, Any]], items: Sequence[tuple[Any, ...]]
    ) -> Iterator[Any]:
        """Each member's result, in order: function(*item, **belongings, state=) -> state, result.

        The function may leave in its belongings only what changes no later result.
        """
        self._version += 1
        answers = (
            self._here(function, items) if self._executor is None else self._away(function, items)
        )
        for kept, (state, result) in zip(self._kept, answers, strict=True):
            kept[_STATE] = _Kept(self._version, state)
            yield result

    def _here(
        self, function: Callable[..., Any], items: Sequence[tuple[Any, ...]]
    ) -> Iterator[Any]:
        for kept, item in zip(self._kept, items, strict=True):
            yield compute(_apply, function, item, kept)

    def _away(
        self, function: Callable[..., Any], items: Sequence[tuple[Any, ...]]
    ) -> Iterator[Any]:
        assert self._executor is not None
        enclosed: list[set[str]] = [set() for _ in items]

        def send(member: int, names: set[str]) -> None:
            # A task that is sent again may reach another worker, so what it carries only grows.
            enclosed[member] |= names
            kept = self._kept[member]
            versions = {name: each.version for name, each in kept.items()}
            given = {name: kept[name] for name in enclosed[member]}
            visit = self._name, member, versions, given, self._version, function, items[member]
            tasks.send(member, _visit, visit, self._homes[member])
            self._sent[member] = versions | {_STATE: self._version}

        with closing(Tasks(self._executor)) as tasks:
            self._house(tasks.slots)
            for member, (kept, sent) in enumerate(zip(self._kept, self._sent, strict=True)):
                news = {name for name, each in kept.items() if sent.get(name) != each.version}
                send(member, news if self._homes[member] else news | {_STATE})
            early = {}
            for due in range(len(items)):
                while due not in early:
                    for member, reply in tasks.ended():
                        if isinstance(answer := reply.result(), _Lacking):
                            send(member, answer.names)
                        else:
                            early[member] = answer
                yield early.pop(due)

    def _house(self, slots: Mapping[str | None, int]) -> None:
        """Members stay where they are, unless their worker is gone or has more than its share."""
        loads, homeless, total = Counter[str | None](), [], sum(slots.values())
        for member, home in enumerate(self._homes if total else ()):
            if loads[home] < math.ceil(len(self._homes) * slots.get(home, 0) / total):
                loads[home] += 1
            else:
                homeless.append(member)
        for member in homeless:
            home = min(slots, key=lambda worker: (loads[worker] / slots[worker], -slots[worker]))
            self._homes[member], self._sent[member] = home, {}
            loads[home] += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor is None or not any(self._sent):
            return
        # The work is done, or has an error of its own, so no trouble here is worth telling of.
        with suppress(ExecutorError), collected_warnings(), closing(Tasks(self._executor)) as tasks:
            for worker, count in tasks.slots.items():
                for number in range(1 if worker else count):
                    tasks.send(number, _let_go, (self._name,), worker)
            deadline = time.monotonic() + _SECONDS_TO_LET_GO
            while tasks and time.monotonic() < deadline:
                list(tasks.ended())


#: On a worker: crew -> member -> name -> what it has, with the crew that last came at the end.
_held: dict[str, dict[int, dict[str, _Kept]]] = {}
_lock = threading.Lock()


def _visit(
    crew: str,
    member: int,
    versions: dict[str, int],
    given: dict[str, _Kept],
    next_version: int,
    function: Callable[..., tuple[Any, Any]],
    item: tuple[Any, ...],
) -> tuple[Any, Any] | _Lacking:
    with _lock:
        members = _held[crew] = _held.pop(crew, {})
        for name in list(_held)[:-_CREWS_HELD]:
            del _held[name]
        # Taken out while in use, since Dask may run one task twice at once.
        old = members.pop(member, {})
    kept = given | {name: each for name, each in old.items() if each.version == versions[name]}
    del old
    answer: tuple[Any, Any] | _Lacking = _Lacking(set(versions) - set(kept))
    if len(kept) == len(versions):
        answer = _apply(function, item, kept)
        kept[_STATE] = _Kept(next_version, answer[0])
    members[member] = kept
    return answer


def _apply(function: Callable[..., Any], item: tuple[Any, ...], kept: dict[str, _Kept]) -> Any:
    return function(*item, **{name: each.value for name, each in kept.items()})


def _let_go(crew: str) -> None:
    with _lock:
        _held.pop(crew, None)
