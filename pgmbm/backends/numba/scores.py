"""Each chain's score: the weighted sum of its products."""

from typing import Any

import numpy as np

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import cast, filled, load, store
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned
from pgmbm.backends.numba.threads import threaded

_RUN = unsigned(3 * 256)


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
