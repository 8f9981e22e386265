"""Removing the weights that matter least to the likelihood (Barrat-Charlaix et al. 2021)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from pgmbm.ir.arguments import Array, Seed, whole
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, require_numeric
from pgmbm.ir.parameters import mean_statistics, parameters, split
from pgmbm.ir.units import slot_choices
from pgmbm.passes.base import Pass


@dataclass(frozen=True, kw_only=True)
class PruneByEffect(Pass):
    """Remove the weights whose loss changes the distribution least.

    Without a weight w on a statistic t, the model is w E[t] + log E[exp(-w t)] nats from what it
    was. `data` gives the means: states of all units, best drawn from the model itself. Each weight
    is judged alone, so remove some at a time, and train again in between.

    Tables of categorical units lose single entries, and what is left of them becomes products.
    Other tables, biases and frozen factors stay. All units must be discrete.

    Parameters
    ----------
    n_weights : int
        How many weights the model is left with, at most.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> model = Model.from_terms({("a", "b"): 1.0, ("b", "c"): 3.0})
    >>> passes.PruneByEffect(n_weights=1).apply(model, data=[[1, 1, 0], [0, 1, 0]] * 50).terms()
    {('a', 'b'): 1.0}
    """

    n_weights: int

    def __post_init__(self) -> None:
        whole("n_weights", self.n_weights, minimum=0)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        require_numeric(model)
        units, n_products = model.units, len(model.products)
        if data is None or units.is_real.any():
            raise InvalidValueError("prune_by_effect needs discrete units, and data: their states")
        effects = effects_of(model, full_states(units, data)[0])
        masks = []
        for number, (group, part) in enumerate(
            zip(model.factor_groups, split(model, effects)[0], strict=True)
        ):
            may_go = ~group.frozen & (group.order > 1)
            if number >= n_products:
                may_go &= units.is_one_hot[group.index].all(axis=1)
                may_go &= np.isfinite(group.weights).reshape(len(group), -1).all(axis=1)
            part[~may_go] = np.inf
            masks.append(may_go)
        count, most = max(0, model.n_weights - self.n_weights), np.isfinite(effects).sum()
        if count > most:
            raise InvalidValueError(
                f"cannot prune to {self.n_weights:,} weights: {model.n_weights - most:,} are "
                f"frozen, or in tables that cannot be split"
            )
        is_kept = np.ones(len(effects), bool)
        is_kept[np.argsort(effects, kind="stable")[:count]] = False
        keeps = split(model, is_kept)[0]
        products = [g.take(keep) for g, keep in zip(model.products.values(), keeps, strict=False)]
        tables = []
        for group, keep, may_go in zip(
            model.table_groups, keeps[n_products:], masks[n_products:], strict=True
        ):
            tables.append(group.take(~may_go))
            index = slot_choices(units, group.index[may_go])[0]
            products.append(
                Factors.of(index, group.weights[may_go].ravel()).take(keep[may_go].ravel())
            )
        return assemble(units, products, tables, model.offset, model.notes)


def effects_of(model: Model, states: Array) -> Array:
    """For each parameter, the Kullback-Leibler divergence from the model to the one without it."""
    weights = np.nan_to_num(parameters(model), neginf=0)
    mean = size = mean_statistics(model, states)
    if model.units.is_spin.any():  # then a product may be -1 too
        size, cut = mean.copy(), sum(map(len, model.products.values()))
        size[:cut] = mean_statistics(model, np.abs(states))[:cut]
    # Half a row for each of 0 and 1, since a state that was not seen is rare, not impossible.
    counts = np.stack([(size - mean) / 2, 1 - size, (size + mean) / 2]).clip(0) * len(states)
    shares = (counts + np.array([[0], [0.5], [0.5]])) / (len(states) + 1)
    exponents = np.array([[1], [0], [-1]]) * weights
    return logsumexp(exponents, b=shares, axis=0) + weights * (shares[2] - shares[0])
