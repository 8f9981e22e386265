"""The history of training on encoded or standardised rows, in the scale of the user's data."""

from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.io.encoding.rows import Encoded, log_factor_of
from pgmbm.train.history import History


def in_own_scale(history: History, rows: Any, sample_weight: Any, valid: Any) -> History:
    """With the likelihoods of the table's own cells, as `log_likelihood` gives them."""
    if not isinstance(rows, Encoded):
        return history
    gain = float(np.average(rows.log_factor, weights=sample_weight))
    return raised(history, gain, float(log_factor_of(valid).mean()))


def raised(history: History, gain: float, valid_gain: float) -> History:
    """With these added to the log-likelihoods of the training and the validation rows."""
    epochs = (
        replace(
            epoch,
            log_likelihood=_plus(epoch.log_likelihood, gain),
            valid_log_likelihood=_plus(epoch.valid_log_likelihood, valid_gain),
        )
        for epoch in history.epochs
    )
    return replace(history, epochs=tuple(epochs))


def _plus(value: float | None, gain: float) -> float | None:
    return None if value is None else value + gain
