"""Training in parts, by local SGD (Stich 2019).

Each part has its own rows and chains, and its share of every batch. All start from the same
weights, take some steps alone, and are then replaced by their mean, as is the optimiser's state.
With momentum and a mean after every step, that is the step of the whole batch.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from pgmbm import backends
from pgmbm.infer.cluster import Crew
from pgmbm.infer.cluster.shards import Shard, owners, shard
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows
from pgmbm.train.learner import Learner, State, Step
from pgmbm.train.objective import Batch, Gradient, Job, Objective
from pgmbm.train.options import Training

#: A part's `Objective.state`: its chains.
Chains: TypeAlias = dict[str, Array]
_DEFAULT_COMBINE_EVERY = 100


@dataclass(eq=False)
class _Parts(Objective):
    """The caller's stand-in for the objectives on the workers. It runs no kernel."""

    crew: Crew

    def start(self, job: Job) -> None:
        super().start(job)
        self.count = count = job.options.parts or 1
        # Parts differ a little in size, so "auto" might give them different backends.
        self.backend = backends.COMPILED if self.backend == "auto" else self.backend
        self.owners = owners(len(job.rows), count)
        indices = [np.flatnonzero(self.owners == part) for part in range(count)]
        self._index_in_part = np.empty(len(job.rows), np.int64)
        for some in indices:
            self._index_in_part[some] = np.arange(len(some))
        if not self.crew.has("rows"):
            self.crew.give("rows", [_Rows(shard(job.rows, some)) for some in indices])
        # Steps bring their own settings, so the schedules, which may be functions, stay behind.
        own: dict[str, Any] = dict.fromkeys(("learning_rate", "momentum", "average"))
        own |= {"k": 1, "parts": None, "combine_every": None}
        chains = getattr(job.options.objective(), "chains", None)
        own["chains"] = chains and math.ceil(chains / count)
        options = replace(job.options, batch_size=math.ceil(job.batch_size / count), **own)
        threads = job.runtime.threads or (None if job.runtime.executor is None else 1)
        runtime = Runtime(self.backend, threads)
        self.crew.give("part", [_Part(job.model, options, runtime) for _ in indices])

    def share(self, batch: Batch, part: int) -> Batch:
        """A part's rows of a batch, weighted so that the mean of the parts is the whole."""
        own = slice(part, None, self.count)
        return Batch(self._index_in_part[batch.indices[own]], batch.weights[own] * self.count)

    def mean(self, task: Callable[..., State], arguments: Callable[[int], Any]) -> State:
        """Of task(learner, *arguments(part)) over the parts: where all their work is added up.

        Sums have a fixed order, and each call draws new seeds, so workers change no result.
        """
        seeds = self.job.rng.integers(2**63, size=self.count).tolist()
        items = [(task, seed, arguments(part)) for part, seed in enumerate(seeds)]
        total: State = {}
        for report in self.crew.call(_on_worker, items):
            for name, arrays in report.items():
                sums = total.setdefault(name, {})
                sums |= {key: sums.get(key, 0) + array for key, array in arrays.items()}
        return {name: {k: a / self.count for k, a in sums.items()} for name, sums in total.items()}

    def total_gradient(self, model: Model, batches: Iterable[Batch], k: int) -> Array:
        whole = list(batches)

        def arguments(part: int) -> tuple[Any, ...]:
            return model, [own for b in whole if len((own := self.share(b, part)).indices)], k

        return self.mean(_total_gradient, arguments)["learner"]["gradient"]

    def state(self) -> Chains:
        states = enumerate(self.crew.states)
        return {f"{part}.{n}": a for part, state in states for n, a in (state or {}).items()}

    def restore(self, state: Chains) -> None:
        states: list[Chains] = [{} for _ in range(self.count)]
        for key, array in state.items():
            part, name = key.split(".", 1)
            states[int(part)][name] = array
        self.crew.states = states


