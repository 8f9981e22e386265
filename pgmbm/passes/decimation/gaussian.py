"""Integrating or maximising out Gaussian units.

A unit with field h leaves sigma^2 h^2 / 2 + (T / 2) ln(2 pi sigma^2 T), and is then normal about
sigma^2 h with variance sigma^2 T. A temperature of 0 stands for maximising. h is a sum of
products, so h^2 is too; the square of a Gaussian neighbour in it widens that neighbour's sigma.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.factors import Factors
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.symbols import as_weights, exact, symbol_names
from pgmbm.ir.units import Role, Units
from pgmbm.passes.decimation.closed_forms import ENTRIES_PER_PART
from pgmbm.passes.decimation.links import Links, pairs_within
from pgmbm.passes.decimation.reduction import NotDecimatableError, Reduction


class Fields(NamedTuple):
    """The terms of the fields on some units, sorted by unit. `slots` is padded with -1."""

    unit: Array
    slots: Array
    weights: Array


def remove_gaussians(
    reduction: Reduction, pending: Array, temperature: Any, max_order: int | None, budget: int
) -> None:
    """Remove the Gaussian units under the mask `pending`, those with few neighbours first."""
    while (pending := pending & reduction.is_kept).any():
        links = Links.around(pending, reduction.scopes())
        limit = max(2, 2 * links.degree[pending].min())
        eligible = pending & ((links.degree <= limit) | (links.total(pending) == 0))
        chosen = links.independent(eligible, links.degree)
        units = reduction.units
        fields = _fields(units, chosen, reduction.remove(chosen)[0])
        _check_budget(units, fields, budget)
        is_square = _widen_neighbours(reduction, fields)
        reduction.add(_squared(units, fields, is_square, max_order))
        reduction.merge()
        reduction.offset += _log_normaliser(units.sigma[chosen], temperature)
        reduction.steps.append(partial(_draw, units, chosen, fields, temperature))


def _fields(units: Units, chosen: Array, products: list[Factors]) -> Fields:
    width = max((group.order for group in products), default=1) - 1
    parts = [(np.empty(0, np.int64), np.empty((0, width), np.int64), np.empty(0))]
    for group in products:
        group = group.take(group.weights != 0)
        owners = units.slot_unit[group.index]
        is_own = np.isin(owners, chosen)
        others = np.full((len(group), width), -1)
        others[:, : group.order - 1] = group.index[~is_own].reshape(len(group), group.order - 1)
        parts.append((owners[is_own], others, group.weights))
    unit, slots, weights = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(unit, kind="stable")
    return Fields(unit[order], slots[order], weights[order])


def _check_budget(units: Units, fields: Fields, budget: int) -> None:
    counts = np.bincount(fields.unit).astype(float)
    entries = (counts**2).sum() * (fields.slots.shape[1] + 1)
    if entries * (ENTRIES_PER_PART if fields.weights.dtype == object else 1) > budget:
        raise BudgetError(
            f"removing {units.label(int(counts.argmax()))!r}, which is in {counts.max():,.0f} "
            f"factors, and the units like it joins {(counts**2).sum() / 2:.3g} pairs of factors, "
            f"too many for max_entries={budget:,}; remove fewer units, or raise max_entries"
        )


def _widen_neighbours(reduction: Reduction, fields: Fields) -> Array:
    """Move squares of Gaussian neighbours into their sigmas. Returns which terms held one."""
    units = reduction.units
    is_member, owners = fields.slots >= 0, units.slot_unit[fields.slots]
    rows, columns = np.nonzero(is_member & units.is_real[owners])
    unit, neighbour = fields.unit[rows], units.slot_unit[fields.slots[rows, columns]]
    _, pair, count = np.unique(
        unit * len(units) + neighbour, return_inverse=True, return_counts=True
    )
    # Spins square to 1, so they alone may gate a coupling, and only one way.
    is_gated = ((is_member & ~units.is_spin[owners])[rows].sum(axis=1) > 1) | (count[pair] > 1)
    weights = fields.weights[rows]
    is_symbolic = np.zeros(len(rows), bool)
    if weights.dtype == object:
        is_symbolic[:] = [bool(symbol_names([weight])) for weight in weights[:, None]]
    for faulty, reason in (
        (units.role[neighbour] == Role.INPUT, "the square of the input {!r}"),
        (is_gated, "a variance of {!r} that depends on other units"),
        (is_symbolic, "a sigma of {!r} that holds symbols"),
    ):
        if faulty.any():
            at = faulty.argmax()
            raise NotDecimatableError(
                f"cannot remove {units.label(unit[at])!r}: that leaves "
                f"{reason.format(units.label(neighbour[at]))}, which a model cannot express"
            )
    lost = np.bincount(neighbour, (as_weights(weights) * units.sigma[unit]) ** 2, len(units))
    reduction.units = units.with_columns(sigma=units.sigma / np.sqrt(1 - lost * units.sigma**2))
    return np.isin(np.arange(len(fields.unit)), rows)


def _squared(
    units: Units, fields: Fields, is_square: Array, max_order: int | None
) -> list[Factors]:
    """The products of sigma^2 h^2 / 2, less the squares of Gaussians."""
    first, second = pairs_within(fields.unit)
    weights, variance = fields.weights, units.sigma[fields.unit] ** 2
    if weights.dtype == object:
        weights, variance = (np.array([*map(exact, a.tolist())]) for a in (weights, variance))
    index = np.hstack([fields.slots[first], fields.slots[second]])
    if max_order is not None and (too_high := (index >= 0).sum(axis=1) > max_order).any():
        raise NotDecimatableError(
            f"cannot remove {units.label(fields.unit[first[too_high][0]])!r} within "
            f"max_order={max_order}: its factors multiply in pairs; raise max_order"
        )
    cross = Factors(
        index, (variance * weights)[first] * weights[second], np.zeros(len(index), bool)
    )
    twice = np.hstack([fields.slots, fields.slots])[~is_square]
    own = Factors(twice, (variance * weights**2 / 2)[~is_square], np.zeros(len(twice), bool))
    return [*cross.keeping(index >= 0), *own.keeping(twice >= 0)]


def _log_normaliser(sigma: Array, temperature: Any) -> Any:
    if temperature == 0:
        return 0
    log_sigmas = float(np.log(sigma).sum())
    if isinstance(temperature, float):
        return temperature * (log_sigmas + len(sigma) * np.log(2 * np.pi * temperature) / 2)
    import sympy

    return temperature * (
        exact(log_sigmas) + len(sigma) * sympy.log(2 * sympy.pi * temperature) / 2
    )


def _draw(
    units: Units,
    chosen: Array,
    fields: Fields,
    temperature: float,
    values: Array,
    rng: np.random.Generator,
) -> None:
    from scipy.sparse import csr_array

    terms = np.arange(len(fields.unit))
    entries = (fields.weights, (np.searchsorted(chosen, fields.unit), terms))
    weights = csr_array(entries, shape=(len(chosen), len(terms)))
    sigma = units.sigma[chosen, None]
    for rows in row_chunks(values.shape[1], fields.slots.size + units.n_slots):
        slot_values = units.slot_values(values[:, rows].T).T
        padded = np.vstack([slot_values, np.ones((1, slot_values.shape[1]))])
        mean = sigma**2 * (weights @ padded[fields.slots].prod(axis=1))
        values[chosen, rows] = mean + sigma * temperature**0.5 * rng.standard_normal(mean.shape)
