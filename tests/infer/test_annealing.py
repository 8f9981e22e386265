import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from pgmbm import Model, PgmbmError, PgmbmWarning, Unit
from pgmbm.infer import annealing, minimisation
from pgmbm.infer.annealing import Schedule, move_costs
from pgmbm.infer.minimisation import anneal, pose
from pgmbm.infer.optimality import Proof
from pgmbm.infer.runtime import Runtime
from pgmbm.ir import reference
from pgmbm.ir.model import Notes
from pgmbm.ir.parameters import parameters
from pgmbm.lower.plan import lower
from tests.strategies import DISCRETE, models, random_states

SCIPY = Runtime("scipy")


@pytest.fixture(scope="module", params=["scipy", "numba", "cuda"])
def runtime(request):
    return Runtime(request.param)


def glass(size, seed=0, scale=1.0, density=1.0):
    rng = np.random.default_rng(seed)
    pairs = [p for p in itertools.combinations(range(size), 2) if rng.random() < density]
    units = dict.fromkeys(range(size), Unit("spin"))
    return Model.from_terms({pair: scale * rng.normal() for pair in pairs}, units=units)


def all_energies(model, evidence=None):
    return reference.energy(model, reference.enumerate_states(model, evidence).states)


def neighbours(model, state):
    for column, unit in enumerate(model.units.values()):
        for value in reference.values_of(unit):
            if value != state[column]:
                yield np.where(np.arange(len(state)) == column, value, state)


def planted_formula(size, n_clauses, seed=0):
    rng = np.random.default_rng(seed)
    tables = {}
    while len(tables) < n_clauses:
        table = np.zeros(8)
        table[rng.integers(7)] = -1  # all ones satisfies every clause
        tables[tuple(np.sort(rng.choice(size, 3, replace=False)))] = table.reshape(2, 2, 2)
    return Model.from_terms({}, tables=tables)


@settings(max_examples=40)
@given(models(hard_zeros=True, max_units=7))
def test_finds_the_minimum_of_any_small_model(runtime, model):
    found = anneal(model, runtime, reads=32, sweeps=24, rng=0)
    assert found.best_energy == pytest.approx(all_energies(model).min(), abs=1e-7)
    np.testing.assert_allclose(found.energies, reference.energy(model, found.states), atol=1e-12)
    assert model.energy(found.best_state) == pytest.approx(found.best_energy)
    assert found.objective == found.best_energy
    assert found.backend == runtime.backend


@settings(max_examples=30)
@given(models(DISCRETE, min_units=4, max_units=8))
def test_every_read_is_a_local_minimum(runtime, model):
    found = anneal(model, runtime, reads=4, sweeps=1, temperatures=[1e3], rng=0)
    for state, energy in zip(found.states, found.energies, strict=True):
        assert model.energy(list(neighbours(model, state))).min() >= energy - 1e-5


@given(models(DISCRETE, hard_zeros=True))
def test_posing_keeps_the_minimum_above_its_bound(model):
    problem = pose(model)
    lowest = all_energies(model).min()
    assert all_energies(problem.model).min() == pytest.approx(lowest)
    assert problem.proof.bound.energy <= lowest + 1e-9


@given(models(DISCRETE))
def test_move_costs_are_differences_of_energies(model):
    (state,) = random_states(model, np.random.default_rng(0), 1)
    cheapest = {}
    for other in neighbours(model, state):
        unit, rise = np.argmax(other != state), model.energy(other) - model.energy(state)
        cheapest[unit] = min(rise, cheapest.get(unit, np.inf))
    costs = move_costs(lower(model), parameters(model), model.units.slot_values(state[None]))
    np.testing.assert_allclose(np.sort(costs), sorted(cheapest.values()), atol=1e-9)


@pytest.mark.parametrize("field", [1e-6, 1e6])
@pytest.mark.parametrize("descend", [False, True])
def test_default_temperatures_follow_the_scale(runtime, field, descend):
    model = Model.from_terms(dict.fromkeys(range(20), field), unit_type="spin")
    found = anneal(model, runtime, sweeps=50, descend=descend, rng=0)
    assert (found.best_state == 1).all()
    assert found.states.mean() > 0.95


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_annealing_beats_descent_at_any_scale(runtime, scale):
    model = glass(60, scale=scale, density=0.2)
    slow, quenched = (anneal(model, runtime, sweeps=n, rng=0).energies / scale for n in (100, 0))
    assert slow.mean() < quenched.mean() - 10


def test_a_huge_penalty_does_not_hide_small_weights(runtime):
    rng = np.random.default_rng(0)
    terms = {pair: rng.normal() for pair in itertools.combinations(range(10), 2)}
    terms |= {(0,): 1e8, (1,): 1e8 + 1, (0, 1): -2e8}
    model = Model.from_terms(terms)
    found = anneal(model, runtime, sweeps=100, rng=0)
    assert found.best_energy == pytest.approx(all_energies(model).min(), abs=1e-6, rel=0)


