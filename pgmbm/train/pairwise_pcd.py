"""Boltzmann learning of a model without hidden units, whose data need be counted only once."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from pgmbm import backends
from pgmbm.backends import snapshots
from pgmbm.backends.arrays import HOST
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from pgmbm.train.conditionals import require_complete
from pgmbm.train.objective import Batch, Gradient, Job, Objective, Schedule

if TYPE_CHECKING:
    from pgmbm.train.options import Training

_NAME = "method 'pairwise_pcd'"
_NONE = np.empty(0)


@dataclass(eq=False, kw_only=True)
class PairwisePCD(Objective):
    """The gradient of "pcd". With all rows in the batch, their frequencies are counted once."""

    k: Schedule = 1
    chains: int = 1000

    #: A check would cost more than many steps.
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
        if backends.arrays_of(job.runtime.backend) is not HOST or len(job.model.units.inputs):
            raise InvalidValueError(f"{_NAME} takes neither a card nor input units; use 'cd'")
        require_complete(job.model.units, job.rows, _NAME)
        plan = lower(job.model, layout=lay_out(job.model, trainable=True))
        # Counting costs about as much as a sweep.
        sweeps = (1 + job.options.curves().k(1, 0.5)) * job.n_steps
        self._kernels = kernels = job.runtime.kernels(plan, self.chains, sweeps)
        self.backend, self._free = kernels.name, kernels.chains(self.chains, job.rng)
        self._counted = kernels.chains(self.chains, job.rng, like=self._free)
        self._write(self._free, job.rng.integers(len(job.rows), size=self.chains))
        self._clamped: Array | None = None

    def _write(self, chains: object, indices: Array) -> None:
        units, rows = np.arange(self.job.model.n_units), self.job.rows[indices]
        self._kernels.write(chains, units, rows, np.arange(len(rows)))

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        kernels, counted, free = self._kernels, self._counted, self._free
        if self._clamped is None or self.job.batch_size < len(self.job.rows):
            self._clamped = np.zeros(len(parameters), np.float32)
            for first in range(0, len(batch.indices), self.chains):
                some = slice(first, first + self.chains)
                self._write(counted, batch.indices[some])
                self._clamped += kernels.contrast(counted, batch.weights[some], free, _NONE)
        kernels.sweep(free, kernels.narrowed(parameters), np.ones(k))
        shares = np.full(self.chains, batch.weights.sum() / self.chains)
        return Gradient(self._clamped + kernels.contrast(counted, _NONE, free, shares))

    def state(self) -> dict[str, Array]:
        return snapshots.snapshot(self._kernels, self._free, with_values=True)

    def restore(self, state: dict[str, Array]) -> None:
        snapshots.restore(self._kernels, self._free, state)
