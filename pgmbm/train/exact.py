"""Exact learning: both phases from the exact engine, batched over patterns."""

from collections import deque

import numpy as np

from pgmbm.backends.arrays import HOST
from pgmbm.backends.interface import momentum_step
from pgmbm.infer.prediction import refuse_fractions_in_tables
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError, InvalidValueError, warn
from pgmbm.train.estimator import Batch, Job
from pgmbm.train.history import MomentCheck
from pgmbm.train.matching import compare
from pgmbm.train.optimisers import Slope
from pgmbm.train.phases import Clamped, Free


class Exact:
    """The gradient of log p(visible | input), and that log-likelihood itself."""

    momentum_step = staticmethod(momentum_step)

    def __init__(self, job: Job) -> None:
        if job.options.binarize:
            raise InvalidValueError("exact training has no noise: binarize the data beforehand")
        self._job, units = job, job.model.units
        refuse_fractions_in_tables(job.model, units.observed, job.rows)
        self._is_whole_batch = job.batch_size == len(job.rows)
        try:
            self._free, self._clamped = Free(job), Clamped(job)
        except BudgetError as error:
            raise BudgetError(f'{error}. In fit, method="cd" is one that samples') from None
        self._last_gradients: deque[Array] = deque(maxlen=2)
        self._last_biases = np.full(len(job.model.factors(1)[0]), np.nan)
        self.backend, self.arrays = self._free.engine.backend, HOST

    def slope(self, parameters: Array, batch: Batch, k: int) -> Slope:
        """Where Gaussian units have no distribution, it is NaN at a log-likelihood of -inf."""
        try:
            clamped, free = self._clamped(parameters, batch), self._free(parameters, batch)
        except ImpossibleEvidenceError:
            raise InvalidValueError(
                "a row of the data breaks a hard constraint; log_prob gives such rows -inf"
            ) from None
        except InvalidValueError:
            if not len(self._job.model.units.gaussians):
                raise
            return Slope(np.full(len(parameters), np.nan), -np.inf)
        gradient = clamped.moments - free.moments
        self._last_biases = clamped.moments[: len(self._last_biases)] / batch.shares.sum()
        if self._is_whole_batch and self._job.options.optimizer == "momentum":
            self._last_gradients.append(gradient.copy())
        return Slope(gradient, clamped.log_z - free.log_z)

    def clamped_means(self) -> Array:
        """NaN for a slot that has no bias."""
        means = np.full(self._job.model.units.n_slots, np.nan)
        means[self._job.model.factors(1)[0][:, 0]] = self._last_biases
        return means

    def state(self) -> dict[str, Array]:
        return dict(self._clamped.kept)

    def restore(self, state: dict[str, Array]) -> None:
        """Moments from before a pruning are of no use."""
        model = self._job.model
        if len(state.get("constant", ())) == model.n_parameters + len(model.units.gaussians):
            self._clamped.kept["constant"] = state["constant"]

    def check(self, parameters: Array, row_weights: Array, fixed: Array) -> MomentCheck:
        """Compare the model's moments with those of all the data."""
        count, size = len(row_weights), self._job.batch_size
        clamped, free = np.zeros((2, len(parameters)))
        for pick in np.split(np.arange(count), range(size, count, size)):
            batch = Batch(pick, row_weights[pick] / count)
            clamped += self._clamped(parameters, batch).moments
            free += self._free(parameters, batch).moments
        effective_rows = row_weights.sum() ** 2 / (row_weights**2).sum()
        check = compare(self._job.model, clamped, free, effective_rows, fixed)
        if not check.met and self._is_swinging(clamped - free, fixed):
            warn(
                "the moments are not met, and each step overshoots the last: "
                "lower learning_rate, or use optimizer='lbfgs'"
            )
        return check

    def _is_swinging(self, gradient: Array, fixed: Array) -> bool:
        """Whether each of the last two steps turned the gradient round."""
        last = np.delete([*self._last_gradients, gradient], fixed, axis=1)
        return len(last) == 3 and bool(((last[1:] * last[:-1]).sum(axis=1) < 0).all())
