"""Bucket elimination (Dechter 1999): factors as tables, and an order as steps on those tables."""

import itertools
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
# those over no units, whose product is Z. A step's result has its axes in elimination order.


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
    n, n_given = len(order), len(scope_starts) - 1
    rank = np.zeros(len(n_states), np.int64)
    rank[order] = np.arange(n)
    # A step sums a unit out, sorts a given table, or leaves fewer tables than there were.
    most = 2 * n + 3 * n_given + 2
    starts, sizes, input_starts, inputs, summed, following = np.empty((6, most), np.int64)
    starts[: n_given + 1], input_starts[0] = scope_starts, 0
    for doublings in itertools.count():
        ranks = np.empty(len(scopes) + (8 * most << doublings), np.int64)
        ranks[: len(scopes)] = rank[scopes]
        tables, steps = (n_given, starts, ranks, sizes), (input_starts, inputs, summed)
        room = following, np.empty(most, np.int64), *np.full((2, n + 1), -1)
        if (count := machine.compile(list_steps)(n_states[order], *tables, *steps, *room)) >= 0:
            break
    starts, sizes = starts[: count + 1].copy(), sizes[:count].copy()
    input_starts = input_starts[: count - n_given + 1].copy()
    inputs, summed = inputs[: input_starts[-1]].copy(), summed[: count - n_given]
    owners = np.repeat(np.arange(count - n_given) * n, np.diff(starts[n_given:]))
    made = np.sort(owners + ranks[len(scopes) : starts[-1]]) - owners
    places = np.append(0, np.cumsum(sizes)), reused_places(sizes, input_starts, inputs, machine)
    steps = input_starts, inputs, np.append(order, -1)[summed]
    return Schedule(
        np.array(n_states), starts, np.append(scopes, order[made]), *steps, sizes, *places
    )


def list_steps(
    n_states: Any,
    n_given: int,
    starts: Any,
    scopes: Any,
    sizes: Any,
    input_starts: Any,
    inputs: Any,
    summed: Any,
    following: Any,
    waiting: Any,
    buckets: Any,
    seen: Any,
) -> int:
    """Bucket elimination (Dechter 1999) of units 0, 1, ..., in Python that can be compiled.

    It fills in the arrays of a schedule, with scopes in no order, and gives the number of tables,
    or -1 if `scopes` is too short. A bucket is a list that is linked by `following`.

    In a large bucket, small tables are first multiplied among themselves, so that the step over
    the whole bucket reads few.
    """
    count, filed, used, mark = n_given, 0, 0, 0
    for unit in range(len(n_states) + 1):
        for table in range(filed, count):
            size, first = 1, len(n_states)
            for i in range(starts[table], starts[table + 1]):
                size *= n_states[scopes[i]]
                first = scopes[i] if scopes[i] < first else first
            sizes[table], following[table], buckets[first] = size, buckets[first], table
        table, n_waiting, n_axes, whole = buckets[unit], 0, 0, 1
        mark += 1
        while table >= 0 and unit < len(n_states):
            for i in range(starts[table], starts[table + 1]):
                if seen[scopes[i]] != mark:
                    seen[scopes[i]], n_axes, whole = mark, n_axes + 1, whole * n_states[scopes[i]]
            waiting[n_waiting], n_waiting, table = table, n_waiting + 1, following[table]
        limit, filed = whole if whole < 256 else 64 if whole < 512 else 128, count
        while n_waiting:
            if starts[count] + n_axes > len(scopes):
                return -1
            limit, lone = whole if n_waiting <= 2 else limit, -1
            # A step of its own puts a given table's axes in order, to be read in runs.
            for place in range(n_waiting if limit == whole >= 4096 else 0):
                if waiting[place] < n_given and 4 < sizes[waiting[place]] <= whole // 8:
                    lone = waiting[place]
            is_last, mark = limit == whole and lone < 0, mark + 1
            if is_last:
                seen[unit] = mark
            # Gather tables, the smallest first, while their product stays within the limit.
            first, end, size, largest = used, starts[count], 1, limit if limit == whole else 2
            while largest < 2 * limit:
                left = 0
                for place in range(n_waiting):
                    table, grown = waiting[place], size
                    for i in range(starts[table], starts[table + 1]):
                        grown *= 1 if seen[scopes[i]] == mark else n_states[scopes[i]]
                    if sizes[table] > largest or grown > limit or 0 <= lone != table:
                        waiting[left], left = table, left + 1
                        continue
                    inputs[used], used, size = table, used + 1, grown
                    for i in range(starts[table], starts[table + 1]):
                        if seen[scopes[i]] != mark:
                            seen[scopes[i]], scopes[end], end = mark, scopes[i], end + 1
                n_waiting, largest = left, 2 * largest
            if used > first + 1 or limit == whole:
                starts[count + 1], sizes[count], filed = end, size, count
                input_starts[count - n_given + 1] = used
                summed[count - n_given] = unit if is_last else -1
                waiting[n_waiting], n_waiting, count = (
                    count,
                    0 if is_last else n_waiting + 1,
                    count + 1,
                )
            elif used > first:
                waiting[n_waiting], n_waiting, used = inputs[first], n_waiting + 1, first
            if limit >= whole // 4:
                limit = whole
            else:
                limit = 8 * limit if 8 * limit < whole // 4 else whole // 4
    return count


