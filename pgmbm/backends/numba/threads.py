"""Running a kernel once for each item of a range, across numba's thread pool.

A `prange` loop around each kernel would compile and optimise its body three times over. Instead
one small parallel loop calls any kernel through a pointer.
"""

from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import get_num_threads, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel

get_num_threads()  # loads the pool, whose symbols cached kernels need even on one thread


def threaded(function: Any) -> Any:
    """Turn function(item, *arguments) into the kernel run(threads, n_items, *arguments).

    Items must not write to each other's memory. `threads` comes from `jit.team`.
    """
    # numba's cache can key on a global that is a kernel, but not on a closure's.
    entry = FunctionType(_entry.__code__, {**globals(), "_body": kernel(inline=True)(function)})
    entry.__qualname__ = function.__qualname__ + "_threaded"
    entry.__doc__ = function.__doc__
    return kernel()(entry)


_body: Any = None


def _entry(threads: int, n_items: int, *arguments: Any) -> None:
    task, payload = _bind(_body, arguments)
    _run(threads, n_items, task, payload)


@kernel(parallel=True)
def _run(threads: int, n_items: int, task: int, payload: int) -> None:
    if threads == 1 or n_items == 1:
        for item in range(n_items):
            _call(task, payload, item)
    else:
        for item in prange(n_items):
            _call(task, payload, item)


def _task_type(context: Any) -> Any:
    return ir.FunctionType(ir.VoidType(), [context.get_value_type(types.intp)] * 2)


@intrinsic
def _bind(typing: Any, function: Any, arguments: Any) -> Any:
    """The addresses of task(payload, item) and of a payload in the caller's frame."""
    call = function.get_call_type(typing, (types.intp, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = function.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        payload = cgutils.alloca_once_value(builder, values[1])
        task = ir.Function(builder.module, _task_type(context), "task")
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        given = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(task.args[0], payload.type)))
        context.call_internal_no_propagate(inner, compiled.fndesc, call, [task.args[1], *given])
        inner.ret_void()
        addresses = [builder.ptrtoint(pointer, task.args[0].type) for pointer in (task, payload)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.intp, 2)(function, arguments), emit


@intrinsic
def _call(_: Any, task: Any, payload: Any, item: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], _task_type(context).as_pointer()), values[1:])

    return types.void(types.intp, types.intp, types.intp), emit
