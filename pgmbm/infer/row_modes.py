"""Modes given each of many rows, and the rows that are torn between several.

A search for every row would cost more than the query. So there is one with only the inputs given,
and one given each of three unlike rows. Every row then tries the modes that chains do not leave.
A row is *torn* if it has two of like weight.
"""

from collections.abc import Iterator
from hashlib import sha256

import numpy as np

from pgmbm.infer.mean_field import log_overlaps, lower_bounds, relax
from pgmbm.infer.modes import search, states_near
from pgmbm.infer.sampler import Sampler, neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import Rows

#: The most rows that get a search and runs of their own, each of which has a fixed cost.
MOST_ALONE = 256
_MOST_STARTS, _PROBES, _PROBE_SWEEPS = 12, 8, 200
_LOOKED_AT = 16
_SETTLING, _RELAXING = 20, 12
#: A row is torn if a mode that overlaps its best by under exp(-3) has a bound within 8 nats.
_APART, _TORN = 3.0, 8.0


def metastable_modes(sampler: Sampler, rows: Rows) -> Array:
    """(modes, units) states for rows to start from; none if no search finds more than one mode."""
    units = sampler.units
    if sampler.plan.is_closed_form:
        return np.empty((0, len(units)))
    some = rows[np.unique(np.linspace(0, len(rows) - 1, _LOOKED_AT).astype(int))].astype(float)
    some[:, np.isin(sampler.clamped, sampler.partly_given)] = np.nan
    by_sum = some[np.argsort(np.nansum(some, axis=1), kind="stable")[[0, len(some) // 2, -1]]]
    found = [_metastable(sampler, by_sum[same[:1]]) for same in alike(by_sum, np.arange(3))]
    is_input = np.isin(sampler.clamped, units.inputs)
    if len(rows) > 3 and not np.isnan(some[0, ~is_input]).all():
        free = Sampler(sampler.query, units.inputs, 0, 0, like=sampler)
        found.append(_metastable(free, by_sum[1:2, is_input]))
    ranks = np.concatenate([np.arange(len(states)) for states in found])
    return np.concatenate(found)[np.argsort(ranks, kind="stable")[:_MOST_STARTS]]


def _metastable(sampler: Sampler, row: Array) -> Array:
    """The modes from which chains reach no heavier one, unless only one is left."""
    means = search(sampler, row, _PROBE_SWEEPS // 2).means[:_MOST_STARTS]
    states, count = states_near(sampler.units, means), _PROBES * len(means)
    if len(means) > 1:
        chains = sampler.chains_at(row.repeat(count, axis=0), states.repeat(_PROBES, axis=0))
        sampler.sweep(chains, count, sampler.weights, np.ones(_PROBE_SWEEPS))
        closeness = sampler.kernels.read(chains) @ means.T - (means**2).sum(axis=1) / 2
        heaviest = closeness.argmax(axis=1).reshape(-1, _PROBES).min(axis=1)
        states = states[heaviest >= np.arange(len(means))]
    return states if len(states) > 1 else states[:0]


def modes_given(sampler: Sampler, rows: Array, starts: Array) -> tuple[Array, Array]:
    """(rows, 1 + starts, slots) means, and their bounds on each row's log weight, highest first.

    They are reached from uniform units and from each start. A repeated mode has a bound of -inf.
    """
    units, width = sampler.units, 1 + len(starts)
    chains = sampler.chains_from(neutral_start(units), rows, 1)
    if len(starts):
        states = np.empty((len(rows), width, len(units)), np.float32)
        states[:, 0], states[:, 1:] = sampler.states(chains), starts
        chains = sampler.chains_at(rows.repeat(width, axis=0), np.concatenate(states))
    if not sampler.plan.is_closed_form:
        sampler.cool(chains, len(rows) * width, 0 if len(starts) else _SETTLING)
        sampler.sweep(chains, len(rows) * width, sampler.weights, np.ones(_SETTLING * (width > 1)))
    means = relax(sampler, chains, 1 if sampler.plan.is_closed_form else _RELAXING)
    bounds = _bounds(sampler, rows.repeat(width, axis=0), means).reshape(len(rows), width)
    order = np.argsort(-bounds, axis=1, kind="stable")
    means = np.take_along_axis(means.reshape(len(rows), width, -1), order[..., None], axis=1)
    bounds = np.take_along_axis(bounds, order, axis=1)
    if len(starts):
        bounds[np.tril(log_overlaps(units, means) > -_APART, -1).any(axis=2)] = -np.inf
    return means, bounds


def _bounds(sampler: Sampler, rows: Array, means: Array) -> Array:
    """A real value that a row gives is not rounded to float32, and has no spread about it."""
    units, is_real = sampler.units, sampler.units.is_real[sampler.clamped]
    if not is_real.any():
        return lower_bounds(sampler.model, means)
    real, cells, means = sampler.clamped[is_real], rows[:, is_real], means.astype(float)
    means[:, units.first_slot[real]] = np.where(
        np.isnan(cells), means[:, units.first_slot[real]], cells
    )
    spread = np.log(units.sigma[real] * np.sqrt(2 * np.pi)) * np.isin(real, units.gaussians)
    return lower_bounds(sampler.model, means) - ~np.isnan(cells) @ spread


def bounds_given(sampler: Sampler, rows: Rows, starts: Array) -> Array:
    """The (rows, 1 + starts) bounds of `modes_given`."""
    groups = sampler.row_groups(len(rows), 16 * (1 + len(starts)))
    return np.concatenate([modes_given(sampler, rows[some], starts)[1] for some in groups])


def torn_rows(bounds: Array) -> Array:
    """The numbers of the rows with a second mode that may matter, the closest contest first."""
    rival = bounds[:, 1:].max(axis=1, initial=-np.inf)
    torn = np.flatnonzero(rival > bounds[:, 0] - _TORN)
    return torn[np.argsort(bounds[torn, 0] - rival[torn], kind="stable")]


def alike(rows: Rows, numbers: Array) -> list[Array]:
    """These row numbers, in sets of equal rows. Each set stands where its first row did."""
    sets: dict[bytes, list[int]] = {}
    for number in numbers.tolist():
        sets.setdefault(sha256(rows[number : number + 1].tobytes()).digest(), []).append(number)
    return [np.array(members) for members in sets.values()]


def unsettled(sets: list[Array]) -> Iterator[str]:
    """A warning about the torn rows past `MOST_ALONE`."""
    if count := sum(map(len, sets[MOST_ALONE:])):
        yield (
            f"{count:,} rows have several modes that chains do not move between, and there was no "
            f"time to weigh them all; give at most {MOST_ALONE} rows at a time"
        )
