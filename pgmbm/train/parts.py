"""Training in parts, by local SGD (Stich 2019).

Each part has its own rows and chains, and its share of every batch. All start from the same
weights, take some steps alone, and are then replaced by their mean, as is the optimiser's memory.
With momentum and a combination after every step, that is the step of the whole batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from pgmbm import backends
from pgmbm.backends.arrays import HOST
from pgmbm.backends.interface import momentum_step
from pgmbm.infer.cluster import Crew
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows
from pgmbm.train.estimator import Batch, Job, Step
from pgmbm.train.free_phases import Tempered
from pgmbm.train.learner import Learner, Local, State
from pgmbm.train.optimisers import Slope
from pgmbm.train.options import Training
from pgmbm.train.shards import Shard, owners, shard

#: The steps between two combinations, unless `combine_every` says otherwise.
_USUAL_STEPS = 100


class Parts(Learner):
    """The caller's side. It holds the combined weights, and runs no kernel."""

    def __init__(self, job: Job, crew: Crew) -> None:
        super().__init__(job, HOST, momentum_step)
        assert job.options.parts is not None
        self._crew, self._count = crew, job.options.parts
        # Parts differ a little in size, so they cannot each be left to choose by it.
        self.backend = backends.COMPILED if job.runtime.backend == "auto" else job.runtime.backend
        self._owners = owners(len(job.rows), self._count)
        numbers = [np.flatnonzero(self._owners == part) for part in range(self._count)]
        #: Each row's number among those of its part.
        self._places = np.empty(len(job.rows), np.int64)
        for some in numbers:
            self._places[some] = np.arange(len(some))
        if not crew.has("rows"):
            crew.give("rows", [_Rows(shard(job.rows, some), self.backend) for some in numbers])
        threads = job.runtime.threads or (None if job.runtime.executor is None else 1)
        runtime, options = Runtime(self.backend, threads), _options_of_a_part(job)
        crew.give("part", [_Part(job.model, options, runtime) for _ in numbers])

    def for_model(self, model: Model) -> "Parts":
        return Parts(replace(self.job, model=model), self._crew)

    def arranged(self, order: Array) -> Array:
        """The parts take turns, so that each has its share of every batch."""
        turns = np.argsort(np.arange(len(order)) % self._count, kind="stable")
        found = np.empty_like(order)
        found[turns] = order[np.argsort(self._owners[order], kind="stable")]
        return found

    def advance(self, step: Step, rest: Iterator[Step]) -> tuple[Step, Slope | None]:
        """To the next combination. They are evenly spaced, and one ends each epoch."""
        options, per_epoch = self.job.options, self.job.steps_per_epoch
        left = per_epoch - (step.number - 1) % per_epoch
        count = math.ceil(left / math.ceil(left / (options.combine_every or _USUAL_STEPS)))
        steps = [step, *islice(rest, count - 1)]
        start: State = {"optimiser": self.optimiser.state(), "means": {"values": self.means.values}}
        # Kernels read no more than float32, and only moves come back, so rounding never adds up.
        values = self.coordinates.values.astype(np.float32)
        start["learner"] = {"values": values, "counts": np.zeros(2, int)}

        # Adam divides by the gradient's noise, and a part's is larger by this factor.
        gain = math.sqrt(self._count) if options.optimizer == "adam" else 1

        def own_steps(part: int) -> list[Step]:
            own = (s._replace(batch=self._share(s.batch, part), rate=gain * s.rate) for s in steps)
            return [each for each in own if len(each.batch.pick)]

        may_end = count == left or options.seconds is not None
        mean = self._mean(_take_steps, lambda part: (start, own_steps(part), may_end))
        self.coordinates.values += mean["learner"]["move"]
        self.coordinates.project(self.coordinates.values)  # rounding may have crossed a bound
        self.optimiser.restore(mean["optimiser"])
        self.means.values[:] = mean["means"]["values"]
        self._counts[0] += count
        self.look()
        return steps[-1], Slope(mean["learner"]["gradient"]) if may_end else None

    def summed_gradient(self, model: Model, batches: Iterable[Batch], k: int) -> Array:
        whole = list(batches)

        def own_batches(part: int) -> list[Batch]:
            return [own for batch in whole if len((own := self._share(batch, part)).pick)]

        mean = self._mean(_sum_gradient, lambda part: (model, own_batches(part), k))
        return mean["learner"]["gradient"]

    def _share(self, batch: Batch, part: int) -> Batch:
        """Weighted so that the mean of the parts' gradients is that of the batch."""
        own = slice(part, None, self._count)
        return Batch(self._places[batch.pick[own]], batch.shares[own] * self._count)

    def _mean(
        self, task: Callable[..., tuple[Any, State]], item: Callable[[int], tuple[Any, ...]]
    ) -> State:
        """Of what the parts report, added up in their order. Each call has its own seeds."""
        seeds = self.job.rng.integers(2**63, size=self._count).tolist()
        reports = self._crew.call(task, [(seed, *item(part)) for part, seed in enumerate(seeds)])
        total = {
            name: {n: a.copy() for n, a in held.items()} for name, held in next(reports).items()
        }
        for report in reports:
            for name, held in report.items():
                for key, array in held.items():
                    total[name][key] += array
        for held in total.values():
            for array in held.values():
                array /= self._count
        return total

    def _follow_means(self) -> None:
        """The parts do."""

    def _chains(self) -> dict[str, Array]:
        states = enumerate(self._crew.states)
        return {f"{part}.{n}": a for part, state in states for n, a in (state or {}).items()}

    def _restore_chains(self, state: dict[str, Array]) -> None:
        states: list[dict[str, Array]] = [{} for _ in range(self._count)]
        for key, array in state.items():
            part, name = key.split(".", 1)
            states[int(part)][name] = array
        self._crew.states = states


