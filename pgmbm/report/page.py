"""report.html: which sections a model gets, and how much work each may take."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from pgmbm.backends import REFERENCE
from pgmbm.infer.estimate import Estimate, outward
from pgmbm.infer.interactions import Interactions
from pgmbm.io.files import replacing
from pgmbm.ir.arguments import Array, mapping
from pgmbm.ir.errors import BudgetError, InvalidValueError, PgmbmError, PgmbmWarning
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.units import ROLES, Role
from pgmbm.lower.elimination.cost import Budget
from pgmbm.program import compile
from pgmbm.report.columns import Compared, compared, distance, plot_column, worst_pairs
from pgmbm.report.diagnostics import plot_ais_weights, plot_learning_curve, plot_moments
from pgmbm.report.families import comparisons, plot_contacts
from pgmbm.report.images import checked_shape, guess_shape, pixel_units, plot_filters, plot_samples
from pgmbm.report.rows import Drawn, quick_draws, some_rows, surprises
from pgmbm.report.structure import plot_adjacency, plot_degrees, plot_hypergraph
from pgmbm.report.style import printable, require
from pgmbm.sequences.alignment import Alignment
from pgmbm.sequences.chains import aligned_for, sample
from pgmbm.sequences.family import weights_for
from pgmbm.tables.encoding.table import Encoding
from pgmbm.train.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Past these, the model is only described: nothing is sampled or searched.
_MOST_WEIGHTS, _MOST_UNITS = 1_000_000, 20_000
_INTERACTIONS_BUDGET = Budget(seconds=1.0, memory=3e8)
#: A hypergraph larger than this is no longer legible.
_DRAWN_UNITS, _DRAWN_WEIGHTS = 32, 150
_IMAGES = 40
_SEQUENCES = 5000
_MOST_CHARTS, _MOST_PAIRED, _LISTED = 15, 80, 8


def write_report(
    path: str | PathLike[str],
    model: Model,
    *,
    metrics: Mapping[str, Any] | None = None,
    history: History | None = None,
    data: Any = None,
    sample_weight: Any = None,
    row_numbers: Any = None,
    log_z: Estimate[Any] | None = None,
    shape: tuple[int, int] | None = None,
    title: str = "pgmbm report",
) -> None:
    """Write one self-contained HTML page, with the sections that the arguments allow.

    The same arguments give the same bytes.

    Parameters
    ----------
    path : str or path
        The file to write.
    model : Model
    metrics : mapping, optional
        {name: value}, for the table of results.
    history : History, optional
        What `Program.fit` returned, for the learning curve.
    data : array_like of shape (rows, observed units), optional
        Rows to compare with the model's samples. An `Alignment` gets the report of a family.
    sample_weight : array_like of shape (rows,), optional
    row_numbers : array_like of shape (rows,), optional
        What to call the most surprising rows of a table. By default they count from 1.
    log_z : Estimate, optional
        Any estimate that rests on log Z, for its AIS weights.
    shape : (int, int), optional
        An image's height and width. By default, a square is guessed from the data.
    title : str

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from pgmbm import Model, report
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     page = pathlib.Path(folder, "report.html")
    ...     report.write_report(page, Model.from_terms({"a": 1.0}), metrics={"log_z": 1.31})
    ...     "1.31" in page.read_text(encoding="utf-8")
    True
    """
    require(Model, model)
    if isinstance(data, Alignment):
        family = aligned_for(model, data, "a report on an alignment")
        drawn, weights = sample(model, _SEQUENCES, rng=0), weights_for(family, sample_weight, None)
        write_family_report(
            path, model, family, drawn, weights, mapping("metrics", metrics), title, history
        )
        return
    rows, remarks = None, []
    try:
        rows = None if data is None else some_rows(model, data, sample_weight)
    except InvalidValueError as error:
        remarks.append(f"The data is left out, as it does not suit the model: {error}.")
    if shape is None:
        shape = guess_shape(model, rows)
    else:
        shape = checked_shape(shape, len(pixel_units(model)))
    numbers = None if row_numbers is None else np.asarray(row_numbers)
    if numbers is not None and (data is None or numbers.shape != (len(data),)):
        raise InvalidValueError("row_numbers needs one entry for each row of data")
    report = _Report(model, mapping("metrics", metrics), history, rows, log_z, shape, data, numbers)
    with warnings.catch_warnings():
        # The browser draws the text, so a glyph that matplotlib's font lacks is no loss.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        warnings.simplefilter("ignore", PgmbmWarning)
        page = html("page", title, remarks, list(report.sections()))
    with replacing(path) as file:
        file.write(page.encode())


def write_family_report(
    path: str | PathLike[str],
    model: Model,
    family: Alignment,
    drawn: Alignment,
    weights: Array,
    metrics: Mapping[str, Any],
    title: str,
    history: History | None = None,
) -> None:
    report = _Report(model, metrics, history, None, None, None)
    caption = "Above the diagonal, all scores. Below it, the best pairs 5 or more sites apart."
    sections = {
        "Summary": list(report._summary()),
        "Training": list(report._progress()),
        "Contacts": [figure(plot_contacts(model), caption)],
        "Alignment against samples": [
            figure(*each) for each in comparisons(family, drawn, weights)
        ],
    }
    page = html("page", title, [], [section for section in sections.items() if section[1]])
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
    #: As they were given, of which `rows` are a sample.
    data: Any = None
    row_numbers: Array | None = None

    def sections(self) -> Iterator[tuple[str, list[Markup]]]:
        """A section that cannot be made says why, and one that does not apply is left out."""
        for heading, section in (
            ("Summary", self._summary),
            ("Columns", self._columns),
            ("Training and log Z", self._progress),
            ("Strongest interactions", self._interactions),
            ("Data against model", self._moments),
            ("Each column", self._each_column),
            ("Worst fits", self._worst_fits),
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
        results = list(_metric_table(self.metrics))
        yield from _gains(self.metrics)
        yield from (*results[:1], _makeup_table(self.model), *results[1:])

    def _columns(self) -> Iterator[Markup]:
        if self.model.encoding is not None:
            yield from _column_table(self.model.encoding)

    def _progress(self) -> Iterator[Markup]:
        if self.history:
            kept = self.history.best_epoch
            caption = f"The weights are those of epoch {kept:,} of {len(self.history):,}."
            if all(e.log_likelihood is e.valid_log_likelihood is None for e in self.history):
                caption += " No likelihood was measured on the way; checks asks for one."
            if (match := self.history.match) and match.means and match.pairs:
                caption += (
                    f" Between draws and training rows, means correlate at {match.means:.3f} and "
                    f"pairs at {match.pairs:.3f}; along the leading principal axis they lie "
                    f"{match.components[0]:.2f} deviations apart."
                )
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
                yield from _interaction_tables(program.interactions(8))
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

    @cached_property
    def _compared(self) -> list[Compared]:
        """Of many columns, the worst come first. `_moments` says why, if there are no draws."""
        if self.rows is None or self.model.encoding is None or self.shape is not None:
            return []
        try:
            found = compared(self.model, self.rows, self._drawn.rows)
        except PgmbmError:
            return []
        return found if len(found) <= _MOST_CHARTS else sorted(found, key=distance, reverse=True)

    def _each_column(self) -> Iterator[Markup]:
        if columns := self._compared:
            which = f" These {_MOST_CHARTS} differ most." * (len(columns) > _MOST_CHARTS)
            yield html("note", f"Shares in the data (blue) and in the draws (orange).{which}")
            yield html("small", [figure(plot_column(each), "") for each in columns[:_MOST_CHARTS]])

    def _worst_fits(self) -> Iterator[Markup]:
        if pairs := worst_pairs(self._compared[:_MOST_PAIRED])[:_LISTED]:
            among = f", among the {_MOST_PAIRED} columns that differ most"
            yield html(
                "listing",
                "Worst-fitted pairs" + among * (len(self._compared) > _MOST_PAIRED),
                ("columns", "rows misplaced", "by chance alone"),
                [(f"{a} and {b}", f"{far:.1%}", f"{near:.1%}") for a, b, far, near in pairs],
                "The share of rows that would have to move, on a grid of up to 4 x 4 groups, for "
                "data and draws to agree. A share far above chance is a relation that was missed.",
            )
        if self.rows is not None and self.model.encoding is not None:
            numbers, n_gaps, nats = surprises(self.model, self.data, self.row_numbers)
            first = "the first " * (len(nats) < len(self.data))
            lines = zip(numbers[:_LISTED], map("{:.1f}".format, nats), n_gaps, strict=False)
            yield html(
                "listing",
                f"Most surprising of {first}{len(nats):,} rows",
                ("row", "nats below the median row", "missing cells"),
                list(lines),
                "Rows count from 1, below any header. Missing cells are summed out, so compare "
                "rows with as many. pgmbm score gives every row's score.",
            )

    def _images(self) -> Iterator[Markup]:
        if self.shape is None:
            return
        units = self.model.units
        if len(units.hidden) and self.model.n_weights:
            caption = "The hidden units with the largest weights: red is positive, blue negative."
            yield figure(plot_filters(self.model, self.shape, n=_IMAGES), caption)
        if not len(units.inputs):
            pixels = np.searchsorted(units.observed, pixel_units(self.model))
            pictures = plot_samples(self._drawn.rows[-_IMAGES:, pixels], self.shape)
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
        for message in self._drawn.warnings:
            yield html("warning", f"The report's short run may not stand for the model: {message}.")

    def _require_small(self, remedy: str) -> None:
        require_numeric(self.model)
        if self.model.n_weights > _MOST_WEIGHTS or self.model.n_units > _MOST_UNITS:
            raise BudgetError(f"the model is too large for a report; {remedy}")


# The report's tables: metrics, the model's makeup, its columns and its interactions.

_MOST_COLUMNS = 100
_QUALIFIERS = ("stderr", "exact", "lower", "upper")


def _gains(metrics: Mapping[str, Any]) -> Iterator[Markup]:
    for split in ("test", "valid"):
        if (gain := metrics.get(name := f"{split}_log_likelihood_gain")) is not None:
            error = metrics.get(f"{name}_stderr")
            nats = f"{gain:.3g}{f' ± {error:.2g}' if error else ''} nats a row"
            yield html(
                "lead", f"On the {split} rows, the model gains {nats} over independent columns."
            )


def _metric_table(metrics: Mapping[str, Any]) -> Iterator[Markup]:
    """Each metric beside its errors, and then every warning about them."""
    rows, doubts = [], dict[str, None]()
    for name, value in metrics.items():
        stem, _, suffix = name.rpartition("_")
        if suffix == "warnings":
            doubts |= dict.fromkeys(value)
        elif suffix not in _QUALIFIERS or stem.removesuffix("_row") not in metrics:
            rows.append((name.replace("_", " "), _number(value), _trust(metrics, name)))
    if rows:
        yield html("values", "Results", rows)
    yield from (html("warning", doubt) for doubt in doubts)


def _trust(metrics: Mapping[str, Any], name: str) -> str:
    error, is_exact = metrics.get(f"{name}_stderr"), metrics.get(f"{name}_exact")
    if error and name.endswith("_gain"):
        return f"± {error:.2g}, with the choice of rows"
    if error or is_exact is False:
        verdict = f"± {error:.2g}, estimated" if error and error > 0 else "estimated"
    else:
        verdict = "exact" if is_exact or error == 0 else ""
    if (error or is_exact is False) and f"{name}_lower" in metrics:
        # JSON holds an infinite bound as null.
        lower, upper = metrics[f"{name}_lower"], metrics.get(f"{name}_upper")
        bounds = outward(-np.inf if lower is None else lower, np.inf if upper is None else upper)
        verdict += f"; certainly {bounds}"
    by_rows = metrics.get(f"{name}_row_stderr")
    return verdict + (f"; ± {by_rows:.2g} from the choice of rows" if by_rows else "")


def _number(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def _makeup_table(model: Model) -> Markup:
    units, rows = model.units, list[tuple[str, Any]]()
    for role_name, role in ROLES.items():
        for each in units.types:
            if count := np.count_nonzero((units.role == role) & units.is_of(each)):
                rows.append((f"{role_name} {each.name} units", count))
    for order, group in model.products.items():
        rows.append(({1: "biases", 2: "pairs"}.get(order, f"products of {order}"), len(group)))
    if model.table_groups:
        rows.append(("tables", sum(map(len, model.table_groups))))
    if names := model.symbols:
        rows.append(("unbound symbols", ", ".join(names)))
    return html("values", "Model", [(name, _number(value), "") for name, value in rows])


def _column_table(encoding: Encoding) -> Iterator[Markup]:
    """Of many columns, those that were left out or remarked on come first."""
    rows = list(encoding.described())
    if len(rows) > _MOST_COLUMNS:
        rows.sort(key=lambda row: (row[0] in encoding, row[0] not in encoding.remarks))
    yield html("columns", rows[:_MOST_COLUMNS])
    if len(rows) > _MOST_COLUMNS:
        yield html(
            "note", f"And {len(rows) - _MOST_COLUMNS:,} more; print(model.encoding) lists them all."
        )


def _interaction_tables(found: Interactions) -> Iterator[Markup]:
    yield html(
        "note",
        "A coefficient is what making these changes together adds to the log-probability, beyond "
        "what their subsets add; for a pair it is the log odds ratio. It is exact for the model, "
        "with the other columns at the reference, which for a trained model is the commonest "
        f"value or the mean of each: {found.reference_line()}.",
    )
    largest = max((abs(term.coefficient) for term in found), default=0) or 1
    for order in found.complete:
        yield html(
            "interactions", found.heading(order).capitalize(), found.of_order(order), largest
        )


# Pieces of HTML, from the macros of page.html. Whatever is not `Markup` is escaped.

_TEMPLATES = Environment(
    loader=PackageLoader("pgmbm", "report"),
    autoescape=True,
    trim_blocks=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(value, 2000),
)


def html(macro: str, *arguments: Any) -> Markup:
    return getattr(_TEMPLATES.get_template("page.html").module, macro)(*arguments)


def figure(ax: Axes, caption: str) -> Markup:
    """As SVG whose text is text, so that the browser's fonts serve every script."""
    from matplotlib import rc_context

    drawing, whole = io.StringIO(), cast("Figure", ax.figure)
    blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": caption}):
        whole.savefig(drawing, format="svg", dpi=150, metadata=blank)
    text = drawing.getvalue()
    text = re.sub(r"'DejaVu Sans',[^;\"<>]*sans-serif", "'DejaVu Sans',sans-serif", text)
    text = re.sub(r'<g id="[\w.]+">', "<g>", text[text.index("<svg") :])
    return html("figure", Markup(re.sub(r"\s*\n\s*", " ", text)), caption)
