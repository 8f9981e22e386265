"""Model files: an .npz archive of arrays with a JSON header, and no pickle."""

import json
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from pgmbm.io.archives import open_archive
from pgmbm.io.documents import from_json
from pgmbm.io.files import read_bytes, replacing
from pgmbm.ir.arguments import Array
from pgmbm.ir.constraints import COLUMNS, NONE, Linear
from pgmbm.ir.errors import FileError, PgmbmError
from pgmbm.ir.expressions import as_weights, symbol_names
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, Notes, Stored
from pgmbm.ir.ties import Ties
from pgmbm.ir.units import Group, Units, as_label, checked_names
from pgmbm.ir.verify import verify

#: Only a model with constraints needs it. Others are written in format 1, for earlier releases.
FORMAT = 2

_UNIT_COLUMNS: dict[str, type] = {
    "kind": np.uint8,
    "role": np.uint8,
    "n_states": np.int64,
    "sigma": np.float64,
    "group": np.int64,
    "position": np.int64,
}
_TIE_COLUMNS: dict[str, type] = {
    "values": np.float64,
    "key": np.uint64,
    "weight": np.float64,
    "term": np.int64,
    "coefficient": np.float64,
}
_CONTENT_FAULTS = (PgmbmError, ValueError, TypeError, LookupError, OverflowError, MemoryError)


class _NotReadableError(Exception):
    """The file is sound, but is not for this reader."""


