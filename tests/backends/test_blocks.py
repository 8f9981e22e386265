"""Exact moves on blocks, against brute force; and the search that is built on them."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgmbm import Model, Unit, compile
from pgmbm.backends.search import blocks
from pgmbm.backends.search.tables import flatten
from pgmbm.infer import annealing, evolution, minimisation
from pgmbm.infer.annealing import Schedule
from pgmbm.infer.optimality import Proof
from tests.infer.test_annealing import glass
from tests.strategies import DISCRETE, all_states, models, random_states, seeds

pytestmark = pytest.mark.slow


def numbered(model, states):
    return model.units.state_numbers(states).astype(np.int32)


def energies(flat, states):
    return np.array([blocks.energy(flat, state) for state in states])


@given(models(DISCRETE, hard_zeros=True))
def test_flat_tables_keep_allowed_energies_below_the_rest(model):
    states = all_states(model)
    expected = model.energy(states)
    found = energies(flatten(model).finite(), numbered(model, states)) - model.offset
    np.testing.assert_allclose(found[expected < np.inf], expected[expected < np.inf], atol=1e-9)
    assert (found[expected == np.inf] > found[expected < np.inf].max()).all()


@given(models(DISCRETE, min_units=3, max_units=8), seeds, st.integers(0, 4), st.integers(1, 8))
def test_a_move_is_the_best_choice_of_its_blocks(model, seed, n_partners, width):
    flat, states = flatten(model), random_states(model, np.random.default_rng(seed), 1 + n_partners)
    state, partners = numbered(model, states)[0], numbered(model, states)[1:]
    step, block, count = blocks._tie(flat, state, partners, np.random.default_rng(seed))
    choices = np.array(list(itertools.product([0, 1], repeat=count)))
    reach = (state + choices[:, block] * step).astype(np.int32)
    moved, held = blocks.move(flat, state, partners, width, 0.0, np.random.default_rng(seed))
    assert (reach == moved).all(axis=1).any()
    assert blocks.energy(flat, moved) <= blocks.energy(flat, state) + 1e-9
    assert width < 8 or not held
    if not held:
        assert blocks.energy(flat, moved) == pytest.approx(energies(flat, reach).min())
    if model.units.is_two_state.all():
        assert all((reach == partner).all(axis=1).any() for partner in partners)


@pytest.mark.parametrize("width", [2, 4])
def test_a_narrow_move_is_exact_given_the_blocks_that_it_holds(width):
    model, rng = glass(12, density=0.6), np.random.default_rng(0)
    flat, state = flatten(model), np.zeros(12, np.int32)
    choices = blocks._project(
        flat, state, *blocks._tie(flat, state, np.empty((0, 12), np.int32), rng)
    )
    order, *scopes = blocks._plan(choices, width, rng)
    assert width < len(order) < 12
    states = numbered(model, all_states(model))
    states = states[~np.delete(states, order, axis=1).any(axis=1)]
    found = blocks._eliminate(choices, order, *scopes, width).astype(np.int32)
    assert blocks.energy(flat, found) == pytest.approx(energies(flat, states).min())


def strip(length, width=8):
    rng, cells = np.random.default_rng(0), list(itertools.product(range(length), range(width)))
    pairs = [((x, y), end) for x, y in cells for end in ((x + 1, y), (x, (y + 1) % width))]
    return Model.from_terms({pair: rng.normal() for pair in pairs}, unit_type="spin")


@pytest.fixture
def crossings(monkeypatch):
    """Only sweeps advance the clock, and the bound solves nothing. Gives each batch of moves."""
    now, at, crossed, found = [0.0], Schedule.at, evolution.Evolution._crossed, []

    def tick(self, steps, sweeps):
        now[0] += (steps.stop - steps.start) * 0.005
        return at(self, steps, sweeps)

    monkeypatch.setattr(Schedule, "at", tick)
    monkeypatch.setattr(minimisation.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(
        annealing, "bursts", lambda _, __, n, ___: (slice(i, i + 1) for i in range(n))
    )
    monkeypatch.setattr(Proof, "tightened", lambda self, *_: self)
    monkeypatch.setattr(
        evolution.Evolution, "_crossed", lambda *a: found.append(now[0]) or crossed(*a)
    )
    return found


@pytest.mark.parametrize("reads", [1, 64])
def test_a_lattice_is_solved_by_blocks_where_sweeps_fall_short(crossings, reads):
    program = compile(strip(150), backend="numba")
    least, found = program.map().energy, program.anneal(seconds=10, reads=reads, rng=0)
    assert found.best_energy == pytest.approx(least)
    assert len(found.states) == reads
    assert 9 < crossings[-1] <= 10.1
    assert program.anneal(sweeps=found.sweeps, rng=0).best_energy > least + 1


@pytest.mark.parametrize(
    ("model", "options", "trials"),
    [
        (glass(60), {}, 1),
        (strip(20), {"temperatures": (2, 0.2)}, 0),
        (strip(20), {"sweeps": 500}, 0),
        (strip(20), {"descend": False}, 0),
        (Model.from_terms(glass(6).terms() | {(0, "x"): 1}, units={"x": Unit("gaussian")}), {}, 0),
    ],
)
def test_blocks_are_left_where_they_do_not_pay_or_were_not_asked_for(
    crossings, model, options, trials
):
    found = compile(model, backend="numba").anneal(seconds=10, rng=0, **options)
    assert len(crossings) == trials
    assert found.sweeps > 1500
