"""Where a model and its table part ways: in a column, in a pair of columns, or in a row."""

from __future__ import annotations

from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.report.style import BLUE, ORANGE, axes, printable
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.labels import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS, _GAUSSIAN_BARS = 16, 12
#: A pair is compared on a grid of at most this many groups a side, so that its cells have rows.
_SIDE = 4


class Compared(NamedTuple):
    """A column as a few groups of values. The rows hold group numbers, with -1 for a gap."""

    name: str
    groups: list[str]
    data: Array
    drawn: Array
    is_ordered: bool

    def shares(self) -> Array:
        """(2, groups): in the data, and in the draws."""
        counts = np.array(
            [np.bincount(s + 1, minlength=len(self.groups) + 1)[1:] for s in self[2:4]]
        )
        return counts / counts.sum(axis=1, keepdims=True).clip(1)

    def merged(self, most: int) -> Compared:
        """Neighbours join if there is an order, and else the rarest labels do."""
        if (count := len(self.groups)) <= most:
            return self
        shares = self.shares().mean(axis=0)
        if not self.is_ordered:
            kept = np.argsort(-shares, kind="stable")[: most - 1]
            new = np.full(count, most - 1)
            new[kept] = np.arange(most - 1)
            names = [*(self.groups[i] for i in kept), "others"]
        else:
            new = np.unique((shares.cumsum() - shares / 2) * most // 1.001, return_inverse=True)[1]
            runs = np.split(np.array(self.groups), np.flatnonzero(np.diff(new)) + 1)
            ends = ((run[0].split(" to ")[0], run[-1].split(" to ")[-1]) for run in runs)
            names = [" to ".join(dict.fromkeys(each)) for each in ends]
        new = np.append(new, -1)
        return self._replace(groups=names, data=new[self.data], drawn=new[self.drawn])


class Misfit(NamedTuple):
    first: str
    second: str
    #: The share of the rows that would have to move for the two sides to agree.
    distance: float
    #: About what that would be by chance, if the model were right.
    by_chance: float


def compared(model: Model, data: Array, drawn: Array) -> list[Compared]:
    """From the units' values in a table's rows and in draws."""
    codecs = model.encoding.codecs_of(model.units)
    return [_grouped(*each) for each in zip(codecs, data.T, drawn.T, strict=True)]


def _grouped(codec: Codec, data: Array, drawn: Array) -> Compared:
    names, is_gap = codec.headings(), np.isnan(data)
    if not codec.unit().n_states:
        low, high = np.quantile(drawn, [0.005, 0.995])
        edges = np.linspace(low, high, _GAUSSIAN_BARS + 1)
        middles = codec.draw((edges[1:] + edges[:-1]) / 2, np.random.default_rng(0))
        names = [f"{middle:.3g}" for middle in middles]
        data, drawn = (np.searchsorted(edges[1:-1], side) for side in (data, drawn))
    data = np.where(is_gap, -1, np.maximum(data, 0)).astype(np.int64)
    is_ordered = not isinstance(codec, Labels) or codec.levels() is not None
    drawn = np.maximum(drawn, 0).astype(np.int64)
    return Compared(codec.name, list(map(str, names)), data, drawn, is_ordered)


def distance(column: Compared) -> float:
    return float(np.abs(np.subtract(*column.shares())).sum() / 2)


def worst_pairs(columns: list[Compared]) -> list[Misfit]:
    """Every pair that rows give together, those furthest beyond chance first."""
    found = []
    for a, b in combinations([each.merged(_SIDE) for each in columns], 2):
        if count := (is_given := (a.data >= 0) & (b.data >= 0)).sum():
            data = np.bincount((a.data * _SIDE + b.data)[is_given], minlength=_SIDE**2) / count
            drawn = np.bincount(a.drawn * _SIDE + b.drawn, minlength=_SIDE**2) / len(a.drawn)
            # The mean size of a normal error, for each cell's share.
            variances = drawn * (1 - drawn) * (1 / count + 1 / len(a.drawn))
            by_chance = np.sqrt(2 / np.pi * variances).sum() / 2
            found.append(Misfit(a.name, b.name, np.abs(data - drawn).sum() / 2, by_chance))
    return sorted(found, key=lambda each: each.by_chance - each.distance)


def plot_column(column: Compared) -> Axes:
    column = column.merged(_MOST_BARS)
    places, ax = np.arange(len(column.groups)), axes(None, 2.6)
    ax.figure.set_figwidth(3.4)  # type: ignore[union-attr]
    for shares, shift, colour in zip(column.shares(), (-0.2, 0.2), (BLUE, ORANGE), strict=True):
        ax.barh(places + shift, 100 * shares, 0.4, color=colour)
    ax.set_yticks(places, [printable(name, 24) for name in column.groups], parse_math=False)
    ax.tick_params(labelsize=7.5, length=2)
    ax.xaxis.set_major_formatter("{x:g}%")
    ax.set_ylim(max(len(places), 4) - 0.4, -0.6)
    ax.set_title(printable(column.name, 30), fontsize=10, parse_math=False)
    return ax
