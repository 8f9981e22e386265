import numpy as np
import pytest
from hypothesis import given, settings
from scipy.special import log_softmax

from pgmbm import PgmbmError, passes
from pgmbm.ir import reference
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.passes.prune_by_effect import effects_of
from tests.strategies import DISCRETE, models, random_states, seeds
from tests.train.test_pseudolikelihood import MIXED, drawn, potts


@settings(max_examples=25)
@given(model=models(DISCRETE, hard_zeros=True), seed=seeds)
def test_finite_tables_sum_to_zero_and_no_energy_changes(model, seed):
    found, states = passes.ZeroSum().apply(model), random_states(model, np.random.default_rng(seed))
    np.testing.assert_allclose(found.energy(states), model.energy(states), atol=1e-9)
    for table in found.tables.values():
        for axis in range(table.ndim) if np.isfinite(table).all() else ():
            np.testing.assert_allclose(table.sum(axis), 0, atol=1e-9)


def test_the_gauge_is_the_same_however_the_energy_was_written():
    model = potts([3, 2, 4], 0)
    one, other = (passes.ZeroSum().apply(m) for m in (model, passes.ToProducts().apply(model)))
    np.testing.assert_allclose(parameters(one), parameters(other), atol=1e-12)


def test_an_effect_is_the_divergence_from_the_model_without_that_weight():
    states, vector = reference.enumerate_states(MIXED).states, parameters(MIXED)
    own, *others = (
        log_softmax(-with_parameters(MIXED, each).energy(states))
        for each in (vector, *(vector - np.diag(vector)))
    )
    expected = (own - others) @ np.exp(own)
    np.testing.assert_allclose(effects_of(MIXED, drawn(MIXED, 50_000, 0)), expected, atol=0.015)


def test_the_entries_of_most_effect_are_kept_as_products():
    model = potts([3, 2, 4], 0)
    rows = drawn(model, 200, 0)
    pruned = passes.PruneByEffect(n_weights=5).apply(model, data=rows)
    vector = parameters(model)
    vector[9 + np.argsort(effects_of(model, rows)[9:])[:-5]] = 0
    assert pruned.n_weights == 5
    np.testing.assert_allclose(pruned.energy(rows), with_parameters(model, vector).energy(rows))
    with pytest.raises(PgmbmError, match="10 are frozen, or in tables that cannot be split"):
        passes.PruneByEffect(n_weights=5).apply(MIXED, data=drawn(MIXED, 5, 0))
