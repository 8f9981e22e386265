"""The law of a number within its state: a mixture of combs.

A comb's teeth are evenly spaced values, whose probabilities rise or fall exponentially. One tooth
alone is a piled-up value. Several spacings together give a column that is mostly whole numbers and
sometimes halves, or dates that avoid weekends. A spacing of 0 is a density.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array

#: No value is remembered unless this many cells hold it.
FEWEST = 5
_MOST_GRIDS, _LEAST_GAIN = 4, 8.0
_STEEPEST = 30.0

#: The teeth are at phase + n * step.
Grid = tuple[float, float]


class Combs(NamedTuple):
    """Each field has an entry for each comb."""

    state: Array
    first: Array
    last: Array
    step: Array
    #: The log of the ratio between the densities at its two ends.
    tilt: Array
    #: Of its state's probability.
    share: Array

    def take(self, index: Array) -> "Combs":
        return Combs(*(field[index] for field in self))

    @property
    def span(self) -> Array:
        """A tooth stands for half a step on either side."""
        return self.last - self.first + self.step

    def below(self, edges: Array) -> Array:
        """The part of each comb's probability that is below its edge."""
        place = (edges - self.first + self.step / 2) / np.where(self.span > 0, self.span, 1)
        return np.expm1(self.tilt * place.clip(0, 1)) / np.expm1(self.tilt)

    def at(self, parts: Array) -> Array:
        """The tooth that has this part of its comb's probability below it."""
        offset = self.span * np.log1p(parts * np.expm1(self.tilt)) / self.tilt
        teeth = np.floor(offset / np.where(self.step > 0, self.step, 1)) * self.step
        return (self.first + np.where(self.step > 0, teeth, offset)).clip(self.first, self.last)

    def weigh(self, numbers: Array) -> tuple[Array, Array]:
        """Each comb's probability of its number, and its density there."""
        is_dense = (self.step == 0) & (self.last > self.first)
        is_within = (numbers >= self.first - self.step / 2) & (numbers <= self.last + self.step / 2)
        span = np.where(self.span > 0, self.span, 1)
        place = ((numbers - self.first) / span).clip(0, 1)
        height = is_within * np.exp(self.tilt * place) / np.expm1(self.tilt)
        is_tooth = _is_on(numbers, self.step, self.first)
        mass = np.where(self.step > 0, height * np.expm1(self.tilt * self.step / span), is_within)
        return mass * is_tooth * ~is_dense, height * self.tilt / span * is_dense

    def between(self, low: float, high: float) -> "Combs":
        """The teeth from `low` to `high`, with the shares that they had."""
        first, last = _ends(
            self.first.clip(min=low), self.last.clip(max=high), self.step, self.first
        )
        kept = self.below(last + self.step / 2) - self.below(first - self.step / 2)
        cut = self._replace(first=first, last=last, share=self.share * np.where(self.span, kept, 1))
        tilt = _away_from_zero(self.tilt * cut.span / np.where(self.span > 0, self.span, 1))
        return cut._replace(tilt=tilt).take((last >= first) & (cut.share > 0))


def joined(parts: Sequence[Combs]) -> Combs:
    combs = Combs(*map(np.concatenate, zip(*parts, strict=True)))
    return combs.take(np.argsort(combs.state, kind="stable"))


def pairs(combs: Combs, states: Array) -> tuple[Array, Combs]:
    """Each position in `states` once for every comb of its state, and those combs."""
    starts, stops = (np.searchsorted(combs.state, states, side) for side in ("left", "right"))
    at = np.repeat(np.arange(len(states)), stops - starts)
    return at, combs.take(np.arange(len(at)) + (stops - np.cumsum(stops - starts))[at])


def _slack(numbers: Array, step: Array) -> Array:
    """In steps: how far rounding may have carried a number from its tooth."""
    return 1e-13 + 2e-15 * np.abs(numbers) / step


def _is_on(numbers: Array, step: Array, phase: Array) -> Array:
    unit = np.where(step > 0, step, 1)
    teeth = (numbers - phase) / unit
    return (step == 0) | (np.abs(teeth - np.rint(teeth)) < _slack(abs(numbers) + abs(phase), unit))


def _ends(low: Array, high: Array, step: Array, phase: Array) -> tuple[Array, Array]:
    """The first and the last tooth from `low` to `high`."""
    unit = np.where(step > 0, step, 1)
    slack = _slack(abs(low) + abs(phase), unit).clip(max=0.25)
    first = phase + np.ceil((low - phase) / unit - slack) * unit
    last = phase + np.floor((high - phase) / unit + slack) * unit
    return np.where(step > 0, first, low), np.where(step > 0, last, high)


def _away_from_zero(tilt: Array) -> Array:
    return np.where(np.abs(tilt) < 1e-6, 1e-6, tilt).clip(-_STEEPEST, _STEEPEST)


