"""The base of the passes that add factors, and the two that add every possible one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, rows_in
from pgmbm.ir.indexing import are_among, distinct, in_cache, runs
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Role, Selection, Units, slot_choices
from pgmbm.passes.base import Pass, check_budget


@dataclass(frozen=True)
class Topology(Pass):
    """A pass that adds factors, with weights drawn from Normal(0, scale) / sigma."""

    scale: float = field(default=0.01, kw_only=True)

    def __post_init__(self) -> None:
        positive("scale", self.scale, or_zero=True)

    def join(self, model: Model, scopes: Array, rng: np.random.Generator) -> Model:
        """Add products over these distinct (n, order) units: one for each choice of slots."""
        return add_products(model, self.initialise(model.units, scopes, rng))

    def initialise(self, units: Units, scopes: Array, rng: np.random.Generator) -> Factors:
        index = _every_slot(units, scopes)
        weights = rng.normal(0.0, self.scale, len(index))
        if (units.sigma != 1).any():
            weights /= units.sigma[units.slot_unit][index].prod(axis=1)
        return Factors(index, weights, np.zeros(len(index), bool))


@dataclass(frozen=True)
class Between(Topology):
    """A pass that joins the units of one selection to those of another."""

    between: tuple[Selection, Selection] = ("visible", "hidden")

    def __post_init__(self) -> None:
        super().__post_init__()
        between: object = self.between
        if isinstance(between, str) or not isinstance(between, Sequence) or len(between) != 2:
            raise InvalidValueError(
                f"between takes two selections of units, such as ['v', 'h'], not {between!r}"
            )
        object.__setattr__(self, "between", tuple(between))

    def sides(self, units: Units) -> tuple[Array, Array]:
        return _select_some(units, self.between[0]), _select_some(units, self.between[1])


@dataclass(frozen=True)
class Layered(Between):
    """A pass that joins a layer of features to a second layer, and perhaps to each other."""

    def layers(self, units: Units, *, needs_second: bool = True) -> tuple[Array, Array]:
        if not needs_second:
            return _select_some(units, self.between[0]), np.empty(0, np.int64)
        first, second = self.sides(units)
        if len(both := np.intersect1d(first, second, assume_unique=True)):
            raise InvalidValueError(
                f"between names two separate layers, but {units.label(both[0])!r} is in both"
            )
        if all((units.role[layer] == Role.INPUT).any() for layer in (first, second)):
            raise InvalidValueError("inputs are never joined, so only one layer may hold any")
        return first, second

    def join_layers(
        self, model: Model, pairs: Array, features: Array, rng: np.random.Generator
    ) -> Model:
        """As `join`, but a feature that is joined to nothing gets its bias too."""
        units = model.units
        biases = Factors.of(units.slots(features[units.role[features] != Role.INPUT])[:, None], 0.0)
        return add_products(model, self.initialise(units, pairs, rng), biases)


def _select_some(units: Units, selection: Selection) -> Array:
    chosen = units.select(selection)
    if len(chosen) == 0:
        raise InvalidValueError(f"{selection!r} selects no unit of the model")
    return chosen


def add_products(model: Model, *groups: Factors) -> Model:
    """Add those products that the model lacks, and zero biases for their modelled units."""
    units = model.units
    is_joined = np.zeros(units.n_slots, bool)
    for group in groups:
        is_joined[group.index] = True
    slots = np.flatnonzero(is_joined & (units.role != Role.INPUT)[units.slot_unit])
    added = [_lacking(model, group) for group in (*groups, Factors.of(slots[:, None], 0.0))]
    products = [*model.products.values(), *added]
    return assemble(units, products, model.table_groups, model.offset, model.notes)


def _lacking(model: Model, group: Factors) -> Factors:
    if group.order not in model.products:
        return group
    return group.take(~rows_in(group.index, model.products[group.order].index))


def _every_slot(units: Units, scopes: Array) -> Array:
    if units.n_slots == len(units):
        return scopes
    count = int(units.width[scopes].prod(axis=1, dtype=float).sum())
    check_budget("joining every state", count, scopes.shape[1], "join fewer categorical units")
    return slot_choices(units, scopes)[0]


@dataclass(frozen=True)
class Dense(Between):
    """Join every unit of one selection to every unit of another, or of the same.

    Parameters
    ----------
    between : pair of selections
        The units to join. A selection is a label, a group's name, a role, or a list of those.
    scale : float
        The standard deviation of the new weights.

    Examples
    --------
    >>> from pgmbm import Model, Unit, passes
    >>> units = {i: Unit(role="visible" if i < 4 else "hidden") for i in range(7)}
    >>> layers = Model.from_terms({}, units=units)
    >>> passes.Dense().apply(layers, rng=0).n_weights
    12
    >>> passes.Dense(("visible", "visible")).apply(layers, rng=0).n_weights
    6
    """

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        blocks = pair_blocks(model.units, *self.sides(model.units))
        count = sum(block.size for block in blocks)
        check_budget("dense", count, 2, "use a sparse topology, such as xbm")
        return self.join(model, pairs_at(blocks, np.arange(count)), generator(rng))


@dataclass(frozen=True)
class AllFactors(Topology):
    """Add every product of some number of units, except the products of inputs alone.

    Parameters
    ----------
    order : int
        The number of units in a product.
    scale : float
        The standard deviation of the new weights.
    units : selection, optional
        Labels, groups or roles. By default, all units.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> model = Model.from_terms(dict.fromkeys("abcd", 0.0))
    >>> passes.AllFactors(3).apply(model, rng=0).n_weights
    4
    """

    order: int
    _: KW_ONLY
    units: Selection | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("order", self.order)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        units = model.units
        chosen = np.arange(len(units)) if self.units is None else _select_some(units, self.units)
        if self.order > len(chosen):
            raise InvalidValueError(
                f"a factor of order {self.order} needs that many units; {len(chosen)} are selected"
            )
        is_input = units.role[chosen] == Role.INPUT
        modelled, inputs = chosen[~is_input], chosen[is_input]
        count = math.comb(len(chosen), self.order) - math.comb(len(inputs), self.order)
        check_budget("all_factors", count, self.order, "lower the order or select fewer units")
        rows = _combinations(len(chosen), self.order, first_below=len(modelled))
        return self.join(model, np.concatenate([modelled, inputs])[rows], generator(rng))


def _combinations(n: int, order: int, first_below: int) -> Array:
    """The ascending rows of `order` integers below n that start below `first_below`."""
    rows = np.arange(min(first_below, n - order + 1))[:, None]
    for column in range(1, order):
        last = rows[:, -1]
        choices = n - order + column - last
        rows = np.column_stack([np.repeat(rows, choices, axis=0), runs(last + 1, choices)])
    return rows


# Numbering the pairs of units that may be joined, so that a few can be drawn from very many.


class Block(NamedTuple):
    """Every pair of a unit from `first` and one from `second`, or of two from `first`."""

    first: Array
    second: Array | None

    @property
    def size(self) -> int:
        n = len(self.first)
        return n * (n - 1) // 2 if self.second is None else n * len(self.second)

    def at(self, ranks: Array) -> Array:
        """The (n, 2) pairs with these numbers."""
        if self.second is None:
            lengths = np.arange(len(self.first) - 1, -1, -1)
            starts = np.cumsum(lengths) - lengths
            row = np.searchsorted(starts, ranks, side="right") - 1
            return np.column_stack([self.first[row], self.first[row + 1 + ranks - starts[row]]])
        pairs = np.empty((len(ranks), 2), self.first.dtype)
        for some in in_cache(len(ranks)):
            row, column = np.divmod(ranks[some], len(self.second))
            pairs[some, 0], pairs[some, 1] = self.first[row], self.second[column]
        return pairs


def pair_blocks(units: Units, left: Array, right: Array) -> list[Block]:
    """Each pair from two selections once, though they overlap; never two inputs."""
    in_left, in_right, is_input = 1, 2, 4
    code = np.where(units.role == Role.INPUT, is_input, 0)
    code[left] |= in_left
    code[right] |= in_right
    return [
        Block(np.flatnonzero(code == a), None if a == b else np.flatnonzero(code == b))
        for a, b in itertools.combinations_with_replacement(np.unique(code).tolist(), 2)
        if ((a & in_left and b & in_right) or (a & in_right and b & in_left))
        and not a & b & is_input
    ]


def pairs_at(blocks: list[Block], ranks: Array) -> Array:
    """The (n, 2) pairs with these ascending numbers."""
    if len(blocks) == 1:
        return blocks[0].at(ranks)
    starts = np.cumsum([0, *(block.size for block in blocks)])
    cuts = np.searchsorted(ranks, starts)
    parts = [block.at(ranks[cuts[i] : cuts[i + 1]] - starts[i]) for i, block in enumerate(blocks)]
    return np.concatenate([np.empty((0, 2), np.int64), *parts])


def draw_ranks(total: int, count: int, rng: np.random.Generator) -> Array:
    """`count` distinct integers below `total`, ascending, in memory proportional to `count`."""
    if total <= 4 * count:
        return np.sort(rng.choice(total, count, replace=False, shuffle=False))
    ranks = distinct(rng.integers(total, size=count))
    while len(ranks) < count:
        drawn = distinct(rng.integers(total, size=count - len(ranks)))
        new = drawn[~are_among(drawn, ranks)]
        ranks = np.insert(ranks, np.searchsorted(ranks, new), new)
    return ranks
