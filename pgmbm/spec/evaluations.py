"""Carrying out a spec's `evaluate` entries. Those that rest on log Z share it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from pgmbm.infer.estimate import Estimate
from pgmbm.infer.likelihood import mean_of
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.isolated import isolated
from pgmbm.ir.model import Model
from pgmbm.ir.moments import slot_rates
from pgmbm.ir.rows import count_missing, row_chunks
from pgmbm.ir.units import Role, Units
from pgmbm.program import Program
from pgmbm.spec import schema
from pgmbm.spec.data import Rows
from pgmbm.spec.measures import MEASURES, Metrics, check_measure, imputation
from pgmbm.spec.parse import Parsed
from pgmbm.tables.matrices import Table, log_factor_of, stacked_rows, take_rows
from pgmbm.train.preparation import weighted_rows

_LOG_Z = ("log_z", "log_z_stderr", "log_z_lower", "log_z_upper")


def check_evaluations(parsed: Parsed, model: Model) -> None:
    """Find what cannot be measured before the model is trained."""
    names: set[str] = set()
    for number, entry in enumerate(map(schema.chosen, parsed.spec.evaluate)):
        name = entry.metric
        given = {name, f"{name}_raise"} if getattr(entry, "raise_rows", None) else {name}
        with parsed.at("evaluate", number):
            if taken := given & names:
                raise InvalidValueError(
                    f"an earlier entry gives {min(taken)} too; give this one a name"
                )
            if isinstance(entry, schema.IndependentLogLikelihood) and not parsed.spec.data.train:
                raise InvalidValueError("independent_log_likelihood learns from data.train")
            if getattr(entry, "loss", None) and not parsed.spec.data.train:
                raise InvalidValueError("loss chooses among the values in data.train")
            check_measure(model, entry)
        names |= given


def evaluate(
    parsed: Parsed, program: Program, scored: Mapping[str, Table], seed: int, train: Rows | None
) -> tuple[Metrics, Estimate[Any] | None]:
    """The metrics, and the estimate whose AIS weights the report shows, if there is one.

    Every entry has the same seed, so those with the same effort agree on log Z.
    """
    entries = [schema.chosen(step) for step in parsed.spec.evaluate]
    metrics: Metrics = {}
    log_probs: dict[int, Estimate[Array]] = {}
    baselines: dict[int, Array] = {}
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
                baselines[number] = independent_log_probs(program.model, train, scored[entry.on])
                found = {entry.metric: float(baselines[number].mean())}
            elif isinstance(entry, schema.LogPartition):
                sums.append(program.log_partition(rng=seed, **entry.keywords()))
                found = _described(entry.metric, sums[-1])
            elif isinstance(entry, schema.Imputation):
                known = train.table if train else None
                found = imputation(program, entry, scored[entry.on], seed, known)
            else:
                found = MEASURES[type(entry)](program, entry, table, seed)
        # The log Z behind a likelihood gives way to one that was asked for.
        asked = set(_LOG_Z) & set(metrics) if "log_z_exact" in metrics else ()
        metrics = metrics | found | {name: metrics[name] for name in asked}
    metrics |= _gains(entries, log_probs, baselines)
    sums += log_probs.values()
    return metrics, next((each for each in sums if each.log_weights is not None), None)


def _gains(
    entries: list[Any], log_probs: Mapping[int, Estimate[Array]], baselines: Mapping[int, Array]
) -> Metrics:
    """The gain over each baseline on the same rows, and a warning if it is a loss."""
    found: Metrics = {}
    for first, second in product(baselines, log_probs):
        baseline, own = entries[first], entries[second]
        if own.on != baseline.on or own.max_rows is not None:
            continue
        gains, name = log_probs[second].value - baselines[first], f"{own.metric}_gain"
        found[name] = float(gains.mean())
        if len(gains) > 1 and np.isfinite(gains).all():
            # Both scores rise and fall together from row to row, so the gain is surer than either.
            by_rows = gains.std(ddof=1) / np.sqrt(len(gains))
            found[f"{name}_stderr"] = float(np.hypot(by_rows, mean_of(log_probs[second]).stderr))
        if (gap := -found[name]) > 5e-4:
            message = (
                f"on the {own.on} rows the model is {gap:.3f} nats worse than independent columns; "
                f"the columns may be unrelated, the rows too few, or the training too short"
            )
            warn(message)
            found[f"{baseline.metric}_warnings"] = [message]
    return found


def _first_rows(table: Table, count: int | None) -> Table:
    return take_rows(table, slice(count))


def _log_probs(
    program: Program, entries: list[Any], first: int, scored: Mapping[str, Table], seed: int
) -> dict[int, Estimate[Array]]:
    """Score one entry's rows with those of the later ones like it, so that log Z is found once."""
    how, table = (
        entries[first].keywords(),
        _first_rows(scored[entries[first].on], entries[first].max_rows),
    )
    parts = {first: table}
    for number, entry in list(enumerate(entries))[first + 1 :]:
        if isinstance(entry, schema.LogLikelihood) and entry.keywords() == how:
            other = _first_rows(scored[entry.on], entry.max_rows)
            are_dense = all(isinstance(each.values, np.ndarray) for each in (table, other))
            if are_dense and other.columns == table.columns and not entry.is_raise:
                parts[number] = other
    if len(parts) > 1:
        table = stacked_rows(list(parts.values()))
    found = program.log_prob(table, rng=seed, **how)
    ends = np.cumsum([0, *map(len, parts.values())])
    return {number: _part(found, slice(*ends[i : i + 2])) for i, number in enumerate(parts)}


