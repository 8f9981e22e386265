"""Exact learning: both phases from the exact engine, batched over patterns."""

import numpy as np

from pgmbm.backends.interface import momentum_step
from pgmbm.infer import exact
from pgmbm.infer.expectations import statistic_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.printer import format_scope
from pgmbm.ir.units import Role
from pgmbm.train.estimator import Batch, Job
from pgmbm.train.history import MomentCheck
from pgmbm.train.matching import gaps_in_errors, unbounded
from pgmbm.train.optimisers import Slope


class Exact:
    """The gradient of log p(visible | input), and that log-likelihood itself."""

    momentum_step = staticmethod(momentum_step)

    def __init__(self, job: Job) -> None:
        if job.options.binarize:
            raise InvalidValueError("exact training has no noise: binarize the data beforehand")
        self._job, units = job, job.model.units
        self._inputs = job.rows[:, units.role[units.observed] == Role.INPUT]
        self._free = self._engine(units.inputs, job.batch_size if len(units.inputs) else 1)
        self._clamped = self._engine(units.observed, job.batch_size)
        self.backend = self._free.backend
        self._is_whole_batch = job.batch_size == len(job.rows)
        #: Without hidden units, the clamped moments of all rows never change.
        self._data_moments: Array | None = None

    def _engine(self, clamped: Array, n_rows: int) -> exact.Engine:
        job = self._job
        return job.runtime.engine(job.model, clamped, n_rows, repeats=3 * job.n_steps)

    def slope(self, parameters: Array, batch: Batch, k: int) -> Slope:
        (log_weight, clamped), (log_z, free) = self._phases(parameters, batch)
        return Slope(clamped - free, log_weight - log_z)

    def _phases(self, parameters: Array, batch: Batch) -> list[tuple[float, Array]]:
        """For the clamped and the free phase: the weighted sums of log Z and of the moments."""
        pick = slice(None) if self._is_whole_batch else batch.pick
        shares, units = batch.shares, self._job.model.units
        if self._data_moments is None:
            try:
                log_weights, clamped = exact.moments(
                    self._clamped, parameters, self._job.rows[pick], shares
                )
            except ImpossibleEvidenceError:
                raise InvalidValueError("a row of the data breaks a hard constraint") from None
            log_weight = shares @ log_weights
            if self._is_whole_batch and not len(units.hidden):
                self._data_moments = clamped
        else:
            clamped, is_allowed = self._data_moments, parameters != -np.inf
            log_weight = self._job.model.offset + parameters[is_allowed] @ clamped[is_allowed]
        inputs = self._inputs[pick]
        if not len(units.inputs):
            inputs, shares = inputs[:1], shares.sum(keepdims=True)
        log_z, free = exact.moments(self._free, parameters, inputs, shares)
        return [(float(log_weight), clamped), (float(shares @ log_z), free)]

    def check(self, parameters: Array, row_weights: Array, fixed: Array) -> MomentCheck:
        """Compare the model's moments with those of all the data."""
        from scipy.special import ndtri

        model, count = self._job.model, len(row_weights)
        clamped, free = np.zeros((2, len(parameters)))
        for pick in np.split(
            np.arange(count), range(self._job.batch_size, count, self._job.batch_size)
        ):
            phases = self._phases(parameters, Batch(pick, row_weights[pick] / count))
            clamped, free = clamped + phases[0][1], free + phases[1][1]
        effective_rows = row_weights.sum() ** 2 / (row_weights**2).sum()
        gaps = gaps_in_errors(model, clamped, free, effective_rows)
        is_unbounded = unbounded(model, clamped)
        gaps[fixed], is_unbounded[fixed] = 0, False
        allowed = float(-ndtri(0.025 / max(1, len(gaps) - len(fixed))))

        scopes = statistic_scopes(model)
        unmet = np.argsort(-gaps)[: (gaps > allowed).sum()]
        edges = tuple(scopes[i] for i in np.flatnonzero(is_unbounded))
        if edges:
            named = "; ".join(map(format_scope, edges[:5])) + ("; ..." if len(edges) > 5 else "")
            warn(
                f"the best weight is infinite for {len(edges)} of the terms, whose value never "
                f"varies in the data ({named}); weight_decay and the number of epochs set theirs"
            )
        return MomentCheck(float(gaps.max()), allowed, tuple(scopes[i] for i in unmet), edges)
