import itertools

import numpy as np
import pandas as pd
import pytest

import pgmbm
from pgmbm import Budget, Model, PgmbmError, PgmbmWarning, Unit, passes

UNITS = {
    "a": Unit("categorical", states=3),
    "b": Unit("spin"),
    "c": Unit(),
    "d": Unit("categorical", states=4),
    "h": Unit(role="hidden"),
}
STATES = np.array(list(itertools.product(range(3), (-1, 1), range(2), range(4), range(2))))
ROWS = np.array([[np.nan, b, c, 0] for b in (-1, 1) for c in (0, 1, np.nan)])
PLAIN = {
    "zero_one": lambda truth, guess: truth != guess,
    "absolute": lambda truth, guess: abs(truth[0] - guess[0]) + abs(truth[1] - guess[1]),
    "squared": lambda truth, guess: (truth[0] - guess[0]) ** 2 + (truth[1] - guess[1]) ** 2,
}


@pytest.fixture(scope="module")
def program():
    model = Model.from_terms({}, units=UNITS)
    return pgmbm.compile(model, [passes.AllFactors(2, scale=1.0)], rng=0, backend="scipy")


@pytest.mark.parametrize("among", [None, [(3, 0), (0, 2), (1, 1), (2, 0)]])
@pytest.mark.parametrize("name", PLAIN)
def test_it_agrees_with_brute_force(program, name, among):
    weights, loss = np.exp(-program.model.energy(STATES)), PLAIN[name]
    candidates, expected = among or list(itertools.product(range(4), range(3))), []
    for _, b, c, _ in ROWS:
        agrees = (STATES[:, 1] == b) & ((STATES[:, 2] == c) | np.isnan(c))
        odds = {t: weights[agrees & (STATES[:, [3, 0]] == t).all(1)].sum() for t in candidates}
        risks = [sum(p * loss(truth, guess) for truth, p in odds.items()) for guess in candidates]
        expected.append(list(candidates[np.argmin(risks)]))
    for given in (name, loss):
        assert program.decide(ROWS, ["d", "a"], given, among=among).tolist() == expected


def test_a_table_keeps_its_labels_and_a_frame_of_losses_is_read_by_them():
    table = pd.DataFrame({"size": [1, 2, 2, 4] * 20, "box": ["s", "s", "l", "l"] * 20})
    program = pgmbm.compile(pgmbm.from_columns(table), [passes.Regressions()], data=table, rng=0)
    asked = pd.DataFrame({"size": [1, 2, 4]}, index=[7, 8, 9])
    for order in (["s", "l"], ["l", "s"]):
        costs = pd.DataFrame([[0, 1], [4, 0]], ["s", "l"], ["s", "l"]).loc[order, order]
        assert program.decide(asked, "box", costs).to_dict() == {7: "s", 8: "l", 9: "l"}
        assert program.decide(asked, "box", costs.T, among=order).tolist() == ["s", "s", "l"]
    found = program.decide(table[:1], ["size"], lambda truth, guess: max(truth - guess, 0))
    assert found.to_dict("list") == {"size": [4]}
    with pytest.raises(PgmbmError, match="needs numbers"):
        program.decide(asked, "box", "absolute")


def test_a_range_stands_for_its_mean():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.lognormal(0, 1.2, 400).round(2), "y": rng.integers(0, 2, 400)})
    model = pgmbm.from_columns(table, types={"x": "ordered"})
    program = pgmbm.compile(model, [passes.Regressions()], data=table, rng=0)
    median, mean = (program.decide(table[:1], "x", loss)[0] for loss in ("absolute", "squared"))
    assert table.x.quantile(0.35) < median < table.x.quantile(0.65) < mean


def test_sampled_weights_are_announced():
    units = {"v": Unit()} | {i: Unit(role="hidden") for i in range(24)}
    steps, budget = [passes.AllFactors(2)], Budget(seconds=1e-6)
    model = Model.from_terms({}, units=units)
    program = pgmbm.compile(model, steps, rng=0, budget=budget, backend="scipy")
    with pytest.warns(PgmbmWarning, match="were sampled"):
        program.decide([[0]], "v", "zero_one", rng=0)


@pytest.mark.parametrize(
    ("columns", "loss", "among", "message"),
    [
        ("h", "zero_one", None, "not a visible unit"),
        ([], "zero_one", None, "selects no column"),
        ("a", "squred", None, "squared"),
        ("a", "great_circle", None, "two columns"),
        ("a", np.eye(2), None, "3 x 3"),
        ("a", lambda truth, guess: np.nan, None, "finite"),
        ("a", None, None, "finite"),
        ("a", "zero_one", [0, 0], "repeats"),
        ("a", "zero_one", [], "0 candidates"),
        ("a", "zero_one", [5], "'a'"),
        ("a", "zero_one", [[0, 1]], "1 values each"),
    ],
)
def test_refusals(program, columns, loss, among, message):
    with pytest.raises(PgmbmError, match=message):
        program.decide(ROWS, columns, loss, among=among)


def test_rows_and_columns_with_no_candidate_are_refused():
    model = Model.from_terms({}, tables={("a", "b"): [[0, 0], [-np.inf, -np.inf]]})
    with pytest.raises(PgmbmError, match="row 1 breaks a hard constraint"):
        pgmbm.compile(model).decide([[0, 0], [1, 0]], "b", "zero_one")
    with pytest.raises(PgmbmError, match="continuous"):
        pgmbm.compile(Model.from_terms({"x": 1}, unit_type="gaussian")).decide(
            [[0]], "x", "squared"
        )
