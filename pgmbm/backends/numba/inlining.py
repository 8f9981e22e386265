"""Functions that exist only as parts of kernels.

numba optimises every function and generates its machine code, and does both again for each caller
that takes it in. These stay plain LLVM IR until a kernel is compiled, which then does each once.
"""

import inspect
from functools import cache
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.cpu_options import FastMathOptions
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable

#: These let LLVM fuse and reorder arithmetic while NaN and infinity keep their meaning.
FASTMATH = {"contract", "reassoc", "arcp", "nsz"}


def inlined(function: Any) -> Any:
    """Let kernels call it. It may not allocate, and so needs no reference counts."""

    def typer(*kinds: Any) -> Any:
        return lowered(function, kinds).signature

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = lowered(function, signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    typer.pysig = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: typer)
    lower_builtin(function, types.VarArg(types.Any))(call)
    return function


@cache
def lowered(function: Any, kinds: tuple[Any, ...]) -> Any:
    """numba's result of compiling it for arguments of these types."""
    flags, target = Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model, flags.fastmath = False, "numpy", FastMathOptions(FASTMATH)
    library = _Unoptimised(target.codegen(), function.__qualname__)
    contexts = cpu_target.typing_context, target
    return compile_extra(*contexts, function, kinds, None, flags, {}, library)


class _Unoptimised(JITCodeLibrary):  # type: ignore[misc]
    """Should numba rename one of these steps, it is merely done again."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
