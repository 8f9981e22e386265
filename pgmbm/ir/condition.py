"""Fixing units at given values, and changing the temperature."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, canonical, equal_rows
from pgmbm.ir.model import Model, Notes, assemble
from pgmbm.ir.terms import table_scopes
from pgmbm.ir.units import Units


class ImpossibleEvidenceError(InvalidValueError):
    """No state that agrees with the evidence has a weight above zero."""


def condition(model: Model, fixed: Array, values: Array) -> Model:
    """The model over the other units, whose energy is the original's with `fixed` at `values`."""
    if len(fixed) == 0:
        return model
    units = model.units
    is_free = np.ones(len(units), bool)
    is_free[fixed] = False
    state = np.zeros(len(units))
    state[fixed] = values
    slot_is_free = is_free[units.slot_unit]
    multiplier = np.where(slot_is_free, 1.0, units.slot_values(state[None])[0])
    new_slot = np.cumsum(slot_is_free) - 1

    products = [
        reduced.with_index(new_slot[reduced.index])
        for group in model.products.values()
        for reduced in group.with_weights(
            group.weights * multiplier[group.index].prod(axis=1)
        ).keeping(slot_is_free[group.index])
    ]
    new_unit = np.cumsum(is_free) - 1
    tables = [
        reduced.with_index(new_unit[reduced.index])
        for group in model.table_groups
        for reduced in _slice_tables(units, group, is_free, units.state_numbers(state))
    ]
    free = units.take(is_free)
    # Tables that now share a scope may together forbid all that each allows.
    for group in canonical(free, (), tables)[2]:
        _require_an_entry(free, group.index, group.weights)
    offset = model.offset - ((state / units.sigma)[units.gaussians] ** 2).sum() / 2
    linear = model.linear
    if len(linear):
        stays = slot_is_free[linear.slot]
        given = linear.total(~stays * linear.coefficient * multiplier[linear.slot])
        entries = linear.row[stays], new_slot[linear.slot[stays]], linear.coefficient[stays]
        linear = linear.with_entries(*entries, given)
        linear.require_possible(free, ImpossibleEvidenceError, "the evidence is impossible: ")
    return assemble(free, products, tables, offset, kept_notes(model, is_free), linear)


def kept_notes(model: Model, is_kept: Array) -> Notes:
    """The model's notes once only the units under this mask remain."""
    return model.notes.by_slot(lambda known: known[is_kept[model.units.slot_unit]])


def _slice_tables(
    units: Units, group: Factors, is_free: Array, numbers: Array
) -> Iterator[Factors]:
    for free_axes, is_alike in equal_rows(is_free[group.index].astype(np.int64)):
        alike, keep = group.take(is_alike), free_axes > 0
        entries = [
            slice(None) if free else numbers[column]
            for free, column in zip(keep, alike.index.T, strict=True)
        ]
        weights = alike.weights[np.arange(len(alike)), *entries]
        _require_an_entry(units, alike.index, weights)
        yield Factors(alike.index[:, keep], weights, alike.frozen)


def _require_an_entry(units: Units, index: Array, weights: Array) -> None:
    if (forbidden := (weights.reshape(len(index), -1) == -np.inf).all(axis=1)).any():
        scope = table_scopes(units, index[forbidden])[0]
        raise ImpossibleEvidenceError(
            f"the evidence is impossible: the table over {scope} forbids it"
        )


def at_temperature(model: Model, temperature: float) -> Model:
    """The model whose energy is E / T, so that its T = 1 is the original's T."""
    if temperature == 1:
        return model
    units = model.units
    sigma = np.where(units.is_real, units.sigma * temperature**0.5, units.sigma)
    return Model(
        units.with_columns(sigma=sigma),
        model.offset / temperature,
        {order: g.with_weights(g.weights / temperature) for order, g in model.products.items()},
        tuple(g.with_weights(g.weights / temperature) for g in model.table_groups),
        model.notes,
        replace(model.linear, penalty=model.linear.penalty / temperature),
    )
