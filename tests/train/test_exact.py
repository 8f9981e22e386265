import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings

import pgmbm
from pgmbm import Model, PgmbmError, PgmbmWarning, State, Unit, passes
from pgmbm.ir.errors import DivergenceError
from pgmbm.ir.parameters import mean_statistics, parameters, with_parameters
from pgmbm.ir.reference import enumerate_states
from pgmbm.ir.units import Role
from pgmbm.train.options import Training
from pgmbm.train.parameter_map import ParameterMap
from pgmbm.train.preparation import require_trainable
from tests.strategies import DISCRETE, models, random_states, seeds

ROOT = Path(__file__).parents[2]
ROLES = ("visible", "hidden", "input")
LBFGS = {"optimizer": "lbfgs", "epochs": 300}
PLAIN_STEP = {"epochs": 1, "momentum": 0, "weight_decay": 0}
EVEN = np.array([row for row in itertools.product((0, 1), repeat=3) if sum(row) % 2 == 0])

few_rows = pytest.mark.filterwarnings("ignore:the best weight is infinite")


def fit(model, rows, method="exact", backend="scipy", rng=0, **options):
    program = pgmbm.compile(model, backend=backend)
    history = program.fit(rows, method=method, rng=rng, **options)
    return program.model, history


def blank(labels, order, unit_type="spin", **more):
    scopes = [s for m in range(1, order + 1) for s in itertools.combinations(labels, m)]
    return Model.from_terms(dict.fromkeys(scopes, 0.0), unit_type=unit_type, **more)


def coded(bits, unit_type):
    return 2 * np.asarray(bits) - 1 if unit_type == "spin" else np.asarray(bits)


def draw(model, count, seed=0):
    return pgmbm.compile(model, backend="scipy").sample(count, rng=seed)


def brute_log_likelihood(model, rows):
    total = 0
    for row in rows:
        seen = dict(zip(model.observed_labels, row, strict=True))
        inputs = {label: x for label, x in seen.items() if model.units[label].role == "input"}
        total += enumerate_states(model, seen).log_partition
        total -= enumerate_states(model, inputs).log_partition
    return total / len(rows)


def possible_rows(model, rng, count):
    states = random_states(model, rng, 10 * count)
    rows = states[np.isfinite(model.energy(states))][:count, model.units.observed]
    assume(len(rows) == count and (model.units.role == Role.VISIBLE).any() and model.n_parameters)
    return rows


def gradient(model, rows, rate=1.0, **options):
    trained, _ = fit(model, rows, learning_rate=rate, **PLAIN_STEP, **options)
    return (parameters(trained) - parameters(model)) / rate


def mixed_model():
    rng = np.random.default_rng(1)
    units = {
        "x": Unit("spin", role="input"),
        "a": Unit("binary"),
        "b": Unit("spin"),
        "c": Unit("categorical", states=3),
        "g": Unit("spin", role="hidden"),
        "h": Unit("binary", role="hidden"),
    }
    scopes = [*"abgh", "xa", "xg", "ab", "ag", "bh", "gh", "xbh", "abg"]
    terms = {tuple(scope): rng.uniform(-0.8, 0.8) for scope in scopes}
    terms[State("c", 1), "g"] = 0.7
    model = Model.from_terms(terms, units=units, tables={("a", "c"): rng.uniform(-1, 1, (2, 3))})
    return model, random_states(model, rng, 200)[:, model.units.observed]


@few_rows
@given(models(roles=ROLES, min_units=2, hard_zeros=True), seeds)
@pytest.mark.slow
def test_the_gradient_is_that_of_the_brute_force_likelihood(model, seed):
    try:
        require_trainable(model)
    except PgmbmError:
        assume(False)
    rng, rate = np.random.default_rng(seed), 1e-4
    rows = possible_rows(model, rng, 4)
    options = {"learning_rate": rate, "sigma": "learn", **PLAIN_STEP}
    start = fit(model, rows, **options | {"epochs": 0})[0]  # within sigma's floor
    # A first step that stays put leaves the second to the moments that were kept from it.
    trained, history = fit(start, rows, **options | {"epochs": 2, "learning_rate": [0, rate]})
    expected = brute_log_likelihood(start, rows)
    assert [epoch.log_likelihood for epoch in history] == pytest.approx([expected] * 2)

    is_seen = model.units.role[model.units.gaussians] == Role.VISIBLE
    before, after = (
        ParameterMap(m, Training(method="cd", sigma="learn"), 1e-9 * is_seen)
        for m in (start, trained)
    )
    direction = rng.normal(size=len(before.values))
    direction[before.fixed] = 0
    moved = (before.parameters(before.values + step * direction) for step in (1e-5, -1e-5))
    up, down = (brute_log_likelihood(with_parameters(start, vector), rows) for vector in moved)
    found = (after.values - before.values) / rate @ direction
    assert found == pytest.approx((up - down) / 2e-5, rel=1e-5, abs=1e-6)


