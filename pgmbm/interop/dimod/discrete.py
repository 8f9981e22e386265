"""dimod's constrained and discrete quadratic models as pgmbm's, with the same energies."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array

from pgmbm.ir.arguments import Array
from pgmbm.ir.constraints import Linear
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.passes.hardware import place_values

#: The square of a wider integer would round its last bits away.
_WIDEST_RANGE = 2**26


def from_dqm(vectors: Any) -> Model:
    """From a DQM's `to_numpy_vectors`, whose cases are numbered as slots are."""
    starts, linear, (first, second, biases), _, offset = vectors
    sizes = np.diff(starts.astype(np.int64), append=len(linear))
    units = Units.uniform(Group("x"), Unit("categorical", states=1), len(sizes))
    products = [
        Factors.of(np.arange(len(linear))[:, None], 0.0 - linear),
        Factors.of(np.column_stack([first, second]), 0.0 - biases),
    ]
    return assemble(units.with_columns(n_states=sizes), products, offset=0.0 - float(offset))


def from_cqm(cqm: Any) -> tuple[Model, Callable[[Array], Array]]:
    """A model of bits z, and the way from its states to the variables' values, low + steps z."""
    low, steps = _in_bits(cqm)
    linear, count = _coefficients(cqm, [cqm.objective]).toarray()[0], len(low)
    pairs = [(*map(cqm.variables.index, (u, v)), b) for u, v, b in cqm.objective.iter_quadratic()]
    first, second, biases = np.reshape(pairs, (-1, 3)).T
    square = csr_array((biases, (first.astype(int), second.astype(int))), (count, count))
    own, joint = (linear + square @ low + low @ square) @ steps, coo_array(steps.T @ square @ steps)
    products = [
        Factors.of(np.arange(len(own))[:, None], 0.0 - own),
        Factors.of(np.column_stack(joint.coords), 0.0 - joint.data),
    ]
    offset = 0.0 - float(cqm.objective.offset + (linear + square @ low) @ low)
    units = Units.uniform(Group("x"), Unit(), len(own))
    model = assemble(units, products, offset=offset, linear=_constraints(cqm, low, steps))
    return model, lambda states: np.rint(low + states @ steps.T).astype(np.int64)


def _in_bits(cqm: Any) -> tuple[Array, Any]:
    """Each variable's lowest value, and the (variables, bits) amounts that bits add to it."""
    low, values = [], []
    for variable in cqm.variables:
        kind = cqm.vartype(variable).name
        least, most = math.ceil(cqm.lower_bound(variable)), math.floor(cqm.upper_bound(variable))
        if kind == "REAL":
            raise InvalidValueError(f"the variable {variable!r} is real; annealing needs integers")
        if most - least > _WIDEST_RANGE:
            raise InvalidValueError(
                f"the integer {variable!r} runs from {least} to {most}; give it bounds at most "
                f"{_WIDEST_RANGE:,} apart"
            )
        low.append(least)
        values.append([2.0] if kind == "SPIN" else place_values(most - least))
    starts = np.cumsum([0, *map(len, values)])
    entries = np.concatenate([[], *values]), np.arange(starts[-1]), starts
    return np.array(low, float), csr_array(entries, (len(low), starts[-1]))


def _coefficients(cqm: Any, sums: list[Any]) -> Any:
    """Their (sums, variables) linear biases."""
    entries = [
        (number, cqm.variables.index(variable), bias)
        for number, each in enumerate(sums)
        for variable, bias in each.iter_linear()
    ]
    row, column, biases = np.reshape(entries, (-1, 3)).T
    shape = len(sums), len(cqm.variables)
    return csr_array((biases, (row.astype(int), column.astype(int))), shape)


def _constraints(cqm: Any, low: Array, steps: Any) -> Linear:
    names, given = list(cqm.constraints), list(cqm.constraints.values())
    for name, each in zip(names, given, strict=True):
        if any(bias for *_, bias in each.lhs.iter_quadratic()):
            raise InvalidValueError(
                f"the constraint {name!r} is quadratic, and only linear ones are annealed; "
                f"give each of its products a variable"
            )
    matrix = _coefficients(cqm, [each.lhs for each in given])
    limits = np.array([each.rhs - each.lhs.offset for each in given]) - matrix @ low
    senses, entries = np.array([each.sense.value for each in given], str), coo_array(matrix @ steps)
    return Linear.of(
        names,
        (entries.row, entries.col, entries.data),
        np.where(senses == "<=", -np.inf, limits),
        np.where(senses == ">=", np.inf, limits),
        [each.lhs.weight() if each.lhs.is_soft() else np.inf for each in given],
        [1 + (each.lhs.is_soft() and each.lhs.penalty() == "quadratic") for each in given],
    )
