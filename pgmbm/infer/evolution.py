"""A population of good states, improved by reheating them and by exact moves on blocks.

In each generation every member is partly melted and annealed again. It then takes the best parts
of its latest offspring, by `search.blocks`. Members take parts of each other too: seldom at first,
so that they stay diverse, and at the end always.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pgmbm.backends.numba.threads import thread_count
from pgmbm.backends.search import blocks
from pgmbm.backends.search.tables import flatten
from pgmbm.infer.annealing import Annealer
from pgmbm.ir.arguments import Array

_GENERATIONS, _FEWEST_MEMBERS = 24, 64
#: Fewer chains than this take as long.
_PACK = 32
#: Members are reheated to between these shares of the way from cold to hot.
_HEATS = 0.5, 0.8
#: The log2 of the largest table in a move.
_WIDTH = 8
#: Energies within this share of the weakest table's range are ties, which moves break at random.
_TIE = 1e-7
#: A move takes more partners while it holds less than the first share of its blocks, and fewer
#: above the second.
_HELD, _PARTNERS = (0.02, 0.08), (2, 6)
#: Moves pay if a quarter of those in a trial beat all the states that they were made of.
_TRIAL, _PAYING = 16, 0.25


class Evolution:
    """For a discrete model without linear constraints. Making one compiles the moves."""

    def __init__(self, annealer: Annealer, rng: np.random.Generator) -> None:
        self._annealer, self._rng, self._units = annealer, rng, annealer.model.units
        self._flat = flatten(annealer.model).finite()
        ranges = np.ptp(self._flat.extremes(), axis=0)
        self._blur = _TIE * float(ranges[ranges > 0].min()) if ranges.any() else 0.0
        self._cross(np.zeros((1, len(self._units)), np.int32), rng)

    def generations(self, reads: int, pace: float, deadline: float) -> Iterator[Array]:
        """The members' states after each; after the first alone, if the moves do not pay.

        `pace` is the seconds that a sweep of `reads` chains takes.
        """
        rng, started, count = self._rng, time.perf_counter(), max(reads, _FEWEST_MEMBERS)
        each = (deadline - started) / _GENERATIONS
        pace *= count / min(count, max(reads, _PACK))
        members = self._annealed(count, math.ceil(each / pace), None, 1.0, started + each)
        yield self._units.values_from_numbers(members)
        if not self._pays(members, 2 * each):
            return
        offspring, n_partners, overhead = deque[Array](maxlen=_PARTNERS[1]), _PARTNERS[0], 0.0
        while (now := time.perf_counter()) + 2 * overhead < deadline:
            annealer, end = self._annealer, min(now + max(each, 2 * overhead), deadline) - overhead
            made, spent = annealer.sweeps_made, annealer.seconds_sweeping
            sweeps = math.ceil((end - now) / pace)
            offspring.appendleft(self._annealed(count, sweeps, members, rng.uniform(*_HEATS), end))
            spent = max(annealer.seconds_sweeping - spent, 1e-9)
            families = np.stack([members, *list(offspring)[:n_partners]], axis=1)
            if len(offspring) > 1:
                mixes = rng.random(count) < ((now - started) / (deadline - started)) ** 2
                families[mixes, -1] = members[rng.integers(count, size=mixes.sum())]
            members, _, held = self._crossed(families)
            step = int(held.mean() < _HELD[0]) - int(held.mean() > _HELD[1])
            n_partners = int(np.clip(n_partners + step, *_PARTNERS))
            yield self._units.values_from_numbers(members)
            pace = spent / max(1, annealer.sweeps_made - made)
            overhead = time.perf_counter() - now - spent

    def _annealed(
        self, count: int, sweeps: int, members: Array | None, heat: float, deadline: float
    ) -> Array:
        initial = None if members is None else self._units.values_from_numbers(members)
        states = self._annealer.run(
            count, sweeps, self._rng, initial=initial, heat=heat, deadline=deadline
        )
        return self._units.state_numbers(states).astype(np.int32)

    def _pays(self, members: Array, seconds: float) -> bool:
        """Whether moves often gain, and one for each member takes no longer than this."""
        started = time.perf_counter()
        _, gains, _ = self._crossed(members[: 3 * _TRIAL].reshape(_TRIAL, 3, -1))
        cost = (time.perf_counter() - started) * len(members) / _TRIAL
        return cost <= seconds and (gains > 0).mean() >= _PAYING

    def _crossed(self, families: Array) -> tuple[Array, ...]:
        with ThreadPoolExecutor(thread_count(self._annealer.kernels.threads)) as pool:
            found = pool.map(self._cross, families, self._rng.spawn(len(families)))
            return tuple(map(np.array, zip(*found, strict=True)))

    def _cross(self, family: Array, rng: np.random.Generator) -> tuple[Array, float, float]:
        """The best mixture of some states, its gain on the best of them, and the share held."""
        energies = [blocks.energy(self._flat, state) for state in family]
        best = int(np.argmin(energies))
        partners = np.delete(family, best, axis=0)
        # Equal states leave nothing to mix. Without partners, every unit is a block.
        partners = partners[(partners != family[best]).any(axis=1)]
        state, held = blocks.move(self._flat, family[best], partners, _WIDTH, self._blur, rng)
        gain = energies[best] - blocks.energy(self._flat, state)
        return state, gain * (gain > self._blur * len(state)), held * bool(len(partners))
