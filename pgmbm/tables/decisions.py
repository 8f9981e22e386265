"""Decisions of least expected loss, in a table's own labels and scales."""

import itertools
import math
from typing import Any

import numpy as np

from pgmbm.infer.decisions import least_loss, loss_matrix
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import evidence_arrays, streamed_rows, user_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Role
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.rows import cells_of, unit_rows
from pgmbm.tables.evidence import encode_evidence
from pgmbm.tables.matrices import values_of
from pgmbm.tables.predictions import blanked, index_of
from pgmbm.tables.queries import as_typed

MAX_CANDIDATES = 4096
#: The values as the user knows them; as (candidates, units) states; and their log factors.
_Candidates = tuple[list[tuple[Any, ...]], Array, Array]


def decide(query: Query, data: Any, columns: Any, loss: Any, among: Any) -> Any:
    model, units = query.model, query.model.units
    chosen, given = _chosen(model, columns), data
    labels = [units.label(unit) for unit in chosen]
    if model.encoding is not None:
        given = cells_of(model, data)
        for label in labels:
            given = blanked(model, given, label)
    rows = streamed_rows(units, values_of(unit_rows(model, given)), missing=True)
    values, states, log_factors = (
        _every_state(model, chosen) if among is None else _listed(model, chosen, among)
    )
    places = np.searchsorted(units.observed, chosen)
    best = least_loss(query, rows, places, states, log_factors, loss_matrix(loss, values))
    if model.encoding is None:
        return user_states(units.take(chosen), states[best])
    import pandas as pd

    cells = {
        label: as_typed(model.encoding[label], pd.Series(own).to_numpy()[best])
        for label, own in zip(labels, zip(*values, strict=True), strict=True)
    }
    frame = pd.DataFrame(cells, index_of(data))
    return frame if isinstance(columns, list) else frame[labels[0]]


def _chosen(model: Model, columns: Any) -> Array:
    if model.encoding is not None:
        names = columns if isinstance(columns, list) else [columns]
        columns = [model.encoding[name].name for name in names]
    if not len(chosen := model.units.select(columns)):
        raise InvalidValueError(f"{columns!r} selects no column of the model")
    for unit in chosen[model.units.role[chosen] != Role.VISIBLE]:
        raise InvalidValueError(f"{model.units.label(unit)!r} is not a visible unit")
    return chosen


def _every_state(model: Model, chosen: Array) -> _Candidates:
    """A state that is a range of numbers stands for its mean."""
    units, values, states = model.units.take(chosen), [], []
    for label, count, is_spin in zip(units.labels, units.n_states, units.is_spin, strict=True):
        if not count:
            raise InvalidValueError(f"{label!r} is continuous, so list its candidates in among")
        states.append(own := [-1, 1] if is_spin else list(range(count)))
        if (codec := model.encoding and model.encoding[label]) is not None:
            own = codec.headings() if isinstance(codec, Labels) else list(codec.mean(np.eye(count)))
        values.append(own)
    _check_count(count := math.prod(map(len, states)))
    joint = np.array(list(itertools.product(*states)), float)
    return list(itertools.product(*values)), joint, np.zeros(count)


def _listed(model: Model, chosen: Array, among: Any) -> _Candidates:
    table = np.array(among, object)
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or table.shape[1] != len(chosen):
        raise InvalidValueError(
            f"among must list candidates of {len(chosen)} values each, not have shape {table.shape}"
        )
    _check_count(len(table))
    labels, back = [model.units.label(unit) for unit in chosen], np.argsort(np.argsort(chosen))
    given = [encode_evidence(model, dict(zip(labels, row, strict=True))) for row in table]
    states = np.array([evidence_arrays(model.units, one.single_values)[1][back] for one in given])
    if len(set(values := list(map(tuple, table)))) < len(values):
        raise InvalidValueError("among repeats a candidate, which would count twice")
    return values, states, np.array([one.log_factor for one in given])


def _check_count(count: int) -> None:
    if not 0 < count <= MAX_CANDIDATES:
        raise InvalidValueError(
            f"there are {count:,} candidates; list 1 to {MAX_CANDIDATES:,} of them in among"
        )
