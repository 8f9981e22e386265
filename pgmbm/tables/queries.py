"""Queries, passes and training in a table's own terms.

Each call encodes what it is given, runs on the values of units, and decodes the answer. For a
model with no encoding it is the plain call.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer import expectations, likelihood, prediction, states
from pgmbm.infer import interactions as strongest
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.query import Query
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array, Seed
from pgmbm.ir.data import as_frame
from pgmbm.ir.errors import CollapseError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Label, Units
from pgmbm.passes.registry import run_passes
from pgmbm.tables.encoding import relations
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.dates import COMPACT, Dates
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.rows import named_after, unit_rows
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.estimates import checked_rows
from pgmbm.tables.evidence import Given, encode_evidence
from pgmbm.tables.matrices import Encoded, log_factor_of, values_of
from pgmbm.train.history import History
from pgmbm.train.options import Training
from pgmbm.train.standard_errors import with_errors
from pgmbm.train.wide import train_core


def log_partition(query: Query, evidence: Any) -> Estimate[float]:
    given = encode_evidence(query.model, evidence)
    found = likelihood.log_partition(given.narrowing(query), given.values)
    return found.shifted(given.log_factor)


def log_prob(query: Query, data: Any) -> Estimate[Array]:
    rows = unit_rows(query.model, data)
    found = likelihood.log_prob(query, values_of(rows))
    return found.shifted(log_factor_of(rows))


def free_energy(query: Query, data: Any) -> Estimate[Array]:
    rows = unit_rows(query.model, data)
    found, gain = likelihood.log_weight(query, values_of(rows)), log_factor_of(rows)
    lower, upper = (b if b is None else -b - gain for b in (found.upper, found.lower))
    return replace(found, value=-found.value - gain, lower=lower, upper=upper)


def marginals(query: Query, evidence: Any) -> Estimate[dict[Label, Any]]:
    """A column's marginal is a Series that is indexed by its labels."""
    given = encode_evidence(query.model, evidence)
    found = expectations.marginals(given.narrowing(query), given.values)
    if (encoding := query.model.encoding) is None:
        return found
    import pandas as pd

    value, stderr = dict(found.value), dict(found.stderr)
    for codec in encoding.codecs_of(query.model.units):
        for part in (value, stderr):
            own = codec.in_own_scale(part[codec.name], is_error=part is stderr)
            part[codec.name] = pd.Series(own, codec.headings(), name=codec.name)
    return replace(found, value=value, stderr=stderr)


def sample(query: Query, count: int, evidence: Any, hidden: bool) -> Any:
    model, given = query.model, encode_evidence(query.model, evidence)
    drawn = states.sample(given.narrowing(query), count, given.values)
    shown = np.arange(model.n_units) if hidden else model.units.observed
    if model.encoding is None:
        return drawn if hidden else drawn[:, shown]
    return _table(model, decoded(model, shown, drawn[:, shown], query.rng, given))


def reconstruct(query: Query, data: Any) -> Any:
    model = query.model
    means = prediction.reconstruct(query, values_of(unit_rows(model, data)))
    if model.encoding is None:
        return means
    columns = model.units.take(model.units.observed)
    found = np.where(columns.is_bit, means > 0.5, means)
    found = np.where(columns.is_spin, np.where(means > 0, 1, -1), found)
    table = _table(model, decoded(model, model.units.observed, found))
    are_frames = all(hasattr(each, "iloc") and each.ndim == 2 for each in (table, data))
    return table.set_axis(data.index) if are_frames else table


def interactions(
    query: Query,
    count: int,
    order: int,
    reference: Any,
    every_state: bool,
    data: Any,
    fitted_by: Any,
    resamples: int | None,
    temperature: float,
) -> strongest.Interactions:
    model = query.model
    given = encode_evidence(model, reference).single_values
    found = strongest.interactions(query, count, order, given, every_state)
    if (data is None) != (fitted_by is None) or (data is None and resamples is not None):
        raise InvalidValueError(
            "standard errors need both the training data and fitted_by (--data and --fitted-by), "
            "which is 'likelihood', 'pseudolikelihood' or the options of the fit"
        )
    if fitted_by is not None:
        if temperature != 1:
            raise InvalidValueError("standard errors are those of the fit, at temperature 1")
        found = with_errors(found, query, checked_rows(model, data), fitted_by, resamples)
    if model.encoding is None:
        return found

    def own(label: Label, value: float) -> Any:
        codec = model.encoding[label]
        if not model.units[label].n_states:
            return float(codec.mean(np.array([[value, 0.0]]))[0])
        return codec.headings()[max(0, int(value))]

    terms = [
        replace(term, changes={k: (own(k, a), own(k, b)) for k, (a, b) in term.changes.items()})
        for term in found.terms
    ]
    values = {label: own(label, value) for label, value in found.reference.items()}
    return replace(found, terms=tuple(terms), reference=values)


