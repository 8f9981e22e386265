"""A thin junction tree learnt from data: a topology whose exact sums are cheap.

It starts from the Chow-Liu tree, and adds edges for as long as a tree decomposition has room.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.ir.adjacency import are_independent
from pgmbm.ir.arguments import Array, Seed, generator, whole
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.factors import Factors, rows_in, table_products
from pgmbm.ir.greedy_order import eliminate_greedily
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.rows import Rows, columns_of
from pgmbm.ir.units import Role, Units
from pgmbm.passes.base import check_budget
from pgmbm.passes.topology import Topology, add_products

#: Every pair of states is counted, in a few dense matrices.
_MAX_STATES = 4096
_MAX_WIDTH = 30


@dataclass(frozen=True)
class Tractable(Topology):
    """Learn from the data a machine whose exact sums are cheap.

    A categorical hidden unit joins every visible unit, which makes a mixture. Each two-state hidden
    unit joins the visible units of one clique.

    Parameters
    ----------
    width : int
        The bound on the elimination width: no table has more than 2^(width + 1) entries.
    scale : float
        The standard deviation of the weights of two-state hidden units.
    triples : int
        The most products of three slots to add, for each visible unit.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> model, rows = Model.from_terms(dict.fromkeys("abc", 0.0)), [[0, 0, 1], [1, 1, 0]] * 10
    >>> passes.Tractable(width=1).apply(model, data=rows, rng=0).n_weights  # a tree
    2
    """

    width: int = 8
    _: KW_ONLY
    triples: int = 4
    scale: float = field(default=0.1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("triples", self.triples, minimum=0)
        if whole("width", self.width) > _MAX_WIDTH:
            raise InvalidValueError(
                f"width must be at most {_MAX_WIDTH}, not {self.width}: each 1 doubles every sum"
            )

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        units, rng = model.units, generator(rng)
        visible, hub, local = _parts(model)
        capacity = self._capacity(units, visible, hub, local)
        columns = Columns.of(units.take(visible), _visible_rows(units, data), rng)
        if len(hub):
            columns = columns.clustered(int(units.n_states[hub[0]]), rng)
        forest = _spanning_forest(columns, capacity, rng)
        bags = grow(columns, forest, capacity, rng)
        own = units.width[visible]
        others = bags.members @ own - own + units.width[hub].sum()
        check_budget("tractable", int(own @ others**2 // 2), 3, "lower its width")

        # Joining every pair in a bag makes the graph chordal, so exact sums find the best order.
        pairs = visible[np.argwhere(bags.members & ~np.eye(len(visible), dtype=bool))]
        spokes = np.column_stack([np.repeat(hub, len(visible)), np.tile(visible, len(hub))])
        at_zero = replace(self, scale=0.0).initialise(units, np.concatenate([pairs, spokes]), rng)
        parents = _leaves_first(forest, len(visible))[1]
        groups = [
            at_zero,
            self._triples(units, visible, hub, columns, bags),
            *_tree_products(units, visible, hub, columns, parents),
            self.initialise(units, _attachments(visible, local, bags, rng), rng),
        ]
        return _with_new(model, assemble(units, groups))

    def _capacity(self, units: Units, visible: Array, hub: Array, local: Array) -> float:
        """The bits that a clique's visible units may have."""
        bits = np.log2(units.n_states.clip(2))
        together = [visible[bits[visible].argmax()], *hub, *local[:1]]
        needed = int(np.ceil(bits[together].sum() - 1 - ROUNDING))
        if self.width < needed:
            named = " with ".join(repr(units.label(unit)) for unit in together)
            raise InvalidValueError(
                f"width {self.width} has no room for the states of {named}; that takes {needed}"
            )
        return float(self.width + 1 - bits[hub].sum())

    def _triples(
        self, units: Units, visible: Array, hub: Array, columns: Columns, bags: Bags
    ) -> Factors:
        """The best of those within a clique that pass the Bayesian information criterion."""
        values = np.zeros((len(units), columns.n_rows), np.min_scalar_type(units.n_states.max()))
        values[visible], values[hub] = columns.states, columns.clusters
        owners = units.slot_unit
        is_on = values[owners] == units.slot_state[:, None]
        found = [(np.empty((0, 3), np.int64), np.empty(0))]
        for column, unit in enumerate(visible if self.triples else ()):
            others = units.slots(np.concatenate([visible[bags.later(column)], hub]))
            found.append(_interacting(is_on, units.slots(unit[None]), others, owners))
        index, gains = map(np.concatenate, zip(*found, strict=True))
        best = np.argsort(-gains, kind="stable")[: self.triples * len(visible)]
        return Factors.of(index[best[gains[best] > np.log(columns.n_rows + 1) / 2]], 0.0)


