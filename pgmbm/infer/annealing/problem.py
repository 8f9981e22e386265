"""From the user's model to the one whose energy is minimised, and back."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.infer.query import given
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import condition
from pgmbm.ir.data import user_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.ir.units import Units
from pgmbm.passes.basis import with_cheapest_factors
from pgmbm.passes.decimation import Rewrite, maximise_low_degree


@dataclass(frozen=True, eq=False)
class Problem:
    """`sign` times the energy of `original` is to be minimised, by annealing `model`."""

    original: Model
    model: Model
    sign: int
    #: No state of `model` has a lower energy.
    bound: float
    _fixed: Array
    _values: Array
    _rewrite: Rewrite | None

    def restrict(self, states: Array) -> Array:
        """States of `original` as states of `model`."""
        everyone = self.original.units
        stride = everyone.position.max(initial=0) + 1

        def identities(units: Units) -> Array:
            return units.group * stride + units.position

        return states[:, np.isin(identities(everyone), identities(self.model.units))]

    def lift(self, states: Array, rng: np.random.Generator) -> Array:
        """States of `model` as states of `original`, as users get them."""
        if self._rewrite is not None:
            states = self._rewrite.lift(states, rng)
        if len(self._fixed):
            places = self._fixed - np.arange(len(self._fixed))
            states = np.insert(states.astype(np.float64), places, self._values, axis=1)
        return user_states(self.original.units, states)


def pose(
    model: Model, evidence: Any = None, *, maximize: bool = False, reduce: bool = True
) -> Problem:
    """Apply the evidence and the direction. With `reduce`, maximise out low-degree units."""
    fixed, (values,) = given(model, evidence)
    free = condition(model, fixed, values)
    objective = model.notes.objective
    sign = -1 if maximize and (objective is None or objective[1] > 0) else 1
    if sign < 0:
        free = _upside_down(free)
    bound, rewrite = _lowest_conceivable(free), None
    if reduce and (smaller := maximise_low_degree(free)).model.n_units < free.n_units:
        free, rewrite = smaller.model, smaller
        bound = max(bound, _lowest_conceivable(free))
    return Problem(model, with_cheapest_factors(free), sign, bound, fixed, values, rewrite)


def _upside_down(model: Model) -> Model:
    if len(gaussians := model.units.gaussians):
        raise InvalidValueError(
            f"the energy has no maximum, as the Gaussian unit {model.units.label(gaussians[0])!r} "
            f"is unbounded; fix it with evidence, or minimise"
        )
    weights = parameters(model)
    flipped = with_parameters(model, np.where(weights == -np.inf, weights, -weights))
    return replace(flipped, offset=-model.offset)


def _lowest_conceivable(model: Model) -> float:
    """The energy if every factor could be at its best at once, as a satisfied formula's are."""
    units = model.units
    if len(units.gaussians):
        return -math.inf
    is_spin = units.is_spin[units.slot_unit]
    score = model.offset
    for group in model.products.values():
        least = -1 * is_spin[group.index].any(axis=1)
        score += np.maximum(group.weights, least * group.weights).sum()
    for group in model.table_groups:
        score += group.weights.reshape(len(group), -1).max(axis=1).sum()
    return -float(score)
