"""Averages over chains in equilibrium, with errors from the spread between chains."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from pgmbm.infer.draws import Draws, draw, sampler_for
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Sampler
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import Rows

_GROUPS, _MAX_SWEEPS = 32, 2**20
# What one run may record; a longer run is thinned.
_MAX_CELLS, _MAX_DRAWS, _MIN_DRAWS_EACH = 2**24, 2**16, 20

#: (draws, rows, slots) values -> a mean over the draws
Statistic: TypeAlias = Callable[[Array], Array]


def average(
    query: Query,
    clamped: Array,
    rows: Rows,
    statistic: Statistic,
    finish: Callable[[Array], Array] = lambda mean: mean,
    *,
    pool_rows: bool = False,
    resolution: Array | float = 0.0,
) -> Estimate[Array]:
    """`finish` of the mean of a statistic, whose first axis is the rows unless it pools them.

    The error is the jackknife's over groups of chains, or over stretches of time where chains are
    few. With a `target_error`, further runs are averaged in until it is met.

    A state that was never drawn shows no spread. So no error is less than one draw's share of
    `resolution`, which is how far one draw can move each result.
    """
    effort, is_single = query.effort, len(rows) == 1
    each = effort.chains or (64 if is_single else 4)
    sweeps, target = effort.sweeps or (4000 if is_single else 200), effort.target_error or np.inf
    planned = sweeps if effort.target_error is None else _MAX_SWEEPS
    sampler = sampler_for(query, clamped, each * len(rows), planned, rows)
    total, n_draws, spent = np.zeros(()), 0, 0
    while True:
        count, thin = _spacing(sampler, each, sweeps)
        parts, worst = _run(sampler, rows, each, count, thin, statistic)
        means = np.sum(parts, axis=0) if pool_rows else np.concatenate(parts, axis=1)
        total, n_draws, spent = total + count * means, n_draws + count, spent + sweeps
        value, stderr = _jackknife(total / n_draws, finish)
        stderr = np.maximum(stderr, resolution / (each * n_draws))
        error = stderr.max(initial=0)
        is_met = error <= target and not worst.complaints
        if is_met or effort.target_error is None or spent >= _MAX_SWEEPS:
            break
        # Too few draws to fill the groups cannot be averaged with a longer run's.
        if worst.complaints or each * count < _GROUPS:
            total, n_draws = np.zeros(()), 0
        if not n_draws or thin == 1:
            sweeps *= 2
    missed = f"the error is still {error:.2g} after {spent} sweeps" if error > target else None
    diagnostics = {**worst.diagnostics, "chains": each, "sweeps": spent}
    return estimate(value, stderr, worst.method, diagnostics, [*worst.complaints, missed])


def _spacing(sampler: Sampler, each: int, sweeps: int) -> tuple[int, int]:
    """How many draws to take from a chain, and the sweeps between them."""
    room = min(_MAX_DRAWS, _MAX_CELLS // max(1, sampler.units.n_slots)) // each
    thin = max(sampler.query.effort.thin or 1, -(-sweeps // max(_MIN_DRAWS_EACH, room)))
    return max(2, sweeps // thin), thin


def _run(
    sampler: Sampler, rows: Rows, each: int, count: int, thin: int, statistic: Statistic
) -> tuple[list[Array], Draws]:
    """The group means for each run of rows, and the diagnostics of the worst run."""
    is_single = len(rows) == 1
    burn_in = max(1000 if is_single else 100, count * thin // 4)
    groups = _GROUPS if is_single else max(2, each)
    parts, runs = [], []
    for some in sampler.row_groups(len(rows), each * count):
        given = rows[some]
        draws = draw(sampler, given, each, count, thin, burn_in=burn_in)
        in_line = draws.slots.transpose(2, 0, 1, 3).reshape(each * count, *draws.slots.shape[1::2])
        pieces = np.array_split(in_line, min(groups, len(in_line)))
        parts.append(np.array([statistic(_as_given(sampler, p, given)) for p in pieces]))
        runs.append(replace(draws, slots=np.empty(0)))
    return parts, max(runs, key=lambda run: (len(run.complaints), run.diagnostics["r_hat"]))


def _as_given(sampler: Sampler, slots: Array, rows: Array) -> Array:
    """With clamped Gaussians at their values in float64, which chains do not hold."""
    is_gaussian = sampler.units.is_real[sampler.clamped]
    if is_gaussian.any():
        slots = slots.astype(float)
        places, given = sampler.units.first_slot[sampler.clamped[is_gaussian]], rows[:, is_gaussian]
        slots[..., places] = np.where(np.isnan(given), slots[..., places], given)
    return slots


def _jackknife(means: Array, finish: Callable[[Array], Array]) -> tuple[Array, Array]:
    count, total = len(means), means.sum(axis=0)
    left_out = np.array([finish((total - mean) / (count - 1)) for mean in means])
    return finish(total / count), left_out.std(axis=0) * np.sqrt(count - 1)
