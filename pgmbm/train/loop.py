"""The one training loop: epochs and batches, schedules, validation and early stopping."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from pgmbm.infer import likelihood
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.method import Effort, Question
from pgmbm.infer.registry import ask
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import DivergenceError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.train.checkpoints import Saved
from pgmbm.train.checks import Checks, Score
from pgmbm.train.history import Ending, Epoch
from pgmbm.train.learner import Learner, Step
from pgmbm.train.objective import Batch, Job
from pgmbm.train.preparation import require_allowed
from pgmbm.train.rewiring import carried_over, pruned, pruning_sizes, rewired

_SECONDS_PER_REPORT = 0.1
_BATCHES_PER_REWIRING = 100
#: AIS at this effort costs about as much as 300 steps of PCD-5.
_EFFORT, _STEPS_PER_SCORE = Effort(chains=64, sweeps=2000), 1000
_EXACT_SECONDS = 0.3
_MOST_BACKUPS = 10
#: A unit that is freed later than this share of the run has no time to learn anything new.
_MERGING_UNTIL, _STEPS_PER_MERGING = 0.6, 50
#: At the end there is nothing to gain by going on, so this share of a far fall is too much.
_FALL_AT_END = 0.25


class Validation:
    """Held-out rows, which are scored exactly if that is quick, and else by a short AIS run."""

    def __init__(self, job: Job, data: Any, log_factors: Array | None) -> None:
        try:
            self.rows = streamed_rows(job.model.units, data, missing=True)
            require_allowed(job.model, self.rows)
        except InvalidValueError as error:
            raise InvalidValueError(f"the validation rows: {error}") from None
        if not self.rows.shape[0]:
            raise InvalidValueError("there are no validation rows")
        self._log_factor = 0.0 if log_factors is None else float(log_factors.mean())
        options, self._runtime = job.options, job.runtime
        if not options.objective().is_exact:
            budget = job.runtime.budget
            budget = replace(budget, seconds=min(budget.seconds, _EXACT_SECONDS))
            self._runtime = replace(job.runtime, budget=budget)
        usual = min(_STEPS_PER_SCORE // job.steps_per_epoch, options.n_epochs // 20)
        self.every = options.validate_every or max(1, usual)

    def score(self, model: Model) -> Estimate[float]:
        """Always with one seed, so that scores differ by the model more than by chance."""
        query = ask(model, self._runtime, Question.LOG_PROB, "auto", _EFFORT, 1.0, 0)
        score = likelihood.log_likelihood(query, self.rows)
        return replace(score, value=score.value + self._log_factor)


def _scores_since_best(epochs: Sequence[Epoch]) -> int | None:
    """How many scores have followed the best one; None while none is finite.

    Models of another size do not count.
    """
    scores = [
        epoch.valid_log_likelihood
        for epoch in epochs
        if epoch.valid_log_likelihood is not None and epoch.n_weights == epochs[-1].n_weights
    ]
    finite = list(filter(math.isfinite, scores))
    return len(scores) - 1 - scores.index(max(finite)) if finite else None


class Loop:
    """Training in rounds of `epochs`: one round, or with `prune`, one for each size."""

    def __init__(
        self,
        job: Job,
        learner: Callable[[Job], Learner],
        row_weights: Array,
        validation: Validation | None,
        finish: Callable[[Model], Model],
    ) -> None:
        """`finish` undoes any standardising, so that a model can be scored on the user's rows."""
        self._began = time.perf_counter()
        self._options, self._row_weights = job.options, row_weights
        self._curves = job.options.curves()
        self._validation, self._finish = validation, finish
        self._sizes = pruning_sizes(job.model, job.options.prune)
        self.learner = learner(job)
        self.epochs: list[Epoch] = []
        #: With `patience`, the model of the best epoch so far.
        self.best: Model | None = None
        self.best_epoch = 0
        self._round, self._in_round = 0, 0
        #: What ended the current round early.
        self._ending: Ending | None = None
        #: Whether `seconds` have run out. It is set only where the last epoch can still be scored.
        self._is_late = False
        self.checks, self._recovers = Checks(job, row_weights), job.options.objective().recovers
        #: The epochs after which the run went back to the checks' best weights.
        self.backups: list[int] = []

    @property
    def ending(self) -> Ending | None:
        """Why the run is over, if it is."""
        late: Ending | None = "seconds" if self._is_late else None
        if self._round < len(self._sizes) - 1 and self._options.n_epochs:
            return late
        is_through = self._in_round >= self._options.n_epochs
        return self._ending or late or ("epochs" if is_through else None)

    @property
    def puts_off_first_score(self) -> bool:
        """Only a collapse needs it, unless the run can back up, or loses its first weights."""
        is_restructured = self._options.prune or self._options.rewire
        return not (self._recovers or self.learner.objective.is_exact or is_restructured)

    @property
    def n_rows(self) -> int:
        """The rows that the run will go through, unless it stops early."""
        return len(self._sizes) * self._options.n_epochs * len(self._row_weights)

    def epoch(self, report: Callable[[int, str], None]) -> None:
        """Run one, and now and then call report(rows done, status)."""
        self._restructure()
        if self.checks.count and self.checks.best is None and not self.puts_off_first_score:
            self.checks.note(self.learner, len(self.epochs), self._first_score())
        before = self._progress()
        per_epoch = self.learner.job.steps_per_epoch
        is_early = self._recovers and self.checks.count and 0 < before < _MERGING_UNTIL
        if is_early and self._in_round % max(1, _STEPS_PER_MERGING // per_epoch) == 0:
            self.checks.merge_copies(self.learner)
        self._in_round += 1
        began, n_steps = time.perf_counter(), self.learner.n_steps
        try:
            self._train(report)
        except DivergenceError:
            if not self._recovers or self.checks.best is None or len(self.backups) >= _MOST_BACKUPS:
                raise
            rate, momentum, k = self._settings(self._done(n_steps))
            found = math.inf, None, self.learner.job.model.n_weights
            seconds = time.perf_counter() - began
            self.epochs.append(Epoch(len(self.epochs) + 1, seconds, rate, momentum, k, *found))
            self._back_up()
        else:
            self._check(before)
        self._validate()
        report(self._rows_done(self._in_round), self._status(len(self.epochs)))

    def _progress(self) -> float:
        """The fraction of the round that whole epochs or the clock have used."""
        return max(self._in_round / self._options.n_epochs, self._seconds_used())

    def _rows_done(self, epochs: int) -> int:
        return (self._round * self._options.n_epochs + epochs) * len(self._row_weights)

    def _train(self, report: Callable[[int, str], None]) -> None:
        began = time.perf_counter()
        learner, number = self.learner, len(self.epochs) + 1
        job, n_rows = learner.job, len(self._row_weights)
        rows_done = self._rows_done(self._in_round - 1)
        steps, reported, log_likelihoods = self._steps(number), 0.0, []
        for first in steps:
            step, gradient = learner.advance(first, steps)
            if gradient is not None and gradient.log_likelihood is not None:
                log_likelihoods.append(gradient.log_likelihood * job.batch_size / n_rows)
            if (now := time.perf_counter()) > reported + _SECONDS_PER_REPORT:
                in_epoch = (step.number - 1) % job.steps_per_epoch
                report(rows_done + in_epoch * job.batch_size, self._status(number))
                reported = now
            self._is_late = self._seconds_used() >= 1
            if self._is_late:
                break
        assert gradient is not None
        learner.check_divergence(step, with_z=True)
        learner.update_averages()
        steepest = learner.map.steepest(gradient.vector)
        is_whole = len(log_likelihoods) == job.steps_per_epoch
        if learner.optimiser.is_done or steepest < (job.options.tolerance or 0):
            self._ending = "converged"
        found = (steepest, sum(log_likelihoods) if is_whole else None, job.model.n_weights)
        seconds = time.perf_counter() - began
        self.epochs.append(Epoch(number, seconds, step.rate, step.momentum, step.k, *found))

    def _first_score(self) -> Score:
        """An exact objective has no checks of its own to pay for: its epochs bring their scores."""
        if self.learner.objective.is_exact:
            return Score(-math.inf, 0.0)
        return self.checks.score(self.learner, self.epochs)

    def _check(self, before: float) -> None:
        checks, last, epochs = self.checks, self.epochs[-1], self._options.n_epochs
        is_last = bool(self.ending or self._ending or self._in_round == epochs)
        # Patience may keep any weights that are validated, so they must be calibrated first.
        may_be_kept = self._recovers and self._options.patience and self._is_validated()
        if not checks.count or not (
            is_last or may_be_kept or checks.is_due(before, self._progress())
        ):
            return
        if self.learner.objective.is_exact:
            if last.log_likelihood is not None:
                checks.note(self.learner, last.number, Score(last.log_likelihood, 0.0))
            return
        score = checks.score(self.learner, self.epochs, is_last=is_last)
        self.epochs[-1] = replace(
            last, log_likelihood=score.value, log_likelihood_stderr=score.stderr, log_z=score.log_z
        )
        checks.note(self.learner, last.number, score)
        if self._recovers and checks.fall(score) > checks.margin * (_FALL_AT_END if is_last else 1):
            self._back_up()

    def _back_up(self) -> None:
        """With a new optimiser and new chains, since the old ones led to the fall."""
        assert self.checks.best is not None
        self.backups.append(len(self.epochs))
        self.learner = self.learner.for_model(self.checks.best.model)

    def _settings(self, done: float) -> tuple[float, float, int]:
        rate, momentum, k = (curve(self._in_round, done) for curve in self._curves)
        return rate / 2 ** len(self.backups), momentum, round(k)

    def _steps(self, number: int) -> Iterator[Step]:
        """This epoch's steps. Schedules may follow the clock, so they are read on demand."""
        n_alike = self._count_alike()
        before = (self._in_round - 1) * self.learner.job.steps_per_epoch
        is_steady = self._is_steady(self._curves.learning_rate)
        for count, batch in enumerate(self._batches()):
            if not (is_steady and 0 < count < n_alike):
                settings = self._settings(self._done(before + count))
            yield Step(number, before + count + 1, batch, *settings, max(0, n_alike - count - 1))

    def _is_steady(self, curve: Callable[[int, float], float]) -> bool:
        """Within this epoch."""
        return curve(self._in_round, 0) == curve(self._in_round, 1)

    def _count_alike(self) -> int:
        """The leading steps of this epoch that differ in nothing but their rows and rates."""
        is_steady = self._is_steady(self._curves.momentum) and self._is_steady(self._curves.k)
        is_even = self._row_weights.min() == self._row_weights.max()
        n_whole = len(self._row_weights) // self.learner.job.batch_size
        return n_whole if is_steady and is_even and self._options.seconds is None else 0

    def _batches(self) -> Iterator[Batch]:
        """Every row has the same pull in an epoch, so a short last batch takes a shorter step."""
        job, n_rows = self.learner.job, len(self._row_weights)
        size = job.batch_size
        order = np.arange(n_rows) if size == n_rows else job.rng.permutation(n_rows)
        order = self.learner.arranged(order)
        weights = self._row_weights[order] / size
        for first in range(0, n_rows, size):
            yield Batch(order[first : first + size], weights[first : first + size])

    def _seconds_used(self) -> float:
        """As a fraction of those allowed."""
        if self._options.seconds is None:
            return 0.0
        return (time.perf_counter() - self._began) / (
            self._options.seconds * self.checks.time_share
        )

    def _done(self, step: int) -> float:
        """How far schedules have come: by steps, or by the clock where that is further."""
        by_steps = step / max(1, self.learner.job.n_steps - 1)
        return by_steps if len(self._sizes) > 1 else min(1, max(by_steps, self._seconds_used()))

    def _status(self, number: int) -> str:
        scores = (epoch.valid_log_likelihood for epoch in reversed(self.epochs[-1000:]))
        score = next((score for score in scores if score is not None), None)
        return f"epoch {number}" + ("" if score is None else f", validation {score:.2f}")

    def _is_validated(self) -> bool:
        return self._validation is not None and self._in_round % self._validation.every == 0

    def _validate(self) -> None:
        options, validation = self._options, self._validation
        if self.best is None:
            has_gone_back = self.backups[-1:] == [len(self.epochs)] and self.checks.best
            self.best_epoch = has_gone_back.epoch if has_gone_back else len(self.epochs)
        is_last = self.ending or self._ending or self._in_round == options.n_epochs
        if validation is None or not (self._is_validated() or is_last):
            return
        model = self.learner.model()
        score = validation.score(self._finish(model))
        self.epochs[-1] = replace(
            self.epochs[-1], valid_log_likelihood=score.value, valid_stderr=score.stderr
        )
        if options.patience is not None:
            if (waited := _scores_since_best(self.epochs)) == 0:
                self.best, self.best_epoch = model, len(self.epochs)
            elif waited is not None and waited >= options.patience:
                self._ending = "patience"
        if self.ending is None:
            self._is_late = self._seconds_used() >= 1

    def model(self) -> Model:
        """The result so far, before `finish`."""
        return self.learner.model() if self.best is None else self.best

    def _restructure(self) -> None:
        """Before an epoch, begin the next round of pruning, or rewire, if either is due."""
        learner, options, rewire = self.learner, self._options, self._options.rewire
        if self._ending or self._in_round >= options.n_epochs:
            self._round += 1
            self._go_on_with(pruned(self.model(), self._sizes[self._round]))
            self._in_round, self._ending, self.best = 0, None, None
            self.checks.best = None
        elif rewire and self._in_round and self._in_round % rewire.every == 0:
            done = self._done(self._in_round * learner.job.steps_per_epoch)
            if done < rewire.until:
                fraction = rewire.fraction * (1 + math.cos(math.pi * done / rewire.until)) / 2
                batches = islice(self._batches(), _BATCHES_PER_REWIRING)
                k = round(options.curves().k(self._in_round, done))
                old, memory = learner.job.model, learner.optimiser.state()
                new = rewired(learner, fraction, batches, k)
                self._go_on_with(new)
                kept = {n: carried_over(old, new, a) if a.ndim else a for n, a in memory.items()}
                self.learner.optimiser.restore(kept)

    def _go_on_with(self, model: Model) -> None:
        """Chains and means outlive a change of structure."""
        state = self.learner.state()
        self.checks.start_again()
        self.learner = self.learner.for_model(model)
        self.learner.restore({name: state[name] for name in ("estimator", "means")})

    def saved(self) -> Saved:
        job, (score, likeliest, followers) = self.learner.job, self.checks.saved()
        header = {
            "backend": self.learner.objective.backend,
            "epochs": [vars(epoch) for epoch in self.epochs],
            "position": [self._round, self._in_round, self.best_epoch, self._ending],
            "checks": score,
            "backups": self.backups,
            "sizes": self._sizes,
            "elapsed": time.perf_counter() - self._began,
            "rng": job.rng.bit_generator.state,
        }
        models = {"current": job.model} | ({} if self.best is None else {"best": self.best})
        return Saved(header, models | likeliest, self.learner.state() | {"checks": followers})

    def restore(self, saved: Saved) -> None:
        """For a loop that was made for the saved "current" model."""
        header = saved.header
        self.learner.restore(saved.state)
        self.learner.job.rng.bit_generator.state = header["rng"]
        self.epochs = [Epoch(**epoch) for epoch in header["epochs"]]
        self._round, self._in_round, self.best_epoch, self._ending = header["position"]
        self.checks.restore(header.get("checks"), saved.models, saved.state.get("checks", {}))
        self.backups = header.get("backups", [])
        self._sizes, self.best = header["sizes"], saved.models.get("best")
        self._is_late = header["elapsed"] >= (self._options.seconds or math.inf)
        self._began -= header["elapsed"]
