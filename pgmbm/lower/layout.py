"""A model as kernels see it: rows of numbers, and nothing but products of rows.

The rows are the model's slots, then a row of ones, then two indicator rows for each two-state
unit that a table holds. A bias is a product with the row of ones, a table's entry is a product
of indicators, and a Gaussian's quadratic term is the product of its row with itself. Every
product names its weight by its position in `ir.parameters.parameters`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.units import Units

# Kernels index with 32 bits, and a product of order m takes m indices in each of its m fields.
_MAX_WIRING = 2**29


class Terms(NamedTuple):
    """Products of one order: (n, order) rows, and the position of each one's weight."""

    rows: Array
    parameter: Array

    def take(self, which: Array | slice) -> Terms:
        return Terms(self.rows[which], self.parameter[which])


@dataclass(frozen=True, eq=False)
class Layout:
    units: Units
    n_rows: int
    n_parameters: int
    #: Per unit, the first of its two indicator rows, or 0 if it has none.
    indicator: Array
    #: Per unit, the position of its quadratic term's weight, or 0 if it has none.
    square: Array
    #: By rising order, from 2. What a block covers is not repeated here.
    terms: tuple[Terms, ...]
    blocks: tuple[Block, ...]

    @property
    def ones(self) -> int:
        return self.units.n_slots

    def rows_of(self, units: Array) -> Array:
        """A mask of the rows that change with these units."""
        mask = np.zeros(self.n_rows, bool)
        mask[self.units.slots(units)] = True
        indicator = self.indicator[units]
        mask[indicator[indicator > 0, None] + [0, 1]] = True
        return mask

    def without_blocks(self) -> Layout:
        """The same rows, with each block's pairs among the terms."""
        groups = [*self.terms, *(block.terms() for block in self.blocks)]
        return replace(self, terms=_by_order(groups, self.ones), blocks=())


def lay_out(model: Model, *, trainable: bool) -> Layout:
    """Unless the weights are to be trained, table entries of zero are left out."""
    units = model.units
    n_parameters = model.n_parameters + len(units.gaussians)
    positions, square_positions = split(model, np.arange(n_parameters))
    ones = units.n_slots

    in_table = np.zeros(len(units), bool)
    for group in model.table_groups:
        in_table[group.index] = True
    has_indicators = in_table & ~units.is_one_hot
    indicator = np.where(has_indicators, ones - 1 + 2 * np.cumsum(has_indicators), 0)
    square = np.zeros(len(units), np.int64)
    square[units.gaussians] = square_positions

    blocks: tuple[Block, ...] = ()
    found = [Terms(units.first_slot[units.gaussians, None].repeat(2, axis=1), square_positions)]
    for group, parameter in zip(model.products.values(), positions, strict=False):
        terms = Terms(group.index, parameter)
        if group.order == 2:
            blocks, is_covered = find_blocks(group.index, int(parameter[0]))
            terms = terms.take(~is_covered) if blocks else terms
        found.append(terms)
    first_indicator = np.where(has_indicators, indicator, units.first_slot)
    found += _table_terms(model, positions[len(model.products) :], first_indicator, trainable)
    n_rows = ones + 1 + 2 * int(has_indicators.sum())
    by_order = _by_order(found, ones)
    return Layout(units, n_rows, n_parameters, indicator, square, by_order, blocks)


def _table_terms(
    model: Model, positions: list[Array], first_indicator: Array, trainable: bool
) -> Iterator[Terms]:
    for group, parameter in zip(model.table_groups, positions, strict=True):
        is_kept = trainable | (group.weights != 0)
        if (count := int(is_kept.sum())) * group.order**2 > _MAX_WIRING:
            raise BudgetError(
                f"tables over {group.order} units, with {count:,} entries, are too wide to sample; "
                f"use exact inference, or the model that they were decimated from"
            )
        table, *states = np.nonzero(is_kept)
        rows = first_indicator[group.index[table]] + np.column_stack(states)
        yield Terms(rows, parameter[is_kept])


def _by_order(groups: list[Terms], ones: int) -> tuple[Terms, ...]:
    by_order = defaultdict(list)
    for rows, parameter in groups:
        if rows.shape[1] == 1:
            rows = np.column_stack([np.full(len(rows), ones), rows])
        by_order[rows.shape[1]].append((rows, parameter))
    return tuple(
        Terms(*map(np.concatenate, zip(*by_order[order], strict=True)))
        for order in sorted(by_order)
    )


# Finding the complete bipartite blocks that are worth a matrix product.

_MIN_SIDE = 4
_MIN_WEIGHTS = 8192


class Block(NamedTuple):
    """Every pair of a slot in `left` and a slot in `right`; its weights form a strided matrix."""

    left: slice
    right: slice
    first: int
    stride: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.stop - self.left.start, self.right.stop - self.right.start

    def terms(self) -> Terms:
        row, column = np.indices(self.shape).reshape(2, -1)
        pairs = np.column_stack([self.left.start + row, self.right.start + column])
        return Terms(pairs, self.first + self.stride * row + column)

    def matrix(self, weights: Array) -> Array:
        """A (left, right) view of a contiguous parameter vector."""
        size = weights.itemsize
        return np.ndarray(
            self.shape, weights.dtype, weights.data, self.first * size, (self.stride * size, size)
        )


def find_blocks(pairs: Array, first_parameter: int) -> tuple[tuple[Block, ...], Array]:
    """The blocks among sorted (n, 2) pairs, and a mask of the pairs that they cover."""
    left, right = pairs.T
    begins_run = np.ones(len(pairs), bool)
    begins_run[1:] = (left[1:] != left[:-1]) | (right[1:] != right[:-1] + 1)
    starts = np.flatnonzero(begins_run)
    lengths = np.diff(starts, append=len(pairs))
    starts, lengths = starts[lengths >= _MIN_SIDE], lengths[lengths >= _MIN_SIDE]
    order = np.lexsort((left[starts], lengths, right[starts]))
    starts, lengths = starts[order], lengths[order]

    # A run is the pairs of one left slot with consecutive right ones: a row of a possible block.
    # It continues a block if it has the columns of the run above it, at the block's own stride.
    repeats = (np.diff(right[starts]) == 0) & (np.diff(lengths) == 0) & (np.diff(left[starts]) == 1)
    strides = np.diff(starts)
    repeats[1:] &= ~repeats[:-1] | (strides[1:] == strides[:-1])
    tops = np.flatnonzero(np.append(True, ~repeats))[: len(starts)]
    heights = np.diff(tops, append=len(starts))
    is_large = (heights >= _MIN_SIDE) & (heights * lengths[tops] >= _MIN_WEIGHTS)

    blocks, is_covered = [], np.zeros(len(pairs), bool)
    for top, height in zip(tops[is_large], heights[is_large].tolist(), strict=True):
        start, (row, column) = int(starts[top]), pairs[starts[top]].tolist()
        sides = slice(row, row + height), slice(column, column + int(lengths[top]))
        Block(*sides, start, int(strides[top])).matrix(is_covered)[:] = True
        blocks.append(Block(*sides, first_parameter + start, int(strides[top])))
    return tuple(blocks), is_covered
