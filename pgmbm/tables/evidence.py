"""Evidence in a user's own terms, from Python or a file, turned into the values of units."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from json import JSONDecodeError
from typing import Any

import numpy as np

from pgmbm.infer.query import Query
from pgmbm.io.documents import from_json
from pgmbm.io.files import FilePath, plain_suffix, read_text
from pgmbm.io.models.uai import read_evidence
from pgmbm.io.spelling import as_text, composed
from pgmbm.ir.arguments import Array, mapping
from pgmbm.ir.data import evidence_arrays
from pgmbm.ir.errors import FileError, InvalidValueError, PgmbmError, unknown
from pgmbm.ir.factors import Factors, canonical
from pgmbm.ir.model import Model
from pgmbm.ir.units import Label, Units, as_label
from pgmbm.tables.cells import as_cells
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.conditions import clauses, is_condition, narrowed
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.ordered import Ordered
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
    #: {label: each state's share, and the codec to draw with}, for ranges and sets
    conditions: dict[str, tuple[Array, Codec]] = field(default_factory=dict)

    def narrowing(self, query: Query) -> Query:
        """The query on a model that weighs each state by its share in the conditions."""
        model, tables = query.model, list(query.model.table_groups)
        for name, (shares, _) in self.conditions.items():
            with np.errstate(divide="ignore"):
                tables.append(Factors.of([[model.units.index(name)]], np.log(shares)[None]))
        if self.conditions:
            model = replace(model, table_groups=canonical(model.units, (), tables)[2])
        return replace(query, model=model)

    @property
    def single_values(self) -> Any:
        for name in self.conditions:
            raise InvalidValueError(
                f"{name!r} needs one value here; sample, marginals and log Z take a range or a set"
            )
        return self.values


def encode_evidence(model: Model, evidence: Any) -> Given:
    """Evidence is given on purpose, so a value that the model never saw is an error."""
    encoding, units = model.encoding, model.units
    if encoding is None:
        return Given(evidence, {}, 0.0)
    evidence = dict(evidence.items()) if hasattr(evidence, "iloc") else evidence
    values: dict[Label, Any] = {}
    cells, conditions, log_factor = {}, {}, 0.0
    for label, value in mapping("evidence", evidence).items():
        if label not in encoding and label in units:
            values[label] = value
            continue
        codec = encoding[label]
        if codec.name in values or codec.name in conditions:
            raise InvalidValueError(f"the evidence names {codec.name!r} twice")
        if is_condition(value) and not _is_label(codec, value):
            conditions[codec.name] = _encode_condition(codec, value)
            continue
        column, state, log_share = _encode_one(codec, value)
        if units.is_spin[units.index(codec.name)]:
            state = 2 * state - 1
        values[codec.name], cells[codec.name] = state, column
        log_factor += log_share
    return Given(values, cells, log_factor, conditions)


def _as_column(value: Any) -> Column:
    return as_cells([[as_text(value)]], ReadOptions(na=[""], decimal=".")).column(0)


def _is_label(codec: Codec, value: Any) -> bool:
    """A label such as >50K is no condition."""
    is_text = isinstance(value, str) and isinstance(codec, Labels) and codec.is_text
    return is_text and not np.isnan(codec.encode(_as_column(value))[0][0])


def _encode_condition(codec: Codec, condition: Any) -> tuple[Array, Codec]:
    found = list(clauses(codec.name, condition))
    if isinstance(condition, str) and all(_is_label(codec, part) for part in condition.split("|")):
        found = list(clauses(codec.name, condition.split("|")))
    shares, codec = narrowed(codec, found, partial(_number_of, codec))
    if not shares.any():
        raise InvalidValueError(f"{codec.name!r} is never {condition!r}; it is {codec.summary()}")
    return shares, codec


def _number_of(codec: Codec, value: Any) -> float:
    if isinstance(codec, Labels) and codec.is_text:
        return _encode_one(codec, value)[1]
    column = _as_column(value)
    with suppress(PgmbmError):
        (number,) = codec.numbers(column) if isinstance(codec, Ordered) else column.numbers()
        if np.isfinite(number):
            return float(number)
    raise InvalidValueError(f"{codec.name!r} cannot be {value!r}; it is {codec.summary()}")


def _encode_one(codec: Codec, value: Any) -> tuple[Column, float, float]:
    state = log_share = math.nan
    if np.ndim(value) == 0:
        column = _as_column(value)
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                state, log_share = (float(np.ravel(part)[0]) for part in codec.encode(column))
        except PgmbmError:
            raise InvalidValueError(f"{codec.name!r} takes a number, not {value!r}") from None
    if not math.isnan(state):
        return column, state, log_share
    if np.ndim(value) == 0 and not as_text(value):
        raise InvalidValueError(f"{codec.name!r} has no value; leave out what is not known")
    if isinstance(codec, Labels) and codec.is_text:
        raise InvalidValueError(f"{codec.name!r}: {unknown('label', value, codec.labels)}")
    verb = "is one of" if isinstance(codec, Labels) else "is"
    raise InvalidValueError(f"{codec.name!r} cannot be {value!r}; it {verb} {codec.summary()}")


def load_evidence(path: FilePath, model: Model) -> dict[Label, Any]:
    """Read the values at which a query is to hold some units.

    Parameters
    ----------
    path : str or path
        A JSON object of labels and values, or a UAI evidence file. A model of a table's columns
        takes only JSON, in the table's own labels and scales.
    model : Model
        Each label and value is checked against it.

    Returns
    -------
    dict
        {label: value}, as the `evidence` of any query.

    Examples
    --------
    >>> import pathlib, tempfile, pgmbm
    >>> model = pgmbm.from_columns({"smoker": ["yes", "no", "no"], "cough": [1, 0, 1]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "evidence.json")
    ...     _ = path.write_text('{"smoker": "yes"}')
    ...     pgmbm.load_evidence(path, model)
    {'smoker': 'yes'}
    """
    text = read_text(path)
    if plain_suffix(path) == ".json" and not text.strip():
        raise FileError(f"{path} is empty; for no evidence, write {{}}")
    if plain_suffix(path) != ".json" and not re.search(r"(?m)^\s*\{", text):
        if model.encoding is not None:
            raise FileError(f'{path}: a model of columns takes JSON, as in {{"smoker": "yes"}}')
        return dict(read_evidence(path, model))
    try:
        named = from_json(text)
        if not isinstance(named, dict):
            raise ValueError('expected labels and their values, as in {"a": 1}')
        found = {label_for(model.units, name): value for name, value in named.items()}
        evidence_arrays(model.units, encode_evidence(model, found).values)
    except JSONDecodeError as error:
        raise FileError(
            f"{path}, line {error.lineno}: not valid JSON at {text[error.pos :][:20]!r} "
            f"({error.msg.lower()}). JSON has double quotes, and no comments, code fences or "
            f'trailing commas, as in {{"smoker": "yes", "age": 40}}'
        ) from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: {error}") from None
    return found


def label_for(units: Units, text: str) -> Label:
    """The label that this text spells: itself, or else the integer or tuple that it is in JSON."""
    for spelling in (text, composed(text)):
        if spelling in units:
            return spelling
    try:
        return as_label(from_json(text))
    except ValueError:
        return text
