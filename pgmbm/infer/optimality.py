"""A guaranteed bound on a model's least energy, and with it how far from optimal a state may be.

The bound is exact if elimination is affordable, and else comes from mini-buckets. Narrow
constraints enter as tables. A wide one enters through a Lagrange multiplier: any multiplier gives a
bound, and those of a linear programme over the biases give a knapsack its usual one.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pgmbm.backends import REFERENCE
from pgmbm.infer import exact
from pgmbm.infer.intervals import slack
from pgmbm.infer.minibucket import Meter, MiniBuckets, network_of, splits
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.factors import Factors, distinct_rows
from pgmbm.ir.model import Model, assemble, tabulated
from pgmbm.ir.parameters import parameters

#: Elimination ends the search, so it may take this many times as long as a mere bound.
_EXACT_SHARE = 3
#: Seconds to make a constraint's table, and for each of its entries.
_TABLE, _ENTRY = 2e-4, 1e-7
#: Seconds for each unit and scope in a first pass of mini-buckets.
_FACTOR = 1.3e-4
#: Seconds for a bound that no search has paid for: usually, and at most.
_MOMENT, _LONGEST_WAIT = 0.5, 5.0


class Bound(NamedTuple):
    """No state has an energy below `energy` - `margin`, where the margin is for rounding."""

    energy: float
    margin: float = 0.0


class Scale(NamedTuple):
    """How finely a model's energies can be told apart."""

    #: They differ by multiples of this, which is 0 if the weights are not whole.
    step: float
    #: What rounding may put one off by.
    rounding: float
    #: No difference this large is put down to rounding.
    resolution: float


