"""Models to and from dimod's. Every state keeps its energy, so a weight is minus a bias."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import dimod
import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, refuse_constraints, require_numeric
from pgmbm.ir.terms import product_scopes
from pgmbm.ir.units import Group, Unit, Units, as_label
from pgmbm.passes.basis import ToProducts


def from_dimod(problem: Any) -> Model:
    """The model that gives every state the energy that dimod does, with all units visible.

    Parameters
    ----------
    problem : dimod.BinaryQuadraticModel or dimod.BinaryPolynomial
        Its variables must be strings, integers or tuples of those.

    Returns
    -------
    Model
        Its weights are minus the biases.

    Examples
    --------
    >>> import dimod
    >>> from pgmbm.interop.dimod import from_dimod
    >>> from_dimod(dimod.BinaryPolynomial({("a", "b"): -1.5}, "SPIN")).terms()
    {('a', 'b'): 1.5}
    """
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
    """A quadratic model for dimod, in which every state keeps its energy.

    Parameters
    ----------
    model : Model
        Of bits alone or of spins alone, with no factor above order 2.

    Returns
    -------
    dimod.BinaryQuadraticModel

    Examples
    --------
    >>> from pgmbm import Model
    >>> from pgmbm.interop.dimod import to_bqm
    >>> float(to_bqm(Model.from_terms({("a", "b"): 2.0})).energy({"a": 1, "b": 1}))
    -2.0
    """
    model, vartype = _as_products(model)
    for order, group in model.products.items():
        if order > 2 and group.weights.any():
            scope = product_scopes(model.units, group.index[group.weights != 0][:1])[0]
            raise InvalidValueError(
                f"the factor {scope} has order {order}, but a BinaryQuadraticModel stops at 2; "
                f"use to_polynomial, or apply passes.ToQubo() first"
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
    """A polynomial for dimod, in which every state keeps its energy.

    Parameters
    ----------
    model : Model
        Of bits alone or of spins alone, with factors of any order.

    Returns
    -------
    dimod.BinaryPolynomial

    Examples
    --------
    >>> from pgmbm import Model
    >>> from pgmbm.interop.dimod import to_polynomial
    >>> to_polynomial(Model.from_terms({("a", "b", "c"): 2.0}))["a", "b", "c"]
    -2.0
    """
    model, vartype = _as_products(model)
    # A polynomial knows a variable only through its terms.
    terms = {(label,): 0.0 for label in model.labels} | model.terms()
    return dimod.BinaryPolynomial({scope: 0.0 - w for scope, w in terms.items()}, vartype)


def require_two_states(model: Model) -> None:
    if len(others := np.flatnonzero(~model.units.is_two_state)):
        raise InvalidValueError(
            f"dimod has only bits and spins, but {model.units.label(others[0])!r} is "
            f"{model.units.describe(others[0]).type}; passes.ToQubo() lowers any discrete model"
        )


def _as_products(model: Model) -> tuple[Model, str]:
    require_numeric(model)
    refuse_constraints("a dimod model", model, "apply passes.ToQubo() first")
    require_two_states(model)
    is_spin = model.units.is_spin
    if is_spin.any() and not is_spin.all():
        raise InvalidValueError(
            "a dimod model has one type of variable, but this one has both bits and spins; "
            "apply passes.ToSpin() or passes.ToBinary() first"
        )
    model = ToProducts().apply(model) if model.table_groups else model
    return model, "SPIN" if is_spin.any() else "BINARY"


def states_of(samples: Any, variables: Sequence[Hashable]) -> Array:
    """A `SampleSet`'s samples, with columns in the order of `variables`."""
    return samples.record.sample[:, [samples.variables.index(v) for v in variables]]
