"""A column's features: the few functions of its state through which it meets other columns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array

_MOST_CURVES = 10
#: Up to this many ordered states, each also has a feature of its own.
_FEW = 20
#: In standard deviations. Further out, a level's pull grows only as its logarithm.
_FAR = 3.0
#: Those of a normal's mean, and of two standard deviations to either side.
_QUANTILES = (0.025, 0.5, 0.975)


class Block(NamedTuple):
    """Features whose coefficients share one prior."""

    #: (states, features), each with mean 0.
    values: Array
    #: A first guess at the standard deviation of those coefficients, in nats.
    spread: float


@dataclass(frozen=True)
class Features:
    #: The first is the trend of an ordered column, or all the labels of any other.
    blocks: tuple[Block, ...]
    #: Each state's share of the rows.
    shares: Array
    #: Each state's standardised level, if the states are in order.
    trend: Array | None

    @classmethod
    def of(cls, counts: Array, levels: Array | None) -> "Features":
        shares = (counts + 0.1) / (counts + 0.1).sum()
        own = np.eye(len(shares)) - shares
        if levels is None or len(np.unique(levels)) < 3:
            return cls((Block(own[:, 1:] * 2**0.5 if len(own) == 2 else own, 0.7),), shares, None)
        trend = _straightened(levels, shares)
        blocks = [Block(trend[:, None], 0.7)]
        if len(levels) > 3:
            blocks.append(Block(_curves(trend, shares), 0.5))
        # A state far commoner than the others holds a pile, which may follow rules of its own.
        is_apart = (shares > 2 * np.median(shares)) | (len(levels) <= _FEW)
        if is_apart.any():
            blocks.append(Block(own[:, is_apart], 0.3))
        return cls(tuple(blocks), shares, trend)

    @property
    def values(self) -> Array:
        return np.hstack([block.values for block in self.blocks])


def _standardised(values: Array, shares: Array) -> Array:
    values = values - shares @ values
    values = values / np.abs(values).max()  # squares of tiny values could vanish
    return values / np.sqrt(shares @ values**2)


def _straightened(levels: Array, shares: Array) -> Array:
    """The levels, or their logarithm if they are skewed: laws tend to be straight on that scale."""

    def tamed(values: Array) -> Array:
        # By quantiles, or one wild value would squeeze all the others together.
        order = np.argsort(values)
        low, middle, high = values[order[np.searchsorted(shares[order].cumsum(), _QUANTILES)]]
        values = (
            4 * (values - middle) / (high - low) if high > low else _standardised(values, shares)
        )
        beyond = np.maximum(np.abs(values) - _FAR, 0)
        return _standardised(values + np.sign(values) * (np.log1p(beyond) - beyond), shares)

    plain = tamed(levels)
    if shares @ (levels < 0) > 0.02 or (levels > 0).sum() < 2:
        return plain
    least = levels[levels > 0].min()
    logs = tamed(np.arcsinh(levels / least) if (levels <= 0).any() else np.log(levels))
    return logs if abs(shares @ logs**3) + 0.4 < abs(shares @ plain**3) else plain


def _curves(trend: Array, shares: Array) -> Array:
    """Waves of falling height, so that one prior on them all favours gentle bends."""
    rank = (trend[:, None] > trend) @ shares + shares / 2
    place = (rank + (trend - trend.min()) / np.ptp(trend)) / 2
    orders = np.arange(1, min(len(trend) - 1, _MOST_CURVES) + 1)
    waves = np.cos(np.pi * place[:, None] * orders) * np.minimum(1, 2 / orders) ** 1.5
    waves -= shares @ waves
    return waves - np.outer(trend, (shares * trend) @ waves)
