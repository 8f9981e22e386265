"""The figures that a sweep's spec asks for."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.io.files import replacing
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.spec.schema import Figure, Sweep
from pgmbm.spec.sweeps.cells import describe, wanted
from pgmbm.spec.sweeps.table import Row, is_number, metric_names
from pgmbm.tables.models import load

_PANEL_INCHES, _PANELS_ACROSS, _MAX_PANELS = (4.2, 3.2), 3, 24
_MARKERS = "os^vDP<>"


def draw(figure: Figure, sweep: Sweep, rows: Sequence[Row], path: Path) -> bool:
    """Write a PNG file, unless none of the figure's cells is done."""
    from matplotlib.figure import Figure as Canvas

    kept = wanted(figure.where, [row.point for row in rows])
    rows = [row for row, keep in zip(rows, kept, strict=True) if keep]
    if not any(row.done for row in rows):
        return False
    canvas = Canvas(layout="constrained")
    by = figure.by if figure.by is not None else _other_axes(figure, sweep, rows)
    _KINDS[figure.kind](canvas, figure, _grouped(rows, by))
    with warnings.catch_warnings(), replacing(path) as file:
        # A label in a script that the font lacks shows as boxes, and is whole in the table.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        canvas.savefig(file, format="png", dpi=90)
    return True


def _other_axes(figure: Figure, sweep: Sweep, rows: Sequence[Row]) -> list[str]:
    """Those that vary and are not drawn. Against a metric, a line runs along the lists."""
    names = [name for name in sweep.grid if len({row.point[name] for row in rows}) > 1]
    if figure.kind == "lines" and figure.x not in sweep.grid:
        return [name for name in names if isinstance(sweep.grid[name], dict)]
    return [name for name in names if name not in (figure.x, figure.y)]


