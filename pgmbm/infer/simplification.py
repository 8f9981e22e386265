"""A smaller model with the same Z, by what its hard constraints imply.

Units that have one possible state are fixed, those that always agree or always differ are merged,
and those whose sum joins no new pair of units are summed out. The last takes away a unit that
others define, such as a gate of a circuit, without a trace.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from pgmbm.backends.scipy.exact.solver import choose, log_sum, normalise
from pgmbm.infer.constraints import Search
from pgmbm.infer.intervals import slack
from pgmbm.infer.minibucket import Meter, Network, network_of
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import kept_notes
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.lower.elimination.cost import ELEMENT_SECONDS

#: Seconds to read a small table.
_TABLE = 2e-5
#: A unit is not summed out if its tables together have more entries.
_MAX_ENTRIES = 2**14
#: A table does not depend on a unit that changes it by less than rounding does.
_UNFELT = 1e-14

Scope = tuple[int, ...]


class Simplified(NamedTuple):
    model: Model
    #: The original's number for each unit of `model`, and how many units the original has.
    kept: Array
    n_units: int
    #: In the order of removal: a unit, the units that it depends on, and its log-table over both.
    removed: list[tuple[int, Scope, Array]]
    #: More than rounding can have changed log Z by.
    margin: float

    def lifted(self, numbers: Array, rng: np.random.Generator) -> Array:
        """(kept units, n) state numbers, with exact draws of the other units filled in."""
        whole = np.zeros((self.n_units, numbers.shape[1]), numbers.dtype)
        whole[self.kept], each = numbers, np.arange(numbers.shape[1])
        for unit, others, table in reversed(self.removed):
            shares = normalise(table.reshape(len(table), -1))[1]
            entry = np.ravel_multi_index(tuple(whole[list(others)]), table.shape[1:])
            whole[unit] = choose(shares, entry + 0 * each, rng)
        return whole


def simplified(query: Query, meter: Meter) -> Simplified | None:
    """For a discrete model. None if the meter does not allow its tables to be read."""
    model = query.model
    if (network := network_of(query, NO_UNITS, NO_VALUES, meter, is_ordered=False)) is None:
        return None
    tables = _Tables(network)
    # Gates go first: merging them would hide that each is defined by its own inputs.
    tables.sum_out_simple_units(meter)
    if network.has_zeros:
        # The facts do not depend on the query's seed, so neither do the bounds that follow.
        search = Search(model, np.random.default_rng(0))
        is_out, pairs = search.facts(np.array(sorted(tables.touching), np.int64), meter)
        for unit in np.unique(search.owner[is_out]).tolist():
            tables.restrict(unit, ~is_out[search.first[unit] :][: tables.n_states[unit]])
        for unit, other, agree in pairs:
            tables.add((other, unit), np.where(np.eye(2, dtype=bool) == agree, 0, -np.inf))
            tables.replace(unit, (other,), np.array([1 - agree, agree + 0]))
        tables.sum_out_simple_units(meter)
    kept, by_shape = np.array(sorted(tables.touching), np.int64), defaultdict(list)
    for scope, table in tables.tables.items():
        by_shape[table.shape].append((np.searchsorted(kept, scope), table))
    groups = [Factors.of(*zip(*alike, strict=True)) for alike in by_shape.values()]
    notes = kept_notes(model, np.isin(np.arange(model.n_units), kept))
    smaller = assemble(model.units.take(kept), (), groups, tables.constant, notes)
    return Simplified(smaller, kept, model.n_units, tables.removed, slack(model))


class _Tables:
    """Log-tables by their ascending scopes, from which units can be taken without changing Z."""

    def __init__(self, network: Network) -> None:
        units = network.units.tolist()
        self.n_states = dict(zip(units, network.n_states, strict=True))
        self.constant = float(network.constant[0])
        self.tables: dict[Scope, Array] = {}
        #: The scopes that hold each remaining unit.
        self.touching: dict[int, set[Scope]] = {unit: set() for unit in units}
        self.removed: list[tuple[int, Scope, Array]] = []
        for scope, table in zip(network.scopes, network.tables, strict=True):
            self.add(tuple(units[place] for place in scope), table[..., 0])

    def add(self, scope: Scope, table: Array) -> None:
        scope, table = _felt(scope, table)
        if not scope:
            self.constant += float(table)
            return
        self.tables[scope] = self.tables.get(scope, 0) + table
        for unit in scope:
            self.touching[unit].add(scope)

    def _taken(self, unit: int) -> Iterator[tuple[Scope, Array]]:
        for scope in sorted(self.touching.pop(unit)):
            for other in set(scope) - {unit}:
                self.touching[other].remove(scope)
            yield scope, self.tables.pop(scope)

    def restrict(self, unit: int, is_possible: Array) -> None:
        if is_possible.sum() == 1:
            self.replace(unit, (), np.asarray(is_possible.argmax()))
        else:
            self.add((unit,), np.where(is_possible, 0, -np.inf))

    def replace(self, unit: int, others: Scope, states: Array) -> None:
        """Take out a unit that is always in state `states[others]`."""
        for scope, table in list(self._taken(unit)):
            rest = sorted({*scope, *others} - {unit})
            grid = np.indices([self.n_states[other] for other in rest], sparse=True)
            index = dict(zip(rest, grid, strict=True))
            index[unit] = states[tuple(index[other] for other in others)]
            self.add(tuple(rest), table[tuple(index[member] for member in scope)])
        is_own = np.equal.outer(np.arange(self.n_states[unit]), states)
        self.removed.append((unit, others, np.where(is_own, 0, -np.inf)))

    def sum_out_simple_units(self, meter: Meter) -> None:
        waiting = set(self.touching)
        while waiting and meter.seconds > 0:
            unit = waiting.pop()
            scopes = sorted(self.touching[unit])
            others = tuple(sorted(set().union(*scopes) - {unit}))
            whole = sorted((unit, *others))
            if math.prod(self.n_states[member] for member in whole) > _MAX_ENTRIES:
                continue
            joint = np.zeros([self.n_states[member] for member in whole])
            meter.affords((_TABLE + joint.size * ELEMENT_SECONDS) * (len(scopes) + 2 * len(whole)))
            for scope in scopes:
                joint += self.tables[scope][
                    tuple(slice(None) if u in scope else None for u in whole)
                ]
            joint = np.moveaxis(joint, whole.index(unit), 0)
            scope, table = _felt(
                others, log_sum(joint.reshape(len(joint), -1)).reshape(joint.shape[1:])
            )
            if all(self.touching[a] & self.touching[b] for a, b in combinations(scope, 2)):
                list(self._taken(unit))
                self.add(scope, table)
                self.removed.append((unit, others, joint))
                waiting.update(others)


def _felt(scope: Scope, table: Array) -> tuple[Scope, Array]:
    """The table without the units that make no difference to it."""
    for axis in reversed(range(len(scope))):
        first = table.take([0], axis)
        if ((table <= first + _UNFELT) & (table >= first - _UNFELT)).all():
            scope, table = scope[:axis] + scope[axis + 1 :], first.squeeze(axis)
    return scope, table
