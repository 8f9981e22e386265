"""Besag's pseudolikelihood: the sum over visible units of log p(unit | the rest of the row).

It needs neither Z nor chains, and its maximum tends to the true weights as the rows grow in number.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from pgmbm.backends import COMPILED, REFERENCE
from pgmbm.backends.by_state.panels import Panels, obstacle, shape_of
from pgmbm.ir.arguments import Array, positive
from pgmbm.ir.model import Model
from pgmbm.train.conditionals import conditionals, require_complete
from pgmbm.train.objective import Batch, Gradient, Job, Objective
from pgmbm.train.sparsity import Sparsity

if TYPE_CHECKING:
    from pgmbm.train.options import Training

#: Factors times rows times epochs that the plain path gets through while numba loads.
_WORTH_COMPILING = 1e7
#: Panels hold every pair. Past this many entries a parameter, the model is too sparse for them.
_MOST_WASTE = 400


@dataclass(eq=False, kw_only=True)
class Pseudolikelihood(Objective):
    """The "log-likelihood" that it reports is the log-pseudolikelihood, less these penalties."""

    #: Times the sum of |weight|.
    l1: float = 0.0
    #: Times the sum, over the sets of units that are joined, of the length of their weights.
    group: float = 0.0

    is_exact: ClassVar = True
    follows_likelihood: ClassVar = False
    centres_tables: ClassVar = True
    default_batch_size: ClassVar = "all"

    def __post_init__(self) -> None:
        positive("l1", self.l1, or_zero=True)
        positive("group", self.group, or_zero=True)

    def conflict(self, options: "Training") -> str | None:
        if (self.l1 or self.group) and options.optimizer != "lbfgs":
            return "l1 and group need optimizer='lbfgs': other steps never settle on a zero"
        for name in ("rewire", "parts", "binarize"):
            if getattr(options, name):
                return f"{name} cannot go with method 'pseudolikelihood'"
        return None

    def start(self, job: Job) -> None:
        super().start(job)
        model, name = job.model, "method 'pseudolikelihood'"
        require_complete(model.units, job.rows, name)
        self._sparsity = Sparsity(model, self.l1, self.group) if self.l1 or self.group else None
        self._panels = Panels(model, name) if _suits_panels(job) else None
        self.backend = REFERENCE if self._panels is None else COMPILED

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        model, rows = self.job.model, self.job.rows[batch.indices]
        if self._panels is None:
            value, vector = 0.0, np.zeros(len(parameters))
            for some, found in conditionals(model, parameters, rows):
                value += float(batch.weights[some] @ found.log_probabilities)
                vector += found.gradient(batch.weights[some])
        else:
            from pgmbm.backends.by_state.kernels import pseudolikelihood

            panels, states = self._panels, np.maximum(rows, 0).astype(np.uint8)
            sides = states[:, panels.targets], states[:, panels.sources]
            value, slopes = pseudolikelihood(
                panels.spread(parameters), *sides, batch.weights, self.job.runtime.threads
            )
            vector = self._panels.collect(slopes)
        if self._sparsity is not None:
            penalty, slope = self._sparsity.at(parameters)
            value, vector = value - penalty, vector - slope
        return Gradient(vector, value)

    def without_zeros(self, model: Model) -> Model:
        return model if self._sparsity is None else self._sparsity.without_zeros(model)


def _suits_panels(job: Job) -> bool:
    model, backend = job.model, job.runtime.backend
    if backend == REFERENCE or obstacle(model):
        return False
    work = sum(map(len, model.factor_groups)) * job.batch_size * job.n_steps
    is_dense = np.prod(shape_of(model), dtype=float) <= _MOST_WASTE * model.n_parameters
    return bool(is_dense) and (backend != "auto" or work > _WORTH_COMPILING)
