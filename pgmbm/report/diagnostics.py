"""Figures of a fit: its learning curve, AIS weights, moments and strongest interactions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.infer.estimate import Estimate
from pgmbm.infer.interactions import Interactions
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.units import Units
from pgmbm.report.rows import some_rows
from pgmbm.report.style import BLUE, GREY, ORANGE, axes, printable, require
from pgmbm.train.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CORRELATED = 80


def plot_learning_curve(history: History, *, ax: Axes | None = None) -> Axes:
    """The log-likelihoods that training measured; without any, the largest gradient entry.

    Parameters
    ----------
    history : History
        What `Program.fit` returned.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import compile, rbm, report
    >>> history = compile(rbm(2, 1, rng=0)).fit([[0, 1], [1, 0]], epochs=3, rng=0)
    >>> report.plot_learning_curve(history).get_xlabel()
    'epoch'
    """
    require(History, history)
    if not len(history):
        raise InvalidValueError("the history has no epochs")
    ax = axes(ax, xlabel="epoch", ylabel="log-likelihood of a row")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    trained = [
        (e.number, e.log_likelihood, e.log_likelihood_stderr or 0.0)
        for e in history
        if e.log_likelihood is not None
    ]
    validated = [
        (e.number, e.valid_log_likelihood, e.valid_stderr or 0.0)
        for e in history
        if e.valid_log_likelihood is not None
    ]
    if not trained and not validated:
        numbers, gradients = np.array([(e.number, e.gradient) for e in history]).T
        ax.plot(numbers, gradients, color=BLUE, linewidth=1, marker=_marker(numbers))
        ax.set(ylabel="largest entry of the gradient", ylim=(0, None))
        return ax
    for points, name, colour in ((trained, "training", BLUE), (validated, "validation", ORANGE)):
        if points:
            numbers, values, errors = np.transpose(points)
            label = name + " (estimated, ± 2 standard errors)" * bool(errors.any())
            ax.plot(numbers, values, color=colour, marker=_marker(numbers), label=label)
            band = values - 2 * errors, values + 2 * errors
            ax.fill_between(numbers, *band, color=colour, alpha=0.2, linewidth=0)
    if history.best_epoch != len(history):
        ax.axvline(history.best_epoch, color=GREY, linestyle=":", label="the epoch kept")
    ax.legend(frameon=False, fontsize=9, loc="lower right")
    return ax


def _marker(points: Any) -> str:
    return "." if len(points) <= 40 else ""


def plot_ais_weights(estimate: Estimate[Any], *, ax: Axes | None = None) -> Axes:
    """The chains' log-weights about log Z. A spread well over 1 leaves few chains that count.

    Parameters
    ----------
    estimate : Estimate
        Any that rests on log Z by annealed importance sampling.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import compile, rbm, report
    >>> log_z = compile(rbm(3, 2, rng=0)).log_partition(method="ais", sweeps=20, rng=0)
    >>> report.plot_ais_weights(log_z).get_ylabel()
    'chains'
    """
    require(Estimate, estimate)
    if estimate.log_weights is None:
        raise InvalidValueError("this estimate has no importance weights: log Z was not by AIS")
    logs = estimate.log_weights[np.isfinite(estimate.log_weights)]
    weights, count = np.exp(logs - logs.max()), len(estimate.log_weights)
    ax = axes(ax, xlabel="log-weight of a chain, less log Z", ylabel="chains")
    centred = logs - logs.max() - np.log(weights.sum() / count)
    reach = max(0.01, np.abs(centred).max())
    ax.hist(centred, 41, range=(-reach, reach), color=BLUE, histtype="stepfilled")
    ax.axvline(0, color=GREY, linestyle=":")
    effective = weights.sum() ** 2 / (weights**2).sum()
    summary = f"spread {logs.std():.2g}; effective sample size {effective:,.0f} of {count:,}"
    ax.set_title(summary, fontsize=10)
    return ax


def plot_moments(
    model: Model, data: Any, samples: Any, *, order: int = 2, ax: Axes | None = None
) -> Axes:
    """The moments of samples against those of the data. A faithful model lies on the diagonal.

    Each category counts as a column of 0 and 1.

    Parameters
    ----------
    model : Model
    data, samples : array_like of shape (rows, observed units)
        Of each, at most 10,000 rows are used.
    order : {1, 2}
        Compare the means, or the correlations among 80 columns at most.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import rbm, report
    >>> data, samples = [[0, 1], [1, 1]], [[1, 1], [1, 0]]
    >>> report.plot_moments(rbm(2, 1, rng=0), data, samples, order=1).get_xlabel()
    'mean in the data'
    """
    require(Model, model)
    one_of("order", order, (1, 2))
    columns = model.units.take(model.units.observed)
    sides = [some_rows(model, rows) for rows in (data, samples)]
    rates = [slot_rates(columns, rows, np.ones(len(rows))) for rows in sides]
    if order == 1:
        name, points = "mean", (rates[0][:, 0], rates[1][:, 0])
    else:
        varied = np.flatnonzero(rates[0][:, 1] > 1e-12)
        chosen = np.sort(np.random.default_rng(0).permutation(varied)[:_MOST_CORRELATED])
        owner = columns.slot_unit[chosen]
        pairs = owner[:, None] < owner
        first, second = (_correlations(columns, sides[i], rates[i], chosen)[pairs] for i in (0, 1))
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


def _correlations(columns: Units, rows: Array, rates: Array, chosen: Array) -> Array:
    """Of the chosen slots, each pair over the rows that hold both; 0 if one never varies."""
    values = np.where(np.isnan(rows)[:, columns.slot_unit], np.nan, columns.slot_values(rows))
    scaled = (values[:, chosen] - rates[chosen, 0]) / np.sqrt(rates[chosen, 1].clip(min=1e-300))
    is_known, scaled = np.isfinite(scaled).astype(float), np.nan_to_num(scaled)
    with np.errstate(invalid="ignore"):
        return scaled.T @ scaled / (is_known.T @ is_known)


def plot_interactions(interactions: Interactions, *, ax: Axes | None = None) -> Axes:
    """A bar for each term of `Program.interactions`.

    Parameters
    ----------
    interactions : Interactions
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from pgmbm import compile, rbm, report
    >>> report.plot_interactions(compile(rbm(3, 2, rng=0)).interactions(2)).get_xlabel()
    'coefficient'
    """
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
