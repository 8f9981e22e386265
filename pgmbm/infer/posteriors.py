"""The posterior means of units, row by row: exact where that fits, and sampled for the rest."""

from dataclasses import replace

import numpy as np

from pgmbm.infer.averages import average
from pgmbm.infer.draws import burnt_in, sampler_for
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.gaps import Gaps
from pgmbm.infer.patterns import ever_given, solved
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Sampler, always_given
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import FEWER_ROWS, Rows, has_missing, require_room, take
from pgmbm.ir.units import Units

_THIN, _MAX_SWEEPS = 4, 2**15
#: A mean is stuck if chains differ on it by this share of its posterior variance.
_STUCK_VARIANCE, _STUCK_SHARE = 0.25, 0.05


def posterior_means(
    query: Query, rows: Rows, wanted: Array, *, skip_complete: bool = False
) -> Estimate[Array]:
    """For each row, the means of these units' slots, then the variances of their Gaussians."""
    units = query.model.units
    columns = _columns(units, wanted)

    def solve(gaps: Gaps, some: Array) -> Array:
        return np.hstack(gaps.marginals(query.parameters, some))[:, columns]

    require_room("the result", (len(rows), len(columns)), 8, FEWER_ROWS)
    value, stderr = np.zeros((len(rows), len(columns))), np.zeros((len(rows), len(columns)))
    method, complaints = "exact", list[str]()
    for numbers, exactly in solved(query, rows, solve, skip_complete=skip_complete):
        if exactly is not None:
            value[numbers] = exactly
            continue
        some = take(rows, numbers)
        if query.method != "tempering" and has_missing(some):
            found = _rao_blackwellised(query, some, wanted)
        else:
            found = sampled_means(query, *ever_given(units, some), wanted)
        value[numbers], stderr[numbers], method = found.value, found.stderr, found.method
        complaints += found.warnings
    return estimate(value, stderr, method, {}, complaints[:1])


def _columns(units: Units, wanted: Array) -> Array:
    """Among all slots followed by all modelled Gaussians."""
    variances = units.n_slots + np.flatnonzero(np.isin(units.gaussians, wanted))
    return np.append(units.slots(wanted), variances)


def sampled_means(query: Query, clamped: Array, rows: Rows, wanted: Array) -> Estimate[Array]:
    """As `posterior_means`, from the states that chains visit."""
    units = query.model.units
    own, slots = units.take(wanted), units.slots(wanted)
    gaussians, fixed = own.first_slot[own.gaussians], always_given(clamped, rows)
    is_free = ~np.isin(wanted[own.gaussians], fixed)

    def first_and_second(values: Array) -> Array:
        squares = values[..., slots[gaussians]].astype(float) ** 2
        return np.hstack([values.mean(axis=0, dtype=float)[:, slots], squares.mean(axis=0)])

    def centred(means: Array) -> Array:
        variances = means[:, len(slots) :] - means[:, gaussians] ** 2
        return np.hstack([means[:, : len(slots)], np.maximum(variances, 0) * is_free])

    resolution = np.append(jumps(units, fixed)[units.slot_unit[slots]], np.zeros(len(gaussians)))
    return average(query, clamped, rows, first_and_second, centred, resolution=resolution)


def jumps(units: Units, clamped: Array) -> Array:
    """How far each unit's slots move when it changes state: 0 if Gaussian or unable to."""
    sizes = (units.n_states > 1) * np.where(units.is_spin, 2.0, 1.0)
    sizes[clamped] = 0
    return sizes


def _rao_blackwellised(query: Query, rows: Rows, wanted: Array) -> Estimate[Array]:
    """Gibbs sampling that averages each unit's mean given the others, not its draws."""
    effort, units = query.effort, query.model.units
    if effort.chains == 1:
        raise InvalidValueError("means with missing cells need 2 chains or more to tell an error")
    each = effort.chains or int(np.clip(2048 // len(rows), 8, 64))
    sweeps = effort.sweeps or int(np.clip(20_000 // len(rows), 100, 1000))
    burn_in = 3 * sweeps // 5 if effort.burn_in is None else effort.burn_in
    query = replace(query, effort=replace(effort, burn_in=burn_in))
    sampler = sampler_for(query, units.observed, each * len(rows), sweeps, rows)
    groups = sampler.row_groups(len(rows), 8 * each)
    parts = [_run(sampler, rows[some], wanted, each, sweeps, burn_in) for some in groups]
    value, stderr, is_stuck = map(np.concatenate, zip(*parts, strict=True))
    complaints = []
    if len(is_stuck) and is_stuck.mean() > _STUCK_SHARE:
        complaints.append(
            f"the chains have not mixed (they disagree on {is_stuck.mean():.0%} of the means); "
            f"try more sweeps or chains, or method 'tempering'"
        )
    if (error := stderr.max(initial=0)) > (effort.target_error or np.inf):
        complaints.append(f"the error is still {error:.2g} after {_MAX_SWEEPS} sweeps")
    return estimate(value, stderr, "gibbs", {}, complaints)


def _run(
    sampler: Sampler, rows: Array, wanted: Array, each: int, sweeps: int, burn_in: int
) -> tuple[Array, Array, Array]:
    """The means and variances, their errors, and which of the free slots are stuck."""
    units, effort, count = sampler.units, sampler.query.effort, len(rows) * each
    own, thin = units.take(wanted), effort.thin or _THIN
    place = np.full(units.n_slots, -1)
    place[units.slots(wanted)] = np.arange(own.n_slots)
    places = [place[units.slots(colour)] for colour in sampler.plan.colours]
    real = own.first_slot[own.gaussians]
    is_given = np.zeros((len(rows), len(units)), bool)
    is_given[:, units.observed] = ~np.isnan(rows)
    is_given = is_given[:, wanted[own.slot_unit]]

    chains, _ = burnt_in(sampler, rows, each, burn_in)
    firsts, seconds = np.zeros((own.n_slots, count)), np.zeros((len(real), count))
    means, n_draws = np.zeros((own.n_slots + 1, count), np.float32), 0
    while True:
        for _ in range(max(n_draws, 1, sweeps // thin)):
            sampler.sweep(chains, count, sampler.weights, np.ones(thin - 1))
            for colour, at in enumerate(places):
                means[at] = sampler.kernels.draw_colour(chains, sampler.weights, colour)
            firsts += means[:-1]
            seconds += means[real].astype(float) ** 2
            n_draws += 1
        first, second = (s.reshape(len(s), len(rows), each).T / n_draws for s in (firsts, seconds))
        mean = first.mean(axis=0)
        # The law of total variance, chain by chain.
        spread = second - mean[:, real] * (2 * first[..., real] - mean[:, real])
        by_chain = np.dstack([first, own.sigma[own.gaussians] ** 2 + np.maximum(spread, 0)])
        is_free = ~np.hstack([is_given, is_given[:, real]])
        value, between = by_chain.mean(axis=0), by_chain.var(axis=0, ddof=1) * is_free
        stderr = np.sqrt(between / each)
        is_met = stderr.max(initial=0) <= (effort.target_error or np.inf)
        if is_met or n_draws * thin >= _MAX_SWEEPS:
            break
    variance = 1e-3 + np.where(own.is_spin[own.slot_unit], 1, mean) - mean**2
    variance[:, real] = value[:, own.n_slots :]
    is_stuck = between[:, : own.n_slots] > _STUCK_VARIANCE * variance
    value[:, own.n_slots :] *= is_free[:, own.n_slots :]
    return value, stderr, is_stuck[~is_given]
