"""Sums, products and orders between columns: found, kept in draws and fills, and not imagined."""

import numpy as np
import pandas as pd
import pytest

import pgmbm


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    price, quantity = rng.lognormal(3, 0.5, 400).round(2), rng.integers(1, 7, 400)
    table = pd.DataFrame({"amount": (price * quantity).round(2), "price": price, "n": quantity})
    table["a"], table["b"] = rng.integers(0, 300, (2, 400))
    table["total"] = table.a + table.b + 50 * (np.arange(400) < 4)
    table["start"] = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(365, size=400), "D")
    table["end"] = table.start + pd.to_timedelta(rng.integers(60, size=400), "D")
    return table


@pytest.fixture(scope="module")
def program(table, tmp_path_factory):
    path, gaps = (
        tmp_path_factory.mktemp("model") / "m.npz",
        np.random.default_rng(1).random(table.shape),
    )
    pgmbm.fit(table.mask(gaps < 0.05), seconds=10).model.save(path)
    return pgmbm.compile(pgmbm.load(path), backend="scipy")


def shares_kept(rows):
    is_product = (rows.amount - rows.price * rows.n).abs() < 0.006
    return np.mean([rows.total == rows.a + rows.b, is_product, rows.end >= rows.start], axis=1)


def test_draws_keep_them_and_each_column_s_ends(program, table):
    assert all(
        text in str(program.model.encoding) for text in ("= a + b", "= price * n", ">= start")
    )
    drawn = program.sample(2000, rng=0)
    assert shares_kept(drawn).min() > 0.99
    assert (drawn.min() >= table.min()).all()
    assert (drawn.max() <= table.max()).all()
    assert drawn.a.std() == pytest.approx(table.a.std(), rel=0.1)


def test_they_give_way_to_evidence(program):
    drawn = program.sample(300, {"total": 333, "amount": ">100"}, rng=0)
    assert set(drawn.total) == {333}
    assert drawn.amount.min() > 100
    assert shares_kept(drawn).min() > 0.9


@pytest.mark.parametrize("column", ["a", "total", "price", "n"])
def test_the_rest_of_an_equation_settles_a_gap(program, table, column):
    rows = table[4:]
    filled = program.impute(rows.assign(**{column: np.nan}), "mean")[column]
    assert np.isclose(filled, rows[column]).mean() > 0.97
    np.testing.assert_allclose(
        program.predict(rows, column)[filled % 1 == 0], filled[filled % 1 == 0]
    )


def test_drawn_fills_keep_them_and_what_was_given(program, table):
    blanked = table[4:].mask(np.random.default_rng(2).random(table[4:].shape) < 0.4)
    filled = program.impute(blanked, "draw", rng=0, probabilities=True)[table.columns]
    assert ((filled == blanked) | blanked.isna()).all(axis=None)
    assert shares_kept(filled).min() > 0.9


def relations_of(table):
    model = pgmbm.from_columns(table, types=dict.fromkeys(table, "ordered"))
    return [f"{each.name} {each}" for each in model.encoding.relations]


def test_a_rounded_conversion_is_found():
    celsius = np.random.default_rng(0).normal(10, 12, 300).round(1)
    assert "F = 1.8 C + 32" in relations_of({"C": celsius, "F": (1.8 * celsius + 32).round(1)})


def test_close_ties_and_rare_values_are_no_arithmetic():
    rng = np.random.default_rng(0)
    x, is_rare = rng.normal(size=500), rng.random((2, 500)) < 0.02
    table = {"x": (10 * x).round(), "near": (10 * x + rng.normal(size=500)).round()}
    table |= {"rare": is_rare[0] * x, "rarer": is_rare[1] * x, "far": 1000 + x[::-1]}
    assert relations_of(table) == []


def test_bounds_hold_even_where_they_contradict_an_order(program):
    rows = program.sample(200, {"start": ">2023-10-01", "end": "<2023-04-01"}, rng=0)
    assert rows.start.min() > pd.Timestamp("2023-10-01")
    assert rows.end.max() < pd.Timestamp("2023-04-01")
