"""Guaranteed bounds on a sum, by weighted mini-buckets (Liu and Ihler 2011).

A bucket that is too large is split into parts, whose weights w add up to 1. Each part sends
(sum f^(1/w))^w. By Hölder's inequality the result is an upper bound if all weights are positive,
and a lower bound if only one is. Moment matching moves terms between the parts, to tighten it.

`bracket` climbs a ladder of ever larger parts, and keeps the best bounds. A budget only says where
on the ladder to stop, so a larger one never gives a looser bracket.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgmbm.backends import COMPILED, REFERENCE, exact_kernels
from pgmbm.backends.scipy.exact.folding import Folder
from pgmbm.backends.scipy.exact.solver import finite, log_sum
from pgmbm.infer import exact
from pgmbm.infer.intervals import interval_bounds, rounding, slack
from pgmbm.infer.missing import by_missing_pattern
from pgmbm.infer.query import Query
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.greedy_order import eliminate_greedily
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows, take
from pgmbm.lower.elimination.buckets import spread, tabulate
from pgmbm.lower.elimination.fold import fold
from pgmbm.lower.elimination.order import breadth_first_sweep, find_order

#: A unit of the sampling plans' `cost`.
WORK_SECONDS = 1e-10
# Seconds to fold a parameter; to order, make or place a table; and in one pass, for each part and
# for each of its entries.
_FOLDING, _TABLE, _PART, _ENTRY = 3e-7, 3e-5, 8e-5, 3e-8
#: For each entry of a part: its table, messages both ways, and a second bound's.
_ENTRY_BYTES = 48
#: Smaller parts would take as long, in numpy's calls. Each rung's are `_GROWTH` times the last's.
_FIRST_LIMIT, _GROWTH = 2**11, 4
#: Rounds of matching after the first, which knows nothing yet of the later buckets.
_ROUNDS = 2
#: The negative weights of a bucket add up to minus this.
_NEGATIVE = 3.0
#: A table looks for a place among this many of its bucket's newest parts.
_OPEN_PARTS = 16
#: No greedy order is followed past a table of so many bits, and no larger factor is tabulated.
_MAX_BITS = 26
_MAX_INTERPRETED_EDGES = 1000


def bracket(
    query: Query, clamped: Array, rows: Rows, work: float, *, is_max: bool = False
) -> tuple[Array, Array]:
    """Bound the log of each row's total weight, with the offset, rounding included.

    Parameters
    ----------
    query : Query
        Gives the model, and the budget.
    clamped : (k,) array
        Ascending units.
    rows : (n, k) array
        Their values. A NaN cell is free in its row.
    work : float
        The most to do, if the budget allows it: about 1e10 a second. Effort is counted, not timed.
    is_max : bool
        Bound the greatest log-weight of one state instead, which is minus the least energy.

    Returns
    -------
    lower, upper : (n,) arrays
        `lower` may be -inf. Both are infinite for a row that leaves a Gaussian unit free.

    Examples
    --------
    >>> from pgmbm.infer.runtime import Runtime
    >>> query = Query(Model.from_terms({("a", "b"): 1.0}), Runtime(), np.random.default_rng(0))
    >>> np.exp(bracket(query, np.array([0]), np.array([[1], [np.nan]]), work=1e9)).round(3)
    array([[3.718, 5.718],
           [3.718, 5.718]])
    """
    model, budget = query.model, query.runtime.budget
    bounds = interval_bounds(model, clamped, rows, work * WORK_SECONDS, is_max=is_max)
    seconds = min(work * WORK_SECONDS, budget.seconds)
    complete, patterns = by_missing_pattern(rows)
    groups = [numbers for numbers in (complete, *patterns) if len(numbers)]
    for numbers in groups:
        meter = Meter(seconds / len(groups), budget.memory)
        if not meter.affords(
            _PART * 10 + _FOLDING * model.n_parameters, 8.0 * len(numbers) * len(clamped)
        ):
            continue
        if (bounds[1, numbers] == np.inf).any():
            continue
        values = np.asarray(take(rows, numbers))
        is_given = ~np.isnan(values[0])
        for lower, upper in _tighter(query, clamped[is_given], values[:, is_given], meter, is_max):
            bounds[0, numbers] = np.maximum(bounds[0, numbers], lower)
            bounds[1, numbers] = np.minimum(bounds[1, numbers], upper)
    return bounds[0], bounds[1]


@dataclass
class Meter:
    """What is left of a budget. Once it has refused a step, it refuses all later ones."""

    seconds: float
    memory: float

    def affords(self, seconds: float, memory: float = 0.0) -> bool:
        """Spend these seconds, if they are left."""
        self.seconds = self.seconds - seconds if memory <= self.memory else -math.inf
        return self.seconds >= 0


def _tighter(
    query: Query, clamped: Array, values: Array, meter: Meter, is_max: bool
) -> Iterator[tuple[Array | float, Array | float]]:
    """Pairs of bounds for rows without NaN."""
    largest = np.abs(values[:, query.model.units.is_real[clamped]]).max(axis=1, initial=1)
    margin = slack(query.model, largest)
    # "auto" asks for bounds only once the engine has refused it.
    if not (query.is_auto or is_max):
        budget = replace(query.runtime.budget, seconds=max(meter.seconds, WORK_SECONDS))
        with suppress(BudgetError):
            engine = replace(query.runtime, budget=budget).engine(query.model, clamped, len(values))
            found = exact.log_partition(engine, query.parameters, values)
            yield found - margin, found + margin
            return
    network = network_of(query, clamped, values, meter)
    for split in splits(network, meter):
        above = MiniBuckets(split, split.even_weights, is_max)
        for bound in above.tightened(meter):
            yield -np.inf, bound + margin + above.margin
            if split.is_whole:
                yield bound - margin, np.inf
        if split.is_whole or not meter.affords(2 * split.seconds):
            return
        yield pinned(split, above.best_states(), is_max) - margin, np.inf
        # A negative weight makes the whole of a part's sum 0 if one term is.
        if not (is_max or split.network.has_zeros):
            below = MiniBuckets(split, split.negative_weights)
            for bound in below.tightened(meter):
                yield bound - margin - below.margin, np.inf


class Network(NamedTuple):
    """Log-tables over units 0, 1, ..., which are summed out in that order.

    A table has an axis for each unit of its ascending scope, and a last one for the rows.
    """

    #: The model's number for each unit.
    units: Array
    n_states: list[int]
    scopes: list[tuple[int, ...]]
    tables: list[Array]
    #: For each row.
    constant: Array
    has_zeros: bool


def network_of(
    query: Query, clamped: Array, values: Array, meter: Meter, *, is_ordered: bool = True
) -> Network | None:
    """The model's discrete free units given (rows, clamped) values, if the meter allows it."""
    if (query.model.n_units - len(clamped)) * _PART > meter.seconds:
        return None
    # A fold needs the units of one state to be fixed.
    lone = np.setdiff1d(np.flatnonzero(query.model.units.n_states == 1), clamped)
    folded = fold(query.model, np.append(clamped, lone))
    values = np.pad(values, ((0, 0), (0, len(lone))))
    model = folded.reduced
    n_states, groups = model.units.n_states, model.factor_groups
    if any(order > _MAX_BITS for order in model.products):
        return None
    tables = tabulate(model)
    entries = tables.n_terms + float(len(values)) * (
        tables.sizes.sum(dtype=float) + folded.n_targets
    )
    if not meter.affords(len(tables.sizes) * _TABLE + entries * _ENTRY, entries * _ENTRY_BYTES):
        return None
    found = Folder(folded, query.parameters).apply(values)
    given = spread(tables) @ found.theta if groups else found.theta
    order = _order(model, query.runtime.backend) if is_ordered else np.arange(model.n_units)
    ranks, scopes, views = np.argsort(order)[tables.scopes], [], []
    for table, first in enumerate((np.cumsum(tables.sizes) - tables.sizes).tolist()):
        axes = slice(*tables.starts[table : table + 2])
        view = given[first : first + tables.sizes[table]].reshape(
            *n_states[tables.scopes[axes]], -1
        )
        views.append(view.transpose(*np.argsort(ranks[axes]), -1))
        scopes.append(tuple(sorted(ranks[axes].tolist())))
    constant, has_zeros = found.constant + query.model.offset, bool(np.isinf(given).any())
    return Network(folded.free[order], n_states[order].tolist(), scopes, views, constant, has_zeros)


