"""The search for a cheap elimination order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.greedy_order import eliminate_greedily
from pgmbm.lower.elimination.chordal import perfect_ranks
from pgmbm.lower.elimination.cost import Machine
from pgmbm.lower.elimination.sweeps import breadth_first_sweep, straight_sweep

#: No product above 2^this entries could ever be summed, so no order is followed past one.
HOPELESS_BITS = 56.0
#: The search goes on until it has taken this share of the time that its best order needs.
_SHARE = 0.3
#: It also ends after this many attempts without a better order, or if the basic heuristics
#: leave this many times its own time limit at stake, which no search would close.
_PATIENCE, _OUT_OF_REACH = 200, 1e5
_MAX_PEELS = 8
#: What a straight sweep takes to find.
_DRAWING_SECONDS, _DRAWING_EDGE_SECONDS = 1e-2, 1e-5
#: A greedy order is quicker to try than a contraction on a graph of fewer edges.
_MIN_CONTRACTED_EDGES = 100_000


class Order(NamedTuple):
    #: None if every attempt reached a hopeless step, which the other fields then describe.
    units: Array | None
    #: Entries in all products; neighbours and bits of the largest.
    work: float
    width: int
    bits: float


class _Heuristic(NamedTuple):
    bias: Array
    fill_weight: float = 0.0
    size_weight: float = 0.0


def find_order(
    edges: Array,
    bits: Array,
    machine: Machine,
    stake: Callable[[float], float],
    max_seconds: float,
) -> Order:
    """The best order found for this graph, whose unit u has 2^bits[u] states.

    `stake(work)` is the seconds that a better order could save. Effort is counted, not timed,
    so the result is the same on every run.
    """
    if dense := _dense_core(edges, bits) or _dense_minor(edges, bits):
        return dense
    first, second = np.ascontiguousarray(edges.T)
    eliminate = machine.compile(eliminate_greedily)
    # No order beats one that joins no new pair, and only a chordal graph has such an order.
    if len(ranks := machine.compile(perfect_ranks)(first, second, len(bits))):
        bias = np.array(ranks, float)
        units, work, width, widest, _ = eliminate(
            first, second, bits, bias, 0.0, 0.0, HOPELESS_BITS
        )
        if len(units) == len(bits):
            return Order(np.array(units, np.int64), work, width, widest)
    best, spent, improved = Order(None, np.inf, len(bits), np.inf), 0.0, 0
    heuristics = _heuristics(edges, len(bits), lambda: stake(best.work))
    for attempt, heuristic in enumerate(heuristics):
        limit = min(HOPELESS_BITS, np.log2(best.work + 1))
        units, work, width, widest, effort = eliminate(first, second, bits, *heuristic, limit)
        spent += effort * machine.search
        if len(units) == len(bits):
            if work < best.work:
                best, improved = Order(np.array(units, np.int64), work, width, widest), attempt
        elif best.units is None and widest < best.bits:
            best = Order(None, np.inf, width, widest)
        # A sweep is always tried before giving up: on a lattice nothing else comes near it.
        if best.units is None and attempt == 0:
            continue
        if best.units is None or spent >= min(max_seconds, _SHARE * stake(best.work)):
            break
        is_lost = attempt >= 3 and stake(best.work) > _OUT_OF_REACH * max_seconds
        if is_lost or attempt - improved > _PATIENCE:
            break
    return best


def _dense_core(edges: Array, bits: Array) -> Order | None:
    """Look for a subgraph in which every unit has too many neighbours to go first."""
    for _ in range(_MAX_PEELS):
        ends = edges.ravel()
        size = np.bincount(ends, bits[edges[:, ::-1]].ravel(), len(bits))
        is_heavy = size > HOPELESS_BITS
        if not is_heavy.any():
            break
        if is_heavy[ends].all():
            width = int(np.bincount(ends, minlength=len(bits))[is_heavy].min())
            return Order(None, np.inf, width, float((size + bits)[is_heavy].min()))
        edges = edges[is_heavy[edges[:, 0]] & is_heavy[edges[:, 1]]]
    return None


def _dense_minor(edges: Array, bits: Array) -> Order | None:
    """Contracting edges never raises a graph's width, and soon makes a tangled one dense."""
    rng, n = np.random.default_rng(0), len(bits)
    while len(edges) >= _MIN_CONTRACTED_EDGES:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        # Each unit merges along the last of its edges in a random order.
        edges, partner = edges.take(rng.permutation(len(edges)), axis=0), np.arange(n)
        partner[edges.ravel()] = edges[:, ::-1].ravel()
        merges = coo_array((np.ones(n, bool), (np.arange(n), partner)), shape=(n, n))
        n, group = connected_components(merges, directed=False)
        first, second = group.astype(np.int64)[edges].T
        keys = np.sort((np.minimum(first, second) * n + np.maximum(first, second))[first != second])
        edges = np.column_stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], n))
        if dense := _dense_core(edges, np.full(n, bits.min())):
            return dense
    return None


def _heuristics(edges: Array, n: int, at_stake: Callable[[], float]) -> Iterator[_Heuristic]:
    """Minimum degree, a sweep, minimum fill and another sweep, then random blends without end."""
    yield _Heuristic(np.zeros(n), size_weight=1.0)
    sweep = breadth_first_sweep(edges, n)
    yield _Heuristic(sweep)
    yield _Heuristic(np.zeros(n), 1.0, 0.01)
    if _SHARE * at_stake() > _DRAWING_SECONDS + len(edges) * _DRAWING_EDGE_SECONDS:
        yield _Heuristic(straight_sweep(edges, n))
    rng = np.random.default_rng(0)
    while True:
        for noise in (0.5, 2.0, 5.0):
            yield _Heuristic(noise * rng.random(n), 1.0, rng.choice([0.0, 0.01, -0.5, -1.0]))
        drift = rng.choice([-1, 1]) * 2 ** rng.uniform(2, 8) * sweep / n
        yield _Heuristic(drift + rng.random(n), 1.0)
