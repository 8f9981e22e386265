"""The one loop, with the estimators that run chains."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given

import pgmbm
from pgmbm import Model, PgmbmError, Unit, passes
from pgmbm.backends import BACKENDS
from pgmbm.ir import reference
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.train.options import Training
from pgmbm.train.parameter_map import ParameterMap
from pgmbm.train.preparation import Scaling, rescaled
from tests.machines import mixed, prototypes
from tests.strategies import models, random_states, seeds

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
PLAIN = {"method": "cd", "momentum": 0, "weight_decay": 0}


def enumerated(model, row):
    """The log-likelihood of a row, and clamped minus free statistics."""
    evidence = dict(zip(model.observed_labels, row, strict=True))
    clamped, free = reference.enumerate_states(model, evidence), reference.enumerate_states(model)
    return clamped.log_partition - free.log_partition, clamped.moments() - free.moments()


@given(models(max_units=4), seeds)
@pytest.mark.slow
def test_the_gradient_of_enumerated_statistics_matches_finite_differences(model, seed):
    assume(len(parameters(model)))
    row = random_states(model, np.random.default_rng(seed))[0, model.units.observed]
    deviations = np.ones(len(model.units.gaussians))
    mapping = ParameterMap(model, Training(method="cd", sigma="learn"), deviations)

    def log_likelihood(values):
        return enumerated(with_parameters(model, mapping.parameters(values)), row)[0]

    values = mapping.values
    assert mapping.parameters(values) == pytest.approx(parameters(model))
    expected = [
        (log_likelihood(values + step) - log_likelihood(values - step)) / 2e-6
        for step in 1e-6 * np.eye(len(values))
    ]
    found = mapping.gradient(values, enumerated(model, row)[1])
    assert found == pytest.approx(expected, abs=1e-5)


@on_each_backend
@pytest.mark.filterwarnings("ignore:the best weight is infinite")
@pytest.mark.parametrize("method", ["cd", "pcd", "tempering", "annealing"])
def test_a_long_step_follows_the_exact_gradient(backend, method):
    """Sigma is learnt, so the squares of hidden and visible Gaussians are checked too."""
    model, rows = mixed(), np.array([[1, 0, 2, 0.3], [-1, 1, 1, -1]])
    steps = []
    for options in ({"method": "exact"}, {"method": method, "k": 30}):
        program = pgmbm.compile(model, backend=backend)
        if options["method"] not in ("exact", "annealing"):
            options |= {"clamped_sweeps": 30}
        if options["method"] == "tempering":
            options |= {"chains": 10_000, "temperatures": [1, 2]}
        program.fit(
            rows.repeat(5000, axis=0),
            **{"epochs": 1, "batch_size": "all", "learning_rate": 1e-3, "sigma": "learn", "rng": 0},
            **PLAIN | options,
        )
        steps.append((parameters(program.model) - parameters(model)) * 1e3)
    assert np.abs(steps[0]).max() > 0.5
    assert steps[1] == pytest.approx(steps[0], rel=0.1, abs=0.1)


@on_each_backend
def test_statistics_are_not_stale(backend):
    model = Model.from_terms({("v", "h"): 2.0, ("v",): -1.0}, units={"h": Unit(role="hidden")})
    program = pgmbm.compile(model, backend=backend)
    program.fit(
        np.ones((200_000, 1)), k=20, epochs=1, batch_size="all", learning_rate=1, **PLAIN, rng=0
    )
    assert program.model.terms()["h", "v"] - 2 == pytest.approx(0.346350, abs=0.006)


@on_each_backend
def test_chains_need_not_number_as_many_as_rows(backend):
    """Free units in closed form, so the expected gradient is also the actual one."""
    program = pgmbm.compile(Model.from_terms({("v",): 0.0}), backend=backend)
    program.fit([[0]] * 50 + [[1]] * 50, method="pcd", chains=10, epochs=1, learning_rate=1, rng=0)
    assert program.model.terms()["v",] == pytest.approx(0, abs=1e-6)


@on_each_backend
def test_momentum_decay_and_schedules_follow_the_formula(backend):
    program = pgmbm.compile(Model.from_terms({("v",): 0.5}), backend=backend)
    history = program.fit(
        np.ones((300, 1), np.uint8),
        method="cd",
        epochs=4,
        batch_size="all",
        learning_rate={"start": 0.4, "end": 0.1},
        momentum={1: 0.5, 3: 0.9},
        k=lambda epoch: epoch,
        weight_decay=0.1,
    )
    bias, step = 0.5, 0
    for rate, momentum in zip([0.4, 0.3, 0.2, 0.1], [0.5, 0.5, 0.9, 0.9], strict=True):
        step = momentum * step + rate * (1 - 1 / (1 + np.exp(-bias)) - 0.1 * bias)
        bias += step
    assert program.model.terms()["v",] == pytest.approx(bias, abs=1e-5)
    assert [epoch.k for epoch in history] == [1, 2, 3, 4]
    assert history.backend == backend


def deep():
    units = {i: Unit(role="visible" if i < 8 else "hidden") for i in range(16)}
    layers = [list(range(8)), list(range(8, 13)), list(range(13, 16))]
    wiring = [passes.Dense(pair, scale=0.3) for pair in itertools.pairwise(layers)]
    return pgmbm.compile(Model.from_terms({}, units=units), wiring, rng=0).model


def third_order():
    """Hidden units gate pairs of visible ones, and have no factor of lower order."""
    scopes = [(i, j, f"h{k}") for i, j in itertools.combinations(range(8), 2) for k in range(2)]
    units = dict.fromkeys(range(8), Unit()) | dict.fromkeys(["h0", "h1"], Unit(role="hidden"))
    return Model.from_terms(dict.fromkeys(scopes + [(u,) for u in units], 0.0), units=units)


@on_each_backend
@pytest.mark.parametrize("method", ["cd", "pcd", "tempering"])
@pytest.mark.parametrize("build", [lambda: pgmbm.rbm(8, 5, rng=0), deep, third_order])
def test_the_same_loop_trains_every_shape_of_model(backend, method, build):
    rng = np.random.default_rng(0)
    train, test = prototypes(rng), prototypes(rng)
    program = pgmbm.compile(build(), backend=backend)
    rate = {"start": 0.2, "end": 0}
    program.fit(train, method=method, k=5, epochs=100, learning_rate=rate, clamped_sweeps=4, rng=0)
    means = train.mean(axis=0)
    independent = np.log(np.where(test, means, 1 - means)).sum(axis=1).mean()
    assert program.log_likelihood(test).value > independent + 1.5


@on_each_backend
def test_a_dense_block_trains(backend):
    rows = (pgmbm.load_dataset("digits") > 8).astype(np.uint8)
    program = pgmbm.compile(pgmbm.rbm(64, 130, rng=0), backend=backend)
    program.fit(rows, method="cd", epochs=30, momentum=0.9, rng=0)
    assert np.mean((program.reconstruct(rows) - rows) ** 2) < rows.var(axis=0).mean() / 2


def test_one_seed_gives_one_model_on_any_number_of_threads():
    rows, found = prototypes(np.random.default_rng(0), width=40), []
    for threads, seed in ((1, 0), (2, 0), (2, 1)):
        program = pgmbm.compile(pgmbm.xbm(40, 20, rng=0), backend="numba", threads=threads)
        program.fit(rows * 0.9, method="cd", binarize="sample", epochs=3, rng=seed)
        found.append(program.model)
    assert found[0] == found[1] != found[2]


def test_frozen_factors_and_hard_zeros_are_left_alone():
    base = mixed(hard=True)
    frozen = [("x", "h"), ("s",)]
    model = Model.from_terms(base.terms(), units=base.units, tables=base.tables, frozen=frozen)
    program = pgmbm.compile(model)
    program.fit(program.sample(200, rng=0), method="cd", sigma="learn", learning_rate=0.01, rng=0)
    trained = program.model
    assert trained.terms()["h", "x"] == 0.9
    assert trained.tables["s",].tolist() == [0.3, -0.2]
    assert np.isinf(trained.tables["a", "c"]).sum() == 2
    assert trained.terms()["a", "h"] != 0.8
    assert (trained.units["x"].sigma != 0.7, trained.units["y"].sigma) == (True, 1.2)


def test_bounds_hold():
    program = pgmbm.compile(pgmbm.rbm(8, 4, rng=0))
    rows = prototypes(np.random.default_rng(0))
    program.fit(
        rows, method="cd", epochs=50, learning_rate=0.5, weight_bound=0.5, bias_bound=0.2, rng=0
    )
    assert np.abs(program.model.factors(2)[1]).max() == 0.5
    assert np.abs(program.model.factors(1)[1]).max() == 0.2


@on_each_backend
@pytest.mark.parametrize(("sigma", "expected"), [("fixed", 1), ("data", 3), ("learn", 3)])
def test_sigma(backend, sigma, expected):
    rows = np.random.default_rng(0).normal(2, 3, (2000, 1))
    program = pgmbm.compile(Model.from_terms({("x",): 0.0}, unit_type="gaussian"), backend=backend)
    program.fit(rows, method="cd", sigma=sigma, epochs=60, rng=0)
    mean, variance = program.marginals().value["x"]
    assert (mean, variance**0.5) == pytest.approx((2, expected), abs=0.3)


@pytest.mark.parametrize("sigma", ["data", "learn"])
def test_a_constant_column_leaves_everything_finite(sigma):
    rows = [[0, 1.5], [0, -0.5], [0, 2]]
    program = pgmbm.compile(pgmbm.grbm(2, 2, rng=0))
    program.fit(rows, method="cd", sigma=sigma, epochs=300, rng=0)
    assert np.isfinite(program.log_prob(rows).value).all()


def test_a_learnt_sigma_has_a_floor():
    rows = np.repeat([[-1.0], [1.0]], 50, axis=0)
    units = {"x": Unit("gaussian", sigma=0.2), "h": Unit("spin", "hidden")}
    program = pgmbm.compile(Model.from_terms({("x", "h"): 25.0}, units=units))
    program.fit(rows, method="exact", sigma="learn", optimizer="lbfgs", epochs=200)
    assert program.model.units["x"].sigma == pytest.approx(0.1)


def test_zero_sample_weights_drop_their_rows():
    rows, found = np.array([[0, 0], [0, 1], [1, 1], [1, 0]]), []
    for data, weights in ((rows, [0, 0, 0, 2]), (rows[3:], None)):
        program = pgmbm.compile(pgmbm.rbm(2, 2, rng=0))
        program.fit(data, method="cd", sample_weight=weights, batch_size=1, rng=0)
        found.append(program.model)
    assert found[0] == found[1]


@on_each_backend
@pytest.mark.slow
def test_divergence_names_the_step_and_keeps_the_model(backend):
    model = pgmbm.grbm(3, 2, rng=0)
    program = pgmbm.compile(model, backend=backend)
    with pytest.raises(PgmbmError, match=r"diverged by step \d+.*Lower learning_rate.*standardize"):
        program.fit(np.full((20, 3), 1e6), method="cd", learning_rate=10, rng=0)
    assert program.model is model
    with pytest.raises(PgmbmError, match=r"\(now 10\)\. The model"):
        program.fit(1e6 * np.eye(3), method="cd", learning_rate=10, standardize=True, rng=0)


def test_gaussian_couplings_that_leave_no_distribution_are_divergence():
    program = pgmbm.compile(Model.from_terms({("x", "y"): 0.0}, unit_type="gaussian"))
    with pytest.raises(PgmbmError, match="Z was not finite"):
        program.fit([[3, 3], [-3, -3]], method="cd", learning_rate=0.5, rng=0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[0, 1]], {}, "2 columns, but the model has 3"),
        ([[0, 255, 1]], {}, r"'v\[1\]': found 255"),
        ([[0, np.inf, 1]], {}, "found inf"),
        (np.empty((0, 3)), {}, "no rows"),
        ([[0, 1, 1]], {"sample_weight": [0]}, "not all zero"),
        ([[0, 1, 1]], {"method": "pdc"}, "did you mean 'pcd'"),
        ([[0, 1, 1]], {"epoch": 3}, "did you mean 'epochs'"),
        ([[0, 1, 1]], {"k": 0}, "k must be a whole number"),
        ([[0, 1, 1]], {"momentum": 1}, "below 1"),
        ([[0, 1, 1]], {"learning_rate": {2: 0.1}}, "from 1"),
        ([[0, 1, 1]], {"optimizer": "lbfgs"}, "method 'exact'"),
    ],
)
def test_bad_training_input_names_the_cause(data, options, message):
    with pytest.raises(PgmbmError, match=message):
        pgmbm.compile(pgmbm.rbm(3, 2, rng=0)).fit(data, **options)


def test_progress_shows_rate_and_time_on_stderr(capsys):
    pgmbm.compile(pgmbm.rbm(3, 2, rng=0)).fit([[0, 1, 1]], method="cd", epochs=2, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert all(part in err for part in ("epoch 2", "rows/s", ":00"))


@pytest.mark.parametrize("method", ["cd", "pcd", "tempering"])
@pytest.mark.parametrize(("unit_type", "low"), [("binary", 0), ("spin", -1)])
def test_a_forbidden_row_is_refused_but_a_fraction_is_not(method, unit_type, low):
    tables = {("a", "b"): [[0, -np.inf], [0, 0]]}
    program = pgmbm.compile(Model.from_terms({}, unit_type=unit_type, tables=tables))
    program.fit([[1, 1], [0.5, 1], [1, low]], method=method, epochs=1, rng=0)
    with pytest.raises(PgmbmError, match=r"table over \('a', 'b'\) forbids"):
        program.fit([[1, 1], [low, 1]], method=method)


def test_temperatures_may_come_from_numpy():
    assert Training(method="tempering", temperatures=np.array([1.0, 2.0])).temperatures == [1, 2]
    assert isinstance(Training(method="annealing", temperatures=np.int64(4)).temperatures, int)
    with pytest.raises(PgmbmError, match="number of temperatures"):
        Training(method="cd", temperatures=2.5)


@given(models(roles=("visible", "hidden", "input")), seeds)
def test_rescaling_keeps_every_energy(model, seed):
    rng, is_real = np.random.default_rng(seed), model.units.n_states == 0
    scaling = Scaling(is_real * rng.normal(size=len(is_real)), rng.uniform(0.5, 3) ** is_real)
    states = random_states(model, rng)
    found = rescaled(model, scaling).energy(scaling.shift + scaling.scale * states)
    assert found == pytest.approx(model.energy(states))


def test_standardized_training_speaks_the_data_s_own_units():
    rng = np.random.default_rng(0)
    small = 2 * prototypes(rng, width=4) + rng.normal(size=(400, 4))
    scores = []
    for rows in (small, 1000 + 10 * small):
        program = pgmbm.compile(pgmbm.grbm(4, 3, rng=0))
        for _ in range(2):
            program.fit(rows, method="cd", standardize=True, sigma="learn", rng=0)
        scores.append(program.log_likelihood(rows).value)
    assert scores[0] - scores[1] == pytest.approx(4 * np.log(10), abs=0.01)
    assert program.sample(2000, rng=0).mean(axis=0) == pytest.approx(rows.mean(axis=0), abs=4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_mean_cd_leaves_the_noise_out_of_the_reconstruction(backend):
    # The bias of 30 keeps h on, so the visible unit comes back as 1.5 with no spread.
    units = {"v": Unit("gaussian"), "h": Unit("binary", role="hidden")}
    model = Model.from_terms({("v", "h"): 1.5, ("h",): 30.0}, units=units)
    program = pgmbm.compile(model, backend=backend)
    step = {"epochs": 1, "learning_rate": 0.1, "momentum": 0, "weight_decay": 0, "rng": 0}
    program.fit([[2.0], [3.0]], method="mean_cd", **step)
    assert program.model.terms()["v", "h"] == pytest.approx(1.5 + 0.1 * (2.5 - 1.5))
    with pytest.raises(PgmbmError, match="cannot learn sigma"):
        program.fit([[2.0], [3.0]], method="mean_cd", sigma="learn")
