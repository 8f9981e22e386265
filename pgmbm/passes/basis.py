"""Passes that write the same energy in other terms: spins or bits, products or tables."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pgmbm.ir.arguments import Array, Seed
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, products_table, rows_in, table_products
from pgmbm.ir.model import Model, Notes, assemble
from pgmbm.ir.terms import table_scopes
from pgmbm.ir.unit_types import Binary, Spin, UnitType
from pgmbm.ir.units import Selection
from pgmbm.passes.base import Pass, Preserves, check_budget


@dataclass(frozen=True)
class ToSpin(Pass):
    """Turn bits into spins, by x = (1 + s) / 2. Every state keeps its energy.

    Parameters
    ----------
    units : selection, optional
        Labels, groups or roles. By default, all bits.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> passes.ToSpin().apply(Model.from_terms({("a", "b"): 4.0})).terms()
    {(): 1.0, ('a',): 1.0, ('b',): 1.0, ('a', 'b'): 1.0}
    """

    units: Selection | None = None
    preserves: ClassVar[Preserves] = Preserves.DISTRIBUTION

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        return _recode(model, self.units, Spin())


@dataclass(frozen=True)
class ToBinary(Pass):
    """Turn spins into bits, by s = 2 x - 1. Every state keeps its energy.

    Parameters
    ----------
    units : selection, optional
        Labels, groups or roles. By default, all spins.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> passes.ToBinary().apply(Model.from_terms({"s": 1.0}, unit_type="spin")).terms()
    {(): -1.0, ('s',): 2.0}
    """

    units: Selection | None = None
    preserves: ClassVar[Preserves] = Preserves.DISTRIBUTION

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        return _recode(model, self.units, Binary())


@dataclass(frozen=True)
class ToTables(Pass):
    """Turn products into log-tables. Those that hold a Gaussian unit stay products.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> passes.ToTables().apply(Model.from_terms({("a", "b"): 2.0})).tables["a", "b"].tolist()
    [[0.0, 0.0], [0.0, 2.0]]
    """

    preserves: ClassVar[Preserves] = Preserves.DISTRIBUTION

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        units = model.units
        products, discrete, count = [], [], 0
        for group in model.products.values():
            shapes = units.n_states[units.slot_unit[group.index]]
            is_discrete = shapes.min(axis=1) > 0
            products.append(group.take(~is_discrete))
            discrete.append(group.take(is_discrete))
            count += _sum_of_powers(np.log2(shapes[is_discrete]).sum(axis=1))
        check_budget("to_tables", count, 0, "a table doubles with each unit, so keep the products")
        tables = [t for group in filter(len, discrete) for t in products_table(units, group)]
        return assemble(units, products, [*model.table_groups, *tables], model.offset, model.notes)


@dataclass(frozen=True)
class ToProducts(Pass):
    """Turn log-tables into products. A table that holds -inf is refused.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> model = Model.from_terms({}, tables={("a", "b"): [[0, 1], [1, 0]]})
    >>> passes.ToProducts().apply(model).terms()
    {('a',): 1.0, ('b',): 1.0, ('a', 'b'): -2.0}
    """

    preserves: ClassVar[Preserves] = Preserves.DISTRIBUTION

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        groups = model.table_groups
        widest = max((group.order for group in groups), default=0)
        check_budget("to_products", sum(g.weights.size for g in groups), widest, "keep the tables")
        own, spilled = list(model.products.values()), list[Factors]()
        for group in groups:
            _refuse_constraints(model, group)
            for part in table_products(model.units, group):
                (own if part.order == group.order else spilled).append(part)
        return _with_products(replace(model, table_groups=()), own, spilled)


def _refuse_constraints(model: Model, group: Factors) -> None:
    is_hard = (group.weights == -np.inf).reshape(len(group), -1).any(axis=1)
    if is_hard.any():
        scope = table_scopes(model.units, group.index[is_hard][:1])[0]
        raise InvalidValueError(
            f"the table over {scope} holds -inf, a hard constraint, which no finite products "
            f"can express; keep the table, or put a finite penalty in its place"
        )


def _sum_of_powers(exponents: Array) -> int:
    """The sum of 2^exponents, however large."""
    shift = max(0, math.ceil(exponents.max(initial=0)) - 60)
    return round(float(np.exp2(exponents - shift).sum())) << shift


def _recode(model: Model, selection: Selection | None, target: UnitType) -> Model:
    units = model.units
    is_changed = units.is_two_state & (units.low != target.low)
    if selection is not None:
        chosen = units.select(selection)
        if not units.is_two_state[chosen].any():
            raise InvalidValueError(f"{selection!r} selects no binary or spin unit")
        is_changed &= np.bincount(chosen, minlength=len(units)) > 0
    slots = is_changed[units.slot_unit]
    groups = model.products.values()
    count = sum(_sum_of_powers(slots[group.index].sum(axis=1)) for group in groups)
    check_budget(
        f"to_{target.name}",
        count,
        max(model.products, default=0),
        "a product of m converted units becomes 2^m, so convert fewer",
    )
    own, spilled = list[Factors](), list[Factors]()
    for group in groups:
        for part in _expand(group, slots[group.index], target):
            (own if part.order == group.order else spilled).append(part)
    recoded = units.with_columns(
        kind=np.where(is_changed, target.code, units.kind).astype(np.uint8)
    )
    notes = _recode_rates(model.notes, slots, target)
    return _with_products(replace(model, units=recoded, notes=notes), own, spilled)


def _expand(group: Factors, is_changed: Array, target: UnitType) -> Iterator[Factors]:
    """Multiply out (s + 1) / 2 or 2 x - 1 for each entry under the (n, order) mask."""
    source, weights = np.arange(len(group)), group.weights.copy()
    keep = np.ones(group.index.shape, bool)
    for column in range(group.order):
        rows = np.flatnonzero(is_changed[source, column])
        old = weights[rows]
        weights[rows], constant = (old / 2, old / 2) if target.low else (old * 2, -old)
        without = keep[rows]
        without[:, column] = False
        source = np.concatenate([source, source[rows]])
        weights = np.concatenate([weights, constant])
        keep = np.concatenate([keep, without])
    return group.take(source).with_weights(weights).keeping(keep)


def _recode_rates(notes: Notes, slots: Array, target: UnitType) -> Notes:
    scale, shift = (2.0, -1.0) if target.low else (0.5, 0.5)
    notes = notes.by_slot(np.array)
    if notes.base_rates is not None:
        notes.base_rates[slots] = notes.base_rates[slots] * (scale, scale**2) + (shift, 0)
    if notes.modes is not None:
        notes.modes[slots] = notes.modes[slots] * scale + shift
    return notes


def _with_products(model: Model, own: list[Factors], spilled: list[Factors]) -> Model:
    """The model with these products instead. `spilled` are lower-order parts of its factors.

    A factor keeps its own frozen flag, so that a frozen coupling does not freeze the biases it
    spills into. A factor that is new is frozen only if all its parts are.
    """
    merged = assemble(model.units, own + spilled, model.table_groups, model.offset, model.notes)
    if not any(part.frozen.any() for part in spilled):
        return merged

    def among(group: Factors, parts: list[Factors], frozen: bool) -> Array:
        rows = [part.index[part.frozen == frozen] for part in parts if part.order == group.order]
        return rows_in(group.index, np.concatenate([group.index[:0], *rows]))

    products = {
        order: replace(g, frozen=among(g, own, True) | ~among(g, own + spilled, False))
        for order, g in merged.products.items()
    }
    return replace(merged, products=products)


def with_cheapest_factors(model: Model) -> Model:
    """Turn full tables into products. Kernels skip zeros, so clauses are cheaper as they are."""
    if not model.table_groups:
        return model
    products, tables = list(model.products.values()), list[Factors]()
    for group in model.table_groups:
        entries = group.weights.reshape(len(group), -1)
        is_full = 2 * np.count_nonzero(entries, axis=1) > entries.shape[1]
        expands = is_full & np.isfinite(entries).all(axis=1)
        tables.append(group.take(~expands))
        if expands.any():
            products += table_products(model.units, group.take(expands))
    products = [group.take(group.weights != 0) for group in products]
    return assemble(model.units, products, tables, model.offset, model.notes, model.linear)
