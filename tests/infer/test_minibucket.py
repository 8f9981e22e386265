"""Bounds by mini-buckets and by intervals, against brute force."""

import doctest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgmbm import Budget, Model, Unit, compile
from pgmbm.cli.command import described, metric_lines, with_error
from pgmbm.infer import constraints, minibucket
from pgmbm.infer.estimate import estimate
from pgmbm.infer.minibucket import (
    Meter,
    MiniBuckets,
    Split,
    bracket,
    network_of,
    pinned,
)
from pgmbm.infer.query import NO_UNITS, NO_VALUES, Query
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.reference import enumerate_states
from pgmbm.report import page
from pgmbm.spec.evaluations import _described
from tests.strategies import DISCRETE, models, random_states, seeds

discrete = st.booleans().flatmap(lambda hard: models(DISCRETE, max_units=7, hard_zeros=hard))


def query_of(model, is_auto=True, **budget):
    runtime = Runtime("scipy", budget=Budget(**budget))
    return Query(model, runtime, np.random.default_rng(0), is_auto=is_auto)


def evidence_for(model, seed, gaps=0.3):
    rng = np.random.default_rng(seed)
    clamped = np.flatnonzero(rng.random(model.n_units) < 0.4)
    rows = random_states(model, rng, 3)[:, clamped]
    return clamped, np.where(rng.random(rows.shape) < gaps, np.nan, rows)


def truth(model, clamped, rows, is_max=False):
    found = []
    for row in rows:
        evidence = {model.labels[u]: x for u, x in zip(clamped, row, strict=True) if x == x}
        listed = enumerate_states(model, evidence)
        found.append(listed.log_weights.max() if is_max else listed.log_partition)
    return np.array(found)


def glass(side, seed=0):
    rng, sites = np.random.default_rng(seed), np.arange(side * side).reshape(side, side)
    ends = np.append(np.roll(sites, 1, 0), np.roll(sites, 1, 1)).tolist()
    terms = {pair: rng.normal() for pair in zip(2 * sites.ravel().tolist(), ends, strict=True)}
    return Model.from_terms(terms | {(i,): rng.normal() for i in range(side**2)}, unit_type="spin")


@settings(max_examples=60)
@given(discrete, seeds, st.booleans(), st.booleans())
def test_brackets_hold_and_meet(model, seed, is_max, is_auto):
    clamped, rows = evidence_for(model, seed)
    right, query = truth(model, clamped, rows, is_max), query_of(model, is_auto)
    for work in (0, 1e6, 1e12):
        lower, upper = bracket(query, clamped, rows, work, is_max=is_max)
        assert (lower <= right).all()
        assert (right <= upper).all()
    np.testing.assert_allclose([lower, upper], [right, right], atol=1e-8)


@settings(max_examples=60)
@given(discrete, seeds, st.sampled_from([2, 6, 12]), st.booleans())
def test_every_round_of_every_split_is_a_bound(model, seed, limit, is_max):
    clamped, rows = evidence_for(model, seed, gaps=0)
    right, meter = truth(model, clamped, rows, is_max), Meter(np.inf, np.inf)
    split = Split(network_of(query_of(model), clamped, rows, meter), limit)
    above = MiniBuckets(split, split.even_weights, is_max)
    for bound in above.tightened(meter):
        assert (bound >= right - 1e-9).all()
    assert (pinned(split, above.best_states(), is_max) <= right + 1e-9).all()
    if not (is_max or split.network.has_zeros):
        for bound in MiniBuckets(split, split.negative_weights).tightened(meter):
            assert (bound <= right + 1e-9).all()


@settings(max_examples=30)
@given(models(), seeds)
def test_gaussians_are_bounded_only_where_given(model, seed):
    clamped = np.flatnonzero(model.units.is_real)
    rows = 3 * random_states(model, np.random.default_rng(seed), 2)[:, clamped]
    right = truth(model, clamped, rows)
    for work in (0, 1e12):
        lower, upper = bracket(query_of(model), clamped, rows, work)
        assert ((lower <= right) & (right <= upper)).all()
    np.testing.assert_allclose(lower, upper, atol=1e-6)
    if len(clamped):
        free = bracket(query_of(model), clamped[1:], rows[:, 1:], 1e12)
        assert np.array_equal(free, [[-np.inf] * 2, [np.inf] * 2])


@pytest.mark.parametrize(
    ("limit", "sizes"), [("seconds", [1e-6, 0.03, 0.1, 0.3, 1, 20]), ("memory", [1e3, 5e6, 1e9])]
)
def test_more_budget_tightens_down_to_the_exact_value(limit, sizes):
    model = glass(7)
    found = [bracket(query_of(model, **{limit: s}), NO_UNITS, NO_VALUES, np.inf) for s in sizes]
    lower, upper = np.squeeze(found).T
    assert (np.diff(lower) >= 0).all()
    assert (np.diff(upper) <= 0).all()
    assert len(np.unique(upper - lower)) >= 3
    assert 0 < upper[-1] - lower[-1] < 1e-7


def test_matching_tightens():
    meter = Meter(np.inf, np.inf)
    split = Split(network_of(query_of(glass(6)), NO_UNITS, NO_VALUES, meter), 16)
    plain = MiniBuckets(split, split.even_weights).forward(matching=False)
    first, *_, last = MiniBuckets(split, split.even_weights).tightened(meter)
    assert last < first < plain


def test_intervals_meet_where_the_free_units_are_independent():
    rng = np.random.default_rng(0)
    model = Model.from_terms({(i, j): rng.normal() for i in range(4) for j in range(4, 8)})
    clamped = model.units.select(range(4))
    rows = rng.integers(2, size=(20, 4))
    found = bracket(query_of(model), clamped, rows, 0)
    np.testing.assert_allclose(found, [truth(model, clamped, rows)] * 2, atol=1e-9)


def test_a_product_too_wide_for_a_table_is_bounded():
    model = Model.from_terms({tuple(range(70)): 1.0})
    lower, upper = bracket(query_of(model), NO_UNITS, NO_VALUES, 1e12)
    assert lower <= 70 * np.log(2) <= upper < lower + 1


def test_exact_sums_are_their_own_bounds():
    program, rows = compile(glass(3)), np.ones((2, 9))
    for found in (program.log_partition(), program.log_prob(rows), program.log_likelihood(rows)):
        np.testing.assert_array_equal([found.lower, found.upper], [found.value] * 2)
    assert program.marginals().lower is None


def test_bounds_are_shown_rounded_outward():
    found = estimate(1.5, 0.1, "ais").within(-np.inf, 2.00001)
    metrics, shown = _described("log_z", found), "certainly from -inf to 2.0001"
    assert (described(found)["lower"], metrics["log_z_upper"]) == (-np.inf, 2.00001)
    for text in (with_error(found), metric_lines(metrics), "".join(page._metric_table(metrics))):
        assert (shown in text, "upper" in text) == (True, False)


def test_units_of_one_state_are_summed():
    units = {"lone": Unit("categorical", states=1)}
    model = Model.from_terms(
        {("a", "b"): 1.0}, units=units, tables={("lone", "a"): [[0.5, -1]], "lone": [2.0]}
    )
    found = bracket(query_of(model), NO_UNITS, NO_VALUES, 1e12)
    np.testing.assert_allclose(found, [truth(model, NO_UNITS, NO_VALUES)] * 2, atol=1e-9)


@pytest.mark.parametrize("module", [minibucket, constraints])
def test_examples(module):
    failed, attempted = doctest.testmod(module, verbose=False)
    assert (failed, attempted > 0) == (0, True)
