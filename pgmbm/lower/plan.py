"""The plan of a sweep: which units move, in what order, and what each of them reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import count_in_rows, in_cache
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role
from pgmbm.lower.colouring import colour
from pgmbm.lower.layout import Layout, Terms, lay_out


class Incidences(NamedTuple):
    """Parts of fields: row `target` gains weight[parameter] times the product of rows `others`."""

    target: Array
    others: Array
    parameter: Array


@dataclass(frozen=True, eq=False)
class Plan:
    """Structure only. Plans that share a layout can work on each other's chains."""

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
        """What the rows of these units read, blocks aside: for each order, sorted by target."""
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
    is_read[np.flatnonzero(terms.rows[:, 0] == terms.rows[:, 1])] = False  # precisions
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


def lower_for_holding(model: Model, patchy: Array, layout: Layout | None = None) -> Plan:
    """Plan sweeps over the hidden units, and over visible ones that each chain may hold."""
    visible = colour(model, np.isin(np.arange(model.n_units), patchy))
    hidden = colour(model, model.units.role == Role.HIDDEN)
    # The last colour is summed out and softened, which no held unit may be.
    colours = visible + (hidden or (np.empty(0, np.int64),))
    return Plan(layout or lay_out(model, trainable=False), colours)


def lower(model: Model, clamped: Array | None = None, layout: Layout | None = None) -> Plan:
    """Plan sweeps over every unit but the inputs and those in `clamped`."""
    is_free = np.ones(model.n_units, bool)
    is_free[model.units.inputs] = False
    if clamped is not None:
        is_free[clamped] = False
    return Plan(layout or lay_out(model, trainable=False), colour(model, is_free))