def decoded(
    model: Model,
    shown: Array,
    rows: Array,
    rng: np.random.Generator | None = None,
    given: Given | None = None,
) -> dict[Label, Array]:
    """{label: cells} for rows of the units `shown`. A range gives a draw, or else its median."""
    assert model.encoding is not None
    units, found = model.units.take(shown), {}
    for label, is_real, values in zip(units.labels, units.is_real, rows.T, strict=True):
        if label not in model.encoding:
            found[label] = values if is_real else values.astype(np.int64)
            continue
        codec = model.encoding[label]
        if given is not None and codec.name in given.conditions:
            codec = given.conditions[codec.name][1]
        values = values if is_real else np.maximum(values, 0).astype(np.int64)
        if isinstance(codec, Labels):
            found[label] = codec.draw(values)
        elif given is not None and label in given.cells and isinstance(codec, Dates):
            found[label] = codec.cells(codec.numbers(given.cells[codec.name]).repeat(len(values)))
        elif given is not None and label in given.cells:
            number = given.cells[codec.name].numbers()[0]
            is_whole = getattr(codec, "decimals", None) == 0 and number.is_integer()
            found[label] = np.full(len(values), int(number) if is_whole else number)
        elif rng is not None or is_real:
            found[label] = codec.draw(values, rng or np.random.default_rng(0))
        else:
            found[label] = codec.typical(np.eye(codec.unit().n_states)[values])
    if rng is not None and given is not None and model.encoding.relations:
        found |= _related(model.encoding, units, rows, rng, given)
    return found


def _related(
    encoding: Encoding, units: Units, rows: Array, rng: np.random.Generator, given: Given
) -> dict[Label, Array]:
    """The free columns that are in relations, drawn so as to keep them."""
    kept, codecs = encoding.related(units)
    codecs |= {name: codec for name, (_, codec) in given.conditions.items() if name in codecs}
    states = {name: np.maximum(rows[:, units.index(name)], 0).astype(np.int64) for name in codecs}
    numbers = {name: np.full(len(rows), np.nan) for name in codecs}
    for name in codecs.keys() & given.cells.keys():
        numbers[name][:] = relations.numbers_in(codecs[name], given.cells[name])
    found = relations.drawn(kept, codecs, numbers, states, rng, list(given.conditions))
    return {n: relations.as_cells(codecs[n], x) for n, x in found.items() if n not in given.cells}


def _table(model: Model, columns: dict[Label, Array]) -> Any:
    """A DataFrame, or an array if the model's table had no header."""
    import pandas as pd

    assert model.encoding is not None
    codecs = model.encoding.codecs_of(model.units)
    frame = pd.DataFrame(columns | {c.name: as_typed(c, columns[c.name]) for c in codecs})
    return frame if model.encoding.has_header else frame.to_numpy()


def as_typed(codec: Codec, cells: Array) -> Any:
    """Truth values, dates and dates such as 20241231 as such, where a table held them so."""
    if [str(label).lower() for label in codec.headings()] == ["false", "true"]:
        return cells == codec.headings()[1]
    if isinstance(codec, Dates) and codec.format == COMPACT:
        return cells.astype(np.int64)
    return codec.as_dates(cells) if isinstance(codec, Dates) and codec.is_typed else cells


def after_passes(model: Model, passes: Iterable[Any], data: Any, rng: Seed) -> Model:
    data = as_frame(data)
    model = named_after(model, data)
    return run_passes(model, passes, data=values_of(unit_rows(model, data)), rng=rng)


def fit(
    model: Model,
    data: Any,
    options: Training,
    runtime: Runtime,
    rng: np.random.Generator,
    *,
    valid: Any,
    **keywords: Any,
) -> tuple[Model, History]:
    """As `train`, with likelihoods in the table's own scale."""
    data = as_frame(data)
    model = named_after(model, data)
    rows, held = unit_rows(model, data), unit_rows(model, valid)

    def named(trained: Model) -> Model:
        """One out of a checkpoint has its encoding only as stored data, and may lack the names."""
        notes = replace(trained.notes, encoding=model.encoding)
        return replace(
            trained, units=replace(trained.units, groups=model.units.groups), notes=notes
        )

    try:
        trained, history = train_core(
            model,
            values_of(rows),
            options,
            runtime,
            rng,
            valid=values_of(held),
            log_factors=rows.log_factor if isinstance(rows, Encoded) else None,
            valid_log_factors=held.log_factor if isinstance(held, Encoded) else None,
            **keywords,
        )
    except CollapseError as error:
        error.best, error.last = named(error.best), named(error.last)
        raise
    return named(trained), history