def test_both_backends_give_one_gradient():
    model, rows = mixed_model()
    assert gradient(model, rows, backend="numba") == pytest.approx(gradient(model, rows), abs=1e-12)


def test_batches_add_up_to_the_whole():
    model, rows = mixed_model()
    weights = np.random.default_rng(0).uniform(size=len(rows))
    whole = gradient(model, rows, sample_weight=weights)
    pieces = gradient(model, rows, 1e-7, sample_weight=weights, batch_size=60)
    assert pieces * 60 / len(rows) == pytest.approx(whole, abs=1e-6)
    whole, pieces = (fit(model, rows, epochs=0, batch_size=size)[1].moments for size in (None, 60))
    assert pieces.largest_gap == pytest.approx(whole.largest_gap)


@few_rows
def test_statistics_are_not_stale():
    model = Model.from_terms({("v", "h"): 2, ("v",): -1}, units={"h": Unit(role="hidden")})
    assert gradient(model, [[1]])[-1] == pytest.approx(0.346350, abs=1e-6)


def test_momentum_follows_the_papers_rule():
    model, rows = mixed_model()
    eta, alpha = 0.2, 0.1
    expected, step = model, 0
    for _ in range(4):
        step = eta * (1 - alpha) * gradient(expected, rows) + alpha * step
        expected = with_parameters(model, parameters(expected) + step)
    options = {"learning_rate": eta * (1 - alpha), "momentum": alpha, "weight_decay": 0}
    assert parameters(fit(model, rows, epochs=4, **options)[0]) == pytest.approx(
        parameters(expected)
    )


@pytest.mark.parametrize("unit_type", ["spin", "binary"])
def test_parity_needs_the_third_order(unit_type):
    rows = coded(EVEN, unit_type)
    second, _ = fit(blank("abc", 2, unit_type), rows, weight_decay=0, **LBFGS)
    with pytest.warns(PgmbmWarning, match="infinite"):
        third, _ = fit(passes.AllFactors(3).apply(second, rng=0), rows, weight_decay=0, **LBFGS)
    assert -np.log(4) - brute_log_likelihood(second, rows) == pytest.approx(np.log(2))
    assert -np.log(4) - brute_log_likelihood(third, rows) < 1e-3


@few_rows
@pytest.mark.parametrize("options", [{"epochs": 500, "learning_rate": 0.5}, LBFGS])
def test_parity_is_learnt_under_the_default_penalty(options):
    model, history = fit(blank("abc", 3), 2 * EVEN - 1, **options)
    assert -np.log(4) - brute_log_likelihood(model, 2 * EVEN - 1) < 1e-3
    assert history.moments.met


def test_the_parity_spec_runs():
    with pytest.warns(PgmbmWarning, match="infinite"):
        metrics = pgmbm.run(ROOT / "specs/parity.yaml").metrics
    assert metrics["train_log_likelihood"] == pytest.approx(-np.log(4), abs=1e-3)


@pytest.fixture(scope="module")
def planted():
    rng = np.random.default_rng(0)
    scopes = [(i,) for i in range(20)] + [(i, (i + d) % 20) for i in range(20) for d in (1, 3)]
    scopes += [(i, i + 1, i + 4) for i in range(0, 16, 2)]
    model = Model.from_terms({s: rng.uniform(-0.4, 0.4) for s in scopes}, unit_type="spin")
    return model, with_parameters(model, 0 * parameters(model)), draw(model, 20_000)


