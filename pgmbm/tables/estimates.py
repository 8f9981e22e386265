"""The mean-field fit, for data in a table's own terms."""

from typing import Any

from pgmbm.ir.arguments import share
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model, refuse_constraints, require_model
from pgmbm.ir.rows import Rows
from pgmbm.tables.encoding.rows import unit_rows
from pgmbm.tables.matrices import values_of
from pgmbm.train.conditionals import require_complete
from pgmbm.train.mean_field import mean_field_fit
from pgmbm.train.preparation import weighted_rows, with_base_rates


def fit_mean_field(
    model: Model, X: Any, *, pseudocount: float = 0.5, sample_weight: Any = None
) -> Model:
    """Fit all pairs at once, as minus the inverse of the data's covariance.

    It is quick, and right for weak couplings. Strong ones come out too large, but in about the
    right order.

    Parameters
    ----------
    model : Model
        Its units must be visible and discrete. Its factors are replaced.
    X : table of shape (rows, units)
        Without missing values.
    pseudocount : float
        The share of the frequencies that gives way to uniform ones. The default suits alignments.
        With plenty of rows and few states, use 0.
    sample_weight : array_like of shape (rows,), optional

    Returns
    -------
    Model
        With a table for each unit and each pair.

    Examples
    --------
    >>> import pgmbm
    >>> model = pgmbm.Model.from_terms({"a": 0, "b": 0})
    >>> pgmbm.fit_mean_field(model, [[0, 0], [1, 1]]).tables["a", "b"].round(2).tolist()
    [[0.0, 0.0], [0.0, 2.67]]
    """
    require_model("fit_mean_field", model)
    refuse_constraints("fit_mean_field", model)
    share("pseudocount", pseudocount, or_zero=True)
    if len(model.units.inputs) or model.frozen:
        raise InvalidValueError("the mean-field fit cannot keep inputs or frozen weights")
    rows, weights = weighted_rows(checked_rows(model, X), sample_weight)
    require_complete(model.units, rows, "the mean-field fit")
    return mean_field_fit(with_base_rates(model, rows, weights), rows[:], weights, pseudocount)


def checked_rows(model: Model, data: Any) -> Rows:
    return streamed_rows(model.units, values_of(unit_rows(model, data)), missing=True)