def fitted(
    values: Array,
    counts: Array,
    states: Array,
    cuts: Array,
    finest: list[Grid],
    coarser: list[Grid],
) -> Combs:
    """From the distinct values, in order. `finest` hold them all, and some `coarser` may help."""
    totals = np.bincount(states, counts)
    is_alone = np.bincount(states)[states] == 1
    is_alone &= (counts >= FEWEST) | is_alone.all()
    excess = counts * is_alone
    if is_alone.all():
        return _piles(values, excess / totals[states], states)
    spread = np.ptp(np.quantile(values, [0.1, 0.9]))
    coarser = [grid for grid in coarser if finest[0][0] < grid[0] < spread / 2]
    grids, weights = _grids(values[~is_alone], counts[~is_alone], finest, coarser)
    fences = _fences(values, counts, states, cuts, finest[0][0])
    edges = np.concatenate([values[:1], np.sort([*cuts, *fences]), values[-1:]])
    pieces = np.searchsorted(edges[1:-1], values, side="right")
    owners = np.searchsorted(cuts, [-np.inf, *edges[1:-1]], side="right")

    def smooth() -> Combs:
        found = _smooth(values, counts - excess, pieces, edges, totals[owners], grids, weights)
        return found._replace(state=owners[found.state])

    for _ in range(3):
        at, own = pairs(smooth(), states)
        expected = (
            np.bincount(at, own.share * own.weigh(values[at])[0], len(values)) * totals[states]
        )
        is_piled = (counts >= FEWEST) & (counts > expected + 3 * np.sqrt(expected) + 1)
        excess = np.where(is_alone, counts, is_piled * (counts - expected))
    return joined([smooth(), _piles(values, excess / totals[states], states)])


def _fences(values: Array, counts: Array, states: Array, cuts: Array, step: float) -> list[float]:
    """Where the bulk of a state's cells ends, if its range goes on far beyond.

    One slope could not keep draws out of the empty stretch before an outlier, or between two
    clusters. The fences are round numbers, which give no cell away.
    """
    found, edges = [], [values[0], *cuts, values[-1]]
    for state, (low, high) in enumerate(pairwise(edges)):
        own = states == state
        first, third = np.quantile(values[own].repeat(counts[own]), [0.25, 0.75])
        if third > first:
            unit = 2 ** np.floor(np.log2(third - first))
            below, above = unit * np.floor(first / unit - 2), unit * np.ceil(third / unit + 2)
            room = above - below
            found += [below] * bool(below - low > room) + [above] * bool(high - above > room)
    # As a cut does, a fence stands between two teeth.
    return [(np.floor(each / step) + 0.5) * step if step else each for each in found]


def _piles(values: Array, shares: Array, states: Array) -> Combs:
    ones = np.ones(len(values))
    return Combs(states, values, values, 0 * ones, ones, shares).take(shares > 0)


def _grids(
    values: Array, counts: Array, finest: list[Grid], coarser: list[Grid]
) -> tuple[Array, Array]:
    """The grids that the values favour, and their shares. A pile counts as a few cells."""
    counts = np.minimum(counts, 3 * np.median(counts))
    grids = np.array(finest + coarser)
    patterns, which = np.unique(_is_on(values[:, None], *grids.T), axis=0, return_inverse=True)
    counts = np.bincount(which.ravel(), counts)
    heights = patterns * _spacing(grids, values)

    def mixed(chosen: list[int]) -> tuple[float, Array, list[int]]:
        shares = np.full(len(chosen), 1 / len(chosen))
        for _ in range(40):
            shares = shares * (counts / (heights[:, chosen] @ shares) @ heights[:, chosen])
            shares /= shares.sum()
        return counts @ np.log(heights[:, chosen] @ shares), shares, chosen

    best = mixed(list(range(len(finest))))
    for _ in range(_MOST_GRIDS):
        others = (mixed([*best[2], i]) for i in range(len(grids)) if i not in best[2])
        found = max(others, key=lambda each: each[0], default=best)
        if found[0] < best[0] + _LEAST_GAIN:
            break
        best = found
    is_used = best[1] * counts.sum() > 0.3
    return grids[best[2]][is_used], best[1][is_used]


def _spacing(grids: Array, values: Array) -> Array:
    """How much likelier than a density each grid makes the values on it, up to a constant."""
    span = np.ptp(values) or 1.0
    return np.where(grids[:, 0] > 0, grids[:, 0] / span, 1e-12)


def _smooth(
    values: Array,
    counts: Array,
    pieces: Array,
    edges: Array,
    totals: Array,
    grids: Array,
    weights: Array,
) -> Combs:
    """For each piece of a state, a comb on each grid. They share the cells that are in no pile."""
    n_pieces, (step, phase) = len(totals), grids.T
    claims = _is_on(values[:, None], step, phase) * _spacing(grids, values) * weights
    claims *= (counts / claims.sum(axis=1).clip(1e-300))[:, None]
    shares = np.stack([np.bincount(pieces, each, n_pieces) for each in claims.T], axis=1)
    low, high = edges[:-1, None], edges[1:, None]
    sizes = np.bincount(pieces, counts, n_pieces)[:, None]
    first, last = _ends(low, high, step, phase)
    shares = (shares + len(grids) * weights) * (last >= first)
    shares *= sizes / totals[:, None] / shares.sum(axis=1, keepdims=True).clip(1e-300)
    # The tilt that gives the cells' mean, by Cohen's inverse Langevin function.
    width = np.where(high > low, high - low, 1)
    places = (2 * values - (low + high)[pieces, 0]) / width[pieces, 0]
    lean = np.bincount(pieces, counts * places, n_pieces)[:, None] / (sizes + 2)
    lean = np.where(sizes < FEWEST, lean.round(1), lean)  # the exact mean of a few would tell them
    tilt = _away_from_zero(2 * lean * (3 - lean**2) / (1 - lean**2))
    fields = np.broadcast_arrays(np.arange(n_pieces)[:, None], first, last, step, tilt, shares)
    return Combs(*(field[shares > 0] for field in fields))
