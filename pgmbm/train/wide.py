"""Training a model whose visible units are mostly isolated: only its core needs any steps."""

from typing import Any

import numpy as np

from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import CollapseError
from pgmbm.ir.isolated import isolated
from pgmbm.ir.model import Model
from pgmbm.ir.rows import Rows
from pgmbm.train.fit import train
from pgmbm.train.history import History
from pgmbm.train.options import Training
from pgmbm.train.preparation import weighted_rows


def train_core(
    model: Model, data: Any, options: Training, runtime: Runtime, rng: Any, **keywords: Any
) -> tuple[Model, History]:
    """As `train`. A method that was asked for by name moves every parameter in its own way."""
    needs_all = options.parts or options.rewire or options.bias_bound or options.epochs == 0
    if options.method != "auto" or needs_all or (alone := isolated(model)) is None:
        return train(model, data, options, runtime, rng, **keywords)
    rows = streamed_rows(model.units, data, fractions=True, missing=True)
    fitted = alone.fitted(*weighted_rows(rows, keywords.get("sample_weight")))

    def log_factors(name: str, rows: Rows) -> dict[str, Array]:
        """So that the history's scores are those of whole rows."""
        given, own = keywords.get(name), fitted.log_weights(rows) - fitted.log_z
        return {name: own if given is None else np.add(given, own)}

    keywords |= log_factors("log_factors", rows)
    if keywords.get("valid") is not None:
        valid = streamed_rows(model.units, keywords["valid"], missing=True)
        keywords |= log_factors("valid_log_factors", valid) | {"valid": fitted.core_rows(valid)}
    try:
        core, history = train(
            fitted.core, fitted.core_rows(rows), options, runtime, rng, **keywords
        )
    except CollapseError as error:
        error.best, error.last = fitted.joined(error.best), fitted.joined(error.last)
        raise
    return fitted.joined(core), history
