"""A plan over two-state units with its weights rounded to 16 bits, for `fixed_point`.

Annealing need not sample exactly, so weights may be rounded as long as the error in a move's cost
stays well below the coldest temperature. Whole weights are not changed at all.
"""

import math
from typing import NamedTuple

import numpy as np

from pgmbm.backends.numba.wiring import Wiring, site_table
from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.layout import Layout
from pgmbm.lower.plan import Plan

LARGEST = 2**15 - 1
#: The highest temperature, in units of the rounded weights, whose thresholds fit in 16 bits.
HOTTEST = 1800
_MAX_ERROR = 0.2
_BUNDLE_SIZES = (1, 4, 8)
# Widening a sum and multiplying it by its weight costs as much as adding this many rows.
_BUNDLE_OVERHEAD = 3


class Links(NamedTuple):
    """What each row's field is made of."""

    spans: Array  # [row] -> where its bundles begin and end, and where its higher products do
    bundles: Array  # records of one weight and the rows that share it, padded with a row of zeros
    weights: Array


class Rounded(NamedTuple):
    links: Links
    #: As in `Wiring`. None without higher products and tables, for a kernel that knows neither.
    higher: Array | None
    sites: Array
    #: What the weights were multiplied by.
    scale: float


def round_off(
    plan: Plan, wiring: Wiring, weights: Array, hot: float, cold: float
) -> Rounded | None:
    """None if 16 bits cannot serve this plan between these temperatures."""
    layout, kind = plan.layout, plan.layout.units.kind
    if layout.blocks or not plan.colours or not np.isin(kind, [Kind.BINARY, Kind.SPIN]).all():
        return None
    scale = 2.0 ** math.floor(math.log2(min(_headroom(layout, weights), HOTTEST / hot)))
    scaled = weights.astype(np.float64) * scale
    whole = np.rint(scaled)
    error = math.sqrt(2 * _per_move(layout, (whole - scaled) ** 2).max())
    if error > _MAX_ERROR * cold * scale or _headroom(layout, whole) < 1:
        return None
    links, sites = _link(plan, wiring, whole.astype(np.int16))
    is_plain = not len(wiring.higher) and not layout.mirror.any()
    return Rounded(links, None if is_plain else wiring.higher, sites, scale)


def _per_move(layout: Layout, amounts: Array) -> Array:
    """For each unit, the sum over its products of their amounts, doubled where a spin flips."""
    sums = np.zeros(layout.n_rows)
    for rows, parameter in layout.terms:
        sums += np.bincount(rows.ravel(), amounts[parameter].repeat(rows.shape[1]), len(sums))
    found = sums[: layout.ones] * np.where(layout.units.kind == Kind.SPIN, 2, 1)
    mirror = layout.mirror[layout.mirror > 0]
    found[layout.mirror > 0] += sums[mirror] + sums[mirror + 1]
    return found


def _headroom(layout: Layout, weights: Array) -> float:
    """How many times over the cost of a move fits in 16 bits, and any change of score in 32."""
    reach = _per_move(layout, np.abs(weights)) + 1e-30
    return min(LARGEST / reach.max(), 2**30 / reach.sum())


def _link(plan: Plan, wiring: Wiring, weights: Array) -> tuple[Links, Array]:
    layout = plan.layout
    targets = np.repeat(np.arange(layout.n_rows), np.diff(wiring.starts[::2]) // 2)
    others, parameter = wiring.pairs.reshape(-1, 2).T
    owners, bundles = _bundle(targets, others, weights[parameter], layout.n_rows)
    counts = np.bincount(owners, minlength=layout.n_rows)

    # Units with equally many bundles follow each other, so that the ends of loops are predicted,
    # and bundles lie in the order in which they are read.
    order = np.concatenate([c[np.argsort(counts[c], kind="stable")] for c in plan.colours])
    turn = np.full(layout.n_rows, len(order))
    turn[order] = np.arange(len(order))
    ends, by_turn = np.empty_like(counts), np.argsort(turn, kind="stable")
    ends[by_turn] = np.cumsum(counts[by_turn])
    higher = wiring.starts[1::2]
    spans = np.column_stack([ends - counts, ends, higher[:-1], higher[1:]]).astype(np.uint32)
    bundles = bundles[np.argsort(turn[owners], kind="stable")]
    return Links(spans.ravel(), bundles, weights), site_table(layout, order)


def _bundle(targets: Array, others: Array, weights: Array, zeros: int) -> tuple[Array, Array]:
    """Group the rows that a target reads with one weight. Returns targets and bundles."""
    keys = targets * 2**16 + weights.view(np.uint16)
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    lengths = np.diff(firsts, append=len(keys))
    size = min(_BUNDLE_SIZES, key=lambda n: (n + _BUNDLE_OVERHEAD) * (-(-lengths // n)).sum())
    place = (np.arange(len(keys)) - np.repeat(firsts, lengths)) % size
    leaders = order[place == 0]
    bundles = np.empty(len(leaders), [("weight", np.int32), ("rows", np.uint32, (size,))])
    bundles["weight"], bundles["rows"] = weights[leaders], zeros
    bundles["rows"][np.cumsum(place == 0) - 1, place] = others[order]
    return targets[leaders], bundles
