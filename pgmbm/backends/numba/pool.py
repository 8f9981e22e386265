"""Helper threads that join a kernel while they can, and are never waited for while they cannot.

A training step is a few kernels of 50 microseconds each. OpenMP ends each with a barrier, which
costs a whole time slice as soon as another process wants a core: thirty times the step. Here the
caller posts its job on a board and works through it; helpers take items from it. They end after
a moment without work, so nothing outlives a call for long, and each calling thread has its own.
"""

import ctypes
import os
import sys
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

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
