"""Kernels that score chains, and that move them: first a run's fields, then its new states.

Apart, each half is a short loop whose turns the processor overlaps. A kernel works on one team
of packs, whose rows stay in cache.
"""

from typing import Any

import numpy as np

from pgmbm.backends.numba.bonds import add_fields, bond_score, ignore, number_all, renumber
from pgmbm.backends.numba.fields import begin, fill_fields, repack_bits, run_at
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import cast, filled, load, store, where
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned
from pgmbm.backends.numba.threads import threaded
from pgmbm.backends.numba.updates import DRAW, MEAN, sum_out, update

_RUN = unsigned(3 * 256)


@kernel(inline=True)
def score_of(terms: Any, weights: Any, x: Any) -> Any:
    """Short runs of terms are summed in the precision of the weights, and the runs in float64."""
    pairs, higher = terms
    found, zero = cast(filled(x, 0), np.float64), cast(filled(x, 0), weights.dtype)
    at, end = unsigned(0), unsigned(len(pairs))
    while at < end:
        run, stop = zero, min(at + _RUN, end)
        while at < stop:
            product = load(x, pairs[at]) * load(x, pairs[at + ONE])
            run += cast(product, weights.dtype) * weights[pairs[at + TWO]]
            at += THREE
        found += run
    at, end = unsigned(0), unsigned(len(higher))
    while at < end:
        run, stop = zero, min(at + _RUN, end)
        while at < stop:
            weight = weights[higher[at]]
            product, at = product_at(x, higher, at)
            run += cast(product, weights.dtype) * weight
        found += run
    return found


@threaded
def score(pack: int, values: Any, by_state: Any, terms: Any, weights: Any, scores: Any) -> None:
    x = values[pack]
    number_all(by_state, x, pack)
    store(scores, pack, score_of(terms, weights, x) + bond_score(by_state, x, pack))


@threaded
def sweep(
    team: int,
    memory: Any,
    wiring: Any,
    weights: Any,
    runs: Any,
    start: Any,
    betas: Any,
    ladder: Any,
    how: int,
    n_at_means: int,
    records: Any,
) -> None:
    """A sweep at each beta; the last leaves its last `n_at_means` runs at their means.

    `records` is filled with states at even intervals.
    """
    packs, has_bits = begin(team, memory, runs)
    count, thin = len(runs.bounds) - 1, len(betas) // max(1, len(records))
    for step in range(len(betas)):
        for run in range(count):
            sites, rows = run_at(runs, run)
            is_soft = step == len(betas) - 1 and run >= count - n_at_means
            fill_fields(rows, wiring, weights, memory, packs, has_bits, True)
            for pack in range(*packs):
                x, beta = memory.values[pack], load(ladder, pack) * betas[step]
                add_fields(memory.by_state, sites, x, memory.fields[pack], pack)
                _move(runs, run, MEAN if is_soft else how, beta, start, weights, memory, pack)
                renumber(memory.by_state, sites, x, pack)
                if not is_soft:
                    has_bits = repack_bits(rows, memory, pack, packs, has_bits)
        if len(records) and (step + 1) % thin == 0:
            for pack in range(*packs):
                record, x = records[step // thin, pack], memory.values[pack]
                for row in range(len(record)):
                    store(record, row, load(x, row))


@threaded
def importance(
    team: int,
    memory: Any,
    wiring: Any,
    weights: Any,
    runs: Any,
    start: Any,
    betas: Any,
    n_summed: int,
    unsummed_terms: Any,
    unsummed_slots: Any,
    log_weights: Any,
) -> None:
    """Steps of AIS. The first `n_summed` runs are summed out and drawn; then the others move."""
    packs, has_bits = begin(team, memory, runs)
    for step in range(1, len(betas)):
        before, beta = betas[step - 1], betas[step]
        for pack in range(*packs):
            x = memory.values[pack]
            score = score_of(unsummed_terms, weights, x) - _start_score(unsummed_slots, start, x)
            for run in range(n_summed):
                ignore(memory.by_state, run_at(runs, run)[0], pack)
            score += bond_score(memory.by_state, x, pack)
            gain = score * (np.float64(beta) - np.float64(before))
            store(log_weights, pack, load(log_weights, pack) + gain)
        for run in range(len(runs.bounds) - 1):
            sites, rows = run_at(runs, run)
            fill_fields(rows, wiring, weights, memory, packs, has_bits, True)
            for pack in range(*packs):
                x, fields, stream = memory.values[pack], memory.fields[pack], memory.streams[pack]
                add_fields(memory.by_state, sites, x, fields, pack)
                if run < n_summed:
                    change = sum_out(
                        sites, runs.others, fields, before, beta, start, weights, x, stream
                    )
                    store(log_weights, pack, load(log_weights, pack) + change)
                else:
                    _move(runs, run, np.int64(DRAW), filled(x, beta), start, weights, memory, pack)
                renumber(memory.by_state, sites, x, pack)
                has_bits = repack_bits(rows, memory, pack, packs, has_bits)


@kernel(inline=True)
def _move(
    runs: Any, run: int, how: int, beta: Any, start: Any, weights: Any, memory: Any, pack: int
) -> None:
    """Lanes that are held get their old values back, which wait behind the fields."""
    sites, rows = run_at(runs, run)
    x, fields, holds = memory.values[pack], memory.fields[pack], memory.holds[pack]
    n_held = len(rows) if len(holds) else 0
    for number in range(n_held):
        store(fields, n_held + number, load(x, rows[number]))
    update(sites, runs.others, fields, how, beta, start, weights, x, memory.streams[pack])
    for number in range(n_held):
        row = rows[number]
        store(x, row, where(load(holds, row) == 1, load(fields, n_held + number), load(x, row)))


@kernel(inline=True)
def _start_score(slots: Any, start: Any, x: Any) -> Any:
    """In float32, thousands of like terms would all be rounded the same way."""
    found = cast(filled(x, 0), np.float64)
    for first in range(0, len(slots), 16):
        part = filled(x, 0)
        for slot in slots[first : first + 16]:
            value = load(x, slot)
            part += value * (start.field[slot] - value * (np.float32(0.5) * start.precision[slot]))
        found += cast(part, np.float64)
    return found
