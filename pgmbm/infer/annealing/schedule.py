"""Temperatures: the user's, or a range read off the cost of leaving the model's local minima."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.lower.plan import Plan

# Kernels hold inverse temperatures in float32.
_WIDEST_RATIO = 1e30


@dataclass(frozen=True, eq=False)
class Schedule:
    """Two temperatures are the ends of a geometric range. Others are each held equally long."""

    temperatures: Array

    @classmethod
    def of(cls, temperatures: Any) -> "Schedule":
        """Check what a user gave."""
        if isinstance(temperatures, Schedule):
            return temperatures
        try:
            values = np.array(temperatures, np.float64)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.ndim != 1 or not len(values):
            raise InvalidValueError(
                f"temperatures must be (hot, cold) or one for each sweep, not {temperatures!r}"
            )
        if len(faulty := values[~((values > 0) & np.isfinite(values))]):
            raise InvalidValueError(f"temperatures must be finite and above 0, not {faulty[0]:g}")
        if values.min() < values.max() / _WIDEST_RATIO:
            raise InvalidValueError(
                f"temperatures from {values.max():g} to {values.min():g} are more than "
                f"{_WIDEST_RATIO:g} times apart; narrow the range"
            )
        if len(values) == 2 and values[0] < values[1]:
            raise InvalidValueError(
                f"temperatures are (hot, cold), but {values[0]:g} is below {values[1]:g}; swap them"
            )
        return cls(values)

    @property
    def is_range(self) -> bool:
        return len(self.temperatures) == 2

    def at(self, steps: slice, sweeps: int) -> Array:
        """The temperatures of these steps, in a run of `sweeps` that ends on the last one."""
        done = np.arange(steps.start, steps.stop) + 1
        if not self.is_range:
            return self.temperatures[(done * len(self.temperatures) - 1) // sweeps]
        hot, cold = self.temperatures
        return cold * (hot / cold) ** ((sweeps - done) / max(1, sweeps - 1))


def default_schedule(costs: Array) -> Schedule:
    """The range for a model in whose local minima single moves raise the energy by `costs`.

    At the hot end even a dear move is taken about once in a hundred tries. At the cold end a
    cheap one is rarer than that, and a typical one all but never happens.
    """
    costs = costs[costs > 1e-12 * costs.max(initial=0)]  # the rest are ties, blurred by rounding
    cheap, typical, dear = np.quantile(costs if len(costs) else 1.0, [0.1, 0.5, 0.9])
    cold = min(cheap / 6, typical / 10)
    return Schedule(np.array([max(dear / 4.5, 4 * cold), cold]))


def move_costs(plan: Plan, weights: Array, slot_values: Array) -> Array:
    """The rise in energy from each change of one discrete unit, in (states, slots) values."""
    from pgmbm.backends.scipy.sites import Fields

    layout, units = plan.layout, plan.layout.units
    values = np.ones((layout.n_rows, len(slot_values)))
    values[: layout.ones] = slot_values.T
    mirrored = np.flatnonzero(layout.mirror)
    low, high = layout.mirror[mirrored], layout.mirror[mirrored] + 1
    values[high] = values[units.first_slot[mirrored]] > 0
    values[low] = 1 - values[high]
    fields = np.zeros_like(values)
    everywhere = Fields(plan, plan.free)
    fields[everywhere.rows] = everywhere(weights, values)

    own, field = values[: layout.ones], fields[: layout.ones]
    gap = field * (1 - units.low)[units.slot_unit, None]
    gap[units.first_slot[mirrored]] += fields[high] - fields[low]
    flips = np.where(own > 0, gap, -gap)[units.is_two_state[units.slot_unit]]
    present = np.add.reduceat(own * field, units.first_slot)[units.slot_unit]
    # Of a category's moves only the cheapest counts, so that every unit has one vote.
    others = np.minimum.reduceat(np.where(own > 0, np.inf, present - field), units.first_slot)
    changes = others[units.is_one_hot & (units.n_states > 1)]
    return np.append(flips, changes)
