"""A plan's tables, each made when it is first needed, and the kernels bound to them."""

from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.backends.interface import BaseDistribution, Update
from pgmbm.backends.numba import bonds, setting, sweeps
from pgmbm.backends.numba.bonds import MOST_IN_REGISTERS, ByState
from pgmbm.backends.numba.chains import Chains, Memory
from pgmbm.backends.numba.gradient import Contrast
from pgmbm.backends.numba.threads import Stage, thread_count
from pgmbm.backends.numba.wiring import Runs, TermList, Wiring, in_runs, list_terms, site_table
from pgmbm.backends.remembering import LastResult
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import part_of
from pgmbm.lower.bonds import Bonds
from pgmbm.lower.plan import Plan

#: So many packs repay the fetching of a panel into the L2 cache.
PACKS_A_PANEL = 8
#: In entries of the wiring.
_WORK_OF_A_DRAW = 16


class Stages:
    """None of them sees dense blocks, whose fields must be in the chains' `outside` beforehand.

    The weights of bonds must have been through `spreading`.
    """

    def __init__(
        self, plan: Plan, wiring: Wiring, bonds: Bonds | None, threads: int | None
    ) -> None:
        self._bonds, self._threads = bonds, threads
        self._panels: dict[np.dtype[Any], Array] = {}
        self._spread = np.empty(0)
        self._plan, self._layout, self.wiring = plan, plan.layout, wiring
        self._runs: dict[tuple[int, ...], tuple[Runs, Array]] = {}
        #: By colour, and by the start of each run.
        self._work_done: dict[int, Array] = {}
        self._no_start = BaseDistribution(*np.zeros((2, plan.layout.ones), np.float32))
        self._written = LastResult[Array]()
        #: Which of how many slices of the units these stages move.
        self.number, self._n_slices = 0, 1

    def for_slice(self, number: int, count: int) -> "Stages":
        """Its writing, drawing and trusting sweeps move only a part of each colour."""
        view = Stages(self._plan, self.wiring, self._bonds, self._threads)
        view.number, view._n_slices = number, count
        view._runs, view._work_done = self._runs, self._work_done
        view._written, view._no_start = self._written, self._no_start
        return view

    def _own(self, length: int) -> slice:
        return part_of(length, self.number, self._n_slices)

    def writing(self, chains: Chains, units: Array, data: Array, pick: Array, draw: bool) -> Stage:
        """`data` must be contiguous, and of a type that numba knows."""
        sites = self._written.of(site_table, self._layout, units)
        data = np.asarray(data).view()
        data.flags.writeable = False  # one compiled version then serves both kinds of array
        own, memory = self._own(len(units)), (chains.values, chains.cells, chains.streams)
        arguments = memory, sites, (own.start, own.stop), data, pick
        return setting.write.stage(chains.n_packs, *arguments, draw, together=chains.team_size)

    def drawing_from_means(
        self, source: Chains, target: Chains, weights: Array, next_drawn: Array | None = None
    ) -> Stage:
        """The units that are `next_drawn` need not be copied."""
        copied = self._unsummed_rows[:0] if source is target else self._unsummed_rows
        if next_drawn is not None:
            copied = copied[~self._layout.rows_of(next_drawn)[copied]]
        arguments = (source.values, target.values, target.streams, weights, self._summed, copied)
        return setting.draw_from_means.stage(target.n_packs, *arguments, together=target.team_size)

    def spreading(self, weights: Array, units: Array | None = None) -> list[Stage]:
        """What fills the panels of these units, or of all. It must be run at once."""
        if self._bonds is None:
            return []
        if weights.dtype == self._spread.dtype and np.array_equal(weights, self._spread):
            return []
        self._spread = weights.copy() if units is None else np.empty(0)
        units = np.arange(len(self._layout.units)) if units is None else np.array(units, np.int64)
        panels = self._panels_for(weights.dtype)
        return [bonds.spread.stage(len(units), units, self._bonds, weights, panels)]

    def sweeping(
        self,
        chains: Chains,
        weights: Array,
        betas: Array,
        *,
        only: int | Runs | None = None,
        update: Update = Update.DRAW,
        keep_means: bool = False,
        ladder: Array | None = None,
        start: BaseDistribution | None = None,
        records: Array | None = None,
    ) -> Stage:
        """Of every colour, or `only` one, or only some runs of one."""
        if isinstance(only, Runs):
            runs, counts = only, np.array([len(only.bounds) - 1])
        else:
            colours = range(len(self._plan.colours)) if only is None else [only]
            runs, counts = self._runs_of(*colours)
        factors = chains.flat_ladder if ladder is None else chains.per_chain(ladder)
        n_at_means = int(counts[-1:].sum()) * keep_means
        rule = (factors, int(update), n_at_means, chains.no_records if records is None else records)
        common = self._common(chains, weights, runs, start, betas)
        return sweeps.sweep.stage(self._teams(chains)[0], *common, *rule)

    def weighing(
        self,
        chains: Chains,
        weights: Array,
        betas: Array,
        start: BaseDistribution,
        out: Array,
        *,
        moves: bool,
    ) -> Stage:
        """Steps of AIS that add to `out`. Unless it `moves`, only the last colour is updated."""
        colours = np.roll(np.arange(len(self._plan.colours)), 1).tolist()
        runs, counts = self._runs_of(*(colours if moves else colours[:1]))
        common = self._common(chains, weights, runs, start, betas)
        rule = (int(counts[:1].sum()), *self._unsummed, out)
        return sweeps.importance.stage(self._teams(chains)[0], *common, *rule)

    def scoring(self, chains: Chains, weights: Array, out: Array) -> Stage:
        arguments = chains.values, self._by_state(chains, weights.dtype), self._terms, weights, out
        return sweeps.score.stage(chains.n_packs, *arguments)

    def contrasting_bonds(self, first: Chains, second: Chains, contrast: Contrast) -> list[Stage]:
        if self._bonds is None:
            return []
        n_units, out = len(self._layout.units), contrast.result
        stages = [bonds.clear.stage(n_units, self._bonds, out)]
        for chains, shares in zip((first, second), contrast.sample_weights, strict=True):
            if shares["lanes"].any():
                own = self._by_state(chains, out.dtype), chains.values
                scalars = chains.numbers["lanes"], shares, shares["lanes"]
                stages.append(bonds.number_packs.stage(chains.n_packs, *own))
                stages.append(bonds.count.stage(n_units, *own, *scalars, out))
        return stages

    def _panels_for(self, dtype: np.dtype[Any]) -> Array:
        assert self._bonds is not None
        if dtype not in self._panels:
            self._panels[dtype] = np.zeros(len(self._bonds.parameter) + MOST_IN_REGISTERS, dtype)
        return self._panels[dtype]

    def _by_state(self, chains: Chains, dtype: np.dtype[Any]) -> ByState | None:
        if self._bonds is None:
            return None
        return ByState(self._bonds, self._panels_for(dtype), chains.numbers, chains.forms)

    def _teams(self, chains: Chains) -> tuple[int, int]:
        """Their number and size. With bonds, a pack fares the same in any team."""
        if self._bonds is None:
            return chains.n_teams, chains.team_size
        threads = thread_count(self._threads)
        size = -(-chains.n_packs // (threads * max(1, chains.n_packs // (threads * PACKS_A_PANEL))))
        return -(-chains.n_packs // max(1, size)), size

    def _memory(self, chains: Chains, dtype: np.dtype[Any]) -> Memory:
        memory, by_state = chains.memory(dtype), self._by_state(chains, dtype)
        if by_state is None:
            return memory
        size = self._teams(chains)[1]
        return memory._replace(bits_by_team=None, team_size=size, by_state=by_state)

    def _common(
        self,
        chains: Chains,
        weights: Array,
        runs: Runs,
        start: BaseDistribution | None,
        betas: Array,
    ) -> tuple[object, ...]:
        """float32 betas are not copied, so that a stage sees what is later written into them."""
        start = self._no_start if start is None else BaseDistribution(*np.array(start, np.float32))
        memory = self._memory(chains, weights.dtype)
        return memory, self.wiring, weights, runs, start, np.ascontiguousarray(betas, np.float32)

    def trusting_runs(self, colour: int) -> Runs:
        """This slice's, which take the packed bits as they find them."""
        runs = self._runs_of(colour)[0]
        if colour not in self._work_done:
            entries = np.diff(self.wiring.starts.reshape(-1, 2), axis=0)[runs.rows].sum(axis=1)
            done = np.append(0, np.cumsum(_WORK_OF_A_DRAW + entries, dtype=int))
            self._work_done[colour] = done[runs.bounds[:, 1]]
        own = self._own((done := self._work_done[colour])[-1])
        first, stop = np.searchsorted(done, [own.start, own.stop])
        bounds = runs.bounds[first : stop + 1]
        return runs._replace(bounds=bounds, read_first=runs.read_first[:0], trusts=True)

    def _runs_of(self, *colours: int) -> tuple[Runs, Array]:
        if colours not in self._runs:
            self._runs[colours] = in_runs(self._layout, [self._plan.colours[c] for c in colours])
        return self._runs[colours]

    @cached_property
    def _terms(self) -> TermList:
        return list_terms(self._layout.terms)

    @cached_property
    def _unsummed(self) -> tuple[TermList, Array]:
        """The products without the last colour, and the slots of the other colours."""
        plan = self._plan
        slots = self._layout.units.slots(plan.free[: len(plan.free) - len(plan.summed)])
        return list_terms(plan.unsummed_terms), slots.astype(np.uint32)

    @cached_property
    def _summed(self) -> Array:
        units = self._plan.summed
        return site_table(self._layout, units[self._own(len(units))])

    @cached_property
    def _unsummed_rows(self) -> Array:
        rows = np.flatnonzero(~self._layout.rows_of(self._plan.summed))
        return rows[self._own(len(rows))].astype(np.uint32)
