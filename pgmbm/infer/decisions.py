"""Bayes decisions: of some candidate values for a few units, the one of least expected loss."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pgmbm.infer.likelihood import log_weight
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of, warn
from pgmbm.ir.rows import Rows, row_chunks

_EARTH_RADIUS_KM = 6371.0


def great_circle_km(first: Array, second: Array) -> Array:
    """The haversine formula, between (..., 2) latitudes and longitudes in degrees."""
    if first.shape[-1] != 2:
        raise InvalidValueError(
            f"great_circle needs two columns, latitude and then longitude, not {first.shape[-1]}"
        )
    if (largest := np.abs(first[..., 0]).max()) > 90:
        raise InvalidValueError(f"a latitude is {largest:g} degrees from 0; name latitude first")
    first, second = np.radians(first), np.radians(second)
    north, east = np.moveaxis(np.sin((first - second) / 2) ** 2, -1, 0)
    haversine = north + np.cos(first[..., 0]) * np.cos(second[..., 0]) * east
    return 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(haversine.clip(0, 1)))


#: Each takes the true values and the guesses, as (..., columns).
LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "zero_one": lambda truth, guess: (truth != guess).any(axis=-1),
    "absolute": lambda truth, guess: np.abs(truth - guess).sum(axis=-1),
    "squared": lambda truth, guess: np.square(truth - guess).sum(axis=-1),
    "great_circle": great_circle_km,
}


def loss_matrix(loss: Any, candidates: Sequence[tuple[Any, ...]]) -> Array:
    """[truth, guess], from a name, a function of the two, or a matrix."""
    count, shown = len(candidates), [each[0] if len(each) == 1 else each for each in candidates]
    if isinstance(loss, str):
        function = LOSSES[one_of("loss", loss, LOSSES)]
        if loss == "zero_one":
            return 1 - np.eye(count)
        if any(isinstance(value, str) for each in candidates for value in each):
            raise InvalidValueError(f"the loss {loss!r} needs numbers, not such as {shown[0]!r}")
        values = np.array(candidates, float)
        loss = [function(truth, values) for truth in values]
    elif callable(loss):
        loss = [[loss(truth, guess) for guess in shown] for truth in shown]
    elif hasattr(loss, "reindex"):  # a DataFrame is read by its labels
        loss = loss.reindex(index=shown, columns=shown)
    try:
        matrix = np.asarray(loss, float)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.shape != (count, count) or not np.isfinite(matrix).all():
        raise InvalidValueError(
            f"loss must give a finite number for each truth and each guess, {count} x {count} in "
            f"all, among {str(shown)[:100]}"
        )
    return matrix


def least_loss(
    query: Query, rows: Rows, columns: Array, states: Array, log_factors: Array, losses: Array
) -> Array:
    """For each row, the number of the best of the (candidates, columns) `states`.

    A candidate's probability is in proportion to the weight of the row that it completes, times
    its factor, so log Z is not needed.
    """
    count, best, error = len(states), np.empty(len(rows), np.int64), 0.0
    for some in row_chunks(len(rows), count * rows.shape[1]):
        completed = np.asarray(rows[some], float).repeat(count, axis=0)
        completed[:, columns] = np.tile(states, (len(completed) // count, 1))
        found = log_weight(query, completed).announced()
        weights = found.value.reshape(-1, count) + log_factors
        if np.isneginf(highest := weights.max(axis=1, keepdims=True)).any():
            row = some.start + int(highest.argmin())
            raise InvalidValueError(f"row {row} breaks a hard constraint with every candidate")
        best[some] = (np.exp(weights - highest) @ losses).argmin(axis=1)
        error = max(error, float(found.stderr.max()))
    if error:
        warn(
            f"exact sums are past the budget, so the candidates' log-probabilities were sampled "
            f"(largest standard error {error:.2g})"
        )
    return best
