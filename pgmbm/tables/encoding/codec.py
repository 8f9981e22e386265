"""What every kind of column must do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.units import Unit
from pgmbm.tables.column import Column

#: Of a number in a table, so that squares and tails stay finite.
LARGEST = 1e100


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
