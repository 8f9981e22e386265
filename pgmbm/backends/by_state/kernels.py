"""Compiled kernels on `panels.Weights`. `states` are (rows, units) numbers of states, as uint8.

Each kernel takes one unit at a time through all rows, so that the unit's panel stays in the cache.
Threads take whole units or whole rows, so their number changes no result.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from pgmbm.backends.by_state.panels import Weights
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    aligned_zeros,
    filled,
    lanes_at,
    load,
    packed,
    store,
    total,
)
from pgmbm.backends.numba.maths import exp
from pgmbm.ir.arguments import Array

#: The residuals of this many rows fit the L2 cache beside a panel.
_ROWS = 2048
#: So many rows tell a unit's commonest state well enough.
_SAMPLE = 256
#: Starting a thread takes as long as about this many additions of rows.
_WORTH_A_THREAD = 2e5


def _in_threads(work: Callable[[int, int], Any], count: int, cost: float, most: int | None) -> None:
    """Call work(first, stop) on runs that cover range(count)."""
    threads = int(max(1, min(most or os.cpu_count() or 1, count, cost / _WORTH_A_THREAD)))
    if threads == 1:
        work(0, count)
        return
    cuts = np.linspace(0, count, threads + 1).astype(int).tolist()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, cuts[:-1], cuts[1:]))


def _vectors(array: Array) -> Array:
    """The last axis as one element."""
    return array.view(packed(np.float32, array.shape[-1]))[..., 0]


def _as_vectors(weights: Weights) -> tuple[Array, Array]:
    return _vectors(weights.biases), _vectors(weights.couplings).reshape(len(weights.biases), -1)


@kernel(inline=True)
def _picked_sum(vectors: Any, picks: Any, first: int, stop: int) -> Any:
    """In two sums, since an addition must wait for the one before it."""
    even = odd = filled(vectors, 0)
    for at in range(first, stop - 1, 2):
        even += load(vectors, picks[np.uint64(at)])
        odd += load(vectors, picks[np.uint64(at + 1)])
    if (stop - first) % 2:
        even += load(vectors, picks[np.uint64(stop - 1)])
    return even + odd


@intrinsic
def _largest(_: Any, value: Any) -> Any:
    """Over lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0]
        while size := vector.type.count // 2:
            low, high = (lanes_at(builder, vector, range(at, at + size)) for at in (0, size))
            vector = builder.select(builder.fcmp_ordered(">", low, high), low, high)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return value.dtype(value), emit


def pseudolikelihood(
    weights: Weights, targets: Array, states: Array, sample_weights: Array, threads: int | None
) -> tuple[float, Weights]:
    """The sum over rows and `targets` of share * log p(target | the rest), and its gradient.

    `states` are those of the sources.

    The gradient takes the place of `weights`. Only the cells that differ from their unit's
    commonest state cost anything: fields and counts are found as differences from that row.
    """
    n_targets, n_units, q, width = weights.couplings.shape
    columns, states = np.ascontiguousarray(targets.T), np.ascontiguousarray(states)
    counts = np.bincount((states[:_SAMPLE] + q * np.arange(n_units)).ravel(), minlength=n_units * q)
    usual = counts.reshape(n_units, q).argmax(axis=1)
    lists = _unusual_cells(states, usual, q)
    data = columns, usual + q * np.arange(n_units), sample_weights.astype(np.float32)
    sums, vectors = np.zeros(n_targets), _as_vectors(weights)

    def work(first: int, stop: int) -> None:
        panel, cells = (aligned_zeros((n, width), np.float32) for n in (n_units * q, _ROWS))
        seen, norms = np.empty((2, len(states)), np.float32)
        scratch = _vectors(panel), _vectors(cells), cells, seen, norms
        for i in range(first, stop):
            _regress(i, *vectors, *data, *lists, *scratch)
            sums[i] = (sample_weights * (seen - np.log(norms))).sum()

    _in_threads(work, n_targets, states.size * n_targets, threads)
    return float(sums.sum()), weights