class LocalSGD(Learner):
    """The caller's learner. It holds the mean weights, and has the parts take the steps."""

    def __init__(self, job: Job, crew: Crew) -> None:
        self._parts = _Parts(crew)
        super().__init__(job, self._parts)

    def for_model(self, model: Model) -> "LocalSGD":
        return LocalSGD(replace(self.job, model=model), self._parts.crew)

    def arranged(self, order: Array) -> Array:
        """The parts take turns, so that each has its share of every batch."""
        turns = np.argsort(np.arange(len(order)) % self._parts.count, kind="stable")
        found = np.empty_like(order)
        found[turns] = order[np.argsort(self._parts.owners[order], kind="stable")]
        return found

    def advance(self, step: Step, rest: Iterator[Step]) -> tuple[Step, Gradient | None]:
        """Up to the next mean. Means are evenly spaced, and one ends each epoch."""
        options, per_epoch, parts = self.job.options, self.job.steps_per_epoch, self._parts
        left = per_epoch - (step.number - 1) % per_epoch
        n_means = math.ceil(left / (options.combine_every or _DEFAULT_COMBINE_EVERY))
        steps = [step, *islice(rest, math.ceil(left / n_means) - 1)]
        start: State = {"optimiser": self.optimiser.state(), "means": {"values": self.means}}
        # Kernels read only float32, and only changes come back, so rounding does not add up.
        start["learner"] = {"values": self.map.values.astype("f4"), "counts": np.zeros(2, int)}
        # Adam divides by the gradient's noise, and a part's is larger by this factor.
        gain = math.sqrt(parts.count) if options.optimizer == "adam" else 1
        may_end = len(steps) == left or options.seconds is not None

        def arguments(part: int) -> tuple[Any, ...]:
            own = (s._replace(batch=parts.share(s.batch, part), rate=gain * s.rate) for s in steps)
            return start, [each for each in own if len(each.batch.indices)], may_end

        mean = parts.mean(_take_steps, arguments)
        self.map.values += mean["learner"]["change"]
        self.map.project(self.map.values)  # rounding may have crossed a bound
        self.optimiser.restore(mean["optimiser"])
        self.means[:] = mean["means"]["values"]
        self.n_steps += len(steps)
        self.update_averages()
        return steps[-1], Gradient(mean["learner"]["gradient"]) if may_end else None


@dataclass
class _Rows:
    shard: Shard
    _rows: Rows | None = None

    def loaded(self) -> Rows:
        # Python 3.11's cached_property has one lock for all instances. A part that waited on it
        # could occupy the only Dask thread, which another part needs in order to read its rows.
        if self._rows is None:
            self._rows = self.shard()
        return self._rows


@dataclass
class _Part:
    """What a worker holds. It keeps the learner only to save building one for every task."""

    model: Model
    options: Training
    runtime: Runtime
    learner: Learner | None = None


def _on_worker(
    task: Callable[..., State],
    seed: int,
    arguments: tuple[Any, ...],
    *,
    rows: _Rows,
    part: _Part,
    state: Chains | None,
) -> tuple[Chains, State]:
    # Separate streams, so that no draw depends on whether the learner had to be built.
    building, stepping = np.random.default_rng(seed).spawn(2)
    arrays = backends.arrays_of(part.runtime.backend)
    with arrays.within_memory(), np.errstate(over="ignore", invalid="ignore"):
        if part.learner is None or not state:
            part.learner = Learner(
                Job(part.model, rows.loaded(), part.options, part.runtime, building)
            )
        part.learner.job.rng.bit_generator.state = stepping.bit_generator.state
        if state:
            part.learner.objective.restore(state)
        report = task(part.learner, *arguments)
        return part.learner.objective.state(), report


def _take_steps(learner: Learner, start: State, steps: list[Step], with_gradient: bool) -> State:
    learner.restore(start)
    rest, gradient, get = iter(steps), None, learner.objective.arrays.get
    for step in rest:
        _, gradient = learner.advance(step, rest)
    learner.update_averages()
    own = {"change": (get(learner.map.values) - start["learner"]["values"]).astype(np.float32)}
    if with_gradient:
        own["gradient"] = get(gradient.vector) if gradient else np.zeros_like(own["change"])
    optimiser, means = learner.optimiser.state(), {"values": learner.means}
    return {"learner": own, "optimiser": optimiser, "means": means}


def _total_gradient(learner: Learner, model: Model, batches: list[Batch], k: int) -> State:
    return {"learner": {"gradient": learner.objective.total_gradient(model, batches, k)}}
