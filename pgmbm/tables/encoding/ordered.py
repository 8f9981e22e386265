"""Numbers as ordered units: a state for each range, and a fixed law within it.

Draws keep the column's ends, piled-up values and granularity. Scores also set a little aside for
values that are never drawn, so that every number has a finite one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.units import Unit
from pgmbm.tables.column import Column
from pgmbm.tables.encoding import combs
from pgmbm.tables.encoding.codec import Codec, are_decimals, finite_numbers, rounded
from pgmbm.tables.encoding.combs import FEWEST, Combs, Grid

RANGES = 12
#: Up to this many values that recur have a state each.
_FEW = 20
_MOST_PILES, _PILE_SHARE = 12, 0.015
_QUANTILES = 64


@dataclass(frozen=True)
class Ordered(Codec):
    """State i holds the numbers from `cuts[i - 1]` up to `cuts[i]`."""

    is_text: ClassVar[bool] = False

    cuts: tuple[float, ...]
    #: Of the data in each state.
    means: tuple[float, ...]
    #: A row of `Combs` each.
    combs: tuple[tuple[float, ...], ...]
    decimals: int | None
    #: The share of each state's probability that scores spread over all its numbers.
    spare: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "cuts", tuple(self.cuts))
        object.__setattr__(self, "means", tuple(self.means))
        object.__setattr__(self, "combs", tuple(map(tuple, self.combs)))
        law, count = self._law, len(self.means)
        is_sound = all(np.isfinite(each).all() for each in (self.cuts, self.means, *law))
        is_sound &= count == len(self.cuts) + 1 and bool((np.diff(self.cuts) > 0).all())
        self.require(is_sound and are_decimals(self.decimals), "its ranges are not valid")
        is_sound = np.array_equal(np.unique(law.state), np.arange(count)) and 0 < self.spare < 1
        is_each = (law.first <= law.last) & (law.step >= 0) & (law.share > 0) & (law.tilt != 0)
        self.require(
            is_sound and is_each.all() and (np.diff(law.state) >= 0).all(), "it has no law"
        )

    @classmethod
    def fitted(cls, name: str, type: str, numbers: Array, decimals: int | None) -> "Ordered":
        whole = Ordered(name, type, (), (0,), ((0, 0, 0, 0, 1, 1),), decimals, 0.5)
        return whole.refitted(numbers, RANGES)

    def refitted(self, numbers: Array, n_ranges: int, breaks: Sequence[float] = ()) -> Self:
        """With about so many ranges. A new state begins at each of the numbers `breaks`."""
        values, counts = np.unique(numbers, return_counts=True)
        is_first = _range_starts(values, counts, n_ranges, np.isin(values, breaks))
        states = np.cumsum(is_first) - 1
        cuts = values[np.flatnonzero(is_first)[1:] - 1] / 2 + values[is_first][1:] / 2
        if self.step:
            cuts = (np.floor(cuts / self.step + 0.25) + 0.5) * self.step
        else:  # two neighbouring doubles have none between them
            cuts = np.where(
                cuts > values[np.flatnonzero(is_first)[1:] - 1], cuts, values[is_first][1:]
            )
        law = combs.fitted(values, counts, states, cuts, *self._grids(values))
        means = np.bincount(states, counts * values) / np.bincount(states, counts)
        means = np.where(np.bincount(states) == 1, values[is_first], means)
        return replace(
            self,
            cuts=cuts.tolist(),
            means=means.tolist(),
            combs=np.column_stack(law).tolist(),
            spare=min(0.1, len(means) / len(numbers) / 4),
        )

    @property
    def step(self) -> float:
        return 0.0 if self.decimals is None else 10.0**-self.decimals

    def _grids(self, values: Array) -> tuple[list[Grid], list[Grid]]:
        """Those that hold every value, and the coarser ones that people round to."""
        top = math.ceil(math.log10(np.ptp(values) or 1))
        steps = [digit * 10.0**power for power in range(top - 6, top) for digit in (1, 2, 2.5, 5)]
        finest = self.step or 1e-11 * np.abs(values).max()
        steps = [
            s for s in steps if s > finest and (not self.step or round(s / finest, 6) % 1 == 0)
        ]
        return [(self.step, 0)], [(step, 0) for step in steps]

    @cached_property
    def _law(self) -> Combs:
        state, *others = np.array(self.combs, float).reshape(-1, len(Combs._fields)).T
        return Combs(state.astype(np.int64), *others)

    def unit(self) -> Unit:
        return Unit("categorical", states=len(self.means))

    def levels(self) -> Array:
        return np.array(self.means)

    def numbers(self, column: Column) -> Array:
        return finite_numbers(column)

    def cells(self, numbers: Array) -> Array:
        """The inverse of `numbers`, with the column's decimals."""
        return rounded(numbers, self.decimals)

    def encode(self, column: Column) -> tuple[Array, Array]:
        """With decimals, a number has the density of all those that round to it."""
        numbers, which = np.unique(self.numbers(column), return_inverse=True)
        is_missing, numbers = np.isnan(numbers), np.nan_to_num(numbers)
        numbers = rounded(numbers, self.decimals).astype(float)
        states = np.searchsorted(self.cuts, numbers, side="right")
        at, own = combs.pairs(self._law, states)
        mass, density = (
            np.bincount(at, own.share * x, len(states)) for x in own.weigh(numbers[at])
        )
        spare = np.log(self.spare) + self._log_spare_density(numbers, states)
        spare[(mass > 0) & (not self.step)] = -np.inf
        with np.errstate(divide="ignore"):
            usual = np.log((1 - self.spare) * np.where(mass > 0, mass / (self.step or 1), density))
        return np.where(is_missing, np.nan, states)[which], np.logaddexp(usual, spare)[which]

    def _log_spare_density(self, numbers: Array, states: Array) -> Array:
        """Even between two cuts. Past the outer ones it falls as the square of the distance."""
        cuts = np.array(self.cuts or [self.means[0] + self.step / 2])
        scale = max(np.ptp(self.means) / len(self.means), self.step) or 1.0
        distance = np.maximum(cuts[0] - numbers, numbers - cuts[-1]).clip(min=0) + scale
        tail = np.log(scale / (distance - self.step / 2)) - np.log(distance + self.step / 2)
        widths = np.concatenate([[1], np.diff(cuts), [1]])
        is_outer = (states == 0) | (states == len(self.cuts))
        return np.where(is_outer, tail - np.log(1 if self.cuts else 2), -np.log(widths[states]))

    def states_holding(self, numbers: Array) -> Array:
        """The state whose law can draw each number, or -1."""
        is_number, numbers = np.isfinite(numbers), np.nan_to_num(numbers, posinf=0, neginf=0)
        states = np.searchsorted(self.cuts, numbers, side="right")
        at, own = combs.pairs(self._law, states)
        is_held = np.bincount(at, np.add(*own.weigh(numbers[at])), len(states)) > 0
        return np.where(is_number & is_held, states, -1)

    def draw(self, values: Array, rng: np.random.Generator) -> Array:
        return self.cells(self.draw_numbers(values, rng))

    def draw_numbers(self, values: Array, rng: np.random.Generator) -> Array:
        law, states = self._law, values.astype(np.int64)
        ends = np.cumsum(law.share / np.bincount(law.state, law.share)[law.state])
        chosen = np.searchsorted(ends, states + rng.uniform(1e-9, 1 - 1e-9, len(states)))
        return rounded(law.take(chosen).at(rng.random(len(states))), self.decimals)

    @property
    def margin(self) -> float:
        """How far a number must be from another to count as a different one."""
        return 1e-3 * self.step or 1e-7 * max(np.abs(self.means).max() * 1e-6, np.ptp(self.means))

    def restricted(self, intervals: Sequence[tuple[float, float]]) -> tuple[Array, Self]:
        """Each state's share in these closed intervals, and a codec that draws only from them."""
        parts = [self._law.between(low, high) for low, high in intervals]
        inside = combs.joined([self._law.take(np.arange(0)), *parts])
        shares = np.bincount(inside.state, inside.share, len(self.means))
        law = combs.joined([inside, self._law.take(shares[self._law.state] == 0)])
        return shares, replace(self, combs=np.column_stack(law).tolist())

    @cached_property
    def _quantiles(self) -> Array:
        """(states, `_QUANTILES`) numbers that are about equally likely, in order."""
        parts = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        found, numbers = [], self._law.at(parts[:, None]).T
        for state in range(len(self.means)):
            own = numbers[is_own := self._law.state == state].ravel()
            below = self._law.share[is_own].repeat(_QUANTILES)[np.argsort(own)].cumsum()
            found.append(np.sort(own)[np.searchsorted(below, parts * below[-1])])
        return np.array(found)

    def quantile(self, posterior: Array, share: float) -> Array:
        below = posterior.cumsum(axis=1)
        state, rows = (below >= share).argmax(axis=1), np.arange(len(below))
        within = 1 - (below[rows, state] - share) / posterior[rows, state]
        place = (within * _QUANTILES).astype(np.int64).clip(0, _QUANTILES - 1)
        return self.cells(self._quantiles[state, place])

    def mean(self, posterior: Array) -> Array:
        return (posterior @ self.levels()).clip(self.means[0], self.means[-1])

    def _ends(self) -> list[tuple[str, str]]:
        law, starts = self._law, np.searchsorted(self._law.state, np.arange(len(self.means)))
        ends = np.minimum.reduceat(law.first, starts), np.maximum.reduceat(law.last, starts)
        for digits in (4, 10, 17) if self.decimals is None else (17,):
            low, high = ([_shown(c, digits) for c in self.cells(e).tolist()] for e in ends)
            if len(set(low)) == len(low):
                break
        return list(zip(low, high, strict=True))

    def headings(self) -> list[Any]:
        return [low if low == high else f"{low} to {high}" for low, high in self._ends()]

    def summary(self) -> str:
        ends = self._ends()
        what = "values" if all(low == high for low, high in ends) else "ranges"
        return (
            f"{ends[0][0]} to {ends[-1][1]}, in {len(ends)} {what[: len(what) - (len(ends) < 2)]}"
        )


