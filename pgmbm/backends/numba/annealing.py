"""Annealing two-state units in integers, which fit more chains in a register and in the cache.

Annealing need not sample exactly, so weights may be rounded as long as the error in a move's cost
stays well below the coldest temperature. Whole weights are not changed at all.

Fields are summed in 16 bits. The Metropolis thresholds come from a table of exponential
quantiles, so that one random number serves all the chains of a pack.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pgmbm.backends.numba.chains import Chains
from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    aligned_zeros,
    cast,
    filled,
    load,
    packed,
    store,
    total,
    where,
)
from pgmbm.backends.numba.sites import ONE, SPIN, THREE, TWO, product_at, site_at, unsigned
from pgmbm.backends.numba.threads import threaded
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
    is_plain = not len(wiring.higher) and not layout.indicator.any()
    return Rounded(links, None if is_plain else wiring.higher, sites, scale)


def _per_move(layout: Layout, amounts: Array) -> Array:
    """For each unit, the sum over its products of their amounts, doubled where a spin flips."""
    sums = np.zeros(layout.n_rows)
    for rows, parameter in layout.terms:
        sums += np.bincount(rows.ravel(), amounts[parameter].repeat(rows.shape[1]), len(sums))
    found = sums[: layout.ones] * np.where(layout.units.kind == Kind.SPIN, 2, 1)
    indicator = layout.indicator[layout.indicator > 0]
    found[layout.indicator > 0] += sums[indicator] + sums[indicator + 1]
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


_QUANTILE_BITS = 12
# A threshold is the top half of the product of a quantile and a temperature, scaled by these.
_HEAT_SCALE = LARGEST / HOTTEST
_QUANTILE_SCALE = 2**16 / _HEAT_SCALE
# A linear congruential generator (Knuth's MMIX), whose top bits pick the thresholds.
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)
_SHIFT = np.uint64(64 - _QUANTILE_BITS)
# The more sites, the rarer it is for a chain to lose a state that is much better than its next.
_SITES_PER_LOOK = 256


def cool(
    threads: int | None,
    rounded: Rounded,
    chains: Chains,
    runs: Iterable[Array],
    rng: np.random.Generator,
) -> None:
    links, higher, sites, scale = rounded
    # Processors add bytes but do not multiply them. The extra row holds the padding's zeros.
    vector = packed(np.int8 if higher is None else np.int16, chains.width)
    values, best = aligned_zeros((2, chains.n_packs, chains.values.shape[1] + 1), vector)
    values["lanes"][:, :-1] = best["lanes"][:, :-1] = chains.cells
    leads = chains.per_chain(np.empty(0), np.int32, idle=0)
    seeds = rng.integers(2**64, size=chains.n_packs, dtype=np.uint64)
    held = (values, best, leads, seeds, _thresholds(chains.width), links, higher, sites)
    for betas in runs:
        heats = np.minimum(_HEAT_SCALE * scale / betas, LARGEST).astype(np.int16)
        _sweep(threads, chains.n_packs, *held, heats)
    chains.cells[:] = best["lanes"][:, :-1]


@cache
def _thresholds(width: int) -> Array:
    """Overlapping windows on a table, in which every lane meets every quantile once."""
    count = 2**_QUANTILE_BITS
    quantiles = -np.log((np.arange(count) + 0.5) / count) * _QUANTILE_SCALE
    # Windows start on even entries, for alignment. The shuffle is a constant, not a draw.
    table = np.random.default_rng(0).permuted(np.tile(quantiles, (2, 1)), axis=1).T
    table = np.resize(table, 2 * count + width).astype(np.int16)
    return np.ndarray(count, packed(np.int16, width), table.data, strides=(4,))


@kernel(inline=True)
def _field(row: Any, links: Any, higher: Any, x: Any) -> Any:
    spans, bundles, weights = links
    found, span = cast(filled(x, 0), np.int16), TWO * TWO * row
    at, end = unsigned(spans[span]), spans[span + ONE]
    while at < end:
        rows, together = bundles[at].rows, filled(x, 0)
        for member in range(len(rows)):
            together += load(x, rows[member])
        found += cast(together, np.int16) * bundles[at].weight
        at += ONE
    if higher is not None:
        at, end = unsigned(spans[span + TWO]), spans[span + THREE]
        while at < end:
            weight = weights[higher[at]]
            product, at = product_at(x, higher, at)
            found += product * weight
    return found


@kernel(inline=True)
def _flip(site: Any, threshold: Any, links: Any, higher: Any, x: Any) -> Any:
    """Flip the lanes in which that costs no more than `threshold`; return what it cost."""
    kind, row, indicator = site
    old = load(x, row)
    new = (0 if kind == SPIN else 1) - old
    cost = _field(row, links, higher, x) * (old - new)
    if higher is not None and indicator:
        low, high = load(x, indicator), load(x, indicator + ONE)
        cost += (
            _field(indicator + ONE, links, higher, x) - _field(indicator, links, higher, x)
        ) * (high - low)
        store(x, indicator, where(cost > threshold, low, high))
        store(x, indicator + ONE, where(cost > threshold, high, low))
    store(x, row, where(cost > threshold, old, new))
    return where(cost > threshold, 0, cost)


@threaded
def _sweep(
    pack: int,
    values: Any,
    bests: Any,
    leads: Any,
    seeds: Any,
    thresholds: Any,
    links: Any,
    higher: Any,
    sites: Any,
    heats: Any,
) -> None:
    """A sweep at each of `heats`. A chain's lead is its score less that of its best state."""
    x, best, lead, seed = values[pack], bests[pack], load(leads, pack), seeds[pack]
    count = len(sites) // 3
    for step in range(len(heats)):
        heat = filled(lead, heats[step])
        for number in range(count):
            seed = seed * _MULTIPLIER + _INCREMENT
            threshold = cast(load(thresholds, seed >> _SHIFT), np.int32) * heat >> 16
            lead -= _flip(site_at(sites, number), cast(threshold, np.int16), links, higher, x)
        is_due = (len(heats) - 1 - step) % (1 + count // _SITES_PER_LOOK) == 0
        if is_due and total(where(lead > 0, 1, 0)):
            for row in range(unsigned(len(x))):
                store(best, row, where(lead > 0, load(x, row), load(best, row)))
            lead = where(lead > 0, 0, lead)
    store(leads, pack, lead)
    seeds[pack] = seed
