"""The model that any other should beat: every column independent of the rest."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.rows import count_missing
from pgmbm.ir.units import Role, Units
from pgmbm.spec.sources import Rows
from pgmbm.tables.matrices import Table, log_factor_of
from pgmbm.train.preparation import weighted_rows


def independent_log_likelihood(units: Units, train: Rows, scored: Table) -> float:
    """The mean over `scored`, of its given cells, in the scale of `log_likelihood`."""
    columns = units.take(units.observed)
    counts, rates = _summary(units, train.table, train.weights)
    n_scored, scored_rates = _summary(units, scored, None)
    total = 0.0
    for kind, members, slots in columns.batches(np.flatnonzero(columns.role == Role.VISIBLE)):
        mean, variance = np.split(rates[slots], 2, axis=2)
        precision = np.zeros_like(mean)
        if kind.is_real:
            precision = 1 / np.where(variance > 0, variance, 1)
        else:
            # One more row, spread over all states, leaves room for a state that was not seen.
            count = counts[members, None, None]
            mean = (count * mean + kind.mean(precision, precision)) / (count + 1)
        field = kind.field_for(mean, precision)
        first, spread = np.split(scored_rates[slots], 2, axis=2)
        scores = (field * first - precision * (spread + first**2) / 2).sum(axis=1)
        total += n_scored[members] @ (scores - kind.log_normaliser(field, precision))[:, 0]
    return float(total / len(scored) + log_factor_of(scored).mean())


def _summary(units: Units, table: Table, weights: Array | None) -> tuple[Array, Array]:
    """How many cells each column gives, and each slot's mean and variance over them."""
    rows = streamed_rows(units, table, fractions=True, missing=True)
    rows, weights = weighted_rows(rows, weights)
    rates = slot_rates(units.take(units.observed), rows, weights)
    return len(rows) - count_missing(rows), np.nan_to_num(rates)
