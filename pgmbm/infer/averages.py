"""Averages over chains in equilibrium, with errors from the spread between chains."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmbm.infer.draws import draw, sampler_for
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array

_GROUPS, _MAX_CELLS, _MAX_SWEEPS = 32, 2**24, 2**20

#: (draws, rows, slots) values -> their summary, an array of any fixed shape
Statistic = Callable[[Array], Array]


class _Defaults(NamedTuple):
    chains: int
    sweeps: int
    burn_in: int


def average(
    query: Query,
    clamped: Array,
    rows: Array,
    statistic: Statistic,
    finish: Callable[[Array], Array] = lambda mean: mean,
    *,
    pool_rows: bool = False,
) -> Estimate[Array]:
    """`finish` of the mean of a statistic, which must itself be a mean over the draws.

    The statistic's first axis is the rows, unless `pool_rows` has it sum over them. The error is
    the jackknife's over groups of chains, or over stretches of time where chains are few.
    """
    effort = query.effort
    default = _Defaults(64, 4000, 1000) if len(rows) == 1 else _Defaults(4, 200, 100)
    each, sweeps = effort.chains or default.chains, effort.sweeps or default.sweeps
    sampler = sampler_for(query, clamped, each * len(rows), sweeps)
    while True:
        affordable = np.clip(
            _MAX_CELLS // (each * max(1, sampler.units.n_slots)), 20, 64_000 // each + 20
        )
        thin = effort.thin or max(1, -(-sweeps // int(affordable)))
        count = max(2, sweeps // thin)
        parts, worst = [], None
        complaints: list[str] = []
        for group in sampler.row_groups(len(rows), each * count):
            draws = draw(
                sampler, rows[group], each, count, thin, burn_in=max(default.burn_in, sweeps // 4)
            )
            parts.append(
                _group_means(draws.slots, statistic, _GROUPS if len(rows) == 1 else max(2, each))
            )
            complaints += draws.complaints
            if worst is None or draws.diagnostics["r_hat"] > worst.diagnostics["r_hat"]:
                worst = draws
        means = np.sum(parts, axis=0) if pool_rows else np.concatenate(parts, axis=1)
        value, stderr = _jackknife(means, finish)
        shortfall = (stderr.max(initial=0) / (effort.target_error or np.inf)) ** 2
        if shortfall > 1 and sweeps < _MAX_SWEEPS:
            sweeps = min(_MAX_SWEEPS, int(sweeps * np.clip(1.3 * shortfall, 2, 8)))
            continue
        missed = (
            f"the error is still {stderr.max():.2g} after {sweeps} sweeps"
            if shortfall > 1
            else None
        )
        assert worst is not None
        diagnostics = {**worst.diagnostics, "chains": each, "sweeps": sweeps}
        return estimate(value, stderr, worst.method, diagnostics, [*complaints[:1], missed])


def _group_means(slots: Array, statistic: Statistic, groups: int) -> Array:
    """Equal groups of (draws, rows, chains, slots) values, cut from the chains laid end to end."""
    count, n_rows, each, n_slots = slots.shape
    in_line = slots.transpose(2, 0, 1, 3).reshape(each * count, n_rows, n_slots)
    groups = min(groups, each * count)
    size = len(in_line) // groups
    return np.array([statistic(in_line[g * size : (g + 1) * size]) for g in range(groups)])


def _jackknife(means: Array, finish: Callable[[Array], Array]) -> tuple[Array, Array]:
    count, total = len(means), means.sum(axis=0)
    left_out = np.array([finish((total - mean) / (count - 1)) for mean in means])
    return finish(total / count), left_out.std(axis=0) * np.sqrt(count - 1)
