"""Bonds: pairs of categorical units with so many weights that it pays to pick them by state.

Of the q products that join a slot to a unit of q states, only one is not zero. So each unit gets a
*panel*: a row for each of its states, in which the weights for its partners' states lie end to
end. A field is then one entry a partner, whichever factors those weights came from.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pgmbm.ir.adjacency import joined_pairs
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import count_in_rows, in_cache
from pgmbm.lower.layout import Block, Layout, Terms

#: Fewer weights in all are not worth kernels of their own.
_MIN_WEIGHTS = 4096
#: The most cells of a bond for each that has a weight.
_MAX_EMPTINESS = 32
NO_WEIGHT = -1


class Bonds(NamedTuple):
    #: Per unit: its first row, and its number of rows.
    first_row: Array
    width: Array
    #: Per unit, and one more: where its `partners` begin, and where its panel does in `parameter`.
    starts: Array
    panels: Array
    #: Per unit: where those of its partners end that come before it. They ascend.
    middles: Array
    partners: Array
    #: For each cell of each panel, the position of its weight, or NO_WEIGHT.
    parameter: Array
    #: Per slot: its unit.
    owner: Array


def split_bonds(layout: Layout) -> tuple[Bonds | None, Layout]:
    """The bonds, if they hold most of the sparse products, and a layout of all the rest."""
    units, (pairs, *higher) = layout.units, layout.terms
    if np.count_nonzero(units.is_one_hot) < 2:
        return None, layout
    is_state = np.zeros(layout.n_rows, bool)
    is_state[: layout.ones] = units.is_one_hot[units.slot_unit]
    # In a complete graph, one unit and all later ones pass for a dense block.
    thin = [block for block in layout.blocks if _is_thin(layout, block, is_state)]
    if thin:
        pairs = Terms(*map(np.concatenate, zip(pairs, *_terms_of(thin), strict=True)))
    chosen = np.flatnonzero(count_in_rows(is_state, pairs.rows) == 2)
    if len(chosen) < _MIN_WEIGHTS:
        return None, layout
    ends, bond = joined_pairs(units, pairs.rows.take(chosen, axis=0))
    counts, widths = np.bincount(bond), units.width[ends].astype(np.int64)
    # A bond costs as much as one product for each state of its two units.
    pays = counts >= np.maximum(widths.sum(axis=1), widths.prod(axis=1) / _MAX_EMPTINESS)
    n_products = len(pairs.rows) + sum(len(terms.rows) for terms in higher)
    if counts[pays].sum() < max(_MIN_WEIGHTS, n_products / 2):
        return None, layout
    if not pays.all():
        chosen, bond = chosen[pays[bond]], (np.cumsum(pays) - 1)[bond[pays[bond]]]
    bonds, corners, strides = _empty_panels(layout, ends[pays])
    is_left = np.ones(len(pairs.rows), bool)
    for some in in_cache(len(chosen)):
        at, (rows, parameter) = bond[some], pairs.take(chosen[some])
        states = units.slot_state[rows]
        cells = corners[at] + states * strides[at] + states[:, ::-1]
        # A table and a product may name the same two states. One of them stays a product.
        is_new = bonds.parameter[cells[:, 0]] == NO_WEIGHT
        bonds.parameter[cells[is_new, 0]] = parameter[is_new]
        bonds.parameter[cells[:, 1]] = kept = bonds.parameter[cells[:, 0]]
        is_left[chosen[some]] = kept != parameter
    blocks = tuple(block for block in layout.blocks if block not in thin)
    return bonds, replace(layout, terms=(pairs.take(is_left), *higher), blocks=blocks)


def _is_thin(layout: Layout, block: Block, is_state: Array) -> bool:
    owners = layout.units.slot_unit[block.left]
    return bool(owners[0] == owners[-1] and is_state[np.r_[block.left, block.right]].all())


def _terms_of(blocks: list[Block]) -> Iterator[Terms]:
    for block in blocks:
        places = np.indices(block.shape).reshape(2, -1).T
        corner = np.array([block.left.start, block.right.start])
        yield Terms(corner + places, block.first + places @ [block.stride, 1])


def _empty_panels(layout: Layout, ends: Array) -> tuple[Bonds, Array, Array]:
    """With the first cell of each of the (bonds, 2) ends' tables, and the step from row to row."""
    units, width = layout.units, layout.units.width.astype(np.int64)
    order = np.lexsort((ends[:, ::-1].ravel(), ends.ravel()))
    unit, partner = ends.ravel()[order], ends[:, ::-1].ravel()[order]
    starts = np.searchsorted(unit, np.arange(len(units) + 1))
    columns = np.append(0, np.cumsum(width[partner]))
    lengths = np.diff(columns[starts])
    panels = np.append(0, np.cumsum(lengths * width))
    corners = np.empty(ends.size, np.int64)
    corners[order] = panels[unit] + columns[:-1] - columns[starts[unit]]
    middles = starts[:-1] + np.bincount(ends[:, 1], minlength=len(units))
    parameter = np.full(panels[-1], NO_WEIGHT, np.int32)
    indices = units.first_slot, width, starts, panels, middles, partner
    unsigned = (np.array(each, np.uint64) for each in indices)
    bonds = Bonds(*unsigned, parameter, units.slot_unit.astype(np.uint32))  # type: ignore[call-arg]
    return bonds, corners.reshape(-1, 2), lengths[ends]
