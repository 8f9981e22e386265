"""What each backend brings to exact inference. numba is imported only when a kernel is needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pgmbm.backends.scipy.exact.elimination import Elimination
from pgmbm.backends.scipy.exact.enumeration import Enumeration
from pgmbm.backends.scipy.exact.independent import Independent
from pgmbm.backends.scipy.exact.leaves import Leaves
from pgmbm.backends.scipy.exact.normal import Normal
from pgmbm.backends.scipy.exact.passes import Passes
from pgmbm.backends.scipy.exact.solver import Solver
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.cost import Machine, SmallGraph
from pgmbm.lower.elimination.layers import Layers
from pgmbm.lower.elimination.plan import Buckets


def _interpreted(function: Any) -> Callable[..., Any]:
    """Python reads lists several times faster than arrays."""
    return lambda *given: function(*(x.tolist() if isinstance(x, np.ndarray) else x for x in given))


def _compiled(function: Any) -> Any:
    from pgmbm.backends.numba.exact.planning import compiled

    return compiled(function)


def _bit_graph(edges: Array, bits: Array) -> SmallGraph:
    from pgmbm.backends.numba.exact.orders import BitGraph

    return BitGraph(edges, bits)


MACHINES = {
    "scipy": Machine(_interpreted, search=2e-7, step=8e-5, entry=2e-8, leaf=1.2e-8, scratch=32),
    "numba": Machine(
        _compiled,
        search=3e-8,
        step=2e-6,
        entry=1e-9,
        leaf=1.5e-10,
        scratch=0,
        small_graph=_bit_graph,
    ),
}


def make_solver(
    model: Model, structure: Layers | Buckets | None, backend: str, threads: int | None
) -> Solver:
    """The solver for a folded model."""
    if structure is None:
        return Normal(model) if 2 in model.products else Independent(model.units)
    leaves, passes = Leaves, Passes
    if backend == "numba":
        from pgmbm.backends.numba.exact.leaves import FusedLeaves
        from pgmbm.backends.numba.exact.passes import FusedPasses

        leaves, passes = FusedLeaves, FusedPasses
    if isinstance(structure, Layers):
        return Enumeration(model.units, structure, partial(leaves, threads=threads))
    return Elimination(structure.tables, passes(structure.schedule, threads))
