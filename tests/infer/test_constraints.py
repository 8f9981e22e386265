"""Hard constraints: the search, simplification, and queries whose chains find no allowed state."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import pgmbm
from benchmarks import bounds
from pgmbm import Budget, Model, PgmbmWarning, Unit
from pgmbm.infer import constrained, importance
from pgmbm.infer.ais_methods import AIS
from pgmbm.infer.constraints import allowed_states
from pgmbm.infer.minibucket import Meter, Split
from pgmbm.infer.simplification import simplified
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.reference import enumerate_states
from tests.infer.test_minibucket import query_of
from tests.strategies import DISCRETE, models, seeds

TINY = Budget(seconds=1e-9)
EQUAL = np.where(np.eye(2), 0, -np.inf)
AND = np.where(np.indices((2, 2, 2))[:2].min(axis=0) == np.arange(2), 0, -np.inf)


def tight(seed):
    """Enough zeros to force and tie units, and at times to forbid everything."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(DISCRETE, 9, p=[0.5, 0.3, 0.2]).tolist()
    units = {i: Unit(k, states=3 if k == "categorical" else None) for i, k in enumerate(kinds)}
    tables = {}
    for _ in range(14):
        scope = tuple(sorted(rng.choice(9, rng.integers(2, 4), replace=False).tolist()))
        table = rng.normal(size=[units[i].n_states for i in scope])
        table.flat[rng.choice(table.size, rng.integers(1, 3), replace=False)] = -np.inf
        tables[scope] = table
    return Model.from_terms({}, units=units, tables=tables)


def lock(size=40, key=3):
    """Parity checks on bits with one solution, which no chain finds; and two free bits."""
    rng, tables = np.random.default_rng(key), {}
    secret, parity = rng.integers(2, size=size), np.indices((2,) * 4).sum(axis=0) % 2
    for last in range(size):
        scope = (*sorted(rng.choice(last, min(last, 3), replace=False).tolist()), last)
        own = parity[(0,) * (4 - len(scope))]
        tables[scope] = np.where(own == secret[list(scope)].sum() % 2, 0, -np.inf)
    units = dict.fromkeys(range(size + 2), Unit("binary"))
    return Model.from_terms({(size, size + 1): 1.0}, units=units, tables=tables), secret


@settings(max_examples=60)
@given(seeds)
def test_search_and_simplification_agree_with_brute_force(seed):
    model, rng = tight(seed), np.random.default_rng(seed)
    right = enumerate_states(model)
    if right.log_partition == -np.inf:
        with pytest.raises(ImpossibleEvidenceError):
            allowed_states(model, 1, rng)
        with pytest.raises(ImpossibleEvidenceError):
            simplified(query_of(model), Meter(10, 1e9))
        return
    assert np.isfinite(model.energy(allowed_states(model, 5, rng))).all()
    smaller = simplified(query_of(model), Meter(10, 1e9))
    own = enumerate_states(smaller.model)
    assert own.log_partition == pytest.approx(right.log_partition, abs=1e-9)
    drawn = own.states[rng.choice(len(own.states), 4000, p=own.probabilities)]
    numbers = smaller.lifted(smaller.model.units.state_numbers(drawn).T, rng)
    assert np.isfinite(model.energy(model.units.values_from_numbers(numbers.T))).all()
    for row, shares in zip(numbers, right.marginals().values(), strict=True):
        np.testing.assert_allclose(
            np.bincount(row, minlength=len(shares)) / 4000, shares, atol=0.05
        )


@settings(max_examples=30)
@given(models(hard_zeros=True), seeds)
def test_allowed_states_of_any_model(model, seed):
    assert np.isfinite(model.energy(allowed_states(model, 3, np.random.default_rng(seed)))).all()


def test_gates_vanish_and_equal_units_merge():
    rng = np.random.default_rng(0)
    gates = {(*rng.choice(out, 2, replace=False).tolist(), out): AND for out in range(10, 200)}
    circuit = simplified(query_of(Model.from_terms({}, tables=gates)), Meter(10, 1e9)).model
    assert (circuit.n_units, circuit.offset) == (0, pytest.approx(10 * np.log(2)))

    # A ring of implications ties units that are too densely joined to be summed out.
    ring = {(i, (i + 1) % 20): [[0, 0], [-np.inf, 0]] for i in range(20)}
    model = Model.from_terms(dict.fromkeys(itertools.combinations(range(20), 2), 0.01), tables=ring)
    tied = simplified(query_of(model), Meter(10, 1e9)).model
    assert (tied.n_units, tied.offset) == (0, pytest.approx(np.log(1 + np.exp(1.9))))


