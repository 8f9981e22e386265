"""Folding rows of fixed values into parameters, and expectations back out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.parameters import products_at
from pgmbm.ir.rows import row_chunks
from pgmbm.lower.elimination.fold import Cut, Fold

# BLAS is about this many times faster for each entry than a sparse product, and than a gather.
_OVER_SPARSE, _OVER_GATHER = 12, 60
_CACHED_ENTRIES = 2**17


class Folded(NamedTuple):
    #: (reduced parameters, rows), and the score of the fixed units alone, without the offset.
    theta: Array
    constant: Array
    #: (rows, sources), in the rows' own type where it can hold them.
    sources: Array
    #: For each cut, the (tables, free states, rows) entries that were read.
    entries: list[Array]


class Folder:
    """A fold, bound to one vector of parameters."""

    def __init__(self, fold: Fold, parameters: Array) -> None:
        self.fold, self.parameters = fold, parameters
        self.base = np.bincount(fold.unlinked_targets, parameters[fold.unlinked], fold.n_targets)
        self.transposed = _matrix(fold, parameters[fold.links.products]).T
        gaussians, fixed = fold.model.units.gaussians, fold.fixed_units
        squares = len(parameters) - len(gaussians) + np.arange(len(gaussians))
        self.free_squares = squares[np.isin(gaussians, fold.free)]
        self.fixed_squares = squares[np.searchsorted(gaussians, fold.fixed[fixed.gaussians])]
        self.squared_slots = fixed.first_slot[fixed.gaussians]

    def apply(self, values: Array) -> Folded:
        """Fold in (rows, fixed units) values."""
        fold, parameters, n = self.fold, self.parameters, len(values)
        sources = _sources(fold, values)
        totals = np.empty((fold.n_targets, n))
        totals[:] = self.base[:, None]
        linked = np.empty((len(fold.links.targets), n))
        for part, wide in _widened(sources, len(linked)):
            linked[:, part] = (wide @ self.transposed).T
        totals[fold.links.targets] += linked
        theta, constant = [totals[: fold.constant]], totals[fold.constant]
        constant += np.einsum("ar,ra->r", totals[fold.constant + 1 :], sources[:, fold.anchors])
        constant += self._squares(sources) @ parameters[self.fixed_squares]
        entries = [_entries(cut, values) for cut in fold.cuts]
        for read in entries:
            # A free unit has two states or more, so one entry means that none is left.
            if read.shape[1] == 1:
                constant += parameters[read].sum(axis=(0, 1))
            else:
                theta.append(parameters[read].reshape(-1, n))
        if len(self.free_squares):
            theta.append(np.repeat(parameters[self.free_squares, None], n, axis=1))
        stacked = theta[0] if len(theta) == 1 else np.concatenate(theta)
        return Folded(stacked, constant, sources, entries)

    def add_moments(self, total: Array, folded: Folded, expected: Array, weights: Array) -> None:
        """The transpose of `apply`: add the weighted rows' expected statistics to `total`."""
        fold, sources, links = self.fold, folded.sources, self.fold.links
        targets = np.concatenate(
            [expected[: fold.constant], np.ones((1, len(weights))), sources[:, fold.anchors].T]
        )
        targets *= weights
        total[fold.unlinked] += targets.sum(axis=1)[fold.unlinked_targets]
        total[links.products] += _linked_moments(fold, targets[links.targets], sources)
        start = fold.constant
        for read in folded.entries:
            shares = np.ones(read.shape)
            if read.shape[1] > 1:
                stop = start + read.shape[0] * read.shape[1]
                shares, start = expected[start:stop].reshape(read.shape), stop
            np.add.at(total, read.ravel(), (shares * weights).ravel())
        total[self.free_squares] += expected[start:] @ weights
        total[self.fixed_squares] += weights @ self._squares(sources)

    def _squares(self, sources: Array) -> Array:
        return np.square(sources[:, self.squared_slots], dtype=np.float64)


def _widened(sources: Array, n_targets: int) -> Iterator[tuple[slice, Array]]:
    """Rows in float64, so few at a time that they stay in cache, unless the matrix is larger."""
    step = max(1, n_targets, _CACHED_ENTRIES // max(1, sources.shape[1]))
    for start in range(0, len(sources), step):
        part = slice(start, start + step)
        yield part, np.asarray(sources[part], np.float64)


def _matrix(fold: Fold, weights: Array) -> Any:
    links = fold.links
    shape = (len(links.targets), fold.n_sources)
    if shape[0] * shape[1] <= _OVER_SPARSE * len(weights):
        matrix = np.zeros(shape, order="F")
        matrix[links.rows, links.sources] = weights
        return matrix
    from scipy.sparse import csr_array

    starts = np.searchsorted(links.rows, np.arange(shape[0] + 1))
    return csr_array((weights, links.sources, starts), shape=shape)


def _sources(fold: Fold, values: Array) -> Array:
    units = fold.fixed_units
    if units.is_one_hot.any():
        # Indicators are made in the rows' own type, which is often much narrower.
        values = values.take(units.slot_unit, axis=1)
        indicators = np.flatnonzero(units.is_one_hot[units.slot_unit])
        states = indicators - units.first_slot[units.slot_unit[indicators]]
        values[:, indicators] = values[:, indicators] == states
    if not fold.monomials:
        return values
    slots = np.ascontiguousarray(values.T, np.float64)
    return np.concatenate([slots, *(products_at(slots, index) for index in fold.monomials)]).T


def _entries(cut: Cut, values: Array) -> Array:
    states = np.maximum(values[:, cut.columns], 0).astype(np.int64) @ cut.strides
    return cut.entries[np.arange(len(cut.entries))[:, None], states.T].transpose(0, 2, 1)


def _linked_moments(fold: Fold, targets: Array, sources: Array) -> Array:
    """(targets @ sources), at the links only."""
    links = fold.links
    if len(targets) * fold.n_sources <= _OVER_GATHER * len(links.rows):
        products = np.zeros((len(targets), fold.n_sources))
        for part, wide in _widened(sources, 4 * len(targets)):
            products += targets[:, part] @ wide
        return products[links.rows, links.sources]
    by_source, found = np.ascontiguousarray(sources.T, np.float64), np.empty(len(links.rows))
    for part in row_chunks(len(found), 16 * len(sources)):
        pairs = targets[links.rows[part]], by_source[links.sources[part]]
        found[part] = np.einsum("lr,lr->l", *pairs)
    return found
