"""The data that a topology is learnt from: complete columns of state numbers, in clusters."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import Rows
from pgmbm.ir.units import Units

#: More rows than this are sampled from.
_MAX_ROWS = 16_000
_CLUSTERING_STEPS = 30


@dataclass(frozen=True)
class Columns:
    #: (columns, rows) state numbers.
    states: Array
    n_states: Array
    #: The state of the hub in each row; 0 without one.
    clusters: Array
    n_clusters: int = 1

    @classmethod
    def of(cls, units: Units, data: Rows, rng: np.random.Generator) -> "Columns":
        """A fraction is rounded at random, and a missing value is drawn from its column."""
        rows = data[np.sort(rng.choice(len(data), min(len(data), _MAX_ROWS), replace=False))]
        states = np.empty(rows.shape[::-1], np.min_scalar_type(units.n_states.max()))
        for column, is_spin in enumerate(units.is_spin):
            values = rows[:, column].astype(np.float64)
            is_missing = np.isnan(values)
            known = values[~is_missing] if not is_missing.all() else np.zeros(1)
            values[is_missing] = rng.choice(known, is_missing.sum())
            values = (values + 1) / 2 if is_spin else values
            states[column] = np.floor(values) + (rng.random(len(values)) < values % 1)
        return cls(states, units.n_states, np.zeros(len(rows), np.int64))

    @property
    def n_rows(self) -> int:
        return self.states.shape[1]

    @property
    def bits(self) -> Array:
        return np.log2(self.n_states.clip(2))

    @cached_property
    def _listed(self) -> tuple[Array, Array]:
        """The column and the number of every state, column by column."""
        column = np.repeat(np.arange(len(self.n_states)), self.n_states)
        return column, np.arange(len(column)) - (np.cumsum(self.n_states) - self.n_states)[column]

    def pair_counts(self, states: Array) -> Array:
        """How often each two states occur together in these (columns, rows)."""
        from scipy.sparse import csr_array

        # State 0 is what the others leave, which spares two-state columns 3/4 of the product.
        column, state = self._listed
        counted = np.flatnonzero(state)
        indicators = np.ones((len(counted) + 1, states.shape[1]), np.float32)
        indicators[:-1] = states[column[counted]] == state[counted, None].astype(states.dtype)
        zeros, places = np.flatnonzero(state == 0), np.arange(len(counted))
        signs = np.repeat([1, -1, 1], [len(counted), len(counted), len(zeros)])
        rows = np.concatenate([counted, zeros[column[counted]], zeros])
        sources = np.concatenate([places, places, np.full(len(zeros), len(counted))])
        to_all = csr_array((signs.astype(np.float32), (rows, sources)))
        return to_all @ (to_all @ (indicators @ indicators.T)).T

    def clustered(self, n_clusters: int, rng: np.random.Generator) -> "Columns":
        """Split the rows by a mixture of independent columns, fitted by EM."""
        column, state = self._listed
        indicators = (self.states[column] == state[:, None]).astype(np.float32)
        prior = (indicators.sum(axis=1, keepdims=True) + 1) / (self.n_rows + 2)
        shares = rng.dirichlet(np.ones(n_clusters), self.n_rows).astype(np.float32)
        for _ in range(_CLUSTERING_STEPS):
            sizes = shares.sum(axis=0) + 1
            scores = indicators.T @ np.log((indicators @ shares + prior) / sizes) + np.log(sizes)
            # The floor spares the matrix product subnormal numbers, which are slow.
            shares = np.exp((scores - scores.max(axis=1, keepdims=True)).clip(min=-30))
            shares /= shares.sum(axis=1, keepdims=True)
        clusters = (np.log(shares) + rng.gumbel(size=shares.shape)).argmax(axis=1)
        return replace(self, clusters=clusters, n_clusters=n_clusters)
