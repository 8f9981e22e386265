"""One exact symmetry: every unit of a connected component steps to its next state.

That is the global flip of an Ising model without fields, and the rotation of a Potts model's
colours. A Gaussian unit changes sign.
"""

from dataclasses import dataclass

import numpy as np

from pgmbm.ir.adjacency import component_numbers, unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Units
from pgmbm.passes.basis import ToSpin

#: A difference of this share of the largest weight is only the rounding of a change of basis.
_TOLERANCE = 1e-11
#: A multiple of every number of states up to 16. Past that, steps are uniform to 1 part in 10^4.
_PERIOD = 720_720


@dataclass(frozen=True)
class Symmetry:
    units: Units
    #: For each unit, the number of its component among the symmetric ones, or -1.
    component: Array

    def __bool__(self) -> bool:
        return bool((self.component >= 0).any())

    def random_steps(self, count: int, rng: np.random.Generator) -> Array:
        """(count, symmetric components)"""
        return rng.integers(
            _PERIOD, size=(count, self.component.max(initial=-1) + 1), dtype=np.int32
        )

    def apply(self, slots: Array, steps: Array | int) -> Array:
        """The images of (n, slots) states or means, after so many steps in each component."""
        if not self:
            return slots
        units, found = self.units, slots.copy()
        steps = np.broadcast_to(steps, (len(slots), self.component.max() + 1))
        for kind, members, places in units.batches(np.flatnonzero(self.component >= 0)):
            own, width = steps[:, self.component[members], None], places.shape[1]
            if kind.is_one_hot:
                found[:, places] = np.take_along_axis(
                    slots[:, places], (np.arange(width) - own) % width, axis=2
                )
            else:
                total = 0 if kind.is_real else kind.low + 1
                found[:, places] = np.where(own % 2, total - slots[:, places], slots[:, places])
        return found


def symmetry_of(model: Model) -> Symmetry:
    """The components whose factors the step leaves as they are."""
    units = model.units
    is_broken = _biased_bits(model)
    if not is_broken.all():
        component = component_numbers(model)
        if not np.isin(component, component[is_broken]).all():
            is_broken |= _changed_by_step(model)
        is_broken = np.isin(component, component[is_broken])
        numbers = np.unique(np.where(is_broken, -1, component), return_inverse=True)[1]
        return Symmetry(units, numbers - is_broken.any())
    return Symmetry(units, np.full(len(units), -1))


def _biased_bits(model: Model) -> Array:
    """A quick test that spares most models the change of basis: a bit's mean field must be 0."""
    units = model.units
    means = np.where(units.is_bit, 0.5, units.is_one_hot / np.maximum(units.n_states, 1))
    field, size = np.zeros((2, units.n_slots))
    for group in model.products.values():
        values = means[units.slot_unit][group.index]
        parts = np.repeat(group.weights * values.prod(axis=1), group.order)
        field += np.bincount(group.index.ravel(), parts, units.n_slots)
        size += np.bincount(group.index.ravel(), np.abs(parts), units.n_slots)
    return units.is_bit & (np.abs(field) > _TOLERANCE * size)[units.first_slot]


def _changed_by_step(model: Model) -> Array:
    """The mask of the units in a factor that the step changes."""
    try:
        model = ToSpin().apply(model)
    except BudgetError:
        return np.ones(model.n_units, bool)
    units, groups = model.units, list(model.products.values())
    first, width = units.first_slot[units.slot_unit], units.width[units.slot_unit]
    following = first + (np.arange(units.n_slots) - first + 1) % width
    sign = np.where(units.is_one_hot, 1, -1)[units.slot_unit]
    images = [
        g.with_weights(-g.weights * sign[g.index].prod(axis=1)).with_index(following[g.index])
        for g in groups
    ]
    difference = assemble(units, groups + images)
    tolerance = _TOLERANCE * max([0, *(np.abs(g.weights).max(initial=0) for g in groups)])
    is_changed = np.zeros(len(units), bool)
    for scopes, group in zip(unit_scopes(difference), difference.factor_groups, strict=True):
        is_changed[scopes[np.abs(group.weights) > tolerance]] = True
    for group in model.table_groups:
        axes = tuple(range(1, group.order + 1))
        is_changed[group.index[(np.roll(group.weights, 1, axes) != group.weights).any(axes)]] = True
    return is_changed
