"""Boltzmann learning of a dense pairwise model, with persistent chains that gather by state."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from pgmbm.backends import COMPILED
from pgmbm.backends.by_state.panels import Panels
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.train.conditionals import require_complete
from pgmbm.train.objective import Batch, Gradient, Job, Objective, Schedule

if TYPE_CHECKING:
    from pgmbm.train.options import Training

_NAME = "method 'pairwise_pcd'"


@dataclass(eq=False, kw_only=True)
class PairwisePCD(Objective):
    """The gradient of "pcd". With all rows in the batch, their frequencies are counted once."""

    k: Schedule = 1
    chains: int = 1000

    #: Checks run on the general kernels, where they would cost more than all the training.
    is_watched: ClassVar = False
    centres_tables: ClassVar = True
    default_batch_size: ClassVar = "all"

    def conflict(self, options: "Training") -> str | None:
        for name in ("rewire", "parts", "binarize"):
            if getattr(options, name):
                return f"{name} cannot go with {_NAME}; use 'pcd'"
        return None

    def start(self, job: Job) -> None:
        super().start(job)
        if job.runtime.backend not in ("auto", COMPILED):
            raise InvalidValueError(f"{_NAME} runs only on the backend {COMPILED}; use 'pcd'")
        self._panels, self.backend = Panels(job.model, _NAME), COMPILED
        require_complete(job.model.units, job.rows, _NAME)
        self._states: Array | None = None
        self._clamped: Array | None = None

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        from pgmbm.backends.by_state.kernels import count, sweep

        job, panels = self.job, self._panels
        if self._clamped is None or job.batch_size < len(job.rows):
            rows = job.model.units.state_numbers(job.rows[batch.indices]).astype(
                np.uint8, order="C"
            )
            self._clamped = panels.collect(count(panels.zeros(), rows, batch.weights))
        if self._states is None:  # not from rows of the data, which a checkpoint would then hold
            self._states = np.zeros((self.chains, job.model.n_units), np.uint8)
        weights = panels.spread(parameters)
        for _ in range(k):
            sweep(weights, self._states, job.rng, job.runtime.threads)
        shares = np.full(self.chains, batch.weights.sum() / self.chains)
        return Gradient(self._clamped - panels.collect(count(panels.zeros(), self._states, shares)))

    def state(self) -> dict[str, Array]:
        return {} if self._states is None else {"states": self._states.copy()}

    def restore(self, state: dict[str, Array]) -> None:
        if "states" in state:
            states, units = np.array(state["states"], np.uint8, order="C"), self.job.model.units
            # The kernels index by these without looking.
            if states.shape != (self.chains, len(units)) or (states >= units.n_states).any():
                raise InvalidValueError("the stored chains do not suit the model")
            self._states = states
