import contextlib
import json

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.expressions import from_data, parse, to_data

J, K = sympy.symbols("J K")


def round_trip(expressions):
    return from_data(json.loads(json.dumps(to_data(expressions), allow_nan=False)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-J^2 / 2 + 1", 1 - J**2 / 2),
        (" 2 * J ^ 2\n", 2 * J**2),
        ("1e-3 * J + .5E1", 0.001 * J + 5.0),
        ("ln(cosh(2*K))", sympy.log(sympy.cosh(2 * K))),
        ("max(J, K, 1/3)", sympy.Max(J, K, sympy.Rational(1, 3))),
        ("sqrt(pi)", sympy.sqrt(sympy.pi)),
        ("-inf", -sympy.oo),
    ],
)
def test_arithmetic(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize("name", ["E", "I", "S", "beta", "gamma", "lambda", "True", "β", "_x1"])
def test_names_are_ordinary_symbols(name):
    assert parse(f"2 * {name}") == 2 * sympy.Symbol(name)


@pytest.mark.parametrize(
    "text",
    [
        *("", "J +", "2J", "J K", "J.real", "J[0]", "'J'", "f(J)", "log(J, 2)", "J // 2", "J, K"),
        *("1/0", "sqrt(-1)", "(-8)^(1/3)", "1e999", "9^9^9", "(J^999)^999", "exp(10^300*log(2))"),
        "cosh(" * 40 + "J" + ")" * 40,
        *("exp(exp(exp(9.0)))", "-" * 5000 + "J", "(" * 300 + "J" + ")" * 300, "J+" * 9000 + "J"),
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InvalidValueError, match="cannot read the expression"):
        parse(text)


PIECES = [*"J2+-*/^(),", "0", "0.5", "999", "inf", "log(", "exp(", "max(", "sin(", "sqrt("]


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_text_is_refused_or_can_be_stored(text):
    try:
        expression = parse(text)
    except InvalidValueError:
        return
    assert round_trip([expression]) == [expression]


def test_the_round_trip_is_exact():
    expressions = [
        0.1 * J - sympy.Rational(2, 3) * K**-2,
        sympy.Max(J, -K, 0),
        sympy.log(sympy.cosh(J + K) / sympy.cosh(J - K)) / 2,
        sympy.Symbol("J", positive=True) + J,
        *(sympy.Float("0.1", 50), sympy.Float(-1e-300), sympy.Float(0), sympy.Float(2)),
        *(sympy.Integer(2), sympy.Integer(-(10**40)), -sympy.oo, sympy.pi * sympy.E),
    ]
    found = round_trip(expressions)
    assert found == expressions
    assert list(map(type, found)) == list(map(type, expressions))


def test_shared_parts_are_stored_once():
    expression = J
    for _ in range(10):
        expression = sympy.cosh(expression, evaluate=False) + sympy.exp(expression, evaluate=False)
    assert len(to_data([expression, expression])["nodes"]) == 31


def test_what_could_not_be_loaded_is_not_saved():
    with pytest.raises(InvalidValueError, match="cannot store f"):
        to_data([sympy.Function("f")(J)])


@pytest.mark.parametrize(
    "nodes",
    [
        [["Add", 0, 0]],
        [["Pi"], ["Add", 0, -1]],
        [["Pi"], ["log", 0, 0]],
        [["sympify", "J"]],
        [["Rational", "0x1", "0x0"]],
        [["Symbol", "J", {"positive": True, "negative": True}]],
        [["Pi"], *(["Mul", i, i] for i in range(60))],
        [],
    ],
)
def test_damaged_nodes_are_refused(nodes):
    with pytest.raises(InvalidValueError, match="damaged"):
        from_data({"nodes": nodes, "roots": [0]})


@given(
    st.data(),
    st.recursive(st.none() | st.integers(-2, 9) | st.text(max_size=3), st.lists, max_leaves=3),
)
@pytest.mark.slow
def test_any_damage_gives_a_clear_error(data, junk):
    stored = to_data([sympy.Max(J, 0.5) / 3 + sympy.log(K)])
    node = data.draw(st.sampled_from([stored["nodes"], stored["roots"], *stored["nodes"]]))
    node[data.draw(st.integers(0, len(node) - 1))] = junk
    for damaged in (stored, junk):
        with contextlib.suppress(InvalidValueError):
            assert all(isinstance(found, sympy.Expr) for found in from_data(damaged))
