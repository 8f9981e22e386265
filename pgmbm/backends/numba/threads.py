"""Running a kernel once for each item of a range, on several threads.

A `prange` loop around each kernel would compile and optimise its body three times over. Instead
the pool calls any kernel through a pointer. A kernel that is bound to its arguments once, as a
`Stage`, can be run again and again with others, at the price of a single call from Python.

Helper threads join a kernel while they can, and are never waited for while they cannot.
A training step is a few kernels of 50 microseconds each. OpenMP ends each with a barrier, which
costs a whole time slice as soon as another process wants a core: thirty times the step. Here the
caller posts its job on a board and works through it; helpers take items from it. They end after
a moment without work, so nothing outlives a call for long, and each calling thread has its own.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.inlining import lowered
from pgmbm.backends.numba.jit import kernel
from pgmbm.ir.arguments import Array

# Places on the board. Each thread then has a cache line: its next item, and whether it is alive.
_OPEN, _TASK, _PAYLOAD, _ITEMS, _THREADS, _JOBS, _YIELD, _BUSY = 0, 1, 2, 3, 4, 5, 6, 16
_NEXT, _ALIVE, _LINE = 32, 33, 16
# A few milliseconds, which outlasts the gap between two epochs.
_IDLE_YIELDS = 20_000

_local = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def thread_count(threads: int | None) -> int:
    """At most NUMBA_NUM_THREADS, which joblib and Dask set for their workers."""
    available = numba.config.NUMBA_NUM_THREADS
    return min(threads or available, available)


def board_for(threads: int) -> Array:
    """The calling thread's board, with helpers alive to make up this many threads."""
    board = getattr(_local, "board", None)
    if board is None:
        board = _local.board = np.zeros(_NEXT + _LINE * thread_count(None), np.int64)
        board[_YIELD] = _yield_address()
    for seat in range(1, threads):
        if not board[_ALIVE + _LINE * seat]:
            if not _serve.signatures:
                _serve.compile((numba.typeof(board), types.int64))
            board[_ALIVE + _LINE * seat] = 1
            threading.Thread(target=_serve, args=(board, seat), name="pgmbm kernels").start()
    return board


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@kernel(inline=True)
def run(board: Any, threads: int, n_items: int, task: int, payload: int) -> None:
    """Call task(payload, item) for every item, and return when all are done."""
    if threads == 1:
        for item in range(n_items):
            call(task, payload, item)
        return
    board[_TASK], board[_PAYLOAD], board[_ITEMS], board[_THREADS] = task, payload, n_items, threads
    for seat in range(threads):
        board[_NEXT + _LINE * seat] = seat * n_items // threads
    board[_JOBS] += 1
    _add(board, _OPEN, board[_JOBS])
    _work(board, 0)
    _add(board, _OPEN, -board[_JOBS])
    while _read(board, _BUSY):
        call(board[_YIELD], 0, 0)


@kernel(inline=True)
def _work(board: Any, seat: int) -> None:
    """A seat's own run of items first, so that they stay in one core's cache from job to job."""
    threads, n_items = board[_THREADS], board[_ITEMS]
    for turn in range(threads):
        owner = (seat + turn) % threads
        item = _add(board, _NEXT + _LINE * owner, 1)
        while item < (owner + 1) * n_items // threads:
            call(board[_TASK], board[_PAYLOAD], item)
            item = _add(board, _NEXT + _LINE * owner, 1)


@kernel()
def _serve(board: Any, seat: int) -> None:
    done = idle = 0
    while idle < _IDLE_YIELDS:
        job = _read(board, _OPEN)
        if job == 0 or job == done:
            call(board[_YIELD], 0, 0)
            idle += 1
            continue
        _add(board, _BUSY, 1)
        # The caller closes a job before it looks at who is busy, so one of the two sees the other.
        if _read(board, _OPEN) == job and seat < board[_THREADS]:
            _work(board, seat)
            idle = 0
        _add(board, _BUSY, -1)
        done = job
    _add(board, _ALIVE + _LINE * seat, -1)


def task_type(context: Any) -> Any:
    return ir.FunctionType(ir.VoidType(), [context.get_value_type(types.intp)] * 2)


@intrinsic
def call(_: Any, task: Any, payload: Any, item: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], task_type(context).as_pointer()), values[1:])

    return types.void(types.intp, types.intp, types.intp), emit


