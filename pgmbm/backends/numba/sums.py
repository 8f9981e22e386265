"""Kernels that add up products: over terms for scores, over chains for gradients."""

from typing import Any

import numpy as np

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import cast, filled, load, store, total
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned
from pgmbm.backends.numba.threads import threaded

_RUN = unsigned(3 * 256)
#: The parameters that one thread moves at a time.
STEP_RUN = 2**15


@kernel(inline=True)
def score_of(terms: Any, weights: Any, x: Any) -> Any:
    """Short runs of terms are summed in the precision of the weights, and the runs in float64."""
    pairs, higher = terms
    found, zero = cast(filled(x, 0), np.float64), cast(filled(x, 0), weights.dtype)
    at, end = unsigned(0), unsigned(len(pairs))
    while at < end:
        run, stop = zero, min(at + _RUN, end)
        while at < stop:
            product = load(x, pairs[at]) * load(x, pairs[at + ONE])
            run += cast(product, weights.dtype) * weights[pairs[at + TWO]]
            at += THREE
        found += run
    at, end = unsigned(0), unsigned(len(higher))
    while at < end:
        run, stop = zero, min(at + _RUN, end)
        while at < stop:
            weight = weights[higher[at]]
            product, at = product_at(x, higher, at)
            run += cast(product, weights.dtype) * weight
        found += run
    return found


@threaded
def score(pack: int, values: Any, terms: Any, weights: Any, scores: Any) -> None:
    store(scores, pack, score_of(terms, weights, values[pack]))


@threaded
def contrast(part: int, first: Any, second: Any, shares: Any, terms: Any, sums: Any) -> None:
    """Fill sums[part] from its run of packs. `shares` is (2, packs), and zero for idle lanes."""
    pairs, higher = terms
    n_packs, out = shares.shape[1], sums[part]
    begin, end = part * n_packs // len(sums), (part + 1) * n_packs // len(sums)
    for pack in range(begin, end):
        x, y = first[pack % len(first)], second[pack % len(second)]
        x_share, y_share = load(shares[0], pack), load(shares[1], pack)
        adds = pack > begin
        at = unsigned(0)
        while at < len(pairs):
            # Pairs come in runs that share their first row, which then stays in registers.
            row = pairs[at]
            x_row, y_row = load(x, row) * x_share, load(y, row) * y_share
            while at < len(pairs) and pairs[at] == row:
                other, parameter = pairs[at + ONE], pairs[at + TWO]
                found = total(x_row * load(x, other) - y_row * load(y, other))
                out[parameter] = out[parameter] + found if adds else found
                at += THREE
        at = unsigned(0)
        while at < len(higher):
            parameter = higher[at]
            x_product, _ = product_at(x, higher, at)
            y_product, at = product_at(y, higher, at)
            found = total(x_product * x_share - y_product * y_share)
            out[parameter] = out[parameter] + found if adds else found


@threaded
def momentum_step(
    part: int, values: Any, velocity: Any, gradient: Any, decay: Any, rate: float, momentum: float
) -> None:
    for i in range(unsigned(part * STEP_RUN), unsigned(min(len(values), (part + 1) * STEP_RUN))):
        velocity[i] = momentum * velocity[i] + rate * (gradient[i] - decay[i] * values[i])
        values[i] += velocity[i]
