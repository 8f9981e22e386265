"""Temperatures: the user's, or a range read off the cost of leaving the model's local minima."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.plan import Plan

# At the hot end, a move that costs more than 90% of all moves is taken once in e^_HOT_EXPONENT.
_HOT_QUANTILE = 0.9
_HOT_EXPONENT = 6.0
# At the cold end, this share of all uphill moves is taken.
_COLD_ACCEPTANCE = 2e-3
_MIN_RATIO = 4.0


@dataclass(frozen=True, eq=False)
class Schedule:
    """Two temperatures are the ends of a geometric range. Others are each held equally long."""

    temperatures: Array

    @classmethod
    def of(cls, temperatures: Any) -> "Schedule":
        """Check what a user gave."""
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
    """The range for a model in whose local minima single moves raise the energy by `costs`."""
    costs = costs[costs > 1e-12 * costs.max(initial=0)]  # the rest are ties, blurred by rounding
    if not len(costs):
        return Schedule(np.array([1.0, 1 / _MIN_RATIO]))
    costs = np.sort(costs[:: 1 + len(costs) // 100_000])
    low, high = math.log(costs[0] / 100), math.log(costs[-1])
    for _ in range(16):
        cold = math.exp(middle := (low + high) / 2)
        is_too_hot = np.exp(-np.minimum(costs / cold, 50)).mean() > _COLD_ACCEPTANCE
        low, high = (low, middle) if is_too_hot else (middle, high)
    hot = costs[int(_HOT_QUANTILE * len(costs))] / _HOT_EXPONENT
    return Schedule(np.array([max(hot, _MIN_RATIO * cold), cold]))


def move_costs(plan: Plan, weights: Array, slot_values: Array) -> Array:
    """The rise in energy from each change of one discrete unit, in (states, slots) values."""
    from pgmbm.backends.scipy.fields import Fields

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

    kind = units.kind[units.slot_unit]
    own, field = values[: layout.ones], fields[: layout.ones]
    gap = field * np.where(kind == Kind.SPIN, 2, 1)[:, None]
    gap[units.first_slot[mirrored]] += fields[high] - fields[low]
    flips = np.where(own > 0, gap, -gap)[(kind == Kind.SPIN) | (kind == Kind.BINARY)]
    present = np.add.reduceat(own * field, units.first_slot)[units.slot_unit]
    # Of a category's moves only the cheapest counts, so that every unit has one vote.
    others = np.minimum.reduceat(np.where(own > 0, np.inf, present - field), units.first_slot)
    changes = others[(units.kind == Kind.CATEGORICAL) & (units.n_states > 1)]
    return np.append(flips, changes)