@pytest.mark.parametrize("options", [{"epochs": 300, "learning_rate": 0.5}, LBFGS])
def test_planted_couplings_are_recovered(planted, options):
    truth, start, rows = planted
    model, history = fit(start, rows, tolerance=1e-6, **options)
    statistics = np.hstack([rows[:, truth.factors(m)[0]].prod(axis=2) for m in (1, 2, 3)])
    errors = np.sqrt(np.diag(np.linalg.inv(np.cov(statistics.T))) / len(rows))  # Cramér-Rao
    assert errors.max() < 0.015
    assert (np.abs(parameters(model) - parameters(truth)) < 5.7 * errors).all()
    assert history.moments.met
    assert history.moments.unbounded == ()


def test_an_unfinished_fit_has_unmet_moments(planted):
    _, start, rows = planted
    model, history = fit(start, rows, epochs=2)
    free, seen = pgmbm.compile(model).moments().value, mean_statistics(model, rows)
    gaps = {scope: abs(free[scope] - mean) for scope, mean in zip(free, seen, strict=True)}
    assert not history.converged
    assert not history.moments.met
    assert gaps[history.moments.unmet[0]] == max(gaps.values())


def test_a_rate_that_overshoots_is_reported():
    rows = draw(Model.from_terms({("a", "b"): 0.3}, unit_type="spin"), 2000)
    with pytest.warns(PgmbmWarning, match="lower learning_rate"):
        assert not fit(blank("ab", 2), rows, epochs=50, learning_rate=4)[1].moments.met


def test_a_model_too_wide_to_sum_is_refused():
    with pytest.raises(pgmbm.BudgetError, match=r'width.*method="cd"'):
        fit(blank(range(60), 2), np.ones((2, 60)))


def test_the_true_model_meets_the_moments_at_the_stated_rate():
    truth = Model.from_terms({"a": 0.3, ("a", "b"): 1, ("b", "c"): -1, ("a", "b", "c"): 0.5})
    rows = draw(truth, 100 * 400).reshape(100, 400, 3)
    checks = [fit(truth, part, epochs=0)[1].moments for part in rows]
    assert sum(not check.met for check in checks) <= 19
    assert 1 < np.mean([check.largest_gap for check in checks]) < 1.8


def test_a_frozen_factor_asks_about_a_moment_that_the_model_lacks():
    terms = {("a", "b", "c"): 0.3, ("c", "d"): 0.3}
    rows = draw(Model.from_terms(terms, unit_type="spin"), 5000)
    model = blank("abcd", 3, frozen=itertools.combinations("abcd", 3))
    check = fit(model, rows, **LBFGS)[1].moments
    assert check.met
    assert check.unmet_frozen[0] == ("a", "b", "c")
    assert ("a", "c", "d") not in check.unmet_frozen


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_a_wrong_sigma_is_reported_at_any_scale(scale):
    rows = np.random.default_rng(0).normal(0, 2 * scale, (500, 1))
    model = Model.from_terms({"x": 0}, units={"x": Unit("gaussian", sigma=scale)})
    assert fit(model, rows, epochs=0)[1].moments.unmet_frozen == (("x", "x"),)


def test_the_inverse_ising_example_finds_its_triplets(capsys):
    found = runpy.run_path(str(ROOT / "examples/inverse_ising.py"))
    assert sorted(found["chosen"]) == [(2, 3, 4), (9, 10, 11), (15, 16, 17)]
    assert found["error"] < 0.04
    assert "moments met: True; triplets unexplained: []" in capsys.readouterr().out


@few_rows
@settings(max_examples=25)
@given(models(DISCRETE, ROLES, min_units=2, hard_zeros=True), seeds)
@pytest.mark.slow
def test_lbfgs_converges_and_keeps_hard_zeros(model, seed):
    rows = possible_rows(model, np.random.default_rng(seed), 12)
    trained, history = fit(model, rows, weight_decay=0.01, **LBFGS)
    assert history.converged
    assert history[-1].gradient < 1e-6
    assert np.array_equal(np.isinf(parameters(trained)), np.isinf(parameters(model)))


def test_lbfgs_finds_the_optimum_within_bounds(planted):
    _, start, rows = planted
    bounds = {"weight_bound": 0.2, "bias_bound": 0.1}
    model, history = fit(start, rows, **bounds, **LBFGS)
    slow, _ = fit(start, rows, epochs=60, learning_rate=0.5, **bounds)
    assert history.converged
    assert len(history) < 40
    assert np.abs(model.factors(2)[1]).max() == 0.2
    assert parameters(model) == pytest.approx(parameters(slow), abs=1e-6)


