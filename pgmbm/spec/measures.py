"""The evaluations that need no log Z: accuracy, reconstruction, imputation and topology."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from pgmbm.io.tables.data_file import Table
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import observed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.topology import topology_statistics
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Role, Units, as_label
from pgmbm.program import Program
from pgmbm.spec import schema

Metrics: TypeAlias = dict[str, Any]

_EARTH_RADIUS_KM = 6371.0


def check_measure(model: Model, entry: schema.Evaluation) -> None:
    """Refuse what could not be measured on this model, however it were trained."""
    if isinstance(entry, schema.Accuracy) and not len(model.units.inputs):
        raise InvalidValueError("accuracy needs units whose role is input")
    if isinstance(entry, schema.Reconstruction):
        _require_unscaled(model, _numeric_columns(model.units, model.units.select("visible")))
    if isinstance(entry, schema.Imputation):
        _require_unscaled(model, _imputed_columns(model.units, entry))


def _require_unscaled(model: Model, columns: Array) -> None:
    """Errors are measured on the units' values, which must then be the data's own."""
    codecs = model.encoding.codecs_of(model.units) if model.encoding else []
    for codec in (codecs[column] for column in columns if codecs):
        if codec.type not in ("binary", "spin"):
            raise InvalidValueError(
                f"the column {codec.name!r} is rescaled by its encoding; to measure this, "
                f"declare gaussian units and set train.standardize"
            )


def _accuracy(program: Program, entry: schema.Accuracy, table: Table, seed: int) -> Metrics:
    units = program.model.units
    rows, is_input = observed_rows(units, table), units.role[units.observed] == Role.INPUT
    is_right = program.predict(rows[:, is_input], rng=seed) == rows[:, ~is_input]
    return {entry.metric: float(is_right.all(axis=1).mean())}


def _numeric_columns(units: Units, chosen: Array) -> Array:
    """The data's columns for these units, which must be visible and have an order."""
    for unit in chosen[units.role[chosen] != Role.VISIBLE][:1]:
        raise InvalidValueError(f"{units.label(unit)!r} is not a visible unit")
    for unit in chosen[units.kind[chosen] == Kind.CATEGORICAL][:1]:
        raise InvalidValueError(
            f"{units.label(unit)!r} is categorical, and its states have no distance between them"
        )
    return np.searchsorted(units.observed, chosen)


def _reconstruction(
    program: Program, entry: schema.Reconstruction, table: Table, seed: int
) -> Metrics:
    units = program.model.units
    rows, columns = observed_rows(units, table), _numeric_columns(units, units.select("visible"))
    truth, found = rows[:, columns].astype(float), program.reconstruct(rows, rng=seed)[:, columns]
    if entry.standardize:
        mean, deviation = truth.mean(axis=0), truth.std(axis=0)
        deviation[np.ptp(truth, axis=0) == 0] = 1
        truth, found = (truth - mean) / deviation, (found - mean) / deviation
    return _agreement(entry.metric, truth, found)


def _agreement(name: str, truth: Array, found: Array) -> Metrics:
    """Over all values at once. A constant has no correlation."""
    from scipy.stats import pearsonr

    correlation = p_value = None
    if np.ptp(truth) > 0 and np.ptp(found) > 1e-9 * np.abs(found).max():
        correlation, p_value = map(float, pearsonr(truth.ravel(), found.ravel()))
    rmse = float(np.sqrt(np.mean((truth - found) ** 2)))
    return {f"{name}_rmse": rmse, f"{name}_pcc": correlation, f"{name}_p_value": p_value}


def _imputed_columns(units: Units, entry: schema.Imputation) -> Array:
    chosen = np.concatenate([units.select(as_label(name)) for name in entry.units])
    if len(np.unique(chosen)) < len(chosen):
        raise InvalidValueError("units names a unit twice")
    if entry.great_circle and len(chosen) != 2:
        raise InvalidValueError(
            f"great_circle needs two units, latitude and then longitude, not {len(chosen)}"
        )
    return _numeric_columns(units, chosen)


def _imputation(program: Program, entry: schema.Imputation, table: Table, seed: int) -> Metrics:
    units, name = program.model.units, entry.metric
    rows, columns = observed_rows(units, table, missing=True), _imputed_columns(units, entry)
    rows = rows[~np.isnan(rows[:, columns]).any(axis=1)].astype(float)
    if not len(rows):
        raise InvalidValueError(f"no row of data.{entry.on} has values for all of these units")
    truth, rows[:, columns] = rows[:, columns], np.nan
    if entry.great_circle and (largest := np.abs(truth[:, 0]).max()) > 90:
        raise InvalidValueError(f"a latitude is {largest:g} degrees from 0; name latitude first")
    found = program.impute(rows, how="mean", rng=seed, **entry.keywords())[:, columns]
    if entry.great_circle:
        return {f"{name}_km": float(great_circle_km(truth, found).mean())}
    return _agreement(name, truth, found)


def great_circle_km(first: Array, second: Array) -> Array:
    """The haversine formula, between rows of (latitude, longitude) in degrees."""
    first, second = np.radians(first), np.radians(second)
    north, east = np.sin((first - second).T / 2) ** 2
    haversine = north + np.cos(first[:, 0]) * np.cos(second[:, 0]) * east
    return 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(haversine.clip(0, 1)))


def _topology(program: Program, entry: schema.Topology, _: None, seed: int) -> Metrics:
    found, units = topology_statistics(program.model, rng=seed), program.model.units
    names = ("exponent", "mean_path", "mean_path_exact", "clustering", "clustering_exact")
    metrics = {name: getattr(found, name) for name in names}
    if found.n_edges and len(units.hidden):
        metrics["savings"] = len(units.observed) * len(units.hidden) / found.n_edges
    return {f"{entry.metric}_{name}": value for name, value in metrics.items()}


MEASURES: dict[type, Callable[[Program, Any, Any, int], Metrics]] = {
    schema.Accuracy: _accuracy,
    schema.Reconstruction: _reconstruction,
    schema.Imputation: _imputation,
    schema.Topology: _topology,
}
