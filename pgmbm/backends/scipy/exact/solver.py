"""What every exact method offers, and the arithmetic of mixtures that they share."""

from typing import NamedTuple, Protocol

import numpy as np

from pgmbm.ir.arguments import Array

#: The C library's exp takes a slower path beyond 512.
_LEAST_FELT = -500


class Spread(NamedTuple):
    """log Z, and the mean and variance of the score -E."""

    log_z: Array
    mean: Array
    variance: Array


class Solver(Protocol):
    """Sums one structure for each column of `theta`, a (parameters, columns) array.

    A column whose Z is 0 gets log Z = -inf, and its other results are finite but mean nothing.
    States are unit values, one row each.
    """

    def log_partition(self, theta: Array) -> Array: ...

    def moments(self, theta: Array) -> tuple[Array, Array]:
        """log Z, and the expected statistics in the shape of `theta`."""

    def maximise(self, theta: Array) -> tuple[Array, Array]:
        """Each column's highest score, and a state that has it."""

    def draw(self, theta: Array, columns: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """log Z, and one exact sample for each entry of `columns`."""

    def spread(self, theta: Array) -> Spread: ...


def finite(values: Array) -> Array:
    """-inf replaced by 0, for where it is a shift or has weight 0."""
    return np.where(values == -np.inf, 0.0, values)


def _exponentiate(shifted: Array) -> Array:
    """In place. What would underflow is set to 0 outright, which is several times quicker."""
    is_felt = shifted > _LEAST_FELT
    np.exp(np.maximum(shifted, _LEAST_FELT, out=shifted), out=shifted)
    return np.multiply(shifted, is_felt, out=shifted)


def log_sum(log_weights: Array) -> Array:
    """log sum exp over the first axis."""
    top = finite(log_weights.max(axis=0))
    shifted = log_weights - top
    with np.errstate(divide="ignore"):
        return top + np.log(_exponentiate(shifted).sum(axis=0))


def normalise(log_weights: Array) -> tuple[Array, Array]:
    """`log_sum`, and each entry's share of it. The shares of a sum of 0 are 0."""
    top = finite(log_weights.max(axis=0))
    shares = log_weights - top
    total = _exponentiate(shares).sum(axis=0)
    shares /= np.maximum(total, 1)
    with np.errstate(divide="ignore"):
        return top + np.log(total), shares


def mix(log_weights: Array, means: Array, variances: Array) -> Spread:
    """The law of total variance, over the first axis."""
    log_z, shares = normalise(log_weights)
    mean = (shares * means).sum(axis=0)
    return Spread(log_z, mean, (shares * (variances + (means - mean) ** 2)).sum(axis=0))


def merge(first: Spread, second: Spread) -> Spread:
    return mix(*(np.stack(pair) for pair in zip(first, second, strict=True)))


def choose(shares: Array, columns: Array, rng: np.random.Generator) -> Array:
    """Draw a position along the first axis of `shares` for each entry of `columns`."""
    cumulative = shares.cumsum(axis=0)
    thresholds = rng.random(len(columns)) * cumulative[-1, columns]
    below, above = np.zeros(len(columns), np.int64), np.full(len(columns), len(shares) - 1)
    for _ in range((len(shares) - 1).bit_length()):
        middle = (below + above) // 2
        is_past = cumulative[middle, columns] <= thresholds
        below, above = np.where(is_past, middle + 1, below), np.where(is_past, above, middle)
    return above
