"""Sums in closed form: units that share no factor, and Gaussians as one multivariate normal."""

from collections.abc import Iterator

import numpy as np

from pgmbm.backends.scipy.exact.solver import Spread
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Batch, Units


class Independent:
    """A `Solver` for a model of biases: `theta` is the slots' fields, then the squares."""

    def __init__(self, units: Units) -> None:
        self.units = units
        self.batches = list(units.batches(np.arange(len(units))))

    def log_partition(self, theta: Array) -> Array:
        log_z = np.zeros(theta.shape[1])
        for batch, field, precision in self._sites(theta):
            log_z += batch.type.log_normaliser(field, precision).sum(axis=0)
        return log_z

    def moments(self, theta: Array) -> tuple[Array, Array]:
        expected, n_slots = np.empty(theta.shape), self.units.n_slots
        for batch, field, precision in self._sites(theta):
            expected[batch.slots] = batch.type.mean(field, precision)
        means = expected[self.units.first_slot[self.units.gaussians]]
        expected[n_slots:] = means**2 - 0.5 / theta[n_slots:]
        return self.log_partition(theta), expected

    def maximise(self, theta: Array) -> tuple[Array, Array]:
        units = self.units
        slots = np.empty((units.n_slots, theta.shape[1]))
        for batch, field, precision in self._sites(theta):
            slots[batch.slots] = batch.type.mode(field, precision)
        statistics = np.concatenate([slots, slots[units.first_slot[units.gaussians]] ** 2])
        return (theta * statistics).sum(axis=0), units.values_from_slots(slots.T)

    def draw(self, theta: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        slots = np.empty((self.units.n_slots, len(columns)))
        for batch, field, precision in self._sites(theta):
            mean = batch.type.mean(field, precision)[..., columns]
            slots[batch.slots] = batch.type.draw_about(mean, precision[..., columns], rng)
        return self.log_partition(theta), self.units.values_from_slots(slots.T)

    def spread(self, theta: Array) -> Spread:
        log_z, expected = self.moments(theta)
        variance = np.zeros(theta.shape[1])
        for batch, field, _ in self._sites(theta):
            mean = expected[batch.slots]
            if batch.type.is_real:
                variance += len(field) / 2
            elif batch.type.is_one_hot:
                centred = field - (mean * field).sum(axis=1, keepdims=True)
                variance += (mean * centred**2).sum(axis=(0, 1))
            else:
                gap = field * (1 - batch.type.low)
                variance += two_state_variance(gap).sum(axis=(0, 1))
        return Spread(log_z, (theta * expected).sum(axis=0), variance)

    def _sites(self, theta: Array) -> Iterator[tuple[Batch, Array, Array]]:
        """Each batch with its fields and precisions. All Gaussians are in one."""
        precision = -2 * theta[self.units.n_slots :, None]
        for batch in self.batches:
            yield batch, theta[batch.slots], precision


def two_state_variance(gap: Array) -> Array:
    """The variance of the score of a unit whose two states' scores differ by `gap`."""
    odds = np.exp(-np.abs(gap))
    return odds * (gap / (1 + odds)) ** 2


class Normal:
    """A `Solver` for the score field . x - x . precision x / 2.

    With covariance = root^T root, the mean is root^T root field and the highest score is
    |root field|^2 / 2. The score falls short of that by half a chi-square.
    """

    def __init__(self, model: Model) -> None:
        self.size, self.pairs = model.n_units, model.factors(2)[0]
        self.last = (np.empty(0), np.empty(0))

    def log_partition(self, theta: Array) -> Array:
        root = self._root(theta)
        return _peak(root, theta[: self.size])[0] + _log_volume(root)

    def moments(self, theta: Array) -> tuple[Array, Array]:
        root = self._root(theta)
        score, mean = _peak(root, theta[: self.size])
        first, second = (np.append(ends, np.arange(self.size)) for ends in self.pairs.T)
        covariance = (root.mT @ root)[:, first, second].T
        expected = np.concatenate([mean, covariance + mean[first] * mean[second]])
        return score + _log_volume(root), expected

    def maximise(self, theta: Array) -> tuple[Array, Array]:
        score, mean = _peak(self._root(theta), theta[: self.size])
        return score, mean.T

    def draw(self, theta: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        root = self._root(theta)
        score, mean = _peak(root, theta[: self.size])
        noise = rng.standard_normal((len(columns), self.size))
        owner = columns if len(root) > 1 else np.zeros_like(columns)
        for number in np.unique(owner):
            noise[owner == number] = noise[owner == number] @ root[number]
        return score + _log_volume(root), mean.T[columns] + noise

    def spread(self, theta: Array) -> Spread:
        root = self._root(theta)
        score, half = _peak(root, theta[: self.size])[0], self.size / 2
        return Spread(score + _log_volume(root), score - half, np.full(len(score), half))

    def _root(self, theta: Array) -> Array:
        """(columns, size, size), or one matrix if all columns have the same precision."""
        quadratic = theta[self.size :]
        if (quadratic == quadratic[:, :1]).all():
            quadratic = quadratic[:, :1]
        # Batch after batch of rows usually has the same precision too.
        known, root = self.last
        if np.array_equal(known, quadratic):
            return root
        precision, diagonal = np.zeros((quadratic.shape[1], *[self.size] * 2)), range(self.size)
        precision[:, self.pairs[:, 1], self.pairs[:, 0]] = -quadratic[: len(self.pairs)].T
        precision[:, diagonal, diagonal] = -2 * quadratic[len(self.pairs) :].T
        try:
            root = np.linalg.inv(np.linalg.cholesky(precision))
        except np.linalg.LinAlgError:
            raise InvalidValueError(
                "Z is not finite: the precision of the Gaussian units is not positive definite; "
                "shrink the weights between them, or their sigmas"
            ) from None
        self.last = (quadratic.copy(), root)
        return root


def _times(matrices: Array, vectors: Array) -> Array:
    if len(matrices) == 1:
        return matrices[0] @ vectors
    return np.einsum("cij,jc->ic", matrices, vectors)


def _peak(root: Array, field: Array) -> tuple[Array, Array]:
    """The highest score, and where it is."""
    whitened = _times(root, field)
    return (whitened**2).sum(axis=0) / 2, _times(root.mT, whitened)


def _log_volume(root: Array) -> Array:
    return np.log(np.sqrt(2 * np.pi) * np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
