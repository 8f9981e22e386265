"""Passes that add every possible factor."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, Seed, generator, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.indexing import runs
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role, Selection
from pgmbm.passes.budget import check_budget
from pgmbm.passes.pairs import pair_blocks, pairs_at
from pgmbm.passes.topology import Between, Topology, select_some


@dataclass(frozen=True)
class Dense(Between):
    """Join every unit of one selection to every unit of another, or of the same."""

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        blocks = pair_blocks(model.units, *self.sides(model.units))
        count = sum(block.size for block in blocks)
        check_budget("dense", count, 2, "use a sparse topology, such as xbm")
        return self.join(model, pairs_at(blocks, np.arange(count)), generator(rng))


@dataclass(frozen=True)
class AllFactors(Topology):
    """Add every product of `order` of these units (by default, of all), save those of inputs."""

    order: int
    _: KW_ONLY
    units: Selection | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("order", self.order)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        units = model.units
        chosen = np.arange(len(units)) if self.units is None else select_some(units, self.units)
        if self.order > len(chosen):
            raise InvalidValueError(
                f"a factor of order {self.order} needs that many units; {len(chosen)} are selected"
            )
        is_input = units.role[chosen] == Role.INPUT
        modelled, inputs = chosen[~is_input], chosen[is_input]
        count = math.comb(len(chosen), self.order) - math.comb(len(inputs), self.order)
        check_budget("all_factors", count, self.order, "lower the order or select fewer units")
        rows = _combinations(len(chosen), self.order, first_below=len(modelled))
        return self.join(model, np.concatenate([modelled, inputs])[rows], generator(rng))


def _combinations(n: int, order: int, first_below: int) -> Array:
    """The ascending rows of `order` integers below n that start below `first_below`."""
    rows = np.arange(min(first_below, n - order + 1))[:, None]
    for column in range(1, order):
        last = rows[:, -1]
        choices = n - order + column - last
        rows = np.column_stack([np.repeat(rows, choices, axis=0), runs(last + 1, choices)])
    return rows
