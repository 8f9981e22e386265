"""Cutting up a run of chains: into pieces that run apart, and bursts between which Python does."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any

import numpy as np

from pgmbm.backends.interface import Kernels
from pgmbm.infer.cluster import Executor, count_slots

#: Pieces are cut at multiples of this, where the numba backend's packs end.
PACK = 32
#: Fewer chains would be packed another way, so a shorter remainder joins the piece before it.
_LEAST_REMAINDER = 8
_PIECES_PER_SLOT, _FIXED_PIECES = 4, 32
#: BLAS repacks the weights for each piece, which narrower ones would not pay for.
_DENSE_CHAINS = 64
#: In units of `Plan.cost`: the work on one colour beside which numpy's overhead is small.
_WORK_PER_COLOUR = 2e6
#: In units of `Plan.cost`: about a tenth of a second on each backend.
_BURST_WORK = {"numba": 4e9, "scipy": 1e8}


def cut(kernels: Kernels[Any], count: int, executor: "Executor | None") -> list[slice]:
    """The pieces of `count` chains.

    On numba's sparse kernels a pack is the same beside any others, so the cuts suit the executor.
    BLAS rounds by the shape of a product, and scipy's chains share a random stream, so there the
    cuts follow from the plan alone, and are made without an executor too.
    """
    plan = kernels.plan
    if kernels.name == "numba" and not plan.layout.blocks:
        size: float = count
        if executor is not None:
            slots = max(1, count_slots(executor))
            # A team's packs share work, so they are parted only to keep a worker busy.
            least = min(kernels.team_size * PACK, count // slots)
            size = max(count / (_PIECES_PER_SLOT * slots), least)
    else:
        size = max(count / _FIXED_PIECES, _DENSE_CHAINS * bool(plan.layout.blocks))
        if kernels.name == "scipy":
            size = max(size, _WORK_PER_COLOUR * len(plan.colours) / plan.cost)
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
    work = max(chains, PACK) * kernels.plan.cost * sweeps_each
    length = max(1, int(_BURST_WORK[kernels.name] / work))
    return (slice(first, min(first + length, steps)) for first in range(0, steps, length))
