"""The search for a cheap elimination order: greedy heuristics, sweeps and annealing."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.adjacency import adjacency_matrix
from pgmbm.ir.arguments import Array
from pgmbm.ir.greedy_order import eliminate_greedily
from pgmbm.ir.indexing import distinct
from pgmbm.lower.elimination.cost import Machine, SmallGraph

#: No product above 2^this entries could ever be summed, so no order is followed past one.
HOPELESS_BITS = 56.0
#: The search goes on until it has taken this share of the time that its best order needs.
_SHARE = 0.3
#: It also ends after this many attempts without a better order, or if the sum would still take
#: this many times the search's own limit after the basic heuristics: no search gains that much.
_PATIENCE, _OUT_OF_REACH = 200, 1e5
_MAX_PEELS = 8
#: Up to this many units, a backend's `SmallGraph` takes over, and anneals the best order found.
_MAX_SMALL_UNITS, _ATTEMPTS_BEFORE_DRAWING, _ATTEMPTS_BEFORE_ANNEALING = 4096, 8, 12
#: Such a backend's sums take about this share of their estimates.
_SMALL_STAKE = 0.4
#: If fewer of the units can be peeled, none is: a sweep starts from a lattice's corner.
_PEELED_SHARE = 0.25
#: The moves of the first run of annealing, which double every second run; the most runs; and
#: the time of a move.
_FIRST_MOVES, _MAX_RUNS, _MOVE_SECONDS = 60_000, 16, 5e-8
_FRUITLESS_RUNS = 4
#: The time of `straight_sweep`: to start, and for each edge.
_DRAWING_SECONDS, _DRAWING_EDGE_SECONDS = 1e-2, 1e-5
#: A straight sweep helps only on lattices. A graph is none if a breadth-first sweep takes the
#: best order's work to this power. One is then tried only if it takes this share of the sum's time.
_UNLIKE_A_LATTICE, _LONG_SHOT_SHARE = 1.5, 0.02
#: With fewer edges, trying a greedy order refuses a hopeless graph sooner than `_dense_minor`.
_MIN_CONTRACTED_EDGES = 100_000


class Order(NamedTuple):
    #: None if every attempt reached a hopeless step, which the other fields then describe.
    units: Array | None
    #: Entries in all products; neighbours and bits of the largest.
    work: float
    width: int
    bits: float

    @property
    def burden(self) -> float:
        """The largest product counts several times, as it sets the memory and outgrows caches."""
        return self.work + 16 * 2**self.bits


class _Heuristic(NamedTuple):
    """The arguments of `eliminate_greedily`. With a bias alone, units go in the order of it."""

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
    if machine.small_graph and len(bits) <= _MAX_SMALL_UNITS:
        return _small_order(edges, bits, machine, lambda w: _SMALL_STAKE * stake(w), max_seconds)
    first, second = np.ascontiguousarray(edges.T)
    plain = partial(machine.compile(eliminate_greedily), first, second, bits)
    search = _Search(plain, len(bits), machine.search)
    # No order beats one that joins no new pair, and only a chordal graph has such an order.
    if len(ranks := machine.compile(perfect_ranks)(first, second, len(bits))):
        search.attempt(_Heuristic(np.array(ranks, float)))
        if search.best.units is not None:
            return search.best
    return _searched(search, edges, None, stake, max_seconds)


def _small_order(
    edges: Array, bits: Array, machine: Machine, stake: Callable[[float], float], max_seconds: float
) -> Order:
    """Peeling takes all of a chordal graph, and so much of many others that attempts are quick."""
    assert machine.small_graph is not None
    graph = machine.small_graph(edges, bits)
    (peeled, work, width, widest, _), core_edges = graph.peel(HOPELESS_BITS)
    if len(peeled) == len(bits):
        return Order(peeled, work, width, widest)
    if len(peeled) < _PEELED_SHARE * len(bits):
        peeled, work, width, widest, core_edges = peeled[:0], 0.0, 0, 0.0, edges
    core = np.delete(np.arange(len(bits)), peeled)
    graph = machine.small_graph(core_edges, bits[core])
    search = _Search(graph.eliminate, len(core), machine.search)
    best = _searched(search, core_edges, graph, stake, max_seconds)
    if best.units is None:
        return best
    units = np.append(peeled, core[best.units])
    return Order(units, work + best.work, max(width, best.width), max(widest, best.bits))


def _searched(
    search: "_Search",
    edges: Array,
    graph: SmallGraph | None,
    stake: Callable[[float], float],
    max_seconds: float,
) -> Order:
    def seconds_left() -> float:
        at_stake = stake(search.best.work)
        is_lost = search.attempts > 3 and at_stake > _OUT_OF_REACH * max_seconds
        if search.best.units is None or is_lost or search.fruitless > _PATIENCE:
            return 0.0
        return min(max_seconds, _SHARE * at_stake) - search.spent

    heuristics = _heuristics(edges, search.n, search, stake, is_small=bool(graph))
    for heuristic in islice(heuristics, _ATTEMPTS_BEFORE_ANNEALING if graph else None):
        search.attempt(heuristic)
        # A sweep is always tried before giving up: on a lattice nothing else comes near it.
        if seconds_left() <= 0 and (search.best.units is not None or search.attempts > 1):
            break
    rng = np.random.default_rng(0)
    for run in range(_MAX_RUNS if graph else 0):
        moves = min(int(seconds_left() / _MOVE_SECONDS), _FIRST_MOVES << run // 2)
        if not graph or search.best.units is None or moves < _FIRST_MOVES / 4:
            break
        search.spent += moves * _MOVE_SECONDS
        order = graph.anneal(search.best.units, moves, rng)
        search.attempt(_Heuristic(np.argsort(order).astype(float)))
        if min(run + 1, search.fruitless) >= _FRUITLESS_RUNS:
            break
    return search.best


class _Search:
    """The best order so far, and the estimated seconds spent."""

    def __init__(self, eliminate: Callable[..., Any], n: int, seconds_each: float) -> None:
        self._eliminate, self.n, self._seconds_each = eliminate, n, seconds_each
        self.best, self.spent = Order(None, np.inf, n, np.inf), 0.0
        self.attempts = self.fruitless = 0

    def attempt(self, heuristic: _Heuristic) -> None:
        limit = min(HOPELESS_BITS, np.log2(self.best.work + 1))
        units, work, width, widest, effort = self._eliminate(*heuristic, limit)
        self.spent += effort * self._seconds_each
        self.attempts, self.fruitless = self.attempts + 1, self.fruitless + 1
        if len(units) == self.n:
            found = Order(np.array(units, np.int64), work, width, widest)
            if found.burden < self.best.burden:
                self.best, self.fruitless = found, 0
        elif self.best.units is None and widest < self.best.bits:
            self.best = Order(None, np.inf, width, widest)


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
        keys = distinct(
            (np.minimum(first, second) * n + np.maximum(first, second))[first != second]
        )
        edges = np.column_stack(np.divmod(keys, n))
        if dense := _dense_core(edges, np.full(n, bits.min())):
            return dense
    return None


def _heuristics(
    edges: Array, n: int, search: _Search, stake: Callable[[float], float], *, is_small: bool
) -> Iterator[_Heuristic]:
    """Two greedy rules, each followed by a sweep, and then random blends without end.

    Minimum fill is mostly the better rule, and minimum degree the quicker on a large graph.
    """
    by_degree, by_fill = (
        _Heuristic(np.zeros(n), size_weight=1.0),
        _Heuristic(np.zeros(n), 1.0, 0.01),
    )
    yield by_fill if is_small else by_degree
    sweep = breadth_first_sweep(edges, n)
    yield _Heuristic(sweep)
    yield by_degree if is_small else by_fill
    blends = _blends(sweep)
    # A small graph's blends cost far less than a drawing, and may leave too little at stake for it.
    if is_small and _drawing_seconds(edges) >= _LONG_SHOT_SHARE * stake(search.best.work):
        yield from islice(blends, _ATTEMPTS_BEFORE_DRAWING)
    if _is_worth_drawing(edges, n, search.best.work, stake(search.best.work)):
        yield _Heuristic(straight_sweep(edges, n))
    yield from blends


def _blends(sweep: Array) -> Iterator[_Heuristic]:
    """Minimum fill with noise, or with a drift along the sweep."""
    rng, n = np.random.default_rng(0), len(sweep)
    while True:
        for noise in (0.5, 2.0, 5.0):
            yield _Heuristic(noise * rng.random(n), 1.0, (0.0, 0.01, -0.5, -1.0)[rng.integers(4)])
        drift = (-1, 1)[rng.integers(2)] * 2 ** rng.uniform(2, 8) * sweep / n
        yield _Heuristic(drift + rng.random(n), 1.0)


def _drawing_seconds(edges: Array) -> float:
    return _DRAWING_SECONDS + len(edges) * _DRAWING_EDGE_SECONDS


def _is_worth_drawing(edges: Array, n: int, work: float, at_stake: float) -> bool:
    seconds = _drawing_seconds(edges)
    if seconds >= _SHARE * at_stake:
        return False
    if seconds < _LONG_SHOT_SHARE * at_stake:
        return True
    return bool(log_work_from_rim(edges, n) < _UNLIKE_A_LATTICE * np.log2(work))


# Orders that push a short front across the graph, as suits a lattice. Each gives units' ranks.

_PIVOTS, _SMOOTHINGS, _DIRECTIONS = 8, 100, 48


def breadth_first_sweep(edges: Array, n: int) -> Array:
    """Reverse Cuthill-McKee: toward a unit of least degree, which is usually on the rim."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    # On a small graph, the conversions of `adjacency_matrix` would cost several attempts.
    rows, columns = np.divmod(np.sort((edges * n + edges[:, ::-1]).ravel()), n)
    parts = np.ones(len(rows), bool), columns, np.searchsorted(rows, np.arange(n + 1))
    order = reverse_cuthill_mckee(csr_array(parts, (n, n)), symmetric_mode=True)
    return np.argsort(order).astype(np.float64)


