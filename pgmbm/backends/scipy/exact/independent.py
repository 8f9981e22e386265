"""Units that share no factor, each summed in closed form."""

from collections.abc import Iterator

import numpy as np

from pgmbm.backends.scipy.exact.solver import Spread
from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind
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
            kind, mean = self.units.kind[batch.units[0]], expected[batch.slots]
            if kind == Kind.GAUSSIAN:
                variance += len(field) / 2
            elif kind == Kind.CATEGORICAL:
                centred = field - (mean * field).sum(axis=1, keepdims=True)
                variance += (mean * centred**2).sum(axis=(0, 1))
            else:
                gap = field * (2 if kind == Kind.SPIN else 1)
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
