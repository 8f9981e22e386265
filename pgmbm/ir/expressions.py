"""Weights that are sympy expressions: binding, parsing and storing them.

Neither parsing nor loading runs code, and sympy is imported only once an expression is met.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of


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


_MAX_CHARACTERS = 10_000
_MAX_DEPTH = 150
#: Calls within calls. The time that sympy takes over them grows exponentially.
_MAX_CALL_DEPTH = 10
_MAX_EXPONENT = 1000
_MAX_BITS = 4096
#: Parts of a stored expression once its shared parts are written out, as sympy will visit them.
_MAX_PARTS = 10**6

#: Each function under sympy's name for it, with the least and most arguments that it takes.
_FUNCTIONS = (
    dict.fromkeys(("exp", "log", "Abs", "sign"), (1, 1))
    | dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), (1, 1))
    | dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), (1, 1))
    | dict.fromkeys(("Max", "Min"), (2, _MAX_PARTS))
)
_SPELLINGS = {name: name for name in [*_FUNCTIONS, "sqrt"]} | {
    "ln": "log",
    "abs": "Abs",
    "max": "Max",
    "min": "Min",
}
_STORED = _FUNCTIONS | {"Add": (2, _MAX_PARTS), "Mul": (2, _MAX_PARTS), "Pow": (2, 2)}
_STORED_CONSTANTS = ("Pi", "Exp1", "Infinity", "NegativeInfinity")
_WRITTEN_CONSTANTS = {"pi": "Pi", "oo": "Infinity", "inf": "Infinity"}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def parse(text: str) -> Any:
    """Read arithmetic such as `beta * J^2 / 2` or `log(cosh(K))`.

    Every name is a symbol, except `pi`, `inf` or `oo`, and a function's name before a bracket.
    """
    try:
        if len(text) > _MAX_CHARACTERS:
            raise InvalidValueError(f"it is longer than {_MAX_CHARACTERS:,} characters")
        # A prefix on every name lets Python's keywords, such as lambda, be symbols.
        source = re.sub(r"(?<![\w.])(?=[^\W\d])", "_", " ".join(text.split())).replace("^", "**")
        if stray := re.search(r"[^\w\s.,()+\-*/]|\d(?![eE][-+]?\d)[^\W\d]", _without_names(source)):
            raise InvalidValueError(f"{stray.group()!r} is not allowed; write a product as 2*J")
        return _build(ast.parse(source, mode="eval").body, 0, 0)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise InvalidValueError(f"cannot read the expression {text[:80]!r}: {reason}") from None


def _without_names(source: str) -> str:
    return re.sub(r"(?<![\w.])_\w*", " ", source)


def _build(node: ast.expr, depth: int, calls: int) -> Any:
    import sympy

    if depth > _MAX_DEPTH or calls > _MAX_CALL_DEPTH:
        raise InvalidValueError(
            f"it is more than {_MAX_DEPTH} operations or {_MAX_CALL_DEPTH} functions deep"
        )
    function: Callable[..., Any]
    match node:
        case ast.Constant(value=int(number) | float(number)):
            if not abs(number) < 1e308:
                raise InvalidValueError("a number is too large")
            return sympy.Integer(number) if isinstance(number, int) else sympy.Float(number)
        case ast.Name(id=name) if name[1:] in _WRITTEN_CONSTANTS:
            return getattr(sympy.S, _WRITTEN_CONSTANTS[name[1:]])
        case ast.Name(id=name):
            return sympy.Symbol(name[1:])
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            function, children = _OPERATORS[type(op)], [operand]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            function, children = _OPERATORS[type(op)], [left, right]
        case ast.Call(func=ast.Name(id=name), args=children, keywords=[]):
            name = _SPELLINGS[one_of("function", name[1:], _SPELLINGS)]
            least, most = _FUNCTIONS.get(name, (1, 1))
            if not least <= len(children) <= most:
                raise InvalidValueError(f"{name} cannot take {len(children)} arguments")
            function = getattr(sympy, name)
        case _:
            raise InvalidValueError("only numbers, names, + - * / ^ and functions are allowed")
    is_call = isinstance(node, ast.Call)
    arguments = [_build(child, depth + 1, calls + is_call) for child in children]
    if function is operator.pow:
        _check_power(*arguments)
    elif function is sympy.exp:
        _check_power(sympy.E, *arguments)
    if is_call and not all(argument.is_Number for argument in arguments):
        return _checked(function(*arguments, evaluate=False))
    return _checked(function(*arguments))


def _check_power(base: Any, exponent: Any) -> None:
    """sympy works out powers of exact numbers at once, exp(n log 2) among them."""
    import sympy

    if exponent.is_Rational or exponent.has(sympy.log):
        numbers = exponent.atoms(sympy.Rational)
        size = max((max(abs(number.p), number.q) for number in numbers), default=1)
        exact = base.atoms(sympy.Rational)
        bits = max((max(abs(number.p), number.q).bit_length() for number in exact), default=0)
        if size > _MAX_EXPONENT or bits * size > _MAX_BITS:
            raise InvalidValueError("an exponent is too large")


def _checked(expression: Any) -> Any:
    import sympy

    if expression.has(sympy.nan, sympy.zoo, sympy.I):
        raise InvalidValueError("a part of it is no real number")
    if expression.is_number and not expression.is_infinite:
        value = expression.evalf()
        if not value.is_Number or abs(value) > 1e308:
            raise InvalidValueError("a part of it is no real number, or is too large")
    for power in expression.atoms(sympy.Pow):
        if power.exp.is_Number and abs(power.exp) > _MAX_EXPONENT:
            raise InvalidValueError("an exponent is too large")
    return expression


def to_data(expressions: Iterable[Any]) -> dict[str, Any]:
    """JSON-able nodes [kind, *arguments], which refer to earlier nodes, and each root's number."""
    import sympy

    nodes: list[list[Any]] = []
    extents: list[tuple[int, int]] = []

    @functools.lru_cache(maxsize=None, typed=True)
    def visit(expression: Any) -> int:
        kind = type(expression).__name__
        if kind in _STORED and type(expression) is getattr(sympy, kind):
            node = [kind, *map(visit, expression.args)]
        else:
            node = _leaf_data(expression)
        extents.append(_extent(node, extents))
        nodes.append(node)
        return len(nodes) - 1

    roots = [visit(sympy.sympify(expression, strict=True)) for expression in expressions]
    return {"nodes": nodes, "roots": roots}


