"""Annealed importance sampling (Neal 2001), and its reverse, RAISE (Burda et al. 2015).

Chains start in a base distribution of independent units, whose Z is known, and take one sweep at
each of a rising list of betas, up to the model at beta = 1. A chain's weight is the product of the
ratios between neighbouring distributions at its states. The mean of weight x f(last state) is
Z E[f], for any f.

The calls run `forward`, `_climb`, `_anneal`, and then the kernel `importance`. `strata.py`
chooses the paths for a single sum, and `ais_methods.py` has the methods that queries name.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.interface import BaseDistribution
from pgmbm.infer.sampler import Piece, Sampler, bursts, neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.ir.rows import Rows
from pgmbm.ir.units import Units

#: Salakhutdinov and Murray 2008: this many steps have been taken by these betas.
STEPS = 14_500
_CLASSIC_BETAS, _CLASSIC_STEPS = (0, 0.5, 0.9, 1), (0, 500, 4500, STEPS)
_CLASSIC_SHARE = 0.3
_PILOT_STEPS, _KNOTS = 16, 30
#: Between two stops, knots are this ratio of betas apart at most.
_KNOT_RATIO = 1.08
#: Means are mixed with uniform ones, so that no state is out of the start's reach.
_SMOOTHING = 0.02
ONE_STOP = np.ones(1)


class Path(NamedTuple):
    """From `start` to the model at beta = stops[0], and then from each stop to the next.

    Each of those is a leg. On the way, hard constraints are penalties.
    """

    start: BaseDistribution
    stops: Array
    #: For each leg, some of its betas, and the share of all steps that it has taken by each.
    knots: Sequence[Array]
    shares: Sequence[Array]

    def legs(self, steps: int) -> list[Array]:
        """Every beta of each leg."""
        return [
            np.interp(np.linspace(0, shares[-1], max(1, round(shares[-1] * steps)) + 1), shares, at)
            for at, shares in zip(self.knots, self.shares, strict=True)
        ]


def start_at(units: Units, rates: Array | None, smoothing: float = _SMOOTHING) -> BaseDistribution:
    """`rates` holds each slot's mean and variance, or NaN where it is to stay neutral."""
    field, precision = neutral_start(units)
    if rates is None:
        return BaseDistribution(field, precision)
    for batch in units.batches(np.setdiff1d(np.arange(len(units)), units.inputs)):
        mean, variance = np.split(rates[batch.slots], 2, axis=2)
        own = precision[batch.slots, None]
        neutral = batch.type.mean(np.zeros_like(mean), own)
        lean = np.nan_to_num(mean - neutral)
        if batch.type.is_real:
            own = 1 / np.fmax(variance, 1 / own)
        else:
            lean *= 1 - smoothing
        field[batch.slots, None] = batch.type.field_for(neutral + lean, own)
        precision[batch.slots, None] = own
    return BaseDistribution(field, precision)


def log_normaliser(units: Units, start: BaseDistribution, free: Array) -> float:
    """The start's log Z over these units. Kernels hold it in float32, and this is of that."""
    rounded = np.array(start, np.float32).astype(float)
    parts = (b.type.log_normaliser(*rounded[:, b.slots, None]).sum() for b in units.batches(free))
    return float(sum(parts))


