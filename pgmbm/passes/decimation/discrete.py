"""Summing or maximising out discrete units, in numbers.

With S the sum of a unit's factors, its neighbours are left with T ln sum_x exp(S / T). Here a
temperature of 0 stands for the limit of that, max_x S.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, equal_rows, products_table, table_products
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Units
from pgmbm.passes.decimation.reduction import Reduction

#: Log weights this near, as a share of the largest, differ only by the rounding of their sums.
_TIE = 16 * np.finfo(float).eps


def remove_round(reduction: Reduction, batches: list[Array], temperature: float) -> list[Factors]:
    """Remove the centres of these stars. Returns the tables that they leave, for the caller."""
    units = reduction.units
    products, tables = reduction.remove(np.concatenate([stars[:, 0] for stars in batches]))
    left = []
    for stars in batches:
        log_weights = star_tables(units, stars, products, tables, float)
        shape = log_weights.shape[2:]
        log_weights = log_weights.reshape(*log_weights.shape[:2], -1)
        if temperature == 0:
            reduced = log_weights.max(axis=1)
            reduction.steps.append(
                partial(_look_up, units, stars, *_best_states(log_weights, reduced))
            )
        else:
            log_weights /= temperature
            reduced = temperature * _log_sum_exp(log_weights)
            reduction.steps.append(partial(_draw, units, stars, log_weights))
        # Constants go to the offset at once, or they would pile up and swamp weak couplings.
        peaks = reduced.max(axis=1)
        require_allowed(units, stars, peaks != -np.inf)
        reduction.offset += peaks.sum()
        if shape:
            left.append(Factors.of(stars[:, 1:], (reduced - peaks[:, None]).reshape(-1, *shape)))
    return left


def require_allowed(units: Units, stars: Array, has_state: Array) -> None:
    if not has_state.all():
        raise InvalidValueError(
            f"the hard constraints around {units.label(stars[~has_state][0, 0])!r} forbid every "
            f"state, so Z = 0"
        )


def _log_sum_exp(log_weights: Array) -> Array:
    top = log_weights.max(axis=1)
    top[top == -np.inf] = 0
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(log_weights - top[:, None]).sum(axis=1))


def as_products(units: Units, group: Factors) -> tuple[list[Factors], Factors]:
    """Products for the finite tables, and the tables that hold a hard zero.

    A weight within the table's rounding error is zero by symmetry, or as good as, and is left out.
    """
    scale = np.abs(group.weights.reshape(len(group), -1)).max(axis=1)
    is_finite = scale < np.inf
    if not is_finite.any():
        return [], group
    noise = 4 * (group.order + 1) * np.finfo(float).eps * scale[is_finite, None]
    products = [
        part.take(np.flatnonzero(np.abs(part.weights.reshape(len(noise), -1)) > noise))
        for part in table_products(units, group.take(is_finite))
    ]
    return products, group.take(~is_finite)


def joint_states(units: Units, scopes: Array, values: Array) -> Array:
    """(scopes, rows): where the state of each scope's units lies in a flattened table."""
    n_states = units.n_states[scopes[0]]
    columns = np.zeros((len(scopes), values.shape[1]), np.min_scalar_type(n_states.prod()))
    for neighbours, size in zip(scopes.T, n_states.tolist(), strict=True):
        columns *= size
        columns += np.maximum(values[neighbours], 0).astype(columns.dtype)
    return columns


def _store(units: Units, centres: Array, numbers: Array, values: Array) -> None:
    is_spin = units.is_spin[centres, None].astype(values.dtype)
    values[centres] = numbers.astype(values.dtype) * (1 + is_spin) - is_spin


def _best_states(log_weights: Array, tops: Array) -> tuple[Array, Array]:
    """(stars, columns, states) with the best states first, and (stars, columns): how many tie."""
    scale = np.abs(np.where(log_weights == -np.inf, 0, log_weights)).max(axis=(1, 2), keepdims=True)
    is_best = (log_weights >= tops[:, None] - _TIE * scale).transpose(0, 2, 1)
    counts, dtype = is_best.sum(axis=2), np.min_scalar_type(log_weights.shape[1])
    ranked = np.argsort(~is_best, axis=2, kind="stable")[:, :, : counts.max()]
    return np.ascontiguousarray(ranked, dtype), counts.astype(dtype)


def _look_up(
    units: Units,
    stars: Array,
    ranked: Array,
    counts: Array,
    values: Array,
    rng: np.random.Generator,
) -> None:
    """Ties are broken at random, so that every minimum can be reached."""
    _, n_columns, most = ranked.shape
    for part in row_chunks(len(stars), values.shape[1]):
        starts = np.arange(part.start, part.stop)[:, None] * n_columns
        places = starts + joint_states(units, stars[part, 1:], values)
        if most > 1:
            picks = rng.random(places.shape) * counts.take(places)
            places = places * most + picks.astype(np.int64)
        _store(units, stars[part, 0], ranked.take(places), values)


