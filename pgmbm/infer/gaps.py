"""`ir.gaps` behind the queries of `missing.MaskedEngine`, for narrow models of tables alone."""

import numpy as np

from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.gaps import GapElimination
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.rows import Rows, chunks

#: Its plan is made in plain Python, and its groups of rows double with each unit of a step.
_MOST_UNITS, _WIDEST = 300, 12
_ENTRY_SECONDS, _ENTRY_BYTES = 2e-8, 32
#: Sampling takes longer with every row too, so "auto" has its budget anew for so many.
_ROWS_OF_A_BUDGET = 1000


class GapEngine:
    def __init__(self, model: Model) -> None:
        self._model, self._units = model, model.units
        scopes = [scope for group in model.table_groups for scope in group.index.tolist()]
        self._steps = GapElimination(model.units.n_states, scopes)

    @classmethod
    def if_quick(cls, query: Query, rows: Rows) -> "GapEngine | None":
        model, budget = query.model, query.runtime.budget
        if not query.tries_exact or model.products or model.units.is_real.any():
            return None
        if model.n_units > _MOST_UNITS or (engine := cls(model))._steps.width > _WIDEST:
            return None
        entries = np.concatenate(
            [engine._steps.entries(engine._states(c) < 0) for c in chunks(rows)]
        )
        seconds = budget.seconds * max(1, query.is_auto * len(rows) / _ROWS_OF_A_BUDGET)
        fits = _ENTRY_SECONDS * entries.sum() <= seconds
        return engine if fits and _ENTRY_BYTES * entries.max() <= budget.memory else None

    def log_partition(self, parameters: Array, rows: Array) -> Array:
        return (
            self._steps.log_sums(self._tables(parameters), self._states(rows)) + self._model.offset
        )

    def marginals(self, parameters: Array, rows: Array) -> tuple[Array, Array]:
        log_sums, shares = self._steps.marginals(self._tables(parameters), self._states(rows))
        _require_possible(log_sums)
        return self._units.slot_means(shares.T).T, np.empty((len(rows), 0))

    def draw(self, parameters: Array, rows: Array, rng: np.random.Generator) -> Array:
        log_sums, states = self._steps.draw(self._tables(parameters), self._states(rows), rng)
        _require_possible(log_sums)
        values = self._units.values_from_numbers(states)[:, self._units.observed]
        return np.where(np.isnan(rows), values, rows)

    def _tables(self, parameters: Array) -> list[Array]:
        return [table for group in split(self._model, parameters)[0] for table in group]

    def _states(self, rows: Array) -> Array:
        states = np.full((len(rows), len(self._units)), -1)
        states[:, self._units.observed] = np.where(np.isnan(rows), -1, np.maximum(rows, 0))
        return states


def _require_possible(log_sums: Array) -> None:
    if (log_sums == -np.inf).any():
        raise ImpossibleEvidenceError("hard constraints forbid every state that agrees with a row")
