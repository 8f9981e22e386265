import numpy as np
import pytest
from scipy import stats

import pgmbm
from pgmbm import Constraint, Model, PgmbmError, Unit
from pgmbm.passes import Codebook, Dense

UNITS = {"x": Unit("gaussian", sigma=2.0), "y": Unit("gaussian"), "a": Unit(role="input")}
ROWS = np.array([[50, -120, 0]] * 3 + [[52, -119, 1], [np.nan, 7, 1]])


def test_it_is_a_mixture_about_the_rows_values_in_their_shares():
    model = Codebook(["y", "x"]).apply(Model.from_terms({}, units=UNITS), data=ROWS)
    points = np.array([[50, -120, 0], [51, -118.5, 1]])
    parts = [stats.norm.pdf(points[:, :2], ROWS[i, :2], [2, 1]).prod(axis=1) for i in (0, 3)]
    expected = np.log(0.75 * parts[0] + 0.25 * parts[1])
    np.testing.assert_allclose(pgmbm.compile(model).log_prob(points).value, expected, atol=1e-8)


def test_training_learns_which_value_to_expect_and_moves_none():
    rows = np.array([[50, -120, 0], [-30, 20, 1]] * 5, float)
    steps = [Codebook(["x", "y"]), Dense(("a", "code"))]
    program = pgmbm.compile(Model.from_terms({}, units=UNITS), steps, data=rows, rng=0)
    program.fit(rows, method="exact", optimizer="lbfgs", epochs=30, weight_decay=1e-6)
    np.testing.assert_allclose(program.predict([[0], [1]]), rows[:2, :2], atol=0.1)


def test_it_keeps_constraints():
    units = {"x": Unit("gaussian"), "b": Unit()}
    model = Model.from_terms({}, units=units, constraints={"on": Constraint(["b"], equals=1)})
    assert Codebook("x").apply(model, data=[[3, 1]]).energy([[3, 0, 0]]) == np.inf


@pytest.mark.parametrize(
    ("step", "terms", "data", "message"),
    [
        (Codebook("a"), {}, ROWS, "'a' is not one"),
        (Codebook("x"), {("x", "a"): 1}, ROWS, "'x' is not one"),
        (Codebook("x", name="y"), {}, ROWS, "a new label"),
        (Codebook("x"), {}, None, "give data"),
        (Codebook("x"), {}, ROWS[4:], "0 distinct values"),
        (Codebook("x"), {}, np.arange(5000)[:, None] * [1, 0, 0], "5,000 distinct values"),
    ],
)
def test_refusals(step, terms, data, message):
    with pytest.raises(PgmbmError, match=message):
        step.apply(Model.from_terms(terms, units=UNITS), data=data)
