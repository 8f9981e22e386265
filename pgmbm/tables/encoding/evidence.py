"""Evidence in a user's own terms, turned into the values of a model's units."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.io.spelling import as_text
from pgmbm.ir.arguments import mapping
from pgmbm.ir.errors import InvalidValueError, PgmbmError, unknown
from pgmbm.ir.model import Model
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Label
from pgmbm.tables.cells import as_cells
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.read_options import ReadOptions


@dataclass(frozen=True)
class Given:
    """Evidence on columns and on hidden units."""

    #: {label: the unit's value}
    values: Any
    #: {label: the cell as it was given}, for the columns
    cells: dict[str, Column]
    #: As for a row.
    log_factor: float


def encode_evidence(model: Model, evidence: Any) -> Given:
    """Evidence is given on purpose, so a value that the model never saw is an error."""
    encoding, units = model.encoding, model.units
    if encoding is None:
        return Given(evidence, {}, 0.0)
    evidence = dict(evidence.items()) if hasattr(evidence, "iloc") else evidence
    values: dict[Label, Any] = {}
    cells, log_factor = {}, 0.0
    for label, value in mapping("evidence", evidence).items():
        if label not in encoding and label in units:
            values[label] = value
            continue
        codec = encoding[label]
        column, state, log_share = _encode_one(codec, value)
        if units.kind[units.index(codec.name)] == Kind.SPIN:
            state = 2 * state - 1
        if codec.name in values:
            raise InvalidValueError(f"the evidence names {codec.name!r} twice")
        values[codec.name], cells[codec.name] = state, column
        log_factor += log_share
    return Given(values, cells, log_factor)


def _encode_one(codec: Codec, value: Any) -> tuple[Column, float, float]:
    state = log_share = math.nan
    if np.ndim(value) == 0:
        column = as_cells([[as_text(value)]], ReadOptions(na=[""], decimal=".")).column(0)
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                state, log_share = (float(np.ravel(part)[0]) for part in codec.encode(column))
        except PgmbmError:
            raise InvalidValueError(f"{codec.name!r} takes a number, not {value!r}") from None
    if not math.isnan(state):
        return column, state, log_share
    if isinstance(codec, Labels) and codec.is_text:
        raise InvalidValueError(f"{codec.name!r}: {unknown('label', value, codec.labels)}")
    verb = "is one of" if isinstance(codec, Labels) else "is"
    raise InvalidValueError(f"{codec.name!r} cannot be {value!r}; it {verb} {codec.summary()}")
