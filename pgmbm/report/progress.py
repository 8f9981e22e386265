"""How the work went: the learning curve, and the weights of annealed importance sampling."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.infer.estimate import Estimate
from pgmbm.ir.errors import InvalidValueError
from pgmbm.report.style import BLUE, GREY, ORANGE, axes, require
from pgmbm.train.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_learning_curve(history: History, *, ax: Axes | None = None) -> Axes:
    """The log-likelihoods that training measured; without any, the largest gradient entry."""
    require(History, history)
    if not len(history):
        raise InvalidValueError("the history has no epochs")
    ax = axes(ax, xlabel="epoch", ylabel="log-likelihood of a row")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    trained = [(e.number, e.log_likelihood) for e in history if e.log_likelihood is not None]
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
    if trained:
        ax.plot(*np.transpose(trained), color=BLUE, marker=_marker(trained), label="training")
    if validated:
        numbers, values, errors = np.transpose(validated)
        label = "validation" + " (estimated, ± 2 standard errors)" * bool(errors.any())
        ax.plot(numbers, values, color=ORANGE, marker=_marker(numbers), label=label)
        band = values - 2 * errors, values + 2 * errors
        ax.fill_between(numbers, *band, color=ORANGE, alpha=0.2, linewidth=0)
    if history.best_epoch != len(history):
        ax.axvline(history.best_epoch, color=GREY, linestyle=":", label="the epoch kept")
    ax.legend(frameon=False, fontsize=9, loc="lower right")
    return ax


def _marker(points: Any) -> str:
    return "." if len(points) <= 40 else ""


def plot_ais_weights(estimate: Estimate[Any], *, ax: Axes | None = None) -> Axes:
    """The chains' log-weights about log Z. A spread well over 1 leaves few chains that count."""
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
