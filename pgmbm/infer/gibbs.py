"""Gibbs sampling: each colour of units in turn is drawn given all the others."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.mcmc import (
    NOT_MIXED,
    Job,
    MarkovChain,
    Record,
    new_chains,
    replace_forbidden,
    sampler_for,
)
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Sampler, bursts
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, has_missing

# With fewer chains than this, all may well have frozen in the same one of two states.
_TELLING_CHAINS, _FROZEN_DRAWS = 8, 1000
_THIN, _MAX_SWEEPS = 4, 2**15
#: A mean is stuck if chains differ on it by this share of its posterior variance.
_STUCK_VARIANCE, _STUCK_SHARE = 0.25, 0.05


@dataclass(frozen=True)
class Gibbs(MarkovChain):
    """Its options are those of `MarkovChain`. A sweep is the kernels' `sweep`."""

    name = "gibbs"
    remedy = f"{MarkovChain.remedy}, or method 'tempering'"

    def run(self, sampler: Sampler, job: Job, record: Record) -> dict[str, float]:
        chains, diagnostics = _burnt_in(self, sampler, job)
        for some in bursts(sampler.kernels, len(job.rows) * job.each, record.count, job.thin):
            count = some.stop - some.start
            record.add(sampler.kernels.trace(chains, sampler.weights, count, job.thin))
        return diagnostics

    def restart(self, sampler: Sampler, job: Job, chains: Any) -> Any:
        """The chains to go on with, once these have been cooled."""
        return chains

    def faults(
        self, series: Array, each: int, has_mixed: bool, diagnostics: dict[str, float]
    ) -> list[str]:
        could_hide = has_mixed and each < _TELLING_CHAINS and len(series) >= _FROZEN_DRAWS
        if not (could_hide and series.size and (series == series[0]).all()):
            return []
        return [
            f"no unit ever changed, and {each} chains are too few to show whether other states "
            f"matter; try more chains, or method 'tempering'"
        ]

    def means(self, query: Query, clamped: Array, rows: Rows, wanted: Array) -> Estimate[Array]:
        if has_missing(rows):  # only rows of data do, and those give every observed unit
            return _rao_blackwellised(self, query, rows, wanted)
        return super().means(query, clamped, rows, wanted)


def _burnt_in(method: Gibbs, sampler: Sampler, job: Job) -> tuple[Any, dict[str, float]]:
    """Gibbs chains, and diagnostics. Unless states are given, the first half cools the chains."""
    rows, each, burn_in, _, initial = job
    chains, total = new_chains(sampler, job), len(rows) * each
    cooling = burn_in // 2 if initial is None else 0
    sampler.cool(chains, total, cooling)
    chains = method.restart(sampler, job, chains)
    # Forbidden states are replaced by copies of others, which need the last quarter to diverge.
    sampler.sweep(chains, total, sampler.weights, np.ones(burn_in - cooling - burn_in // 4))
    diagnostics = replace_forbidden(sampler, chains, (len(rows), each, 1))
    sampler.sweep(chains, total, sampler.weights, np.ones(burn_in // 4))
    return chains, diagnostics


def _rao_blackwellised(method: Gibbs, query: Query, rows: Rows, wanted: Array) -> Estimate[Array]:
    """Gibbs sampling that averages each unit's mean given the others, not its draws."""
    units = query.model.units
    if method.chains == 1:
        raise InvalidValueError("means with missing cells need 2 chains or more to tell an error")
    each = method.chains or int(np.clip(2048 // len(rows), 8, 64))
    sweeps = method.sweeps or int(np.clip(20_000 // len(rows), 100, 1000))
    burn_in = 3 * sweeps // 5 if method.burn_in is None else method.burn_in
    query = replace(query, method=replace(method, burn_in=burn_in))
    sampler = sampler_for(query, units.observed, each * len(rows), sweeps, rows)
    groups = sampler.row_groups(len(rows), 8 * each)
    parts = [
        _conditional_means(method, sampler, rows[some], wanted, each, sweeps, burn_in)
        for some in groups
    ]
    value, stderr, is_stuck = map(np.concatenate, zip(*parts, strict=True))
    warnings = []
    if len(is_stuck) and is_stuck.mean() > _STUCK_SHARE:
        warnings.append(
            f"{NOT_MIXED} (they disagree on {is_stuck.mean():.0%} of the means); "
            f"try more sweeps or chains, or method 'tempering'"
        )
    if (error := stderr.max(initial=0)) > (method.target_error or np.inf):
        warnings.append(f"the error is still {error:.2g} after {_MAX_SWEEPS} sweeps")
    return estimate(value, stderr, method.name, {}, warnings)


def _conditional_means(
    method: Gibbs,
    sampler: Sampler,
    rows: Array,
    wanted: Array,
    each: int,
    sweeps: int,
    burn_in: int,
) -> tuple[Array, Array, Array]:
    """The means and variances, their errors, and which of the free slots are stuck."""
    units, count = sampler.units, len(rows) * each
    own, thin = units.take(wanted), method.thin or _THIN
    place = np.full(units.n_slots, -1)
    place[units.slots(wanted)] = np.arange(own.n_slots)
    places = [place[units.slots(colour)] for colour in sampler.plan.colours]
    real = own.first_slot[own.gaussians]
    is_given = np.zeros((len(rows), len(units)), bool)
    is_given[:, units.observed] = ~np.isnan(rows)
    is_given = is_given[:, wanted[own.slot_unit]]

    chains, _ = _burnt_in(method, sampler, Job(rows, each, burn_in))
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
        is_met = stderr.max(initial=0) <= (method.target_error or np.inf)
        if is_met or n_draws * thin >= _MAX_SWEEPS:
            break
    variance = 1e-3 + np.where(own.is_spin[own.slot_unit], 1, mean) - mean**2
    variance[:, real] = value[:, own.n_slots :]
    is_stuck = between[:, : own.n_slots] > _STUCK_VARIANCE * variance
    value[:, own.n_slots :] *= is_free[:, own.n_slots :]
    return value, stderr, is_stuck[~is_given]
