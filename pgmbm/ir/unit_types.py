"""The types of unit: each one's support, one-site mathematics, code in files and messages.

A unit enters factors through its *slots*: one holding its value, or one indicator per state for
a categorical unit. Given the other units, it follows p(x) ~ exp(field . slots(x) - precision
x^2 / 2), where only Gaussian units have a precision.

Shapes: `field` and slot values are (units, slots, rows); `precision` broadcasts against them;
values and log normalisers are (units, rows).

The rest of the package asks a type the questions of `UnitType`, mostly through the arrays of
`Units`. It knows three supports: two states in one slot, one slot for each state, and the
real line.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import ClassVar

import numpy as np

from pgmbm.ir.arguments import Array

# From this many draws up, `_bits` is faster than comparing with uniform floats.
_MANY = 2**14


class Kind(IntEnum):
    """Codes of the built-in types, for the kernels that branch on them."""

    BINARY = 0
    SPIN = 1
    GAUSSIAN = 2
    CATEGORICAL = 3


class UnitType(ABC):
    """To add a type, subclass this or one of its subclasses, and list it in `units.UNIT_TYPES`."""

    #: As in `Unit(type=...)`.
    name: ClassVar[str]
    #: Its number in `Units.kind` and in model files, below 256. It can never change.
    code: ClassVar[int]
    #: 0 if it is continuous; None if each unit gives its own `states`, and has a slot for each.
    n_states: ClassVar[int | None]
    #: The value in its first state; 0 if it is continuous.
    low: ClassVar[int] = 0
    #: The arguments of `Unit` that it takes, besides type and role.
    parameters: ClassVar[tuple[str, ...]] = ()

    @property
    def is_real(self) -> bool:
        """Whether it takes any real value, and so has a precision and cannot enter a table."""
        return self.n_states == 0

    @property
    def is_one_hot(self) -> bool:
        """Whether it has a slot for each state, of which one is 1 and the others 0."""
        return self.n_states is None

    @property
    def is_two_state(self) -> bool:
        """Whether its one slot is `low` or 1."""
        return self.n_states == 2

    @abstractmethod
    def refusal(self, value: float, n_states: int) -> str:
        """Why a unit cannot take `value`, and any remedy. It follows "found <value>, but"."""

    @abstractmethod
    def log_normaliser(self, field: Array, precision: Array) -> Array:
        """The log of the sum, or the integral, of the weight over the unit's support."""

    @abstractmethod
    def mean(self, field: Array, precision: Array) -> Array:
        """The expected slot values."""

    @abstractmethod
    def mode(self, field: Array, precision: Array) -> Array:
        """The slot values of the likeliest state."""

    @abstractmethod
    def draw_about(self, mean: Array, precision: Array, rng: np.random.Generator) -> Array:
        """Draw slot values from the distribution that has this mean."""

    @abstractmethod
    def field_for(self, mean: Array, precision: Array) -> Array:
        """The inverse of `mean`."""

    def draw(self, field: Array, precision: Array, rng: np.random.Generator) -> Array:
        return self.draw_about(self.mean(field, precision), precision, rng)


class TwoState(UnitType):
    """Either 1 or `low`, which is 0 or -1. Sampling is mostly here, so it works in place."""

    n_states = 2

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

    def _stretched(self, fractions: Array) -> Array:
        """Map [0, 1] to [low, 1], in place."""
        if self.low:
            fractions *= self.span
            fractions += self.low
        return fractions


class Binary(TwoState):
    name, code = "binary", Kind.BINARY

    def refusal(self, value: float, n_states: int) -> str:
        remedy = "; scale grey levels to [0, 1] and binarize them" if value > 1 else ""
        remedy = "; binarize fractions before scoring" if 0 < value < 1 else remedy
        return f"a binary unit is 0 or 1{remedy}"


class Spin(TwoState):
    name, code = "spin", Kind.SPIN
    low = -1

    def refusal(self, value: float, n_states: int) -> str:
        return "a spin is -1 or +1" + ("; convert 0/1 data with 2 * x - 1" if value == 0 else "")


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
    name, code = "gaussian", Kind.GAUSSIAN
    n_states, parameters = 0, ("sigma",)

    def refusal(self, value: float, n_states: int) -> str:
        return "a Gaussian unit takes finite values"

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
    name, code = "categorical", Kind.CATEGORICAL
    n_states, parameters = None, ("states",)

    def refusal(self, value: float, n_states: int) -> str:
        return f"its states are 0 to {n_states - 1}"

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
