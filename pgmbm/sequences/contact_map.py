"""Contacts: the sizes of couplings, less the average product (Ekeberg et al. 2013)."""

from typing import Any

import numpy as np
from scipy.spatial.distance import squareform

from pgmbm.backends.by_state.panels import Panels
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters
from pgmbm.ir.rows import require_room, row_chunks
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.sequences.alignment import Alignment, read_alignment
from pgmbm.sequences.family import require_family, require_pairs, trained, weights_for

#: Sites are regressed a few at a time, with about this many weights among them.
_WEIGHTS_AT_ONCE = 2**22
#: Of centred Adam. A deeper alignment is dealt into batches.
_STEPS, _MOST_ROWS, _RATE, _MOMENTUM = 30, 4096, 0.05, 0.6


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
        weights = weights_for(alignment, weights, threads)
        norms = squareform(_norms(regressed(alignment, weights, threads, progress)))
        scores = _corrected(norms)
    elif weights is not None:
        raise InvalidValueError("weights go with an alignment, not with a model")
    else:
        scores = contact_scores(source)
    i, j = np.triu_indices(len(scores), 1)
    order = np.argsort(-scores[i, j], kind="stable")
    i, j = i[order], j[order]
    return list(zip((i + 1).tolist(), (j + 1).tolist(), scores[i, j].tolist(), strict=True))


def contact_scores(model: Model) -> Array:
    """(sites, sites), with zeros on the diagonal."""
    require_family("contacts", model)
    panels, norms = Panels(model, "contacts"), np.zeros((model.n_units,) * 2)
    couplings = panels.spread(parameters(model)).couplings
    for site, tables in zip(panels.targets, couplings, strict=True):
        norms[site, panels.sources] = _norms(tables[..., : tables.shape[1]])
    return _corrected(np.maximum(norms, norms.T))


def regressed(
    alignment: Alignment, weights: Array, threads: int | None, progress: bool | None
) -> Array:
    """Regress every site on all the others, by the asymmetric pseudolikelihood.

    Returns (pairs, letters, letters): the mean of the two tables that each pair of sites gets.
    """
    states, q = alignment.states, len(alignment.letters)
    n_sites, n_rows = states.shape[1], np.count_nonzero(weights)
    shape = require_pairs(n_sites), q, q
    require_room("contacts", shape, 4, "cut the alignment into domains")
    tables, n_batches = np.zeros(shape, np.float32), -(-n_rows // _MOST_ROWS)
    # The seed only deals the rows of a deep alignment into batches.
    how = {"method": "pseudolikelihood", "batch_size": -(-n_rows // n_batches), "rng": 0}
    how |= {"epochs": -(-_STEPS // n_batches), "data_biases": True, "momentum": _MOMENTUM}
    how |= {"progress": progress}
    n_groups = min(n_sites, -(-2 * tables.size // _WEIGHTS_AT_ONCE))
    for sites in np.array_split(np.arange(n_sites), n_groups):
        rows = np.hstack([states, states[:, sites]])
        model = trained(_given_the_rest(sites, n_sites, q), rows, weights, threads, _RATE, how)
        (group,) = model.table_groups
        i, j = group.index[:, 0], sites[group.index[:, 1] - n_sites]
        for is_own, first, second, axes in (i < j, i, j, (1, 2)), (i > j, j, i, (2, 1)):
            pair = first * (2 * n_sites - first - 3) // 2 + second - 1
            tables[pair[is_own]] += group.weights[is_own].transpose(0, *axes) / 2
    return tables


def _given_the_rest(sites: Array, n_sites: int, q: int) -> Model:
    """Every site as an input, and then a copy of each of these that is joined to the others."""
    roles = {"input": n_sites, "visible": len(sites)}
    units = Units.concatenate(
        [Units.uniform(Group(r), Unit("categorical", r, q), n) for r, n in roles.items()]
    )
    pairs = np.argwhere(np.arange(n_sites)[:, None] != sites) + np.array([0, n_sites])
    tables = Factors(pairs, np.zeros((len(pairs), q, q)), np.zeros(len(pairs), bool))
    # The inputs' biases have no effect, but a table is centred only if both its units have them.
    return Model(units, 0.0, {1: Factors.of(np.arange(units.n_slots)[:, None], 0.0)}, (tables,))


def _norms(tables: Array) -> Array:
    """Of each table in the zero-sum gauge, without the gap."""
    norms = np.empty(len(tables))
    for some in row_chunks(len(tables), tables[0].size):
        own = tables[some].astype(float)
        own -= own.mean(axis=1, keepdims=True)
        own -= own.mean(axis=2, keepdims=True)
        norms[some] = np.linalg.norm(own[:, 1:, 1:], axis=(1, 2))
    return norms


def _corrected(norms: Array) -> Array:
    """Less the average product, which conservation and common descent give any two sites."""
    means = norms.sum(axis=1) / (len(norms) - 1)
    scores = norms - np.outer(means, means) / (means.mean() or 1)
    np.fill_diagonal(scores, 0)
    return scores
