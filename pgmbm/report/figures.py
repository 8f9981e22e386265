"""The figures. Each is a function that draws on matplotlib axes and returns them."""

from __future__ import annotations

import itertools
import math
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.infer.estimate import Estimate
from pgmbm.infer.interactions import Interactions
from pgmbm.ir.adjacency import primal_edges, unit_scopes
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.data import is_named
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.units import Role, Units
from pgmbm.report import layout
from pgmbm.report.rows import some_rows
from pgmbm.train.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#2a6fb0", "#d9701f", "#8a9099"


def axes(ax: Axes | None, height: float = 3.4, **labels: str) -> Axes:
    """The caller's axes, or new ones on a figure that pyplot knows nothing of."""
    if ax is None:
        from matplotlib.figure import Figure

        ax = Figure(figsize=(5.2, height), layout="constrained").add_subplot()
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[:].set_color(GREY)
        ax.tick_params(color=GREY, labelsize=9)
    ax.set(**labels)
    return ax


def require(kind: type, value: object) -> None:
    if not isinstance(value, kind):
        raise InvalidValueError(f"this takes a pgmbm {kind.__name__}, not {type(value).__name__}")


def printable(text: object, most: int | None = None) -> str:
    """Without the control characters and lone surrogates that fonts and files cannot hold."""
    whole = str(text)
    shown = whole if most is None or len(whole) <= most else whole[: most - 1] + "…"
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in shown)


# Diagnostics: the learning curve, and the weights of annealed importance sampling.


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


# What the model has learnt: its moments against the data's, and its strongest interactions.

_MOST_CORRELATED = 80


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


# Models of images: the hidden units' filters, and rows as pictures.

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


# The shape of a model: its degrees, its hypergraph, and its adjacency matrix.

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
