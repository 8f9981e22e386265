"""Merging hidden units that have become copies of each other.

Early in a run every unit is drawn to the data's strongest contrast. Those that saturate on it get
no more gradient, and the lesser clusters are never learnt. Two units that always agree act as one
with the sum of their weights, so one takes both, and the other starts again from nothing.
"""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role

_LEAST_CORRELATION = 0.9
#: The most that merging may change the rows' log weights on average, per variance of the unit.
_TOLERANCE = 0.5
_NEW_SCALE = 0.01


class Merging:
    """For a layer of two-state hidden units with biases, each joined to the same observed slots."""

    def __init__(self, model: Model, fixed: Array) -> None:
        """`fixed` lists the parameters that training leaves alone."""
        units, hidden = model.units, model.units.hidden
        biases, pairs = model.factors(1)[0][:, 0], model.factors(2)[0]
        is_hidden = (units.role == Role.HIDDEN)[units.slot_unit]
        at = np.flatnonzero(is_hidden[pairs].any(axis=1))
        # Each of those pairs as (observed slot, hidden slot).
        ends = np.where(is_hidden[pairs[at, :1]], pairs[at, ::-1], pairs[at])
        self._slots, own = np.unique(ends[:, 0]), units.first_slot[hidden]
        higher = [units.owners(g.index) for order, g in model.products.items() if order > 2]
        others = [*higher, *(group.index for group in model.table_groups)]
        self.applies = bool(
            len(hidden) > 1
            and units.is_two_state[hidden].all()
            and len(set(units.low[hidden].tolist())) == 1
            and len(at) == len(self._slots) * len(hidden)
            and not is_hidden[self._slots].any()
            and np.isin([*self._slots, *own], biases).all()
            and not any(np.isin(index, hidden).any() for index in others)
            and not (fixed < model.n_parameters).any()
        )
        if self.applies:
            self._type = units.type_of(hidden[0])
            self._weights = (len(biases) + at[np.lexsort(ends.T[::-1])]).reshape(-1, len(hidden))
            self._own, self._seen = (np.searchsorted(biases, each) for each in (own, self._slots))

    def change(self, parameters: Array, slots: Array, rng: np.random.Generator) -> Array | None:
        """What to add to the parameters, judged on rows of these (rows, slots) values."""
        new, values, low = parameters.copy(), slots[:, self._slots], self._type.low
        weights, biases = new[self._weights], new[self._own]
        fields = (values @ weights.astype(np.float32) + biases.astype(np.float32)).T[:, None]
        means = self._type.mean(fields, np.ones(1))[:, 0]
        means -= means.mean(axis=1, keepdims=True)
        covariance = means @ means.T / len(values)
        variance = np.diag(covariance) + 1e-6
        correlation = np.triu(covariance / np.sqrt(np.outer(variance, variance)), 1)
        is_freed = np.zeros(len(biases), bool)
        for kept, freed in np.argwhere(np.abs(correlation) > _LEAST_CORRELATION):
            # The freed unit equals shift + sign * the kept one.
            sign = np.sign(correlation[kept, freed])
            shift, joint = (1 + low) * (sign < 0), fields[kept] + sign * fields[freed]
            logs = self._type.log_normaliser(np.stack([*fields[[kept, freed]], joint]), np.ones(1))
            loss = np.mean(logs[0] + logs[1] - logs[2] - shift * fields[freed])
            if is_freed[[kept, freed]].any() or loss > _TOLERANCE * variance[kept] / (1 - low) ** 2:
                continue
            is_freed[freed], fields[kept] = True, joint
            weights[:, kept] += sign * weights[:, freed]
            biases[kept] += sign * biases[freed]
            new[self._seen] += shift * weights[:, freed]
        if not is_freed.any():
            return None
        fresh = rng.normal(0, _NEW_SCALE, (len(weights), is_freed.sum()))
        weights[:, is_freed], biases[is_freed] = fresh, -values.mean(axis=0) @ fresh
        new[self._seen] -= (1 + low) / 2 * fresh.sum(axis=1)
        new[self._weights], new[self._own] = weights, biases
        return new - parameters
