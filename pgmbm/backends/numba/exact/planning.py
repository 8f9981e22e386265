"""The planner's loops, compiled from the source that the plain backend interprets."""

from functools import cache
from typing import Any

from pgmbm.backends.numba.jit import kernel


@cache
def compiled(function: Any) -> Any:
    return kernel()(function)
