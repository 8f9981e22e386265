"""Exact inference on models with known answers, at scale, and where it must refuse."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import chi2, kstest, norm

from benchmarks import uai
from pgmbm import Budget, Model, State, Unit
from pgmbm.infer import exact
from pgmbm.ir import reference
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import assemble
from pgmbm.ir.parameters import mean_statistics, parameters
from pgmbm.ir.units import Group, Units
from tests.infer.test_exact import BACKENDS, METHODS, check_queries, close, engine_for

NO_ROW = np.empty((1, 0))
FALSE_ALARM = 1e-6


def spins(terms, **more):
    return Model.from_terms(terms, unit_type="spin", **more)


def on_edges(edges, weights, unit_type="spin"):
    units = Units.uniform(Group("s"), Unit(unit_type), int(np.max(edges)) + 1)
    return assemble(units, [Factors.of(edges, weights)])


def grid(side, scale=1.0):
    cells = np.arange(side**2).reshape(side, side)
    edges = np.vstack([np.c_[c[:-1].ravel(), c[1:].ravel()] for c in (cells, cells.T)])
    model = on_edges(edges, np.random.default_rng(0).normal(0, scale, len(edges)))
    return model.with_factors(cells.reshape(-1, 1), np.cos(cells.ravel()))


def bipartite(n, m, scale=0.1):
    edges = np.argwhere(np.ones((n, m))) + np.array([0, n])
    return on_edges(edges, np.random.default_rng(0).normal(0, scale, n * m), "binary")


def log_z(model, **options):
    return exact.log_partition(exact.prepare(model, [], **options), parameters(model), NO_ROW)[0]


def answers(engine, model):
    theta = parameters(model)
    best = model.energy(exact.most_probable(engine, theta, NO_ROW))
    spread = exact.energy_moments(engine, theta, NO_ROW, 1.3)
    return np.concatenate([*exact.moments(engine, theta, NO_ROW, np.ones(1)), best, *spread])


GAUSSIANS = dict.fromkeys("abcd", Unit("gaussian"))
KNOWN = [
    (spins({("a", "b"): 0.5, ("a", "c"): 0.5}), 2.319671),
    (spins({("a", "b"): 1, ("c", "d"): 0.5}, units={"e": Unit("spin")}), 4.019631),
    (spins({(): 1.5}), 1.5),
    (spins({("a", "b"): 800}), 800.693147),
    (spins({(i, i + 1): 1 for i in range(199)}), 224.951821),
    (spins({("hub", i): 0.1 for i in range(100)}), 70.507034),
    (spins({("a", "b", "c"): 1}), 2.513222),
    (Model.from_terms({}, tables={("x", "y"): [[-np.inf, 0], [0, 0]]}), math.log(3)),
    (Model.from_terms({("a", "c"): 0.5, ("b", "d"): 0.5}, units=GAUSSIANS), 3.963436),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("model", "expected"), KNOWN)
def test_known_partition_functions(model, expected, backend):
    assert log_z(model, backend=backend) == pytest.approx(expected, abs=1e-6)


def test_an_empty_model_has_empty_samples():
    model = spins({(): 1.5})
    assert exact.sample(exact.prepare(model, []), np.empty(0), NO_ROW, 4, 0).shape == (1, 4, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("strength", [150, 800])
def test_weights_that_would_underflow_still_count(strength, method, backend):
    # Frustrated, so the states that matter most pass through tiny entries on the way.
    terms = {pair: -strength - sum(pair) / 9 for pair in itertools.combinations(range(5), 2)}
    model = spins(terms | {0: 0.3, 3: 0.7})
    engine = engine_for(model, [], method, backend)
    truth = reference.enumerate_states(model)
    close(exact.moments(engine, parameters(model), NO_ROW, np.ones(1))[1], truth.moments())
    close(exact.log_partition(engine, parameters(model), NO_ROW), truth.log_partition)


@pytest.mark.parametrize("backend", BACKENDS)
def test_forced_and_one_state_units(backend):
    never = -np.inf
    tables = {"x": [never, 0.2], ("x", "y"): [[0, 0], [0.4, never]], ("k", "z"): [[0.1, 0.5]]}
    units = {"k": Unit("categorical", states=1)}
    model = Model.from_terms({("y", "z"): 1, ("x", "z"): -1}, units=units, tables=tables)
    check_queries(exact.prepare(model, [], backend=backend), model, [], NO_ROW)
    clamped = [model.units.index("y")]
    engine = exact.prepare(model, clamped, backend=backend)
    check_queries(engine, model, clamped, np.array([[0], [1]], np.uint8))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_that_forbids_every_state_says_so(backend):
    differ = [[-np.inf, 0], [0, -np.inf]]
    model = Model.from_terms({}, tables=dict.fromkeys([(0, 1), (1, 2), (0, 2)], differ))
    assert log_z(model, backend=backend) == -np.inf
    with pytest.raises(ImpossibleEvidenceError, match="Z is 0"):
        exact.marginals(exact.prepare(model, [], backend=backend), parameters(model), NO_ROW)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", METHODS)
def test_samples_follow_the_distribution(method, backend):
    rng = np.random.default_rng(1)
    units = {"k": Unit("categorical", states=3), "g": Unit("gaussian"), "x": Unit("binary")}
    scopes = [*itertools.combinations("abcx", 2), (State("k", 1), "a"), ("a", "b", "c"), "a"]
    model = spins({s: rng.uniform(-0.5, 0.5) for s in scopes} | {("g", "b"): 0.8}, units=units)
    engine = engine_for(model, [2], method, backend)
    drawn = exact.sample(engine, parameters(model), np.array([[0], [1]]), 20_000, rng)
    for value, states in enumerate(drawn):
        truth, discrete = reference.enumerate_states(model, {"x": value}), [0, 2, 3, 4, 5]
        counts = (states[:, None, discrete] == truth.states[:, discrete]).all(axis=2).sum(axis=0)
        expected = len(states) * truth.probabilities
        assert chi2.sf(((counts - expected) ** 2 / expected).sum(), len(counts) - 1) > FALSE_ALARM
        noise = states[:, 1] - 0.8 * states[:, model.units.index("b")]
        assert kstest(noise, norm.cdf).pvalue > FALSE_ALARM


def test_samples_of_coupled_gaussians_have_their_moments():
    terms = {("a", "b", "s"): 0.4, ("b", "c"): 0.3, ("a", "s"): 0.5, "s": 0.2}
    model, n = spins(terms, units=GAUSSIANS), 200_000
    drawn = exact.sample(exact.prepare(model, []), parameters(model), NO_ROW, n, 0)[0]
    # No statistic here has a standard deviation above 3.
    error = mean_statistics(model, drawn) - reference.enumerate_states(model).moments()
    assert np.abs(error).max() < 6 * 3 / n**0.5


@pytest.mark.parametrize("model", [grid(12), grid(12, scale=60), bipartite(23, 18, 1.0)], ids=repr)
def test_backends_and_thread_counts_agree_over_many_blocks(model):
    one, two = (
        answers(exact.prepare(model, [], backend="numba", threads=n), model) for n in (1, 2)
    )
    np.testing.assert_array_equal(one, two)
    plain = answers(exact.prepare(model, [], backend="scipy"), model)
    np.testing.assert_allclose(one, plain, rtol=1e-7, atol=1e-8)


def test_enumeration_over_many_blocks_equals_elimination():
    model = bipartite(19, 18, 1.0)
    engines = (engine_for(model, [], method, "numba") for method in ("enumeration", "elimination"))
    close(*(answers(engine, model) for engine in engines))


def test_slicing_keeps_to_the_memory_budget():
    hubs = {(hub, i): math.cos(hub * i) for hub in range(13) for i in range(13, 73)}
    model = spins(hubs | {(i, i + 1): 0.5 for i in range(13, 72)})
    whole = exact.prepare(model, [], backend="numba")
    budget = Budget(memory=whole.cost.memory * 0.7)
    sliced = exact.prepare(model, [], backend="numba", budget=budget)
    assert whole.cost.slices == 1 < sliced.cost.slices
    assert sliced.cost.memory <= budget.memory
    close(answers(sliced, model), answers(whole, model))


def test_a_sweep_is_found_for_a_grid():
    assert exact.prepare(grid(20), [], backend="numba").cost.width <= 20


@pytest.mark.slow
def test_a_large_tree():
    n = 100_000
    parents = (np.random.default_rng(0).random(n - 1) * np.arange(1, n)).astype(int)
    expected = math.log(2) + (n - 1) * math.log(2 * math.cosh(0.5))
    assert log_z(on_edges(np.c_[parents, np.arange(1, n)], 0.5)) == pytest.approx(expected)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("n_clamped", [150, 270])
def test_many_narrow_rows(dense, n_clamped):
    rng, model = np.random.default_rng(0), bipartite(150, 120)
    if not dense:
        model = model.with_factors(model.factors(2)[0][::119], 0.3)
    rows = rng.integers(2, size=(300, n_clamped), dtype=np.uint8)
    engine, states = exact.prepare(model, np.arange(n_clamped)), rows
    found, total = exact.moments(engine, parameters(model), rows, np.full(300, 1 / 300))
    if n_clamped == model.n_units:
        close(found, -model.energy(rows))
    else:
        states = exact.marginals(engine, parameters(model), rows)[0]
    close(total, mean_statistics(model, states))


@pytest.mark.parametrize(
    ("model", "width"),
    [
        (spins(dict.fromkeys(itertools.combinations(range(60), 2), 0.1)), 59),
        (spins({tuple(range(40)): 1.0}), 39),
        (bipartite(784, 500), 500),
    ],
    ids=repr,
)
def test_hopeless_models_are_refused_with_the_cost(model, width):
    with pytest.raises(
        BudgetError, match=rf"width {width}\b.* of memory.*larger budget.*ais.*anneal"
    ):
        exact.prepare(model, [])


def test_a_costlier_query_respects_the_budget_too():
    model = bipartite(30, 18)
    budget = Budget(seconds=1.5 * exact.prepare(model, [], backend="scipy").cost.seconds)
    engine = exact.prepare(model, [], backend="scipy", budget=budget)
    with pytest.raises(BudgetError):
        exact.marginals(engine, parameters(model), NO_ROW)


def test_bad_arguments():
    model = spins({("a", "b"): 1}, units={"a": Unit("spin", role="input")})
    with pytest.raises(InvalidValueError, match="the input 'a' has no value"):
        exact.prepare(model, [1])
    with pytest.raises(InvalidValueError, match="ascending"):
        exact.prepare(model, [1, 0])
    with pytest.raises(InvalidValueError, match="rows of 1 values"):
        exact.log_partition(exact.prepare(model, [0]), parameters(model), NO_ROW)
    with pytest.raises(InvalidValueError, match="seconds"):
        Budget(seconds=0)


def test_a_small_model_does_not_import_numba():
    code = """
import sys, numpy, pgmbm
from pgmbm.infer import exact
model = pgmbm.Model.from_terms({(i, i + 1): 1 for i in range(199)})
exact.log_partition(exact.prepare(model, []), numpy.ones(199), numpy.empty((1, 0)))
assert "numba" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "name", ["Grids_12", "DBN_14", "Promedus_27", "Pedigree_12", "CSP_12", "BN_0", "Alchemy_11"]
)
def test_published_answers(name, instances):
    met = uai.check(name)["met"]
    assert met
    assert all(met.values()), met
