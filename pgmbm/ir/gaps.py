"""Variable elimination over log-tables, in which each row pays only for its own missing cells.

All rows share one order. At each step they are grouped by which of that step's units they lack, and
a group's product has an axis for those alone. A complete row therefore costs one entry a step,
however wide the step is.

Rows are (n, units) state numbers, with -1 for a gap.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pgmbm.ir.arguments import Array
from pgmbm.ir.greedy_order import eliminate_greedily

#: The entries of the products that are held at once.
_BATCH_ENTRIES = 2**23


class _Step(NamedTuple):
    #: The unit that is summed out, and then its neighbours in the order of their own steps.
    scope: list[int]
    tables: list[int]
    #: The earlier steps whose results it takes.
    children: list[int]


class _Group(NamedTuple):
    """Rows that lack the same units of a step."""

    rows: Array
    lacking: list[int]
    #: (rows, states, states of the others that are lacking): p(the summed unit | those others).
    shares: Array


class _Ragged:
    """For each row, as many numbers as its own gaps call for."""

    def __init__(self, sizes: Array) -> None:
        self._starts, self._flat = np.cumsum(sizes) - sizes, np.ones(sizes.sum())

    def _windows(self, size: int) -> Array:
        return as_strided(self._flat, (len(self._flat) - size + 1, size), 2 * self._flat.strides)

    def get(self, rows: Array, size: int) -> Array:
        return self._windows(size)[self._starts[rows]]

    def put(self, rows: Array, values: Array) -> None:
        self._windows(values.size // len(rows))[self._starts[rows]] = values.reshape(len(rows), -1)


class GapElimination:
    """The steps for tables of these scopes. It holds no weights."""

    def __init__(self, n_states: Array, scopes: Sequence[Sequence[int]]) -> None:
        self._n_states, self._scopes, count = n_states, scopes, len(n_states)
        edges = sorted({pair for scope in scopes for pair in combinations(sorted(scope), 2)})
        first, second = [a for a, _ in edges], [b for _, b in edges]
        bits = np.log2(n_states.clip(2)).tolist()
        order = eliminate_greedily(first, second, bits, [0.0] * count, 1.0, 0.01, np.inf)[0]
        self._rank = rank = np.argsort(order).tolist()
        self._steps = [_Step([unit], [], []) for unit in order]
        for number, scope in enumerate(scopes):
            self._steps[min(rank[unit] for unit in scope)].tables.append(number)
        for number, step in enumerate(self._steps):
            members = set(step.scope).union(
                *(scopes[table] for table in step.tables),
                *(self._steps[child].scope[1:] for child in step.children),
            )
            step.scope[:] = sorted(members, key=rank.__getitem__)
            if len(members) > 1:
                self._steps[rank[step.scope[1]]].children.append(number)

    @property
    def width(self) -> int:
        """The most units in a step."""
        return max(len(step.scope) for step in self._steps)

    def entries(self, is_missing: Array) -> Array:
        """The size of all products for each row of this mask, or its mean for chances of a gap."""
        sizes = 1.0 + is_missing * (self._n_states - 1.0)
        return np.sum([sizes[..., step.scope].prod(axis=-1) for step in self._steps], axis=0)

    def log_sums(self, tables: Sequence[Array], rows: Array) -> Array:
        """The log of the total weight of the states that agree with each row."""
        found = np.empty(len(rows))
        for some in self._batches(rows):
            found[some] = self._forward(tables, rows[some])[0]
        return found

    def marginals(self, tables: Sequence[Array], rows: Array) -> tuple[Array, Array]:
        """`log_sums`, and for each row the probability of every state of every unit."""
        firsts = np.cumsum(self._n_states) - self._n_states
        log_sums, found = np.empty(len(rows)), np.zeros((len(rows), self._n_states.sum()))
        row, unit = np.nonzero(rows >= 0)
        found[row, firsts[unit] + rows[row, unit]] = 1
        for some in self._batches(rows):
            log_sums[some], groups, results = self._forward(tables, rows[some])
            # On the way back, each step's result gives its place to the marginal of its units.
            for step, own, result in reversed(list(zip(self._steps, groups, results, strict=True))):
                for members, lacking, shares in own:
                    joint = shares
                    if len(step.scope) > 1:
                        joint = shares * result.get(members, shares.shape[2])[:, None]
                    if step.scope[0] in lacking:
                        first = firsts[step.scope[0]]
                        found[some[members], first : first + joint.shape[1]] = joint.sum(axis=2)
                    joint = joint.reshape(len(members), *self._n_states[lacking])
                    for child in step.children:
                        kept = self._steps[child].scope
                        others = tuple(i for i, u in enumerate(lacking, 1) if u not in kept)
                        results[child].put(members, joint.sum(axis=others))
        return log_sums, found

    def draw(
        self, tables: Sequence[Array], rows: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """`log_sums`, and the rows with their gaps filled by one joint draw each."""
        log_sums, filled = np.empty(len(rows)), rows.copy()
        for some in self._batches(rows):
            log_sums[some], groups, _ = self._forward(tables, rows[some])
            for step, own in reversed(list(zip(self._steps, groups, strict=True))):
                for members, lacking, shares in own:
                    if step.scope[0] not in lacking:
                        continue
                    place = np.zeros(len(members), np.int64)
                    for unit in lacking[1:]:
                        place = place * self._n_states[unit] + filled[some[members], unit]
                    below = shares[np.arange(len(members)), :, place].cumsum(axis=1)
                    threshold = rng.random((len(members), 1)) * below[:, -1:]
                    filled[some[members], lacking[0]] = (below[:, :-1] <= threshold).sum(axis=1)
        return log_sums, filled

    def _batches(self, rows: Array) -> list[Array]:
        """The cheap rows go together, so that their groups are large."""
        entries = self.entries(rows < 0)
        order = np.argsort(entries, kind="stable")
        ends = np.flatnonzero(np.diff(entries[order].cumsum() // _BATCH_ENTRIES)) + 1
        return np.split(order, ends) if len(rows) else []

    def _forward(
        self, tables: Sequence[Array], rows: Array
    ) -> tuple[Array, list[list[_Group]], list[_Ragged]]:
        total, groups, results = np.zeros(len(rows)), list[list[_Group]](), list[_Ragged]()
        sizes = np.where(rows < 0, self._n_states, 1)
        for step in self._steps:
            groups.append([])
            results.append(_Ragged(sizes[:, step.scope[1:]].prod(axis=1)))
            for members, lacking in _alike(rows, step.scope):
                joint = np.zeros((len(members), *self._n_states[lacking]))
                for table in step.tables:
                    joint += self._read(tables[table], self._scopes[table], rows, members, lacking)
                for child in step.children:
                    shape = self._shape(self._steps[child].scope, lacking)
                    joint += results[child].get(members, math.prod(shape)).reshape(-1, *shape)
                joint = joint.reshape(len(members), sizes[members[0], step.scope[0]], -1)
                summed, shares = _sum_out(joint)
                results[-1].put(members, summed)
                groups[-1].append(_Group(members, lacking, shares))
                if len(step.scope) == 1:
                    total[members] += summed[:, 0]
        return total, groups, results

    def _shape(self, scope: Sequence[int], lacking: list[int]) -> list[int]:
        return [int(self._n_states[unit]) if unit in scope else 1 for unit in lacking]

    def _read(
        self, table: Array, scope: Sequence[int], rows: Array, members: Array, lacking: list[int]
    ) -> Array:
        """The table at the cells that these rows give, with the axes of their product."""
        given = [axis for axis, unit in enumerate(scope) if unit not in lacking]
        free = [scope.index(unit) for unit in lacking if unit in scope]
        cells = tuple(rows[members, scope[axis]] for axis in given)
        return table.transpose(given + free)[cells].reshape(-1, *self._shape(scope, lacking))


def _alike(rows: Array, scope: list[int]) -> Iterator[tuple[Array, list[int]]]:
    """The rows that lack the same of these units, and those units."""
    patterns = (rows[:, scope] < 0) @ (1 << np.arange(len(scope)))
    order = np.argsort(patterns, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(patterns[order])) + 1):
        yield members, [unit for unit in scope if rows[members[0], unit] < 0]


def _sum_out(joint: Array) -> tuple[Array, Array]:
    """log sum exp over the middle axis, and each entry's share of it. `joint` is overwritten."""
    if joint.shape[1] == 1:
        return joint[:, 0], np.broadcast_to(1.0, joint.shape)
    top = joint.max(axis=1, keepdims=True)
    top[top == -np.inf] = 0
    joint -= top
    total = np.exp(joint, out=joint).sum(axis=1, keepdims=True)
    joint /= np.maximum(total, 1)
    with np.errstate(divide="ignore"):
        return (top + np.log(total))[:, 0], joint
