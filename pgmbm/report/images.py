"""Figures of a model of images: the hidden units' filters, and rows as pictures."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.data import is_named
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role
from pgmbm.report.style import axes, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_SMALLEST_GUESS = 5


def plot_filters(
    model: Model, shape: tuple[int, int] | None = None, *, n: int = 40, ax: Axes | None = None
) -> Axes:
    """Hidden units' weights as images, each on its own scale: red is positive, blue negative.

    Parameters
    ----------
    model : Model
    shape : (int, int), optional
        An image's height and width. By default, a square.
    n : int
        How many to show. Those with the largest weights come first.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import rbm, report
    >>> len(report.plot_filters(rbm(6, 4, rng=0), (2, 3)).images)
    1
    """
    require(Model, model)
    units, pixels = model.units, pixel_units(model)
    shape = checked_shape(shape, len(pixels))
    place = np.full(units.n_slots, -1)
    place[units.first_slot[pixels]] = np.arange(len(pixels))
    index, weights = model.factors(2)
    pixel, other = place[index].max(axis=1), np.where(place[index[:, 0]] < 0, *index.T)
    is_filter = (pixel >= 0) & (units.role[units.slot_unit[other]] == Role.HIDDEN)
    if not is_filter.any() or model.symbols:
        raise InvalidValueError("filters need numeric weights between pixels and hidden units")
    pixel, other, weights = pixel[is_filter], other[is_filter], weights[is_filter]
    norms, slots = np.bincount(other, weights**2), np.flatnonzero(np.bincount(other))
    chosen = slots[np.argsort(-norms[slots], kind="stable")[: whole("n", n)]]
    rank = np.full(units.n_slots, -1)
    rank[chosen] = np.arange(len(chosen))
    filters, is_shown = np.zeros((len(chosen), len(pixels))), rank[other] >= 0
    filters[rank[other[is_shown]], pixel[is_shown]] = weights[is_shown]
    filters /= np.abs(filters).max(axis=1, keepdims=True).clip(min=1e-300)
    return _mosaic(filters, shape, ax, cmap="RdBu_r", vmin=-1, vmax=1)


def plot_samples(
    samples: Any, shape: tuple[int, int] | None = None, *, n: int = 40, ax: Axes | None = None
) -> Axes:
    """Rows as images, in which high values are dark.

    Parameters
    ----------
    samples : array_like of shape (rows, pixels)
        Data, or what `Program.sample` gives.
    shape : (int, int), optional
        An image's height and width. By default, a square.
    n : int
        Show the first n rows.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import report
    >>> len(report.plot_samples([[0, 1, 1, 0], [1, 0, 0, 1]]).images)
    1
    """
    n = whole("n", n)
    is_sparse = hasattr(samples, "tocsr")
    rows = samples.tocsr()[:n].toarray() if is_sparse else np.atleast_2d(samples)[:n]
    if rows.dtype.kind not in "biuf" or rows.ndim != 2 or not rows.size:
        raise InvalidValueError("images must be a table of numbers, with one image a row")
    return _mosaic(rows.astype(float), checked_shape(shape, rows.shape[1]), ax, cmap="gray_r")


def pixel_units(model: Model) -> Array:
    """The observed units that have one value each, and so not a class label."""
    units = model.units
    return units.observed[~units.is_one_hot[units.observed]]


def checked_shape(shape: Any, n_pixels: int) -> tuple[int, int]:
    sides = (math.isqrt(n_pixels),) * 2 if shape is None else shape
    if np.shape(sides) != (2,) or whole("height", sides[0]) * whole("width", sides[1]) != n_pixels:
        wanted = "a square" if shape is None else f"the shape {shape!r}"
        raise InvalidValueError(f"{n_pixels} columns do not make {wanted}; give (height, width)")
    return int(sides[0]), int(sides[1])


def guess_shape(model: Model, rows: Array | None) -> tuple[int, int] | None:
    """A square, if columns resemble those one line away; with no data, if they have no names."""
    units, pixels = model.units, pixel_units(model)
    side = math.isqrt(len(pixels))
    if side < _SMALLEST_GUESS or side**2 != len(pixels) or len(units.take(pixels).types) > 1:
        return None
    if rows is None:
        return None if is_named(units.take(pixels)) else (side, side)
    values = np.ma.masked_invalid(rows[:1000, np.searchsorted(units.observed, pixels)])
    values = (values - values.mean(axis=0)).filled(0)
    below, aside = ((values[:, lag:] * values[:, :-lag]).mean() for lag in (side, side // 2))
    return (side, side) if below - aside > 0.15 * (values**2).mean() else None


def _mosaic(images: Array, shape: tuple[int, int], ax: Axes | None, **colours: Any) -> Axes:
    height, width = shape
    across = min(len(images), math.ceil(math.sqrt(1.6 * len(images) * height / width)))
    down = math.ceil(len(images) / across)
    tiles = np.full((down * across, height + 1, width + 1), np.nan)
    tiles[: len(images), :height, :width] = images.reshape(-1, height, width)
    sheet = tiles.reshape(down, across, height + 1, width + 1).swapaxes(1, 2)
    sheet = np.pad(sheet.reshape(down * (height + 1), -1), (1, 0), constant_values=np.nan)
    ax = axes(ax)
    ax.imshow(sheet, interpolation="none", **colours)
    ax.set(xticks=[], yticks=[], facecolor="#c9ced6")
    ax.spines[:].set_visible(False)
    return ax