def test_a_cubic_term_is_not_reduced(runtime):
    model = Model.from_terms({"x": -4, "y": -4, "z": -4, ("x", "y", "z"): 10})
    found = anneal(model, runtime, sweeps=20, rng=0)
    assert (found.best_energy, found.best_state.tolist()) == (0, [0, 0, 0])


def test_empty_model(runtime):
    for limit in ({}, {"seconds": 100}):
        found = anneal(Model.from_terms({(): 1.5}), runtime, reads=3, **limit)
        assert (found.states.shape, found.best_energy) == ((3, 0), -1.5)


def test_defaults_and_types():
    found = anneal(glass(5), SCIPY, rng=0)
    assert (found.states.shape, found.states.dtype, found.sweeps) == ((64, 5), np.int32, 1000)
    assert found.feasible.all()


def test_one_seed_gives_one_result_on_any_thread_count():
    model = glass(80, density=0.2)
    one, two, other = (
        anneal(model, Runtime("numba", threads), sweeps=10, rng=seed).states
        for threads, seed in ((1, 0), (2, 0), (2, 1))
    )
    assert np.array_equal(one, two)
    assert not np.array_equal(one, other)


def test_free_spins_differ_between_reads(runtime):
    model = Model.from_terms({}, units=dict.fromkeys(range(64), Unit("spin")))
    found = anneal(model, runtime, reads=100, sweeps=3, descend=False, rng=0)
    assert len(np.unique(found.states, axis=0)) == 100


def test_initial_states_survive_evidence_and_reduction(runtime):
    terms = {("leaf", 3): -1.0, ("given", "leaf"): 0.1}
    terms |= dict.fromkeys(itertools.combinations(range(6), 2), 1.0)
    model = Model.from_terms(terms, unit_type="spin")
    initial = np.array([[1] * 8, [-1] * 8, [1] * 8])
    assert pose(model, {"given": 1}).model.n_units == 6
    found = anneal(
        model, runtime, initial=initial, evidence={"given": 1}, temperatures=[0.01] * 3, rng=0
    )
    up = [-1, 1, 1, 1, 1, 1, 1, 1]
    assert found.states.tolist() == [up, [1, -1, 1, -1, -1, -1, -1, -1], up]
    assert found.sweeps == 3
    untouched = anneal(model, runtime, initial=initial, sweeps=0, descend=False)
    assert np.array_equal(untouched.states, initial)


def test_without_descent_reads_follow_the_last_temperature(runtime):
    model = Model.from_terms({"a": 1.0}, unit_type="spin")
    found = anneal(model, runtime, reads=4000, temperatures=[2.0] * 30, descend=False, rng=0)
    assert found.states.mean() == pytest.approx(np.tanh(0.5), abs=0.1)


def test_schedules_spread_over_the_sweeps():
    np.testing.assert_allclose(Schedule.of((8, 1)).at(slice(0, 4), 4), [8, 4, 2, 1])
    assert Schedule.of([3, 5, 1]).at(slice(1, 6), 6).tolist() == [3, 5, 5, 1, 1]
    assert Schedule.of((8, 1)).at(slice(0, 1), 1).tolist() == [1]


def test_inputs_need_evidence():
    model = Model.from_terms({("x", "y"): 2, "y": -1}, units={"x": Unit("gaussian", role="input")})
    with pytest.raises(PgmbmError, match="input 'x' has no value"):
        anneal(model, SCIPY)
    assert anneal(model, SCIPY, evidence={"x": 0.7}, sweeps=5).best_state.tolist() == [0.7, 1]


def test_maximize_follows_the_objective():
    model = glass(8)
    energies = all_energies(model)
    rising = replace(model, notes=Notes(objective=("value", 1.0, 3.0)))
    falling = replace(model, notes=Notes(objective=("cut", -0.5, 3.0)))
    for problem, maximize, expected in [
        (model, True, energies.max()),
        (rising, False, 3 + energies.min()),
        (rising, True, 3 + energies.max()),
        (falling, False, 3 - energies.min() / 2),
        (falling, True, 3 - energies.min() / 2),
    ]:
        found = anneal(problem, SCIPY, sweeps=20, maximize=maximize, rng=0)
        assert found.objective == pytest.approx(expected)


def test_maximize_keeps_constraints():
    model = Model.from_terms({"x": -1, "y": -2}, tables={("x", "y"): [[0, 0], [0, -np.inf]]})
    assert anneal(model, SCIPY, sweeps=5, maximize=True).best_state.tolist() == [0, 1]
    with pytest.raises(PgmbmError, match="no maximum"):
        anneal(Model.from_terms({"x": 1}, unit_type="gaussian"), SCIPY, maximize=True)


