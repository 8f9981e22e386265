"""What a training method is: an objective with a gradient. `train.METHODS` lists them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from pgmbm.backends.arrays import HOST
from pgmbm.backends.interface import momentum_step
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters
from pgmbm.ir.rows import Rows
from pgmbm.train.history import MomentCheck

if TYPE_CHECKING:
    from pgmbm.train.options import Training

#: A number; one number an epoch, the last of them held; {first epoch: number}, from epoch 1;
#: or {"start": number, "end": number}, a straight line. In Python, also a function of the epoch.
Schedule: TypeAlias = float | list[float] | dict[int | str, float]


@dataclass(frozen=True)
class Job:
    """Everything that stays the same until `fit` ends or changes the model's structure."""

    model: Model
    rows: Rows  # checked, with a column for each observed unit
    options: "Training"
    runtime: Runtime
    rng: np.random.Generator

    @cached_property
    def batch_size(self) -> int:
        """Rounded up to a multiple of `parts`, so that all parts have as many rows."""
        size = self.options.batch_size or self.options.objective().default_batch_size
        n_rows, n_parts = len(self.rows), self.options.parts or 1
        return n_rows if size == "all" else min(size + -size % n_parts, n_rows)

    @cached_property
    def steps_per_epoch(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    @cached_property
    def n_steps(self) -> int:
        return self.options.n_epochs * self.steps_per_epoch


class Batch(NamedTuple):
    """Row numbers, and each row's weight in the gradient. A full batch's weights sum to about 1."""

    indices: Array
    weights: Array


class Gradient(NamedTuple):
    """Of a batch's weighted log-likelihood, with that likelihood where it is known."""

    vector: Array
    log_likelihood: float | None = None


@dataclass(eq=False, kw_only=True)
class Objective:
    """A subclass defines `gradient`. Its fields are its options.

    A field that is named as one of `Training`'s takes its value from there.
    """

    #: Whether the gradient is free of noise and comes with the log-likelihood, as L-BFGS needs.
    is_exact: ClassVar[bool] = False
    #: Whether checks calibrate the run and take it back from a fall. If not, a collapse is an
    #: error, provided that it `follows_likelihood`.
    recovers: ClassVar[bool] = False
    follows_likelihood: ClassVar[bool] = True
    #: Whether it has checks without being asked.
    is_watched: ClassVar[bool] = True
    default_batch_size: ClassVar[int | Literal["all"]] = 100
    #: Whether `center` takes in tables over two categorical units. That works only on the host.
    centres_tables: ClassVar[bool] = False

    @classmethod
    def options(cls) -> list[str]:
        return [option.name for option in fields(cls) if option.init]

    def conflict(self, options: "Training") -> str | None:
        """Why it cannot go with the other options, if it cannot."""
        return None

    def start(self, job: Job) -> None:
        """Set up for a model and its rows. Parameters and gradients then live in `arrays`."""
        self.job, self.backend = job, job.runtime.backend
        self.arrays = HOST
        self.momentum_step: Callable[..., None] = momentum_step
        #: As for `Kernels`.
        self.takes_centres = False

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        """Both vectors are laid out as in `ir.parameters`. `k` is its schedule's current value."""
        raise NotImplementedError

    def total_gradient(self, model: Model, batches: Iterable[Batch], k: int) -> Array:
        """The sum over batches, on the host, for another model of the same units."""
        other = replace(self)
        other.start(replace(self.job, model=model))
        other.restore(self.state())
        at = other.arrays.put(parameters(model))
        total = np.zeros_like(at)
        for batch in batches:
            total += other.gradient(at, batch, k).vector
        return other.arrays.get(total)

    def clamped_means(self) -> Array | None:
        """Each slot's mean over the last batch. Without it, hidden units are not centred."""
        return None

    def refresh(self, states: Array) -> None:
        """Put these (count, units) draws from the model in place of as many persistent chains."""

    def repeats_allowed(self, k: int) -> int:
        """How many steps like the last one `repeat` may be asked for."""
        return 0

    def repeat(self, batches: list[Batch], rates: Array) -> None:
        """Take the whole last step again on each batch and rate, without returning to Python."""
        raise NotImplementedError

    def state(self) -> dict[str, Array]:
        """On the host, all that later gradients depend on but for the job's `rng`."""
        return {}

    def restore(self, state: dict[str, Array]) -> None:
        """Go on from a `state` for the same units and options. The factors may have changed."""

    def without_zeros(self, model: Model) -> Model:
        """After training: the model without the weights that a penalty has set to zero."""
        return model

    def check_moments(self, parameters: Array, weights: Array, fixed: Array) -> MomentCheck | None:
        """After training: compare moments on all rows, of these weights. `fixed` was not learnt."""
        return None
