"""One question put to a model: at what temperature, by which method, and where it runs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from pgmbm.infer.method import Exact, Method
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array, positive
from pgmbm.ir.condition import at_temperature, condition
from pgmbm.ir.data import evidence_arrays
from pgmbm.ir.errors import BudgetError, InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters

T = TypeVar("T")

#: The clamped units and the one row of a query that has no evidence.
NO_UNITS, NO_VALUES = np.empty(0, np.int64), np.empty((1, 0))


@dataclass(frozen=True)
class Query:
    #: With the temperature folded in.
    model: Model
    runtime: Runtime
    rng: np.random.Generator
    method: Method = Exact()  # noqa: RUF009 (it is frozen)
    #: Whether `method` is only for what exact inference cannot do within the budget.
    is_auto: bool = False

    @property
    def must_be_exact(self) -> bool:
        return isinstance(self.method, Exact)

    @property
    def tries_exact(self) -> bool:
        return self.is_auto or self.must_be_exact

    @cached_property
    def parameters(self) -> Array:
        return parameters(self.model)

    def exactly(self, solve: Callable[..., T], clamped: Array, rows: Array, *more: Any) -> T | None:
        """Run a function of `infer.exact`, or give None if the query is to be sampled."""
        if not self.tries_exact:
            return None
        try:
            engine = self.runtime.engine(self.model, clamped, len(rows))
            return solve(engine, self.parameters, rows, *more)
        except BudgetError:
            if self.must_be_exact:
                raise
            return None

    def preferring_exact(self) -> "Query":
        """For the part of an answer that a sampling method need not be used on."""
        return replace(self, is_auto=not self.must_be_exact)


def tempered(model: Model, temperature: float) -> Model:
    """The model with the temperature folded into its weights."""
    temperature = positive("temperature", temperature)
    decimated_at = model.notes.decimated_at
    if decimated_at is not None and not (
        isinstance(decimated_at, Real) and math.isclose(decimated_at, temperature, rel_tol=1e-12)
    ):
        warn(
            f"this model was decimated at temperature {decimated_at}, and does not stand for its "
            f"original at {temperature:g}; decimate the original at that temperature"
        )
    if temperature != 1:
        model = replace(model, notes=replace(model.notes, base_rates=None))
    try:
        with np.errstate(over="raise"):
            return at_temperature(model, temperature)
    except FloatingPointError:
        raise InvalidValueError(
            f"the weights overflow at temperature {temperature:g}; raise it, or use map or anneal"
        ) from None


def given_row(query: Query, clamped: Array, row: Array) -> tuple[Query, Array]:
    """The query on the units that the row leaves free, and their mask."""
    is_given, is_free = ~np.isnan(row), np.ones(query.model.n_units, bool)
    is_free[clamped[is_given]] = False
    return replace(query, model=condition(query.model, clamped[is_given], row[is_given])), is_free


def given(model: Model, evidence: Mapping[Any, Any] | None) -> tuple[Array, Array]:
    """Evidence as clamped units and one row of their values. Every input must be among them."""
    clamped, values = evidence_arrays(model.units, evidence)
    if len(absent := np.setdiff1d(model.units.inputs, clamped)):
        raise InvalidValueError(
            f"the input {model.units.label(absent[0])!r} has no value; give all inputs as evidence"
        )
    return clamped, values[None]