def correlated_rows():
    covariance = np.array([[1, 1.9, 0], [1.9, 4, 0.2], [0, 0.2, 0.5]])
    return np.random.default_rng(0).multivariate_normal([1, -2, 0], covariance, 1000)


def test_lbfgs_fits_a_multivariate_normal_near_the_edge_of_stability():
    rows = correlated_rows()
    model, history = fit(blank("xyz", 2, "gaussian"), rows, sigma="learn", weight_decay=0, **LBFGS)
    exact = enumerate_states(model)
    assert history.converged
    assert history.moments.met
    assert exact.states[0] == pytest.approx(rows.mean(axis=0), abs=1e-4)
    assert exact.covariances[0] == pytest.approx(np.cov(rows.T, bias=True), abs=1e-4)


@pytest.mark.parametrize("batch_size", [None, 100])
def test_a_step_past_that_edge_is_reported_as_divergence(batch_size):
    with pytest.raises(DivergenceError, match="Lower learning_rate"):
        fit(blank("xyz", 2, "gaussian"), correlated_rows(), learning_rate=1, batch_size=batch_size)


def test_a_learnt_sigma_stops_at_its_floor():
    rows = np.array([[-1.0], [1.0]] * 10)
    units = {"x": Unit("gaussian"), "h": Unit("spin", role="hidden")}
    model = Model.from_terms({("x", "h"): 1}, units=units)
    trained, history = fit(model, rows, sigma="learn", **LBFGS)
    assert history.converged
    assert trained.units["x"].sigma == pytest.approx(0.1)


@pytest.mark.parametrize("options", [{"epochs": 20}, LBFGS, {"method": "annealing", "epochs": 3}])
def test_frozen_factors_stay_bit_for_bit(options):
    terms = {("a", "b"): 1 / 3, ("a", "x"): 0.1, "a": 0.2, "x": 0.3, ("b", "x"): 0.1}
    table = np.log([[1, 2], [3, 5]])
    frozen = [("a", "b"), ("a", "x"), ("b", "c")]
    units = {"x": Unit("gaussian", sigma=0.7)}
    model = Model.from_terms(terms, units=units, tables={("b", "c"): table}, frozen=frozen)
    rows = random_states(model, np.random.default_rng(0), 50)
    trained, _ = fit(model, rows, sigma="learn", weight_bound=0.2, **options)
    same = {scope for scope, weight in trained.terms().items() if weight == model.terms()[scope]}
    assert same == {("a", "b"), ("x", "a")}
    assert np.array_equal(trained.tables["b", "c"], table)


@pytest.mark.parametrize("options", [{"epochs": 300, "learning_rate": 0.5}, LBFGS])
def test_hidden_spins_leave_zero(options):
    units = {"h": Unit("spin", role="hidden")}
    model = Model.from_terms({(v, "h"): 0 for v in "abc"}, unit_type="spin", units=units)
    rows = [[1, 1, 1], [-1, -1, -1]]
    assert brute_log_likelihood(fit(model, rows, **options)[0], rows) > -np.log(2) - 0.01


@pytest.mark.parametrize("unit_type", ["spin", "binary"])
@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(0, 0), (0, 1), (1, 0)], id="never on together"),
        pytest.param([(1, 1), (0, 1), (1, 0)], id="never off together"),
        pytest.param([(0, 0), (1, 1)], id="duplicated"),
    ],
)
def test_an_infinite_optimum_is_held_and_named(unit_type, pairs):
    rows = coded([(*pair, c) for pair in pairs for c in (0, 1)], unit_type)
    with pytest.warns(PgmbmWarning, match=r"infinite for 1 of the terms \(.*a.*b"):
        model, history = fit(blank("abc", 2, unit_type), rows, **LBFGS)
    assert history.converged
    assert history.moments.unbounded == (("a", "b"),)
    assert np.abs(parameters(model)).max() < 20


def test_an_unseen_state_that_the_model_cannot_rule_out_is_no_infinite_optimum():
    rows = [[-1, -1], [-1, 1], [1, -1]]
    for model in (Model.from_terms({("a", "b"): 0}, unit_type="spin"), blank("ab", 2, frozen="a")):
        assert fit(model, rows, weight_decay=0, **LBFGS)[1].moments.unbounded == ()