def _part(rows: Estimate[Array], which: slice) -> Estimate[Array]:
    part = replace(rows, value=rows.value[which], stderr=rows.stderr[which])
    return part.within(*(b if b is None else b[which] for b in (rows.lower, rows.upper)))


def _likelihood_metrics(entry: schema.LogLikelihood, rows: Estimate[Array]) -> Metrics:
    found, name = mean_of(rows), entry.metric
    metrics = _described(name, found)
    if "row_stderr" in found.diagnostics:
        metrics[f"{name}_row_stderr"] = found.diagnostics["row_stderr"]
    shared = [] if entry.name else [*_LOG_Z, "ess"]
    return metrics | {key: found.diagnostics[key] for key in shared if key in found.diagnostics}


def _raise_check(
    program: Program, entry: schema.LogLikelihood, table: Table, rows: Estimate[Array], seed: int
) -> Metrics:
    forward = _part(rows, slice(entry.raise_rows))
    # The chains and the target are those of one sum, log Z, and RAISE has a sum for each row.
    how = entry.model_dump(include={"temperature", "sweeps"})
    table = _first_rows(table, len(forward.value))
    upper, lower = mean_of(forward), program.log_likelihood(table, method="raise", rng=seed, **how)
    name = f"{entry.metric}_raise"
    return _described(name, lower) | {
        f"{name}_gap": upper.value - lower.value,
        f"{name}_gap_stderr": float(np.hypot(upper.stderr, lower.stderr)),
    }


def _described(name: str, found: Estimate[float]) -> Metrics:
    metrics = {name: found.value, f"{name}_stderr": found.stderr, f"{name}_exact": found.exact}
    if found.lower is not None and found.upper is not None:
        metrics |= {f"{name}_lower": found.lower, f"{name}_upper": found.upper}
    return metrics | ({f"{name}_warnings": list(found.warnings)} if found.warnings else {})


def independent_log_probs(model: Model, train: Rows, scored: Table) -> Array:
    """The baseline that a model should beat: `log_prob` with every column on its own."""
    learnt, rows = (
        streamed_rows(model.units, table, fractions=True, missing=True)
        for table in (train.table, scored)
    )
    learnt, weights = weighted_rows(learnt, train.weights)
    if (alone := isolated(model)) is None:
        return _independent(model.units, learnt, weights, rows) + log_factor_of(scored)
    # These get the rates that training gives them, so that better smoothing shows as no gain.
    alone = alone.fitted(learnt, weights)
    core = _independent(alone.core.units, alone.core_rows(learnt), weights, alone.core_rows(rows))
    return core + alone.log_weights(rows) - alone.log_z + log_factor_of(scored)


def _independent(units: Units, learnt: Any, weights: Array, rows: Any) -> Array:
    columns = units.take(units.observed)
    counts = len(learnt) - count_missing(learnt)
    rates = np.nan_to_num(slot_rates(columns, learnt, weights))
    fields, precisions = np.zeros((2, columns.n_slots))
    log_sums = np.zeros(len(columns))
    for kind, members, slots in columns.batches(np.flatnonzero(columns.role == Role.VISIBLE)):
        mean, variance = np.split(rates[slots], 2, axis=2)
        precision = np.zeros_like(mean)
        if kind.is_real:
            precision = 1 / np.where(variance > 0, variance, 1)
        else:
            # One more row, spread over all states, leaves room for a state that was not seen.
            count = counts[members, None, None]
            mean = (count * mean + kind.mean(precision, precision)) / (count + 1)
        field = kind.field_for(mean, precision)
        fields[slots], precisions[slots] = field[..., 0], precision[..., 0]
        log_sums[members] = kind.log_normaliser(field, precision)[:, 0]
    found = np.empty(len(rows))
    for some in row_chunks(len(rows), columns.n_slots):
        cells = np.asarray(rows[some], float)
        values = np.nan_to_num(columns.slot_values(cells))
        found[some] = values @ fields - values**2 @ precisions / 2 - ~np.isnan(cells) @ log_sums
    return found
