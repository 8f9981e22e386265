"""A small *core* of units that is enumerated, and *leaves* that are independent given it.

The core is split in two halves, so that its states form a grid (high, low). Every statistic is
a product of one feature of each half and at most one leaf. The core's log weight over the grid
is then a product of matrices, and a leaf's field is a term in `high` plus a term in `low`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import distinct_rows
from pgmbm.ir.model import Model
from pgmbm.ir.units import Units

MAX_CORE_BITS = 40
# The low half is the kernels' inner loop, of 2^10 states. It grows beyond that only to keep the
# high half within 2^15.
LOW_BITS, HIGH_BITS = 10, 15

#: The core's states are taken in blocks of about this many, which stay in cache.
BLOCK_STATES = 2**17


class Literals(NamedTuple):
    """Functions of one unit, 1 in the given state and `off` in the others.

    Literal 0 is the constant 1, then come the slots, then an indicator for every state.
    """

    unit: Array
    state: Array
    off: Array


class Half(NamedTuple):
    units: Array
    shape: tuple[int, ...]
    #: (features, order) literals. Feature 0 is the constant.
    features: Array

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layers:
    literals: Literals
    high: Half
    low: Half
    #: Two-state leaves, then Gaussian ones.
    leaves: Array
    n_two_state: int
    #: Sparse. Takes the factors' weights to three matrices, flat and end to end:
    #: (high features, low features), (leaves, high features) and (leaves, low features).
    #: A two-state leaf's field is that of its second state against its first.
    spread: Any


def find_core(edges: Array, bits: Array, is_gaussian: Array) -> Array | None:
    """A mask of few discrete units that touch every edge, or None if that takes too many."""
    in_core = np.zeros(len(bits), bool)
    in_core[edges[:, ::-1][is_gaussian[edges]]] = True
    while bits[in_core].sum() <= MAX_CORE_BITS:
        edges = edges[~(in_core[edges[:, 0]] | in_core[edges[:, 1]])]
        if len(edges) == 0:
            return in_core
        degree = np.bincount(edges.ravel())
        if len(edges) > degree.max() * (MAX_CORE_BITS - bits[in_core].sum()):
            break
        in_core[degree.argmax()] = True
    return None


def split_layers(model: Model, in_core: Array) -> Layers | None:
    """Leaves that the grid cannot serve join the core. None if it then grows too large."""
    units = model.units
    literals, terms = _literals(units), _terms(model)
    bits = np.log2(np.maximum(units.n_states, 1))
    in_core = in_core | ~np.isin(units.n_states, (0, 2))
    while (total := bits[in_core].sum()) <= MAX_CORE_BITS:
        low_bits = max(min(total, LOW_BITS), total - HIGH_BITS)
        is_low = in_core & (np.cumsum(bits * in_core) <= low_bits)
        high, low, leaf = (
            np.where(np.append(mask, False)[literals.unit][terms], terms, 0)
            for mask in (in_core & ~is_low, is_low, ~in_core)
        )
        leaf = leaf.max(axis=1)
        # A leaf whose field multiplies both halves is no sum of a term in each.
        torn = literals.unit[leaf[(leaf > 0) & high.any(axis=1) & low.any(axis=1)]]
        if len(torn) == 0:
            halves = _half(units, in_core & ~is_low, high), _half(units, is_low, low)
            return _layers(units, literals, in_core, leaf, *halves)
        if units.is_real[torn].any():
            break
        in_core[torn] = True
    return None


def _literals(units: Units) -> Literals:
    owner = np.repeat(np.arange(len(units)), units.n_states)
    state = np.arange(len(owner)) - (np.cumsum(units.n_states) - units.n_states)[owner]
    return Literals(
        np.concatenate([[-1], units.slot_unit, owner]),
        np.concatenate([[0], units.slot_state, state]),
        np.concatenate([[1.0], units.low[units.slot_unit], np.zeros(len(owner))]),
    )


def _terms(model: Model) -> Array:
    """The literals of the statistic of every weight, padded with the constant."""
    units = model.units
    first_indicator = 1 + units.n_slots + np.cumsum(units.n_states) - units.n_states
    parts = [1 + group.index for group in model.products.values()]
    for group in model.table_groups:
        states = np.indices(group.weights.shape[1:]).reshape(group.order, -1).T
        parts.append((first_indicator[group.index][:, None] + states).reshape(-1, group.order))
    order = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, ((0, 0), (0, order - part.shape[1]))) for part in parts])


def _half(units: Units, mask: Array, parts: Array) -> tuple[Half, Array]:
    """A half, and the feature that each term takes from it."""
    features, inverse = distinct_rows(np.sort(np.pad(parts, ((1, 0), (0, 0))), axis=1))
    return Half(np.flatnonzero(mask), tuple(units.n_states[mask].tolist()), features), inverse[1:]


def _layers(
    units: Units,
    literals: Literals,
    in_core: Array,
    leaf: Array,
    upper: tuple[Half, Array],
    lower: tuple[Half, Array],
) -> Layers:
    from scipy.sparse import csc_array

    (high, high_feature), (low, low_feature) = upper, lower
    two_state = np.flatnonzero(~in_core & (units.n_states == 2))
    leaves = np.concatenate([two_state, units.gaussians])
    place = np.zeros(len(units), np.int64)
    place[leaves] = np.arange(len(leaves))
    place = place[literals.unit[leaf]]
    n_high, n_low = len(high.features), len(low.features)
    in_field = n_high * n_low + np.where(
        high_feature > 0,
        place * n_high + high_feature,
        len(leaves) * n_high + place * n_low + low_feature,
    )
    # literal = its value in the leaf's first state + the change to its second * [second state]
    first, second = (np.where(literals.state == s, 1.0, literals.off)[leaf] for s in (0, 1))
    rows = np.concatenate([high_feature * n_low + low_feature, in_field])
    values, columns = np.concatenate([first, second - first]), np.tile(np.arange(len(leaf)), 2)
    used = values != 0
    shape = (n_high * n_low + len(leaves) * (n_high + n_low), len(leaf))
    spread = csc_array((values[used], (rows[used], columns[used])), shape=shape)
    return Layers(literals, high, low, leaves, len(two_state), spread)