def _leaf_data(leaf: Any) -> list[Any]:
    kind = type(leaf).__name__
    if kind == "Symbol":
        return [kind, leaf.name, dict(sorted(leaf.assumptions0.items()))]
    if kind == "Float":
        sign, mantissa, exponent, _ = leaf._mpf_
        return [kind, hex(-mantissa if sign else mantissa), int(exponent), leaf._prec]
    if leaf.is_Rational:
        return ["Rational", hex(leaf.p), hex(leaf.q)]
    if kind in _STORED_CONSTANTS:
        return [kind]
    raise InvalidValueError(
        f"cannot store {leaf}: a saved weight may hold numbers, symbols, arithmetic and "
        f"{', '.join(_FUNCTIONS)}"
    )


def _extent(node: list[Any], extents: list[tuple[int, int]]) -> tuple[int, int]:
    """A node's depth, and its size as a tree."""
    below = [extents[child] for child in node[1:]] if node[0] in _STORED else []
    depth = 1 + max((depth for depth, _ in below), default=0)
    size = 1 + sum(size for _, size in below)
    if depth > _MAX_DEPTH or size > _MAX_PARTS:
        raise InvalidValueError(
            f"a stored expression may have {_MAX_PARTS:,} parts and be {_MAX_DEPTH} deep, "
            f"not {size:,} and {depth}"
        )
    return depth, size


def from_data(data: Any) -> list[Any]:
    """The inverse of `to_data`."""
    built: list[Any] = []
    extents: list[tuple[int, int]] = []
    try:
        for node in data["nodes"]:
            children = _look_up(built, node[1:]) if node[0] in _STORED else None
            extents.append(_extent(node, extents))
            built.append(_leaf(node) if children is None else _branch(node[0], children))
        return _look_up(built, data["roots"])
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise InvalidValueError(f"stored expressions are damaged: {error}") from None


def _look_up(built: list[Any], numbers: Any) -> list[Any]:
    if not isinstance(numbers, list) or not all(
        type(number) is int and 0 <= number < len(built) for number in numbers
    ):
        raise InvalidValueError("a node refers to none that came before it")
    return [built[number] for number in numbers]


def _branch(kind: str, children: list[Any]) -> Any:
    import sympy

    least, most = _STORED[kind]
    if not least <= len(children) <= most:
        raise InvalidValueError(f"{kind} cannot take {len(children)} arguments")
    # Unevaluated, so that the form is the one saved and loading does no arithmetic.
    return getattr(sympy, kind)(*children, evaluate=False)


def _leaf(node: Any) -> Any:
    import sympy

    match node:
        case ["Symbol", str(name), dict(facts)] if all(type(f) is bool for f in facts.values()):
            if facts.get("commutative", True):
                return sympy.Symbol(name, **facts)
        case ["Rational", str(numerator), str(denominator)] if int(denominator, 16) > 0:
            return sympy.Rational(int(numerator, 16), int(denominator, 16))
        case ["Float", str(digits), int(exponent), int(bits)] if 0 < bits <= _MAX_BITS:
            mantissa = int(digits, 16)
            parts = (int(mantissa < 0), abs(mantissa), exponent)
            return sympy.Float(parts if mantissa else 0, precision=bits)
        case [str(kind)] if kind in _STORED_CONSTANTS:
            return getattr(sympy.S, kind)
    raise InvalidValueError(f"{str(node)[:80]} is no node")