def test_auto_answers_where_chains_would_fail():
    model, secret = lock()
    program, right = pgmbm.compile(model, budget=TINY, backend="scipy"), np.log(3 + np.e)
    found = program.log_partition(rng=0)
    np.testing.assert_allclose([found.lower, found.value, found.upper], right, atol=1e-8)
    samples = program.sample(2000, rng=0)
    assert (samples[:, :-2] == secret).all()
    assert samples[:, -1].mean() == pytest.approx((1 + np.e) / (3 + np.e), abs=0.06)


@pytest.mark.parametrize("method", ["gibbs", "tempering"])
def test_chains_start_from_a_search(method):
    model, secret = lock()
    program, effort = pgmbm.compile(model, backend="scipy"), {"chains": 4, "burn_in": 4, "rng": 0}
    gaps = np.full((2, model.n_units), np.nan)
    gaps[:, -1] = 0, 1
    with warnings.catch_warnings(action="ignore", category=PgmbmWarning):
        assert (program.trace(5, method=method, **effort).states[..., :-2] == secret).all()
        filled = program.impute(gaps, how="draw", method=method, **effort)
    assert (filled[:, :-2] == secret).all()
    assert filled[:, -1].tolist() == [0, 1]
    with pytest.raises(ImpossibleEvidenceError):
        program.trace(5, {39: 1 - secret[39]}, method=method, **effort)


@pytest.mark.slow
def test_frozen_chains_give_way_to_importance_sampling():
    model = Model.from_terms({0: 1.0}, tables={(i, i + 1): EQUAL for i in range(12)})
    found = pgmbm.compile(model, budget=TINY, backend="scipy").marginals(rng=0)
    assert (found.method, found.warnings) == ("importance", ())
    assert found.value[5][1] == pytest.approx(1 / (1 + np.exp(-1)), abs=0.02)


@pytest.mark.slow
def test_ais_gives_way_and_says_so(monkeypatch):
    model, secret = lock()
    program = pgmbm.compile(model, budget=TINY, backend="scipy")
    how = {"method": "ais", "chains": 4, "sweeps": 2, "rng": 0}
    with pytest.warns(PgmbmWarning, match="took its place"):
        assert program.log_partition(**how).value == pytest.approx(np.log(3 + np.e))
    with pytest.raises(ImpossibleEvidenceError):
        program.log_partition({39: 1 - secret[39]}, **how)

    rows = np.full((2, model.n_units), np.nan)
    monkeypatch.setattr(AIS, "for_rows", lambda method, _: method)
    rows[:, 39] = secret[39], 1 - secret[39]
    rows[1, 0] = secret[0]
    with pytest.warns(PgmbmWarning, match="took its place"):
        np.testing.assert_allclose(program.log_prob(rows, **how).value, [0, -np.inf], atol=1e-8)

    monkeypatch.setattr(importance, "MEMORY", 1)
    with pytest.warns(PgmbmWarning) as caught:
        found = program.log_partition(**how)
    assert "given as its lower bound" in str(caught[-1].message)
    assert -1 < found.lower <= np.log(3 + np.e) <= found.upper


def test_loose_buckets_leave_the_sum_to_ais_within_their_bounds(monkeypatch):
    rng, pairs = np.random.default_rng(0), list(itertools.combinations(range(14), 2))
    terms = {pair: rng.normal() / 3 for pair in pairs}
    model = Model.from_terms(terms, tables={pair: [[0, 0], [0, -np.inf]] for pair in pairs[::9]})
    monkeypatch.setattr("pgmbm.infer.simplification._MAX_ENTRIES", 0)
    monkeypatch.setattr(importance, "splits", lambda network, _: [Split(network, 4)])
    query = replace(query_of(model, seconds=1e-9), method=AIS(chains=256, sweeps=100))
    found, right = constrained.log_z(query), pgmbm.compile(model).log_partition().value
    assert found.method == "ais"
    assert found.lower < right - 0.1 < found.value < right + 0.1 < found.upper


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uai/log-1.cnf", "hard/c1908.isc.cnf", "hard/2bitmax_6.cnf"])
@pytest.mark.usefixtures("instances")
def test_published_counts(name):
    found = bounds.attempt(name, seed=0, seconds=Budget().seconds)
    assert found["is_inside"]
    assert abs(found["miss"]) < 0.25
