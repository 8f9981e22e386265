"""The checks of a run: its learning curve, and whether it has collapsed.

Each check scores a sample of the training rows, with log Z from `tracking.py`. A method that
`recovers` is also calibrated there. For any other, a check changes no weight and no draw.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters
from pgmbm.ir.units import Role, Units
from pgmbm.train.calibration import calibration
from pgmbm.train.clusters import principal_axes
from pgmbm.train.history import DataMatch, Epoch
from pgmbm.train.learner import Learner
from pgmbm.train.merging import Merging
from pgmbm.train.objective import Job
from pgmbm.train.tracking import Population, Tracker, evenly_drawn

_MOST_CELLS, _MATCHED_SLOTS, _MATCHED_SAMPLES, _COMPONENTS = 2**22, 128, 256, 4
_FEW_CHECKS, _STEPS_PER_CHECK, _ROWS_FOR_MERGING = 4, 200, 512
#: A step of fewer rows and chains than this pays for only a part as much checking.
_FULL_STEP = 100
#: With more slots, the samples of a check would take several times the memory of training.
_MOST_WATCHED_SLOTS = 2**17

#: If a smaller share of the last check's chains count, it is made again with longer runs.
_LEAST_EFFECTIVE = 1 / 3
#: Those aim at this error in a basin's share, with at most so many times the work of training.
_SHARE_ERROR, _MOST_WORK = 0.025, 3
#: One sample would itself miss a share by 0.01, so the last check takes up to this many.
_MOST_SAMPLES = 8


class _Effort(NamedTuple):
    checks: int
    #: Beyond the first few checks, the steps that pay for each.
    steps: int
    rows: int
    clusters: int
    #: The work of all checks but the last, and of the last, as shares of that of training.
    along: float
    at_end: float


_WATCHING = _Effort(20, 1500, 256, 3, 0.01, 0.01)
_RECOVERING = _Effort(10, _STEPS_PER_CHECK, 2048, 11, 0.15, 0.3)


class Score(NamedTuple):
    """The sample's mean log-likelihood. The error is 0 if that is exact."""

    value: float
    stderr: float
    log_z: float | None = None


class Best(NamedTuple):
    model: Model
    epoch: int
    score: Score


