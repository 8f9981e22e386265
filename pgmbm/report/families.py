"""The report of a family of sequences: its contact map, and samples against the alignment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.ndimage import gaussian_filter

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.report.style import BLUE, GREY, ORANGE, axes, require
from pgmbm.sequences import comparison
from pgmbm.sequences.alignment import Alignment
from pgmbm.sequences.contact_map import contact_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Neighbours along the chain touch anyway.
_LEAST_SEPARATION = 5
_BINS = 40


def plot_contacts(model: Model, *, ax: Axes | None = None) -> Axes:
    """The scores of all pairs of sites, and below the diagonal the best, one for each site.

    Parameters
    ----------
    model : Model
        Of an alignment.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import report, sequences
    >>> report.plot_contacts(sequences.potts(["ACGU"])).get_xlabel()
    'site'
    """
    require(Model, model)
    scores = contact_scores(model)
    size, ax = len(scores), axes(ax, 4.6, xlabel="site", ylabel="site")
    i, j = np.triu_indices(size, _LEAST_SEPARATION)
    best = np.argsort(-scores[i, j], kind="stable")[:size]
    edges, top = (0.5, size + 0.5, size + 0.5, 0.5), scores[i, j].max(initial=0) or None
    ax.imshow(np.triu(scores), "Blues", vmin=0, vmax=top, extent=edges, interpolation="nearest")
    ax.scatter(i[best] + 1, j[best] + 1, min(16, (200 / size) ** 2 + 1), ORANGE, marker="s", lw=0)
    return ax


def comparisons(family: Alignment, drawn: Alignment, weights: Array) -> Iterator[tuple[Axes, str]]:
    """Figures and their captions. They show densities, so that no one sequence can be read off."""
    own, theirs = (
        comparison.connected(family, weights),
        comparison.connected(drawn, np.ones(len(drawn))),
    )
    ax = axes(None, xlabel="alignment", ylabel="samples")
    ax.hexbin(own, theirs, gridsize=60, bins="log", cmap="viridis", lw=0, rasterized=True)
    ax.axline((0, 0), slope=1, color=GREY, lw=0.8)
    r = comparison.pearson(own, theirs)
    yield ax, f"Connected pair correlations of {len(drawn):,} samples: Pearson's r is {r:.3f}."

    places = comparison.components(family, drawn, weights)
    edges: Any = [np.histogram_bin_edges(column, _BINS) for column in np.vstack(places).T]
    ax = axes(None, xlabel="first principal component", ylabel="second")
    for points, shares, colour in zip(places, (weights, None), (BLUE, ORANGE), strict=True):
        density = gaussian_filter(
            np.histogram2d(points[:, 0], points[:, 1], edges, weights=shares)[0], 1
        )
        ranked = np.sort(density.ravel())
        levels = ranked[np.searchsorted(ranked.cumsum(), ranked.sum() * np.array([0.1, 0.4, 0.7]))]
        middles = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
        ax.contour(*middles, density.T, np.unique(levels), colors=colour, linewidths=1)
    yield ax, "The alignment in blue and the samples in orange: lines round 90, 60 and 30% of each."