def _parts(model: Model) -> tuple[Array, Array, Array]:
    """The visible units, the hub (the categorical hidden unit, if any), and the other hidden."""
    units = model.units
    if len(units.gaussians):
        raise InvalidValueError(
            f"tractable takes discrete units, and {units.label(units.gaussians[0])!r} is Gaussian"
        )
    if model.factor_groups and not are_independent(model, units.role != Role.INPUT):
        raise InvalidValueError(
            "tractable can bound the width only of units that nothing joins yet; put it first"
        )
    visible = np.flatnonzero(units.role == Role.VISIBLE)
    if not len(visible):
        raise InvalidValueError("tractable needs visible units")
    is_hub = units.is_one_hot[units.hidden]
    if (count := max(units.n_states[visible].sum(), units.n_states.max())) > _MAX_STATES:
        raise BudgetError(
            f"tractable counts pairs of states, and {count:,} states are over its limit of "
            f"{_MAX_STATES:,}; model fewer columns or categories"
        )
    if is_hub.sum() > 1:
        raise InvalidValueError(
            f"tractable takes one categorical hidden unit, not {is_hub.sum()}; give it more states"
        )
    return visible, units.hidden[is_hub], units.hidden[~is_hub]


def _visible_rows(units: Units, data: Any) -> Rows:
    if data is None:
        raise InvalidValueError("tractable learns from rows: give data, or data.train in a spec")
    rows = streamed_rows(units, data, fractions=True, missing=True)
    if not len(rows):
        raise InvalidValueError("the data has no rows")
    return columns_of(rows, units.role[units.observed] == Role.VISIBLE)


def _attachments(visible: Array, local: Array, bags: Bags, rng: np.random.Generator) -> Array:
    """(n, 2) pairs that join each local unit to as much of one bag as leaves room for it."""
    pairs = [np.empty((0, 2), np.int64)]
    for unit, bag in zip(local, _in_turn(bags, rng), strict=False):
        members = np.append(bag, rng.permutation(bags.later(bag)))
        members = members[np.cumsum(bags.bits[members]) <= bags.capacity - 1 + ROUNDING]
        pairs.append(np.column_stack([visible[members], np.full(len(members), unit)]))
    return np.concatenate(pairs)


def _in_turn(bags: Bags, rng: np.random.Generator) -> Iterator[int]:
    """All bags, in a random order that favours the large ones, over and over."""
    while True:
        yield from np.argsort(rng.gumbel(size=len(bags.sizes)) + bags.sizes)[::-1].tolist()


def _with_new(model: Model, new: Model) -> Model:
    """Add the new products. A bias that is still 0 and not frozen takes its initial value."""
    if 1 in model.products:
        biases = model.products[1]
        is_kept = biases.frozen | (biases.weights != 0) | ~rows_in(biases.index, new.factors(1)[0])
        products = [biases.take(is_kept), *(g for o, g in model.products.items() if o > 1)]
        model = assemble(model.units, products, model.table_groups, model.offset, model.notes)
    return add_products(model, *new.products.values())


# Growing a graph of bounded width, by the pairs that it explains worst.
#
# The graph's cliques define a model: the one that has the data's marginal on each of them. Each
# round draws rows from that model, and joins the pairs whose counts differ most from the data's.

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


def _spanning_forest(columns: Columns, capacity: float, rng: np.random.Generator) -> Array:
    """The (n, 2) edges of most mutual information (Chow and Liu 1968), given the cluster."""
    from scipy.sparse.csgraph import minimum_spanning_tree

    gains = _Gains(columns)(_imitation(columns, _empty(columns, capacity), rng))
    fits = columns.bits[:, None] + columns.bits <= capacity + ROUNDING
    lengths = np.triu(fits * (1 + gains.max() - gains), 1)
    return np.column_stack(minimum_spanning_tree(lengths).nonzero()).astype(np.int64)


def grow(columns: Columns, forest: Array, capacity: float, rng: np.random.Generator) -> Bags:
    """Add edges to the forest while they gain more than chance would, and bags have room."""
    n, edges, gains_of = len(columns.bits), forest, _Gains(columns)
    bags = Bags(forest, _leaves_first(forest, n)[0], columns.bits, capacity)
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


def _leaves_first(forest: Array, n: int) -> tuple[Array, Array]:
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


# Initial weights: a tree in each cluster, which has its best weights in closed form.

#: Pseudo-counts: added to every count, and drawing a cluster's table towards that of all rows.
_PSEUDO_COUNT, _POOLING = 0.3, 10.0


