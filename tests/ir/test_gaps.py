"""Elimination in which each row pays for its own gaps, against the whole joint table."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import pgmbm
from pgmbm.infer.gaps import GapEngine
from pgmbm.ir.gaps import GapElimination


def random_case(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 6)
    scopes = [rng.permutation(6)[: rng.integers(1, 4)].tolist() for _ in range(5)]
    tables = [rng.normal(size=sizes[scope]) for scope in scopes]
    states = np.indices(sizes).reshape(6, -1).T
    logs = sum(t[tuple(states[:, s].T)] for t, s in zip(tables, scopes, strict=True))
    rows = np.where(rng.random((20, 6)) < 0.5, -1, rng.integers(sizes, size=(20, 6)))
    agrees = ((rows[:, None] == states) | (rows[:, None] < 0)).all(axis=2)
    return GapElimination(sizes, scopes), tables, rows, states, np.where(agrees, logs, -np.inf)


@pytest.mark.parametrize("seed", range(12))
def test_sums_and_marginals_are_those_of_the_joint_table(seed, monkeypatch):
    monkeypatch.setattr("pgmbm.ir.gaps._BATCH_ENTRIES", 200)
    steps, tables, rows, states, logs = random_case(seed)
    log_sums, marginals = steps.marginals(tables, rows)
    np.testing.assert_allclose(log_sums, logsumexp(logs, axis=1))
    np.testing.assert_allclose(steps.log_sums(tables, rows), log_sums)
    ones = np.hstack([np.eye(own.max() + 1)[own] for own in states.T])
    np.testing.assert_allclose(marginals, np.exp(logs - log_sums[:, None]) @ ones, atol=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_draws_are_joint(seed):
    steps, tables, rows, states, logs = random_case(seed)
    row = (rows < 0).sum(axis=1).argmax()
    log_sums, drawn = steps.draw(tables, rows[[row] * 20_000], np.random.default_rng(0))
    numbers = np.ravel_multi_index(drawn.T, states[-1] + 1)
    counts, shares = np.bincount(numbers, minlength=len(states)), np.exp(logs[row] - log_sums[0])
    low, high = stats.binom.interval(1 - 1e-8, len(drawn), shares.clip(0, 1))
    assert ((low <= counts) & (counts <= high)).all()


def test_queries_agree_with_the_general_engine_on_spins_hidden_units_and_constraints(monkeypatch):
    rng = np.random.default_rng(0)
    units = {"s": pgmbm.Unit("spin"), "c": pgmbm.Unit("categorical", states=3)}
    units |= {"h": pgmbm.Unit(role="hidden"), "b": pgmbm.Unit()}
    tables = {("s", "c", "h"): rng.normal(size=(2, 3, 2)), ("h", "b"): [[0, -np.inf], [1, 2]]}
    model = pgmbm.Model.from_terms({(): 0.7}, units=units, tables=tables)
    program = pgmbm.compile(model, backend="scipy")
    rows = np.array([[-1, np.nan, 1], [np.nan, 2, np.nan], [1, 0, 0], [np.nan] * 3])

    def answers():
        scores = program.log_prob(rows, temperature=2).value[:, None]
        return np.hstack([scores, program.transform(rows), program.impute(rows, "mean")])

    quick = answers()
    assert set(program.impute(rows.repeat(20, axis=0), "draw", rng=0)[:, 0]) == {-1, 1}
    monkeypatch.setattr(GapEngine, "if_quick", lambda *_: None)
    np.testing.assert_allclose(quick, answers(), atol=1e-6)
