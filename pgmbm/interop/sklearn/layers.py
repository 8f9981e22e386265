"""A two-layer model as the matrices that scikit-learn users expect, and the sums on them.

The sums take any real rows, as BernoulliRBM's do: a scaler that was fitted on training rows leaves
test rows a little outside its range.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_expit

from pgmbm.backends import COMPILED, REFERENCE
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.unit_types import Binary, UnitType

#: A row's pseudo-likelihood is summed over this many columns at most.
SCORED_COLUMNS = 64
#: With fewer weights, "auto" spares itself the loading of numba. The rows have no say, or a row's
#: score would be rounded by how many stand beside it.
_WORTH_COMPILING = 20_000


def dense(X: Any) -> Array:
    return X.toarray() if sparse.issparse(X) else X


class Layers(NamedTuple):
    #: (hidden, visible)
    weights: Array
    hidden_biases: Array
    visible_biases: Array
    sigma: Array
    visible: UnitType

    @classmethod
    def of(cls, model: Model) -> Layers:
        units, n_visible = model.units, len(model.units.observed)
        biases, shape = np.zeros(len(units)), (n_visible, len(units.hidden))
        index, values = model.factors(1)
        biases[index[:, 0]] = values
        index, values = model.factors(2)
        if len(values) == shape[0] * shape[1]:  # pairs are sorted
            weights = values.reshape(shape).T
        else:
            weights = np.zeros(shape).T
            weights[index[:, 1] - n_visible, index[:, 0]] = values
        visible_biases, hidden_biases = np.split(biases, [n_visible])
        sigma = units.sigma[:n_visible].copy()
        return cls(weights, hidden_biases, visible_biases, sigma, units.type_of(0))

    def hidden_fields(self, X: Any) -> Array:
        return X @ self.weights.T + self.hidden_biases

    def draw_hidden(self, X: Any, rng: np.random.Generator) -> Array:
        return _draw(Binary(), self.hidden_fields(X), np.ones(1), rng)

    def draw_visible(self, hidden: Array, rng: np.random.Generator) -> Array:
        return _draw(self.visible, hidden @ self.weights + self.visible_biases, self.sigma, rng)

    def scores(self, X: Any, backend: str, threads: int | None) -> Array:
        """Exact ones are summed in the precision of the rows, and estimates may be in float32."""
        n_terms, width = SCORED_COLUMNS * len(self.weights), max(X.shape[1], len(self.weights))
        if backend == "auto":
            backend = COMPILED if self.weights.size > _WORTH_COMPILING else REFERENCE
        if self.visible.is_real:
            score = self._log_weights
        elif backend == COMPILED and X.shape[1] > SCORED_COLUMNS:
            from pgmbm.backends.numba.flips import flip_gains

            score = partial(self._pseudo_likelihoods, partial(flip_gains, threads))
        else:
            score, width = partial(self._pseudo_likelihoods, _flip_gains), max(width, n_terms)
        return np.concatenate([score(dense(X[rows])) for rows in row_chunks(X.shape[0], width)])

    def _log_weights(self, rows: Array) -> Array:
        rows = rows.astype(float)  # far from 0 the terms are huge, and rows differ by little
        squares = ((rows / self.sigma) ** 2).sum(axis=1) / 2
        return rows @ self.visible_biases - squares + _log_sum(self.hidden_fields(rows))

    def _pseudo_likelihoods(self, flip_gains: Callable[..., Array], rows: Array) -> Array:
        """The sum over columns of log p(column | the others)."""
        width = rows.shape[1]
        count = min(width, SCORED_COLUMNS)
        # The row itself picks its columns, so its score does not depend on the rows beside it.
        first = (rows > 0.5) @ np.random.default_rng(0).integers(width, size=width)
        columns = (first[:, None] + np.arange(count) * width // count) % width
        flips = 1 + self.visible.low - 2 * np.take_along_axis(rows, columns, axis=1)
        gains = flip_gains(self.hidden_fields(rows), self.weights.T, columns, flips)
        return width * log_expit(-gains - flips * self.visible_biases[columns]).mean(axis=1)


def _flip_gains(fields: Array, weights: Array, columns: Array, flips: Array) -> Array:
    """The plain form of `backends.numba.flips.flip_gains`."""
    before = fields[:, None]
    return _log_sum(before + flips[..., None] * weights[columns]) - _log_sum(before)


def _log_sum(fields: Array) -> Array:
    """Over the states of the hidden units, whose fields are along the last axis."""
    logs = Binary().log_normaliser(fields[:, None], np.ones(1))
    return logs.sum(axis=-1)


def _draw(unit_type: UnitType, fields: Array, sigma: Array, rng: np.random.Generator) -> Array:
    return unit_type.draw(fields.T[:, None], sigma[:, None, None] ** -2, rng)[:, 0].T