def save(model: Model, path: str | PathLike[str]) -> None:
    """Write the model to exactly this path, atomically. An invalid model is not written."""
    arrays = to_arrays(model)
    with replacing(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def to_arrays(model: Model) -> dict[str, Array]:
    """The members of a model's archive."""
    verify(model)
    units, notes = model.units, model.notes
    if notes.encoding is not None:
        notes.encoding.verify(units)
    arrays: dict[str, Array] = {
        f"units.{name}": np.asarray(getattr(units, name), dtype)
        for name, dtype in _UNIT_COLUMNS.items()
    }
    factors: list[dict[str, Any]] = []
    for number, group in enumerate(model.factor_groups):
        factors.append({"form": "products" if number < len(model.products) else "tables"})
        arrays[f"factors.{number}.index"] = np.asarray(group.index, np.int64)
        arrays[f"factors.{number}.frozen"] = group.frozen
        if group.weights.dtype == object:
            factors[-1] |= {"shape": group.weights.shape, "weights": _encode(group.weights)}
        else:
            arrays[f"factors.{number}.weights"] = np.asarray(group.weights, np.float64)
    if notes.base_rates is not None:
        arrays["base_rates"] = np.asarray(notes.base_rates, np.float64)
    if notes.modes is not None:
        arrays["modes"] = np.asarray(notes.modes, np.float64)
    if (ties := notes.ties) is not None:
        arrays |= {f"ties.{n}": np.asarray(getattr(ties, n), t) for n, t in _TIE_COLUMNS.items()}
    header = {
        "pgmbm": "model",
        "format": FORMAT if len(model.linear) else 1,
        "groups": [_encode_group(group) for group in units.groups],
        "columns": [group.columns for group in units.groups],
        "factors": factors,
        "offset": _encode_scalar(model.offset),
        "decimated_at": _encode_scalar(notes.decimated_at),
        "objective": notes.objective,
        "base_rates": notes.base_rates is not None,
        "modes": notes.modes is not None,
        "encoding": notes.encoding and notes.encoding.to_data(),
    }
    if ties is not None:
        terms = ties.terms and _encode(np.array(ties.terms, object))
        header["ties"] = {"names": ties.names, "terms": terms}
    if len(model.linear):
        header["constraints"] = list(model.linear.names)
        arrays |= {f"constraints.{name}": each for name, each in model.linear.columns.items()}
    if any(group.names for group in units.groups):
        header["state_names"] = [group.names for group in units.groups]
    text = json.dumps(header, default=lambda scalar: scalar.item())
    arrays["header"] = np.frombuffer(text.encode(), np.uint8)
    return arrays


def from_arrays(archive: Mapping[str, Any]) -> Model:
    return _read_model(_read_header(archive), archive)


def load(path: str | PathLike[str]) -> Model:
    """Read and verify a model file."""
    if (start := read_bytes(path, 2)) != b"PK":
        raise FileError(f"{path} is {'not a pgmbm model file' if start else 'empty'}")
    with open_archive(path) as archive:
        try:
            return from_arrays(archive)
        except _NotReadableError as error:
            raise FileError(f"{path} {error}") from None
        except FileError:
            raise
        except _CONTENT_FAULTS as error:
            raise FileError(f"{path} is damaged: {error}") from None


def _encode(weights: Array) -> Any:
    from pgmbm.ir.expressions import to_data

    return to_data(as_weights(weights).ravel().tolist())


def _decode(data: Any) -> Array:
    from pgmbm.ir.expressions import from_data

    return as_weights(from_data(data))


def _encode_scalar(value: Any) -> Any:
    if getattr(value, "free_symbols", None):
        return {"expression": _encode(np.array([value], object))}
    return None if value is None else float(value)


def _decode_scalar(data: Any) -> Any:
    return _decode(data["expression"]).item() if isinstance(data, dict) else float(data)


def _encode_group(group: Group) -> dict[str, Any]:
    name, labels, *_ = group
    if isinstance(labels, range):
        return {"name": name, "range": [labels.start, labels.stop, labels.step]}
    return {"name": name} if labels is None else {"name": name, "labels": list(labels)}


def _decode_group(data: dict[str, Any]) -> Group:
    name = data["name"]
    _require(isinstance(name, str), "a group's name is no string")
    if "range" in data:
        return Group(name, range(*data["range"]))
    return Group(name, tuple(map(as_label, data["labels"])) if "labels" in data else None)


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _array(archive: Mapping[str, Any], name: str, dtype: type, ndim: int | None) -> Array:
    _require(name in archive, f"{name} is missing")
    array = np.asarray(archive[name])
    fits = array.dtype.newbyteorder("=") == dtype and ndim in (None, array.ndim)
    _require(fits, f"{name} is {array.dtype} of shape {array.shape}")
    return array.astype(dtype, copy=False)


def _read_header(archive: Mapping[str, Any]) -> dict[str, Any]:
    try:
        header = from_json(_array(archive, "header", np.uint8, 1).tobytes().decode())
    except FileError:
        raise
    except ValueError:
        header = None
    if not isinstance(header, dict) or header.get("pgmbm") != "model":
        raise _NotReadableError("is an archive, but not a pgmbm model file")
    found = header.get("format")
    _require(type(found) is int and found >= 1, f"its format number is {found!r}")
    if header["format"] > FORMAT:
        raise _NotReadableError(
            f"has model format {found}, but this pgmbm reads up to format {FORMAT}; upgrade pgmbm"
        )
    return header


def _read_model(header: dict[str, Any], archive: Mapping[str, Any]) -> Model:
    units = _read_units(header, archive)
    products: dict[int, Factors] = {}
    tables: list[Factors] = []
    for number, entry in enumerate(header["factors"]):
        group = _read_factors(entry, archive, f"factors.{number}")
        if entry["form"] == "products":
            fits = group.weights.ndim == 1 and group.order > max(products, default=0)
            products[group.order] = group
        else:
            fits = entry["form"] == "tables" and group.weights.ndim == group.order + 1
            tables.append(group)
        _require(fits, f"factors.{number} has the wrong form or shape")
    offset = _decode_scalar(header["offset"])
    notes, linear = _read_notes(header, archive), _read_constraints(header, archive)
    model = Model(units, offset, products, tuple(tables), notes, linear)
    verify(model)
    rates = model.notes.base_rates
    _require(rates is None or rates.shape == (units.n_slots, 2), "base_rates has the wrong shape")
    modes = model.notes.modes
    _require(modes is None or len(modes) == units.n_slots, "modes has the wrong shape")
    return model


def _read_factors(entry: dict[str, Any], archive: Mapping[str, Any], name: str) -> Factors:
    index = _array(archive, f"{name}.index", np.int64, 2)
    frozen = _array(archive, f"{name}.frozen", np.bool_, 1)
    if "weights" in entry:
        weights = _decode(entry["weights"]).reshape(entry["shape"])
    else:
        weights = _array(archive, f"{name}.weights", np.float64, None)
    _require(len(index) == len(frozen) == len(weights), f"the arrays of {name} differ in length")
    return Factors(index, weights, frozen)


def _read_constraints(header: dict[str, Any], archive: Mapping[str, Any]) -> Linear:
    if header["format"] < 2:
        return NONE
    names = tuple(map(as_label, header["constraints"]))
    _require(len(set(names)) == len(names), "two constraints have the same name")
    return Linear(names, *(_array(archive, f"constraints.{n}", t, 1) for n, t in COLUMNS.items()))


def _read_notes(header: dict[str, Any], archive: Mapping[str, Any]) -> Notes:
    temperature, objective = header["decimated_at"], header["objective"]
    if objective is not None:
        name, scale, shift = objective
        objective = str(name), float(scale), float(shift)
    return Notes(
        decimated_at=None if temperature is None else _decode_scalar(temperature),
        base_rates=_array(archive, "base_rates", np.float64, 2) if header["base_rates"] else None,
        modes=_array(archive, "modes", np.float64, 2) if header.get("modes") else None,
        objective=objective,
        encoding=None if header.get("encoding") is None else Stored(header["encoding"]),
        ties=_read_ties(header["ties"], archive) if header.get("ties") else None,
    )


def _read_ties(entry: dict[str, Any], archive: Mapping[str, Any]) -> Ties:
    values, *columns = (_array(archive, f"ties.{n}", t, 1) for n, t in _TIE_COLUMNS.items())
    names, terms = tuple(map(str, entry["names"])), entry["terms"] and _decode(entry["terms"])
    ties = Ties(names, values, None if terms is None else tuple(terms), *columns)
    fits = len(values) == len(names) and len(set(map(len, columns))) == 1
    fits &= bool(np.isfinite(values).all() and np.isfinite(ties.coefficient).all())
    fits &= terms is None or (terms.dtype == object and set(symbol_names([terms])) <= set(names))
    _require(fits and ((ties.term >= 0) & (ties.term < ties.n_terms)).all(), "the ties do not fit")
    return ties


def _read_units(header: dict[str, Any], archive: Mapping[str, Any]) -> Units:
    columns = {
        name: _array(archive, f"units.{name}", dtype, 1) for name, dtype in _UNIT_COLUMNS.items()
    }
    _require(len(set(map(len, columns.values()))) == 1, "the units' arrays differ in length")
    groups = list(map(_decode_group, header["groups"]))
    for number, names in enumerate(header.get("columns", ())):
        if names is not None:
            _require(all(isinstance(name, str | None) for name in names), "a column has no name")
            _require(
                (columns["position"][columns["group"] == number] < len(names)).all(),
                "a unit has no column",
            )
            groups[number] = groups[number]._replace(columns=tuple(names))
    for number, called in enumerate(header.get("state_names", ())):
        own = called and tuple(each and checked_names(each, None) for each in called)
        groups[number] = groups[number]._replace(names=own)
    units = Units(**columns, groups=tuple(groups))
    sizes = np.array([2**62 if g.labels is None else len(g.labels) for g in units.groups], np.int64)
    _require(((units.group >= 0) & (units.group < len(sizes))).all(), "a unit has no group")
    is_labelled = (units.position >= 0) & (units.position < sizes[units.group])
    _require(is_labelled.all(), "a unit has no label")
    for index, each in units.named.items():
        _require(
            units.is_one_hot[index] and len(each) == units.n_states[index], "wrong state names"
        )
    _require(_labels_differ(units), "two units have the same label")
    return units


def _labels_differ(units: Units) -> bool:
    """Checked without spelling out lazy labels, unless groups of them could collide."""
    stems = [g.name if g.labels is None else type(g.labels) for g in units.groups]
    if tuple in stems or len(set(stems)) < len(stems):
        return len(set(units.labels)) == len(units)
    order = np.lexsort((units.position, units.group))
    return bool(((np.diff(units.group[order]) > 0) | (np.diff(units.position[order]) > 0)).all())