def straight_sweep(edges: Array, n: int) -> Array:
    """Across a drawing of the graph, in the direction that keeps the front shortest.

    Where a lattice has diagonal links, a breadth-first front turns a corner and is twice as long.
    """
    is_drawn, points = _drawing(edges, n)
    keys = np.abs(points).sum() + breadth_first_sweep(edges, n)

    def ranks_along(angle: float) -> Array:
        keys[is_drawn] = points @ [np.cos(angle), np.sin(angle)]
        return np.argsort(np.argsort(keys, kind="stable"))

    sweeps = map(ranks_along, np.arange(_DIRECTIONS) * np.pi / _DIRECTIONS)
    return min(sweeps, key=lambda rank: _log_work(edges, rank)).astype(np.float64)


def log_work_from_rim(edges: Array, n: int) -> float:
    """log2 of the work of a breadth-first sweep of the largest component, between far ends."""
    from scipy.sparse.csgraph import breadth_first_order

    graph = adjacency_matrix(edges, n)
    order = np.flatnonzero(is_swept := _largest_component(graph))
    for _ in range(2):
        order = breadth_first_order(graph, order[-1], return_predecessors=False)
    rank = np.argsort(np.append(order, np.flatnonzero(~is_swept))[::-1])
    return _log_work(edges[is_swept[edges[:, 0]]], rank)


