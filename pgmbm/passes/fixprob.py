"""A uniformly random topology: the baseline of Mocanu et al. 2016."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Seed, generator, share, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.passes.budget import check_budget
from pgmbm.passes.pairs import draw_ranks, pair_blocks, pairs_at
from pgmbm.passes.topology import Between
from pgmbm.passes.xbm import XBM


@dataclass(frozen=True, kw_only=True)
class FixProb(Between):
    """Add each possible edge with one `probability`, or exactly `n_weights` edges at random.

    With neither, it adds as many as one draw of `XBM` would.
    """

    probability: float | None = None
    n_weights: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_weights is not None:
            whole("n_weights", self.n_weights)
        if self.probability is not None:
            if self.n_weights is not None:
                raise InvalidValueError("fixprob takes a probability or n_weights, not both")
            share("probability", self.probability, or_zero=True)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        rng = generator(rng)
        left, right = self.sides(model.units)
        blocks = pair_blocks(model.units, left, right)
        total = sum(block.size for block in blocks)
        if self.probability is not None:
            count = int(rng.binomial(total, self.probability))
        elif self.n_weights is None:
            count = min(total, len(XBM().draw(np.zeros(len(left)), len(right), rng)))
        elif (count := self.n_weights) > total:
            raise InvalidValueError(f"n_weights is {count:,}, but only {total:,} edges can exist")
        check_budget("fixprob", count, 2, "ask for fewer")
        return self.join(model, pairs_at(blocks, draw_ranks(total, count, rng)), rng)
