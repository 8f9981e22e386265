"""Growing a graph of bounded width, by the pairs that it explains worst.

The graph's cliques define a model: the one that has the data's marginal on each of them. Each
round draws rows from that model, and joins the pairs whose counts differ most from the data's.
"""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.greedy_order import eliminate_greedily
from pgmbm.passes.tractable.bags import ROUNDING, Bags
from pgmbm.passes.tractable.columns import Columns

_MAX_ROUNDS = 60
#: A round takes only pairs that gain this share of what its best pair does.
_SHARE = 0.3
#: Bags change from round to round, so a pair that found no room is tried this many times.
_TRIES = 2
#: The tries that may fail in all, which bounds the time on thousands of columns.
_MAX_REFUSALS = 2**18
#: Few rows are repeated up to this many, which lowers the noise in the model's counts.
_DRAWN_ROWS = 4000
#: A fresh shuffle for each column would take most of the time, so a few are reused, rotated.
_SHUFFLES = 16


def spanning_forest(columns: Columns, capacity: float, rng: np.random.Generator) -> Array:
    """The (n, 2) edges of most mutual information (Chow and Liu 1968), given the cluster."""
    from scipy.sparse.csgraph import minimum_spanning_tree

    gains = _Gains(columns)(_imitation(columns, _empty(columns, capacity), rng))
    fits = columns.bits[:, None] + columns.bits <= capacity + ROUNDING
    lengths = np.triu(fits * (1 + gains.max() - gains), 1)
    return np.column_stack(minimum_spanning_tree(lengths).nonzero()).astype(np.int64)


def grow(columns: Columns, forest: Array, capacity: float, rng: np.random.Generator) -> Bags:
    """Add edges to the forest while they gain more than chance would, and bags have room."""
    n, edges, gains_of = len(columns.bits), forest, _Gains(columns)
    bags = Bags(forest, leaves_first(forest, n)[0], columns.bits, capacity)
    freedom = np.outer(columns.n_states - 1, columns.n_states - 1)
    chance = (freedom + np.sqrt(freedom) * np.log(n * n)) / 2
    refusals = np.zeros((n, n), np.int8)
    for _ in range(_MAX_ROUNDS):
        gains = np.triu(gains_of(_imitation(columns, bags, rng)) - chance, 1)
        gains[(refusals >= _TRIES) | bags.members | bags.members.T] = 0
        added = _join_best(bags, gains, refusals)
        if not added:
            break
        edges = np.concatenate([edges, added])
        bags = bags.tidied(edges)
        if refusals.sum() > _MAX_REFUSALS:
            break
    return bags


def leaves_first(forest: Array, n: int) -> tuple[Array, Array]:
    """An order in which each unit comes before its parent, and the parents; -1 for a root."""
    first, second = forest.T.tolist()
    by_degree = eliminate_greedily(first, second, [1.0] * n, [0.0] * n, 0.0, 1.0, np.inf)[0]
    order = np.array(by_degree, np.int64)
    rank, parents = np.argsort(order), np.full(n, -1)
    is_forward = rank[forest[:, 0]] < rank[forest[:, 1]]
    children, above = np.where(is_forward[:, None], forest, forest[:, ::-1]).T
    parents[children] = above
    return order, parents


def _empty(columns: Columns, capacity: float) -> Bags:
    return Bags(np.empty((0, 2), np.int64), np.arange(len(columns.bits)), columns.bits, capacity)


def _join_best(bags: Bags, gains: Array, refusals: Array) -> list[tuple[int, int]]:
    """At most one edge a unit, since each changes what that unit's other pairs would gain."""
    pairs = np.argwhere(gains > 0)
    pairs = pairs[np.argsort(-gains[tuple(pairs.T)], kind="stable")[:_MAX_REFUSALS]]
    added: list[tuple[int, int]] = []
    is_used = [False] * len(gains)
    for first, second in pairs.tolist():
        if added and gains[first, second] < _SHARE * gains[added[0]]:
            break
        if is_used[first] or is_used[second]:
            continue
        if bags.join(first, second):
            added.append((first, second))
            is_used[first] = is_used[second] = True
        else:
            refusals[first, second] += 1
    return added


def _imitation(columns: Columns, bags: Bags, rng: np.random.Generator) -> Array:
    """(columns, rows) states that have the data's counts in every bag, and are otherwise random.

    Each column is dealt out afresh among the rows that agree on the rest of its bag.
    """
    key_type = np.min_scalar_type(round(2**bags.capacity * columns.n_clusters))
    copies = -(-_DRAWN_ROWS // columns.n_rows)
    real, clusters = (
        np.tile(x, copies).astype(key_type) for x in (columns.states, columns.clusters)
    )
    drawn = np.empty_like(real)
    shuffles = [rng.permutation(len(clusters)) for _ in range(_SHUFFLES)]
    for unit in bags.order[::-1].tolist():
        keys = np.stack([clusters, clusters])
        for other in bags.later(unit).tolist():
            keys *= key_type.type(columns.n_states[other])
            keys[0] += real[other]
            keys[1] += drawn[other]
        shuffle = np.roll(shuffles[rng.integers(_SHUFFLES)], rng.integers(len(clusters)))
        sources = shuffle[np.argsort(keys[0][shuffle], kind="stable")]
        drawn[unit][np.argsort(keys[1], kind="stable")] = real[unit][sources]
    return drawn


class _Gains:
    """For each pair, the nats over all rows that matching its counts would gain, at least."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self._real = columns, columns.pair_counts(columns.states) + 0.5

    def __call__(self, drawn: Array) -> Array:
        columns, real = self._columns, self._real
        expected = columns.pair_counts(drawn) * (columns.n_rows / drawn.shape[1]) + 0.5
        terms = real * np.log(real / expected) - real + expected
        firsts = np.cumsum(columns.n_states) - columns.n_states
        return np.add.reduceat(np.add.reduceat(terms, firsts), firsts, axis=1)
