import warnings

import numpy as np
import pytest

import pgmbm
from pgmbm import State, Unit, passes


def graded(count, seed):
    rng = np.random.default_rng(seed)
    grades = rng.integers(20, size=count)
    return np.column_stack([grades, rng.random(count) < 1 / (1 + np.exp((9.5 - grades) / 3))])


def machine():
    terms = {(State("grade", state), "passed"): 0.0 for state in range(20)} | {"passed": 0.0}
    terms |= {State("grade", state): 0.0 for state in range(20)}
    return pgmbm.Model.from_terms(terms, units={"grade": Unit("categorical", states=20)})


def test_tied_weights_stay_on_a_line_and_learn_a_trend_from_few_rows():
    scores = []
    for steps in ([], [passes.TieOrdered(units=["grade"], knots=2)]):
        program = pgmbm.compile(machine(), steps, backend="scipy")
        options = {"optimizer": "lbfgs", "epochs": 40, "weight_decay": 0.003, "data_biases": False}
        with warnings.catch_warnings(action="ignore"):
            program.fit(graded(80, 0), method="exact", **options)
        scores.append(program.log_likelihood(graded(3000, 1)).value)
    weights = [program.model.terms()[State("grade", state), "passed"] for state in range(20)]
    assert np.diff(weights) == pytest.approx(np.diff(weights).mean())
    assert np.diff(weights).mean() > 0.1
    assert scores[1] > scores[0] + 0.02


def test_two_ordered_units_share_a_grid_of_knots():
    table = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 200)), strict=True))
    model = pgmbm.from_columns(table, types=dict.fromkeys("xy", "ordered"))
    steps = [passes.AllFactors(order=2), passes.TieOrdered(knots=3)]
    assert len(pgmbm.compile(model, steps, rng=0).model.tied) == 9


@pytest.mark.parametrize(("units", "message"), [(["passed"], "no order"), (None, "name them")])
def test_a_unit_without_an_order_is_refused(units, message):
    with pytest.raises(pgmbm.PgmbmError, match=message):
        passes.TieOrdered(units=units).apply(machine())