#: Tables of up to 2^this entries are small, and a line of the cache has this many.
_SMALL_BITS, _LINE = 12, 8


def reused_places(sizes: Array, input_starts: Array, inputs: Array, machine: Machine) -> Array:
    """Each table's place if results take those of tables already read; and then the total length.

    Small tables, which are many, take a vacant place of their size rounded up to a power of two.
    Large ones lie after all those, each in the first gap that holds it, aligned to a cache line.
    """
    n_given = len(sizes) - len(input_starts) + 1
    kinds = np.minimum(np.frexp(sizes - 1)[1], _SMALL_BITS + 1).astype(np.int64)
    kinds[:n_given] = -1
    is_large, places = kinds > _SMALL_BITS, np.append(0, np.cumsum(sizes))
    lengths = np.where(is_large, sizes + -sizes % _LINE, 1 << kinds.clip(0))
    following = np.full(len(sizes) + _SMALL_BITS + 2, -1)
    end = machine.compile(reuse_space)(kinds, lengths, input_starts, inputs, places, following)
    if is_large.any():
        places[:-1][is_large] += end + -end % _LINE
        end = (places[:-1] + lengths)[is_large].max()
    places[-1] = end
    return places


def reuse_space(
    kinds: Any, lengths: Any, input_starts: Any, inputs: Any, places: Any, following: Any
) -> int:
    """Place the results, the large ones from 0, and give the end of the small ones.

    `following` links a list for each kind, whose head comes after the tables: of the small
    tables whose places are vacant, or of the large ones that are in use, by place.
    """
    n_tables, n_given = len(kinds), len(kinds) - len(input_starts) + 1
    end = places[n_given]
    for table in range(n_given, n_tables):
        before, place = n_tables + kinds[table], 0
        if kinds[table] > _SMALL_BITS:
            while following[before] >= 0 and place + lengths[table] > places[following[before]]:
                before = following[before]
                place = places[before] + lengths[before]
            following[table], following[before] = following[before], table
        elif following[before] >= 0:
            place, following[before] = places[following[before]], following[following[before]]
        else:
            place, end = end, end + lengths[table]
        places[table] = place
        for i in range(input_starts[table - n_given], input_starts[table - n_given + 1]):
            read, before = inputs[i], n_tables + kinds[inputs[i]]
            if kinds[read] > _SMALL_BITS:
                while following[before] != read:
                    before = following[before]
                following[before] = following[read]
            elif kinds[read] >= 0:
                following[read], following[before] = following[before], read
    return end