def test_constraints_hold_against_many_small_gains(runtime):
    """Two cliques of equal units pull apart harder than any one move can."""
    equal = [[0, -np.inf], [-np.inf, 0]]
    pairs = [p for side in (range(8), range(8, 16)) for p in itertools.combinations(side, 2)]
    fields = {unit: 1.0 if unit < 8 else -1.1 for unit in range(16)}
    model = Model.from_terms(
        fields, unit_type="spin", tables=dict.fromkeys([*pairs, (0, 8)], equal)
    )
    found = anneal(model, runtime, sweeps=100, rng=0)
    assert found.best_energy == pytest.approx(-0.8)


def all_different(size):
    differ = [[-np.inf, 0], [0, -np.inf]]
    tables = dict.fromkeys(itertools.combinations(range(size), 2), differ)
    return Model.from_terms({0: 1.0}, tables=tables)


def test_a_proven_contradiction_is_an_error():
    with pytest.raises(PgmbmError, match="forbid every state"):
        anneal(all_different(3), SCIPY)


def test_broken_constraints_are_reported(runtime):
    with pytest.warns(PgmbmWarning, match="breaks a hard constraint"):
        found = anneal(all_different(5), runtime, sweeps=10, rng=0)
    assert not found.feasible.any()
    assert found.best_energy == np.inf


def test_a_decimated_model_warns():
    with pytest.warns(PgmbmWarning, match="decimated at temperature 2"):
        anneal(replace(glass(3), notes=Notes(decimated_at=2)), SCIPY, sweeps=1)


def test_a_timed_search_stops_at_a_proven_bound(runtime):
    found = anneal(planted_formula(30, 100), runtime, seconds=60, rng=0)
    assert found.best_energy == 0
    assert found.sweeps < 10_000


@pytest.fixture
def unproven(monkeypatch):
    monkeypatch.setattr(Proof, "tightened", lambda self, *_: self)


@pytest.mark.usefixtures("unproven")
@pytest.mark.parametrize("slowdown", [1, 5])
def test_a_timed_search_uses_its_time_and_no_more(monkeypatch, slowdown):
    """On a clock that only sweeps advance, and on which they may turn slow half way."""
    now = [0.0]
    at = Schedule.at

    def tick(self, steps, sweeps):
        now[0] += (steps.stop - steps.start) * 0.01 * (slowdown if now[0] > 5 else 1)
        return at(self, steps, sweeps)

    monkeypatch.setattr(Schedule, "at", tick)
    monkeypatch.setattr(minimisation.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(
        annealing, "bursts", lambda _, __, n, ___: (slice(i, i + 1) for i in range(n))
    )
    model = glass(8)
    found = anneal(model, SCIPY, reads=5, seconds=10, rng=0)
    assert 9.5 < now[0] <= 10.05
    assert found.energies.tolist() == pytest.approx([all_energies(model).min()] * 5)


@pytest.mark.usefixtures("unproven")
def test_a_timed_search_mostly_sweeps_even_if_descents_are_slow(monkeypatch):
    now = [0.0]
    at, descend = Schedule.at, annealing.Annealer.descend

    def tick(self, steps, sweeps):
        now[0] += (steps.stop - steps.start) * 0.01
        return at(self, steps, sweeps)

    def slowly(*arguments):
        now[0] += 1
        return descend(*arguments)

    monkeypatch.setattr(Schedule, "at", tick)
    monkeypatch.setattr(annealing.Annealer, "descend", slowly)
    monkeypatch.setattr(minimisation.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(
        annealing, "bursts", lambda _, __, n, ___: (slice(i, i + 1) for i in range(n))
    )
    found = anneal(glass(8), SCIPY, reads=5, seconds=10, rng=0)
    assert found.sweeps > 500
    assert now[0] <= 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reads": 0}, "reads must be"),
        ({"sweeps": 1.5}, "sweeps must be"),
        ({"seconds": 0}, "seconds must be"),
        ({"maximize": "no"}, "true or false"),
        ({"temperatures": 1.0}, r"\(hot, cold\)"),
        ({"temperatures": "hot"}, r"\(hot, cold\)"),
        ({"temperatures": (1, 2)}, "swap them"),
        ({"temperatures": (1, 0)}, "above 0"),
        ({"temperatures": (1e300, 1e-300)}, "narrow the range"),
        ({"initial": [1, 0, 1]}, "a spin is"),
        ({"initial": np.ones((2, 3)), "reads": 3}, "2 states, but there are 3 reads"),
        ({"evidence": {7: 1}}, "unknown unit"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(PgmbmError, match=message):
        anneal(glass(3), SCIPY, **arguments)
