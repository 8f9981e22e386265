"""A column's map to its unit, and the simplest such map: standardising a measurement."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.units import Unit
from pgmbm.tables.column import Column

#: Of a number in a table, so that squares and tails stay finite.
LARGEST = 1e100

# The square of a unit's value must fit the kernels' float32.
_FARTHEST = 1e15


@dataclass(frozen=True)
class Codec(ABC):
    """One column's map to its unit: to state numbers from 0, or to a Gaussian's value.

    A *posterior* is (rows, states) probabilities, or a Gaussian's (rows, 2) means and variances.
    Fields are JSON data, and `__post_init__` checks them, since they may come from a file.
    """

    name: str
    type: str

    @abstractmethod
    def unit(self) -> Unit: ...

    @abstractmethod
    def encode(self, column: Column) -> tuple[Array, Array | float]:
        """The unit's values, and log p(cell) - log p(unit's value).

        A value is NaN if its cell is missing, or holds what the unit cannot stand for.
        """

    @abstractmethod
    def draw(self, values: Array, rng: np.random.Generator) -> Array:
        """Cells that encode to these values."""

    @abstractmethod
    def quantile(self, posterior: Array, share: float) -> Array:
        """For each row, the cell that has this share of the probability below it."""

    def typical(self, posterior: Array) -> Array:
        """The likeliest label, or the median of a measurement."""
        return self.quantile(posterior, 0.5)

    @abstractmethod
    def mean(self, posterior: Array) -> Array: ...

    @abstractmethod
    def headings(self) -> list[Any]:
        """What each column of a posterior is about."""

    def levels(self) -> Array | None:
        """The number that each state stands for, if the states are in order."""
        return None

    def in_own_scale(self, posterior: Array, *, is_error: bool = False) -> Array:
        """A posterior, or its standard errors, as `headings` describes it."""
        return posterior

    @abstractmethod
    def summary(self) -> str:
        """What the column may hold, in a few words."""

    def require(self, condition: Any, fault: str) -> None:
        if not condition:
            raise InvalidValueError(f"column {self.name!r}: {fault}")


def finite_numbers(column: Column) -> Array:
    numbers = column.numbers()
    if (is_huge := np.abs(numbers) > LARGEST).any():
        row = int(is_huge.argmax())
        raise InvalidValueError(
            f"{column.place(row)}: found {numbers[row]:g}, and the limit is {LARGEST:g}; "
            f"correct it, or name it with `na` (--na)"
        )
    return numbers


def rounded(numbers: Array, decimals: int | None) -> Array:
    """With as many decimals as the data had; whole numbers become integers."""
    if decimals is None:
        return numbers
    numbers = np.round(numbers, decimals) + 0.0  # no -0.0
    is_whole = decimals == 0 and np.abs(numbers).max(initial=0) < 2**62
    return numbers.astype(np.int64) if is_whole else numbers


def are_decimals(decimals: object) -> bool:
    return decimals is None or (type(decimals) is int and 0 <= decimals <= 15)


@dataclass(frozen=True)
class Scaled(Codec):
    """The unit holds (x - shift) / scale, with log x for x if the type is "positive"."""

    shift: float
    scale: float
    decimals: int | None
    #: No cell that is drawn or filled in is below this. Scores take no account of it.
    floor: float | None

    def __post_init__(self) -> None:
        numbers = (self.shift, self.scale, self.floor or 0)
        is_sound = all(map(math.isfinite, numbers)) and self.scale > 0
        self.require(is_sound and are_decimals(self.decimals), "its scale is not valid")

    @classmethod
    def fitted(cls, name: str, type: str, numbers: Array, decimals: int | None) -> "Scaled":
        lowest, floor = float(numbers.min()), None
        if lowest >= 0:
            floor = min(lowest, 10.0**-decimals) if decimals is not None else lowest / 1000
        values = np.log(numbers) if type == "positive" else numbers
        size = float(np.abs(values).max()) or 1.0  # squares of tiny values could vanish
        shift, scale = size * float((values / size).mean()), size * float((values / size).std())
        return cls(name, type, shift, scale if np.ptp(values / size) else 1.0, decimals, floor)

    @property
    def is_log(self) -> bool:
        return self.type == "positive"

    def unit(self) -> Unit:
        return Unit("gaussian")

    def encode(self, column: Column) -> tuple[Array, Array | float]:
        values = finite_numbers(column)
        if self.is_log:
            values = np.log(np.where(values > 0, values, np.nan))
        log_slope = -math.log(self.scale) - (values if self.is_log else 0.0)
        values = (values - self.shift) / self.scale
        if (is_far := np.abs(values) > _FARTHEST).any():
            raise InvalidValueError(
                f"{column.place(int(is_far.argmax()))}: the value is over {_FARTHEST:g} standard "
                f"deviations from the mean; correct it, or name it with `na` (--na)"
            )
        return values, log_slope

    def _restored(self, values: Array) -> Array:
        numbers = self.shift + self.scale * values.astype(float)
        if self.is_log:
            numbers = np.exp(np.minimum(numbers, math.log(LARGEST) - 1))
        return numbers if self.floor is None else np.maximum(numbers, self.floor)

    def draw(self, values: Array, rng: np.random.Generator | None = None) -> Array:
        return rounded(self._restored(values), self.decimals)

    def quantile(self, posterior: Array, share: float) -> Array:
        """That of the normal with the posterior's mean and variance."""
        return self.draw(posterior[:, 0] + NormalDist().inv_cdf(share) * np.sqrt(posterior[:, 1]))

    def mean(self, posterior: Array) -> Array:
        """For a positive column, that of the log-normal with the posterior's two moments."""
        return self._restored(posterior[:, 0] + self.is_log * self.scale * posterior[:, 1] / 2)

    def headings(self) -> list[Any]:
        return ["log_mean", "log_variance"] if self.is_log else ["mean", "variance"]

    def in_own_scale(self, posterior: Array, *, is_error: bool = False) -> Array:
        return posterior * [self.scale, self.scale**2] + [0 if is_error else self.shift, 0]

    def summary(self) -> str:
        if self.is_log:
            return f"above 0, around {math.exp(self.shift):.4g}, modelled as a logarithm"
        return f"mean {self.shift:.4g}, standard deviation {self.scale:.4g}"