def _draw(
    units: Units, stars: Array, log_weights: Array, values: Array, rng: np.random.Generator
) -> None:
    """By the Gumbel-max trick: the highest log weight plus Gumbel noise is an exact draw."""
    for part in row_chunks(len(stars), values.shape[1] * log_weights.shape[1]):
        columns = joint_states(units, stars[part, 1:], values)
        fields = np.take_along_axis(log_weights[part], columns[:, None], axis=2)
        if len(forbidden := np.argwhere(fields.max(axis=1) == -np.inf)):
            star, row = forbidden[0]
            raise InvalidValueError(
                f"cannot lift row {row}: it breaks a hard constraint in every state of "
                f"{units.label(stars[part][star, 0])!r}"
            )
        numbers = (fields + rng.gumbel(size=fields.shape)).argmax(axis=1)
        _store(units, stars[part, 0], numbers, values)


# All the factors of a unit as one log-table over its star: the unit, then its neighbours.


def star_tables(
    units: Units, stars: Array, products: list[Factors], tables: list[Factors], dtype: type
) -> Array:
    """(stars, states of the centre, states of each neighbour...), from the centres' factors.

    Each factor holds at most one centre, and each scope comes once. Other factors are ignored.
    """
    row_of = np.full(len(units), -1)
    row_of[stars[:, 0]] = np.arange(len(stars))
    shape = tuple(units.n_states[stars[0]].tolist())
    strides = np.cumprod((1, *shape[:0:-1]))[::-1]
    found: Array = np.zeros((len(stars), *shape), dtype)
    tables = list(tables)
    for group in products:
        own, rows, axes = _locate(group, units.slot_unit[group.index], stars, row_of)
        entries = units.slot_state[own.index]
        # Entry 0 of an axis stands for "not this unit", so state 0 must go in as a table.
        fits = entries.T.min(axis=0) > 0
        places = (entries * strides[axes]).sum(axis=1)
        found.reshape(len(stars), -1)[rows[fits], places[fits]] = own.weights[fits]
        if not fits.all():
            tables += products_table(units, own.take(~fits))
    if products:
        _evaluate(found, units.is_spin[stars])
    for group in tables:
        for rows, spread in _aligned(*_locate(group, group.index, stars, row_of), shape):
            if (np.diff(rows) > 0).all():
                found[slice(None) if len(rows) == len(stars) else rows] += spread
            else:
                np.add.at(found, rows, spread)
    return found


def _locate(
    group: Factors, scopes: Array, stars: Array, row_of: Array
) -> tuple[Factors, Array, Array]:
    """The factors that hold one of these centres, the star of each, and the axes of its units."""
    rows = row_of[scopes.T].max(axis=0)
    if len(own := np.flatnonzero(rows >= 0)) < len(rows):
        group, scopes, rows = group.take(own), scopes[own], rows[own]
    neighbours = (np.arange(len(stars))[:, None] * len(row_of) + stars[:, 1:]).ravel()
    places = np.searchsorted(neighbours, rows[:, None] * len(row_of) + scopes)
    axes = 1 + places - rows[:, None] * (stars.shape[1] - 1)
    return group, rows, np.where(row_of[scopes] >= 0, 0, axes)


def _evaluate(coefficients: Array, is_spin: Array) -> None:
    """Turn weights of products into their sum in every state, in place, one axis at a time.

    This is the inverse Walsh-Hadamard transform for spins, and the zeta transform for the rest.
    """
    for axis, spins in enumerate(is_spin.T, start=1):
        view = np.moveaxis(coefficients, axis, 1)
        rows = slice(None) if spins.all() else spins
        down = view[rows, 0] - view[rows, -1]
        view[:, 1:] += view[:, :1]
        view[rows, 0] = down


def _aligned(
    group: Factors, rows: Array, axes: Array, shape: tuple[int, ...]
) -> Iterator[tuple[Array, Array]]:
    """Stars, and their tables arranged to broadcast against `shape`, for each pattern of axes."""
    for pattern, is_alike in equal_rows(axes):
        alike = np.flatnonzero(is_alike)
        alike = alike[np.argsort(rows[alike])]
        spread = np.ones(len(shape), np.int64)
        spread[pattern] = group.weights.shape[1:]
        tables = group.weights[alike].transpose(0, *(np.argsort(pattern) + 1))
        yield rows[alike], tables.reshape(len(alike), *spread)