def _order(model: Model, backend: str) -> Array:
    """The engine's order, or where it finds none, a greedy start and then a sweep."""
    edges, bits = primal_edges(model), np.log2(model.units.n_states)
    if not len(edges):
        return np.arange(len(bits))
    is_plain = backend == REFERENCE or len(edges) <= _MAX_INTERPRETED_EDGES
    machine, seconds = (
        exact_kernels(REFERENCE if is_plain else COMPILED).machine,
        _TABLE * len(edges),
    )
    found = find_order(edges, bits, machine, lambda work: work * _ENTRY, seconds).units
    if found is not None:
        return found
    first, second = np.ascontiguousarray(edges.T)
    greedy = machine.compile(eliminate_greedily)
    start = np.array(greedy(first, second, bits, 0 * bits, 0.0, 1.0, float(_MAX_BITS))[0], np.int64)
    sweep = np.argsort(breadth_first_sweep(edges, len(bits)))
    return np.append(start, sweep[~np.isin(sweep, start)])


class Split:
    """Each unit's bucket in parts of at most `limit` entries, unless one table has more.

    Tables are numbered as in the network, and then each part's message in turn.
    """

    def __init__(self, network: Network, limit: float) -> None:
        self.network, self.scopes = network, list(network.scopes)
        #: For each part: its units, and its tables from the smallest up.
        self.parts: list[tuple[int, ...]] = []
        self.inputs: list[list[int]] = []
        self.buckets: list[range] = []
        waiting: list[list[int]] = [[] for _ in network.n_states]
        for table, scope in enumerate(self.scopes):
            waiting[scope[0]].append(table)
        for tables in waiting:
            first = len(self.parts)
            for members, inputs in self._packed(tables, limit):
                scope = tuple(sorted(members))
                if len(scope) > 1:
                    waiting[scope[1]].append(len(self.scopes))
                self.scopes.append(scope[1:])
                self.parts.append(scope)
                self.inputs.append(inputs[::-1])
            self.buckets.append(range(first, len(self.parts)))
        self.is_whole = len(self.parts) == len(self.buckets)
        entries = float(sum(map(self._size, self.parts))) * len(network.constant)
        #: Of one pass.
        self.seconds = len(self.parts) * _PART + len(self.scopes) * _TABLE / 4 + entries * _ENTRY
        self.memory = entries * _ENTRY_BYTES

    def _size(self, units: "tuple[int, ...] | set[int]") -> int:
        return math.prod(map(self.network.n_states.__getitem__, units))

    def _packed(self, tables: list[int], limit: float) -> list[tuple[set[int], list[int]]]:
        """From the largest table down, each joins the part that it enlarges least."""
        parts: list[tuple[set[int], list[int]]] = []
        for table in sorted(tables, key=lambda table: -len(self.scopes[table])):
            scope, least, home = set(self.scopes[table]), math.inf, None
            for part in parts[-_OPEN_PARTS:]:
                growth = self._size(scope - part[0])
                if growth < least and (growth == 1 or growth * self._size(part[0]) <= limit):
                    least, home = growth, part
            if home is None:
                parts.append((scope, [table]))
            else:
                home[0].update(scope)
                home[1].append(table)
        return parts

    @cached_property
    def even_weights(self) -> list[float]:
        return [1 / len(parts) for parts in self.buckets for _ in parts]

    @cached_property
    def negative_weights(self) -> list[float]:
        return [
            -_NEGATIVE / (len(parts) - 1) if place else 1 + _NEGATIVE * (len(parts) > 1)
            for parts in self.buckets
            for place in range(len(parts))
        ]


