"""The rows that figures are drawn from: a bounded share of the data, and draws from the model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends import REFERENCE
from pgmbm.infer import exact
from pgmbm.infer.gibbs import Gibbs
from pgmbm.infer.mcmc import draw, sampler_for
from pgmbm.infer.query import Query, given
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.model import Model, tabulated
from pgmbm.lower.elimination.cost import Budget
from pgmbm.lower.plan import lower
from pgmbm.tables import queries
from pgmbm.tables.encoding.rows import unit_rows
from pgmbm.tables.matrices import Encoded, take_rows, values_of
from pgmbm.train.preparation import weighted_rows

_MOST_ROWS, _MOST_CELLS = 10_000, 2**22
#: scipy needs no compiling, and these bounds keep it to about a second.
_RUNTIME = Runtime(REFERENCE, budget=Budget(seconds=0.5, memory=3e8))
_SCORING_SECONDS = 3.0
_SWEEP_WORK, _COLOUR_WORK, _BLAS_GAIN = 5e8, 5e4, 0.97
_EXACT_DRAWS, _CHAINS, _DRAWS, _FEWEST_SWEEPS, _MOST_SWEEPS = 4000, 64, 20, 60, 1200


class Drawn(NamedTuple):
    #: The last of them come from different chains.
    rows: Array
    #: How they were drawn, and what speaks against them.
    method: str
    warnings: tuple[str, ...] = ()


def some_rows(model: Model, data: Any, sample_weight: Any = None) -> Array:
    """The units' values for at most 10,000 rows, picked at random and by their weights."""
    rows = values_of(unit_rows(model, data))
    rows = streamed_rows(model.units, rows, fractions=True, missing=True)
    numbers, weights = weighted_rows(np.arange(count := len(rows)), sample_weight)
    most, rng = _row_limit(model, _MOST_ROWS), np.random.default_rng(0)
    if sample_weight is not None:
        numbers = np.sort(rng.choice(numbers[:], most, p=weights / weights.sum()))
    elif count > most:
        numbers = np.sort(rng.choice(count, most, replace=False))
    return np.asarray(rows[numbers[:]], float)


def surprises(model: Model, data: Any, numbers: Array | None) -> tuple[Array, Array, Array]:
    """Of the first 10,000 rows: the number, the gaps, and the nats below the median row.

    Differences need no log Z. The most surprising come first.
    """
    rows = take_rows(unit_rows(model, data), slice(_row_limit(model, _MOST_ROWS)))
    runtime = replace(_RUNTIME, budget=replace(_RUNTIME.budget, seconds=_SCORING_SECONDS))
    try:
        found = queries.free_energy(Query(model, runtime, np.random.default_rng(0)), rows).value
    except BudgetError:
        raise BudgetError("scoring the rows takes longer than a report may; use score") from None
    order = np.argsort(-found, kind="stable")
    n_gaps = np.asarray((rows.values != rows.values).sum(axis=1)).ravel()
    if isinstance(rows, Encoded):
        n_gaps = n_gaps - rows.n_unseen
    return (
        order + 1 if numbers is None else numbers[order],
        n_gaps[order],
        found[order] - np.median(found),
    )


def _row_limit(model: Model, most: int) -> int:
    return int(np.clip(_MOST_CELLS // max(1, model.units.n_slots), 1, most))


def quick_draws(model: Model) -> Drawn:
    """Exact draws if they are cheap, or else short chains that start from noise."""
    units = model.units
    if len(units.inputs):
        raise InvalidValueError("a model with inputs gives samples only for given inputs")
    query = Query(
        model := tabulated(model), _RUNTIME, np.random.default_rng(0), Gibbs(), is_auto=True
    )
    clamped, row = given(model, None)
    count = _row_limit(model, _EXACT_DRAWS)
    if (states := query.exactly(exact.sample, clamped, row, count, query.rng)) is not None:
        return Drawn(states[0][:, units.observed], f"{count:,} exact, independent draws")
    plan = lower(model)
    in_blocks = model.n_parameters - sum(len(terms.rows) for terms in plan.layout.terms)
    each = _CHAINS * (plan.cost - _BLAS_GAIN * max(0, in_blocks)) + _COLOUR_WORK * len(plan.colours)
    sweeps = min(_MOST_SWEEPS, int(_SWEEP_WORK / each))
    if sweeps < _FEWEST_SWEEPS:
        raise BudgetError("sampling this model takes longer than a report may; use sample")
    thin = sweeps // (2 * _DRAWS)
    query = replace(query, method=Gibbs(burn_in=sweeps - thin * _DRAWS))
    drawn = draw(sampler_for(query, clamped, _CHAINS, sweeps), row, _CHAINS, _DRAWS, thin)
    states = units.values_from_slots(drawn.slots.reshape(-1, units.n_slots))
    method = f"{_CHAINS} Gibbs chains of {sweeps:,} sweeps, started from noise"
    findings = tuple(message.partition(";")[0] for message in drawn.warnings)
    return Drawn(states[:, units.observed].astype(float), method, findings)
