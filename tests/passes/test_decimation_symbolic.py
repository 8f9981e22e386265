import runpy
from pathlib import Path

import numpy as np
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy import cosh, log

from pgmbm import Model, Unit
from pgmbm.ir import expressions
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.reference import enumerate_states
from pgmbm.passes import Decimate, format_terms
from pgmbm.tables.models import load
from tests.strategies import DISCRETE, models

A, B, C, T = sympy.symbols("A B C T")


def star(*weights):
    return Model.from_terms({("s", i): w for i, w in enumerate(weights)}, unit_type="spin")


def bind(model, values):
    return model.substitute({name: values[name] for name in model.symbols})


def test_serial_association_is_equation_12():
    assert Decimate("s").apply(star(A, B)).terms()[0, 1] == log(cosh(A + B) / cosh(A - B)) / 2
    warm = Decimate("s", temperature="T").apply(star(A, B))
    assert warm.terms()[0, 1] == T * log(cosh((A + B) / T) / cosh((A - B) / T)) / 2
    assert warm.substitute({"T": 2}).notes.decimated_at == 2


def test_star_triangle_is_the_corrected_equation_11():
    reduced = Decimate("s", max_order=2).apply(star(A, B, C))
    ratio = cosh(A + B + C) * cosh(A + B - C) / (cosh(A - B - C) * cosh(A - B + C))
    assert reduced.terms()[0, 1] == log(ratio) / 4
    expected = {(): 1.472023166, (0, 1): -0.088582494, (0, 2): 0.552051534, (1, 2): -0.295538873}
    bound = reduced.substitute({"A": 0.7, "B": -0.4, "C": 1.3})
    assert bound.terms() == pytest.approx(expected, abs=1e-9)


@settings(max_examples=40)
@given(
    models(types=DISCRETE, hard_zeros=True, max_units=4, max_order=3),
    st.data(),
    st.sampled_from([{}, {"maximize": True}, {"tables": True}]),
)
def test_symbolic_equals_numeric(model, data, options):
    values = {"T": 0.8, "shift": 0.0}
    terms = {}
    for scope, weight in model.terms().items():
        values[f"w{len(terms)}"] = weight
        terms[scope] = sympy.Symbol(f"w{len(terms)}")
    tables = {scope: table + sympy.Symbol("shift") for scope, table in model.tables.items()}
    symbolic = Model.from_terms(terms, units=model.units, tables=tables)
    removed = data.draw(st.lists(st.sampled_from(model.labels), max_size=2, unique=True))
    numeric = Decimate(removed, temperature=0.8, **options).apply(model)
    found = bind(Decimate(removed, temperature="T", **options).apply(symbolic), values)
    states = enumerate_states(numeric).states
    assert found.energy(states) == pytest.approx(numeric.energy(states), abs=1e-9)


def test_gaussians_in_closed_form():
    units = {"x": Unit("gaussian"), "a": Unit("spin"), "b": Unit("spin")}
    model = Model.from_terms({("x", "a"): A, ("x", "b"): B}, units=units)
    assert Decimate("x", temperature="T").apply(model).terms() == {
        (): A**2 / 2 + B**2 / 2 + T * log(2 * sympy.pi * T) / 2,
        ("a", "b"): A * B,
    }
    with pytest.raises(InvalidValueError, match="sigma of 'y' that holds symbols"):
        Decimate("x").apply(Model.from_terms({("x", "y"): A}, unit_type="gaussian"))


def test_a_result_without_symbols_is_numeric():
    reduced = Decimate([0]).apply(Model.from_terms({(0, 1): 1.0, (2, 3): A}, unit_type="spin"))
    assert reduced.offset == pytest.approx(np.log(2 * np.cosh(1)))
    assert reduced.terms()[2, 3] == A


def test_terms_print_as_text_that_parses_and_as_latex():
    reduced = Decimate("s").apply(star(A, B))
    assert format_terms(reduced)[0, 1] == "log(cosh(A + B)/cosh(A - B))/2"
    assert {s: expressions.parse(t) for s, t in format_terms(reduced).items()} == reduced.terms()
    assert r"\ln" in format_terms(reduced, latex=True)[0, 1]
    assert format_terms(star(0.5)) == {("s", 0): "0.5"}


def test_closed_forms_are_saved_with_the_model(tmp_path):
    for options in ({"temperature": "1/beta"}, {"maximize": True}):
        reduced = Decimate(["s", 0], **options).apply(star(A, B, C))
        reduced.save(tmp_path / "model.npz")
        loaded = load(tmp_path / "model.npz")
        assert (loaded, loaded.notes) == (reduced, reduced.notes)


def test_symbolic_limits():
    with pytest.raises(BudgetError, match="substitute numbers"):
        Decimate("s").apply(star(*sympy.symbols("J:12")))
    with pytest.raises(InvalidValueError, match="substitute"):
        Decimate("s").rewrite(star(A, B)).lift([1, 1])


def test_the_renormalisation_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ising_renormalisation.py"))
    assert "K' = log(cosh(2*K))/2" in capsys.readouterr().out
