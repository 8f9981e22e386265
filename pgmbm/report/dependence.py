"""What the model has learnt: its moments against the data's, and its strongest interactions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.infer.interactions import Interactions
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.ir.units import Units
from pgmbm.report.rows import some_rows
from pgmbm.report.style import BLUE, GREY, ORANGE, axes, printable, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CORRELATED = 80


def plot_moments(
    model: Model, data: Any, samples: Any, *, order: int = 2, ax: Axes | None = None
) -> Axes:
    """The samples against the data: means (order 1), or the correlations of 80 columns at most.

    A category counts as a column of 0 and 1. A faithful model has its points on the diagonal.
    """
    require(Model, model)
    one_of("order", order, (1, 2))
    columns = model.units.take(model.units.observed)
    observed, drawn = (_slots(columns, some_rows(model, rows)) for rows in (data, samples))
    if order == 1:
        name, points = "mean", (_means(observed), _means(drawn))
    else:
        varied = np.flatnonzero(_variances(columns, observed) > 1e-12)
        chosen = np.sort(np.random.default_rng(0).permutation(varied)[:_MOST_CORRELATED])
        owner = columns.slot_unit[chosen]
        pairs = owner[:, None] < owner
        first, second = (_correlations(columns, x, chosen)[pairs] for x in (observed, drawn))
        name, points = "correlation", (first, second)
    is_known = np.isfinite(points).all(axis=0)
    if not is_known.any():
        raise InvalidValueError(f"the data has no columns with a {name} to compare")
    x, y = (values[is_known] for values in points)
    ax = axes(ax, xlabel=f"{name} in the data", ylabel=f"{name} in the model's samples")
    ends = min(x.min(), y.min()), max(x.max(), y.max())
    ax.plot(ends, ends, color=GREY, linewidth=1)
    size, alpha = (3, 0.4) if len(x) > 300 else (7, 0.8)
    ax.plot(x, y, ".", color=BLUE, ms=size, alpha=alpha, mew=0, rasterized=len(x) > 300)
    return ax


def _slots(columns: Units, rows: Array) -> Array:
    return np.where(np.isnan(rows)[:, columns.slot_unit], np.nan, columns.slot_values(rows))


def _means(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)


def _variances(columns: Units, values: Array) -> Array:
    """A grey level stands for a bit that is drawn from it, whose variance follows from its mean."""
    means, is_real = _means(values), columns.is_real[columns.slot_unit]
    of_states = columns.slot_variances(means)
    return np.where(is_real, _means((values - means) ** 2), of_states)


def _correlations(columns: Units, values: Array, chosen: Array) -> Array:
    """Each over the rows that hold both columns; 0 for a column that never varies."""
    deviations = np.sqrt(_variances(columns, values)[chosen].clip(min=1e-300))
    scaled = (values[:, chosen] - _means(values[:, chosen])) / deviations
    is_known, scaled = np.isfinite(scaled).astype(float), np.nan_to_num(scaled)
    with np.errstate(invalid="ignore"):
        return scaled.T @ scaled / (is_known.T @ is_known)


def plot_interactions(interactions: Interactions, *, ax: Axes | None = None) -> Axes:
    """A bar for each term of `Program.interactions`."""
    require(Interactions, interactions)
    ax = axes(ax, 1 + 0.22 * len(interactions), xlabel="coefficient")
    sizes = np.array([term.coefficient for term in interactions])
    names = [", ".join(printable(part, 32) for part in term.describe("→")) for term in interactions]
    ax.barh(range(len(interactions)), sizes, color=[ORANGE if size > 0 else BLUE for size in sizes])
    ax.set_yticks(range(len(interactions)), names, parse_math=False, fontsize=7)
    ax.axvline(0, color=GREY, linewidth=1)
    ax.invert_yaxis()
    if not all(interactions.complete.values()):
        ax.set_title("searched among candidates only", fontsize=10)
    return ax
