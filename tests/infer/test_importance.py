"""Importance sampling from mini-buckets, against exact sums."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

import pgmbm
from pgmbm import Model, PgmbmWarning
from pgmbm.infer import importance, minibucket
from pgmbm.infer.importance import Importance, proposal_for
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.reference import enumerate_states
from tests.infer.test_minibucket import discrete, evidence_for, glass, query_of, truth
from tests.strategies import seeds

pytestmark = pytest.mark.usefixtures("loose_bounds")


@pytest.fixture
def small_parts(monkeypatch):
    """One rung of tiny parts, so that a model small enough to check is split."""

    def first_rung(network, meter):
        yield minibucket.Split(network, 8)

    monkeypatch.setattr(importance, "splits", first_rung)
    monkeypatch.setattr("pgmbm.infer.simplification._MAX_ENTRIES", 0)
    monkeypatch.setattr(importance, "SECONDS", 0.5)


@settings(max_examples=30)
@given(discrete, seeds)
def test_small_models_come_out_exact(model, seed):
    clamped, rows = evidence_for(model, seed)
    right = truth(model, clamped, rows)
    found = Importance(chains=16).log_sums(query_of(model), clamped, rows, "the rows")
    np.testing.assert_allclose(found.value, right, atol=1e-8)
    assert ((found.lower <= right) & (right <= found.upper)).all()


@pytest.mark.usefixtures("small_parts")
def test_a_split_model_is_right_within_its_errors():
    program = pgmbm.compile(glass(5), backend="scipy")
    right = program.log_partition({0: 1}, temperature=2).value
    found = program.log_partition({0: 1}, temperature=2, method="importance", rng=0)
    assert not found.exact
    assert 1e-4 < found.stderr < 0.02
    assert abs(found.value - right) < 5 * found.stderr
    least, most = (found.diagnostics[f"bernstein_{end}"] for end in ("lower", "upper"))
    assert found.lower < least < right < most < found.upper
    assert most - least < 0.2

    right = program.marginals({0: 1}, temperature=2).value
    found = program.marginals({0: 1}, temperature=2, method="importance", rng=0)
    for label, shares in right.items():
        assert (np.abs(found.value[label] - shares) <= 6 * found.stderr[label] + 1e-12).all()
        assert found.stderr[label].max() < 0.02


@pytest.mark.usefixtures("small_parts")
def test_resampled_runs_are_unbiased_and_bounded():
    model = glass(5)
    proposal = replace(proposal_for(query_of(model)), gap=np.inf)
    shares = np.exp([proposal.run(64).log_mean for _ in range(150)])
    right = np.exp(pgmbm.compile(model).log_partition().value - proposal.bound)
    assert shares.max() <= 1
    assert abs(shares.mean() - right) < 5 * shares.std() / np.sqrt(len(shares)) < right / 2


@pytest.mark.usefixtures("small_parts")
def test_rejection_gives_exact_samples():
    rng = np.random.default_rng(1)
    terms = {pair: rng.normal() for pair in itertools.combinations(range(6), 2)}
    model = Model.from_terms(terms, unit_type="spin")
    proposal, right = proposal_for(query_of(model)), enumerate_states(model).probabilities

    def misfit(numbers):
        counts = np.bincount(numbers @ 2 ** np.arange(6)[::-1], minlength=64)
        return np.abs(counts / len(numbers) - right).sum()

    assert (
        misfit(proposal.exact_states(20_000))
        < 0.05
        < misfit(proposal.lifted(proposal.run(20_000).states).T)
    )


@pytest.mark.usefixtures("small_parts")
@pytest.mark.filterwarnings("ignore:.*outside its guaranteed bounds")
def test_a_loose_bound_is_warned_of():
    with pytest.warns(PgmbmWarning, match="could have missed"):
        pgmbm.compile(glass(9)).log_partition(method="importance", temperature=0.3, rng=0)


def test_a_dense_machine_is_refused():
    with pytest.raises(BudgetError, match="too large for mini-buckets"):
        pgmbm.compile(pgmbm.rbm(600, 400, rng=0)).log_partition(method="importance")
