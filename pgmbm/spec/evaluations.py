"""What a spec's `evaluate` entries measure."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from pgmbm.infer.estimate import Estimate
from pgmbm.infer.likelihood import mean_of
from pgmbm.io.encoding.rows import stacked_rows, take_rows
from pgmbm.io.tables.data_file import Table
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import observed_rows
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.ir.topology import topology_statistics
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import Role, Units, as_label
from pgmbm.program import Program
from pgmbm.spec import schema
from pgmbm.spec.baseline import independent_log_likelihood
from pgmbm.spec.parse import Parsed
from pgmbm.spec.sources import Rows

Metrics: TypeAlias = dict[str, Any]

_HOW = {"method", "temperature", "chains", "sweeps", "burn_in", "target_error"}
_EARTH_RADIUS_KM = 6371.0


def metric_name(entry: schema.Evaluation) -> str:
    if entry.name:
        return entry.name
    name = next(name for name, kind in schema.EVALUATIONS.items() if isinstance(entry, kind))
    name = f"{entry.on}_{name}" if hasattr(entry, "on") else name
    return name + "_raise" * (getattr(entry, "method", None) == "raise")


def check_evaluations(parsed: Parsed, model: Model) -> None:
    """Find what cannot be measured before the model is trained."""
    names: set[str] = set()
    for number, entry in enumerate(map(schema.chosen, parsed.spec.evaluate)):
        name = metric_name(entry)
        given = {name, f"{name}_raise"} if getattr(entry, "raise_rows", None) else {name}
        with parsed.at("evaluate", number):
            if taken := given & names:
                raise InvalidValueError(
                    f"an earlier entry gives {min(taken)} too; give this one a name"
                )
            if isinstance(entry, schema.Accuracy) and not len(model.units.inputs):
                raise InvalidValueError("accuracy needs units whose role is input")
            if isinstance(entry, schema.IndependentLogLikelihood) and not parsed.spec.data.train:
                raise InvalidValueError("independent_log_likelihood learns from data.train")
            if isinstance(entry, schema.Reconstruction):
                _require_unscaled(
                    model, _numeric_columns(model.units, model.units.select("visible"))
                )
            if isinstance(entry, schema.Imputation):
                _require_unscaled(model, _imputed_columns(model.units, entry))
        names |= given


def _require_unscaled(model: Model, columns: Array) -> None:
    """Errors are measured on the units' values, which must then be the data's own."""
    codecs = model.encoding.codecs_of(model.units) if model.encoding else []
    for codec in (codecs[column] for column in columns if codecs):
        if codec.type not in ("binary", "spin"):
            raise InvalidValueError(
                f"the column {codec.name!r} is rescaled by its encoding; to measure this, "
                f"declare gaussian units and set train.standardize"
            )


def evaluate(
    parsed: Parsed, program: Program, scored: Mapping[str, Table], seed: int, train: Rows | None
) -> tuple[Metrics, Estimate[Any] | None]:
    """The metrics, and the estimate whose AIS weights the report shows, if there is one.

    Every entry has the same seed, so those with the same effort agree on log Z.
    """
    entries = [schema.chosen(step) for step in parsed.spec.evaluate]
    metrics: Metrics = {}
    log_probs: dict[int, Estimate[Array]] = {}
    sums: list[Estimate[Any]] = []
    for number, entry in enumerate(entries):
        table = scored.get(getattr(entry, "on", ""))
        with parsed.at("evaluate", number):
            if isinstance(entry, schema.LogLikelihood):
                if number not in log_probs:
                    log_probs |= _log_probs(program, entries, number, scored, seed)
                found = _likelihood_metrics(entry, log_probs[number])
                if entry.raise_rows:
                    found |= _raise_check(program, entry, scored[entry.on], log_probs[number], seed)
            elif isinstance(entry, schema.IndependentLogLikelihood):
                assert train is not None
                baseline = independent_log_likelihood(program.model.units, train, scored[entry.on])
                found = {metric_name(entry): baseline}
            elif isinstance(entry, schema.LogPartition):
                sums.append(program.log_partition(rng=seed, **_how(entry)))
                found = _described(metric_name(entry), sums[-1])
            else:
                found = MEASURES[type(entry)](program, entry, table, seed)
        # The log Z behind a likelihood gives way to one that was asked for.
        asked = ("log_z", "log_z_stderr") if "log_z_exact" in metrics else ()
        metrics = metrics | found | {name: metrics[name] for name in asked}
    metrics |= _shortfalls(entries, metrics)
    sums += log_probs.values()
    return metrics, next((each for each in sums if each.log_weights is not None), None)


def _shortfalls(entries: list[Any], metrics: Metrics) -> Metrics:
    """A warning for each baseline that beats the model on the same rows."""
    found = {}
    for baseline, own in product(entries, entries):
        is_pair = isinstance(baseline, schema.IndependentLogLikelihood) and (
            isinstance(own, schema.LogLikelihood) and own.on == baseline.on and own.rows is None
        )
        if is_pair and (gap := metrics[metric_name(baseline)] - metrics[metric_name(own)]) > 5e-4:
            complaint = (
                f"on the {own.on} rows the model is {gap:.3f} nats worse than independent columns; "
                f"the columns may be unrelated, the rows too few, or the training too short"
            )
            warn(complaint)
            found[f"{metric_name(baseline)}_warnings"] = [complaint]
    return found


def _how(entry: schema.Evaluation) -> dict[str, Any]:
    return entry.model_dump(include=_HOW, exclude_none=True)


def _first_rows(table: Table, count: int | None) -> Table:
    return take_rows(table, slice(count))


def _log_probs(
    program: Program, entries: list[Any], first: int, scored: Mapping[str, Table], seed: int
) -> dict[int, Estimate[Array]]:
    """Score one entry's rows with those of the later ones like it, so that log Z is found once."""
    how, table = _how(entries[first]), _first_rows(scored[entries[first].on], entries[first].rows)
    parts = {first: table}
    for number, entry in list(enumerate(entries))[first + 1 :]:
        if isinstance(entry, schema.LogLikelihood) and _how(entry) == how:
            other = _first_rows(scored[entry.on], entry.rows)
            are_dense = all(isinstance(each.values, np.ndarray) for each in (table, other))
            if are_dense and other.columns == table.columns and entry.method != "raise":
                parts[number] = other
    if len(parts) > 1:
        table = stacked_rows(list(parts.values()))
    found = program.log_prob(table, rng=seed, **how)
    ends = np.cumsum([0, *map(len, parts.values())])
    return {number: _part(found, slice(*ends[i : i + 2])) for i, number in enumerate(parts)}