def _options_of_a_part(job: Job) -> Training:
    """Its steps bring their settings, so the schedules, which may be functions, stay behind."""
    options, count = job.options, job.options.parts or 1
    chains = options.chains or (Tempered.LADDERS if options.method == "tempering" else None)
    own: dict[str, Any] = {"batch_size": math.ceil(job.batch_size / count), "k": 1}
    own["chains"] = chains and math.ceil(chains / count)
    own |= dict.fromkeys(("learning_rate", "momentum", "average", "parts", "combine_every"))
    return replace(options, **own)


@dataclass
class _Rows:
    """A part's rows, read when they are first used."""

    shard: Shard
    backend: str

    @cached_property
    def resident(self) -> Rows:
        return backends.arrays_of(self.backend).resident(self.shard())


@dataclass
class _Part:
    """A worker's side. It keeps its learner only to save building one for every task."""

    model: Model
    options: Training
    runtime: Runtime
    _learner: Local | None = None

    def learner(self, rows: _Rows, chains: dict[str, Array] | None, seed: int) -> Local:
        """With these chains, or with new ones. No draw depends on whether it had to be built."""
        building, stepping = np.random.default_rng(seed).spawn(2)
        if self._learner is None or not chains:
            job = Job(self.model, rows.resident, self.options, self.runtime, building)
            self._learner = Local(job)
        self._learner.job.rng.bit_generator.state = stepping.bit_generator.state
        if chains:
            self._learner.estimator.restore(chains)
        return self._learner


def _take_steps(
    seed: int,
    start: State,
    steps: list[Step],
    with_gradient: bool,
    *,
    rows: _Rows,
    part: _Part,
    state: dict[str, Array] | None,
) -> tuple[dict[str, Array], State]:
    arrays = backends.arrays_of(part.runtime.backend)
    with arrays.within_memory(), np.errstate(over="ignore", invalid="ignore"):
        learner, rest, slope = part.learner(rows, state, seed), iter(steps), None
        learner.restore(start)
        for step in rest:
            _, slope = learner.advance(step, rest)
        learner.look()
        end = learner.state()
        own = {"move": (end["learner"]["values"] - start["learner"]["values"]).astype(np.float32)}
        if with_gradient:
            own["gradient"] = arrays.get(slope.gradient) if slope else np.zeros_like(own["move"])
    return end.pop("estimator"), end | {"learner": own}


def _sum_gradient(
    seed: int,
    model: Model,
    batches: list[Batch],
    k: int,
    *,
    rows: _Rows,
    part: _Part,
    state: dict[str, Array],
) -> tuple[dict[str, Array], State]:
    with backends.arrays_of(part.runtime.backend).within_memory():
        gradient = part.learner(rows, state, seed).summed_gradient(model, batches, k)
    return state, {"learner": {"gradient": gradient}}
