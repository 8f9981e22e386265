"""Running a kernel once for each item of a range, on several threads.

A `prange` loop around each kernel would compile and optimise its body three times over. Instead
the pool calls any kernel through a pointer. A kernel that is bound to its arguments once, as a
`Stage`, can be run again and again with others, at the price of a single call from Python.
"""

from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.pool import board_for, call, run, task_type, thread_count

_PAYLOAD_WORDS = 256


class Stage(NamedTuple):
    """Calls to make for every item. It sees what is later written into its arrays."""

    n_items: int
    #: For each call in turn: the addresses of its task and payload, how many of the task's own
    #: items make one of the stage's, and how many it has in all.
    calls: tuple[int, ...]
    #: All that those addresses lead to.
    kept_alive: Any

    def then(self, other: "Stage") -> "Stage":
        """Each item goes straight on to `other`, while its memory is in the core's cache."""
        assert self.n_items == other.n_items
        return Stage(self.n_items, self.calls + other.calls, (self, other))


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
        calls = (*self._entry(payload, *arguments), together, n_items)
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
    for at in range(0, len(calls), 4):
        together, count = calls[at + 2], calls[at + 3]
        for own in range(item * together, min(count, (item + 1) * together)):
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
        compiled, given = function.dispatcher.overloads[called.args], values[1]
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
