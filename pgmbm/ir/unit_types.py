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
    """A unit that is `low` or 1."""

    low: int

    @property
    def span(self) -> int:
        return 1 - self.low

    def log_normaliser(self, field: Array, precision: Array) -> Array:
        field = field[:, 0]
        # np.logaddexp is not vectorised, and is several times slower than this.
        larger = np.maximum(field, self.low * field)
        return larger + np.log1p(np.exp(-self.span * np.abs(field)))

    def mean(self, field: Array, precision: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.low + self.span / (1 + np.exp(-self.span * field))

    def mode(self, field: Array, precision: Array) -> Array:
        return self.low + self.span * (field > 0).astype(field.dtype)

    def draw_about(self, mean: Array, precision: Array, rng: np.random.Generator) -> Array:
        threshold = self.low + self.span * rng.random(mean.shape, dtype=mean.dtype)
        return self.low + self.span * (threshold < mean).astype(mean.dtype)

    def field_for(self, mean: Array, precision: Array) -> Array:
        return np.log((mean - self.low) / (1 - mean)) / self.span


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
