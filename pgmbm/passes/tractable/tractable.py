"""The pass itself: which units play which part, and the factors that join them."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from pgmbm.ir.adjacency import are_independent
from pgmbm.ir.arguments import Array, Seed, generator, whole
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.factors import Factors, rows_in
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.rows import Rows, columns_of
from pgmbm.ir.units import Role, Units
from pgmbm.passes.budget import check_budget
from pgmbm.passes.topology import Topology, add_products
from pgmbm.passes.tractable.bags import ROUNDING, Bags
from pgmbm.passes.tractable.columns import Columns
from pgmbm.passes.tractable.growth import grow, leaves_first, spanning_forest
from pgmbm.passes.tractable.start import tree_products
from pgmbm.passes.tractable.triples import interacting

#: Every pair of states is counted, in a few dense matrices.
_MAX_STATES = 4096
_MAX_WIDTH = 30


@dataclass(frozen=True)
class Tractable(Topology):
    """Learn from the data a machine that can be summed exactly, with tables of 2^(width + 1).

    A categorical hidden unit joins every visible unit, which makes a mixture. Each two-state
    hidden unit joins the visible units of one clique. `triples` is the most products of three
    slots to add, for each visible unit. See docs/tractable.md.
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
        forest = spanning_forest(columns, capacity, rng)
        bags = grow(columns, forest, capacity, rng)
        own = units.width[visible]
        others = bags.members @ own - own + units.width[hub].sum()
        check_budget("tractable", int(own @ others**2 // 2), 3, "lower its width")

        # Every pair in a bag is joined. That makes the graph chordal, so its best order is plain.
        pairs = visible[np.argwhere(bags.members & ~np.eye(len(visible), dtype=bool))]
        spokes = np.column_stack([np.repeat(hub, len(visible)), np.tile(visible, len(hub))])
        at_zero = replace(self, scale=0.0).initialise(units, np.concatenate([pairs, spokes]), rng)
        parents = leaves_first(forest, len(visible))[1]
        groups = [
            at_zero,
            self._triples(units, visible, hub, columns, bags),
            *tree_products(units, visible, hub, columns, parents),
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
        state = np.arange(units.n_slots) - units.first_slot[owners]
        is_on = values[owners] == np.where(units.is_one_hot[owners], state, 1)[:, None]
        found = [(np.empty((0, 3), np.int64), np.empty(0))]
        for column, unit in enumerate(visible if self.triples else ()):
            others = units.slots(np.concatenate([visible[bags.later(column)], hub]))
            found.append(interacting(is_on, units.slots(unit[None]), others, owners))
        index, gains = map(np.concatenate, zip(*found, strict=True))
        best = np.argsort(-gains, kind="stable")[: self.triples * len(visible)]
        return Factors.of(index[best[gains[best] > np.log(columns.n_rows + 1) / 2]], 0.0)


def _parts(model: Model) -> tuple[Array, Array, Array]:
    """The visible units, the hub if there is one, and the other hidden units."""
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
