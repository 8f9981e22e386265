"""A search under a time limit.

Rounds of annealing grow longer, and a bound may end them early. Where exact moves on blocks pay,
`evolution` has the rest of the time, and otherwise one long round does.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from pgmbm.backends import COMPILED
from pgmbm.backends.search.tables import count_entries
from pgmbm.infer.annealing import Annealer, Anneals
from pgmbm.infer.optimality import Proof
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.parameters import quick_energies

_FIRST_ROUND, _GROWTH = 4, 4
# Time kept back for the last descent and energies, as a multiple of what they took last round.
_RESERVE = 1.5
# A piece that waited for a worker cannot tell that it is late, so such rounds aim to end early.
_QUEUED_SHARE = 0.75
# Shorter rounds can end in forbidden states whatever the penalty, so they do not raise it.
_LONG_ROUND = 200
#: Shares of the time: once the search has taken the first, the bound gets the second as its effort.
_PROVING = ((0.0, 0.005), (0.02, 0.08))
#: To try moves on blocks: the entries of all tables, and the rounds that there must be time for.
_MOST_ENTRIES, _FEWEST_ROUNDS = 2**22, 8


class Asked(NamedTuple):
    reads: int
    #: Of every round, if they are not to grow.
    sweeps: int | None
    initial: Array | None
    descend: bool
    started: float
    seconds: float


class Pool:
    """The best states so far, best first."""

    def __init__(self, proof: Proof, size: int) -> None:
        self.proof, self.size = proof, size
        self.states, self.energies = np.empty((0, proof.model.n_units), np.float32), np.empty(0)

    def add(self, states: Array) -> None:
        both = np.append(self.energies, quick_energies(self.proof.model, states))
        best = np.argsort(both, kind="stable")[: self.size]
        self.states, self.energies = np.concatenate([self.states, states])[best], both[best]

    @property
    def has_allowed(self) -> bool:
        return bool((self.energies < np.inf).any())

    @property
    def is_proven(self) -> bool:
        """Whether no state is better than the first, or else none is allowed."""
        return len(self.states) == self.size and (
            self.proof.least(self.energies[0]) >= self.energies[0]
        )


def search(
    annealer: Anneals, proof: Proof, runtime: Runtime, asked: Asked, rng: np.random.Generator
) -> tuple[Array, Proof]:
    """Short rounds solve easy problems at once, and the last takes most of the time."""
    reads, sweeps, initial, descend, started, seconds = asked
    length = _FIRST_ROUND if sweeps is None else min(sweeps, _FIRST_ROUND)
    pool, proving = Pool(proof, reads), list(_PROVING)
    deadline = cold_by = math.inf
    may_evolve = descend and sweeps is None and initial is None
    while True:
        before, is_first = time.perf_counter(), deadline == math.inf
        sweeps_before, sweeping_before = annealer.sweeps_made, annealer.seconds_sweeping
        states = annealer.run(
            reads, length, rng, initial=initial, descend=descend, deadline=cold_by
        )
        if sweeps in (None, length):
            pool.add(states)
        now, sweeping = time.perf_counter(), annealer.seconds_sweeping - sweeping_before
        overhead = now - before - sweeping
        if proving and not pool.is_proven and annealer.seconds_sweeping >= proving[0][0] * seconds:
            pool.proof = pool.proof.tightened(runtime, proving.pop(0)[1] * seconds)
            # Plain annealing, and that from given states, returns only what its chains reach.
            if pool.proof.state is not None and descend and initial is None:
                pool.add(pool.proof.state[None])
            now = time.perf_counter()
        if is_first:
            # This round compiled the kernels, which must not eat into the last half of the time.
            deadline = max(started + seconds, now + seconds / 2)
            overhead = min(overhead, (deadline - now) / 3)
        cold_by = deadline - _RESERVE * overhead
        pace = max(sweeping, 1e-9) / max(1, annealer.sweeps_made - sweeps_before)
        is_late = not is_first and cold_by - now <= overhead + _FIRST_ROUND * pace
        if is_late or pool.is_proven:
            return pool.states, pool.proof
        is_ripe = not proving and pool.has_allowed and cold_by - now > _FEWEST_ROUNDS * overhead
        if may_evolve and is_ripe and (may_evolve := _suits_blocks(annealer)):
            from pgmbm.infer.evolution import Evolution

            assert isinstance(annealer, Annealer)
            evolution, may_evolve = Evolution(annealer, rng), False
            # That may have compiled kernels too.
            ready = time.perf_counter()
            deadline = max(deadline, ready + min(seconds / 2, deadline - now))
            for states in evolution.generations(reads, pace, deadline):
                pool.add(states)
                if pool.is_proven:
                    break
            now, cold_by = time.perf_counter(), deadline - _RESERVE * overhead
            if pool.is_proven or cold_by - now < seconds / 10:
                return pool.states, pool.proof
        if length >= _LONG_ROUND:
            annealer.stiffen(rng)
        left = cold_by - now if annealer.executor is None else _QUEUED_SHARE * (cold_by - now)
        length = _next_length(length, left, pace, overhead) if sweeps is None else sweeps


def _suits_blocks(annealer: Anneals) -> bool:
    """The moves are compiled, run in this process, and read discrete factors as tables."""
    if not isinstance(annealer, Annealer) or annealer.backend != COMPILED:
        return False
    model, is_own = annealer.model, annealer.executor is None and not annealer.is_schedule_given
    return is_own and not model.units.is_real.any() and count_entries(model) <= _MOST_ENTRIES


def _next_length(length: int, left: float, pace: float, overhead: float) -> int:
    """A few times longer, or all that is left if two more rounds would not pay."""
    affordable = left / pace
    if affordable < 2 * _GROWTH * length or left < 2 * _GROWTH * overhead:
        # Rather too long than too short, as a round that is late skips sweeps.
        return max(1, math.ceil(1.2 * affordable))
    return _GROWTH * length
