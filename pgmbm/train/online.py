"""Training on batches that arrive one at a time, without setting the model up again for each."""

from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.backends.blas_threads import blas_threads
from pgmbm.infer.runtime import Runtime
from pgmbm.ir import ties
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.model import Model
from pgmbm.train import preparation
from pgmbm.train.fit import prepared
from pgmbm.train.history import History
from pgmbm.train.learner import Learner
from pgmbm.train.loop import Loop
from pgmbm.train.objective import Job
from pgmbm.train.options import Training

#: "auto" chooses the backend as for so many batches.
_LIKELY_STEPS = 1000


class Online:
    """A loop whose rows are overwritten before each epoch, of one step. Its rate must be steady."""

    def __init__(
        self, model: Model, data: Any, options: Training, runtime: Runtime, rng: np.random.Generator
    ) -> None:
        preparation.require_trainable(model := ties.ready_to_learn(model))
        # Kernels read float32 where it lies. Rows that are to be standardised need their digits.
        dtype = float if options.standardize else np.float32
        self._rows = np.array(streamed_rows(model.units, data, fractions=True)[:], dtype, order="C")
        weights = np.ones(len(self._rows))
        options = replace(options, epochs=_LIKELY_STEPS, batch_size="all", checks=0)
        job, self._back = prepared(Job(model, self._rows, options, runtime, rng), weights)
        self._loop = Loop(job, Learner, weights, None, self._finish)
        self._is_new, self.model = True, model

    def _finish(self, model: Model) -> Model:
        return model if self._back is None else preparation.rescaled(model, self._back)

    def can_take(self, model: Model, data: Any) -> bool:
        """Whether `step` may follow. It cannot if the rows were standardised or sent to a card."""
        is_in_place = getattr(self._loop.learner.objective, "rows_in_place", None) is self._rows
        is_alike = model is self.model and data.shape == self._rows.shape
        return is_in_place and is_alike and self._loop.ending is None

    def step(self, data: Any) -> History:
        """The first must be on the rows that it was made with."""
        loop, model = self._loop, self.model
        if not self._is_new:
            self._rows[:] = streamed_rows(model.units, data, fractions=True)[:]
        # Should the step fail, it leaves weights that must not be gone on from.
        self._is_new, self.model = False, replace(model)
        # Kernels hold BLAS to one thread, and to lift that between them costs more than it gains.
        with blas_threads(1), np.errstate(over="ignore", invalid="ignore"):
            loop.epoch(lambda *_: None)
        self.model = self._finish(loop.model())
        epoch = replace(loop.epochs.pop(), number=1)
        return History((epoch,), loop.learner.objective.backend, "epochs", 1)
