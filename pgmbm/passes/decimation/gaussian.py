"""Integrating or maximising out Gaussian units.

A unit with field h leaves sigma^2 h^2 / 2 + (T / 2) ln(2 pi sigma^2 T), and is then normal about
sigma^2 h with variance sigma^2 T. A temperature of 0 stands for maximising. h is a sum of
products, so h^2 is too; the square of a Gaussian neighbour in it widens that neighbour's sigma.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.expressions import as_weights, exact, symbol_names
from pgmbm.ir.factors import Factors
from pgmbm.ir.parameters import products_at
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Role, Units
from pgmbm.passes.decimation.discrete import as_products, joint_states
from pgmbm.passes.decimation.order import Links, pairs_within
from pgmbm.passes.decimation.reduction import NotDecimatableError, Reduction
from pgmbm.passes.decimation.symbolic import ENTRIES_PER_PART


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


# Removing whole clusters of Gaussian units whose couplings discrete units switch.
#
# One at a time, such units would leave a variance that depends on the switches. Together they leave
# h . P^-1 h / 2 + (T / 2) ln det(2 pi T P^-1) in each state of their discrete neighbours, where h
# is their field and P their precision in that state: a table.


def remove_gated_clusters(
    reduction: Reduction, pending: Array, temperature: float, max_order: int | None, budget: int
) -> None:
    """Remove the clusters that lie wholly under the mask `pending` and fit the limits."""
    units = reduction.units
    for members, neighbours in _clusters(reduction, pending):
        shape = units.n_states[neighbours]
        n_slots = units.width[neighbours].sum()
        entries = np.exp2(min(np.log2(shape).sum(), 900)) * (len(members) ** 2 + n_slots)
        if entries > budget or len(neighbours) > (max_order or len(neighbours)):
            continue
        products, _ = reduction.remove(members)
        field, precision = _conditional(units, members, neighbours, products)
        covariance = np.linalg.inv(precision)
        mean = np.einsum("sij,sj->si", covariance, field)
        log_weight = (field * mean).sum(axis=1) / 2
        if temperature:
            log_weight += (
                temperature * np.linalg.slogdet(2 * np.pi * temperature * covariance)[1] / 2
            )
        table = Factors.of(neighbours[None], log_weight.reshape(1, *shape))
        reduction.add(as_products(units, table)[0])
        root = np.linalg.cholesky(covariance) * temperature**0.5
        reduction.steps.append(partial(_draw_cluster, units, members, neighbours, mean, root))


def _clusters(reduction: Reduction, pending: Array) -> Iterator[tuple[Array, Array]]:
    """Connected Gaussians that are all pending and have a switch, and their discrete neighbours."""
    is_gaussian = reduction.units.is_real
    is_gated = np.zeros_like(pending)
    for scopes in reduction.scopes():
        if scopes.shape[1] > 2:
            is_gated[scopes[pending[scopes].sum(axis=1) == 2]] = True
    if not is_gated.any():
        return
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = Links.around(pending, reduction.scopes())
    inner = is_gaussian[links.target]
    edges = (np.ones(inner.sum()), (links.source[inner], links.target[inner]))
    _, cluster = connected_components(coo_array(edges, (len(pending),) * 2), directed=False)
    for number in np.setdiff1d(cluster[is_gated & pending], cluster[~pending]):
        inside = cluster == number
        yield np.flatnonzero(inside), np.unique(links.target[inside[links.source] & ~inner])


def _conditional(
    units: Units, members: Array, neighbours: Array, products: list[Factors]
) -> tuple[Array, Array]:
    """The (states, g) field and (states, g, g) precision in each joint state of the neighbours."""
    around, slots = units.take(neighbours), units.slots(neighbours)
    numbers = np.indices(around.n_states.tolist()).reshape(len(around), -1).T
    slot_values = around.slot_values(around.values_from_numbers(numbers)).T
    field = np.zeros((len(members), len(numbers)))
    coupling = np.zeros((len(members), *field.shape))
    for group in products:
        owners = units.slot_unit[group.index]
        is_member = np.isin(owners, members)
        for count, total in ((1, field), (2, coupling)):
            if not (rows := is_member.sum(axis=1) == count).any():
                continue
            places = np.searchsorted(members, owners[rows][is_member[rows]]).reshape(-1, count)
            others = next(group.take(rows).keeping(~is_member[rows]))
            strength = products_at(slot_values, np.searchsorted(slots, others.index))
            np.add.at(total, tuple(places.T), others.weights[:, None] * strength)
    coupling = (coupling + coupling.swapaxes(0, 1)).T
    return field.T, np.diag(units.sigma[members] ** -2) - coupling


def _draw_cluster(
    units: Units,
    members: Array,
    neighbours: Array,
    mean: Array,
    root: Array,
    values: Array,
    rng: np.random.Generator,
) -> None:
    (states,) = joint_states(units, neighbours[None], values)
    for rows in row_chunks(len(states), root[0].size):
        noise = rng.standard_normal((len(states[rows]), len(members), 1))
        values[members, rows] = (mean[states[rows]] + (root[states[rows]] @ noise)[..., 0]).T
