"""Lowering keeps the least energy and the states that have it, by brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings

import pgmbm
from pgmbm import Constraint, Model, PgmbmError, Unit, passes
from pgmbm.interop.dimod import to_bqm
from pgmbm.ir import reference
from tests.strategies import all_states, constrained_models

LOWERINGS = passes.ToOneHot, passes.ToPairs, passes.ToPenalties, passes.ToQubo


@pytest.mark.parametrize("step", LOWERINGS)
@settings(max_examples=30)
@given(model=constrained_models(max_units=4, hard_zeros=True))
def test_the_minima_lift_to_the_original_s(step, model):
    lowering = step().rewrite(model)
    lowered, states = lowering.model, all_states(model)
    assume(np.log2(lowered.units.n_states).sum() <= 12)
    expected, theirs = reference.energy(model, states), all_states(lowered)
    found = lowered.energy(theirs)
    assert found.min() == pytest.approx(expected.min())
    best = lowering.lift(theirs[found < found.min() + 1e-7])
    assert set(map(tuple, best)) == set(map(tuple, states[expected < expected.min() + 1e-7]))
    if step is passes.ToQubo:
        np.testing.assert_allclose(
            to_bqm(lowered).energies((theirs, lowered.labels)), found, atol=1e-7
        )
    assert step is not passes.ToOneHot or lowered.units.is_two_state.all()
    assert step is not passes.ToPairs or all(g.order <= 2 for g in lowered.factor_groups)
    assert step is not passes.ToPenalties or np.isfinite(found).all()


@pytest.mark.parametrize("seed", range(3))
def test_shared_pairs_keep_every_energy(seed):
    rng = np.random.default_rng(seed)
    scopes = [s for order in (3, 4, 5) for s in itertools.combinations(range(5), order)]
    model = Model.from_terms({scope: rng.normal() for scope in scopes if rng.random() < 0.5})
    lowered = passes.ToPairs().apply(model)
    least = lowered.energy(all_states(lowered)).reshape(2**model.n_units, -1).min(axis=1)
    np.testing.assert_allclose(least, model.energy(all_states(model)), atol=1e-9)


@pytest.mark.parametrize("suffix", ["qubo", "coo"])
def test_a_colouring_is_written_with_its_labels_and_offset(suffix, tmp_path):
    units = dict.fromkeys(["a b", "#é", 7], Unit("categorical", names=["red", "x=1", "blue"]))
    differ = np.where(np.eye(3), -np.inf, 0)
    tables = dict.fromkeys(itertools.combinations(units, 2), differ)
    model = Model.from_terms({(): 2.5}, units=units, tables=tables)
    lowering = passes.ToQubo().rewrite(model)
    lowering.model.save(tmp_path / f"model.{suffix}")
    again = pgmbm.load(tmp_path / f"model.{suffix}")
    assert again == lowering.model
    state, energy = pgmbm.compile(again).map()
    assert energy == model.energy(lowering.lift(again.named(state))) == -2.5


def test_a_given_penalty_is_what_the_least_breach_costs():
    model = Model.from_terms({}, constraints={"c": Constraint({"a": 4, "b": 4}, equals=4)})
    assert passes.ToPenalties(7).apply(model).energy(all_states(model)).tolist() == [7, 0, 0, 7]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"constraints": {"c": Constraint({"a": 0.5, "b": 1}, at_most=1)}}, "whole coeff.*'c'"),
        ({"constraints": {"c": Constraint({"a": 2, "b": 2}, equals=1)}}, "'c' cannot hold"),
        ({"constraints": {"c": Constraint(["a"], equals=0.5, penalty=1)}}, "whole limits"),
        ({"units": {"x": Unit("gaussian")}}, "'x' is Gaussian"),
        ({"units": {"x": Unit(role="input")}}, "'x' is an input"),
        ({"units": {"d": Unit("categorical", states=2), ("d", 1): Unit()}}, r"label \('d', 1\)"),
    ],
)
def test_what_cannot_be_lowered_is_named(parts, message):
    with pytest.raises(PgmbmError, match=message):
        passes.ToQubo().apply(Model.from_terms({}, **parts))


@pytest.mark.parametrize("values", [[60, 41, 97], [60.5, 41.25, 97.0]])
def test_a_penalty_whose_rounding_would_outweigh_the_weights_is_refused(values):
    def knapsack(sizes):
        load = Constraint(dict(enumerate(sizes)), at_most=sum(sizes) // 2)
        return Model.from_terms(dict(enumerate(values)), constraints={"load": load})

    with pytest.raises(PgmbmError, match=r"'load' .* rounding could change the minima"):
        passes.ToQubo().apply(knapsack([7_000_003, 9_000_011, 8_000_009]))
    lowered = passes.ToQubo().apply(knapsack([703, 911, 809]))
    assert pgmbm.compile(lowered).map().energy == -max(values)