def _shown(cell: Any, digits: int) -> str:
    return str(cell) if digits == 17 or isinstance(cell, str) else f"{cell:.{digits}g}"


def _range_starts(values: Array, counts: Array, n_ranges: int, is_break: Array) -> Array:
    """Which of the distinct values begin a state."""
    total = counts.sum()
    if len(values) <= max(_FEW, n_ranges) and (total >= 2 * len(values) or len(values) <= 2):
        return np.ones(len(values), bool)
    # No range should straddle the gap between two clusters.
    is_break = is_break | (np.diff(values, prepend=values[0]) > np.ptp(values) / 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(counts, 3, "reflect"), 7)
    stands_out = (counts >= _PILE_SHARE * total) & (counts > 4 * np.median(windows, axis=1))
    is_pile = (counts >= 2 * FEWEST) & (stands_out | (counts >= total / n_ranges))
    is_pile[np.argsort(-counts * is_pile, kind="stable")[_MOST_PILES:]] = False

    # Widths go as the inverse square root of the density: between equal counts and equal widths.
    rest = np.flatnonzero(~is_pile)
    is_first, lengths = is_break.copy(), np.zeros(len(values))
    if len(rest) > 1:
        below, reach = np.cumsum(counts[rest]), max(FEWEST, total / n_ranges / 4)
        low, high = (
            np.searchsorted(below, below + by).clip(max=len(rest) - 1) for by in (-reach, reach)
        )
        room = (values[rest[high]] - values[rest[low]]) / np.ptp(values)
        each = np.sqrt(room / (below[high] - below[low]).clip(1)) + 1e-12
        lengths[rest] = counts[rest] * each.clip(max=6 * np.median(each))
        n_ranges = max(n_ranges // 2, n_ranges - is_pile.sum())
        places = (np.cumsum(lengths) - lengths / 2) * n_ranges // lengths.sum()
        is_first[1:] |= np.diff(places.clip(max=n_ranges - 1)) > 0
    is_first[1:] |= is_pile[1:] | is_pile[:-1]
    is_first[0] = True

    # A state of a few cells would give them away, so it joins a neighbour: a pile only if it must.
    starts = np.flatnonzero(is_first).tolist()
    while len(starts) > 1 and (sizes := np.add.reduceat(counts, starts)).min() < FEWEST:
        small = int(sizes.argmin())
        sides = [side for side in (small - 1, small + 1) if 0 <= side < len(starts)]
        other = min(
            sides, key=lambda s: (is_break[starts[max(s, small)]], is_pile[starts[s]], sizes[s])
        )
        del starts[max(small, other)]
    return np.isin(np.arange(len(values)), starts)
