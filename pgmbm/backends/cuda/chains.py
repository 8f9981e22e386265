"""Chains on the card."""

from typing import Any

import numpy as np

from pgmbm.backends.cuda.device import Device
from pgmbm.ir.arguments import Array
from pgmbm.lower.layout import Layout


class Chains:
    """A row of float32 for each of the layout's rows, padded to whole bytes of eight chains."""

    def __init__(self, device: Device, layout: Layout, count: int, key: int) -> None:
        self.count, self.quads = count, 2 * -(-count // 8)
        self.values = device.zeros((layout.n_rows, 4 * self.quads), np.float32)
        self.values[layout.ones] = 1
        #: A draw is a function of the key, the tick, the unit and the chain.
        self.key, self.tick = key, 0
        #: As given to `hold`, and as (units, padded chains).
        self.is_held: Array | None = None
        self.held: Array | None = None
        self._arrivals = device.zeros(1, np.uint32)

    def struct(self, ticks: int = 0) -> tuple[Any, ...]:
        """`Chains` of common.cuh, for a kernel that takes so many ticks."""
        stream = np.uint64(self.key), np.uint64(self.tick)
        self.tick += ticks
        return self.values, self.held, self._arrivals, *stream, self.count, self.quads

    def padded(self, by_chain: Array) -> Array:
        """One float32 for each of the first chains, and zeros up to a whole quad."""
        found = np.zeros(4 * -(-len(by_chain) // 4), np.float32)
        found[: len(by_chain)] = by_chain
        return found
