"""What Markov chain methods share: recording and checking draws, and averaging over them.

`gibbs.py` and `tempering.py` move the chains. Errors come from the spread between chains.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from pgmbm.backends.interface import FORBIDDEN
from pgmbm.infer import constrained
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.method import Method, Question, effort_of, no_effect
from pgmbm.infer.missing import ever_given
from pgmbm.infer.population import jackknife
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Sampler, always_given, neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, require_room
from pgmbm.ir.units import Units

SWEEPS, BURN_IN, _ROW_BURN_IN, SAMPLE_THIN = 4000, 1000, 200, 10
#: Fewer draws from a chain would tell too little about its mixing.
_DIAGNOSTIC_DRAWS = 20
#: They stand in for a row's chain if that breaks a hard constraint.
_SPARE_CHAINS = 4
NOT_MIXED = "the chains have not mixed"
_MAX_WEIGHT, _MAX_SIGMA = 1e30, 1e15
#: Past this many values, mixing is judged on an even sample of the slots, and no fewer than these.
_WATCHED_VALUES, _WATCHED_SLOTS = 2**25, 4096


@dataclass(frozen=True)
class Draws:
    """What `draw` gives. A unit has one slot, or one for each of its categories."""

    #: (draws, rows, chains, slots), or (draws, slots) from `sample` and `sample_each`
    slots: Array
    method: str
    diagnostics: dict[str, float]
    warnings: tuple[str, ...]


#: (draws, rows, slots) values -> a mean over the draws
Statistic: TypeAlias = Callable[[Array], Array]


class Average(NamedTuple):
    """`finish` of the mean of a statistic, whose first axis is the rows unless it pools them."""

    statistic: Statistic
    finish: Callable[[Array], Array] = lambda mean: mean
    pools_rows: bool = False
    #: How far one draw can move each result. A state that was never drawn shows no spread, so no
    #: error is less than one draw's share of this.
    resolution: Array | float = 0.0


class Job(NamedTuple):
    """`each` chains for every row of clamped values, and their sweeps before and between draws."""

    rows: Array
    each: int
    burn_in: int
    thin: int = 1
    #: One state of all units, or one for each of a row's chains, to start from.
    initial: Any = None


def watched_slots(free: Array, n_draws: int) -> Array:
    """Those on which mixing is judged: all, or an even sample where that would fill memory."""
    step = min(-(-n_draws * len(free) // _WATCHED_VALUES), len(free) // _WATCHED_SLOTS)
    return free[:: max(1, step)]


class Record:
    """The last `kept` of `count` draws whole, and the `watched` slots of them all."""

    def __init__(self, sampler: Sampler, chains: int, count: int, kept: int) -> None:
        free = sampler.units.slots(sampler.plan.free)
        self.count, self.watched = count, watched_slots(free, count * chains)
        self.whole: list[Array] = []
        self.series: list[Array] = []
        self._to_skip = count - kept

    def add(self, draws: Array) -> None:
        """(draws, chains, slots)"""
        self.series.append(draws[..., self.watched])
        if self._to_skip < len(draws):
            self.whole.append(draws[max(0, self._to_skip) :])
        self._to_skip -= len(draws)


@dataclass(frozen=True)
class MarkovChain(Method, ABC):
    """A method whose chains have the model's distribution in equilibrium."""

    answers: ClassVar[tuple[Question, ...]] = (
        Question.MEANS,
        Question.AVERAGES,
        Question.SAMPLES,
        Question.TRACE,
    )
    #: The chains that run for each one whose draws are kept, and the most that `sample` keeps.
    replicas: ClassVar[int] = 1
    most_chains: ClassVar[int] = 256
    #: What to try when the chains have not mixed.
    remedy: ClassVar[str] = "longer chains, more burn_in or thin"

    chains: int | None = None
    sweeps: int | None = None
    burn_in: int | None = None
    thin: int | None = None
    target_error: float | None = None

    @abstractmethod
    def run(self, sampler: Sampler, job: Job, record: Record) -> dict[str, float]:
        """Burn in the chains, and fill the record. Returns diagnostics."""

    @abstractmethod
    def faults(
        self, series: Array, each: int, has_mixed: bool, diagnostics: dict[str, float]
    ) -> list[str]:
        """Warnings that R-hat cannot give, about (draws, chains, series) values."""

    def means(self, query: Query, clamped: Array, rows: Rows, wanted: Array) -> Estimate[Array]:
        clamped, rows = ever_given(clamped, rows)
        what = means_of_draws(query.model.units, always_given(clamped, rows), wanted)
        return self.average(query, clamped, rows, what)

    def average(self, query: Query, clamped: Array, rows: Rows, what: Average) -> Estimate[Array]:
        return _average(query, clamped, rows, what)

    def sample(self, query: Query, clamped: Array, row: Array, count: int) -> Draws:
        """(count, slots) draws given one row: the last ones of its chains."""
        self.refuse("sweeps", "target_error", on="draws")
        chains = self.chains or int(np.clip(count, 16, self.most_chains))
        kept, thin = -(-count // chains), self.thin or SAMPLE_THIN
        made = max(_DIAGNOSTIC_DRAWS, kept)
        sampler = sampler_for(query, clamped, chains, made * thin)
        draws = draw(sampler, row, chains, made, thin, kept=kept)
        return replace(draws, slots=draws.slots.reshape(kept * chains, -1)[-count:])

    def sample_each(self, query: Query, clamped: Array, rows: Array) -> Draws:
        """(rows, slots): one draw given each row, with no test of mixing."""
        self.refuse("sweeps", "thin", "target_error", on="one draw a row")
        each = self.chains or (_SPARE_CHAINS if np.isinf(query.parameters).any() else 1)
        sampler = sampler_for(query, clamped, each * len(rows), 1, rows)
        groups = sampler.row_groups(len(rows), each)
        parts = [draw(sampler, rows[some], each, 1, 1, burn_in=_ROW_BURN_IN) for some in groups]
        warnings = tuple(warning for part in parts for warning in part.warnings)[:1]
        return Draws(np.concatenate([p.slots[0, :, 0] for p in parts]), self.name, {}, warnings)

    def refuse(self, *names: str, on: str) -> None:
        """For the options that a query does not read."""
        for name in effort_of(self):
            if name in names:
                raise no_effect(name, f"on {on}", [k for k in self.options() if k not in names])


def markov_chain(query: Query) -> MarkovChain:
    assert isinstance(query.method, MarkovChain), "only chains answer this question"
    return query.method


def sampler_for(
    query: Query, clamped: Array, chains: int, sweeps: int, rows: Rows | None = None
) -> Sampler:
    """A sampler sized for this job, with its method's burn-in and replicas."""
    require_within_float32(query, clamped if rows is None else always_given(clamped, rows))
    method = markov_chain(query)
    burn_in = BURN_IN if method.burn_in is None else method.burn_in
    return Sampler(query, clamped, chains * method.replicas, burn_in + sweeps, rows=rows)


def require_within_float32(query: Query, clamped: Array) -> None:
    units = query.model.units
    free = np.setdiff1d(units.gaussians, clamped)
    if len(faulty := free[np.abs(np.log(units.sigma[free])) > np.log(_MAX_SIGMA)]):
        raise InvalidValueError(
            f"at this temperature {units.label(faulty[0])!r} has a sigma of "
            f"{units.sigma[faulty[0]]:.3g}, but chains need {1 / _MAX_SIGMA:g} to {_MAX_SIGMA:g}; "
            f"rescale the unit, or use an exact method"
        )
    is_finite = query.parameters > -np.inf
    limit = _MAX_WEIGHT if is_finite.all() else FORBIDDEN / 1000
    if (largest := np.abs(query.parameters[is_finite]).max(initial=0)) > limit:
        raise InvalidValueError(
            f"at this temperature a weight is {largest:.3g}, but chains need at most {limit:g}; "
            f"raise the temperature, or use anneal or an exact method"
        )


def draw(
    sampler: Sampler,
    rows: Array,
    each: int,
    count: int,
    thin: int,
    *,
    burn_in: int = BURN_IN,
    initial: Any = None,
    kept: int | None = None,
) -> Draws:
    """`count` draws from `each` chains for every row. The method's own `burn_in` comes first.

    With `kept`, only that many of the last are returned, and the others serve the diagnostics.
    """
    method, units, kept = markov_chain(sampler.query), sampler.units, kept or count
    shape = kept, len(rows) * each, units.n_slots
    require_room("sampling", shape, 12, "ask for fewer chains or draws")
    record = Record(sampler, len(rows) * each, count, kept)
    burn_in = burn_in if method.burn_in is None else method.burn_in
    diagnostics = method.run(sampler, Job(rows, each, burn_in, thin, initial), record)
    slots = np.concatenate(record.whole).reshape(kept, len(rows), each, units.n_slots)

    watched = record.watched
    series: Array = np.concatenate(record.series).reshape(count, len(rows), each, len(watched))
    del record
    series = series.swapaxes(1, 2).reshape(count, each, -1)
    is_discrete = np.tile(~units.is_real[units.slot_unit[watched]], len(rows))
    r_hat, ess, warning = mixing(series, is_discrete)
    warnings = []
    if warning:
        warnings.append(f"{warning}; try {method.remedy}")
    warnings += method.faults(series, each, warning is None, diagnostics)
    if (share := diagnostics.get("allowed_share", 1)) < 0.5:
        warnings.append(
            f"only {share:.0%} of the chains found a state that the hard constraints allow, and "
            f"the others are copies of those or came from a search, so errors may be too small; "
            f"try more burn_in"
        )
    warnings += _unresolved_gaussians(sampler, slots[-1])
    return Draws(slots, method.name, {"r_hat": r_hat, "ess": ess, **diagnostics}, tuple(warnings))


def _unresolved_gaussians(sampler: Sampler, slots: Array) -> list[str]:
    """A warning about the first Gaussian whose noise is lost in the rounding of its value."""
    units = sampler.units
    free = units.gaussians[np.isin(units.gaussians, sampler.plan.free)]
    sizes = np.abs(slots[..., units.first_slot[free]]).max(axis=(0, 1))
    return [
        f"{units.label(free[i])!r} is near {sizes[i]:.3g}, where the chains' float32 cannot "
        f"resolve its sigma of {units.sigma[free[i]]:.3g}; centre that unit"
        for i in np.flatnonzero(np.spacing(sizes) > units.sigma[free] / 4)[:1]
    ]


def new_chains(sampler: Sampler, job: Job, rungs: int = 1) -> Any:
    """(rows x each x rungs) chains, in the job's initial states or else uniform."""
    rows, each, _, _, initial = job
    shape = len(rows) * each * rungs, sampler.units.n_slots
    require_room("sampling", shape, 8, "ask for fewer chains")
    chains = sampler.chains_from(neutral_start(sampler.units), rows, each * rungs)
    sampler.rows = rows
    if initial is not None:
        states, _ = full_states(sampler.units, initial)
        if len(states) not in (1, each):
            raise InvalidValueError(f"{len(states)} initial states were given for {each} chains")
        free = np.sort(sampler.plan.free)
        pick = np.arange(len(rows) * each).repeat(rungs) % len(states)
        sampler.kernels.write(chains, free, states[:, free], pick)
    return chains


def replace_forbidden(
    sampler: Sampler, chains: Any, shape: tuple[int, int, int]
) -> dict[str, float]:
    """Copy an allowed state over each chain that breaks a hard constraint.

    `shape` is (rows, ladders, rungs), where a ladder is tempering's chains at all temperatures, or
    one Gibbs chain. The state comes from the same ladder if it has one, else from the same row.
    Gives the share of ladders that had an allowed state.
    """
    is_allowed = sampler.are_allowed(chains, math.prod(shape)).reshape(shape)
    if is_allowed.all():
        return {}
    has_allowed = np.asarray(is_allowed.any(axis=2))
    if not has_allowed.any(axis=1).all():
        return _restart(sampler, chains, shape, np.flatnonzero(~has_allowed.any(axis=1)))
    pick = np.arange(is_allowed.size).reshape(shape)
    pick = np.take_along_axis(pick, _donors(is_allowed), axis=2)
    pick = np.take_along_axis(pick, _donors(has_allowed)[..., None], axis=1)
    everyone = np.arange(len(sampler.units))
    sampler.kernels.write(chains, everyone, sampler.states(chains), pick.ravel())
    return {"allowed_share": float(has_allowed.mean())}


def _restart(
    sampler: Sampler, chains: Any, shape: tuple[int, int, int], lost: Array
) -> dict[str, float]:
    """Search for states for the rows in which no chain is allowed."""
    query, rows = sampler.query, np.asarray(sampler.rows[lost], float)
    found, are_samples = constrained.starts(query, sampler.clamped, rows, shape[1])
    states = sampler.states(chains).astype(float).reshape(*shape, -1)
    states[lost] = found.reshape(len(lost), shape[1], 1, -1)
    everyone, pick = np.arange(len(sampler.units)), np.arange(math.prod(shape))
    sampler.kernels.write(chains, everyone, states.reshape(len(pick), -1), pick)
    return replace_forbidden(sampler, chains, shape) | ({} if are_samples else {"allowed_share": 0})


def _donors(is_allowed: Array) -> Array:
    """Indices on the last axis: its own where a chain is allowed, else those of allowed chains."""
    places = np.arange(is_allowed.shape[-1])
    allowed_first = np.argsort(~is_allowed, axis=-1, kind="stable")
    turn = places % np.maximum(1, is_allowed.sum(axis=-1, keepdims=True))
    return np.where(is_allowed, places, np.take_along_axis(allowed_first, turn, axis=-1))


_GROUPS, _MAX_SWEEPS = 32, 2**20
# What one run may record; a longer run is thinned.
_MAX_CELLS, _MAX_DRAWS, _MIN_DRAWS_EACH = 2**24, 2**16, 20


def _average(query: Query, clamped: Array, rows: Rows, what: Average) -> Estimate[Array]:
    """The error is the jackknife's over groups of chains, or over stretches of time where chains
    are few. With a `target_error`, further runs are averaged in until it is met.
    """
    statistic, finish, pools_rows, resolution = what
    method, is_single = markov_chain(query), len(rows) == 1
    each = method.chains or (64 if is_single else 4)
    sweeps, target = method.sweeps or (SWEEPS if is_single else 200), method.target_error or np.inf
    planned = sweeps if method.target_error is None else _MAX_SWEEPS
    sampler = sampler_for(query, clamped, each * len(rows), planned, rows)
    total, n_draws, spent = np.zeros(()), 0, 0
    while True:
        count, thin = _spacing(sampler, each, sweeps)
        parts, worst = _run(sampler, rows, each, count, thin, statistic)
        means = np.sum(parts, axis=0) if pools_rows else np.concatenate(parts, axis=1)
        total, n_draws, spent = total + count * means, n_draws + count, spent + sweeps
        value, stderr = jackknife(total / n_draws, finish)
        stderr = np.maximum(stderr, resolution / (each * n_draws))
        error = stderr.max(initial=0)
        is_met = error <= target and not worst.warnings
        if is_met or method.target_error is None or spent >= _MAX_SWEEPS:
            break
        # Too few draws to fill the groups cannot be averaged with a longer run's.
        if worst.warnings or each * count < _GROUPS:
            total, n_draws = np.zeros(()), 0
        if not n_draws or thin == 1:
            sweeps *= 2
    missed = f"the error is still {error:.2g} after {spent} sweeps" if error > target else None
    diagnostics = {**worst.diagnostics, "chains": each, "sweeps": spent}
    return estimate(value, stderr, worst.method, diagnostics, [*worst.warnings, missed])


def _spacing(sampler: Sampler, each: int, sweeps: int) -> tuple[int, int]:
    """How many draws to take from a chain, and the sweeps between them."""
    room = min(_MAX_DRAWS, _MAX_CELLS // max(1, sampler.units.n_slots)) // each
    thin = max(markov_chain(sampler.query).thin or 1, -(-sweeps // max(_MIN_DRAWS_EACH, room)))
    return max(2, sweeps // thin), thin


def _run(
    sampler: Sampler, rows: Rows, each: int, count: int, thin: int, statistic: Statistic
) -> tuple[list[Array], Draws]:
    """For each batch of rows, the statistic in each group of draws; and the worst diagnostics."""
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
    return parts, max(runs, key=lambda run: (len(run.warnings), run.diagnostics["r_hat"]))


def _as_given(sampler: Sampler, slots: Array, rows: Array) -> Array:
    """Put back the float64 values of clamped Gaussians, which chains round to float32."""
    is_gaussian = sampler.units.is_real[sampler.clamped]
    if is_gaussian.any():
        slots = slots.astype(float)
        places, given = sampler.units.first_slot[sampler.clamped[is_gaussian]], rows[:, is_gaussian]
        slots[..., places] = np.where(np.isnan(given), slots[..., places], given)
    return slots


def means_of_draws(units: Units, fixed: Array, wanted: Array) -> Average:
    """What `Method.means` gives, where the `fixed` units are clamped in every row."""
    own, slots = units.take(wanted), units.slots(wanted)
    gaussians = own.first_slot[own.gaussians]
    is_free = ~np.isin(wanted[own.gaussians], fixed)

    def first_and_second(values: Array) -> Array:
        squares = values[..., slots[gaussians]].astype(float) ** 2
        return np.hstack([values.mean(axis=0, dtype=float)[:, slots], squares.mean(axis=0)])

    def centred(means: Array) -> Array:
        variances = means[:, len(slots) :] - means[:, gaussians] ** 2
        return np.hstack([means[:, : len(slots)], np.maximum(variances, 0) * is_free])

    resolution = np.append(jumps(units, fixed)[units.slot_unit[slots]], np.zeros(len(gaussians)))
    return Average(first_and_second, centred, resolution=resolution)


def jumps(units: Units, clamped: Array) -> Array:
    """How far each unit's slots move when it changes state: 0 if Gaussian or unable to."""
    sizes = (units.n_states > 1) * np.where(units.is_spin, 2.0, 1.0)
    sizes[clamped] = 0
    return sizes


MIN_DRAWS = 4
_SERIES_EXAMINED = 32


class Mixing(NamedTuple):
    """The worst figures over all series, and what to tell the user if they are bad."""

    r_hat: float
    ess: float
    warning: str | None


def mixing(draws: Array, is_discrete: Array) -> Mixing:
    """For (draws, chains, series) values. Each chain's halves are compared as two chains."""
    n, total = len(draws) // 2, draws.shape[0] * draws.shape[1]
    if len(draws) < MIN_DRAWS:
        return Mixing(np.nan, np.nan, None)
    if draws.shape[2] == 0:
        return Mixing(1.0, total, None)
    halves = np.concatenate([draws[:n], draws[-n:]], axis=1)
    halves = halves - draws[0, 0]  # float32 sums would lose the spread beside a large mean
    m = halves.shape[1]
    # The added variance keeps a few chance repeats of a rare state from passing for a stuck chain.
    floor = np.where(is_discrete, 8 / (m * n), 1e-300)
    within = halves.var(axis=0, ddof=1).mean(axis=0, dtype=float) + floor
    between = halves.mean(axis=0, dtype=float).var(axis=0, ddof=1)
    squared = (n - 1) / n + between / within
    worst = np.argsort(squared)[-_SERIES_EXAMINED:]
    r_hat = float(np.sqrt(max(1, squared.max())))
    ess = float(_effective_sizes(halves[:, :, worst], between[worst], floor[worst]).min())

    # Short chains disagree by chance, so allow for that at a very low false-alarm rate.
    chance = (8 * np.sqrt(2 / (m - 1)) + 40 / (m - 1)) / n
    if r_hat**2 < 1.2 + chance and ess >= min(100, total / 20):
        return Mixing(r_hat, ess, None)
    warning = f"{NOT_MIXED} (R-hat {r_hat:.2f}, effective sample size {ess:.0f} of {total})"
    return Mixing(r_hat, ess, warning)


def _effective_sizes(chains: Array, between: Array, floor: Array) -> Array:
    """By Geyer's initial positive sequence. A gap between chains is a correlation at every lag."""
    n, m, _ = chains.shape
    spectrum = np.fft.rfft(chains - chains.mean(axis=0, dtype=float), 2 * n, axis=0)
    covariance = np.fft.irfft((np.abs(spectrum) ** 2).mean(axis=1), axis=0)[:n] / n + between
    correlation = covariance / (covariance[0] + floor)
    correlation[0] = 1
    pairs = correlation[: n - 1 : 2] + correlation[1:n:2]
    time = 2 * (pairs * np.logical_and.accumulate(pairs > 0)).sum(axis=0) - 1
    return n * m / np.maximum(time, 1)
