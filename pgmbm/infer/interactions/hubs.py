"""Hubs: the connected groups of hidden units. Only changes that share a hub interact through it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import comb

from pgmbm.infer.interactions.changes import NONE, Monomials
from pgmbm.ir.adjacency import are_independent, unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role, Units

#: Entries of the grid that is worked on at once: few enough to stay in the cache.
_GRID = 2**16


@dataclass(frozen=True)
class Hubs:
    units: Units
    #: (hubs, changes): how hard each change pulls on each hub.
    strength: csr_array
    #: (slots, 1 + changes): a hidden slot's field at the reference, and what each change adds.
    #: None unless every hub is one unit, numbered as that unit, with a field that is such a sum.
    fields: csr_array | None

    @property
    def degrees(self) -> Array:
        return np.diff(self.strength.indptr)

    def count(self, order: int, keep: int) -> float:
        """How many sets there are among the `keep` strongest changes of each hub."""
        degrees, hubs = np.unique(np.minimum(self.degrees, keep), return_counts=True)
        return float(comb(degrees, order) @ hubs)

    def most_within(self, order: int, limit: float) -> int:
        """The largest `keep` whose `count` is within the limit, and at least `order`."""
        low, high = order, max(order, int(self.degrees.max(initial=0)))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.count(order, middle) <= limit else (low, middle - 1)
        return low

    def sets(self, order: int, keep: int) -> Iterator[Array]:
        """Those sets, as (n, order) ascending changes. One that hubs share comes more than once."""
        for _, links in self._links(order, keep):
            places = np.array(list(itertools.combinations(range(links.shape[1]), order)))
            yield links[:, places].reshape(-1, order)

    def contributions(self, order: int, keep: int) -> Iterator[tuple[list[Array], Array]]:
        """`order` axes of changes, which broadcast to a grid of what one hub adds to each set.

        The grid is 0 wherever the changes do not ascend.
        """
        for hubs, links in self._links(order, keep):
            for batch in self.units.batches(hubs):
                rows, first = np.searchsorted(hubs, batch.units), 0
                while (rest := links.shape[1] - first) >= order:
                    each = batch.slots.shape[1] * rest ** (order - 1)
                    length = int(np.clip(_GRID // each, min(4, rest), rest))
                    step = max(1, _GRID // (each * length))
                    for start in range(0, len(rows), step):
                        some = rows[start : start + step]
                        yield self._grid(hubs[some], links[some, first:], length, order)
                    first += length

    def _grid(
        self, hubs: Array, links: Array, length: int, order: int
    ) -> tuple[list[Array], Array]:
        """The finite differences of the hubs' log normalisers, for sets that start early."""
        assert self.fields is not None
        (batch,) = self.units.batches(hubs)
        columns = np.pad(links + 1, ((0, 0), (1, 0)))[:, None]
        slots, columns = np.broadcast_arrays(batch.slots[..., None], columns)
        shifts = self.fields[slots.ravel(), columns.ravel()].reshape(slots.shape)
        field, axes = shifts[..., 0].copy(), []
        shifts[..., 0] = 0
        for axis in range(order):
            stop = length if axis == 0 else links.shape[1]
            new_axes = (*range(-axis - 1, -1),)
            field = field[..., None] + np.expand_dims(shifts[..., : stop + 1], new_axes)
            axes.append(
                links[:, :stop].reshape(len(hubs), *[1] * axis, -1, *[1] * (order - axis - 1))
            )
        precision = self.units.sigma[hubs, None, None] ** -2
        grid = batch.type.log_normaliser(field.reshape(*batch.slots.shape, -1), precision)
        grid = grid.reshape(len(hubs), *field.shape[2:])
        for axis in range(1, order + 1):
            before = (slice(None),) * axis
            grid = grid[*before, 1:] - grid[*before, :1]
        for left, right in itertools.pairwise(axes):
            grid *= left < right
        return axes, grid

    def _links(self, order: int, keep: int) -> Iterator[tuple[Array, Array]]:
        """Hubs of one degree, and the ascending (hubs, up to keep) changes that pull hardest."""
        degrees, matrix = self.degrees, self.strength
        for degree in np.unique(degrees[degrees >= order]).tolist():
            hubs = np.flatnonzero(degrees == degree)
            places = matrix.indptr[hubs, None] + np.arange(degree)
            if degree > keep:
                ranks = np.argpartition(-matrix.data[places], keep, axis=1)[:, :keep]
                places = np.take_along_axis(places, ranks, axis=1)
            yield hubs, np.sort(matrix.indices[places], axis=1).astype(np.int64)


def find_hubs(model: Model, monomials: Monomials, n_changes: int) -> Hubs:
    units = model.units
    changes, slots, weights = terms = monomials.take(monomials.hidden != NONE)
    is_hidden, hub, fields = units.role == Role.HIDDEN, np.arange(len(units)), None
    if not are_independent(model, is_hidden):
        hub = _components(model, is_hidden)
    elif terms.size.max(initial=0) <= 1:
        entries = weights, (slots, changes[:, 0] + 1)
        fields = csr_array(entries, shape=(units.n_slots, n_changes + 1))
    row, place = np.nonzero(changes != NONE)
    # A change of category adds one weight and takes another away: only their sum pulls.
    pulls = weights[row] if fields is not None else np.abs(weights[row])
    by_slot = coo_array((pulls, (slots[row], changes[row, place])), (units.n_slots, n_changes))
    by_slot = by_slot.tocsr().tocoo()
    entries = np.abs(by_slot.data), (hub[units.slot_unit[by_slot.row]], by_slot.col)
    return Hubs(units, csr_array(entries, shape=(len(units), n_changes)), fields)


def _components(model: Model, is_hidden: Array) -> Array:
    pairs = []
    for scopes in unit_scopes(model):
        row, place = np.nonzero(is_hidden[scopes])
        last = np.where(is_hidden[scopes], scopes, NONE).max(axis=1)
        pairs.append(np.stack([scopes[row, place], last[row]]))
    ends = np.hstack(pairs)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(model.n_units,) * 2)
    return connected_components(graph, directed=False)[1]
