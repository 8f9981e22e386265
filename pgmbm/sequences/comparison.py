"""Samples against a family: their pair correlations, and their principal components."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, eigsh

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.sequences.alignment import Alignment, read_alignment
from pgmbm.sequences.family import weights_for
from pgmbm.train.mean_field import pair_frequencies


def pair_correlation(alignment: Any, samples: Any, *, weights: Any = None) -> float:
    """Pearson's r between two alignments' connected correlations, f_ij(a, b) - f_i(a) f_j(b).

    Parameters
    ----------
    alignment, samples : Alignment, or what `read_alignment` takes
        The samples have equal weights.
    weights : array_like of shape (sequences,), optional
        Of `alignment`. By default its own `weights()`.

    Returns
    -------
    float
        NaN if either has no correlations at all.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> round(sequences.pair_correlation(["GC", "CG"], ["GG", "CC"]), 3)
    -1.0
    """
    alignment, samples = comparable(alignment, samples)
    own = connected(alignment, weights_for(alignment, weights, None))
    return pearson(own, connected(samples, np.ones(len(samples))))


def comparable(alignment: Any, samples: Any) -> tuple[Alignment, Alignment]:
    first, second = read_alignment(alignment), read_alignment(samples)
    shapes = [f"{each.states.shape[1]} sites of {each.letters}" for each in (first, second)]
    if shapes[0] != shapes[1]:
        raise InvalidValueError(f"the alignment has {shapes[0]}, and the samples {shapes[1]}")
    return first, second


def pearson(first: Array, second: Array) -> float:
    has_spread = len(first) and min(first.std(), second.std()) > 1e-7
    return float(np.corrcoef(first, second)[0, 1]) if has_spread else np.nan


def connected(alignment: Alignment, weights: Array) -> Array:
    """For every two letters of every two sites."""
    n_sites, q = alignment.states.shape[1], len(alignment.letters)
    pairs = pair_frequencies(np.full(n_sites, q), alignment.states, weights)
    pairs -= np.outer(np.diag(pairs), np.diag(pairs))
    i, j = np.triu_indices(n_sites, 1)
    return pairs.reshape(n_sites, q, n_sites, q)[i, :, j].ravel()


def components(alignment: Alignment, samples: Alignment, weights: Array) -> tuple[Array, Array]:
    """The (sequences, 2) places of each along the first two principal components of the first."""
    hot, shares = _one_hot(alignment), weights / weights.sum()
    means = hot.T @ shares

    def covariance(vector: Array) -> Array:
        # The identity moves no direction, and spares the solver a matrix of zeros.
        return hot.T @ (shares * (hot @ vector)) - means * (means @ vector) + vector

    start = np.random.default_rng(0).normal(size=len(means))
    operator = LinearOperator((len(means),) * 2, covariance, dtype=float)
    directions = eigsh(operator, 2, v0=start, tol=1e-6)[1][:, ::-1]
    return hot @ directions - means @ directions, _one_hot(
        samples
    ) @ directions - means @ directions


def _one_hot(alignment: Alignment) -> csr_array:
    (count, n_sites), q = alignment.states.shape, len(alignment.letters)
    columns = (q * np.arange(n_sites) + alignment.states).ravel()
    entries = np.ones(len(columns)), columns, n_sites * np.arange(count + 1)
    return csr_array(entries, shape=(count, n_sites * q))
