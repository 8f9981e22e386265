"""Weights that are sympy expressions. sympy is imported only once one is met."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError


def as_weights(weights: Any) -> Array:
    """Copy weights to float64, or to sympy expressions if any of them holds a symbol."""
    try:
        array = np.asarray(weights)
    except ValueError:
        raise InvalidValueError("weights must form a rectangular array") from None
    if array.dtype.kind in "biuf":
        return array.astype(np.float64)
    import sympy

    for weight in array.ravel().tolist():
        if not isinstance(weight, Real | sympy.Expr):
            raise InvalidValueError(
                f"a weight must be a real number or a sympy expression, not {weight!r}"
            )
    if symbol_names([array]):
        return np.vectorize(exact, otypes=[object])(array)
    try:
        return array.astype(np.float64)
    except (TypeError, OverflowError) as error:
        raise InvalidValueError(f"a weight is not a real number: {error}") from None


def exact(weight: Any) -> Any:
    """As sympy. Whole numbers stay exact, so that 1.0 * J prints as J and like terms cancel."""
    import sympy

    if isinstance(weight, float) and weight.is_integer():
        return sympy.Integer(int(weight))
    return sympy.sympify(weight, strict=True)


def symbol_names(arrays: Iterable[Array]) -> list[str]:
    weights = (weight for array in arrays if array.dtype == object for weight in array.flat)
    return sorted({s.name for weight in weights for s in getattr(weight, "free_symbols", ())})


def substitute(weights: Array, values: Mapping[str, Any]) -> Array:
    """Replace symbols, matched by name, with numbers or expressions."""
    if weights.dtype != object:
        return weights
    for name, value in values.items():
        if as_weights(value).size != 1:
            raise InvalidValueError(f"the symbol {name} takes one value, not {value!r}")
    bound = {name: exact(as_weights(value).item()) for name, value in values.items()}

    def bind(weight: Any) -> Any:
        weight = exact(weight)
        return weight.xreplace({s: bound[s.name] for s in weight.free_symbols if s.name in bound})

    with np.errstate(all="ignore"):  # sympy recovers from the overflows of its own first tries
        return as_weights(np.vectorize(bind, otypes=[object])(weights))
