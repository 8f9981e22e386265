"""Chains in memory: packs, one to a lane, each pack with its own random streams.

A *team* is the packs that a thread takes together: one, two that share packed bits, or more that
share the panels of bonds.
"""

from collections import defaultdict
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.bonds import ByState
from pgmbm.backends.numba.fields import CAN_LOOK_UP
from pgmbm.backends.numba.lanes import aligned_zeros, packed
from pgmbm.backends.numba.threads import Stage
from pgmbm.backends.numba.wiring import longest_run
from pgmbm.backends.remembering import LastResult
from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.layout import Layout

# Up to here, one chain to a pack is quicker than a pack with idle lanes.
_MAX_NARROW = 4
# With fewer pairs than this to a row, packing bits costs more than it saves.
_LOOKUP_DEGREE = 8
# These spare rows keep one team's packed bits out of the next one's cache lines.
_LINE_OF_ROWS = 8
_ROWS_IN_CACHE = 1024


class Memory(NamedTuple):
    """What a sweep reads and writes. Each array has a vector a row, for each pack."""

    values: Array
    streams: Array
    #: The fields that dense blocks send. Empty if there are none.
    outside: Array
    #: 1 where a chain holds its value. Empty if none does.
    holds: Array
    #: Room for the fields of a run, twice over.
    fields: Array
    #: (teams, rows, 2): see fields.py.
    bits_by_team: Array | None
    #: (packs, slices): whether the bits that each slice last packed stand for their rows.
    are_packed: Array
    team_size: int
    by_state: ByState | None


def pack_width(count: int) -> int:
    return 1 if count <= _MAX_NARROW else 32


def team_size(layout: Layout) -> int:
    """2 where fields are looked up."""
    is_zero_or_one = np.isin(layout.units.kind, [Kind.BINARY, Kind.CATEGORICAL]).all()
    is_busy = layout.terms[0].rows.size >= _LOOKUP_DEGREE * layout.n_rows
    return 2 if CAN_LOOK_UP and is_zero_or_one and is_busy and not layout.blocks else 1


