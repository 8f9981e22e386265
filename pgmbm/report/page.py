"""report.html: which sections a model gets, and how much work each may take."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from markupsafe import Markup

from pgmbm.backends import REFERENCE
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.exact import Budget
from pgmbm.io.atomic import replacing
from pgmbm.ir.arguments import Array, mapping
from pgmbm.ir.errors import BudgetError, InvalidValueError, PgmbmError, PgmbmWarning
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.units import Role
from pgmbm.program import compile
from pgmbm.report import images, tables
from pgmbm.report.dependence import plot_moments
from pgmbm.report.markup import figure, html
from pgmbm.report.progress import plot_ais_weights, plot_learning_curve
from pgmbm.report.rows import Drawn, quick_draws, some_rows
from pgmbm.report.structure import plot_adjacency, plot_degrees, plot_hypergraph
from pgmbm.report.style import require
from pgmbm.train.history import History

#: Past these, the model is only described: nothing is sampled or searched.
_MOST_WEIGHTS, _MOST_UNITS = 1_000_000, 20_000
_INTERACTIONS_BUDGET = Budget(seconds=1.0, memory=3e8)
#: A hypergraph larger than this is no longer legible.
_DRAWN_UNITS, _DRAWN_WEIGHTS = 32, 150
_IMAGES = 40


def write_report(
    path: str | PathLike[str],
    model: Model,
    *,
    metrics: Mapping[str, Any] | None = None,
    history: History | None = None,
    data: Any = None,
    sample_weight: Any = None,
    log_z: Estimate[Any] | None = None,
    shape: tuple[int, int] | None = None,
    title: str = "pgmbm report",
) -> None:
    """Write one self-contained page, with the sections that the arguments allow.

    `log_z` is any estimate that rests on log Z, for its AIS weights. `shape` is an image's
    (height, width); a square is guessed from the data. The same arguments give the same bytes.
    """
    require(Model, model)
    rows, remarks = None, []
    try:
        rows = None if data is None else some_rows(model, data, sample_weight)
    except InvalidValueError as error:
        remarks.append(f"The data is left out, as it does not suit the model: {error}.")
    if shape is None:
        shape = images.guess_shape(model, rows)
    else:
        shape = images.checked_shape(shape, len(images.pixel_units(model)))
    report = _Report(model, mapping("metrics", metrics), history, rows, log_z, shape)
    with warnings.catch_warnings():
        # The browser draws the text, so a glyph that matplotlib's font lacks is no loss.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        warnings.simplefilter("ignore", PgmbmWarning)
        page = html("page", title, remarks, list(report.sections()))
    with replacing(path) as file:
        file.write(page.encode())


@dataclass(frozen=True)
class _Report:
    model: Model
    metrics: Mapping[str, Any]
    history: History | None
    rows: Array | None
    log_z: Estimate[Any] | None
    shape: tuple[int, int] | None

    def sections(self) -> Iterator[tuple[str, list[Markup]]]:
        """A section that cannot be made says why, and one that does not apply is left out."""
        for heading, section in (
            ("Summary", self._summary),
            ("Columns", self._columns),
            ("Training and log Z", self._progress),
            ("Strongest interactions", self._interactions),
            ("Data against model", self._moments),
            ("Filters and samples", self._images),
            ("Structure", self._structure),
        ):
            parts = []
            try:
                for part in section():
                    parts.append(part)
            except PgmbmError as error:
                parts.append(html("note", f"Not shown: {error}."))
            if parts:
                yield heading, parts

    def _summary(self) -> Iterator[Markup]:
        results = list(tables.metric_table(self.metrics))
        yield from (*results[:1], tables.makeup_table(self.model), *results[1:])

    def _columns(self) -> Iterator[Markup]:
        if self.model.encoding is not None:
            yield from tables.column_table(self.model.encoding)

    def _progress(self) -> Iterator[Markup]:
        if self.history:
            kept = self.history.best_epoch
            caption = f"The weights are those of epoch {kept:,} of {len(self.history):,}."
            if all(e.log_likelihood is e.valid_log_likelihood is None for e in self.history):
                caption += " No likelihood was measured on the way; validate_every asks for one."
            yield figure(plot_learning_curve(self.history), caption)
        if self.log_z is not None and self.log_z.log_weights is not None:
            yield figure(
                plot_ais_weights(self.log_z),
                "Annealed importance sampling of log Z. A spread over 1 calls for more sweeps. A "
                "mode that no chain found would not show here, and would flatter the likelihood.",
            )

    def _interactions(self) -> Iterator[Markup]:
        units = self.model.units
        if self.model.n_weights and len(units.observed) > 1 and (units.role == Role.VISIBLE).any():
            self._require_small("pgmbm interactions searches it")
            program = compile(self.model, backend=REFERENCE, budget=_INTERACTIONS_BUDGET)
            try:
                yield from tables.interaction_tables(program.interactions(8))
            except BudgetError:
                raise BudgetError(
                    "the hidden units are joined to each other, and summing them out takes longer "
                    "than a report may; pgmbm interactions has a larger budget"
                ) from None

    def _moments(self) -> Iterator[Markup]:
        if self.rows is None or len(self.model.units.inputs):
            return
        drawn, plain = self._drawn, self.model.without_encoding()
        yield html(
            "note",
            f"{len(self.rows):,} rows of the data against {drawn.method}. Both sides have "
            "sampling noise.",
        )
        yield from self._doubts()
        for order, caption in (
            (1, "Each column's mean, or each category's share."),
            (2, "Pairs among 80 columns at most."),
        ):
            yield figure(plot_moments(plain, self.rows, drawn.rows, order=order), caption)

    def _images(self) -> Iterator[Markup]:
        if self.shape is None:
            return
        units = self.model.units
        if len(units.hidden) and self.model.n_weights:
            caption = "The hidden units with the largest weights: red is positive, blue negative."
            yield figure(images.plot_filters(self.model, self.shape, n=_IMAGES), caption)
        if not len(units.inputs):
            pixels = np.searchsorted(units.observed, images.pixel_units(self.model))
            pictures = images.plot_samples(self._drawn.rows[-_IMAGES:, pixels], self.shape)
            yield figure(pictures, f"Samples, from {self._drawn.method}.")
            yield from self._doubts() if self.rows is None else ()

    def _structure(self) -> Iterator[Markup]:
        model = self.model
        if not model.n_weights:
            return
        if model.n_units <= _DRAWN_UNITS and model.n_weights <= _DRAWN_WEIGHTS:
            caption = "Hidden units are orange, heavier factors thicker, and squares hyperedges."
            yield figure(plot_hypergraph(model), caption)
        else:
            yield figure(plot_adjacency(model), "The adjacency matrix; white is no factor.")
        yield figure(plot_degrees(model), "The degree distribution.")

    @cached_property
    def _drawn(self) -> Drawn:
        self._require_small("pgmbm sample draws from it")
        return quick_draws(self.model)

    def _doubts(self) -> Iterator[Markup]:
        for complaint in self._drawn.complaints:
            yield html(
                "warning", f"The report's short run may not stand for the model: {complaint}."
            )

    def _require_small(self, remedy: str) -> None:
        require_numeric(self.model)
        if self.model.n_weights > _MOST_WEIGHTS or self.model.n_units > _MOST_UNITS:
            raise BudgetError(f"the model is too large for a report; {remedy}")
