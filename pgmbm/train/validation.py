"""Scoring held-out rows during training, and knowing when to stop."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pgmbm.infer import likelihood
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.method import Effort, Question
from pgmbm.infer.registry import ask
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.train.estimator import Job
from pgmbm.train.history import Epoch
from pgmbm.train.preparation import require_allowed

#: AIS at this effort costs about as much as 300 steps of PCD-5.
_EFFORT, _STEPS_BETWEEN = Effort(chains=64, sweeps=2000), 1000
_EXACT_SECONDS = 0.3


class Validation:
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
        if options.method != "exact":
            budget = job.runtime.budget
            budget = replace(budget, seconds=min(budget.seconds, _EXACT_SECONDS))
            self._runtime = replace(job.runtime, budget=budget)
        usual = min(_STEPS_BETWEEN // job.steps_per_epoch, options.epochs // 20)
        self.every = options.validate_every or max(1, usual)

    def score(self, model: Model) -> Estimate[float]:
        """Always with one seed, so that scores differ by the model more than by chance."""
        query = ask(model, self._runtime, Question.LOG_PROB, "auto", _EFFORT, 1.0, 0)
        score = likelihood.log_likelihood(query, self.rows)
        return replace(score, value=score.value + self._log_factor)


def checks_since_best(epochs: Sequence[Epoch]) -> int | None:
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