def _grouped(rows: Sequence[Row], by: Sequence[str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        labels = {name: row.point[name] for name in by}
        is_plain = len(by) == 1 and isinstance(labels[by[0]], str)
        groups.setdefault(labels[by[0]] if is_plain else describe(labels), []).append(row)
    return groups


def _literal(words: Any) -> str:
    """Dollar signs would start a formula."""
    return str(words).replace("$", r"\$")


def _panels(canvas: Any, count: int) -> list[Any]:
    if count > _MAX_PANELS:
        raise InvalidValueError(f"it would have {count} panels; narrow it with where")
    across = 2 if count == 4 else min(count, _PANELS_ACROSS)
    down = math.ceil(count / across)
    canvas.set_size_inches(_PANEL_INCHES[0] * across, _PANEL_INCHES[1] * down)
    return [canvas.add_subplot(down, across, number + 1) for number in range(count)]


def _finish(panel: Any, x: Any, y: str, log: Sequence[str], legend: Sequence[str]) -> None:
    panel.set(xlabel=_literal(x), ylabel=_literal(y))
    panel.grid(alpha=0.25)
    for name, axis, limits in (
        (x, "x", panel.dataLim.intervalx),
        (y, "y", panel.dataLim.intervaly),
    ):
        if name in log and limits.max() > 0:
            panel.set(**{f"{axis}scale": "log"})
    if len(legend) > 1:
        # matplotlib leaves out a label that starts with an underscore.
        labels = [f" {_literal(name)}" for name in legend]
        panel.legend(panel.lines, labels, fontsize="small", frameon=False)


def _numbers(rows: Sequence[Row], name: str) -> Array:
    """A metric's mean and spread, by row. NaN leaves a gap in the figure."""
    pairs = [(row.summary(name), row.spread(name) or 0) for row in rows]
    return np.array([pair if is_number(pair[0]) else (np.nan, 0) for pair in pairs], float).T


def _all(groups: dict[str, list[Row]]) -> list[Row]:
    return [row for rows in groups.values() for row in rows]


def _lines(canvas: Any, figure: Figure, groups: dict[str, list[Row]]) -> None:
    every, x = _all(groups), str(figure.x)
    one_of("axis or metric", x, [*every[0].point, *metric_names(every)])
    labels = list(dict.fromkeys(row.point.get(x, 0) for row in every))
    is_numeric = all(map(is_number, labels))
    names = figure.panels()
    for number, (panel, y) in enumerate(zip(_panels(canvas, len(names)), names, strict=True)):
        one_of("metric", y, metric_names(every))
        for series, rows in enumerate(groups.values()):
            if x in rows[0].point:
                at = np.array(
                    [r.point[x] if is_numeric else labels.index(r.point[x]) for r in rows]
                )
            else:
                at = _numbers(rows, x)[0]
            points = np.vstack([at, _numbers(rows, y)])[:, np.argsort(at, kind="stable")]
            at, mean, spread = points[:, np.isfinite(points).all(axis=0)]
            marker = _MARKERS[series % len(_MARKERS)]
            colour = panel.plot(at, mean, marker=marker, markersize=4)[0].get_color()
            panel.fill_between(at, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0)
        if not is_numeric:
            panel.set_xticks(range(len(labels)), map(_literal, labels), rotation=30, ha="right")
        _finish(panel, x, y, figure.log, [] if number else list(groups))


def _heatmap(canvas: Any, figure: Figure, groups: dict[str, list[Row]]) -> None:
    value = one_of("metric", str(figure.value), metric_names(_all(groups)))
    x, y = str(figure.x), str(figure.y)
    for panel, (title, rows) in zip(_panels(canvas, len(groups)), groups.items(), strict=True):
        across, up = (list(dict.fromkeys(row.point[name] for row in rows)) for name in (x, y))
        image = np.full((len(up), len(across)), np.nan)
        for row, mean in zip(rows, _numbers(rows, value)[0], strict=True):
            image[up.index(row.point[y]), across.index(row.point[x])] = mean
        drawn = panel.imshow(image, origin="lower", aspect="auto")
        canvas.colorbar(drawn, label=_literal(value))
        panel.set_xticks(range(len(across)), map(_literal, across), rotation=90)
        panel.set_yticks(range(len(up)), map(_literal, up))
        panel.set(xlabel=_literal(x), ylabel=_literal(y), title=_literal(title))


def _models(rows: Sequence[Row]) -> Iterator[Model]:
    return (load(outcome.folder / "model.npz") for row in rows for outcome in row.done)


def _pooled(groups: dict[str, list[Row]], measure: Callable[[Model], Array]) -> dict[str, Array]:
    return {
        name: np.concatenate([measure(model) for model in _models(rows)])
        for name, rows in groups.items()
        if any(row.done for row in rows)
    }


def _degrees(canvas: Any, _: Figure, groups: dict[str, list[Row]]) -> None:
    (panel,) = _panels(canvas, 1)
    pooled = _pooled(groups, lambda m: np.bincount(primal_edges(m).ravel(), minlength=m.n_units))
    for series, degrees in enumerate(pooled.values()):
        values, counts = np.unique(degrees[degrees > 0], return_counts=True)
        panel.plot(values, counts / len(degrees), _MARKERS[series % len(_MARKERS)], markersize=3)
    _finish(panel, "degree", "share of units", ["degree", "share of units"], list(pooled))


def _weights(canvas: Any, _: Figure, groups: dict[str, list[Row]]) -> None:
    def joining(model: Model) -> Array:
        parts = [group.weights for order, group in model.products.items() if order > 1]
        return np.concatenate([np.empty(0), *parts])

    (panel,) = _panels(canvas, 1)
    pooled = _pooled(groups, joining)
    edges = np.histogram_bin_edges(np.concatenate(list(pooled.values())), 60)
    for weights in pooled.values():
        shares = np.histogram(weights, edges)[0] / max(1, len(weights))
        panel.plot((edges[1:] + edges[:-1]) / 2, shares, drawstyle="steps-mid")
    _finish(panel, "weight", "share of weights", [], list(pooled))


def _epochs(canvas: Any, figure: Figure, groups: dict[str, list[Row]]) -> None:
    """The mean over the runs of each line, for as many epochs as all of them took."""
    runs = {name: [o.epochs for row in rows for o in row.done] for name, rows in groups.items()}
    names = figure.panels()
    known = [key for each in runs.values() for run in each for key in run]
    for number, (panel, y) in enumerate(zip(_panels(canvas, len(names)), names, strict=True)):
        one_of("figure of an epoch", y, dict.fromkeys(known))
        for each in runs.values():
            curves = [run[y] for run in each if y in run] or [[]]
            length = min(map(len, curves))
            mean = np.array([curve[:length] for curve in curves], float).mean(axis=0)
            epochs = np.flatnonzero(np.isfinite(mean))
            panel.plot(epochs + 1, mean[epochs])
        _finish(panel, "epoch", y, figure.log, [] if number else list(runs))


_KINDS: dict[str, Callable[[Any, Figure, dict[str, list[Row]]], None]] = {
    "lines": _lines,
    "heatmap": _heatmap,
    "degrees": _degrees,
    "weights": _weights,
    "epochs": _epochs,
}