def _place(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    board = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(board.data, [values[1]])


@intrinsic
def _add(_: Any, board: Any, place: Any, amount: Any) -> Any:
    """Atomically; gives the value from before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _place(context, builder, signature, values)
        return builder.atomic_rmw("add", pointer, values[2], "seq_cst")

    return types.int64(board, types.intp, types.int64), emit


@intrinsic
def _read(_: Any, board: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_place(context, builder, signature, values), "seq_cst", 8)

    return types.int64(board, types.intp), emit


_PAYLOAD_WORDS = 256


class Stage(NamedTuple):
    """Calls to make for every item. It sees what is later written into its arrays."""

    n_items: int
    #: For each call in turn: the addresses of its task and payload, how many of the task's own
    #: items make one of the stage's, how many it has in all, and the stage's item for its first.
    calls: tuple[int, ...]
    #: All that those addresses lead to.
    kept_alive: Any

    def then(self, other: "Stage") -> "Stage":
        """Each item goes straight on to `other`, while its memory is in the core's cache."""
        assert self.n_items == other.n_items
        return Stage(self.n_items, self.calls + other.calls, (self, other))


def beside(stages: Sequence[Stage]) -> Stage:
    """One stage with the items of them all."""
    first, calls = 0, []
    for stage in stages:
        calls += [word + first * (n % 5 == 4) for n, word in enumerate(stage.calls)]
        first += stage.n_items
    return stages[0] if len(stages) == 1 else Stage(first, tuple(calls), stages)


class threaded:
    """Makes stages of function(item, *arguments). Items must not write to each other's memory."""

    def __init__(self, function: Any) -> None:
        # numba's cache can key on a global that is a kernel, but not on a closure's.
        entry = FunctionType(_entry.__code__, {**globals(), "_body": kernel(inline=True)(function)})
        entry.__qualname__ = f"{function.__module__}.{function.__qualname__}"
        self._entry = kernel(allocates=False)(entry)

    def stage(self, n_items: int, *arguments: Any, together: int = 1) -> Stage:
        """`together` consecutive items are one item of the stage."""
        payload = np.empty(_PAYLOAD_WORDS, np.int64)
        calls = (*self._entry(payload, *arguments), together, n_items, 0)
        return Stage(-(-n_items // together), calls, (self, payload, arguments))

    def __call__(self, threads: int | None, n_items: int, *arguments: Any) -> None:
        Script(threads, self.stage(n_items, *arguments)).run()


class Script:
    """Stages to run in turn, any number of times. `threads` may be None, for all."""

    def __init__(self, threads: int | None, *stages: Stage) -> None:
        self.stages, table, widest = stages, [], 1
        for n_items, calls, _ in stages:
            table += [n_items, len(calls), *calls]
            widest = max(widest, n_items)
        self._table, self._threads = np.array(table, np.int64), min(thread_count(threads), widest)

    def run(self, times: int = 1) -> None:
        table = self._table if times == 1 else np.tile(self._table, times)
        _run_table(board_for(self._threads), self._threads, table)


@kernel(allocates=False)
def _run_table(board: Any, threads: int, table: Any) -> None:
    at = 0
    while at < len(table):
        n_items, end = table[at], at + 2 + table[at + 1]
        task, payload = bind(_call_in_turn, (table[at + 2 : end],))
        run(board, threads if n_items > 1 else 1, n_items, task, payload)
        at = end


@kernel(inline=True)
def _call_in_turn(item: int, calls: Any) -> None:
    for at in range(0, len(calls), 5):
        together, count, first = calls[at + 2], calls[at + 3], calls[at + 4]
        for own in range((item - first) * together, (item - first + 1) * together):
            if 0 <= own < count:
                call(calls[at], calls[at + 1], own)


_body: Any = None


def _entry(payload: Any, *arguments: Any) -> tuple[int, int]:
    return _bind_in(_body, arguments, payload)


@intrinsic
def bind(typing: Any, function: Any, arguments: Any) -> Any:
    """The addresses of task(payload, item) and of a payload in the caller's frame."""
    emit = _binder(typing, function, arguments)
    return types.UniTuple(types.intp, 2)(function, arguments), emit


@intrinsic
def _bind_in(typing: Any, function: Any, arguments: Any, payload: Any) -> Any:
    """As `bind`, with the payload in an array."""
    emit = _binder(typing, function, arguments)
    return types.UniTuple(types.intp, 2)(function, arguments, payload), emit


def _binder(typing: Any, function: Any, arguments: Any) -> Any:
    called = function.get_call_type(typing, (types.intp, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled, given = lowered(function.typing_key, called.args), values[1]
        context.add_linking_libs([compiled.library])
        if len(values) == 2:
            payload = cgutils.alloca_once(builder, given.type)
        else:
            assert context.get_abi_sizeof(given.type) <= 8 * _PAYLOAD_WORDS
            array = context.make_array(signature.args[2])(context, builder, values[2])
            payload = builder.bitcast(array.data, given.type.as_pointer())
        builder.store(given, payload)
        task = ir.Function(
            builder.module, task_type(context), builder.module.get_unique_name("task")
        )
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        held = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(task.args[0], payload.type)))
        context.call_internal_no_propagate(inner, compiled.fndesc, called, [task.args[1], *held])
        inner.ret_void()
        addresses = [builder.ptrtoint(pointer, task.args[0].type) for pointer in (task, payload)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return emit
