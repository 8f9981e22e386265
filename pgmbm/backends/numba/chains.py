"""Chains in memory: packs, one to a lane, each pack with its own random streams."""

from typing import Any

import numpy as np

from pgmbm.backends.numba.lanes import aligned_zeros, packed
from pgmbm.ir.arguments import Array
from pgmbm.lower.layout import Layout

# Up to here, one chain to a pack is quicker than a pack with idle lanes.
_MAX_NARROW = 4
# Walking a plan costs a pack about as much as this many lanes do.
_PACK_OVERHEAD = 10


def pack_width(layout: Layout, count: int) -> int:
    """32 lanes as a rule. A batch cannot be rounded up as chains can, and may fit 56 better."""
    if count <= _MAX_NARROW:
        return 1
    widths = (32, 56) if layout.is_trainable and count <= 128 else (32,)
    return min(widths, key=lambda width: -(-count // (2 * width)) * (width + _PACK_OVERHEAD))


class Chains:
    """`values` is (packs, rows) vectors.

    A pack is contiguous, so that it stays in one core's cache. With dense blocks a row is
    contiguous instead, so that BLAS sees all chains as the one (rows, chains) `matrix`.
    """

    def __init__(self, layout: Layout, count: int, width: int, rng: np.random.Generator) -> None:
        self.count, self.width = count, width
        self.n_packs = -(-count // width)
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
        #: (packs, rows) vectors, 1 in the first row of a unit that is held. Empty if none is.
        self.holds = np.empty((self.n_packs, 0), self.values.dtype)
        self.no_records = np.empty((0, 0, 0), self.values.dtype)

    def _allocate(self, layout: Layout) -> tuple[Array, Array]:
        vector = packed(np.float32, self.width)
        if not layout.blocks:
            return aligned_zeros((self.n_packs, layout.n_rows), vector), np.empty((0, self.count))
        by_row = aligned_zeros((layout.n_rows, self.n_packs), vector)
        return by_row.T, by_row.view(np.float32)[:, : self.count]

    def hold(self, layout: Layout, is_held: Array) -> None:
        if self.is_held is None:
            self.holds = aligned_zeros((self.n_packs, layout.ones), self.values.dtype)
        self.is_held = is_held
        self.holds["lanes"][:, layout.units.first_slot] = self.by_pack(is_held)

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
        by_chain = np.swapaxes(vectors["lanes"], -1, -2).copy()
        shape = (*by_chain.shape[:-3], self.n_packs * self.width, by_chain.shape[-1])
        return by_chain.reshape(shape)[..., : self.count, :]
