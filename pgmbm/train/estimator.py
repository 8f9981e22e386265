"""What a gradient estimator is: a way to get clamped statistics minus free statistics."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from pgmbm.backends.arrays import Arrays
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows
from pgmbm.train.optimisers import MomentumStep, Slope
from pgmbm.train.options import Training


@dataclass(frozen=True)
class Job:
    """Everything that stays the same until `fit` ends or changes the structure."""

    model: Model
    rows: Rows  # checked, with a column for each observed unit
    options: Training
    runtime: Runtime
    rng: np.random.Generator

    @cached_property
    def batch_size(self) -> int:
        return self.options.rows_per_batch(len(self.rows))

    @cached_property
    def steps_per_epoch(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    @cached_property
    def n_steps(self) -> int:
        return self.options.epochs * self.steps_per_epoch


class Batch(NamedTuple):
    """Row numbers, and each row's share of the gradient."""

    pick: Array
    shares: Array


class Step(NamedTuple):
    """A batch, and the settings that the schedules give it."""

    epoch: int
    #: From 1, and on through the epochs.
    number: int
    batch: Batch
    rate: float
    momentum: float
    k: int
    #: How many of the steps that follow differ from it in nothing but their rows.
    n_alike: int


class Estimator(Protocol):
    backend: str
    #: Where it takes parameters and gives gradients.
    arrays: Arrays

    @property
    def momentum_step(self) -> MomentumStep: ...

    def slope(self, parameters: Array, batch: Batch, k: int) -> Slope:
        """The gradient with respect to `parameters`, laid out as `ir.parameters` says."""

    def clamped_means(self) -> Array:
        """Each slot's mean in the clamped phase of the last batch."""

    def state(self) -> dict[str, Array]:
        """All that later gradients depend on, but for the job's `rng`."""

    def restore(self, state: dict[str, Array]) -> None:
        """Go on from the `state` of an estimator with the same units and options."""
