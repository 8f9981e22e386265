"""Standard errors of linear functions of weights that were fitted without a penalty.

With H the curvature of the objective and B the spread of the rows' gradients, the weights have
covariance H^-1 B H^-1. For the likelihood, both are the covariance of the statistics.
"""

import numpy as np
from scipy.sparse import csr_array

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError, InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, row_statistics, split
from pgmbm.ir.rows import Rows, row_chunks
from pgmbm.train.conditionals import case_counts, conditionals, require_complete

_MOST_PARAMETERS = 4000
#: A curvature below this share of the largest is that of a gauge, or of something never seen.
_FLAT = 1e-9


def standard_errors(model: Model, rows: Rows, contrasts: Array, fitted_by: str) -> Array:
    """Of `contrasts @ parameters`. It is infinite for one that the rows do not determine."""
    matrices = {"likelihood": _information, "pseudolikelihood": _sandwich}
    one_of("value of fitted_by", fitted_by, matrices)
    require_complete(model.units, rows, "a standard error")
    if not len(rows):
        raise InvalidValueError("the data has no rows")
    if model.n_parameters > _MOST_PARAMETERS:
        raise BudgetError(
            f"standard errors need a matrix over all {model.n_parameters:,} parameters, and the "
            f"limit is {_MOST_PARAMETERS:,}; prune the model, or fit resampled rows again"
        )
    is_free = np.isfinite(parameters(model))
    for group, part in zip(model.factor_groups, split(model, is_free)[0], strict=True):
        part[group.frozen] = False
    curvature, spread = (m[np.ix_(is_free, is_free)] for m in matrices[fitted_by](model, rows))
    sizes, directions = np.linalg.eigh(curvature)
    is_flat = sizes <= _FLAT * sizes.max(initial=0)
    along = contrasts[:, is_free] @ directions
    moves = along[:, ~is_flat] / sizes[~is_flat] @ directions[:, ~is_flat].T
    errors = np.sqrt(((moves @ spread) * moves).sum(axis=1).clip(0))
    return np.where(np.abs(along[:, is_flat]).sum(axis=1) > 1e-4, np.inf, errors)


def _information(model: Model, rows: Rows) -> tuple[Array, Array]:
    """From the rows themselves, whose statistics vary as those of a model that suits them do."""
    if len(model.units.inputs):
        raise InvalidValueError(
            "with inputs, only fitted_by='pseudolikelihood' has standard errors"
        )
    squares, sums = np.zeros((model.n_parameters,) * 2), np.zeros(model.n_parameters)
    for some in row_chunks(len(rows), model.n_parameters):
        statistics = row_statistics(model, rows[some])
        squares += statistics.T @ statistics
        sums += statistics.sum(axis=0)
    information = squares - np.outer(sums, sums) / len(rows)
    return information, information


def _sandwich(model: Model, rows: Rows) -> tuple[Array, Array]:
    curvature, spread = np.zeros((2, model.n_parameters, model.n_parameters))
    counts = case_counts(model.units)
    for _, (design, probabilities, is_seen, _) in conditionals(model, parameters(model), rows):
        n_rows, n_cases = probabilities.shape
        means = _summing(probabilities, np.tile(counts, n_rows)) @ design
        weighted = design.multiply(probabilities.reshape(-1, 1))
        curvature += (design.T @ weighted - means.T @ means).toarray()
        slopes = (_summing(is_seen - probabilities, np.full(n_rows, n_cases)) @ design).toarray()
        spread += slopes.T @ slopes
    return curvature, spread


def _summing(weights: Array, lengths: Array) -> csr_array:
    """The matrix that takes weighted sums over runs of these lengths."""
    return csr_array((weights.ravel(), np.arange(weights.size), np.append(0, np.cumsum(lengths))))
