"""The plan of a chromatic Gibbs sweep: which units move together, and what each of them reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgmbm.ir.adjacency import are_independent, primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import count_in_rows, in_cache
from pgmbm.ir.model import Model, refuse_constraints
from pgmbm.ir.units import Role
from pgmbm.lower.layout import Layout, Terms, lay_out


class Incidences(NamedTuple):
    """Terms of fields: row `target` gains weight[parameter] times the product of rows `others`."""

    target: Array
    others: Array
    parameter: Array


@dataclass(frozen=True, eq=False)
class Plan:
    """The colours of a sweep, in order. It holds no weights, so training can keep one plan.

    Plans that share a layout can work on each other's chains.
    """

    layout: Layout
    colours: tuple[Array, ...]

    @cached_property
    def free(self) -> Array:
        """The units that move, in the order of a sweep."""
        return np.concatenate([np.empty(0, np.int64), *self.colours])

    @property
    def summed(self) -> Array:
        """The last colour: given the rest, its sum and its means have closed forms."""
        return self.colours[-1] if self.colours else self.free

    @property
    def is_closed_form(self) -> bool:
        return len(self.colours) <= 1

    @cached_property
    def unsummed_terms(self) -> tuple[Terms, ...]:
        is_summed = self.layout.rows_of(self.summed)
        return tuple(t.take(count_in_rows(is_summed, t.rows) == 0) for t in self.layout.terms)

    @cached_property
    def cost(self) -> int:
        """Roughly the multiplications in one sweep of one chain, a draw counted as eight."""
        layout = self.layout
        in_terms = sum(rows.size * (rows.shape[1] - 1) for rows, _ in layout.terms)
        in_blocks = layout.n_parameters - sum(len(rows) for rows, _ in layout.terms)
        return 8 * layout.n_rows + in_terms + (in_blocks if layout.blocks else 0)

    def incidences(self, units: Array) -> Iterator[Incidences]:
        """The terms of these units' fields, for each order, sorted by row. Blocks are left out."""
        is_target = self.layout.rows_of(units)
        return (_incidences(terms, is_target) for terms in self.layout.terms)

    def __str__(self) -> str:
        layout = self.layout
        sizes = ", ".join(f"{len(units):,}" for units in self.colours[:8])
        more = ", ..." if len(self.colours) > 8 else ""
        lines = [f"plan: {len(self.colours)} colours ({sizes}{more})"]
        for left, right, *_ in layout.blocks:
            lines.append(f"  dense block {left.stop - left.start} x {right.stop - right.start}")
        for rows, _ in layout.terms:
            lines.append(f"  sparse products of {rows.shape[1]} rows: {len(rows):,}")
        return "\n".join(lines)


def _incidences(terms: Terms, is_target: Array) -> Incidences:
    order, entries = terms.rows.shape[1], terms.rows.ravel()
    is_read = is_target[terms.rows]
    is_read[np.flatnonzero(terms.rows[:, 0] == terms.rows[:, 1])] = False  # x^2 is part of no field
    # A target and its place in one integer sort many times faster than a stable argsort.
    shift, target = len(entries).bit_length(), np.flatnonzero(is_read)
    for some in in_cache(len(target)):
        target[some] |= entries[target[some]] << shift
    target.sort()
    others, parameter = np.empty((len(target), order - 1), np.int64), np.empty_like(target)
    for some in in_cache(len(target)):
        place = target[some] & ((1 << shift) - 1)
        term = place // order
        parameter[some], first = terms.parameter[term], term * order
        for step in range(1, order):
            place += 1
            place -= order * (place == first + order)
            others[some, step - 1] = entries[place]
        target[some] >>= shift
    return Incidences(target, others, parameter)


def lower_for_holding(model: Model, holdable: Array, layout: Layout | None = None) -> Plan:
    """Plan sweeps for rows with missing values, where each chain clamps different units.

    The hidden units move in every chain. The visible units `holdable` move only in the chains
    whose rows lack them.
    """
    visible = colour(model, np.isin(np.arange(model.n_units), holdable))
    hidden = colour(model, model.units.role == Role.HIDDEN)
    # The last colour is summed out or replaced by its means, so it must hold no clamped unit.
    colours = visible + (hidden or (np.empty(0, np.int64),))
    return Plan(layout or lay_out(model, trainable=False), colours)


def lower(model: Model, clamped: Array | None = None, layout: Layout | None = None) -> Plan:
    """Plan sweeps over every unit but the inputs and those in `clamped`."""
    refuse_constraints("a plan of sweeps", model)
    is_free = np.ones(model.n_units, bool)
    is_free[model.units.inputs] = False
    if clamped is not None:
        is_free[clamped] = False
    return Plan(layout or lay_out(model, trainable=False), colour(model, is_free))


# Splitting free units into colours, within which no two share a factor.


def colour(model: Model, is_free: Array) -> tuple[Array, ...]:
    """The units of each colour, in the order of a sweep.

    The last colour is the one that is summed out or replaced by its means. It is the hidden
    units if they are independent, and otherwise as large as the colouring allows.
    """
    is_hidden = is_free & (model.units.role == Role.HIDDEN)
    is_last = is_hidden if are_independent(model, is_hidden) else np.zeros_like(is_hidden)
    colours = _colour_subgraph(model, is_free & ~is_last)
    if is_last.any() and len(colours) == 2:
        whole = _two_colours(_edges_among(model, is_free), is_free, is_hidden)
        if whole is not None:
            return tuple(whole)
    return tuple(units for units in (*colours, np.flatnonzero(is_last)) if len(units))


def _colour_subgraph(model: Model, is_chosen: Array) -> list[Array]:
    if are_independent(model, is_chosen):
        return [np.flatnonzero(is_chosen)]
    edges = _edges_among(model, is_chosen)
    sides = _two_colours(edges, is_chosen, model.units.role == Role.HIDDEN)
    return _greedy_colours(edges, is_chosen) if sides is None else sides


def _edges_among(model: Model, is_chosen: Array) -> Array:
    edges = primal_edges(model)
    return edges.compress(count_in_rows(is_chosen, edges) == 2, axis=0)


def _two_colours(edges: Array, is_chosen: Array, is_hidden: Array) -> list[Array] | None:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Join each unit to a copy of its neighbours. A unit reaches its own copy only by an odd cycle.
    size = len(is_chosen)
    ends = (edges.ravel(), edges[:, ::-1].ravel() + size)
    cover = coo_array((np.ones(edges.size, bool), ends), shape=(2 * size, 2 * size))
    side, opposite = np.split(connected_components(cover, directed=False)[1], 2)
    if (side == opposite).any():
        return None
    # In each component, the side with more hidden units, or else with more units, goes last.
    merit = np.bincount(side, weights=1 + size * is_hidden, minlength=2 * size)
    lead = merit[side] - merit[opposite]
    is_last = (lead > 0) | ((lead == 0) & (side > opposite))
    return [np.flatnonzero(is_chosen & ~is_last), np.flatnonzero(is_chosen & is_last)]


def _greedy_colours(edges: Array, is_chosen: Array) -> list[Array]:
    import igraph

    graph = igraph.Graph(n=len(is_chosen), edges=edges)
    chosen = np.flatnonzero(is_chosen)
    numbers = np.array(graph.vertex_coloring_greedy())[chosen]
    colours = np.split(chosen[np.argsort(numbers, kind="stable")], np.bincount(numbers).cumsum())
    return sorted(filter(len, colours), key=len)
