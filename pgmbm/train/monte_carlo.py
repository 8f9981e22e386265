"""What all estimators that run chains share: the kernels, the clamped phase and the contrast."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmbm.backends import snapshots
from pgmbm.backends.arrays import HOST
from pgmbm.backends.interface import Phases, Picked
from pgmbm.infer.sampler import hold_given
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.parameters import parameters
from pgmbm.ir.rows import count_missing, require_room
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import Plan, lower, lower_for_holding
from pgmbm.train.estimator import Batch, Job
from pgmbm.train.optimisers import Slope

_MOST_REPEATS = 100
#: A step is about this many sweeps' work for each of its k.
_SWEEPS_PER_K = 4


class MonteCarlo(ABC):
    """The clamped phase: hidden means in closed form, or after a short annealed run of sweeps.

    Missing cells are drawn in that run, together with the hidden units.
    """

    def __init__(self, job: Job) -> None:
        self.job, model = job, job.model
        layout = lay_out(model, trainable=True)
        plan = lower(model, layout=layout)
        self._patchy = model.units.observed[count_missing(job.rows) > 0]
        each = self.sweeps_per_step() + job.options.clamped_sweeps * bool(len(self._patchy))
        self.free = job.runtime.kernels(plan, job.batch_size, each * job.n_steps)
        if len(self._patchy):
            plan = lower_for_holding(model, self._patchy, layout)
        else:
            plan = lower(model, model.units.observed, layout)
        self.clamped = self.free.for_fewer(plan)
        self.backend, self.momentum_step = self.free.name, self.free.momentum_step
        self.arrays = self.free.arrays
        self._observed = self.arrays.put(model.units.observed)
        self._in_place = self.arrays.in_place(job.rows)
        self._require_room(job.batch_size, "lower batch_size")
        self.positive = self.clamped.chains(job.batch_size, job.rng)
        #: The chains whose random streams go on from step to step, by name.
        self.lasting = {"positive": self.positive}
        #: Those whose values do too. The others are written afresh at each step.
        self._remembering = set() if self.clamped.plan.is_closed_form else {"positive"}
        self._last_shares = np.ones(job.batch_size)
        sweeps = 1 if self.clamped.plan.is_closed_form else job.options.clamped_sweeps
        # Starting warm lets hidden units forget the previous batch's rows.
        self.clamped_betas = np.minimum(1, np.arange(1, sweeps + 1) / ((sweeps + 1) // 2))
        squares = (_gaussian_squares(kernels.plan) for kernels in (self.clamped, self.free))
        self._softened = [self.arrays.put(positions) for positions in squares]
        self._has_variances = any(map(len, self._softened))

    def sweeps_per_step(self) -> float:
        return 3 + self.job.options.curves().k(1, 0.5)

    @abstractmethod
    def gradient(self, parameters: Array, batch: Batch, k: int) -> Array: ...

    def slope(self, parameters: Array, batch: Batch, k: int) -> Slope:
        self._last_shares = batch.shares
        return Slope(self.gradient(parameters, batch, k))

    def clamped_means(self) -> Array:
        """Each slot's weighted mean over the last batch, in the clamped phase."""
        shares = self._last_shares
        return self.clamped.total(self.positive, shares) / shares.sum()

    def state(self) -> dict[str, Array]:
        """All that later steps depend on, besides the parameters and the job's generator."""
        state = {"last_shares": self._last_shares}
        for name, chains in self.lasting.items():
            saved = snapshots.snapshot(self.free, chains, with_values=name in self._remembering)
            state |= {f"{name}_{part}": array for part, array in saved.items()}
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go on from the `state` of an estimator on the same units, whatever its factors."""
        self._last_shares = state["last_shares"]
        for name, chains in self.lasting.items():
            saved = {key.removeprefix(f"{name}_"): array for key, array in state.items()}
            snapshots.restore(self.free, chains, saved)

    def room_to_repeat(self, k: int) -> int:
        """How many steps like the last the kernels can take by themselves, in a moment."""
        if self._in_place is None or len(self._patchy) or not self.free.can_repeat:
            return 0
        chains = max(self.job.batch_size, self.job.options.chains or 0)
        return min(_MOST_REPEATS, int(self.free.sweeps_per_burst(chains) / (_SWEEPS_PER_K * k)))

    def clamp(self, parameters: Array, batch: Batch) -> Array:
        """Run the clamped phase, and give the weights that kernels take."""
        weights = self.free.narrowed(parameters)
        self.write(self.positive, batch.pick)
        self.clamped.sweep(self.positive, weights, self.clamped_betas, soften=True)
        return weights

    def subtract(
        self, weights: Array, batch: Batch, negative: Any, shares: Array, *, softened: bool = True
    ) -> Array:
        gradient = self.free.contrast(self.positive, batch.shares, negative, shares)
        return self.with_variances(gradient, weights, batch, softened=softened)

    def with_variances(
        self, gradient: Array, weights: Array, batch: Batch, *, softened: bool = True
    ) -> Array:
        """Where a Gaussian holds its mean, its square lacks the variance."""
        for squares, sign in zip(self._softened, (1, -softened), strict=True):
            if len(squares):
                gradient[squares] -= sign * batch.shares.sum() / (2 * weights[squares])
        return gradient

    def phases(self, negative: Any, *, is_persistent: bool) -> Phases:
        job, self.lasting["negative"] = self.job, negative
        source = (job.model.units.observed, job.options.binarize == "sample")
        keeps_means = job.options.follows_means or "positive" in self._remembering
        chains = (self.positive, negative, is_persistent, keeps_means)
        return Phases(self.clamped, *source, self.clamped_betas, *chains)

    def divergence(
        self, phases: Phases, parameters: Array, batch: Batch, k: int, shares: Array
    ) -> Array:
        """Both phases in one call of the kernels. `shares` are those of the negative chains."""
        weights, picked = self.free.narrowed(parameters), self._picked(self.positive, batch.pick)
        gradient = self.free.divergence(phases, weights, picked, k, (batch.shares, shares))
        return self.with_variances(gradient, weights, batch) if self._has_variances else gradient

    def write(self, chains: Any, pick: Array) -> None:
        observed, draw = self.job.model.units.observed, self.job.options.binarize == "sample"
        self.clamped.write(chains, observed, *self._picked(chains, pick), draw=draw)

    def _picked(self, chains: Any, pick: Array) -> Picked:
        """Complete rows are read where they lie. Others are fetched, and their given cells held."""
        if self._in_place is not None and not len(self._patchy):
            return Picked(self._in_place, pick)
        fetched = (self.job.rows if self._in_place is None else self._in_place)[pick]
        if len(self._patchy):
            fetched = hold_given(self.clamped, chains, self._observed, self.arrays.put(fetched))
        return Picked(fetched, np.arange(len(pick)))

    def _require_room(self, count: int, remedy: str) -> None:
        """Both phases hold a float32 for each. A card refuses by itself what it cannot hold."""
        if self.arrays is HOST:
            require_room("training", (count, self.free.plan.layout.n_rows), 8, remedy)

    def negative_chains(self, count: int) -> Any:
        self._require_room(count, "use fewer chains")
        return self.free.chains(count, self.job.rng, like=self.positive)

    def chains_at_data(self, count: int) -> Any:
        """Chains that outlive a batch, and so cannot follow the inputs of its rows."""
        job = self.job
        if len(job.model.units.inputs):
            raise InvalidValueError(
                "persistent chains cannot follow input units from batch to batch; "
                "use method 'cd', 'annealing' or 'exact'"
            )
        chains = self.negative_chains(count)
        self._remembering.add("negative")
        self.write(chains, job.rng.integers(len(job.rows), size=count))
        weights = self.free.narrowed(parameters(job.model))
        self.clamped.sweep(chains, weights, self.clamped_betas)
        if len(self._patchy):
            self.clamped.hold(chains, np.zeros((0, job.model.n_units), bool))
        return chains


def _gaussian_squares(plan: Plan) -> Array:
    is_gaussian = plan.layout.units.is_real[plan.summed]
    return plan.layout.square[plan.summed[is_gaussian]]
