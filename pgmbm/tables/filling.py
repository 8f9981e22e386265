"""Filling in a table's missing cells, and leaving the rest of it as it was."""

from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer import imputation
from pgmbm.infer.prediction import warn_if_sampled
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_frame, is_foreign_frame
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.tables.cells import Cells
from pgmbm.tables.encoding import relations
from pgmbm.tables.encoding.codec import Codec, Scaled
from pgmbm.tables.encoding.dates import Dates, holds_dates
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.rows import cells_of, matched, unit_rows
from pgmbm.tables.encoding.table import names_of
from pgmbm.tables.frames import to_arrow
from pgmbm.tables.matrices import Encoded, values_of

INTERVAL = {"low": 0.05, "high": 0.95}


def impute(query: Query, data: Any, how: str, probabilities: bool) -> Any:
    """The data with its gaps filled: a frame of the same library for a frame, and else an array."""
    one_of("way to fill", how, imputation.FILLS)
    model, original, data = query.model, data, as_frame(data)
    is_table = isinstance(data, Cells) or hasattr(data, "iloc")
    if isinstance(data, Encoded) or not (model.encoding or is_table or probabilities):
        return imputation.fill(query, values_of(data), how)
    cells = cells_of(model, data)
    filled = _filled(query, cells, how, probabilities)
    if isinstance(data, Cells):
        return filled
    if is_foreign_frame(original):
        import narwhals.stable.v2 as nw

        own = nw.from_native(original, pass_through=True)
        library = own.implementation if isinstance(own, nw.DataFrame | nw.LazyFrame) else "pyarrow"
        return nw.from_arrow(
            to_arrow(filled).replace_schema_metadata(), backend=library
        ).to_native()
    frame = filled.to_frame()
    return frame if is_table or probabilities else frame.to_numpy()


def _filled(query: Query, cells: Cells, how: str, probabilities: bool) -> Cells:
    """Match the columns, infer each gap, and decode it into the spelling of its column."""
    model = query.model
    cells, places = matched(model.units, model.encoding, cells)
    rows, codecs = values_of(unit_rows(model, cells)), _codecs(model)
    gaps = [cells.column(place).missing for place in places]
    found: Any = None
    if how == "draw" and not probabilities:
        values = imputation.fill(query, rows, how)
    else:
        found = imputation.impute(query, rows, how)
        values = found.rows
        warn_if_sampled(query, found.means)
    fills, labels, extra, names = {}, {}, {}, names_of(cells)
    related = by_relations(model, cells, values if how == "draw" else None, query.rng)
    for j, (codec, place, gap) in enumerate(zip(codecs, places, gaps, strict=True)):
        if not gap.any():
            continue
        if getattr(codec, "is_text", False):
            cells = _ready_for_text(cells, place)
        if isinstance(codec, Labels) and codec.is_text:
            codec = codec.spelt_as(cells.column(place))
            labels[place] = codec.labels
        posterior = found and found.posterior(j)[gap]
        states = np.maximum(values[gap, j], 0) if codec.unit().n_states else values[gap, j]
        if how == "draw":
            chosen = codec.draw(states, query.rng)
        else:
            chosen = (codec.mean if how == "mean" else codec.typical)(posterior)
        certainty = _certainty(codec, posterior, states, how) if probabilities else {}
        if codec.name in related:
            is_set, chosen = overruled(codec, chosen, related[codec.name][gap])
            if how != "draw" or isinstance(codec, Labels):  # the unit's posterior no longer applies
                certainty = {k: np.where(is_set, np.array(None), v) for k, v in certainty.items()}
        if isinstance(codec, Dates) and holds_dates(cells.column(place)):
            chosen = codec.as_dates(chosen)
        fills[place] = _spread(chosen, gap)
        for suffix, figures in certainty.items():
            extra[f"{names[place]}_{suffix}"] = _spread(figures, gap)
    for name in extra:
        if cells.find(name) is not None:
            raise InvalidValueError(f"the data has a column {name!r} already; rename or remove it")
    filled = cells.filled(fills).expecting(labels)  # a label filled in may look like a gap
    measured = (p for p, c in zip(places, codecs, strict=True) if not getattr(c, "is_text", False))
    filled = replace(filled, measured=frozenset(measured))
    return replace(filled, names=names).extended(extra) if extra else filled


def by_relations(
    model: Model, cells: Cells, drawn: Array | None = None, rng: np.random.Generator | None = None
) -> relations.Numbers:
    """As `relations.for_gaps`. `drawn` has the units' values for every cell."""
    if model.encoding is None or not model.encoding.relations:
        return {}
    (kept, codecs), labels = model.encoding.related(model.units), model.observed_labels
    cells, places = matched(model.units, model.encoding, cells)
    columns, states = {name: cells.column(places[labels.index(name)]) for name in codecs}, None
    if drawn is not None:
        states = {n: np.maximum(drawn[:, labels.index(n)], 0).astype(np.int64) for n in codecs}
    return relations.for_gaps(kept, codecs, columns, states, rng)


def overruled(codec: Codec, chosen: Array, numbers: Array) -> tuple[Array, Array]:
    """Which of these numbers are no NaN, and the cells `chosen` with those in their place."""
    is_set, chosen = ~np.isnan(numbers), chosen.copy()
    chosen[is_set] = relations.as_cells(codec, numbers[is_set])
    return is_set, chosen


def _ready_for_text(cells: Cells, place: int) -> Cells:
    """pandas takes an empty column for numbers, in which a code would lose its zeros."""
    column = cells.column(place)
    if column.cells.dtype == object or not column.missing.all():
        return cells
    arrays = [each.cells for each in cells.columns()]
    arrays[place] = np.full(len(cells), None)
    return replace(cells, arrays=arrays, matrix=None)


def _certainty(codec: Codec, posterior: Array, states: Array, how: str) -> dict[str, Array]:
    """The probability of the label that was filled in, or a 90% interval for a number."""
    if not isinstance(codec, Labels) or (how == "mean" and not codec.is_text):
        return {end: codec.quantile(posterior, share) for end, share in INTERVAL.items()}
    chosen = states.astype(np.int64) if how == "draw" else posterior.argmax(axis=1)
    return {"probability": posterior[np.arange(len(chosen)), chosen].round(6)}


def _spread(values: Array, gap: Array) -> Array:
    column = np.full(len(gap), None, object)
    column[gap] = values.tolist()
    return column


def _codecs(model: Model) -> list[Codec]:
    """Without an encoding, each cell is its unit's own value."""
    if model.encoding is not None:
        return model.encoding.codecs_of(model.units)
    found: list[Codec] = []
    for index in model.units.observed:
        unit = model.units.describe(index)
        labels = (-1, 1) if model.units.is_spin[index] else tuple(range(unit.n_states))
        found.append(Labels("", unit.type, labels) if labels else Scaled("", "", 0, 1, None, None))
    return found
