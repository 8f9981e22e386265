"""The Monte Carlo gradient: statistics with the data clamped, less those of free chains.

Here are the clamped (positive) phase, which all sampled methods share, and the two methods that
draw the free (negative) phase afresh. `contrastive_divergence.py` has the others.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pgmbm import backends
from pgmbm.backends import snapshots
from pgmbm.backends.arrays import HOST
from pgmbm.backends.interface import Picked
from pgmbm.backends.remembering import LastResult
from pgmbm.infer.sampler import hold_given
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.parameters import with_parameters
from pgmbm.ir.rows import count_missing, require_room
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower, lower_for_holding
from pgmbm.train.objective import Batch, Gradient, Job, Objective, Schedule

if TYPE_CHECKING:
    from pgmbm.train.options import Training


@dataclass(eq=False, kw_only=True)
class MonteCarlo(Objective):
    """Hidden means come in closed form, or else after `clamped_sweeps` annealed sweeps.

    Missing cells are drawn in those sweeps, together with the hidden units. In both phases the
    last colour usually ends at its means, which lowers the noise without a bias.
    """

    clamped_sweeps: int

    def start(self, job: Job) -> None:
        model, arrays = job.model, backends.arrays_of(job.runtime.backend)
        super().start(job := replace(job, rows=arrays.resident(job.rows)))
        layout, observed = lay_out(model, trainable=True), model.units.observed
        self.incomplete = observed[count_missing(job.rows) > 0]
        sweeps = self.sweeps_per_step() + self.clamped_sweeps * bool(len(self.incomplete))
        plan = lower(model, layout=layout)
        self.free = job.runtime.kernels(plan, job.batch_size, sweeps * job.n_steps)
        if len(self.incomplete):
            self.clamped = self.free.for_fewer(lower_for_holding(model, self.incomplete, layout))
        else:
            self.clamped = self.free.for_fewer(lower(model, observed, layout))
        self.backend, self.arrays = self.free.name, self.free.arrays
        self.momentum_step, self.takes_centres = self.free.momentum_step, self.free.takes_centres
        self._observed, self.rows_in_place = arrays.put(observed), arrays.in_place(job.rows)
        self._require_room(job.batch_size, "lower batch_size")
        self.positive = self.clamped.chains(job.batch_size, job.rng)
        #: The chains that `state` saves: their random streams, and for some their values too.
        self.chains_by_name = {"positive": self.positive}
        self.persistent = set() if self.clamped.plan.is_closed_form else {"positive"}
        self.last_weights = np.ones(job.batch_size)
        sweeps = 1 if self.clamped.plan.is_closed_form else self.clamped_sweeps
        # Starting warm lets hidden units forget the previous batch's rows.
        self.clamped_betas = np.minimum(1, np.arange(1, sweeps + 1) / ((sweeps + 1) // 2))
        #: For each phase, where the parameters hold the squares of its Gaussians at their means.
        self._squares = [
            arrays.put(layout.square[plan.summed[layout.units.is_real[plan.summed]]])
            for plan in (self.clamped.plan, self.free.plan)
        ]

    def sweeps_per_step(self) -> float:
        """A step's rough cost, from which "auto" chooses the backend."""
        return 3 + self.job.options.curves().k(1, 0.5)

    def negative_chains(self, count: int) -> Any:
        self._require_room(count, "use fewer chains")
        chains = self.free.chains(count, self.job.rng, like=self.positive)
        self.chains_by_name["negative"] = chains
        return chains

    def _require_room(self, count: int, remedy: str) -> None:
        """Two phases hold a float32 for each value. A card refuses by itself what is too much."""
        if self.arrays is HOST:
            require_room("training", (count, self.free.plan.layout.n_rows), 8, remedy)

    def rows_for(self, chains: Any, indices: Array) -> Picked:
        """Complete rows are read in place. Otherwise each chain is clamped at its given cells."""
        if self.rows_in_place is not None and not len(self.incomplete):
            return Picked(self.rows_in_place, indices)
        rows = (self.job.rows if self.rows_in_place is None else self.rows_in_place)[indices]
        if len(self.incomplete):
            rows = hold_given(self.clamped, chains, self._observed, self.arrays.put(rows))
        return Picked(rows, np.arange(len(indices)))

    def clamp(self, chains: Any, parameters: Array, indices: Array, *, keep_means: bool) -> Array:
        """Run the clamped phase on these rows. Returns the parameters as kernels take them."""
        weights, job = self.free.narrowed(parameters), self.job
        rows, draw = self.rows_for(chains, indices), job.options.binarize == "sample"
        self.clamped.write(chains, job.model.units.observed, *rows, draw=draw)
        self.clamped.sweep(chains, weights, self.clamped_betas, keep_means=keep_means)
        return weights

    def contrast(
        self, weights: Array, batch: Batch, negative: Any, chain_weights: Array, *, at_means: bool
    ) -> Gradient:
        """The weighted statistics of the positive chains, less those of the negative ones."""
        vector = self.free.contrast(self.positive, batch.weights, negative, chain_weights)
        return self.finished(vector, weights, batch, at_means=at_means)

    def finished(self, vector: Array, weights: Array, batch: Batch, *, at_means: bool) -> Gradient:
        """The square of a Gaussian's mean lacks its variance, so that is added here."""
        self.last_weights = batch.weights
        for squares, sign in zip(self._squares, (1, -at_means), strict=True):
            if len(squares):
                vector[squares] -= sign * batch.weights.sum() / (2 * weights[squares])
        return Gradient(vector)

    def clamped_means(self) -> Array:
        return self.clamped.total(self.positive, self.last_weights) / self.last_weights.sum()

    def state(self) -> dict[str, Array]:
        state = {"last_shares": self.last_weights}
        for name, chains in self.chains_by_name.items():
            saved = snapshots.snapshot(self.free, chains, with_values=name in self.persistent)
            state |= {f"{name}_{part}": array for part, array in saved.items()}
        return state

    def restore(self, state: dict[str, Array]) -> None:
        self.last_weights = state["last_shares"]
        for name, chains in self.chains_by_name.items():
            saved = {key.removeprefix(f"{name}_"): array for key, array in state.items()}
            snapshots.restore(self.free, chains, saved)


