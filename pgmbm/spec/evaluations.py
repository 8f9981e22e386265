"""What a spec's `evaluate` entries measure."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from pgmbm.infer.estimate import Estimate
from pgmbm.io.data_file import Table
from pgmbm.ir.data import observed_rows
from pgmbm.ir.topology import topology_statistics
from pgmbm.ir.units import Role
from pgmbm.program import Program
from pgmbm.spec import schema

Metrics: TypeAlias = dict[str, Any]

_HOW = {"method", "temperature", "chains", "sweeps", "target_error"}


def metric_name(entry: schema.Evaluation) -> str:
    if entry.name:
        return entry.name
    if isinstance(entry, schema.LogLikelihood):
        return f"{entry.on}_log_likelihood" + "_raise" * (entry.method == "raise")
    if isinstance(entry, schema.Accuracy):
        return f"{entry.on}_accuracy"
    return "log_z" if isinstance(entry, schema.LogPartition) else "topology"


def _log_likelihood(
    program: Program, entry: schema.LogLikelihood, table: Table, seed: int
) -> Metrics:
    table = replace(table, values=table.values[: entry.rows])
    found = program.log_likelihood(table, rng=seed, **entry.model_dump(include=_HOW))
    name = metric_name(entry)
    shared = {
        key: found.diagnostics[key]
        for key in ("log_z", "log_z_stderr", "ess")
        if key in found.diagnostics
    }
    metrics = _described(name, found)
    if "row_stderr" in found.diagnostics:
        metrics[f"{name}_row_stderr"] = found.diagnostics["row_stderr"]
    return metrics if entry.name else metrics | shared


def _log_z(program: Program, entry: schema.LogPartition, _: None, seed: int) -> Metrics:
    found = program.log_partition(rng=seed, **entry.model_dump(include=_HOW))
    return _described(metric_name(entry), found)


def _described(name: str, found: Estimate[float]) -> Metrics:
    metrics = {name: found.value, f"{name}_stderr": found.stderr, f"{name}_exact": found.exact}
    return metrics | ({f"{name}_warnings": list(found.warnings)} if found.warnings else {})


def _accuracy(program: Program, entry: schema.Accuracy, table: Table, seed: int) -> Metrics:
    units = program.model.units
    rows, is_input = observed_rows(units, table), units.role[units.observed] == Role.INPUT
    is_right = program.predict(rows[:, is_input], rng=seed) == rows[:, ~is_input]
    return {metric_name(entry): float(is_right.all(axis=1).mean())}


def _topology(program: Program, entry: schema.Topology, _: None, seed: int) -> Metrics:
    found = topology_statistics(program.model, seed)
    names = ("exponent", "mean_path", "mean_path_exact", "clustering", "clustering_exact")
    return {f"{metric_name(entry)}_{name}": getattr(found, name) for name in names}


MEASURES: dict[type, Callable[[Program, Any, Any, int], Metrics]] = {
    schema.LogLikelihood: _log_likelihood,
    schema.LogPartition: _log_z,
    schema.Accuracy: _accuracy,
    schema.Topology: _topology,
}