def _part(rows: Estimate[Array], which: slice) -> Estimate[Array]:
    return replace(rows, value=rows.value[which], stderr=rows.stderr[which])


def _likelihood_metrics(entry: schema.LogLikelihood, rows: Estimate[Array]) -> Metrics:
    found, name = mean_of(rows), metric_name(entry)
    metrics = _described(name, found)
    if "row_stderr" in found.diagnostics:
        metrics[f"{name}_row_stderr"] = found.diagnostics["row_stderr"]
    shared = [] if entry.name else ["log_z", "log_z_stderr", "ess"]
    return metrics | {key: found.diagnostics[key] for key in shared if key in found.diagnostics}


def _raise_check(
    program: Program, entry: schema.LogLikelihood, table: Table, rows: Estimate[Array], seed: int
) -> Metrics:
    forward = _part(rows, slice(entry.raise_rows))
    # The chains and the target are those of one sum, log Z, and RAISE has a sum for each row.
    how = entry.model_dump(include={"temperature", "sweeps"})
    table = _first_rows(table, len(forward.value))
    upper, lower = mean_of(forward), program.log_likelihood(table, method="raise", rng=seed, **how)
    name = f"{metric_name(entry)}_raise"
    return _described(name, lower) | {
        f"{name}_gap": upper.value - lower.value,
        f"{name}_gap_stderr": float(np.hypot(upper.stderr, lower.stderr)),
    }


def _described(name: str, found: Estimate[float]) -> Metrics:
    metrics = {name: found.value, f"{name}_stderr": found.stderr, f"{name}_exact": found.exact}
    return metrics | ({f"{name}_warnings": list(found.warnings)} if found.warnings else {})


def _accuracy(program: Program, entry: schema.Accuracy, table: Table, seed: int) -> Metrics:
    units = program.model.units
    rows, is_input = observed_rows(units, table), units.role[units.observed] == Role.INPUT
    is_right = program.predict(rows[:, is_input], rng=seed) == rows[:, ~is_input]
    return {metric_name(entry): float(is_right.all(axis=1).mean())}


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
    return _agreement(metric_name(entry), truth, found)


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
    units, name = program.model.units, metric_name(entry)
    rows, columns = observed_rows(units, table, missing=True), _imputed_columns(units, entry)
    rows = rows[~np.isnan(rows[:, columns]).any(axis=1)].astype(float)
    if not len(rows):
        raise InvalidValueError(f"no row of data.{entry.on} has values for all of these units")
    truth, rows[:, columns] = rows[:, columns], np.nan
    if entry.great_circle and (largest := np.abs(truth[:, 0]).max()) > 90:
        raise InvalidValueError(f"a latitude is {largest:g} degrees from 0; name latitude first")
    found = program.impute(rows, how="mean", rng=seed, **_how(entry))[:, columns]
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
    return {f"{metric_name(entry)}_{name}": value for name, value in metrics.items()}


MEASURES: dict[type, Callable[[Program, Any, Any, int], Metrics]] = {
    schema.Accuracy: _accuracy,
    schema.Reconstruction: _reconstruction,
    schema.Imputation: _imputation,
    schema.Topology: _topology,
}
