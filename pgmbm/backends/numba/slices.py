"""The stages of a training step, with a large model's work split over units as well as chains.

A batch of 100 is only two to four teams. So each colour is cut into *slices*, and an item of a
stage is one slice of one team. Their number follows from the model's size alone, and each has a
fork of its pack's random stream, so the thread count changes no result.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.backends.interface import Phases
from pgmbm.backends.numba import tally
from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.fields import pack_bits
from pgmbm.backends.numba.gradient import Contrast, Walk, walk
from pgmbm.backends.numba.lanes import aligned_zeros, packed, store
from pgmbm.backends.numba.maths import next_word, put_down, take_up
from pgmbm.backends.numba.stages import Stages
from pgmbm.backends.numba.stepping import pieces_of
from pgmbm.backends.numba.threads import Stage, beside, threaded
from pgmbm.ir.arguments import Array
from pgmbm.ir.indexing import part_of
from pgmbm.lower.plan import Plan

#: In units of `Plan.cost`: about a tenth of a millisecond of a team's sweep.
_SLICE_COST = 2**16
#: Fewer slices would gain less than the waits between their stages cost.
_FEWEST, _MOST = 4, 32


def count_slices(plan: Plan) -> int:
    """The products of dense blocks have strips of their own."""
    count = min(_MOST, plan.cost // _SLICE_COST)
    return 1 if count < _FEWEST or plan.layout.blocks else count


class Slices:
    """As `Stages`, for a plan without bonds. A script must begin by `forking` its chains."""

    def __init__(self, plan: Plan, whole: Stages) -> None:
        self._plan, self._whole, self.count = plan, whole, count_slices(plan)
        self._slices = [whole.for_slice(number, self.count) for number in range(self.count)]

    def _each(self, bind: Callable[..., Stage], *sets: Chains) -> Stage:
        """bind(a slice's stages, its view of each set of chains)"""
        views = (chains.slices(self.count) for chains in sets)
        return beside(list(map(bind, self._slices, *views)))

    def forking(self, chains: Chains) -> list[Stage]:
        if self.count == 1:
            return []
        return [_fork.stage(chains.n_packs, chains.streams, chains.slices(self.count)[0].forks)]

    def writing(self, chains: Chains, *arguments: Any) -> Stage:
        return self._each(lambda own, view: own.writing(view, *arguments), chains)

    def drawing_from_means(self, source: Chains, target: Chains, *arguments: Any) -> Stage:
        def bind(own: Stages, view: Chains) -> Stage:
            return own.drawing_from_means(view if source is target else source, view, *arguments)

        return self._each(bind, target)

    def sweeping(
        self, chains: Chains, weights: Array, betas: Array, keep_means: bool
    ) -> list[Stage]:
        if self.count == 1:
            return [self._whole.sweeping(chains, weights, betas, keep_means=keep_means)]
        colours = range(len(self._plan.colours))
        turns = [(colour, beta, False) for beta in betas.tolist() for colour in colours]
        turns[-1:] = [(colour, beta, keep_means) for colour, beta, _ in turns[-1:]]
        bound = {turn: self._turn(chains, weights, *turn) for turn in set(turns)}
        return self._packing(chains, 0) + [bound[turn] for turn in turns]

    def _turn(
        self, chains: Chains, weights: Array, colour: int, beta: float = 1, keep_means: bool = False
    ) -> Stage:
        """It trusts the packed bits that the stages before it left."""

        def bind(own: Stages, view: Chains) -> Stage:
            runs = own.trusting_runs(colour)
            return own.sweeping(view, weights, np.array([beta]), only=runs, keep_means=keep_means)

        return self._each(bind, chains)

    def _packing(self, chains: Chains, colour: int) -> list[Stage]:
        """The bits of all rows but the colour that is drawn next, unless chains hold some of it."""
        if chains.team_size == 1 or not self._plan.colours:
            return []
        is_drawn = self._plan.layout.rows_of(self._plan.colours[colour]) & (chains.is_held is None)
        rows = np.flatnonzero(~is_drawn)
        stages = []
        for number, view in enumerate(chains.slices(self.count)):
            own = rows[part_of(len(rows), number, self.count)].astype(np.uint32)
            arguments = view.values, own, view.bits_by_team, view.are_packed, number
            stages.append(_pack.stage(chains.n_packs, *arguments, together=2))
        return [beside(stages)]

    def summing(self, contrast: Contrast) -> Stage:
        return beside([contrast.summing(own, number) for number, own in enumerate(self._walks)])

    @cached_property
    def _walks(self) -> list[Walk]:
        return walk(self._plan, self._whole.wiring, self.count)

    @cached_property
    def whole_walk(self) -> Walk:
        return self._walks[0] if self.count == 1 else walk(self._plan, self._whole.wiring)[0]

    def tallying(
        self, phases: Phases, weights: Array, contrast: Contrast, k: int
    ) -> tuple[list[Stage], Stage]:
        """Both phases of a divergence, and then what adds up the teams."""
        positive, negative, persists = phases.positive, phases.negative, phases.is_persistent
        edges, ones = self._edges, self._plan.layout.ones
        # The spare places keep the teams out of each other's cache lines.
        sums = aligned_zeros((positive.n_teams, len(edges.others) // 4 + 4), packed(np.float32, 4))
        first, stop = edges.starts[ones:] // 4

        def phase(chains: Chains, side: int, keeps: bool, draws: bool) -> Stage:
            def bind(own: Stages, view: Chains, drawn: Chains) -> Stage:
                some = part_of(stop - first, own.number, self.count)
                biases = tuple(np.uint32(4 * (first + at)) for at in (some.start, some.stop))
                given = view.memory(weights.dtype), own.wiring, weights, own.trusting_runs(1)
                summed = edges, biases, contrast.sample_weights[side], sums, side > 0
                rule = keeps, (drawn.bits_by_team, drawn.streams), draws
                return tally.tally.stage(chains.n_teams, *given, *summed, *rule)

            return self._each(bind, chains, negative)

        def hidden(own: Stages, view: Chains) -> Stage:
            given = view.memory(weights.dtype), own.wiring, weights, own.trusting_runs(1)
            return tally.sweep.stage(negative.n_teams, *given)

        stages = [*self._packing(positive, 1), phase(positive, 0, phases.keeps_means, not persists)]
        if persists:
            stages.append(self.drawing_from_means(negative, negative, weights))
            stages += self._packing(negative, 0)
        visible = self._turn(negative, weights, 0)
        stages += [visible, self._each(hidden, negative)] * (k - 1) if k > 1 else []
        stages += visible, phase(negative, 1, persists, False)
        arguments = edges, sums.view(np.float32), contrast.result
        return stages, tally.collect.stage(pieces_of(len(edges.places)), *arguments)

    @cached_property
    def _edges(self) -> tally.Edges:
        return tally.list_edges(self._plan, self._whole.wiring)


@threaded
def _fork(pack: int, streams: Any, forks: Any) -> None:
    state = take_up(streams[pack])
    for fork in forks:
        for number in range(4):
            word, state = next_word(state)
            # Unmixed, a fork would be nearly a linear function of the stream that goes on.
            word = (word ^ (word >> 16)) * 0x45D9F3B
            store(fork[pack], number, word ^ (word >> 16))
    put_down(streams[pack], state)


@threaded
def _pack(pack: int, values: Any, rows: Any, bits: Any, are_packed: Any, number: int) -> None:
    are_packed[pack, number] = pack_bits(values[pack], rows, bits, pack)
