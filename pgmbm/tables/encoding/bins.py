"""Counts, and measurements that pile up at a value such as zero, as categorical units.

A Gaussian would earn any density that it liked at such a value. Here a state is a range, or one
value alone, and a fixed law shares out the state's probability within the range. So the
probabilities of whole numbers sum to 1, and a value that has a state of its own has no density.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.units import Unit
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.codec import LARGEST, Codec, are_decimals, finite_numbers, rounded

_MOST_RANGES = 16
# A few values near one end must not make a spike: a law spreads over at least this share of its
# range, or of the column's span if that is less.
_LEAST_SPREAD = 1 / 30


class _Laws(NamedTuple):
    """In each range the density falls as exp(-rate * distance) from the end `anchor`."""

    low: Array
    high: Array
    mean: Array
    anchor: Array
    direction: Array
    rate: Array
    #: 1 - exp(-rate * width)
    total: Array


@dataclass(frozen=True)
class Bins(Codec):
    """State i is `ranges[i]`: (low, high, the data's mean within). None is no bound.

    A range holds its low end, unless that value is a range of its own, with low = high. A whole
    number n stands for n - 0.5 to n + 0.5.
    """

    ranges: tuple[tuple[float | None, float | None, float], ...]
    decimals: int | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranges", tuple(map(tuple, self.ranges)))
        self.require(self.ranges and are_decimals(self.decimals), "its ranges are not valid")
        low, high, mean = self._ends
        is_sound = np.isfinite(mean) & (low <= mean) & (mean <= high)
        is_sound &= np.isfinite(low) | np.isfinite(high)
        self.require(is_sound.all() and (high[:-1] <= low[1:]).all(), "its ranges are not in order")

    @classmethod
    def fitted(cls, name: str, type: str, numbers: Array, decimals: int | None) -> "Bins":
        """A range for each value that is piled up, and ranges of equal counts for the others."""
        is_piled = np.isin(numbers, piles := piled_values(numbers, or_zero=True))
        rest, lowest = numbers[~is_piled], numbers.min()
        count = int(np.clip(round(len(rest) ** (1 / 3)), 1, _MOST_RANGES))
        cuts = np.empty(0)
        if len(rest):
            cuts = np.quantile(rest, np.arange(1, max(2, count)) / max(2, count), method="lower")
        if decimals == 0:
            cuts = np.concatenate([cuts + 0.5, piles - 0.5, piles + 0.5])
            bottom, alone = -0.5 if lowest >= 0 else -np.inf, piles[:0]
        else:
            cuts = np.append(cuts[cuts > rest.min(initial=np.inf)], piles)
            cuts = cuts if len(cuts) else np.array([numbers.mean()])
            bottom, alone, numbers = 0.0 if lowest >= 0 else -np.inf, piles, rest
        ranges = [(pile, pile, pile) for pile in alone.tolist()]
        for low, high in pairwise(np.unique([bottom, *cuts, np.inf]).tolist()):
            if len(inside := numbers[(numbers >= low) & (numbers < high)]):
                ranges.append((low, high, float(inside.mean().clip(inside.min(), inside.max()))))
        ranges.sort()
        # A last range that the data left empty is joined to the one before, unless that is a pile.
        low, high, mean = ranges[-1]
        if mean not in piles and low > -np.inf:
            ranges[-1] = (low, np.inf, mean)
        bounded = [(_or_none(low), _or_none(high), mean) for low, high, mean in ranges]
        return cls(name, type, tuple(bounded), decimals)

    @cached_property
    def _ends(self) -> tuple[Array, Array, Array]:
        low, high, mean = np.array(self.ranges, float).T
        return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high), mean

    @cached_property
    def _laws(self) -> _Laws:
        """The law of most entropy for the range's mean, by Cohen's inverse Langevin function."""
        low, high, mean = self._ends
        width = np.where(high > low, high - low, 1.0)
        with np.errstate(invalid="ignore"):
            lean = np.clip((2 * mean - low - high) / width, 1e-12 - 1, 1 - 1e-12)
        from_high = np.where(np.isinf(width), np.isinf(low), lean > 0)
        anchor = np.where(from_high, high, low)
        steepness = np.maximum(2 * abs(lean) * (3 - lean**2) / (1 - lean**2), 1e-6)
        reach = np.where(np.isinf(width), abs(mean - anchor), width / steepness)
        reach = np.maximum(reach, _LEAST_SPREAD * np.minimum(width, np.ptp(mean) or 1.0))
        rate = 1 / np.maximum(reach, LARGEST**-3)
        return _Laws(low, high, mean, anchor, 1 - 2.0 * from_high, rate, -np.expm1(-rate * width))

    def unit(self) -> Unit:
        return Unit("categorical", states=len(self.ranges))

    def encode(self, column: Column) -> tuple[Array, Array]:
        numbers, laws = finite_numbers(column), self._laws
        state = (np.searchsorted(laws.low, numbers, side="right") - 1).clip(min=0)
        for pile in np.flatnonzero(laws.low == laws.high):
            state[numbers == laws.low[pile]] = pile
        low, high, _, anchor, _, rate, total = (part[state] for part in laws)
        is_held = (numbers >= low) & (numbers <= high)
        distance = abs(numbers - anchor)
        if self.decimals == 0:
            is_held &= numbers == np.rint(numbers)
            log_share = np.log(-np.expm1(-rate) / total) - rate * (distance - 0.5)
        else:
            log_share = np.where(low == high, 0.0, np.log(rate / total) - rate * distance)
        return np.where(is_held, state, np.nan), log_share

    def draw(self, values: Array, rng: np.random.Generator) -> Array:
        return self._within(values.astype(np.int64), rng.random(len(values)))

    def _within(self, state: Array, share: Array) -> Array:
        """The value that has this share of its range's probability below it."""
        low, high, _, anchor, direction, rate, total = (part[state] for part in self._laws)
        share = np.where(direction > 0, share, 1 - share).clip(0, 1 - 1e-12)
        numbers = anchor - direction * np.log1p(-share * total) / rate
        # Rounding must not carry a value onto a pile, or into the next range.
        margin = 0.0 if self.decimals is None else 10.0**-self.decimals
        margin = np.minimum(0.5 if self.decimals == 0 else margin, (high - low) / 2)
        numbers = numbers.clip(low + margin, high - margin).clip(-LARGEST, LARGEST)
        return rounded(numbers, self.decimals)

    def quantile(self, posterior: Array, share: float) -> Array:
        below = posterior.cumsum(axis=1)
        state = (below >= share).argmax(axis=1)
        rows = np.arange(len(state))
        return self._within(state, 1 - (below[rows, state] - share) / posterior[rows, state])

    def mean(self, posterior: Array) -> Array:
        return posterior @ self._ends[2]

    def levels(self) -> Array:
        return self._ends[2]

    def headings(self) -> list[Any]:
        inset, found = 0.5 * (self.decimals == 0), []
        for low, high in zip(self._ends[0] + inset, self._ends[1] - inset, strict=True):
            first, last = f"{low:.10g}", f"{high:.10g}"
            if np.isinf([low, high]).any():
                found.append(f"from {first}" if low > -np.inf else f"up to {last}")
            else:
                found.append(first if low == high else f"{first} to {last}")
        return found

    def summary(self) -> str:
        headings = self.headings()
        shown = headings if len(headings) < 5 else [*headings[:2], "...", headings[-1]]
        return f"{len(headings)} ranges: {', '.join(shown)}"


def _or_none(bound: float) -> float | None:
    return None if math.isinf(bound) else bound


def piled_values(numbers: Array, *, or_zero: bool = False) -> Array:
    """The values that at least 15% of the cells hold; and zero, if it is the lowest."""
    values, counts = np.unique(numbers, return_counts=True)
    is_piled = counts >= max(5, 0.15 * len(numbers))
    is_piled[0] |= or_zero and values[0] == 0
    return values[is_piled]