class Checks:
    def __init__(self, job: Job, row_weights: Array) -> None:
        objective, units = job.options.objective(), job.model.units
        self._effort = effort = _RECOVERING if objective.recovers else _WATCHING
        self._width = min(1, max(job.batch_size, job.options.chains or 0) / _FULL_STEP)
        steps = int(job.n_steps * self._width)
        usual = max(min(_FEW_CHECKS, steps // _STEPS_PER_CHECK), steps // effort.steps)
        is_affordable = (
            units.n_slots <= _MOST_WATCHED_SLOTS or objective.recovers or objective.is_exact
        )
        usual = int(np.clip(usual, 1, effort.checks)) * (objective.is_watched and is_affordable)
        #: How many there are in a round. A short run has fewer, as each has a cost of its own.
        self.count = usual if job.options.checks is None else job.options.checks
        #: The share of `seconds` that is left for training, since the last check follows it.
        self.time_share = 1 / (1 + effort.at_end * bool(self.count))
        #: How many nats a row a run must lose to have fallen far.
        self.margin = max(1.0, 0.1 * np.count_nonzero(units.role == Role.VISIBLE))
        self.best: Best | None = None
        self._tracked: tuple[Learner, Tracker] | None = None
        #: The tracker's chains as `Tracker.state` gives them, and the parameters that they follow.
        self._followers: dict[str, Array] = {}
        self._merging: tuple[Learner, Merging] | None = None
        self._final: Population | None = None
        self._sample = partial(_sample, job, row_weights, effort.rows * bool(self.count))
        self._rows, self._weights = self._sample(0)

    def is_due(self, before: float, now: float) -> bool:
        """After an epoch that took the run from one fraction of its length to another."""
        return int(now * self.count + 1e-9) > int(before * self.count + 1e-9)

    def start_again(self) -> None:
        """For weights that do not continue the last ones."""
        self._followers = {}

    def score(self, learner: Learner, epochs: Sequence[Epoch], *, is_last: bool = False) -> Score:
        """After these epochs. Their number seeds it, so that a resumed run draws alike."""
        job, effort, number = learner.job, self._effort, len(epochs)
        tracker = self._begun(learner, np.random.default_rng([number, is_last]))
        if len(job.model.units.inputs):
            return Score(*tracker.mean_log_weight(learner.parameters()))
        sweeps = max(job.batch_size, job.options.chains or 0) * (2 + job.options.curves().k(1, 0.5))
        step = sweeps * tracker.kernels.plan.cost
        checked = next((e.number for e in reversed(epochs) if e.log_z is not None), 0)
        steps = min((number - checked) * job.steps_per_epoch, learner.n_steps)
        along = effort.along * step * (steps or min(job.n_steps, _STEPS_PER_CHECK))
        work = step * learner.n_steps
        if not job.options.objective().recovers or not learner.n_steps:
            at_end = work * effort.at_end if is_last else None
            population = self._watched(tracker, learner.parameters(), along, at_end)
        else:
            # A large step is measured only roughly, so a second one follows at the end.
            for each in (along, work * effort.at_end) if is_last else (along,):
                population = self._calibrated(learner, tracker, each)
            is_rough = population.ess < _LEAST_EFFECTIVE * len(population.log_weights)
            # Between basins the odds rest on annealing alone, which errs low if it is short.
            is_split = tracker.share_error > 0 and not population.is_exact
            needed = effort.at_end * (tracker.share_error / _SHARE_ERROR) ** 2
            times = self._width * min(max(1, needed), _MOST_WORK)
            is_worth_it = (is_rough or is_split) and times > 1.5 * effort.at_end
            if is_last and is_worth_it and job.options.seconds is None:
                population = self._calibrated(learner, tracker, work * times, is_final=True)
        self._final = population if is_last else None
        value, stderr = tracker.mean_log_weight(learner.parameters())
        log_z = population.log_z
        return Score(value - log_z, math.hypot(stderr, population.stderr), log_z)

    def note_first(self, learner: Learner) -> None:
        """Score the weights that the run began with, if that was put off. They may be its best."""
        tracker, model = self._begun(learner, np.random.default_rng(0)), learner.job.model
        value, stderr = tracker.mean_log_weight(first := parameters(model))
        score = Score(value, stderr)
        if not len(model.units.inputs):
            found = tracker.exactly(first, 0, sampled=False) or tracker.annealed(first, 0)
            score = Score(value - found.log_z, math.hypot(stderr, found.stderr), found.log_z)
        if self.best is None or score.value > self.best.score.value:
            self.best = Best(model, 0, score)

    def _begun(self, learner: Learner, rng: np.random.Generator) -> Tracker:
        if self._tracked is None or self._tracked[0] is not learner:
            rows = self._rows, self._weights, self._effort.clusters
            self._tracked = learner, Tracker(learner.job, learner.objective, *rows)
        self._tracked[1].begin(rng)
        return self._tracked[1]

    def _watched(
        self, tracker: Tracker, parameters: Array, work: float, at_end: float | None
    ) -> Population:
        if found := tracker.exactly(parameters, work, sampled=at_end is not None):
            return found
        found = tracker.annealed(parameters, at_end or work / 2)
        if old := self._followers:
            new = tracker.followed(tracker.restored(old), old["parameters"], parameters, work / 2)
            # Either errs low if it misses a mode, and hardly ever high by more than a nat or two.
            found = max(found, new, key=lambda each: each.log_z)
        self._followers = {} if at_end else tracker.state(found) | {"parameters": parameters}
        return found

    def _calibrated(
        self, learner: Learner, tracker: Tracker, work: float, *, is_final: bool = False
    ) -> Population:
        before = learner.parameters()
        drawn = tracker.exactly(before, work, sampled=True)
        drawn = drawn or tracker.with_stray_mode(tracker.annealed(before, work), before)
        shares = None
        if is_final and tracker.share_error and not drawn.is_exact:
            n_samples = min(_MOST_SAMPLES, math.ceil(len(learner.job.rows) / len(self._rows)))
            shares = tracker.basin_shares(before, map(self._sample, range(n_samples)))
        for is_bold in (True, False) if drawn.is_exact else (False,):
            move, population = calibration(learner, tracker, drawn, shares, is_bold=is_bold)
            learner.shift(move)
            after = learner.parameters()
            if not drawn.is_exact or not (known := tracker.exactly(after, work, sampled=False)):
                break
            gain = tracker.mean_log_weight(after)[0] - tracker.mean_log_weight(before)[0]
            if gain >= known.log_z - drawn.log_z:
                log_weights = population.log_weights + known.log_z - population.log_z
                population = Population(population.chains, log_weights, is_exact=True)
                break
            learner.shift(-move)  # the samples misjudged it
            population = drawn
        count = min(int(population.ess), learner.job.options.chains or 0)
        learner.objective.refresh(tracker.draws(population, max(1, count)))
        return population

    def merge_copies(self, learner: Learner) -> None:
        model, arrays = learner.job.model, learner.objective.arrays
        if self._merging is None or self._merging[0] is not learner:
            self._merging = learner, Merging(model, arrays.get(learner.map.fixed))
        if not (merging := self._merging[1]).applies:
            return
        units, rows = model.units, self._rows[:_ROWS_FOR_MERGING]
        states = np.zeros((len(rows), len(units)), np.float32)
        states[:, units.observed] = rows
        is_missing = np.isnan(states)[:, units.slot_unit]
        slots = np.where(is_missing, learner.means, units.slot_values(np.nan_to_num(states)))
        parameters = learner.parameters(averaged=False)
        change = merging.change(parameters, slots.astype(np.float32), learner.job.rng)
        if change is not None:
            learner.shift(arrays.put(change) / learner.map.scales(learner.map.values))

    def note(self, learner: Learner, epoch: int, score: Score) -> None:
        if self.best is None or score.value > self.best.score.value:
            self.best = Best(learner.model(), epoch, score)

    def fall(self, score: Score) -> float:
        """How far it is below the best score, beyond what their errors explain."""
        if self.best is None:
            return 0.0
        best = self.best.score
        fall = best.value - score.value - 2 * best.stderr
        return math.inf if math.isnan(fall) else fall

    def independent(self, model: Model) -> float:
        """The sample's score with every column on its own, at the training rows' base rates."""
        assert model.notes.base_rates is not None
        units, total = model.units, np.zeros(len(self._rows))
        columns, rates = units.take(units.observed), model.notes.base_rates
        rates = np.nan_to_num(rates[units.slots(units.observed)])
        values = columns.slot_values(np.nan_to_num(self._rows)).T
        for kind, members, slots in columns.batches(np.flatnonzero(columns.role == Role.VISIBLE)):
            mean, variance = np.split(rates[slots], 2, axis=2)
            precision = 1 / np.where(variance > 0, variance, 1) * kind.is_real
            if not kind.is_real:  # leave room for a state that was not seen
                mean += 1e-6 * (kind.mean(precision, precision) - mean)
            field, own = kind.field_for(mean, precision), values[slots]
            logs = (own * (field - precision * own / 2)).sum(axis=1)
            logs -= kind.log_normaliser(field, precision)
            total += logs.sum(axis=0, where=~np.isnan(self._rows.T[members]))
        return float(self._weights @ total)

    def match(self, learner: Learner) -> DataMatch | None:
        """Of the weights at the last check, if that was the end of the run."""
        if self._final is None or self._tracked is None or self._tracked[0] is not learner:
            return None
        tracker, parameters = self._tracked[1], learner.parameters()
        count = max(_MATCHED_SAMPLES, len(self._rows))
        drawn = tracker.samples(self._final, parameters, count)
        rows = tracker.kernels.read(tracker.clamped(parameters))
        rows = rows[evenly_drawn(self._weights, count, tracker.rng)]
        slots = tracker.units.slots(tracker.units.observed)
        return _compared(rows[:, slots], drawn[:, slots], min(count, self._final.ess))

    def saved(self) -> tuple[Any, dict[str, Model], dict[str, Array]]:
        """For a checkpoint's header, models and state."""
        if self.best is None:
            return None, {}, self._followers
        return [self.best.epoch, *self.best.score], {"likeliest": self.best.model}, self._followers

    def restore(self, saved: Any, models: dict[str, Model], state: dict[str, Array]) -> None:
        self.best = saved and Best(models["likeliest"], saved[0], Score(*saved[1:]))
        self._followers = state


def _sample(job: Job, weights: Array, count: int, seed: int) -> tuple[Array, Array]:
    """Rows in random order, with any fraction replaced by a draw, and weights that add up to 1."""
    rng, n_rows = np.random.default_rng(seed), len(job.rows)
    count = min(count, max(64, _MOST_CELLS // job.model.units.n_slots))
    chosen = np.arange(n_rows) if n_rows <= count else np.sort(evenly_drawn(weights, count, rng))
    weights = weights if n_rows <= count else np.ones(count)
    if not len(order := rng.permutation(len(chosen))):
        return np.empty((0, job.rows.shape[1])), weights
    rows = np.asarray(job.rows[chosen], np.float32)[order]
    return _without_fractions(job.model.units, rows, rng), weights[order] / weights.sum()


def _without_fractions(units: Units, rows: Array, rng: np.random.Generator) -> Array:
    low = units.low[units.observed]
    is_fraction = units.is_two_state[units.observed] & (rows > low) & (rows < 1)
    if not is_fraction.any():
        return rows
    drawn = np.where(low + (1 - low) * rng.random(rows.shape) < rows, 1, low)
    return np.where(is_fraction, drawn, rows).astype(np.float32)


def _compared(rows: Array, drawn: Array, n_samples: float) -> DataMatch:
    """Both are (count, slots)."""
    mean, deviation = rows.mean(axis=0), rows.std(axis=0)
    varied = np.argsort(-deviation, kind="stable")[:_MATCHED_SLOTS]
    above = np.triu_indices(len(varied), 1)
    pairs = (np.atleast_2d(np.cov(each[:, varied].T))[above] for each in (rows, drawn))
    axes = principal_axes(rows - mean, _COMPONENTS)
    ours, theirs = (np.sort((each - mean) @ axes, axis=0) for each in (rows, drawn))
    distances = np.abs(ours - theirs).mean(axis=0) / np.maximum(ours.std(axis=0), 1e-6)
    means = _correlation(mean, drawn.mean(axis=0))
    return DataMatch(means, _correlation(*pairs), tuple(distances.tolist()), round(n_samples))


def _correlation(first: Array, second: Array) -> float | None:
    if len(first) < 3 or not (first.std() > 1e-6 and second.std() > 1e-6):
        return None
    return float(np.corrcoef(first, second)[0, 1])