def paced(
    sampler: Sampler,
    rows: Rows,
    start: BaseDistribution,
    steps: int,
    stops: Array = ONE_STOP,
    chains: int = 128,
) -> Path:
    """A path with most steps where the weights of a pilot run on typical `rows` vary.

    The rest follow the classic schedule, which lingers where modes that a short run misses come
    to matter. The pilot is thrown away, so it adds no bias.
    """
    if sampler.plan.is_closed_form or steps < _KNOTS:
        ends = [np.array(pair) for pair in ((0.0, 1.0), *pairwise(stops))]
        return Path(start, stops, ends, [np.array([0, 1 / len(stops)])] * len(stops))
    warm = np.geomspace(sampler.warmest_beta / 2, 0.05, _KNOTS - 21, endpoint=False)
    knots = [np.concatenate([[0], warm, np.linspace(0.05, 1, 20)])]
    for first, last in pairwise(stops):
        count = 2 + int(abs(np.log(last / first)) / np.log(_KNOT_RATIO))
        knots.append(np.geomspace(first, last, count))
    each = int(np.clip(steps // sum(map(len, knots)), 2, _PILOT_STEPS))
    typical = rows[np.linspace(0, len(rows) - 1, chains).astype(int)]
    items = ((start, stops, piece, knots, each) for piece in sampler.pieces(typical))
    spread = sampler.run(_gains_between_knots, items).std(axis=0) + 1e-9
    classic = np.diff(np.interp(knots[0], _CLASSIC_BETAS, _CLASSIC_STEPS)) / STEPS
    classic = np.append(classic, np.full(len(spread) - len(classic), 1 / _KNOTS))
    shares = (1 - _CLASSIC_SHARE) * spread / spread.sum() + _CLASSIC_SHARE * classic / classic.sum()
    by_leg = np.split(shares, np.cumsum([len(own) - 1 for own in knots])[:-1])
    return Path(start, stops, knots, [np.append(0, own.cumsum()) for own in by_leg])


def forward(
    sampler: Sampler, path: Path, rows: Rows, each: int, steps: int, *, keep_states: bool = False
) -> tuple[Array, Array]:
    """(chains, stops) log weights of `each` chains for every row, and (chains, stops, slots)."""
    legs = path.legs(1 if sampler.plan.is_closed_form else steps)
    width = sampler.units.n_slots * keep_states
    items = ((path.start, path.stops, piece, legs, width) for piece in _pieces(sampler, rows, each))
    found = sampler.run(_forward, items)
    return np.ascontiguousarray(found["log_weight"]), found["slots"]


def reverse(
    free: Sampler, clamped: Sampler, up: Path, down: Path, rows: Rows, each: int, steps: int
) -> tuple[Array, Array]:
    """Chains climb `up` with a row clamped, and then go `down` the free model's path backward.

    Gives the log of each one's estimate of its row's probability under that annealing, and the
    size of the sum that was cancelled in it.
    """
    up_legs, down_betas = up.legs(max(1, steps // 10)), down.legs(steps)[0][::-1]
    pieces = _pieces(free, rows, each)
    items = ((up.start, down.start, piece, up_legs, down_betas) for piece in pieces)
    log_weights, sizes = free.run(_reverse, items, clamped).T.copy()
    return log_weights, sizes


def _pieces(sampler: Sampler, rows: Rows, each: int) -> Iterator[Piece]:
    """Every row `each` times, in sets whose chains fit in memory."""
    pick = np.arange(len(rows)).repeat(each)
    for group in sampler.row_groups(len(pick), 1):
        yield from sampler.pieces(rows[pick[group]])


# What follows runs on one piece of a set of chains, here or on a worker.


def _forward(
    sampler: Sampler,
    start: BaseDistribution,
    stops: Array,
    piece: Piece,
    legs: list[Array],
    width: int,
) -> Array:
    kind = np.float32 if sampler.units.is_real.any() else np.int8
    fields = [("log_weight", float), ("slots", kind, (width,))]
    found = np.empty((len(piece.rows), len(stops)), fields)
    for stop, (chains, log_weights) in enumerate(_climb(sampler, start, stops, piece, legs)):
        found["log_weight"][:, stop] = log_weights
        if width:
            found["slots"][:, stop] = sampler.kernels.read(chains)
    return found


def _reverse(
    free: Sampler,
    clamped: Sampler,
    up_start: BaseDistribution,
    down_start: BaseDistribution,
    piece: Piece,
    up_legs: list[Array],
    down_betas: Array,
) -> Array:
    ((chains, climbed),) = _climb(clamped, up_start, ONE_STOP, piece, up_legs)
    descent = _anneal(free, chains, piece, free.soft_weights, down_start, down_betas)
    climbed -= free.model.offset
    base = log_normaliser(free.units, down_start, free.plan.free)
    return np.column_stack([climbed + descent - base, np.abs(climbed)])


def _climb(
    sampler: Sampler, start: BaseDistribution, stops: Array, piece: Piece, legs: list[Array]
) -> Iterator[tuple[Any, Array]]:
    """At each stop, a chain for each row and the log of its unbiased estimate of that row's sum."""
    chains = sampler.chains_from(start, piece.rows, 1, piece.rng)
    base = log_normaliser(sampler.units, start, sampler.plan.free)
    log_weights = base + _log_prob_of_held(sampler, start, piece.rows)
    for stop, ends, betas in zip(stops, _ends(sampler, start, stops), legs, strict=True):
        log_weights += _anneal(sampler, chains, piece, *ends, betas)
        is_allowed = sampler.are_allowed(chains, len(log_weights))
        yield chains, np.where(is_allowed, log_weights + stop * sampler.model.offset, -np.inf)


def _ends(
    sampler: Sampler, start: BaseDistribution, stops: Array
) -> list[tuple[Array, BaseDistribution]]:
    """For each leg, the weights at its beta = 1 and the start at its beta = 0."""
    weights, nothing = (
        sampler.with_penalties(min(stops)),
        BaseDistribution(*np.zeros((2, sampler.units.n_slots))),
    )
    return [(weights * float(stops[0]), start), *[(weights, nothing)] * (len(stops) - 1)]


def _anneal(
    sampler: Sampler,
    chains: Any,
    piece: Piece,
    weights: Array,
    start: BaseDistribution,
    betas: Array,
) -> Array:
    """The log weight that each chain gains from betas[0] to betas[-1]."""
    gains = np.zeros(len(piece.rows))
    for some in bursts(sampler.kernels, piece.whole, len(betas) - 1):
        gains += sampler.kernels.importance(
            chains, weights, betas[some.start : some.stop + 1], start
        )
    return gains


def _gains_between_knots(
    sampler: Sampler,
    start: BaseDistribution,
    stops: Array,
    piece: Piece,
    knots: list[Array],
    each: int,
) -> Array:
    chains = sampler.chains_from(start, piece.rows, 1, piece.rng)
    gains = [
        _anneal(sampler, chains, piece, *ends, np.linspace(first, last, each + 1))
        for ends, own in zip(_ends(sampler, start, stops), knots, strict=True)
        for first, last in pairwise(own)
    ]
    return np.column_stack(gains)


def _log_prob_of_held(sampler: Sampler, start: BaseDistribution, rows: Array) -> Array:
    """Under the start, whose sum runs over only the cells that a row lacks."""
    units, total = sampler.units, np.zeros(len(rows))
    for batch in units.batches(sampler.partly_given):
        fields, precision = np.array(start, np.float32)[:, batch.slots, None].astype(float)
        cells = rows[:, np.searchsorted(sampler.clamped, batch.units)].astype(np.float32)
        values = units.take(batch.units).slot_values(cells).T.reshape(*batch.slots.shape, -1)
        scores = (values * (fields - precision * values / 2)).sum(axis=1)
        scores -= batch.type.log_normaliser(fields, precision)
        total += scores.sum(axis=0, where=~np.isnan(cells.T))
    return total
