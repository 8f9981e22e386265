"""Models to and from dimod's. Every state keeps its energy, so a weight is minus a bias."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import dimod
import numpy as np

from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, require_numeric
from pgmbm.ir.terms import product_scopes
from pgmbm.ir.units import Group, Unit, Units, as_label
from pgmbm.passes.basis import ToProducts


def from_dimod(problem: Any) -> Model:
    """The model of a `BinaryQuadraticModel` or a `BinaryPolynomial`, with all units visible."""
    model, variables = numbered(problem)
    try:
        labels = tuple(map(as_label, variables))
    except InvalidValueError as error:
        raise InvalidValueError(f"{error}; rename that variable with relabel_variables") from None
    return replace(model, units=replace(model.units, groups=(Group("", labels),)))


def numbered(problem: Any) -> tuple[Model, Sequence[Hashable]]:
    """The model with labels of its own, so that any variable will do; and the variables."""
    if isinstance(problem, dimod.BinaryQuadraticModel):
        variables = list(problem.variables)
        linear, (first, second, biases), offset = problem.to_numpy_vectors(variables)
        products = [
            Factors.of(np.arange(len(variables))[:, None], 0.0 - linear.astype(float)),
            Factors.of(np.column_stack([first, second]), 0.0 - biases.astype(float)),
        ]
    elif isinstance(problem, dimod.BinaryPolynomial):
        variables, offset = _in_order(problem.variables), 0.0
        products = _products(problem, variables)
    else:
        raise InvalidValueError(
            f"expected a BinaryQuadraticModel or a BinaryPolynomial, not {type(problem).__name__}"
        )
    units = Units.uniform(Group("x"), Unit(problem.vartype.name.lower()), len(variables))
    return assemble(units, products, offset=0.0 - float(offset)), variables


def _in_order(variables: Any) -> list[Hashable]:
    """A polynomial's variables are a set, whose order changes from one process to the next."""
    by_text = sorted(variables, key=repr)
    try:
        return sorted(by_text)
    except TypeError:
        return by_text


def _products(polynomial: Any, variables: Sequence[Hashable]) -> list[Factors]:
    number = {variable: i for i, variable in enumerate(variables)}
    by_order = defaultdict(list)
    for term, bias in polynomial.items():
        by_order[len(term)].append(([number[variable] for variable in term], 0.0 - bias))
    return [Factors.of(*zip(*terms, strict=True)) for terms in by_order.values()]


def to_bqm(model: Model) -> Any:
    """The `BinaryQuadraticModel` of a model of bits, or of spins, with no order above 2."""
    model, vartype = _as_products(model)
    for order, group in model.products.items():
        if order > 2 and group.weights.any():
            scope = product_scopes(model.units, group.index[group.weights != 0][:1])[0]
            raise InvalidValueError(
                f"the factor {scope} has order {order}, but a BinaryQuadraticModel stops at 2; "
                f"use to_polynomial"
            )
    (biased, biases), (pairs, weights) = model.factors(1), model.factors(2)
    linear = np.zeros(model.n_units)
    linear[biased[:, 0]] -= biases
    return dimod.BinaryQuadraticModel.from_numpy_vectors(
        linear,
        (pairs[:, 0].copy(), pairs[:, 1].copy(), 0.0 - weights),
        0.0 - model.offset,
        vartype,
        variable_order=model.labels,
    )


def to_polynomial(model: Model) -> Any:
    """The `BinaryPolynomial` of a model of bits, or of spins."""
    model, vartype = _as_products(model)
    # A polynomial knows a variable only through its terms.
    terms = {(label,): 0.0 for label in model.labels} | model.terms()
    return dimod.BinaryPolynomial({scope: 0.0 - w for scope, w in terms.items()}, vartype)


def require_two_states(model: Model) -> None:
    if len(others := np.flatnonzero(~model.units.is_two_state)):
        raise InvalidValueError(
            f"dimod has only bits and spins, but {model.units.label(others[0])!r} is "
            f"{model.units.describe(others[0]).type}"
        )


def _as_products(model: Model) -> tuple[Model, str]:
    require_numeric(model)
    require_two_states(model)
    is_spin = model.units.is_spin
    if is_spin.any() and not is_spin.all():
        raise InvalidValueError(
            "a dimod model has one type of variable, but this one has both bits and spins; "
            "apply passes.ToSpin() or passes.ToBinary() first"
        )
    model = ToProducts().apply(model) if model.table_groups else model
    return model, "SPIN" if is_spin.any() else "BINARY"
