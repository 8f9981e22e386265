"""Running a kernel once for each item of a range, on several threads.

A `prange` loop around each kernel would compile and optimise its body three times over. Instead
the pool calls any kernel through a pointer.
"""

from functools import wraps
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.pool import board_for, run, task_type, thread_count


def threaded(function: Any) -> Any:
    """Turn function(item, *arguments) into launch(threads, n_items, *arguments).

    Items must not write to each other's memory. `threads` may be None, for all. Other kernels can
    call the function as `launch.body`.
    """
    # numba's cache can key on a global that is a kernel, but not on a closure's.
    body = kernel(inline=True)(function)
    entry = FunctionType(_entry.__code__, {**globals(), "_body": body})
    entry.__qualname__ = f"{function.__module__}.{function.__qualname__}"
    compiled = kernel()(entry)

    @wraps(function)
    def launch(threads: int | None, n_items: int, *arguments: Any) -> None:
        count = max(1, min(thread_count(threads), n_items))
        compiled(board_for(count), count, n_items, *arguments)

    vars(launch)["body"] = body
    return launch


_body: Any = None


def _entry(board: Any, threads: int, n_items: int, *arguments: Any) -> None:
    task, payload = bind(_body, arguments)
    run(board, threads, n_items, task, payload)


@intrinsic
def bind(typing: Any, function: Any, arguments: Any) -> Any:
    """The addresses of task(payload, item) and of a payload in the caller's frame."""
    call = function.get_call_type(typing, (types.intp, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = function.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        payload = cgutils.alloca_once_value(builder, values[1])
        task = ir.Function(builder.module, task_type(context), "task")
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        given = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(task.args[0], payload.type)))
        context.call_internal_no_propagate(inner, compiled.fndesc, call, [task.args[1], *given])
        inner.ret_void()
        addresses = [builder.ptrtoint(pointer, task.args[0].type) for pointer in (task, payload)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.intp, 2)(function, arguments), emit