def test_an_unseen_table_entry_is_named():
    model = Model.from_terms({}, tables={("a", "b"): [[0, 0], [0, -np.inf]]})
    with pytest.warns(PgmbmWarning, match="infinite"):
        check = fit(model, [[0, 0], [0, 1]], **LBFGS)[1].moments
    assert check.unbounded == ((State("a", 1), State("b", 0)),)


@few_rows
def test_rows_of_zero_weight_do_not_count():
    model = blank("abc", 2, "binary")
    weighted, _ = fit(model, EVEN, sample_weight=[0, 0, 0, 2], batch_size=1)
    assert weighted == fit(model, EVEN[3:])[0] != model
    with pytest.raises(PgmbmError, match="not all zero"):
        fit(model, EVEN, sample_weight=[0] * 4)


@few_rows
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, bool, np.float16])
def test_a_narrow_dtype_does_not_overflow(dtype):
    found = gradient(blank("ab", 2, "binary"), np.ones((300, 2), dtype))
    assert found == pytest.approx([1 - 0.5, 1 - 0.5, 1 - 0.25])


def test_rows_that_a_table_cannot_take_are_refused():
    units = {"a": Unit(role="input")}
    model = Model.from_terms({}, units=units, tables={("a", "b"): [[0, 0], [0, -np.inf]]})
    with pytest.raises(PgmbmError, match="breaks a hard constraint"):
        fit(model, [[0, 1], [1, 1]])
    program = pgmbm.compile(model)
    for call, row in ((program.predict, [0.7]), (program.transform, [0.7, 0])):
        with pytest.raises(PgmbmError, match=r"'a': found 0\.7"):
            call([row])
    with pytest.raises(PgmbmError, match=r"'b': found 0\.7"):
        fit(model, [[0, 0.7]])


@given(models(roles=ROLES, min_units=3), seeds)
def test_predictions_match_brute_force(model, seed):
    inputs, outputs = ([k for k, u in model.units.items() if u.role == r] for r in ROLES[::-2])
    assume(inputs and outputs)
    rows = random_states(model, np.random.default_rng(seed), 3)[:, model.units.inputs]
    program = pgmbm.compile(model, backend="scipy")
    types = [model.units[label].type for label in outputs]
    for row, predicted in zip(rows, program.predict(rows), strict=True):
        marginals = enumerate_states(model, dict(zip(inputs, row, strict=True))).marginals()
        columns = []
        for label, kind, value in zip(outputs, types, predicted, strict=True):
            found = marginals[label]
            if kind == "gaussian":
                assert value == pytest.approx(found[0])
            else:
                assert found[max(0, int(value))] == pytest.approx(found.max())
                assert (value == -1) <= (kind == "spin") <= (value != 0)
            columns += list(found if kind == "categorical" else found[1:])
        if "gaussian" not in types:
            assert program.predict_proba(row)[0] == pytest.approx(columns)


def test_prediction_says_what_it_needs():
    with pytest.raises(PgmbmError, match="role is 'input'"):
        pgmbm.compile(blank("ab", 2)).predict([[1]])
    program = pgmbm.compile(blank("ab", 2, "gaussian", units={"a": Unit(role="input")}))
    with pytest.raises(PgmbmError, match="Gaussian outputs have no probabilities"):
        program.predict_proba([[1]])
    with pytest.raises(PgmbmError, match="2 columns, but the model has 1 input"):
        program.predict([[1, 0]])
    assert program.predict(np.empty((0, 1))).shape == (0, 1)


@pytest.mark.parametrize("backend", ["scipy", "numba"])
@pytest.mark.parametrize("options", [{}, {"k": 4}, {"temperatures": [1] * 8 + [3, 30]}])
def test_annealing_has_the_exact_gradient_as_its_mean(backend, options):
    model, rows = mixed_model()
    copies = np.tile(rows, (200, 1))
    found = gradient(model, copies, method="annealing", backend=backend, **options)
    assert found == pytest.approx(gradient(model, rows), abs=5.5 * np.sqrt(2 / len(copies)))


def test_annealing_by_default_ends_in_equilibrium():
    model = Model.from_terms({"a": 0.5, ("a", "b"): 1, ("b", "c"): 1}, unit_type="spin")
    rows = -np.ones((100_000, 3))
    exact = mean_statistics(model, rows[:1]) - enumerate_states(model).moments()
    found = gradient(model, rows, method="annealing")
    assert found == pytest.approx(exact, abs=5.5 / np.sqrt(len(rows)))
