"""How fixed units fold into the parameters of a smaller model over the free ones.

Each product splits into a *source*, a product of fixed slots, and a *target*, which receives
weight * source. The target is the product's free part. Where there is none, it is the constant
or an *anchor*: a fixed slot that multiplies its total afterwards, so that a fully fixed layer
costs one matrix product and not one source per weight.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors, distinct_rows
from pgmbm.ir.model import Model
from pgmbm.ir.units import Units


class Cut(NamedTuple):
    """Tables that have the same axes fixed."""

    #: (tables, fixed states, free states) positions in the parameter vector.
    entries: Array
    #: (tables, fixed axes) columns of the fixed values, and each axis's stride in `entries`.
    columns: Array
    strides: Array


class Links(NamedTuple):
    """The products that have a source, as a sparse matrix in row order."""

    products: Array
    rows: Array
    sources: Array
    #: The target of each row.
    targets: Array


@dataclass(frozen=True)
class Fold:
    model: Model
    #: Unit indices: `fixed` in the order of the columns of values, `free` ascending.
    fixed: Array
    free: Array
    fixed_units: Units
    #: Structure only. Every slot has a bias, and two tables may share a scope.
    reduced: Model
    #: Sources are the fixed slots, then these products of them.
    monomials: list[Array]
    #: Targets are the reduced model's products, then the constant, then these fixed slots.
    anchors: Array
    #: The products that have no source, and their targets.
    unlinked: Array
    unlinked_targets: Array
    links: Links
    cuts: list[Cut]

    @property
    def n_sources(self) -> int:
        return self.fixed_units.n_slots + sum(map(len, self.monomials))

    @property
    def constant(self) -> int:
        """The position of the constant among the targets."""
        return sum(map(len, self.reduced.products.values()))

    @property
    def n_targets(self) -> int:
        return self.constant + 1 + len(self.anchors)


class _Catalogue:
    """Numbers the distinct products of slots: all single slots, then the others by order."""

    def __init__(self, n_slots: int, n_products: int) -> None:
        self.n_slots = n_slots
        self.numbers = np.full(n_products, -1)
        self.waiting: defaultdict[int, list[tuple[Array, Array]]] = defaultdict(list)

    def add(self, products: Array, index: Array, keep: Array) -> None:
        """Register the part of each row of `index` that is under the mask `keep`."""
        orders = keep.sum(axis=1)
        for order in np.flatnonzero(np.bincount(orders)).tolist():
            rows = orders == order
            if order == 1:
                self.numbers[products[rows]] = index[keep & rows[:, None]]
            elif order > 1:
                part = index[keep & rows[:, None]].reshape(-1, order)
                self.waiting[order].append((products[rows], part))

    def close(self) -> list[Array]:
        """Complete `numbers`, and return the distinct products of each order above 1."""
        found, start = [], self.n_slots
        for order in sorted(self.waiting):
            products, index = map(np.concatenate, zip(*self.waiting[order], strict=True))
            distinct, inverse = distinct_rows(index)
            self.numbers[products] = start + inverse
            found.append(distinct)
            start += len(distinct)
        return found


def fold(model: Model, fixed: Array) -> Fold:
    units = model.units
    is_free = np.ones(len(units), bool)
    is_free[fixed] = False
    free = np.flatnonzero(is_free)
    free_units, fixed_units = units.take(free), units.take(fixed)
    new_slot = np.empty(units.n_slots, np.int64)
    new_slot[units.slots(free)] = np.arange(free_units.n_slots)
    new_slot[units.slots(fixed)] = np.arange(fixed_units.n_slots)

    n_products = sum(map(len, model.products.values()))
    targets = _Catalogue(free_units.n_slots, n_products)
    sources = _Catalogue(fixed_units.n_slots, n_products)
    anchor = np.full(n_products, -1)
    start = 0
    for group in model.products.values():
        products, index = start + np.arange(len(group)), new_slot[group.index]
        in_target = is_free[units.slot_unit][group.index]
        in_source = ~in_target
        if group.order > 1:
            rows = np.flatnonzero(in_source.all(axis=1))
            # The busiest slots serve the most products each, so they make the fewest anchors.
            busiest = np.bincount(index[rows].ravel())[index[rows]].argmax(axis=1)
            anchor[start + rows] = index[rows, busiest]
            in_source[rows, busiest] = False
        targets.add(products, index, in_target)
        sources.add(products, index, in_source)
        start += len(group)

    free_products = [np.arange(free_units.n_slots)[:, None], *targets.close()]
    monomials = sources.close()
    constant = sum(map(len, free_products))
    anchors, anchor_numbers = np.unique(anchor[anchor >= 0], return_inverse=True)
    target = np.where(targets.numbers < 0, constant, targets.numbers)
    target[anchor >= 0] = constant + 1 + anchor_numbers
    unlinked = np.flatnonzero(sources.numbers < 0)

    tables = list(_cut_tables(model, fixed, free, n_products))
    reduced = Model(
        free_units,
        0.0,
        {index.shape[1]: _blank(index, ()) for index in free_products if len(index)},
        tuple(group for _, group in tables if group.order),
    )
    links, cuts = _links(target, sources.numbers), [cut for cut, _ in tables]
    parts = (monomials, anchors, unlinked, target[unlinked], links, cuts)
    return Fold(model, fixed, free, fixed_units, reduced, *parts)


def _blank(index: Array, shape: tuple[int, ...]) -> Factors:
    return Factors(index, np.broadcast_to(0.0, (len(index), *shape)), np.zeros(len(index), bool))


def _links(target: Array, source: Array) -> Links:
    products = np.flatnonzero(source >= 0)
    products = products[np.argsort(target[products], kind="stable")]
    is_new = np.diff(target[products], prepend=-1) > 0
    return Links(products, np.cumsum(is_new) - 1, source[products], target[products][is_new])


def _cut_tables(
    model: Model, fixed: Array, free: Array, start: int
) -> Iterator[tuple[Cut, Factors]]:
    """Each cut, and the tables that it leaves."""
    place = np.empty(model.n_units, np.int64)
    place[fixed], place[free] = np.arange(len(fixed)), np.arange(len(free))
    is_fixed = np.isin(np.arange(model.n_units), fixed)
    for group in model.table_groups:
        entries = start + np.arange(group.weights.size).reshape(group.weights.shape)
        start += entries.size
        shape = np.array(entries.shape[1:])
        patterns, pattern_of = distinct_rows(is_fixed[group.index].astype(np.int64))
        for number, held in enumerate(patterns.astype(bool)):
            alike = pattern_of == number
            index, sizes = place[group.index[alike]], shape[held].tolist()
            moved = entries[alike].transpose(0, *(np.argsort(~held, kind="stable") + 1))
            strides = np.array([math.prod(sizes[i + 1 :]) for i in range(len(sizes))], np.int64)
            cut = Cut(moved.reshape(len(index), math.prod(sizes), -1), index[:, held], strides)
            yield cut, _blank(index[:, ~held], tuple(shape[~held]))