class Chains:
    """`values` is (packs, rows) vectors.

    A pack is contiguous, so that it stays in one core's cache. With dense blocks a row is
    contiguous instead, so that BLAS sees all chains as the one (rows, chains) `matrix`.
    """

    def __init__(
        self, layout: Layout, count: int, width: int, rng: np.random.Generator, has_bonds: bool
    ) -> None:
        self.count, self.width = count, width
        self.n_packs = -(-count // width)
        self.team_size = team_size(layout) if width > 1 and not has_bonds else 1
        self.n_teams = -(-self.n_packs // self.team_size)
        self.values, self.matrix = self._allocate(layout)
        self.cells = self.values["lanes"]
        self.cells[:, layout.ones] = 1
        self.outside, self.outside_matrix = (
            self._allocate(layout) if layout.blocks else (self.values[:, :0], self.matrix)
        )
        # Room for 16 vectors keeps narrow packs' streams out of each other's cache lines.
        self.streams = aligned_zeros((self.n_packs, 16), packed(np.int32, width))
        self.streams["lanes"][:, :4] = rng.integers(-(2**31), 2**31, (self.n_packs, 4, width))
        self.flat_ladder = self.per_chain(np.ones(self.n_packs * width))
        self.is_held: Array | None = None
        self._holds = np.empty((self.n_packs, 0), self.values.dtype)
        self.no_records = np.empty((0, 0, 0), self.values.dtype)
        self._fields_shape = self.n_teams * self.team_size, 2 * longest_run(layout)
        self._fields: dict[Any, Array] = {}
        #: By the identity of a list of feeds. Binding them at every step would cost as much again.
        self.feeding = defaultdict[int, LastResult[list[Stage]]](LastResult)
        bit_rows = layout.n_rows * (self.team_size == 2)
        self.bits_by_team = aligned_zeros((self.n_teams, bit_rows + _LINE_OF_ROWS, 2), np.uint32)
        self.bits_by_team[:, layout.ones : layout.ones + 1] = 2**32 - 1
        self.are_packed = np.ones((self.n_packs, 1), bool)
        self._slices: list[Chains] = []
        #: (slices, packs, 16): the streams of the `slices`.
        self.forks = self.streams[None][:0]
        shape = self.n_packs, len(layout.units) * has_bonds
        #: See `ByState`.
        self.numbers = aligned_zeros(shape, packed(np.int32, width))
        self.forms = np.zeros(shape, np.uint8)

    def memory(self, dtype: np.dtype[Any]) -> Memory:
        """For fields that are summed in this precision."""
        if dtype not in self._fields:
            self._fields[dtype] = aligned_zeros(self._fields_shape, packed(dtype, self.width))
        has_bits = CAN_LOOK_UP and self.width > 1 and dtype == np.float32
        own = (self.values, self.streams, self.outside, self._holds, self._fields[dtype])
        bits_by_team = self.bits_by_team if has_bits else None
        return Memory(*own, bits_by_team, self.are_packed, self.team_size, None)

    def slices(self, count: int) -> list["Chains"]:
        """Views of these chains, each with its own room for fields, and a stream in `forks`."""
        if count == 1:
            return [self]
        if not self._slices:
            self.forks = aligned_zeros((count, *self.streams.shape), self.streams.dtype)
            self.are_packed = np.ones((self.n_packs, count), bool)
            views = [copy(self) for _ in range(count)]
            for view, streams in zip(views, self.forks, strict=True):
                view.streams, view._fields = streams, {}
            self._slices = views
        for view in self._slices:
            view._holds = self._holds
        return self._slices

    def _allocate(self, layout: Layout) -> tuple[Array, Array]:
        vector = packed(np.float32, self.width)
        if not layout.blocks:
            return aligned_zeros((self.n_packs, layout.n_rows), vector), np.empty((0, self.count))
        by_row = aligned_zeros((layout.n_rows, self.n_packs), vector)
        return by_row.T, by_row.view(np.float32)[:, : self.count]

    def hold(self, layout: Layout, is_held: Array) -> None:
        """The first call must come before any stage is bound that is to respect it."""
        if self.is_held is None:
            self._holds = aligned_zeros((self.n_packs, layout.n_rows), self.values.dtype)
        self.is_held = is_held
        holds, by_unit = self._holds["lanes"], self.by_pack(is_held)
        holds[:, : layout.ones] = by_unit[:, layout.units.slot_unit]
        holds[:, layout.ones + 1 :] = by_unit[:, layout.indicator > 0].repeat(2, axis=1)

    def by_pack(self, values: Array) -> Array:
        """(first chains, columns) as (packs, columns, lanes), with zeros for the other chains."""
        padded = np.zeros((self.n_packs * self.width, values.shape[1]), values.dtype)
        padded[: len(values)] = values
        return padded.reshape(self.n_packs, self.width, -1).swapaxes(1, 2)

    def per_chain(self, values: Array, dtype: Any = np.float32, idle: float = 1) -> Array:
        """One value a chain, as one vector a pack."""
        padded = np.full(self.n_packs * self.width, idle, dtype)
        padded[: len(values)] = values
        return padded.view(packed(dtype, self.width))

    def unpack(self, vectors: Array) -> Array:
        """(..., packs, rows) vectors as (..., chains, rows) scalars, copied."""
        swapped = np.swapaxes(vectors["lanes"], -1, -2)
        by_chain = np.empty(swapped.shape, swapped.dtype)
        for first in range(0, swapped.shape[-1], _ROWS_IN_CACHE):
            some = slice(first, first + _ROWS_IN_CACHE)
            by_chain[..., some] = swapped[..., some]
        shape = (*by_chain.shape[:-3], self.n_packs * self.width, by_chain.shape[-1])
        return by_chain.reshape(shape)[..., : self.count, :]