def _tree_products(
    units: Units, visible: Array, hub: Array, columns: Columns, parents: Array
) -> Iterator[Factors]:
    """The products of p(hub) prod_i p(column i | its parent, hub). `hub` lists one unit or none."""
    n_clusters = columns.n_clusters
    for child, parent in enumerate(parents.tolist()):
        scope = [parent, child] if parent >= 0 else [child]
        shape = (n_clusters, *columns.n_states[scope])
        cells = np.ravel_multi_index((columns.clusters, *columns.states[scope]), shape)
        counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        pooled = _conditional(counts.sum(axis=0, keepdims=True) + _PSEUDO_COUNT)
        yield from table_products(units, Factors.of(visible[None, scope], np.log(pooled)))
        if len(hub):
            own = _conditional(counts + _POOLING * pooled)
            yield from _in_each_state(units, hub, visible[scope], np.log(own / pooled))
    if len(hub):
        sizes = np.bincount(columns.clusters, minlength=n_clusters) + 1
        yield from table_products(units, Factors.of(hub[None], np.log(sizes)[None]))


def _conditional(counts: Array) -> Array:
    return counts / counts.sum(axis=-1, keepdims=True)


def _in_each_state(units: Units, hub: Array, scope: Array, tables: Array) -> Iterator[Factors]:
    """Products that are table s over `scope` while the categorical hub is in state s."""
    for part in table_products(units, Factors.of(np.tile(scope, (len(tables), 1)), tables)):
        slots = np.repeat(units.slots(hub), len(part) // len(tables))
        yield part.with_index(np.column_stack([part.index, slots]))


# The products of three slots that pairs cannot stand in for.

_FITTING_STEPS = 20


def _interacting(is_on: Array, own: Array, others: Array, owners: Array) -> tuple[Array, Array]:
    """The (n, 3) triples of an `own` slot and two `others`, and the nats that each would gain.

    `is_on` is (slots, rows), and `owners` gives each slot's unit.
    """
    first, second = np.nonzero(owners[others][:, None] < owners[others])
    values = is_on[others].astype(np.float32)

    def tables(rows: Array) -> Array:
        both = rows @ rows.T
        ab, a, b = both[first, second], both[first, first], both[second, second]
        return np.array([[rows.shape[1] - a - b + ab, b - ab], [a - ab, ab]])

    on = np.stack([tables(values[:, is_on[slot]]) for slot in own], axis=2)
    counts = np.stack([tables(values)[:, :, None] - on, on]).reshape(2, 2, 2, -1)
    pairs = np.tile(others[np.column_stack([first, second])], (len(own), 1))
    return np.column_stack([np.repeat(own, len(first)), pairs]), _gains(counts.astype(float))


def _gains(counts: Array) -> Array:
    """The log-likelihood ratio of each (2, 2, 2) table against its best fit by pairs alone."""
    from scipy.special import rel_entr

    fitted, margins = np.ones(counts.shape), [counts.sum(axis, keepdims=True) for axis in range(3)]
    for _ in range(_FITTING_STEPS):
        for axis, margin in enumerate(margins):
            fitted *= margin / fitted.sum(axis, keepdims=True).clip(min=1e-300)
    return rel_entr(counts, fitted).sum(axis=(0, 1, 2))


ROUNDING = 1e-9


class Bags:
    """The cliques that summing out units in `order` makes of a graph.

    Bag u is unit u and its neighbours at that time. Unit u has 2^bits[u] states, and no bag may
    have more than 2^capacity.
    """

    def __init__(self, edges: Array, order: Array, bits: Array, capacity: float) -> None:
        n = len(bits)
        self.order, self.bits, self.capacity = order, bits, capacity
        self.rank = np.argsort(order)
        self.members = np.eye(n, dtype=bool)
        is_forward = self.rank[edges[:, 0]] < self.rank[edges[:, 1]]
        self.members[tuple(np.where(is_forward[:, None], edges, edges[:, ::-1]).T)] = True
        self.parents = np.full(n, order[-1])
        for unit in order[:-1].tolist():
            later = self.later(unit)
            # Separate components hang from the last bag, so that a path joins any two bags.
            if len(later):
                self.parents[unit] = later[self.rank[later].argmin()]
                self.members[self.parents[unit], later] = True
        self.sizes = self.members @ bits

    def later(self, unit: int) -> Array:
        """The rest of the unit's bag."""
        members = np.flatnonzero(self.members[unit])
        return members[members != unit]

    def join(self, first: int, second: int) -> bool:
        """Carry one unit along the tree to the nearest bag of the other, if there is room."""
        path = self._path(first, second)
        start = np.count_nonzero(self.members[path, first])
        stop = len(path) - np.count_nonzero(self.members[path, second])
        if start > stop:
            return True
        options = (first, path[start : stop + 1]), (second, path[start - 1 : stop])
        fullest = [self.sizes[bags].max() + self.bits[unit] for unit, bags in options]
        if min(fullest) > self.capacity + ROUNDING:
            return False
        unit, bags = options[int(fullest[1] < fullest[0])]
        self.members[bags, unit] = True
        self.sizes[bags] += self.bits[unit]
        return True

    def tidied(self, edges: Array) -> Bags:
        """Bags for these edges, which must lie in the present ones, and no larger in total."""
        # Summing each unit out at the last bag that holds it makes no clique outside a bag.
        last = np.where(self.members, self.rank[:, None], -1).max(axis=0)
        kept = Bags(edges, np.argsort(last, kind="stable"), self.bits, self.capacity)
        (first, second), bits = edges.T.tolist(), self.bits.tolist()
        by_fill, work, *_ = eliminate_greedily(
            first, second, bits, [0.0] * len(bits), 1.0, 0.01, self.capacity + ROUNDING
        )
        if len(by_fill) < len(bits) or work >= np.exp2(kept.sizes).sum():
            return kept
        return Bags(edges, np.array(by_fill), self.bits, self.capacity)

    def _path(self, first: int, second: int) -> Array:
        up, down, rank = [first], [second], self.rank
        while up[-1] != down[-1]:
            lower = up if rank[up[-1]] < rank[down[-1]] else down
            lower.append(self.parents[lower[-1]])
        return np.array(up + down[-2::-1])


# The data that a topology is learnt from: complete columns of state numbers, in clusters.

#: More rows than this are sampled from.
_MAX_ROWS = 16_000
_CLUSTERING_STEPS = 30


@dataclass(frozen=True)
class Columns:
    #: (columns, rows) state numbers.
    states: Array
    n_states: Array
    #: The state of the hub in each row; 0 without one.
    clusters: Array
    n_clusters: int = 1

    @classmethod
    def of(cls, units: Units, data: Rows, rng: np.random.Generator) -> Columns:
        """A fraction is rounded at random, and a missing value is drawn from its column."""
        rows = data[np.sort(rng.choice(len(data), min(len(data), _MAX_ROWS), replace=False))]
        states = np.empty(rows.shape[::-1], np.min_scalar_type(units.n_states.max()))
        for column, is_spin in enumerate(units.is_spin):
            values = rows[:, column].astype(np.float64)
            is_missing = np.isnan(values)
            known = values[~is_missing] if not is_missing.all() else np.zeros(1)
            values[is_missing] = rng.choice(known, is_missing.sum())
            values = (values + 1) / 2 if is_spin else values
            states[column] = np.floor(values) + (rng.random(len(values)) < values % 1)
        return cls(states, units.n_states, np.zeros(len(rows), np.int64))

    @property
    def n_rows(self) -> int:
        return self.states.shape[1]

    @property
    def bits(self) -> Array:
        return np.log2(self.n_states.clip(2))

    @cached_property
    def _listed(self) -> tuple[Array, Array]:
        """The column and the number of every state, column by column."""
        column = np.repeat(np.arange(len(self.n_states)), self.n_states)
        return column, np.arange(len(column)) - (np.cumsum(self.n_states) - self.n_states)[column]

    def pair_counts(self, states: Array) -> Array:
        """How often each two states occur together in these (columns, rows)."""
        from scipy.sparse import csr_array

        # Counts with state 0 follow from the others, which saves 3/4 of the product for bits.
        column, state = self._listed
        counted = np.flatnonzero(state)
        indicators = np.ones((len(counted) + 1, states.shape[1]), np.float32)
        indicators[:-1] = states[column[counted]] == state[counted, None].astype(states.dtype)
        zeros, places = np.flatnonzero(state == 0), np.arange(len(counted))
        signs = np.repeat([1, -1, 1], [len(counted), len(counted), len(zeros)])
        rows = np.concatenate([counted, zeros[column[counted]], zeros])
        sources = np.concatenate([places, places, np.full(len(zeros), len(counted))])
        to_all = csr_array((signs.astype(np.float32), (rows, sources)))
        return to_all @ (to_all @ (indicators @ indicators.T)).T

    def clustered(self, n_clusters: int, rng: np.random.Generator) -> Columns:
        """Split the rows by a mixture of independent columns, fitted by EM."""
        column, state = self._listed
        indicators = (self.states[column] == state[:, None]).astype(np.float32)
        prior = (indicators.sum(axis=1, keepdims=True) + 1) / (self.n_rows + 2)
        posterior = rng.dirichlet(np.ones(n_clusters), self.n_rows).astype(np.float32)
        for _ in range(_CLUSTERING_STEPS):
            sizes = posterior.sum(axis=0) + 1
            logs = indicators.T @ np.log((indicators @ posterior + prior) / sizes) + np.log(sizes)
            # The floor keeps subnormal numbers, which are slow, out of the matrix product.
            posterior = np.exp((logs - logs.max(axis=1, keepdims=True)).clip(min=-30))
            posterior /= posterior.sum(axis=1, keepdims=True)
        clusters = (np.log(posterior) + rng.gumbel(size=posterior.shape)).argmax(axis=1)
        return replace(self, clusters=clusters, n_clusters=n_clusters)