def _largest_component(graph: Any) -> Array:
    from scipy.sparse.csgraph import connected_components

    component = connected_components(graph, directed=False)[1]
    return component == np.bincount(component).argmax()


def _drawing(edges: Array, n: int) -> tuple[Array, Array]:
    """The largest component as a mask, and its (units, 2) pivot MDS (Brandes and Pich 2007)."""
    from scipy.sparse.csgraph import dijkstra

    graph = adjacency_matrix(edges, n)
    is_drawn = _largest_component(graph)
    members = np.flatnonzero(is_drawn)
    nearest, distances = np.full(len(members), np.inf), []
    for _ in range(1 + _PIVOTS):
        distances.append(dijkstra(graph, indices=members[nearest.argmax()])[members])
        # The first pivot is arbitrary, and only serves to find the rim.
        nearest = np.min(distances[1:] or distances, axis=0)
    squares = np.column_stack(distances[1:]) ** 2
    squares -= squares.mean(axis=0)
    squares -= squares.mean(axis=1, keepdims=True)
    axes = np.linalg.eigh(squares.T @ squares)[1][:, -2:]
    return is_drawn, _smoothed(graph[members][:, members], squares @ axes)


def _smoothed(graph: Any, points: Array) -> Array:
    """Move units toward their neighbours' mean, which straightens the rows of a lattice."""
    graph, size = graph.astype(np.float64), 1 + np.diff(graph.indptr)[:, None]
    for _ in range(_SMOOTHINGS):
        points = (points + graph @ points) / size
    return points


def _log_work(edges: Array, rank: Array) -> float:
    """log2 of the sum, over steps, of 2^front. A unit is in the front once a neighbour is gone."""
    joins = rank.copy()
    np.minimum.at(joins, edges.ravel(), rank[edges[:, ::-1].ravel()])
    front = np.bincount(joins, minlength=len(rank)).cumsum() - np.arange(len(rank))
    return float(np.logaddexp2.reduce(front))


def perfect_ranks(first: Any, second: Any, n: int) -> list[int]:
    """Each unit's place in a perfect elimination order, or an empty list if there is none.

    Maximum cardinality search (Tarjan and Yannakakis 1984) finds the order from its end: the next
    unit is one with the most neighbours placed. It stops once those neighbours are no clique.
    It is written in the subset of Python that a backend can compile.
    """
    neighbours = [[unit][:0] for unit in range(n)]
    for edge in range(len(first)):
        neighbours[first[edge]].append(second[edge])
        neighbours[second[edge]].append(first[edge])
    ranks, marks = [-1] * n, [-1] * n
    placed = [[unit][:0] for unit in range(n)]
    by_count, most = [list(range(n))], 0
    for rank in range(n - 1, -1, -1):
        unit = -1
        while unit < 0 or ranks[unit] >= 0:
            while not by_count[most]:
                most -= 1
            unit = by_count[most].pop()
        ranks[unit] = rank
        if placed[unit]:
            latest = placed[unit][-1]
            for other in placed[latest]:
                marks[other] = unit
            for other in placed[unit][:-1]:
                if marks[other] != unit:
                    return ranks[:0]
        for other in neighbours[unit]:
            if ranks[other] < 0:
                placed[other].append(unit)
                if len(placed[other]) == len(by_count):
                    by_count.append([unit][:0])
                by_count[len(placed[other])].append(other)
                most = max(most, len(placed[other]))
    return ranks
