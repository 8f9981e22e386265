"""Annealed importance sampling (Neal 2001), and its reverse, RAISE (Burda et al. 2015).

Chains start in a base distribution of independent units, whose Z is known, and take one sweep at
each of a rising list of betas, up to the model at beta = 1. A chain's weight is the product of the
ratios between neighbouring distributions at its states, and its mean is the ratio of the two Zs.

The calls run `AIS.log_sums`, `_forward_sums`, `Path.climb`, and then the kernel `importance`.
Pilot runs choose the base distribution and the betas. They are thrown away, so there is no bias.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pgmbm.backends import BACKENDS
from pgmbm.backends.interface import Start
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.method import Method, Question, effort_of
from pgmbm.infer.missing import by_missing_pattern, ever_given
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Piece, Sampler, bursts, neutral_start, no_allowed_state
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, columns_of, has_missing, take

#: Salakhutdinov and Murray 2008: this many steps have been taken by these betas.
STEPS = 14_500
_CLASSIC_BETAS, _CLASSIC_STEPS = (0, 0.5, 0.9, 1), (0, 500, 4500, STEPS)
_CLASSIC_SHARE = 0.3
_PILOT_CHAINS, _PILOT_STEPS, _KNOTS = 128, 16, 30


@dataclass(frozen=True, eq=False)
class Path:
    """`start`, the base distribution, is beta = 0. At 1 is the model, with soft constraints."""

    sampler: Sampler
    #: Clamped values for pilot runs, typical of those that the path will be run with.
    rows: Rows
    start: Start
    #: The length of the real run, which bounds the length of its pilot.
    steps: int = STEPS
    # Not a `cached_property`, whose lock in Python 3.11 would hold up every other thread's pilot.
    _paced: list[Array] = field(default_factory=list, init=False)

    @cached_property
    def log_start(self) -> float:
        """The start's log Z, with the model's offset."""
        total = self.sampler.model.offset
        for batch in self.sampler.units.batches(self.sampler.plan.free):
            # The kernels hold the start in float32, and this must be of what they hold.
            fields, precision = np.array(self.start, np.float32)[:, batch.slots, None].astype(float)
            total += batch.type.log_normaliser(fields, precision).sum()
        return float(total)

    def climb(self, piece: Piece, betas: Array) -> tuple[Any, Array]:
        """A chain for each row, and the log of its unbiased estimate of that row's sum."""
        chains = self.sampler.chains_from(self.start, piece.rows, 1, piece.rng)
        log_start = self.log_start + self._log_prob_of_held(piece.rows)
        return chains, log_start + self.anneal(chains, piece, betas)

    def _log_prob_of_held(self, rows: Array) -> Array:
        """Of the cells that a row gives and others lack, which `log_start` counts as free."""
        units, total = self.sampler.units, np.zeros(len(rows))
        for batch in units.batches(self.sampler.partly_given):
            fields, precision = np.array(self.start, np.float32)[:, batch.slots, None].astype(float)
            cells = rows[:, np.searchsorted(self.sampler.clamped, batch.units)].astype(np.float32)
            values = units.take(batch.units).slot_values(cells).T.reshape(*batch.slots.shape, -1)
            scores = (values * (fields - precision * values / 2)).sum(axis=1)
            scores -= batch.type.log_normaliser(fields, precision)
            total += scores.sum(axis=0, where=~np.isnan(cells.T))
        return total

    def anneal(self, chains: Any, piece: Piece, betas: Array) -> Array:
        """Each chain's log importance weight, from betas[0] to betas[-1]."""
        kernels, weights = self.sampler.kernels, self.sampler.soft_weights
        log_weights = np.zeros(len(piece.rows))
        for some in bursts(kernels, piece.whole, len(betas) - 1):
            stretch = betas[some.start : some.stop + 1]
            log_weights += kernels.importance(chains, weights, stretch, self.start)
        return log_weights

    def betas(self, steps: int) -> Array:
        if self.sampler.plan.is_closed_form:
            return np.array([0.0, 1.0])
        even = np.linspace(0, 1, steps + 1)
        if steps < _KNOTS:
            return even
        shares, knots = self._pace()
        return np.interp(even, shares, knots)

    def pilot(self, function: Callable[..., Array], *arguments: Any) -> Array:
        """function(sampler, start, piece, *arguments), for a set of chains on typical rows."""
        rows = self.rows[np.linspace(0, len(self.rows) - 1, _PILOT_CHAINS).astype(int)]
        items = ((self.start, piece, *arguments) for piece in self.sampler.pieces(rows))
        return self.sampler.run(function, items)

    def _pace(self) -> list[Array]:
        """The share of all steps taken by each of some betas.

        Most go where a pilot run's weights vary. The rest follow the classic schedule, which
        lingers where modes that a short run misses come to matter.
        """
        if self._paced:
            return self._paced
        knots = np.geomspace(self.sampler.warmest_beta / 2, 0.05, _KNOTS - 21, endpoint=False)
        knots = np.concatenate([[0], knots, np.linspace(0.05, 1, 20)])
        each = int(np.clip(self.steps // _KNOTS, 2, _PILOT_STEPS))
        stretches = np.linspace(knots[:-1], knots[1:], each + 1).T
        spread = [column.std() for column in self.pilot(_by_stretch, stretches).T]
        length = np.append(0, np.cumsum(np.add(spread, 1e-9)))
        classic = np.interp(knots, _CLASSIC_BETAS, _CLASSIC_STEPS) / STEPS
        shares = (1 - _CLASSIC_SHARE) * length / length[-1] + _CLASSIC_SHARE * classic
        self._paced.extend([shares, knots])
        return self._paced


def _by_stretch(sampler: Sampler, start: Start, piece: Piece, stretches: Array) -> Array:
    """The (chains, stretches) log weights that are gained along each run of betas."""
    path = Path(sampler, piece.rows, start)
    chains = sampler.chains_from(start, piece.rows, 1, piece.rng)
    return np.column_stack([path.anneal(chains, piece, betas) for betas in stretches])


_MIN_STEPS, _STEP_SHARE = 30, 1 / 16
# Means are mixed with uniform ones, so that no state is out of the start's reach.
_DATA_SMOOTHING, _OWN_SMOOTHING = 0.02, 0.2
#: By this many nats a pilot from the model's own means must win, to be preferred.
_MARGIN = 0.7


def fitted_path(sampler: Sampler, rows: Rows, steps: int) -> Path:
    """From the training data's base rates if the model has them, else from uniform units.

    A single sum starts at the model's own means instead if a pilot from there finds clearly more
    weight. They are not the first choice: they lean toward the modes that are easy to find.
    """
    rates, start = sampler.model.notes.base_rates, neutral_start(sampler.units)
    if rates is not None:
        start = _at_means(sampler, rates, _DATA_SMOOTHING)
    path, pilot_steps = Path(sampler, rows, start, steps), int(steps * _STEP_SHARE)
    if len(rows) > 1 or pilot_steps < _MIN_STEPS or sampler.plan.is_closed_form:
        return path
    slots = path.pilot(_cooled, pilot_steps)
    own_rates = np.column_stack([slots.mean(axis=0, dtype=float), slots.var(axis=0, dtype=float)])
    rival = replace(path, start=_at_means(sampler, own_rates, _OWN_SMOOTHING))
    return rival if _pilot(rival, pilot_steps) > _pilot(path, pilot_steps) + _MARGIN else path


def _pilot(path: Path, steps: int) -> float:
    """A pilot's log total weight, less its best chain, which may only have been lucky."""
    log_weights = path.pilot(_climbed, path.betas(steps))
    return float(np.logaddexp.reduce(np.sort(log_weights)[:-1]))


def _cooled(sampler: Sampler, start: Start, piece: Piece, sweeps: int) -> Array:
    chains = sampler.chains_from(start, piece.rows, 1, piece.rng)
    sampler.cool(chains, piece.whole, sweeps)
    return sampler.kernels.read(chains)


def _climbed(sampler: Sampler, start: Start, piece: Piece, betas: Array) -> Array:
    return Path(sampler, piece.rows, start).climb(piece, betas)[1]


def _at_means(sampler: Sampler, rates: Array, smoothing: float) -> Start:
    """`rates` holds each slot's mean and variance, or NaN where it is to stay neutral."""
    field, precision = neutral_start(sampler.units)
    for batch in sampler.units.batches(sampler.plan.free):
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
    return Start(field, precision)


#: With no effort given, one sum grows toward this error while its work, in units of `Plan.cost`,
#: stays under about a minute on two cores, if its backend is a compiled one.
_DEFAULT_ERROR, _DEFAULT_WORK = 0.03, 5e11
#: A requested error is given up at this many times the first run's work.
_MAX_GROWTH = 1000
#: The share of a log-weight that sums in float32 may be off by.
_ROUNDING = 1e-6
#: A short path is enough for a row that lacks only a few of its cells.
_FEWEST_ROW_STEPS = 100


@dataclass(frozen=True)
class AIS(Method):
    """With no options, log Z is run again with more effort until its error is 0.03."""

    name = "ais"
    answers: ClassVar[tuple[Question, ...]] = (Question.LOG_Z, Question.LOG_PROB)

    chains: int | None = None
    #: The steps along the path, each of which is one sweep.
    sweeps: int | None = None
    target_error: float | None = None

    def log_sums(self, query: Query, clamped: Array, rows: Rows, what: str) -> Estimate[Array]:
        sums = _forward_sums(self, query, clamped, rows)
        diagnostics = {
            "ess": float(np.median(sums.ess)),
            "chains": sums.chains,
            "sweeps": sums.steps,
        }
        warning = sums.warning(what, self.target_error)
        return estimate(
            sums.value, sums.stderr, self.name, diagnostics, [warning], sums.log_weights
        )

    def for_rows(self, rows: Rows) -> "AIS":
        """Rows with missing values take `chains` and `sweeps` as a ceiling; others ignore them."""
        chains = sweeps = None
        if has_missing(rows):
            sweeps = int(np.clip(50_000 // len(rows), _FEWEST_ROW_STEPS, 2000))
            sweeps = min(sweeps, max(self.sweeps or sweeps, _FEWEST_ROW_STEPS))
            if self.chains and self.chains < 512:
                chains = int(np.clip(2 * self.chains // len(rows), 4, 128))
        return replace(self, chains=chains, sweeps=sweeps)


@dataclass(frozen=True)
class RAISE(AIS):
    """Runs the path backward from each row, so it gives log-probabilities but no log Z."""

    name = "raise"
    answers = (Question.LOG_PROB,)

    def log_prob(self, query: Query, rows: Rows) -> Estimate[Array]:
        value, error = np.zeros((2, len(rows)))
        (complete, patterns), warnings = by_missing_pattern(rows), []
        for numbers in filter(len, [complete, *patterns]):
            clamped, some = ever_given(query.model.units.observed, take(rows, numbers))
            sums = _reverse_sums(self, query, clamped, some)
            value[numbers], error[numbers] = sums.value, sums.stderr
            warnings.append(sums.warning("the rows by RAISE", self.target_error))
        return estimate(value, error, self.name, {}, list(filter(None, warnings))[:1])


class Sums(NamedTuple):
    """One estimate a row, of the log of a sum."""

    value: Array
    stderr: Array
    ess: Array
    chains: int
    steps: int
    #: (rows, chains)
    log_weights: Array

    def warning(self, what: str, target_error: float | None = None) -> str | None:
        ess, error = np.median(self.ess), self.stderr.max()
        # With fewer effective chains than this, the standard error is itself unreliable.
        if ess < max(min(100, self.chains / 4), min(8, self.chains / 2), 1.01):
            return (
                f"the estimate of {what} is not to be trusted, nor is its error: the effective "
                f"sample size is {ess:.1f} of {self.chains} chains; try over {self.steps} sweeps"
            )
        if target_error is not None and error > target_error:
            return f"the error of {what} is still {error:.2g} after {self.steps} sweeps"
        return None


def _forward_sums(method: AIS, query: Query, clamped: Array, rows: Rows) -> Sums:
    """The log of the total weight of the states that agree with each row. NaN is summed out.

    The weight itself is estimated without bias, so its log errs low.
    """
    is_single = len(rows) == 1
    each = _chains(method, len(rows))
    steps = method.sweeps or (STEPS if is_single else 500)
    target, limit = method.target_error, _MAX_GROWTH * each * max(steps, STEPS // len(rows))
    sampler = Sampler(
        query, clamped, each * len(rows), limit / each if target else steps, rows=rows
    )
    if not effort_of(method) and is_single and BACKENDS[sampler.kernels.name].is_compiled:
        target, limit = _DEFAULT_ERROR, int(_DEFAULT_WORK / sampler.plan.cost)
    path = fitted_path(sampler, rows, steps)
    while True:
        betas = path.betas(steps)
        items = ((path.start, piece, betas) for piece in _pieces(sampler, rows, each))
        sums = _summarise(sampler.run(_forward, items), each, len(betas) - 1, sampler)
        room = limit / (each * steps)
        if target is None or room < 2 or not sums.warning("", target):
            return sums
        growth = min(room, float(np.clip(1.3 * (sums.stderr.max() / target) ** 2, 2, 300)))
        # Uneven weights call for longer runs; even ones only for more.
        longer = growth**0.5 if np.median(sums.ess) < each / 2 else 1
        each, steps = int(each * growth / longer), int(np.ceil(steps * longer))


def _reverse_sums(method: AIS, query: Query, clamped: Array, rows: Rows) -> Sums:
    """The log-probability of each row under the annealing process, run backward from that row.

    This errs low where the forward estimate of log Z makes a likelihood err high.
    """
    inputs = query.model.units.inputs
    each, steps = _chains(method, len(rows)), method.sweeps or STEPS
    free = Sampler(query, inputs, each * len(rows), steps)
    query = replace(query, runtime=replace(query.runtime, backend=free.kernels.name))
    up_steps = max(1, steps // 10)
    up = fitted_path(Sampler(query, clamped, 0, 0, free.plan.layout), rows, up_steps)
    given = columns_of(rows if len(inputs) else rows[:1], np.isin(clamped, inputs))
    down = fitted_path(free, given, steps)
    up_betas = up.betas(up_steps)
    items = (
        (up.start, down.start, piece, up_betas, down.betas(steps)[::-1])
        for piece in _pieces(free, rows, each)
    )
    log_weights, sizes = free.run(_reverse, items, up.sampler).T.copy()
    sums = _summarise(log_weights, each, steps, free)
    # A log-probability is the difference of two sums, and is rounded as they are.
    rounding = _ROUNDING * sizes.reshape(-1, each).min(axis=1)
    return sums._replace(stderr=np.hypot(sums.stderr, rounding))


def _chains(method: AIS, n_rows: int) -> int:
    if method.chains == 1:
        raise InvalidValueError("importance sampling needs at least 2 chains to tell its error")
    return method.chains or int(np.clip(1024 // n_rows, 4, 128))


def _pieces(sampler: Sampler, rows: Rows, each: int) -> Iterator[Piece]:
    """Every row `each` times, in sets whose chains fit in memory."""
    pick = np.arange(len(rows)).repeat(each)
    for group in sampler.row_groups(len(pick), 1):
        yield from sampler.pieces(rows[pick[group]])


def _forward(sampler: Sampler, start: Start, piece: Piece, betas: Array) -> Array:
    return _climb(sampler, start, piece, betas)[1]


def _reverse(
    free: Sampler,
    clamped: Sampler,
    up_start: Start,
    down_start: Start,
    piece: Piece,
    up_betas: Array,
    down_betas: Array,
) -> Array:
    """Each chain's log weight, and the size of the sum that was cancelled in it."""
    chains, climbed = _climb(clamped, up_start, piece, up_betas)
    down = Path(free, piece.rows, down_start)
    log_weights = climbed + down.anneal(chains, piece, down_betas) - down.log_start
    return np.column_stack([log_weights, np.abs(climbed - free.model.offset)])


def _climb(sampler: Sampler, start: Start, piece: Piece, betas: Array) -> tuple[Any, Array]:
    """Chains that end in a forbidden state get weight 0, since the path only penalised those."""
    chains, log_weights = Path(sampler, piece.rows, start).climb(piece, betas)
    return chains, np.where(sampler.are_allowed(chains, len(log_weights)), log_weights, -np.inf)


def _summarise(log_weights: Array, each: int, steps: int, sampler: Sampler) -> Sums:
    log_weights = log_weights.reshape(-1, each)
    top = log_weights.max(axis=1)
    if (top == -np.inf).any():
        raise no_allowed_state()
    weights = np.exp(log_weights - top[:, None])
    mean = weights.mean(axis=1)
    value = top + np.log(mean)
    spread = weights.std(axis=1, ddof=1) / mean / np.sqrt(each)
    rounding = _ROUNDING * (len(sampler.units) + np.abs(value - sampler.model.offset))
    ess = weights.sum(axis=1) ** 2 / (weights**2).sum(axis=1)
    return Sums(value, np.hypot(spread, rounding), ess, each, steps, log_weights)