@dataclass(eq=False, kw_only=True)
class Annealing(MonteCarlo):
    """Both phases are annealed afresh for every row, then measured over k sweeps.

    This is the Boltzmann machine's original rule, and the baseline of Farguell et al.
    """

    default_batch_size: ClassVar = "all"
    k: Schedule
    temperatures: int | list[float] = 20
    #: No option here: the clamped phase follows the temperatures too.
    clamped_sweeps: int = field(default=1, init=False)

    def start(self, job: Job) -> None:
        if isinstance(listed := self.temperatures, int):
            # Chains lag behind a falling temperature, so they then rest at 1 for as long again.
            listed = [*np.geomspace(10, 1, listed).tolist(), *[1.0] * listed]
        self._betas, self.clamped_sweeps = np.sort(1 / np.array(listed, float)), len(listed)
        super().start(job)
        self._negative = self.negative_chains(job.batch_size)
        self._sampled = [(self.free, self._negative)]
        if not self.clamped.plan.is_closed_form:
            self.clamped_betas = self._betas
            self._sampled.append((self.clamped, self.positive))

    def sweeps_per_step(self) -> float:
        return len(self._betas) + 3 * super().sweeps_per_step()

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        weights = self.clamp(self.positive, parameters, batch.indices, keep_means=True)
        self.clamped.draw_from_means(self.positive, self._negative, weights)
        self.free.sweep(self._negative, weights, self._betas, keep_means=True)
        phases = weights, batch, self._negative, batch.weights
        total = self.contrast(*phases, at_means=True).vector.astype(float)
        for _ in range(k - 1):
            for kernels, chains in self._sampled:
                kernels.draw_from_means(chains, chains, weights)
                kernels.sweep(chains, weights, keep_means=True)
            total += self.contrast(*phases, at_means=True).vector
        return Gradient(total / k)


@dataclass(eq=False, kw_only=True)
class OutsideSampler(MonteCarlo):
    """Free states come from a function that is given as `method`, such as annealing hardware.

    A sampler that adapts keeps what it has learnt in an array `_memory`, which checkpoints save.
    """

    def conflict(self, options: "Training") -> str | None:
        reason = "parts run their own chains, so they cannot go with a sampler"
        return reason if options.parts else None

    def start(self, job: Job) -> None:
        if len(job.model.units.inputs):
            raise InvalidValueError("an outside sampler cannot train a model with input units")
        super().start(job)
        self._sampler: Any = job.options.method
        self._negative = LastResult[Any]()

    def _unswept_chains(self, count: int) -> Any:
        """Their random streams are never used."""
        self._require_room(count, "use fewer chains")
        return self.free.chains(count, np.random.default_rng(0), like=self.positive)

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        weights = self.clamp(self.positive, parameters, batch.indices, keep_means=True)
        model = with_parameters(self.job.model, self.arrays.get(parameters))
        states, frequencies = self._sampler(model, self.job.rng)
        states, _ = full_states(model.units, states)
        negative = self._negative.of(self._unswept_chains, len(states))
        self.free.write(negative, np.arange(model.n_units), states, np.arange(len(states)))
        chain_weights = np.asarray(frequencies, float) * batch.weights.sum()
        return self.contrast(weights, batch, negative, chain_weights, at_means=False)

    def state(self) -> dict[str, Array]:
        memory = getattr(self._sampler, "_memory", None)
        return super().state() | ({} if memory is None else {"source": memory})

    def restore(self, state: dict[str, Array]) -> None:
        super().restore(state)
        if "source" in state:
            self._sampler._memory = state["source"]
