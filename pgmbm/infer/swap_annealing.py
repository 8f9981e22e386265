"""Annealing a discrete model that has linear constraints, by the moves of `search.swaps`."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from pgmbm.backends import COMPILED
from pgmbm.backends.numba.threads import thread_count
from pgmbm.backends.search import swaps
from pgmbm.backends.search.tables import MAX_ENTRIES, count_entries
from pgmbm.infer.annealing import Round, Schedule, Spent, default_schedule, on_time
from pgmbm.infer.cluster import count_slots, in_order
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.model import Model
from pgmbm.passes.constraints import (
    Merged,
    merge_one_hots,
    without_hard_zeros,
    without_long_products,
)

#: A longer product takes less room as a constraint than as a table.
_LONGEST_PRODUCT = 8
#: Look-ups between two returns to Python, which is about a twentieth of a second.
_BURST = 4e6
_PILOT_CHAINS, _PILOT_SWEEPS = 4, 50


class SwapAnnealer:
    """As `annealing.Annealer`. Bits that are one-hot are annealed as one categorical unit."""

    backend = COMPILED

    def __init__(
        self, model: Model, runtime: Runtime, schedule: Schedule | None, rng: np.random.Generator
    ) -> None:
        self.executor, self._threads = runtime.executor, thread_count(runtime.threads)
        self.sweeps_made, self.seconds_sweeping = 0, 0.0
        model = without_long_products(model, _LONGEST_PRODUCT)
        self._merged = merge_one_hots(model)
        if count_entries(self._merged.model) > MAX_ENTRIES:
            self._merged = Merged(model, model.units, np.arange(model.units.n_slots))
            if (entries := count_entries(model)) > MAX_ENTRIES:
                raise BudgetError(
                    f"beside constraints, factors are annealed as tables, and these would take "
                    f"{entries:.3g} entries, over {MAX_ENTRIES:,}; apply passes.ToPenalties()"
                )
        self._land = swaps.lay_out(without_hard_zeros(self._merged.model))
        self.schedule = schedule or self._measured(rng)

    def _measured(self, rng: np.random.Generator) -> Schedule:
        land, count = self._land, _PILOT_CHAINS
        chains = swaps.new_chains(land, *self._starts(count, None, rng))
        cooling = land.swing * np.geomspace(0.5, 1e-3, _PILOT_SWEEPS)

        def ends(temperatures: Array) -> Array:
            chains.costs.fill(np.inf)
            for chain in map(chains.one, range(count)):
                swaps.sweep(land, chain, temperatures, False)
            return default_schedule(chains.costs[chains.costs < np.inf]).temperatures

        ends(cooling)
        # A move picks its later steps at random. Any must be possible at the hot end, and even
        # the cheapest of many tries must be rare at the cold end.
        (hot, _), (_, cold) = ends(cooling[-1:]), ends(cooling[-1:].repeat(_PILOT_SWEEPS))
        return Schedule(np.array([max(hot, 4 * cold), cold]))

    def _starts(self, count: int, initial: Array | None, rng: np.random.Generator) -> Any:
        units = self._merged.model.units
        if initial is None:
            numbers = rng.integers(units.n_states, size=(count, len(units)))
        else:
            numbers = units.state_numbers(self._merged.restrict(initial))
        seeds = rng.integers(2**64, size=count, dtype=np.uint64)
        return numbers[np.arange(count) % len(numbers)], seeds

    def run(
        self,
        reads: int,
        sweeps: int,
        rng: np.random.Generator,
        *,
        initial: Array | None = None,
        descend: bool = True,
        deadline: float = math.inf,
    ) -> Array:
        """(reads, units) states. Sweeps are skipped if need be, to end cold by the `deadline`."""
        started, (numbers, seeds) = time.perf_counter(), self._starts(reads, initial, rng)
        asked = Round(reads, sweeps, descend, deadline - started)
        count = 1 if self.executor is None else min(reads, max(1, count_slots(self.executor)))
        pieces = zip(np.array_split(numbers, count), np.array_split(seeds, count), strict=True)
        shared = self._land, self.schedule, asked, self._threads if count == 1 else 1
        found, spent = zip(*in_order(self.executor, _piece, shared, pieces), strict=True)
        self.sweeps_made += min(each.sweeps for each in spent)
        self.seconds_sweeping += max(each.seconds for each in spent)
        merged = self._merged
        return merged.lift(merged.model.units.values_from_numbers(np.concatenate(found)))

    def stiffen(self, rng: np.random.Generator) -> bool:
        """Never, since chains set their own prices."""
        return False


def _piece(
    land: swaps.Landscape, schedule: Schedule, asked: Round, threads: int, *starts: Array
) -> tuple[Array, Spent]:
    started, made, chains = time.perf_counter(), 0, swaps.new_chains(land, *starts)
    # Rounding depends on where bursts end, so their length must not depend on this piece's size.
    links = len(land.link_table) / max(1, len(land.first) - 1)
    work = asked.chains * (len(land.owner) * (1 + links) + len(land.row) + 1)
    length = max(1, int(_BURST / work))
    bursts = (slice(at, min(at + length, asked.sweeps)) for at in range(0, asked.sweeps, length))
    each = list(map(chains.one, range(len(chains.states))))
    with ThreadPoolExecutor(threads) as pool:

        def on_all(move: Callable[..., None], *arguments: Any) -> None:
            list(pool.map(lambda chain: move(chain, *arguments), each))

        for steps in on_time(bursts, asked):
            made += steps.stop - steps.start
            on_all(partial(swaps.sweep, land), schedule.at(steps, asked.sweeps), False)
        spent = Spent(made, time.perf_counter() - started)
        if asked.keeps_best:
            on_all(partial(swaps.sweep, land), np.empty(0), True)
    return chains.states - land.first[:-1], spent
