"""Bucket elimination (Dechter 1999): factors as tables, and an order as steps on those tables."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.adjacency import primal_edges, unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import distinct_rows
from pgmbm.ir.model import Model
from pgmbm.lower.elimination.cost import Machine


@dataclass(frozen=True)
class Tables:
    """One table for each Gaussian, of its field over its neighbours, then one for each scope.

    No factor of `model` may join two Gaussians.
    """

    model: Model
    #: Table t is over scopes[starts[t]:starts[t + 1]], ascending; the last unit runs fastest.
    starts: Array
    scopes: Array
    sizes: Array
    #: For each of the model's factor groups, the table that each factor is added to.
    homes: list[Array]

    @property
    def n_terms(self) -> float:
        """A bound on the nonzero entries of `spread`."""
        return sum(self.sizes[home].sum(dtype=float) for home in self.homes)

    @property
    def owners(self) -> Array:
        """The table of each entry of `scopes`."""
        return np.repeat(np.arange(len(self.sizes)), np.diff(self.starts))

    @property
    def strides(self) -> Array:
        """The stride of each entry of `scopes` in its table."""
        strides, lengths = np.ones(len(self.scopes), np.int64), np.diff(self.starts)
        for back in range(2, lengths.max(initial=0) + 1):
            at = self.starts[1:][lengths >= back] - back
            strides[at] = strides[at + 1] * self.model.units.n_states[self.scopes[at + 1]]
        return strides


def tabulate(model: Model) -> Tables:
    units = model.units
    is_gaussian, gaussians = units.is_real, units.gaussians
    lengths, scopes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    if len(gaussians):
        edges = primal_edges(model)
        edges = np.concatenate([edges, edges[:, ::-1]])
        edges = distinct_rows(edges[is_gaussian[edges[:, 0]]])[0]
        lengths.append(np.bincount(edges[:, 0], minlength=len(units))[gaussians])
        scopes.append(edges[:, 1])

    homes, by_order = [], defaultdict(list)
    for scope in unit_scopes(model):
        gaussian = np.where(is_gaussian[scope], scope, -1).max(axis=1)
        homes.append(np.searchsorted(gaussians, gaussian))
        by_order[scope.shape[1]].append((homes[-1], gaussian < 0, scope[gaussian < 0]))
    for order, parts in by_order.items():
        distinct, inverse = distinct_rows(np.concatenate([scope for _, _, scope in parts]))
        inverse += sum(map(len, lengths))
        for home, is_discrete, scope in parts:
            home[is_discrete], inverse = inverse[: len(scope)], inverse[len(scope) :]
        lengths.append(np.full(len(distinct), order))
        scopes.append(distinct.ravel())

    length, flat = np.concatenate(lengths), np.concatenate(scopes)
    sizes = np.ones(len(length), np.int64)
    np.multiply.at(sizes, np.repeat(np.arange(len(length)), length), units.n_states[flat])
    return Tables(model, np.append(0, np.cumsum(length)), flat, sizes, homes)


def spread(tables: Tables) -> Any:
    """The sparse matrix that takes the weights of the factors to the entries of the tables."""
    from scipy.sparse import csc_array

    counts, entries, values = map(np.concatenate, zip(*_columns(tables), strict=True))
    shape = (tables.sizes.sum(), len(counts))
    return csc_array((values, entries, np.append(0, np.cumsum(counts))), shape=shape)


def _columns(tables: Tables) -> Iterator[tuple[Array, Array, Array]]:
    """For each factor group: how many entries each weight reaches, which, and with what sign."""
    model, units = tables.model, tables.model.units
    firsts = np.cumsum(tables.sizes) - tables.sizes
    keys = tables.owners * len(units) + tables.scopes
    strides = np.append(tables.strides, 1)
    for group, home in zip(model.products.values(), tables.homes, strict=False):
        sizes = tables.sizes[home]
        product = np.repeat(np.arange(len(group)), sizes)
        entry = np.arange(len(product)) - (np.cumsum(sizes) - sizes)[product]
        value = np.ones(len(product))
        for slot in group.index.T:
            unit = units.slot_unit[slot]
            stride = strides[np.searchsorted(keys, home * len(units) + unit)]
            # A Gaussian counts as a unit of one state, in which its slot is 1.
            state = entry // stride[product] % np.maximum(units.n_states[unit], 1)[product]
            on = np.where(units.is_two_state[unit], 1, slot - units.first_slot[unit])
            value *= np.where(state == on[product], 1, units.low[unit][product])
        used = value != 0
        counts = np.bincount(product[used], minlength=len(group))
        yield counts, (firsts[home][product] + entry)[used], value[used]
    for group, home in zip(model.table_groups, tables.homes[len(model.products) :], strict=True):
        entry = (firsts[home][:, None] + np.arange(group.weights[0].size)).ravel()
        yield np.ones(len(entry), np.int64), entry, np.ones(len(entry))


# An elimination order spelled out as steps on tables in one flat array.
#
# A step multiplies some tables and sums out at most one unit. Every table feeds one step, except
# those over no units, whose product is Z. A step's result has its axes in elimination order,
# which a backend may change in its own copy.


class Schedule(NamedTuple):
    n_states: Array
    #: Table t is over scopes[scope_starts[t]:scope_starts[t + 1]]. Step s makes table
    #: n_given + s, from inputs[input_starts[s]:input_starts[s + 1]].
    scope_starts: Array
    scopes: Array
    input_starts: Array
    inputs: Array
    #: The unit that each step sums out, or -1.
    summed: Array
    sizes: Array
    #: Where each table starts if all are kept, and if space is reused once a table is read.
    #: Given tables come first either way. One more entry holds the total length.
    kept: Array
    reused: Array

    @property
    def n_given(self) -> int:
        return len(self.sizes) - len(self.summed)

    @property
    def work(self) -> Array:
        """The entries in each step's product."""
        return self.sizes[self.n_given :] * np.append(self.n_states, 1.0)[self.summed]

    @property
    def roots(self) -> Array:
        return np.flatnonzero(np.diff(self.scope_starts) == 0)

    def scope(self, table: int) -> Array:
        return self.scopes[self.scope_starts[table] : self.scope_starts[table + 1]]

    def inputs_of(self, step: int) -> Array:
        return self.inputs[self.input_starts[step] : self.input_starts[step + 1]]


