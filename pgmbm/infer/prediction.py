"""Posterior means row by row, and from them features, reconstructions and predictions."""

from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.backends.interface import Update
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.missing import MaskedEngine, solved
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Sampler
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import as_streamed, check_values, streamed_rows, user_states
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.isolated import isolated
from pgmbm.ir.model import Model
from pgmbm.ir.rows import FEWER_ROWS, Rows, chunks, mapped, require_room, take
from pgmbm.ir.units import Role, Units


def transform(query: Query, data: Any) -> Array:
    units = query.model.units
    rows = streamed_rows(units, data, fractions=True, missing=True)
    if alone := isolated(query.model):
        return transform(replace(query, model=alone.core), alone.core_rows(rows))
    refuse_fractions_in_tables(query.model, units.observed, rows)
    return _slot_means(query, rows, units.hidden)


def reconstruct(query: Query, data: Any) -> Array:
    """The visible units' means, given the hidden units' posterior means.

    Visible units that share factors are updated colour by colour, from the row's own values.
    """
    units = query.model.units
    if units.is_one_hot[units.hidden].any():
        raise InvalidValueError("reconstruct cannot hold a categorical hidden unit at its mean")
    rows = streamed_rows(units, data, fractions=True)
    require_room("reconstruct", (len(rows), len(units)), 8, FEWER_ROWS)
    hidden = transform(query, rows)
    sampler = Sampler(query, np.flatnonzero(units.role != Role.VISIBLE), len(rows), 1)
    columns = units.take(units.observed)
    found = np.empty(rows.shape)
    for group in sampler.row_groups(len(rows), 1):
        count = len(hidden[group])
        states = np.empty((count, len(units)), np.float32)
        states[:, units.observed], states[:, units.hidden] = rows[group], hidden[group]
        chains = sampler.kernels.chains(count, query.rng)
        sampler.kernels.write(chains, np.arange(len(units)), states, np.arange(count))
        sampler.kernels.sweep(chains, sampler.weights, update=Update.MEAN)
        means = sampler.kernels.read(chains)[:, units.slots(units.observed)]
        found[group] = np.where(
            columns.is_one_hot, modes(columns, means), means[:, columns.first_slot]
        )
    return found


def predict_proba(query: Query, inputs: Any) -> Array:
    outputs, means = _output_means(query, inputs)
    if outputs.is_real.any():
        raise InvalidValueError("Gaussian outputs have no probabilities; predict gives their means")
    is_spin = outputs.is_spin[outputs.slot_unit]
    return np.where(is_spin, (1 + means) / 2, means).clip(0, 1)


def predict(query: Query, inputs: Any) -> Array:
    outputs, means = _output_means(query, inputs)
    return user_states(outputs, modes(outputs, means))


def _output_means(query: Query, inputs: Any) -> tuple[Units, Array]:
    units = query.model.units
    if not len(units.inputs):
        raise InvalidValueError(
            "prediction needs a model with units whose role is 'input', or a table's column to "
            "predict, as in predict(rows, 'price')"
        )
    rows = as_streamed(units.take(units.inputs), inputs, "input")
    check_values(units.take(units.inputs), rows, fractions=True)
    refuse_fractions_in_tables(query.model, units.inputs, rows)
    visible, is_input = (
        np.flatnonzero(units.role == Role.VISIBLE),
        units.role[units.observed] == Role.INPUT,
    )

    def with_blank_outputs(some: Array) -> Array:
        padded = np.full((len(some), len(is_input)), np.nan)
        padded[:, is_input] = some
        return padded

    return units.take(visible), _slot_means(query, mapped(rows, with_blank_outputs), visible)


def modes(units: Units, means: Array) -> Array:
    """Each unit's likeliest value, given (rows, slots) means."""
    first = means[:, units.first_slot]
    found = np.select(
        [units.is_bit, units.is_spin],
        [first > 0.5, np.where(first > 0, 1, -1)],
        first,
    )
    for batch in units.batches(np.flatnonzero(units.is_one_hot)):
        found[:, batch.units] = means[:, batch.slots].argmax(axis=2)
    return found


def _slot_means(query: Query, rows: Rows, wanted: Array) -> Array:
    found = posterior_means(query, rows, wanted)
    warn_if_sampled(query, found)
    return np.ascontiguousarray(found.value[:, : query.model.units.width[wanted].sum()])


def warn_if_sampled(query: Query, found: Estimate[Array]) -> None:
    """A bare array cannot say that it is an estimate, so unless one was asked for, warn."""
    if not found.exact and query.is_auto:
        warn(
            f"exact means are past the budget, so these were sampled (largest standard error "
            f"{found.stderr.max(initial=0):.2g}); method={query.method.name!r} asks for that "
            f"without this warning"
        )
    found.announced()


def posterior_means(
    query: Query, rows: Rows, wanted: Array, *, skip_complete: bool = False
) -> Estimate[Array]:
    """For each row, the means of these units' slots, then the variances of their Gaussians."""
    units = query.model.units
    columns = _columns(units, wanted)

    def solve(engine: MaskedEngine, some: Array) -> Array:
        return np.hstack(engine.marginals(query.parameters, some))[:, columns]

    require_room("the result", (len(rows), len(columns)), 8, FEWER_ROWS)
    value, stderr = np.zeros((len(rows), len(columns))), np.zeros((len(rows), len(columns)))
    method, warnings = "exact", list[str]()
    for numbers, exactly in solved(query, rows, solve, skip_complete=skip_complete):
        if exactly is not None:
            value[numbers] = exactly
            continue
        found = query.method.means(query, units.observed, take(rows, numbers), wanted)
        value[numbers], stderr[numbers], method = found.value, found.stderr, found.method
        warnings += found.warnings
    return estimate(value, stderr, method, {}, warnings[:1])


def _columns(units: Units, wanted: Array) -> Array:
    """Among all slots followed by all modelled Gaussians."""
    variances = units.n_slots + np.flatnonzero(np.isin(units.gaussians, wanted))
    return np.append(units.slots(wanted), variances)


def refuse_fractions_in_tables(model: Model, clamped: Array, rows: Rows) -> None:
    """A product can take a unit's mean in place of its state, but a table must be looked up."""
    if not model.table_groups or rows.dtype.kind != "f":
        return
    tabled = np.concatenate([group.index.ravel() for group in model.table_groups])
    columns = np.flatnonzero(np.isin(clamped, tabled))
    for chunk in chunks(rows):
        values = chunk[:, columns]
        if len(faults := np.argwhere(values > np.floor(values))):
            row, column = faults[0]
            raise InvalidValueError(
                f"column {model.units.label(clamped[columns[column]])!r}: found "
                f"{values[row, column]:g}, but a unit of a table needs a state; binarize the data"
            )
