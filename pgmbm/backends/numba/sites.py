"""The one-site mathematics of `ir.unit_types`, on lanes.

`x` holds one pack's rows, and `stream` its random state.
"""

from typing import Any

import numpy as np

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import filled, larger, load, sqrt, store, where
from pgmbm.backends.numba.maths import exp, normal, uniform
from pgmbm.ir.unit_types import Kind

BINARY, SPIN, GAUSSIAN, CATEGORICAL = (int(kind) for kind in Kind)

# Unsigned indices spare every lookup a test for wrapping around, and must stay unsigned.
unsigned = np.uintp
ONE, TWO, THREE = unsigned(1), unsigned(2), unsigned(3)


@kernel(inline=True)
def site_at(sites: Any, number: Any) -> Any:
    at = THREE * unsigned(number)
    return sites[at], unsigned(sites[at + ONE]), unsigned(sites[at + TWO])


@kernel(inline=True)
def product_at(x: Any, stream: Any, at: Any) -> Any:
    """The product that the record at `at` names, and where the next record begins."""
    end = at + TWO + stream[at + ONE]
    product = load(x, stream[at + TWO]) * load(x, stream[at + THREE])
    at += TWO + TWO
    while at < end:
        product *= load(x, stream[at])
        at += ONE
    return product, end


@kernel(inline=True)
def low_value(kind: Any) -> Any:
    return np.float32(-1 if kind == SPIN else 0)


@kernel(inline=True)
def set_two_state(x: Any, row: Any, indicator: Any, low: Any, high_share: Any) -> None:
    store(x, row, high_share * (np.float32(1) - low) + low)
    if indicator:
        store(x, indicator, 1 - high_share)
        store(x, indicator + ONE, high_share)


@kernel(inline=True)
def high_share_of(value: Any, low: Any) -> Any:
    return (value - low) * np.float32(0.5 if low else 1)


@kernel(inline=True)
def draw_bit(probability: Any, stream: Any) -> Any:
    return where(uniform(stream) < probability, 1, 0)


@kernel(inline=True)
def draw_gaussian(mean: Any, precision: Any, stream: Any) -> Any:
    return mean + normal(stream) / sqrt(precision)


@kernel(inline=True)
def softmax(x: Any, row: Any, count: Any, beta: Any, anchor: Any, keep: bool) -> Any:
    """For fields held in the unit's own rows: the largest tempered one, and the sum under it.

    With `keep`, the rows become each state's term of that sum.
    """
    top = filled(x, -np.inf)
    for slot in range(row, row + count):
        top = larger(top, beta * load(x, slot) + (1 - beta) * anchor[slot])
    mass = filled(x, 0)
    for slot in range(row, row + count):
        term = exp(beta * load(x, slot) + (1 - beta) * anchor[slot] - top)
        mass += term
        if keep:
            store(x, slot, term)
    return top, mass


@kernel(inline=True)
def draw_category(x: Any, row: Any, count: Any, stream: Any) -> None:
    """Replace the states' weights, held in the unit's rows, by a one-hot draw."""
    mass = filled(x, 0)
    for slot in range(row, row + count):
        mass += load(x, slot)
    threshold = uniform(stream) * mass
    passed, mass = filled(x, 0), filled(x, 0)
    for slot in range(row, row + count):
        mass += load(x, slot)
        reached = where(threshold < mass, 1, 0)
        store(x, slot, reached - passed)
        passed = reached


@kernel(inline=True)
def pick_best_category(x: Any, row: Any, count: Any) -> None:
    """Replace the fields, held in the unit's rows, by a one-hot of the first largest."""
    top = filled(x, -np.inf)
    for slot in range(row, row + count):
        top = larger(top, load(x, slot))
    unclaimed = filled(x, 1)
    for slot in range(row, row + count):
        claim = where(load(x, slot) == top, unclaimed, 0)
        store(x, slot, claim)
        unclaimed -= claim
