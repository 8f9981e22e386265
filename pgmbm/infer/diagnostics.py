"""Whether chains have mixed: split R-hat and effective sample size (Vehtari et al. 2021)."""

from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array

MIN_DRAWS = 4
_SERIES_EXAMINED = 32


class Mixing(NamedTuple):
    """The worst figures over all series, and what to tell the user if they are bad."""

    r_hat: float
    ess: float
    complaint: str | None


def mixing(draws: Array, is_discrete: Array) -> Mixing:
    """For (draws, chains, series) values. Each chain's halves are compared as two chains."""
    n, total = len(draws) // 2, draws.shape[0] * draws.shape[1]
    if len(draws) < MIN_DRAWS:
        return Mixing(np.nan, np.nan, None)
    if draws.shape[2] == 0:
        return Mixing(1.0, total, None)
    halves = np.concatenate([draws[:n], draws[-n:]], axis=1)
    halves = halves - draws[0, 0]  # float32 sums would lose the spread beside a large mean
    m = halves.shape[1]
    # The added variance keeps a few chance repeats of a rare state from passing for a stuck chain.
    floor = np.where(is_discrete, 8 / (m * n), 1e-300)
    within = halves.var(axis=0, ddof=1).mean(axis=0, dtype=float) + floor
    between = halves.mean(axis=0, dtype=float).var(axis=0, ddof=1)
    squared = (n - 1) / n + between / within
    worst = np.argsort(squared)[-_SERIES_EXAMINED:]
    r_hat = float(np.sqrt(max(1, squared.max())))
    ess = float(_effective_sizes(halves[:, :, worst], between[worst], floor[worst]).min())

    chance = (8 * np.sqrt(2 / (m - 1)) + 40 / (m - 1)) / n
    if r_hat**2 < 1.2 + chance and ess >= min(100, total / 20):
        return Mixing(r_hat, ess, None)
    complaint = (
        f"the chains have not mixed (R-hat {r_hat:.2f}, effective sample size {ess:.0f} of {total})"
    )
    return Mixing(r_hat, ess, complaint)


def _effective_sizes(chains: Array, between: Array, floor: Array) -> Array:
    """By Geyer's initial positive sequence. A gap between chains is a correlation at every lag."""
    n, m, _ = chains.shape
    spectrum = np.fft.rfft(chains - chains.mean(axis=0, dtype=float), 2 * n, axis=0)
    covariance = np.fft.irfft((np.abs(spectrum) ** 2).mean(axis=1), axis=0)[:n] / n + between
    correlation = covariance / (covariance[0] + floor)
    correlation[0] = 1
    pairs = correlation[: n - 1 : 2] + correlation[1:n:2]
    time = 2 * (pairs * np.logical_and.accumulate(pairs > 0)).sum(axis=0) - 1
    return n * m / np.maximum(time, 1)
