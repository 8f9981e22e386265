"""How well estimates agree with true values, gathered a few rows at a time."""

from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import row_chunks


class Scores(NamedTuple):
    rmse: float
    #: Pearson's correlation and its two-sided p-value; None if either side is constant.
    pcc: float | None
    p_value: float | None


class Agreement:
    """For each column: means and centred sums of squares of the truth, estimates and errors."""

    def __init__(self, width: int) -> None:
        self.n_rows = 0
        self._means, self._squares = np.zeros((2, 3, width))
        self._products = np.zeros(width)
        self._low, self._high = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, truth: Array, found: Array) -> None:
        """Both are (rows, width)."""
        for some in row_chunks(*truth.shape):
            self._merge(truth[some], found[some])

    def _merge(self, truth: Array, found: Array) -> None:
        """The update of Chan, Golub and LeVeque, which a large mean does not upset."""
        values = np.array([truth, found, found], float)
        values[2] -= truth
        means = values.mean(axis=1)
        values -= means[:, None]
        shift, share = means - self._means, len(truth) / (self.n_rows + len(truth))
        self._squares += np.einsum("kij,kij->kj", values, values) + shift**2 * self.n_rows * share
        self._products += np.einsum("ij,ij->j", values[0], values[1])
        self._products += shift[0] * shift[1] * self.n_rows * share
        self._means += shift * share
        self._low, self._high = np.fmin(self._low, truth.min(0)), np.fmax(self._high, truth.max(0))
        self.n_rows += len(truth)

    def scores(self, *, standardize: bool = False) -> Scores:
        """Over all values at once. `standardize` scales each column by the truth's moments."""
        from scipy.special import betainc

        is_constant = self._low == self._high
        means, squares, products = (x.copy() for x in (self._means, self._squares, self._products))
        squares[0, is_constant] = 0
        if standardize:
            variance = np.where(is_constant, 1, squares[0] / self.n_rows)
            means[:2] -= self._means[0]
            means, squares, products = (
                means / variance**0.5,
                squares / variance,
                products / variance,
            )
        rmse = float(np.sqrt(np.mean(squares[2] / self.n_rows + means[2] ** 2)))
        count, between = self.n_rows * len(products), means - means.mean(axis=1, keepdims=True)
        totals = (squares + self.n_rows * between**2).sum(axis=1)
        is_flat = is_constant.all() and (standardize or np.ptp(self._low) == 0)
        if is_flat or np.sqrt(totals[1] / count) <= 1e-9 * np.abs(means[1]).max():
            return Scores(rmse, None, None)
        product = (products + self.n_rows * between[0] * between[1]).sum()
        pcc = float(np.clip(product / np.sqrt(totals[0] * totals[1]), -1, 1))
        # Between independent normal values, 1 - r^2 follows a beta law.
        p_value = float(betainc(count / 2 - 1, 0.5, 1 - pcc**2)) if count > 2 else 1.0
        return Scores(rmse, pcc, p_value)