def splits(network: Network | None, meter: Meter) -> Iterator[Split]:
    """The rungs of the ladder, for as long as the meter allows."""
    if network is None:
        return
    limit, n_tables = max(4, _FIRST_LIMIT // len(network.constant)), len(network.tables)
    while meter.affords(n_tables * _TABLE):
        split = Split(network, limit)
        if not meter.affords(0, split.memory):
            return
        yield split
        if split.is_whole:
            return
        limit *= _GROWTH


class MiniBuckets:
    """The messages of a split, given a weight for each part. With `is_max`, sums are maxima."""

    def __init__(self, split: Split, weights: list[float], is_max: bool = False) -> None:
        self.split, self.weights, self.heat = split, weights, float(not is_max)
        self.n_given, nothing = len(split.network.tables), [np.zeros(1)] * len(weights)
        self.tables = split.network.tables + nothing
        #: For each part: the sum of its tables and its shift; what matching has moved into it;
        #: and what the later buckets say of its units.
        self.joints, self.shifts, self.backs = list(nothing), list(nothing), list(nothing)
        #: The rounding in the shifts, which should cancel.
        self.margin = 0.0

    def tightened(self, meter: Meter) -> Iterator[Array]:
        """The bound after each round that the meter allows."""
        for turn in range(1 if self.split.is_whole else 1 + _ROUNDS):
            if not meter.affords(self.split.seconds * (2 if turn else 1)):
                return
            if turn:
                self.backward()
            yield self.forward()

    def forward(self, *, matching: bool = True) -> Array:
        """Send every message, and give each row's bound."""
        split, total, moved = self.split, self.split.network.constant.copy(), 0.0
        for parts in split.buckets:
            for part in parts:
                first, *rest = (self._seen_from(part, table) for table in split.inputs[part])
                self.joints[part] = sum(rest, first) + self.shifts[part]
            if matching and len(parts) > 1:
                moved += self._match(parts)
            for part in parts:
                message = soft_max(self.joints[part], [0], self.heat * self.weights[part])
                self.tables[self.n_given + part] = message
                if message.ndim == 1:
                    total += message
        self.margin += rounding(len(self.tables), moved)
        return total

    def _seen_from(self, part: int, table: int) -> Array:
        """A table, with an axis for each of the part's units."""
        scope = self.split.scopes[table]
        return self.tables[table][
            tuple([slice(None) if unit in scope else None for unit in self.split.parts[part]])
        ]

    def _marginal(self, part: int, belief: Array, kept: "tuple[int, ...] | set[int]") -> Array:
        axes = [axis for axis, unit in enumerate(self.split.parts[part]) if unit not in kept]
        return soft_max(belief, axes, self.heat * self.weights[part])

    def _match(self, parts: range) -> float:
        """Make a bucket's parts agree on the units that all have. Gives the sizes of the shifts."""
        scopes = self.split.parts
        shared = set(scopes[parts[0]]).intersection(*(scopes[part] for part in parts))
        own = [self._marginal(p, self.joints[p] + self.backs[p], shared) for p in parts]
        own = [each - finite(each.max(axis=tuple(range(len(shared))))) for each in own]
        total, moved = sum(own[1:], own[0]), 0.0
        for part, marginal in zip(parts, own, strict=True):
            # A state that one part forbids becomes forbidden in all.
            step = self.weights[part] * total - finite(marginal)
            step = step[tuple([slice(None) if unit in shared else None for unit in scopes[part]])]
            self.shifts[part], self.joints[part] = (
                self.shifts[part] + step,
                self.joints[part] + step,
            )
            moved += np.abs(finite(step)).max()
        return moved

    def backward(self) -> None:
        split, weights = self.split, self.weights
        for part in reversed(range(len(weights))):
            belief = self.joints[part] + self.backs[part]
            for table in split.inputs[part]:
                if (child := table - self.n_given) >= 0:
                    marginal = self._marginal(part, belief, split.scopes[table])
                    ratio = weights[child] / weights[part]
                    self.backs[child] = ratio * marginal - finite(self.tables[table])

    def scores(self, unit: int, states: Array, rows: Array | int = 0) -> tuple[Array, Array]:
        """Given (units, n) states of the later units: the (states, n) sum of a unit's parts, and
        the (n,) sum of their messages, which is no less than the log of its total."""
        n_states, joint, sent = self.split.network.n_states, np.zeros(1), np.zeros(1)
        for part in self.split.buckets[unit]:
            entry = np.zeros(states.shape[1], np.int32)
            for other in self.split.parts[part][1:]:
                entry *= n_states[other]
                entry += states[other]
            entry = entry * np.int64(self.joints[part].shape[-1]) + rows
            joint = joint + self.joints[part].reshape(n_states[unit], -1).take(entry, axis=1)
            sent = sent + self.tables[self.n_given + part].ravel().take(entry)
        return joint, sent

    def best_states(self) -> Array:
        """(units, rows) state numbers, each chosen greedily from the last unit back."""
        rows = np.arange(len(self.split.network.constant))
        states = np.zeros((len(self.split.buckets), len(rows)), np.int32)
        for unit in reversed(range(len(states))):
            states[unit] = self.scores(unit, states, rows)[0].argmax(axis=0)
        return states


def pinned(split: Split, states: Array, is_max: bool = False) -> Array:
    """A lower bound that allows hard zeros: the exact sum with the split units in `states`."""
    buckets = MiniBuckets(split, split.even_weights, is_max)
    for unit, parts in enumerate(split.buckets):
        if len(parts) > 1:
            is_kept = np.arange(split.network.n_states[unit])[:, None] == states[unit]
            for part in parts:
                rest = tuple(range(1, len(split.parts[part])))
                buckets.shifts[part] = np.expand_dims(np.where(is_kept, 0, -np.inf), rest)
    return buckets.forward(matching=False)


def soft_max(table: Array, axes: list[int], heat: float) -> Array:
    """heat * log sum exp(table / heat) over these axes, which is their maximum at a heat of 0."""
    if not axes:
        return table
    rest = [axis for axis in range(table.ndim) if axis not in axes]
    shape = [table.shape[axis] for axis in rest]
    # numpy is slow along many short axes, so they become two, with the longer one innermost.
    if math.prod(shape) ** 2 >= table.size:
        flat = np.ascontiguousarray(table.transpose(axes + rest)).reshape(-1, math.prod(shape))
    else:
        flat = np.ascontiguousarray(table.transpose(rest + axes)).reshape(math.prod(shape), -1).T
    return (heat * log_sum(flat / heat) if heat else flat.max(axis=0)).reshape(shape)
