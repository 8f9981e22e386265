"""Variable elimination, between a model's parameters and a backend's passes over tables."""

import numpy as np

from pgmbm.backends.scipy.exact.passes import Passes
from pgmbm.backends.scipy.exact.solver import Spread
from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.tabulate import Tables, spread


class Elimination:
    """A `Solver` for `Tables`.

    A Gaussian of field f and variance v is integrated first, to the table v f^2 / 2: its highest
    score, of which it falls short by half a chi-square whatever the discrete units do.
    """

    def __init__(self, tables: Tables, passes: Passes) -> None:
        self.tables, self.passes, self.units = tables, passes, tables.model.units
        self.scatter = spread(tables)
        self.gather = self.scatter.T
        self.n_weights = self.scatter.shape[1]
        sizes = tables.sizes[: len(self.units.gaussians)]
        #: The Gaussian of each entry of a field's table, and each one's first entry.
        self.owners, self.firsts = np.repeat(np.arange(len(sizes)), sizes), sizes.cumsum() - sizes

    def log_partition(self, theta: Array) -> Array:
        return self.passes.log_partition(self._given(theta)[0]) + self._log_volume(theta)

    def moments(self, theta: Array) -> tuple[Array, Array]:
        given, means = self._given(theta)
        log_z, marginals = self.passes.marginals(given)
        marginals[: len(means)] *= means
        squares = self._variance(theta)
        np.add.at(squares, self.owners, marginals[: len(means)] * means)
        return log_z + self._log_volume(theta), np.concatenate([self.gather @ marginals, squares])

    def maximise(self, theta: Array) -> tuple[Array, Array]:
        given, means = self._given(theta)
        score, numbers = self.passes.maximise(given)
        return score, self._states(numbers, means, np.arange(len(score)))

    def draw(self, theta: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        given, means = self._given(theta)
        log_z, numbers = self.passes.draw(given, columns, rng)
        states, sigma = self._states(numbers, means, columns), self._variance(theta) ** 0.5
        states[:, self.units.gaussians] += rng.normal(scale=sigma.T[columns])
        return log_z + self._log_volume(theta), states

    def spread(self, theta: Array) -> Spread:
        log_z, mean, variance = self.passes.spread(self._given(theta)[0])
        half = len(self.firsts) / 2
        return Spread(log_z + self._log_volume(theta), mean - half, variance + half)

    def _variance(self, theta: Array) -> Array:
        return -0.5 / theta[self.n_weights :]

    def _log_volume(self, theta: Array) -> Array:
        return np.log(2 * np.pi * self._variance(theta)).sum(axis=0) / 2

    def _given(self, theta: Array) -> tuple[Array, Array]:
        """The log-tables, and the Gaussians' means in each state of their neighbours."""
        given = self.scatter @ theta[: self.n_weights]
        fields = given[: len(self.owners)]
        means = fields * self._variance(theta)[self.owners]
        fields *= means / 2
        return given, means

    def _states(self, numbers: Array, means: Array, columns: Array) -> Array:
        """Unit values, with each Gaussian at its mean given these discrete states."""
        tables, states = self.tables, self.units.values_from_numbers(numbers).astype(np.float64)
        axes = slice(tables.starts[len(self.firsts)])
        entries = np.repeat(self.firsts[:, None], len(columns), axis=1)
        steps = numbers[:, tables.scopes[axes]] * tables.strides[axes]
        np.add.at(entries, tables.owners[axes], steps.T)
        states[:, self.units.gaussians] = means[entries, columns].T
        return states
