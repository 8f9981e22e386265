"""Figures of a model's graph: its degrees, its hypergraph, and its adjacency matrix."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.adjacency import primal_edges, unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role
from pgmbm.report import layout
from pgmbm.report.style import BLUE, GREY, ORANGE, axes, printable, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


#: Cells along a side of the adjacency image; beyond that, neighbouring units share one.
_PIXELS = 256
_MOST_NAMES, _MOST_DRAWN = 32, 5000


def plot_degrees(model: Model, *, ax: Axes | None = None) -> Axes:
    """How many units have each number of neighbours; on log scales if the degrees range widely.

    Parameters
    ----------
    model : Model
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import rbm, report
    >>> report.plot_degrees(rbm(3, 2, rng=0)).get_xlabel()
    'neighbours'
    """
    from matplotlib.ticker import LogLocator

    require(Model, model)
    degrees = np.bincount(primal_edges(model).ravel(), minlength=model.n_units)
    ax = axes(ax, xlabel="neighbours", ylabel="units")
    is_hidden = model.units.role == Role.HIDDEN
    for name, mask, style in (("observed", ~is_hidden, "o"), ("hidden", is_hidden, "D")):
        if mask.any():
            points = np.unique(degrees[mask], return_counts=True)
            colour = ORANGE if name == "hidden" else BLUE
            ax.plot(*points, style, color=colour, markersize=4, alpha=0.8, label=name)
    if len(np.unique(degrees)) > 10 and degrees.max() > 5 * max(1, degrees.min()):
        ax.set_xscale("log", nonpositive="mask")
        ax.set_yscale("log")
        if lone := np.count_nonzero(degrees == 0):
            ax.set_xlabel(f"neighbours ({lone:,} units with none are not shown)")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter("{x:g}")
        ax.minorticks_off()
    else:
        ax.set(xlim=(-0.5, 1.05 * degrees.max(initial=0) + 0.5), ylim=(0, ax.get_ylim()[1] + 0.5))
        ax.locator_params(integer=True)
    if is_hidden.any():
        ax.legend(frameon=False, fontsize=9)
    return ax


def plot_adjacency(model: Model, *, ax: Axes | None = None) -> Axes:
    """The largest weight between each pair of units: observed against hidden, if that is all.

    Parameters
    ----------
    model : Model
        Beyond 256 units along a side, neighbouring units share a cell.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import rbm, report
    >>> report.plot_adjacency(rbm(3, 2, rng=0)).images[0].get_array().shape
    (3, 2)
    """
    require(Model, model)
    units, ax = model.units, axes(ax, height=4.2)
    rows = columns = np.arange(len(units))
    if is_layered := _is_layered(model):
        rows, columns = units.observed, units.hidden
    shape = min(len(rows), _PIXELS), min(len(columns), _PIXELS)
    cells = np.full((2, len(units)), -1)
    for cell, members, size in zip(cells, (rows, columns), shape, strict=True):
        cell[members] = np.arange(len(members)) * size // max(1, len(members))
    image = np.full(shape, -1.0)
    for scopes, sizes in _couplings(model):
        for first, second in itertools.permutations(scopes.T, 2):
            shown = (cells[0, first] >= 0) & (cells[1, second] >= 0)
            keys = cells[0, first[shown]] * shape[1] + cells[1, second[shown]]
            np.maximum.at(image.reshape(-1), keys, sizes[shown])
    if not (image >= 0).any():
        raise InvalidValueError("the model joins no two units")
    picture = ax.imshow(
        np.ma.masked_less(image, 0),
        cmap="viridis_r",
        vmin=0,
        vmax=float(np.quantile(image[image >= 0], 0.995)) or 1,
        aspect="auto",
        interpolation="none",
        extent=(-0.5, len(columns) - 0.5, len(rows) - 0.5, -0.5),
    )
    if not model.symbols:
        ax.figure.colorbar(picture, label="size of the weight", shrink=0.8, extend="max")
    ax.set_xlabel("hidden unit" if is_layered else "unit")
    ax.locator_params(integer=True)
    if len(named := units.observed) <= _MOST_NAMES and len(rows) <= 2 * _MOST_NAMES:
        names = [printable(units.label(index), 22) for index in named]
        ax.set_yticks(np.searchsorted(rows, named), names, parse_math=False, fontsize=7)
    else:
        ax.set_ylabel("observed unit" if is_layered else "unit")
    return ax


def plot_hypergraph(model: Model, *, ax: Axes | None = None) -> Axes:
    """Units on their lattice, in their layers, or else on a circle.

    Hidden units are orange, and a factor of three or more is a small square.

    Parameters
    ----------
    model : Model
        Of at most 5,000 units and as many weights.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import rbm, report
    >>> [text.get_text() for text in report.plot_hypergraph(rbm(2, 1, rng=0)).texts]
    ['v[0]', 'v[1]', 'h[0]']
    """
    from matplotlib.collections import LineCollection

    require(Model, model)
    if max(model.n_units, model.n_weights) > _MOST_DRAWN:
        raise InvalidValueError(
            f"over {_MOST_DRAWN:,} units or weights are too many to draw; use plot_adjacency"
        )
    units, ax = model.units, axes(ax, height=4.2)
    lattice = layout.on_lattice(model)
    layers = layout.in_layers(model) if lattice is None else None
    places = next(p for p in (lattice, layers, layout.on_circle(len(units))) if p is not None)
    # A straight line along a row would hide behind the units that it passes.
    is_bent = lattice is not None or layers is not None
    couplings = list(_couplings(model))
    largest = max((sizes.max() for _, sizes in couplings), default=0) or 1
    for all_scopes, all_sizes in couplings:
        scopes, inverse = np.unique(all_scopes, axis=0, return_inverse=True)
        sizes = np.zeros(len(scopes))
        np.maximum.at(sizes, inverse.ravel(), all_sizes / largest)
        ends, order = places[scopes], scopes.shape[1]
        if order > 2:
            centres = ends.mean(axis=1)
            ax.plot(*centres.T, "s", color=GREY, markersize=5)
            ends = np.stack([ends.reshape(-1, 2), centres.repeat(order, axis=0)], axis=1)
            sizes = sizes.repeat(order)
        paths = _bent(ends, 1.0 if layers is None else 0.0) if is_bent and order == 2 else ends
        lines = LineCollection(list(paths), linewidths=0.3 + 2.5 * sizes, colors=GREY, alpha=0.7)
        ax.add_collection(lines)
    colours = np.where(units.role == Role.HIDDEN, ORANGE, BLUE)
    ax.scatter(places[:, 0], places[:, 1], s=50, c=colours, zorder=3)
    is_few = len(units) <= 2 * _MOST_NAMES
    for index, (x, y) in enumerate(places if is_few else []):
        side = "center" if abs(x) < 0.05 else "left" if x > 0 else "right"
        style: dict[str, Any] = {"ha": side, "va": "center"}
        shift = 9 * x, 9 * y + 5 * y**21
        if lattice is not None:
            shift, style = (3, 3), {"ha": "left", "va": "bottom", "size": 6}
        elif layers is not None:
            shift, style = (0, 7 if y else -7), {"ha": "center", "va": "bottom" if y else "top"}
            style["rotation"] = 90 * (np.count_nonzero(layers[:, 1] == y) > 5)
        name, style = printable(units.label(index), 16), {"size": 8, "parse_math": False} | style
        ax.annotate(name, (x, y), shift, textcoords="offset points", **style)
    ax.set(aspect="equal" if layers is None else "auto", adjustable="datalim")
    ax.margins(0.12)
    ax.set_axis_off()
    return ax


def _bent(ends: Array, reach: float) -> Array:
    """(edges, points, 2): arcs for the edges along a row or a lattice's column past this length."""
    along, share = ends[:, 1] - ends[:, 0], np.linspace(0, 1, 13)[:, None]
    is_level = (along[:, 1] == 0) | ((along[:, 0] == 0) & (reach > 0))
    length = np.linalg.norm(along, axis=1)
    bulge = (is_level & (length > reach)) * np.minimum(length, 2) / length.clip(1e-9) / 2
    aside = (np.abs(along[:, ::-1]) * -bulge[:, None])[:, None]
    return ends[:, :1] + share * along[:, None] + share * (1 - share) * aside


def _couplings(model: Model) -> Iterator[tuple[Array, Array]]:
    """The units and the sizes of the factors over two or more. A table's size is its range."""
    for group, scopes in zip(model.factor_groups, unit_scopes(model), strict=True):
        if group.order < 2:
            continue
        if group.weights.dtype == object:
            yield scopes, np.ones(len(group))
        elif group.weights.ndim == 1:
            yield scopes, np.abs(group.weights)
        else:
            entries = np.ma.masked_invalid(group.weights.reshape(len(group), -1))
            yield scopes, entries.ptp(axis=1).filled(0)


def _is_layered(model: Model) -> bool:
    is_hidden = model.units.role == Role.HIDDEN
    wide = [scopes for scopes in unit_scopes(model) if scopes.shape[1] > 1]
    return all(s.shape[1] == 2 and (is_hidden[s[:, 0]] != is_hidden[s[:, 1]]).all() for s in wide)
