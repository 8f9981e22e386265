"""Pseudolikelihood, its penalties, the mean-field fit and standard errors."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from scipy.special import logsumexp
from typer.testing import CliRunner

import pgmbm
from pgmbm import Model, PgmbmError, State, Unit, passes
from pgmbm.backends.by_state.panels import Panels
from pgmbm.cli import app
from pgmbm.infer.runtime import Runtime
from pgmbm.ir import reference
from pgmbm.ir.parameters import mean_statistics, parameters, with_parameters
from pgmbm.train.objective import Batch, Job
from pgmbm.train.options import Training
from pgmbm.train.parameter_map import ParameterMap
from pgmbm.train.sparsity import Sparsity
from pgmbm.train.table_centring import TableCentring
from tests.strategies import DISCRETE, models, random_states, seeds

TO_THE_END = {"optimizer": "lbfgs", "epochs": 300, "weight_decay": 0, "tolerance": 1e-5}


def gradient(model, rows, weights, backend, method="pseudolikelihood", threads=1, k=1):
    options = Training(method=method)
    objective = options.objective()
    objective.start(Job(model, rows, options, Runtime(backend, threads), np.random.default_rng(0)))
    assert objective.backend == backend
    return objective.gradient(parameters(model), Batch(np.arange(len(rows)), weights), k)


def brute_force(model, rows, weights):
    total = 0.0
    for column, unit in enumerate(model.units.values()):
        if unit.role == "visible":
            others = [
                np.where(np.arange(model.n_units) == column, value, rows)
                for value in reference.values_of(unit)
            ]
            log_z = logsumexp([-reference.energy(model, each) for each in others], axis=0)
            total += weights @ (-reference.energy(model, rows) - log_z)
    return total


def drawn(model, count, rng):
    found = reference.enumerate_states(model)
    shares = np.exp(found.log_weights - logsumexp(found.log_weights))
    return found.states[np.random.default_rng(rng).choice(len(shares), count, p=shares)]


def potts(sizes, rng, scale=0.5):
    rng, units = np.random.default_rng(rng), [Unit("categorical", states=n) for n in sizes]
    biases = {State(i, a): rng.normal(0, scale) for i, n in enumerate(sizes) for a in range(n)}
    pairs = itertools.combinations(range(len(sizes)), 2)
    tables = {(i, j): rng.normal(0, scale, (sizes[i], sizes[j])) for i, j in pairs}
    return Model.from_terms(biases, units=dict(enumerate(units)), tables=tables)


@settings(max_examples=25)
@given(model=models(DISCRETE, ("visible", "visible", "input")), seed=seeds)
def test_the_plain_path_agrees_with_brute_force(model, seed):
    rng = np.random.default_rng(seed)
    rows, weights = random_states(model, rng), rng.random(8)
    vector, value = gradient(model, rows, weights, "scipy")
    assert value == pytest.approx(brute_force(model, rows, weights))
    step = 1e-5 * rng.normal(size=model.n_parameters)
    up, down = (
        brute_force(with_parameters(model, parameters(model) + move), rows, weights)
        for move in (step, -step)
    )
    assert vector @ step == pytest.approx((up - down) / 2, abs=1e-10)


MIXED = Model.from_terms(
    {"s": 0.3, "b": -0.4, ("s", "t"): 0.7, ("b", "s"): -0.6, (State("c", 1), "t"): 0.9},
    units={"s": Unit("spin"), "c": Unit("categorical", states=3), "t": Unit("spin")},
    tables={("b", "c"): [[0, 1, -1], [0.5, 0, 0.2]], "c": [0.1, 0.4, 0], ("s", "t"): np.eye(2)},
)
WIDE = pytest.param(potts([21, 5, 21], 0), marks=pytest.mark.slow)


GIVEN = Model.from_terms(
    {("x", "s"): 0.5, "x": 1.0, ("x", State("y", 1)): 2.0, ("s", State("y", 2)): -0.4},
    units={"x": Unit("spin", "input"), "s": Unit("spin"), "y": Unit("categorical", "input", 3)},
    tables={("x", "b"): np.eye(2), ("y", "b"): [[0, 1], [2, 0], [-1, 0]], "y": [0, 1, 2]},
)


@pytest.mark.parametrize("model", [MIXED, GIVEN, potts([3, 5, 2, 4, 3], 0), WIDE])
def test_gathering_by_state_agrees_with_the_plain_path(model, monkeypatch):
    monkeypatch.setattr("pgmbm.backends.by_state.kernels._WORTH_A_THREAD", 1)
    rows = random_states(model, rng := np.random.default_rng(0), 2500)
    weights = rng.random(2500) / 1000
    plain, fast = (gradient(model, rows, weights, backend) for backend in ("scipy", "numba"))
    np.testing.assert_allclose(fast.vector, plain.vector, atol=2e-5)
    assert fast.log_likelihood == pytest.approx(plain.log_likelihood, rel=1e-5)
    assert np.array_equal(gradient(model, rows, weights, "numba", threads=3).vector, fast.vector)


@pytest.mark.parametrize("model", [MIXED, potts([3, 5, 2, 4, 3], 0), WIDE])
def test_pairwise_pcd_gives_the_exact_gradient(model, monkeypatch):
    monkeypatch.setattr("pgmbm.lower.bonds._MIN_WEIGHTS", 1)
    rows, weights = random_states(model, np.random.default_rng(0)), np.full(8, 1 / 8)
    expected = mean_statistics(model, rows) - reference.enumerate_states(model).moments()
    method = {"pairwise_pcd": {"chains": 20_000}}
    one, three = (gradient(model, rows, weights, "numba", method, n, 20).vector for n in (1, 3))
    np.testing.assert_allclose(one, expected, atol=5 / 20_000**0.5)
    assert np.array_equal(one, three)


@pytest.mark.parametrize("method", ["pseudolikelihood", "pairwise_pcd"])
def test_a_resumed_run_ends_as_a_whole_one_does(method, tmp_path):
    rows, whole, cut = drawn(MIXED, 50, 0), pgmbm.compile(MIXED), pgmbm.compile(MIXED)
    whole.fit(rows, method=method, epochs=4, rng=0)
    for epochs in (2, 4):
        keep = {"checkpoint": tmp_path / "run.npz", "resume": epochs == 4}
        cut.fit(rows, method=method, epochs=epochs, rng=0, **keep)
    assert cut.model == whole.model != MIXED


def test_centred_tables_move_as_centred_products_do():
    tables, rng = potts([3, 2, 3], 0), np.random.default_rng(0)
    products = passes.PruneByEffect(n_weights=tables.n_weights).apply(tables, data=[[0, 0, 0]])
    means, states, steps = rng.random(8), random_states(tables, rng), []
    for model in (tables, products):
        centring = TableCentring(model, ParameterMap(model, Training(method="cd"), np.empty(0)))
        centring.move_to(means)
        centring.gradient(step := mean_statistics(model, states))
        centring.step(step)
        steps.append(with_parameters(model, step).energy(states))
    assert not products.table_groups
    np.testing.assert_allclose(*steps, atol=1e-5)


def test_l1_finds_a_sparse_hypergraph():
    truth = {(0, 1): 0.6, (1, 2, 3): -0.5}
    rows = drawn(Model.from_terms(truth, unit_type="spin"), 600, 0)
    empty = Model.from_terms(dict.fromkeys(range(4), 0), unit_type="spin")
    program = pgmbm.compile(empty, [passes.AllFactors(2), passes.AllFactors(3)], rng=0)
    program.fit(rows, method={"pseudolikelihood": {"l1": 0.25}}, **TO_THE_END)
    program.fit(rows, method="pseudolikelihood", **TO_THE_END)
    found = {key: weight for key, weight in program.model.terms().items() if len(key) > 1}
    assert found == pytest.approx(truth, abs=0.25)


@pytest.mark.slow
def test_the_group_penalty_removes_whole_tables():
    full = potts([3, 3, 3], 0, scale=0)
    truth = Model.from_terms({}, units=full.units, tables={(0, 2): 1.5 * np.eye(3)})
    program = pgmbm.compile(full)
    program.fit(drawn(truth, 500, 0), method={"pseudolikelihood": {"group": 0.15}}, **TO_THE_END)
    assert list(program.model.tables) == [(0, 2)]


def test_a_group_is_all_the_weights_of_a_set_of_units():
    value, slope = Sparsity(MIXED, 0.5, 2).at(parameters(MIXED))
    lengths = np.sqrt([0.7**2 + 2, 0.6**2, 0.9**2, 2.29])
    assert value == pytest.approx(0.5 * 6.9 + 2 * lengths.sum(), abs=0.01)
    assert slope[:2].tolist() == [0, 0]


def test_mean_field_is_right_for_weak_couplings():
    truth = potts([3, 2, 3], 0, scale=0.08)
    found = reference.enumerate_states(truth)
    weights = np.exp(found.log_weights)
    fitted = pgmbm.fit_mean_field(truth, found.states, pseudocount=0, sample_weight=weights)
    errors = fitted.energy(found.states) + found.log_weights
    assert errors.std() < 0.1 * found.log_weights.std()
    with pytest.raises(PgmbmError, match="raise pseudocount"):
        pgmbm.fit_mean_field(truth, found.states[:5], pseudocount=0)


@pytest.mark.parametrize("fitted_by", ["likelihood", "pseudolikelihood"])
def test_the_error_of_a_log_odds_ratio_is_woolf_s(fitted_by, tmp_path):
    counts = np.array([30, 10, 20, 40])
    rows = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], counts, axis=0)
    model = Model.from_terms({}, tables={("a", "b"): np.log(counts).reshape(2, 2)})
    model.save(tmp_path / "model.npz")
    np.savetxt(tmp_path / "rows.csv", rows, "%d", ",", header="a,b", comments="")
    words = f"interactions {tmp_path}/model.npz --data {tmp_path}/rows.csv --fitted-by {fitted_by}"
    (term,) = json.loads(CliRunner().invoke(app, f"{words} --json").stdout)["interactions"]
    assert term["stderr"] == pytest.approx(np.sqrt((1 / counts).sum()))
    assert "+/- 0.46" in CliRunner().invoke(app, words).stdout


TABLE = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [30, 10, 20, 40], axis=0)
FITTED = Model.from_terms({}, tables={("a", "b"): np.log([[30, 10], [20, 40]])})


def test_too_many_weights_for_a_matrix_are_resampled_to_the_same_error(monkeypatch):
    monkeypatch.setattr("pgmbm.train.standard_errors._MOST_PARAMETERS", 3)
    found = pgmbm.compile(FITTED).interactions(data=TABLE, fitted_by="pseudolikelihood", rng=0)
    assert found[0].stderr == pytest.approx(0.456, rel=0.3)
    assert "errors from 50 fits to resampled rows" in str(found)


def test_resampling_repeats_the_fit_that_it_is_told_of(tmp_path):
    FITTED.save(tmp_path / "model.npz")
    np.savetxt(tmp_path / "rows.csv", TABLE, "%d", ",", header="a,b", comments="")
    words = f"interactions {tmp_path}/model.npz --data {tmp_path}/rows.csv --resamples 6 --json"
    penalised = "'{method: pseudolikelihood, optimizer: lbfgs, epochs: 20, weight_decay: 5}'"
    found = json.loads(CliRunner().invoke(app, f"{words} --seed 0 --fitted-by {penalised}").stdout)
    assert found["errors_from"] == "6 fits to resampled rows"
    assert 0 < found["interactions"][0]["stderr"] < 0.1
    assert "'epoch'" in CliRunner().invoke(app, f"{words} --fitted-by '{{epoch: 1}}'").stderr


def test_refits_that_stop_short_are_told_of():
    short = {"method": "pseudolikelihood", "epochs": 1, "tolerance": 1e-9}
    with pytest.warns(pgmbm.PgmbmWarning, match="2 of 2 fits .* did not converge"):
        pgmbm.compile(FITTED).interactions(data=TABLE, fitted_by=short, resamples=2, rng=0)


@pytest.mark.slow
def test_resampled_errors_are_the_spread_of_fits_to_fresh_rows_behind_a_hidden_unit():
    from benchmarks.potts import fits_with_hidden

    *fits, last = (found for found, _ in fits_with_hidden([None] * 60 + [60]))
    spread = np.std([[each[pair].coefficient for pair in last] for each in fits], axis=0, ddof=1)
    assert np.mean([term.stderr for term in last.values()]) == pytest.approx(spread.mean(), rel=0.3)


def test_what_the_rows_do_not_determine_has_an_infinite_error():
    program = pgmbm.compile(Model.from_terms({"a": 0, "b": 0, ("a", "b"): 1.0}))
    (term,) = program.interactions(data=[[0, 0], [0, 1], [1, 1]], fitted_by="likelihood")
    assert term.stderr == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "pseudolikelihood"])
def test_ninety_percent_intervals_cover_the_truth(method):
    from benchmarks.potts import covered

    assert 0.85 <= covered(method, repeats=100) <= 0.95


@pytest.mark.parametrize(
    ("model", "rows", "how", "message"),
    [
        (pgmbm.rbm(2, 1, rng=0), [[0, 1]], {}, "without hidden units"),
        (MIXED, [[1, 0, 1, np.nan]], {}, "'b' has a missing value"),
        (MIXED, [[1, 0, 1, 0.5]], {}, "'b' has 0.5"),
        (MIXED, [[1, 0, 1, 0]], {"method": {"pseudolikelihood": {"l1": 1}}}, "need optimizer="),
        (GIVEN, [[1, 1, 0, 0]], {"method": "pairwise_pcd"}, "nor input units"),
    ],
)
def test_what_cannot_be_trained_is_refused(model, rows, how, message):
    with pytest.raises(PgmbmError, match=message):
        pgmbm.compile(model).fit(rows, **{"method": "pseudolikelihood"} | how)


def test_collecting_is_the_transpose_of_spreading():
    panels, rng = Panels(MIXED, "this"), np.random.default_rng(0)
    other = panels.zeros()
    other.couplings[:] = rng.normal(size=other.couplings.shape)
    spread = (panels.spread(parameters(MIXED)).couplings * other.couplings).sum()
    assert spread == pytest.approx(parameters(MIXED) @ panels.collect(other), abs=1e-4)
