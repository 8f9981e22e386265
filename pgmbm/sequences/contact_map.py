"""Contacts: the sizes of couplings, less the average product (Ekeberg et al. 2013)."""

from typing import Any

import numpy as np

from pgmbm.backends.by_state.panels import Panels
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters
from pgmbm.sequences.alignment import read_alignment
from pgmbm.sequences.family import regress, require_family, weights_for


def contacts(
    source: Any, *, weights: Any = None, threads: int | None = None, progress: bool | None = None
) -> list[tuple[int, int, float]]:
    """Rank the pairs of sites by how strongly they are coupled, which suggests that they touch.

    A score is the Frobenius norm of the pair's couplings in the zero-sum gauge, without the gap,
    less the product of the two sites' mean norms over the mean of all.

    Parameters
    ----------
    source : Model, Alignment, or what `read_alignment` takes
        An alignment is first fitted by pseudolikelihood.
    weights : array_like of shape (sequences,), optional
        By default the alignment's own `weights()`.
    threads : int, optional
        By default, all cores.
    progress : bool, optional
        Whether to show a bar. By default only on a terminal.

    Returns
    -------
    list of (i, j, score)
        Every pair of sites i < j, counted from 1, the best first.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> family = ["GAC", "CAG", "GUC", "CUG"]
    >>> sequences.contacts(family)[0][:2]
    (1, 3)
    """
    if not isinstance(source, Model):
        alignment = read_alignment(source)
        source = regress(alignment, weights_for(alignment, weights, threads), threads, progress)
    elif weights is not None:
        raise InvalidValueError("weights go with an alignment, not with a model")
    scores = contact_scores(source)
    i, j = np.triu_indices(len(scores), 1)
    order = np.argsort(-scores[i, j], kind="stable")
    i, j = i[order], j[order]
    return list(zip((i + 1).tolist(), (j + 1).tolist(), scores[i, j].tolist(), strict=True))


def contact_scores(model: Model) -> Array:
    """(sites, sites), with zeros on the diagonal."""
    require_family("contacts", model)
    couplings = Panels(model, "contacts").spread(parameters(model)).couplings
    count, _, q, _ = couplings.shape
    norms = np.empty((count, count))
    for row, panel in zip(norms, couplings, strict=True):
        tables = panel[..., :q].astype(float)
        tables -= tables.mean(axis=1, keepdims=True)
        tables -= tables.mean(axis=2, keepdims=True)
        row[:] = np.linalg.norm(tables[:, 1:, 1:], axis=(1, 2))
    means = norms.sum(axis=1) / (count - 1)
    scores = norms - np.outer(means, means) / (means.mean() or 1)
    np.fill_diagonal(scores, 0)
    return scores
