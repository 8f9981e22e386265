"""Cutting up a run of chains: into pieces that run apart, and bursts between which Python does."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any

import numpy as np

from pgmbm.backends.interface import PACK, Kernels
from pgmbm.infer.cluster import Executor, count_slots

#: Fewer chains would be packed another way, so a shorter remainder joins the piece before it.
_LEAST_REMAINDER = 8


def cut(kernels: Kernels[Any], count: int, executor: "Executor | None") -> list[slice]:
    """The pieces of `count` chains. There may be several without an executor too."""
    size = kernels.piece_size(count, None if executor is None else max(1, count_slots(executor)))
    step = PACK * max(1, int(np.ceil(size / PACK)))
    ends = [0, *range(step, count - _LEAST_REMAINDER + 1, step), count]
    return [slice(*pair) for pair in pairwise(ends)]


def forks(
    rng: np.random.Generator, pieces: list[slice], use: Callable[[int], object]
) -> list[np.random.Generator]:
    """For each piece, a copy of `rng` as the pieces before it would leave it.

    `use(count)` must draw from `rng` what a piece of so many chains does.
    """
    found = []
    for piece in pieces:
        found.append(deepcopy(rng))
        use(piece.stop - piece.start)
    return found


def bursts(kernels: Kernels[Any], chains: int, steps: int, sweeps_each: int = 1) -> Iterator[slice]:
    """Runs of steps short enough for progress and Ctrl-C.

    Sums are rounded where they end, so a piece of a set of chains must give the whole set's count.
    """
    length = max(1, int(kernels.sweeps_per_burst(chains) / sweeps_each))
    return (slice(first, min(first + length, steps)) for first in range(0, steps, length))