@dataclass(frozen=True, eq=False)
class Proof:
    """What is known so far of a model's least energy."""

    model: Model
    scale: Scale
    bound: Bound
    #: A good state that was met on the way, which may break a wide constraint.
    state: Array | None = None
    #: Whether elimination or mini-buckets have had a go.
    is_worked_out: bool = False

    def least(self, energy: float) -> float:
        """The lowest that the least energy can be, given that some state has this one."""
        bound, (step, rounding, resolution) = self.bound, self.scale
        if math.isinf(energy) or math.isinf(bound.energy):
            return min(energy, bound.energy - bound.margin)
        rounding += bound.margin + 4 * float(np.spacing(abs(energy)))
        if energy - bound.energy <= min(rounding, resolution):
            return energy
        gap = energy - bound.energy + rounding
        return energy - (step * (gap // step) if step else gap)

    def tightened(self, runtime: Runtime, seconds: float, wait: float = 0.0) -> "Proof":
        """With about this much more effort, or up to `wait` for a first bound.

        Effort is counted, and not timed.
        """
        bound, state = _lower_bound(self.model, runtime, min(seconds, runtime.budget.seconds), wait)
        if bound.energy == -math.inf:
            return self
        return replace(self, bound=max(self.bound, bound), state=state, is_worked_out=True)

    def worked_out(self, runtime: Runtime) -> "Proof":
        """If it has had no effort yet: with a moment's, or else one pass of mini-buckets."""
        if self.is_worked_out:
            return self
        wait = min(_LONGEST_WAIT, runtime.budget.seconds)
        return self.tightened(runtime, _MOMENT, wait)


def _one_pass(model: Model) -> float:
    """The fewest seconds, roughly, in which mini-buckets can give a bound."""
    return _FACTOR * (model.n_units + sum(len(distinct_rows(s)[0]) for s in unit_scopes(model)))


def scale_of(model: Model) -> Scale:
    units, linear, steps = model.units, model.linear, [np.empty(0)]
    for group in model.products.values():
        steps.append(group.weights * (1 + units.is_spin[units.slot_unit[group.index]].all(axis=1)))
    steps += [group.weights[group.weights > -np.inf] for group in model.table_groups]
    sizes = np.abs(np.concatenate([*steps, linear.penalty[~linear.is_hard]]))
    soft = linear.take(~linear.is_hard)
    numbers = np.concatenate([sizes, soft.coefficient, soft.lower, soft.upper])
    is_whole = (numbers == np.rint(numbers)).all() and sizes.sum() < 2**50
    step = np.gcd.reduce(sizes.astype(np.int64)) if is_whole and not units.is_real.any() else 0
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return Scale(float(step), float(slack(replace(model, offset=0.0))), 1e-6 * typical)


def each_at_its_best(model: Model) -> Bound:
    """The energy if every factor could be at its best at once, as a satisfied formula's are."""
    units, linear = model.units, model.linear
    if len(units.gaussians):
        return Bound(-math.inf)
    is_spin = units.is_spin[units.slot_unit]
    score = model.offset
    for group in model.products.values():
        least = -1 * is_spin[group.index].any(axis=1)
        score += np.maximum(group.weights, least * group.weights).sum()
    for group in model.table_groups:
        score += group.weights.reshape(len(group), -1).max(axis=1).sum()
    # Under `maximize`, breaking a soft constraint pays.
    score -= linear.costs(np.column_stack(linear.reach(units))).min(axis=1, initial=0).sum()
    return Bound(-float(score))


def _lower_bound(
    model: Model, runtime: Runtime, seconds: float, wait: float
) -> tuple[Bound, Array | None]:
    best, state, offset = Bound(-math.inf), None, model.offset
    try:
        relaxed = _relaxed(replace(model, offset=0.0), seconds)
    except InvalidValueError:  # the tables of a scope forbid all its states
        return Bound(math.inf), None
    # A backend that was named for its sweeps should not be compiled for a small table.
    runtime = replace(runtime, backend=REFERENCE if runtime.backend == REFERENCE else "auto")
    budget = replace(runtime.budget, seconds=min(_EXACT_SHARE * seconds, runtime.budget.seconds))
    margin = float(slack(relaxed))
    with suppress(BudgetError):
        try:
            engine = replace(runtime, budget=budget).engine(relaxed, NO_UNITS, 1)
            (state,) = exact.most_probable(engine, parameters(relaxed), NO_VALUES)
        except ImpossibleEvidenceError:
            return Bound(math.inf), None
        return Bound(relaxed.energy(state) - offset, margin), state
    if len(model.units.gaussians) or _one_pass(model) > max(seconds, wait):
        return best, None
    meter, query = (
        Meter(seconds + wait, budget.memory),
        Query(relaxed, runtime, np.random.default_rng(0)),
    )
    for split in splits(network_of(query, NO_UNITS, NO_VALUES, meter), meter):
        buckets = MiniBuckets(split, split.even_weights, is_max=True)
        for (score,) in buckets.tightened(meter):
            if -offset - score > best.energy:
                numbers = np.zeros(model.n_units, np.int64)
                numbers[split.network.units] = buckets.best_states()[:, 0]
                state = model.units.values_from_numbers(numbers)
                best = Bound(-offset - float(score), margin + float(buckets.margin))
            if meter.seconds < wait:
                return best, state
    return best, state


def _relaxed(model: Model, seconds: float) -> Model:
    """A model without constraints, in which no state has a higher energy."""
    units, linear = model.units, model.linear
    if not len(linear):
        return model
    costs = _TABLE + _ENTRY * np.exp2(linear.table_bits(units).clip(max=100))
    order, is_narrow = np.argsort(costs, kind="stable"), np.zeros(len(linear), bool)
    is_narrow[order] = np.cumsum(costs[order]) <= min(seconds, 4.0)
    narrow = tabulated(replace(model, linear=linear.take(is_narrow)))
    wide = linear.take(~is_narrow)
    gains = wide.costs(np.column_stack(wide.reach(units))).min(axis=1, initial=0).sum()
    hard = wide.take(wide.is_hard)
    prices = _multipliers(replace(model, linear=hard), seconds)
    # price (sum - limit) is at most 0 wherever the constraint holds.
    limits = np.where(prices > 0, hard.upper, np.where(prices < 0, hard.lower, 0))
    constant = prices @ limits + np.abs(prices) @ hard.tolerance - gains
    biases = Factors.of(hard.slot[:, None], -prices[hard.row] * hard.coefficient)
    products = [*narrow.products.values(), biases]
    return assemble(units, products, narrow.table_groups, narrow.offset + constant)


def _multipliers(model: Model, seconds: float) -> Array:
    """The duals of the constraints if slots may be fractions, and only the biases count."""
    units, linear, (biased, biases) = model.units, model.linear, model.factors(1)
    if not (len(linear) and biases.any()) or len(linear.row) * _ENTRY * 100 > seconds:
        return np.zeros(len(linear))
    from scipy.optimize import linprog
    from scipy.sparse import csr_array, vstack

    matrix, slots = linear.matrix(units.n_slots), np.arange(units.n_slots)
    has_upper, has_lower = np.isfinite(linear.upper), np.isfinite(linear.lower)
    shares = csr_array((np.ones(len(slots)), (units.slot_unit, slots)))[units.is_one_hot]
    found = linprog(
        -np.bincount(biased[:, 0], biases, len(slots)),
        vstack([matrix[has_upper], -matrix[has_lower]]),
        np.append(linear.upper[has_upper], -linear.lower[has_lower]),
        shares,
        np.ones(shares.shape[0]),
        np.column_stack([units.low[units.slot_unit], np.ones(len(slots))]),
        options={"maxiter": 10_000},
    )
    prices = np.zeros(len(linear))
    if found.status == 0:
        above, below = np.split(np.maximum(-found.ineqlin.marginals, 0), [has_upper.sum()])
        prices[has_upper] += above
        prices[has_lower] -= below
    return prices
