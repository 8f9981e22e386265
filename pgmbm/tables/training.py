"""Passes and training on a user's table. Both see only the values of units."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Seed
from pgmbm.ir.containers import as_frame
from pgmbm.ir.model import Model
from pgmbm.passes.registry import run_passes
from pgmbm.tables.encoding.rows import Encoded, named_after, unit_rows, values_of
from pgmbm.train.fitting import train
from pgmbm.train.history import History
from pgmbm.train.options import Training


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
    trained, history = train(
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
    # A model out of a checkpoint has its encoding only as stored data, and may lack the names.
    notes = replace(trained.notes, encoding=model.encoding)
    units = replace(trained.units, groups=model.units.groups)
    return replace(trained, units=units, notes=notes), history
