"""Standard errors of interactions: from a matrix over the weights, or else by resampling.

With H the curvature of the objective and B the spread of the rows' gradients, weights that were
fitted without a penalty have covariance H^-1 B H^-1. For the likelihood, both are the covariance of
the statistics. Resampling is Rubin's Bayesian bootstrap, which fits again under random weights on
the rows. It drops no row, so a rare state never sends a weight to infinity.
"""

import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pgmbm.infer import exact
from pgmbm.infer.interactions import Interactions, as_differences
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.errors import BudgetError, InvalidValueError, PgmbmWarning, one_of, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters, row_statistics, split
from pgmbm.ir.rows import Rows, has_missing, row_chunks
from pgmbm.train.conditionals import case_counts, conditionals, require_complete
from pgmbm.train.fit import train
from pgmbm.train.options import Training

_MOST_PARAMETERS = 4000
#: A curvature below this share of the largest is that of a gauge, or of something never seen.
_FLAT = 1e-9
#: With this many, an error is itself good to a tenth.
_RESAMPLES = 50
#: A refit has converged once its gradient is this share of what resampling moves it by.
_TOLERANCE, _MOST_EPOCHS = 0.003, 500


def with_errors(
    found: Interactions, query: Query, rows: Rows, fitted_by: Any, resamples: int | None
) -> Interactions:
    """`fitted_by` names an objective that had no penalty, or holds the options of the fit."""
    model, is_named = query.model, not isinstance(fitted_by, Mapping)
    if is_named:
        one_of("value of fitted_by", fitted_by, ("likelihood", "pseudolikelihood"))
    if len(rows) < 2:
        raise InvalidValueError(f"standard errors need two rows or more, not {len(rows)}")
    signs, states = as_differences(found, model.units)
    if is_named and resamples is None and _has_matrix(model, rows, fitted_by):
        require_complete(model.units, rows, "a standard error")
        errors = _from_matrix(model, rows, signs @ row_statistics(model, states), fitted_by)
        source = "the information matrix" if fitted_by == "likelihood" else "the sandwich"
    else:
        count = _RESAMPLES if resamples is None else whole("resamples", resamples, minimum=2)
        options = _to_the_end(query, len(rows), fitted_by) if is_named else _given(fitted_by)
        errors = (signs @ _refitted(query, rows, options, count, states)).std(axis=1, ddof=1)
        source = f"{count} fits to resampled rows"
    terms = (replace(t, stderr=e) for t, e in zip(found.terms, errors.tolist(), strict=True))
    return replace(found, terms=tuple(terms), errors_from=source)


def _has_matrix(model: Model, rows: Rows, fitted_by: str) -> bool:
    units = model.units
    if len(units.hidden) or len(units.gaussians) or model.notes.ties or has_missing(rows):
        return False
    has_inputs = fitted_by == "likelihood" and len(units.inputs)
    return model.n_parameters <= _MOST_PARAMETERS and not has_inputs


def _given(options: Mapping[str, Any]) -> Training:
    for key in options:
        one_of("option of fitted_by", key, [field.name for field in fields(Training)])
    return Training(**options)


def _to_the_end(query: Query, n_rows: int, fitted_by: str) -> Training:
    units, remedy = query.model.units, "give as fitted_by the options that fit had"
    if len(units.gaussians):
        raise InvalidValueError(f"the errors depend on whether the sigmas were learnt; {remedy}")
    if fitted_by == "likelihood":
        try:
            query.runtime.engine(query.model, units.inputs, 1)
        except BudgetError:
            raise BudgetError(
                f"the exact likelihood is past the budget, so it cannot be fitted to resampled "
                f"rows; {remedy}, such as {{method: auto}}"
            ) from None
    return Training(
        method="exact" if fitted_by == "likelihood" else fitted_by,
        optimizer="lbfgs",
        weight_decay=0,
        epochs=_MOST_EPOCHS,
        tolerance=_TOLERANCE / n_rows**0.5,
        checks=0,
    )


def _refitted(query: Query, rows: Rows, options: Training, count: int, states: Array) -> Array:
    """(states, count) log weights. Each fit starts at the model, and so stays by its maximum."""
    found, n_short, runtime = np.zeros((len(states), count)), 0, query.runtime
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PgmbmWarning)
        for logs in found.T if len(states) else ():
            weights = query.rng.standard_exponential(len(rows))
            model, history = train(
                query.model, rows, options, runtime, query.rng, sample_weight=weights
            )
            engine = runtime.engine(model, model.units.observed, len(states))
            logs[:] = exact.log_partition(engine, parameters(model), states)
            n_short += options.tolerance is not None and history.stopped_by != "converged"
    if n_short:
        warn(f"{n_short} of {count} fits to resampled rows did not converge, so errors may be low")
    if caught:
        warn(f"a fit to resampled rows warned that {caught[0].message}")
    return found


def _from_matrix(model: Model, rows: Rows, contrasts: Array, fitted_by: str) -> Array:
    """Of `contrasts @ parameters`. It is infinite for one that the rows do not determine."""
    matrices = {"likelihood": _information, "pseudolikelihood": _sandwich}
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
