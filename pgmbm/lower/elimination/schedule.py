"""An elimination order spelled out as steps on tables in one flat array.

A step multiplies some tables and sums out at most one unit. Every table feeds one step, except
those over no units, whose product is Z. A step's result has its axes in elimination order,
which a backend may change in its own copy.
"""

import heapq
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.lower.elimination.cost import Machine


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

    Small ones, which are many, share places by powers of two. Large ones follow them, each in the
    first gap that holds it, and start on whole lines of the cache.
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
