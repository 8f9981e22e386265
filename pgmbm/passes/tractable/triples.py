"""The products of three slots that pairs cannot stand in for."""

import numpy as np

from pgmbm.ir.arguments import Array

_FITTING_STEPS = 20


def interacting(is_on: Array, own: Array, others: Array, owners: Array) -> tuple[Array, Array]:
    """The (n, 3) triples of an `own` slot and two `others`, and the nats that each would gain.

    `is_on` is (slots, rows), and `owners` gives each slot's unit.
    """
    first, second = np.nonzero(owners[others][:, None] < owners[others])
    values = is_on[others].astype(np.float32)

    def tables(rows: Array) -> Array:
        both = rows @ rows.T
        ab, a, b = both[first, second], both[first, first], both[second, second]
        return np.array([[rows.shape[1] - a - b + ab, b - ab], [a - ab, ab]])

    on = np.stack([tables(values[:, is_on[slot]]) for slot in own], axis=2)
    counts = np.stack([tables(values)[:, :, None] - on, on]).reshape(2, 2, 2, -1)
    pairs = np.tile(others[np.column_stack([first, second])], (len(own), 1))
    return np.column_stack([np.repeat(own, len(first)), pairs]), _gains(counts.astype(float))


def _gains(counts: Array) -> Array:
    """The log-likelihood ratio of each (2, 2, 2) table against its best fit by pairs alone."""
    from scipy.special import rel_entr

    fitted, margins = np.ones(counts.shape), [counts.sum(axis, keepdims=True) for axis in range(3)]
    for _ in range(_FITTING_STEPS):
        for axis, margin in enumerate(margins):
            fitted *= margin / fitted.sum(axis, keepdims=True).clip(min=1e-300)
    return rel_entr(counts, fitted).sum(axis=(0, 1, 2))
