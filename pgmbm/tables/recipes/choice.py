"""Which recipe suits a table, and how much work it may plan."""

from typing import Any

from pgmbm.backends import BACKENDS, COMPILED, REFERENCE
from pgmbm.tables.recipes.exact import exact_recipe
from pgmbm.tables.recipes.sampled import sampled_recipe
from pgmbm.tables.recipes.shape import Shape

#: Estimated seconds of one core: the work that is planned with no limit, and what a limit must
#: allow besides for starting and for the report, and for compiling kernels.
_USUAL_WORK, _FIXED_SECONDS, _COMPILING_SECONDS = 20.0, 4.0, 18.0


def recipe_for(shape: Shape, backend: str, seconds: float | None) -> dict[str, Any]:
    work = _USUAL_WORK if seconds is None else max(0.2 * seconds, 0.8 * seconds - _FIXED_SECONDS)
    if recipe := exact_recipe(shape, work):
        return recipe
    is_hurried = seconds is not None and work < _COMPILING_SECONDS + 2
    if backend == "auto":
        backend = REFERENCE if is_hurried else COMPILED
    if seconds is not None and BACKENDS[backend].is_compiled:
        work = max(work - _COMPILING_SECONDS, work / 4)
    return sampled_recipe(shape, work, backend)