@kernel()
def _unusual_cells(states: Any, usual: Any, q: int) -> Any:
    """The starts and members of two sets of lists: each row's unusual states, and for each run of
    rows and each state, the rows of the run that have it."""
    n_rows, n_units = states.shape
    size = n_units * q
    row_starts, row_states = np.zeros(n_rows + 1, np.int64), np.empty(states.size + 1, np.uint32)
    # Two entries late, so that filling the lists below moves each start to its own place.
    state_starts = np.zeros((n_rows // _ROWS + 1) * size + 2, np.int64)
    for n in range(n_rows):
        at = row_starts[n]
        for j in range(n_units):
            row_states[at] = j * q + states[n, j]
            at += states[n, j] != usual[j]
        row_starts[n + 1] = at
        for each in range(row_starts[n], at):
            state_starts[n // _ROWS * size + row_states[each] + 2] += 1
    for at in range(1, len(state_starts)):
        state_starts[at] += state_starts[at - 1]
    state_rows = np.empty(row_starts[-1], np.uint32)
    for n in range(n_rows):
        for each in range(row_starts[n], row_starts[n + 1]):
            run = n // _ROWS * size + row_states[each] + 1
            state_rows[state_starts[run]] = n % _ROWS
            state_starts[run] += 1
    return row_starts, row_states, state_starts, state_rows


@kernel(allocates=False)
def _regress(
    i: int,
    biases: Any,
    panels: Any,
    columns: Any,
    usual: Any,
    sample_weights: Any,
    row_starts: Any,
    row_states: Any,
    state_starts: Any,
    state_rows: Any,
    differences: Any,
    residuals: Any,
    cells: Any,
    seen: Any,
    norms: Any,
) -> None:
    """One unit's softmax regression on the others. `cells` is `residuals`, lane by lane.

    A row's log-probability is left as `seen` - log(`norms`). Each step is a loop of its own, so
    that the processor can overlap the rows.
    """
    panel, n_rows, size = panels[i], len(sample_weights), len(differences)
    q, base, zero = size // len(usual), load(biases, i), filled(biases, 0)
    for j in range(len(usual)):
        own = load(panel, usual[j])
        base += own
        for at in range(j * q, j * q + q):
            store(differences, at, load(panel, at) - own)
            store(panel, at, zero)
    everything = zero
    for first in range(0, n_rows, _ROWS):
        stop, some = min(first + _ROWS, n_rows), zero
        for n in range(first, stop):
            field = base + _picked_sum(differences, row_states, row_starts[n], row_starts[n + 1])
            store(residuals, n - first, field - _largest(field))
        for n in range(first, stop):
            seen[n] = cells[n - first, columns[i, n]]
            odds = exp(load(residuals, n - first))
            norms[n] = total(odds)
            store(residuals, n - first, odds * (-sample_weights[n] / norms[n]))
        for n in range(first, stop):
            cells[n - first, columns[i, n]] += sample_weights[n]
        for at in range(stop - first):
            some += load(residuals, at)
        everything += some
        for at in range(size):
            run = first // _ROWS * size + at
            some = _picked_sum(residuals, state_rows, state_starts[run], state_starts[run + 1])
            store(panel, at, load(panel, at) + some)
    store(biases, i, everything)
    for j in range(len(usual)):
        rest = everything
        for at in range(j * q, j * q + q):
            rest -= load(panel, at)
        store(panel, usual[j], rest)


def neighbours(states: Array, least: int, threads: int | None) -> Array:
    """For each row, how many rows, itself included, agree with it in `least` columns or more."""
    found = np.zeros(len(states), np.int64)

    def work(first: int, stop: int) -> None:
        for start in range(0, len(states), _ROWS):
            others = np.ascontiguousarray(states[start : start + _ROWS].T)
            _neighbours(states[first:stop], others, least, found[first:stop])

    _in_threads(work, len(states), states.size * len(states) / 32, threads)
    return found


@kernel()
def _neighbours(states: Any, others: Any, least: int, found: Any) -> None:
    matches = np.empty(others.shape[1], np.uint16)
    for n in range(len(states)):
        matches[:] = 0
        for j in range(len(others)):
            state, column = states[n, j], others[j]
            for m in range(len(column)):
                matches[m] += np.uint16(column[m] == state)
        close = 0
        for m in range(len(matches)):
            close += matches[m] >= least
        found[n] += close
