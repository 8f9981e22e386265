"""What a gradient estimator is: a way to get clamped statistics minus free statistics."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.train.optimisers import MomentumStep, Slope
from pgmbm.train.options import Training


@dataclass(frozen=True)
class Job:
    """Everything that stays the same through one call of `fit`."""

    model: Model
    rows: Array  # checked, with a column for each observed unit
    options: Training
    runtime: Runtime
    rng: np.random.Generator

    @property
    def batch_size(self) -> int:
        return self.options.rows_per_batch(len(self.rows))

    @property
    def n_steps(self) -> int:
        return self.options.epochs * -(-len(self.rows) // self.batch_size)


class Batch(NamedTuple):
    """Row numbers, and each row's share of the gradient."""

    pick: Array
    shares: Array


class Estimator(Protocol):
    backend: str

    @property
    def momentum_step(self) -> MomentumStep: ...

    def slope(self, parameters: Array, batch: Batch, k: int) -> Slope:
        """The gradient with respect to `parameters`, laid out as `ir.parameters` says."""