def schedule(
    order: Array, n_states: Array, scope_starts: Array, scopes: Array, machine: Machine
) -> Schedule:
    """Steps that sum out the units of `order` from the tables with these scopes."""
    rank = np.zeros(len(n_states), np.int64)
    rank[order] = np.arange(len(order))
    found = machine.compile(list_steps)(n_states[order], scope_starts, rank[scopes])
    starts, ranks, input_starts, inputs, summed, sizes = (np.array(x, np.int64) for x in found)
    reused = np.array(machine.compile(reuse_space)(sizes, input_starts, inputs), np.int64)
    kept = np.append(0, np.cumsum(sizes))
    summed = np.append(order, -1)[summed]
    steps = (input_starts, inputs, summed)
    return Schedule(np.array(n_states), starts, order[ranks], *steps, sizes, kept, reused)


def list_steps(n_states: Any, given_starts: Any, given_scopes: Any) -> tuple[list[int], ...]:
    """Bucket elimination (Dechter 1999) of units 0, 1, ..., in Python that can be compiled.

    In a large bucket, small tables are first multiplied among themselves, so that the step over
    the whole bucket reads few.
    """
    n = len(n_states)
    starts, scopes, sizes = [0], [0][:0], [0][:0]
    input_starts, inputs, summed = [0], [0][:0], [0][:0]
    buckets = [[unit][:0] for unit in range(n)]
    seen = [-1] * n

    def ascending(keyed: list[tuple[int, int]]) -> list[int]:
        # A heap compiles ten times faster than `sorted`.
        heapq.heapify(keyed)
        return [heapq.heappop(keyed)[1] for _ in range(len(keyed))]

    def add_table(scope: list[int]) -> int:
        size = 1
        for unit in scope:
            scopes.append(unit)
            size *= n_states[unit]
        starts.append(len(scopes))
        sizes.append(size)
        return len(sizes) - 1

    for table in range(len(given_starts) - 1):
        scope = [given_scopes[i] for i in range(given_starts[table], given_starts[table + 1])]
        add_table(scope)
        if scope:
            buckets[min(scope)].append(table)

    mark = 0
    for unit in range(n):
        waiting = buckets[unit]
        mark += 1
        whole = 1
        for table in waiting:
            for i in range(starts[table], starts[table + 1]):
                if seen[scopes[i]] != mark:
                    seen[scopes[i]] = mark
                    whole *= n_states[scopes[i]]
        # A result has its axes in order, which lets a large step read it in runs.
        for place, table in enumerate(waiting):
            if whole >= 4096 and table < len(given_starts) - 1 and 4 < sizes[table] <= whole // 8:
                keyed = [(scopes[i], scopes[i]) for i in range(starts[table], starts[table + 1])]
                inputs.append(table)
                input_starts.append(len(inputs))
                summed.append(-1)
                waiting[place] = add_table(ascending(keyed))
        limit = whole if whole < 256 else min(whole // 4, 128)
        while waiting:
            # Gather the smallest tables for as long as their product stays within the limit.
            if len(waiting) <= 2:
                limit = whole
            mark += 1
            group, left, scope, size = [0][:0], [0][:0], [0][:0], 1
            for table in ascending([(sizes[table], table) for table in waiting]):
                grown = size
                for i in range(starts[table], starts[table + 1]):
                    if seen[scopes[i]] != mark:
                        grown *= n_states[scopes[i]]
                if grown > limit:
                    left.append(table)
                    continue
                group.append(table)
                size = grown
                for i in range(starts[table], starts[table + 1]):
                    if seen[scopes[i]] != mark:
                        seen[scopes[i]] = mark
                        scope.append(scopes[i])
            if len(group) > 1 or not left:
                scope = ascending([(other, other) for other in scope])
                inputs.extend(group)
                input_starts.append(len(inputs))
                summed.append(-1 if left else unit)
                result = add_table(scope if left else scope[1:])
                if not left and len(scope) > 1:
                    buckets[scope[1]].append(result)
                if left:
                    left.append(result)
                waiting = left
            limit = whole if limit >= whole // 4 else min(8 * limit, whole // 4)
    return starts, scopes, input_starts, inputs, summed, sizes


def reuse_space(sizes: Any, input_starts: Any, inputs: Any) -> list[int]:
    """Give each result the place of tables already read.

    Small tables, which are many, take a vacant place of their size rounded up to a power of two.
    Large ones lie after all those, each in the first gap that holds it, aligned to a cache line.
    """
    large, line = 2**12, 8
    n_given = len(sizes) - len(input_starts) + 1
    places, powers = [0] * (len(sizes) + 1), [0] * len(sizes)
    vacant = [[power][:0] for power in range(13)]
    alive = [0][:0]  # the large tables, by place
    end = large_end = 0
    for table in range(len(sizes)):
        if table < n_given:
            places[table] = end
            end += sizes[table]
            continue
        if sizes[table] > large:
            at = 0
            while at < len(alive) and places[table] + sizes[table] > places[alive[at]]:
                places[table] = places[alive[at]] + sizes[alive[at]] + -sizes[alive[at]] % line
                at += 1
            alive.insert(at, table)
            large_end = max(large_end, places[table] + sizes[table])
        else:
            while 1 << powers[table] < sizes[table]:
                powers[table] += 1
            if vacant[powers[table]]:
                places[table] = vacant[powers[table]].pop()
            else:
                places[table] = end
                end += 1 << powers[table]
        for i in range(input_starts[table - n_given], input_starts[table - n_given + 1]):
            if inputs[i] >= n_given and sizes[inputs[i]] > large:
                alive.remove(inputs[i])
            elif inputs[i] >= n_given:
                vacant[powers[inputs[i]]].append(places[inputs[i]])
    end += -end % line if large_end else 0
    for table in range(n_given, len(sizes)):
        places[table] += end if sizes[table] > large else 0
    places[-1] = end + large_end
    return places
