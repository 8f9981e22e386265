"""The one-site mathematics of each type of unit.

A unit enters factors through its *slots*: one holding its value, or one indicator per state for
a categorical unit. Given the other units, it follows p(x) ~ exp(field . slots(x) - precision
x^2 / 2), where only Gaussian units have a precision.

Shapes: `field` and slot values are (units, slots, rows); `precision` broadcasts against them;
values and log normalisers are (units, rows).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pgmbm.ir.arguments import Array

# Fewer draws would not repay the extra calls of `_bits`.
_MANY = 2**14


class Kind(IntEnum):
    """Codes of the unit types. Model files and kernels rely on these numbers."""

    BINARY = 0
    SPIN = 1
    GAUSSIAN = 2
    CATEGORICAL = 3


class UnitType(ABC):
    @abstractmethod
    def log_normaliser(self, field: Array, precision: Array) -> Array: ...

    @abstractmethod
    def mean(self, field: Array, precision: Array) -> Array: ...

    @abstractmethod
    def mode(self, field: Array, precision: Array) -> Array: ...

    @abstractmethod
    def draw_about(self, mean: Array, precision: Array, rng: np.random.Generator) -> Array:
        """Draw slot values from the distribution that has this mean."""

    @abstractmethod
    def field_for(self, mean: Array, precision: Array) -> Array:
        """The inverse of `mean`."""

    def draw(self, field: Array, precision: Array, rng: np.random.Generator) -> Array:
        return self.draw_about(self.mean(field, precision), precision, rng)


@dataclass(frozen=True)
class TwoState(UnitType):
    """A unit that is `low` or 1. Most sampling time is spent here, so arrays are reused."""

    low: int

    @property
    def span(self) -> int:
        return 1 - self.low

    def log_normaliser(self, field: Array, precision: Array) -> Array:
        field = field[:, 0]
        # np.logaddexp is not vectorised, and is several times slower than this.
        rest, larger = np.abs(field) * float(-self.span), np.maximum(field, self.low * field)
        np.log1p(np.exp(rest, out=rest), out=rest)
        return np.add(larger, rest, out=rest)

    def mean(self, field: Array, precision: Array) -> Array:
        with np.errstate(over="ignore"):
            found = np.asarray(field * float(-self.span))
            np.exp(found, out=found)
        found += 1
        np.divide(self.span, found, out=found)
        return np.add(self.low, found, out=found) if self.low else found

    def mode(self, field: Array, precision: Array) -> Array:
        return self.low + self.span * (field > 0).astype(field.dtype)

    def draw_about(self, mean: Array, precision: Array, rng: np.random.Generator) -> Array:
        if mean.size >= _MANY:
            return self._stretched(_bits((mean + 1) / 2 if self.low else mean, rng))
        threshold = self._stretched(rng.random(mean.shape, dtype=mean.dtype))
        return self._stretched(np.less(threshold, mean, out=threshold))

    def field_for(self, mean: Array, precision: Array) -> Array:
        return np.log((mean - self.low) / (1 - mean)) / self.span

    def _stretched(self, shares: Array) -> Array:
        """In place, from between 0 and 1 to between the two values."""
        if self.low:
            shares *= self.span
            shares += self.low
        return shares


def _bits(chances: Array, rng: np.random.Generator) -> Array:
    """1 with these probabilities, else 0, from a quarter of the usual random bits.

    The first byte of a uniform number settles all but one draw in 256; only those get the rest.
    """
    words = rng.integers(2**64, size=-(-chances.size // 8), dtype=np.uint64)
    margins = chances.ravel() * 256
    margins -= words.astype("<u8", copy=False).view(np.uint8)[: chances.size]
    is_high = margins >= 1
    unsettled = np.flatnonzero(is_high != (margins > 0))
    is_high[unsettled] = rng.random(len(unsettled)) < margins[unsettled]
    margins[:] = is_high
    return margins.reshape(chances.shape)


class Gaussian(UnitType):
    def log_normaliser(self, field: Array, precision: Array) -> Array:
        return ((field**2 / precision + np.log(2 * np.pi / precision)) / 2)[:, 0]

    def mean(self, field: Array, precision: Array) -> Array:
        return field / precision

    def mode(self, field: Array, precision: Array) -> Array:
        return field / precision

    def draw_about(self, mean: Array, precision: Array, rng: np.random.Generator) -> Array:
        return mean + rng.standard_normal(mean.shape, dtype=mean.dtype) / np.sqrt(precision)

    def field_for(self, mean: Array, precision: Array) -> Array:
        return mean * precision


class Categorical(UnitType):
    def log_normaliser(self, field: Array, precision: Array) -> Array:
        top = field.max(axis=1)
        return top + np.log(np.exp(field - top[:, None]).sum(axis=1))

    def mean(self, field: Array, precision: Array) -> Array:
        weight = np.exp(field - field.max(axis=1, keepdims=True))
        return weight / weight.sum(axis=1, keepdims=True)

    def mode(self, field: Array, precision: Array) -> Array:
        return _one_hot(field.argmax(axis=1), field)

    def draw_about(self, mean: Array, precision: Array, rng: np.random.Generator) -> Array:
        cumulative = mean.cumsum(axis=1)
        threshold = rng.random(cumulative[:, -1:].shape) * cumulative[:, -1:]
        return _one_hot((cumulative <= threshold).sum(axis=1), mean)

    def field_for(self, mean: Array, precision: Array) -> Array:
        return np.log(mean)


def _one_hot(states: Array, like: Array) -> Array:
    return (states[:, None] == np.arange(like.shape[1])[:, None]).astype(like.dtype)


UNIT_TYPES: dict[Kind, UnitType] = {
    Kind.BINARY: TwoState(low=0),
    Kind.SPIN: TwoState(low=-1),
    Kind.GAUSSIAN: Gaussian(),
    Kind.CATEGORICAL: Categorical(),
}
