"""Belief propagation is exact on trees, and never claims to be."""

import numpy as np
import pytest
from hypothesis import given, settings

import pgmbm
from pgmbm import Model, PgmbmWarning, Unit
from pgmbm.cli.command import with_error
from pgmbm.infer.belief_propagation import BeliefPropagation
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.reference import enumerate_states
from tests.infer.test_minibucket import glass, query_of, truth
from tests.strategies import DISCRETE, random_states, seeds

pytestmark = pytest.mark.usefixtures("loose_bounds")


def tree(rng, size=7):
    """Each table joins one old unit to one or two new ones. Its first entry is allowed."""
    kinds = rng.choice(DISCRETE, size).tolist()
    units = {i: Unit(k, states=3 if k == "categorical" else None) for i, k in enumerate(kinds)}
    tables, count = {}, 1
    while count < size:
        scope = (int(rng.integers(count)), *range(count, min(size, count + rng.integers(1, 3))))
        table = rng.normal(size=[units[i].n_states for i in scope])
        table.flat[1:] = np.where(rng.random(table.size - 1) < 0.2, -np.inf, table.flat[1:])
        tables[scope], count = table, scope[-1] + 1
    biases = {(i,): rng.normal() for i, kind in enumerate(kinds) if kind != "categorical"}
    return Model.from_terms(biases | {(): 0.3}, units=units, tables=tables)


@settings(max_examples=25)
@given(seeds)
@pytest.mark.slow
def test_trees_are_exact(seed):
    rng = np.random.default_rng(seed)
    model = tree(rng)
    program, evidence = pgmbm.compile(model), {2: int(model.units.low[2])}
    right = enumerate_states(model, evidence)
    found = program.log_partition(evidence, method="bp")
    assert found.value == pytest.approx(right.log_partition, abs=1e-6)
    for label, shares in program.marginals(evidence, method="bp").value.items():
        np.testing.assert_allclose(shares, right.marginals()[label], atol=1e-6)


@settings(max_examples=15)
@given(seeds)
def test_rows_with_gaps_are_exact_on_trees(seed):
    rng = np.random.default_rng(seed)
    model = tree(rng)
    rows, everyone = random_states(model, rng, 4), np.arange(model.n_units)
    rows[rng.random(rows.shape) < 0.6] = np.nan
    found = BeliefPropagation().log_sums(query_of(model), everyone, rows, "the rows")
    np.testing.assert_allclose(found.value, truth(model, everyone, rows), atol=1e-6)


def test_loops_are_approximate_and_say_so():
    program = pgmbm.compile(glass(4))
    right = program.log_partition(temperature=4).value
    found = program.log_partition(method="bp", temperature=4)
    assert 1e-4 < abs(found.value - right) < 0.1
    assert "+/- unknown" in with_error(found)
    likelihood = program.log_likelihood(np.ones((3, 16)), method="bp", temperature=4)
    marginals = program.marginals(method="bp", temperature=4)
    assert not any(each.exact for each in (found, likelihood, marginals))
    assert np.isnan([found.stderr, likelihood.stderr, *marginals.stderr[0]]).all()
    with pytest.warns(PgmbmWarning, match="has not settled"):
        program.marginals(method="bp", sweeps=2)


def test_refusals():
    with pytest.raises(InvalidValueError, match="free Gaussian"):
        pgmbm.compile(pgmbm.grbm(2, 2, rng=0)).log_partition(method="bp")
    equal = np.where(np.eye(2), 0, -np.inf)
    program = pgmbm.compile(Model.from_terms({}, tables={(0, 1): equal, (1, 2): equal}))
    for ask in (program.marginals, program.log_partition):
        with pytest.raises(ImpossibleEvidenceError):
            ask({0: 0, 2: 1}, method="bp")
