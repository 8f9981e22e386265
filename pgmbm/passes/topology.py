"""What the passes that add factors share: choosing units, and initialising new weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pgmbm.ir.arguments import Array, positive
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, rows_in
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.slots import slot_choices
from pgmbm.ir.units import Role, Selection, Units
from pgmbm.passes.base import Pass
from pgmbm.passes.budget import check_budget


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
        return select_some(units, self.between[0]), select_some(units, self.between[1])


@dataclass(frozen=True)
class Layered(Between):
    """A pass that joins a layer of features to a second layer, and perhaps to each other."""

    def layers(self, units: Units, *, needs_second: bool = True) -> tuple[Array, Array]:
        if not needs_second:
            return select_some(units, self.between[0]), np.empty(0, np.int64)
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


def select_some(units: Units, selection: Selection) -> Array:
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
