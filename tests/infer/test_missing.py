"""Rows that each lack other cells: scores, means, fills and training, against brute force."""

import numpy as np
import pytest
from hypothesis import assume, given, settings

import pgmbm
from pgmbm import Budget, Model, PgmbmError
from pgmbm.backends import BACKENDS
from pgmbm.infer import imputation
from pgmbm.infer.method import Effort, Question
from pgmbm.infer.missing import MaskedEngine
from pgmbm.infer.registry import ask
from pgmbm.infer.runtime import Runtime
from pgmbm.ir import reference
from pgmbm.ir.parameters import parameters
from pgmbm.ir.units import Role
from pgmbm.train import METHODS
from pgmbm.train.objective import Batch, Job
from pgmbm.train.options import Training
from tests.machines import mixed
from tests.strategies import models, random_states, seeds

pytestmark = pytest.mark.usefixtures("loose_bounds")

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
NAN = np.nan
#: Every pattern of NaN over a spin, a bit, a category and a Gaussian.
GAPPY = np.where(
    np.arange(16)[:, None] >> np.arange(4) & 1, NAN, [[1, 0, 1, 0.3], [-1, 1, 1, -1]] * 8
)
GAPPY[:, 2] *= GAPPY[:, 0] != -1


def enumerated(model, rows):
    labelled = (zip(model.observed_labels, row, strict=True) for row in rows)
    return [reference.enumerate_states(model, {k: v for k, v in r if v == v}) for r in labelled]


def sampling(method, **effort):
    """The keywords of a query, with an effort only where the method has a use for one."""
    return {"method": method} | ({} if method == "exact" else effort)


def query(model, method, backend="scipy", **effort):
    return ask(model, Runtime(backend, 1), Question.MEANS, method, Effort(**effort), 1.0, 0)


def small_rbm(n_visible, n_hidden, scale):
    rng = np.random.default_rng(0)
    hidden = {f"h{j}": pgmbm.Unit(role="hidden") for j in range(n_hidden)}
    terms = {(i, h): rng.normal(0, scale) for i in range(n_visible) for h in hidden}
    return Model.from_terms(terms, units=dict.fromkeys(range(n_visible), pgmbm.Unit()) | hidden)


def test_a_missing_cell_is_summed_out():
    model = Model.from_terms({("x", "y"): np.log(3)})
    assert pgmbm.compile(model).log_prob([1, NAN]).value == pytest.approx([-0.405465])
    found = imputation.impute(query(model, "auto"), [[1, NAN]], "mean")
    assert found.means.exact
    assert found.rows.tolist() == [[1, pytest.approx(0.75)]]
    assert found.posterior(1) == pytest.approx(np.array([[0.25, 0.75]]))
    assert found.posterior(0).tolist() == [[0, 1]]


@settings(max_examples=25)
@given(models(roles=("visible", "visible", "hidden", "input"), max_units=5), seeds)
def test_one_plan_for_all_patterns_matches_brute_force(model, seed):
    rng, units = np.random.default_rng(seed), model.units
    rows = random_states(model, rng)[:4, units.observed].astype(float)
    rows[(rng.random(rows.shape) < 0.5) & (units.role[units.observed] != Role.INPUT)] = NAN
    exact, weights = enumerated(model, rows), rng.random(len(rows))
    assume(all(np.isfinite(each.log_partition) for each in exact))
    gaps = MaskedEngine(model, rows, Runtime("scipy"), len(rows))
    log_z, moments = gaps.moments(parameters(model), rows, weights)
    assert log_z == pytest.approx([each.log_partition for each in exact])
    assert gaps.log_partition(parameters(model), rows) == pytest.approx(log_z)
    assert moments == pytest.approx(weights @ [each.moments() for each in exact], abs=1e-9)
    means, variances = gaps.marginals(parameters(model), rows)
    for each, mean, variance in zip(exact, means, variances, strict=True):
        assert mean == pytest.approx(each.probabilities @ units.slot_values(each.states), abs=1e-9)
        expected = [each.marginals()[units.label(i)][1] for i in units.gaussians]
        assert variance == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("backend", "hard"), [("scipy", True), ("numba", False)])
def test_scores_are_exact_if_that_fits_and_otherwise_within_their_error(backend, hard):
    model = mixed(hard=hard)
    expected = np.array([each.log_partition for each in enumerated(model, GAPPY)])
    expected -= reference.enumerate_states(model).log_partition
    found = pgmbm.compile(model, backend="scipy").log_prob(GAPPY)
    assert found.exact
    assert found.value == pytest.approx(expected)
    hurried = pgmbm.compile(model, backend=backend, budget=Budget(seconds=1e-9))
    found = hurried.log_prob(GAPPY.repeat(32, axis=0), rng=0, chains=1000, sweeps=100)
    errors = (found.value - expected.repeat(32)).reshape(16, 32)
    assert not found.exact
    assert np.abs(errors.mean(axis=1)).max() < 0.15
    assert 0.5 < np.sqrt(np.mean(errors**2) / np.mean(found.stderr**2)) < 2


def test_exact_scores_take_patterns_one_by_one_where_a_single_plan_is_too_wide():
    model, rows = small_rbm(12, 12, 0.5), np.where(np.eye(12), NAN, 1)
    program = pgmbm.compile(model, backend="scipy", budget=Budget(seconds=2e-3))
    with pytest.raises(PgmbmError):
        MaskedEngine(model, rows, Runtime("scipy", budget=Budget(seconds=2e-3)), len(rows))
    found = program.transform(rows, method="exact")
    assert found == pytest.approx(pgmbm.compile(model, backend="scipy").transform(rows))


@pytest.mark.parametrize(
    ("method", "backend", "hard"),
    [("exact", "scipy", True), ("gibbs", "scipy", False), ("gibbs", "numba", False),
     ("tempering", "scipy", True)],
)  # fmt: skip
def test_posteriors_of_missing_cells_match_brute_force(method, backend, hard):
    model, effort = mixed(hard=hard), sampling(method, sweeps=100, burn_in=60, chains=32)
    found = imputation.impute(query(model, backend=backend, **effort), GAPPY, "mode")
    assert found.means.method == method
    assert not found.means.warnings
    assert (found.columns.labels, np.isnan(GAPPY).any(axis=0).all()) == (("a", "b", "c", "x"), True)
    # The error of each column's first probability, or its mean; a spin's mean spans 2.
    stderr = found.means.stderr[:, found.columns.first_slot] / [2, 1, 1, 1] * np.isnan(GAPPY)
    assert (stderr > 0).any() == (method != "exact")
    is_given, exact = ~np.isnan(GAPPY), [each.marginals() for each in enumerated(model, GAPPY)]
    assert (found.rows[is_given] == GAPPY[is_given]).all()
    for column, label in enumerate(model.observed_labels):
        errors = np.abs(found.posterior(column) - [each[label] for each in exact])
        assert (errors[:, 0] <= 6 * stderr[:, column] + 1e-7).all()
        assert errors.max() < (1e-9 if method == "exact" else 0.08)
    assert (found.rows[:, 2] == found.posterior(2).argmax(axis=1)).all()
    assert (found.rows[:, 0] == 2 * found.posterior(0).argmax(axis=1) - 1).all()


@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_hidden_means_and_moments_sum_out_missing_cells(method):
    model = mixed()
    program, exact = pgmbm.compile(model, backend="scipy"), enumerated(model, GAPPY)
    how, within = sampling(method, sweeps=100, chains=32) | {"rng": 0}, 1e-9
    within += 0.1 * (method == "gibbs")
    expected = [each.probabilities @ each.states[:, model.units.hidden] for each in exact]
    assert program.transform(GAPPY, **how) == pytest.approx(np.array(expected), abs=within)
    found = list(program.moments(GAPPY, **how).value.values())
    assert found == pytest.approx(np.mean([each.moments() for each in exact], 0), abs=within)


@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_draws_are_joint(method):
    model = Model.from_terms({(i, i + 1): 1.0 for i in range(4)}, unit_type="spin")
    rows = np.where(np.arange(32)[:, None] >> np.arange(5) & 1, NAN, 1)[:16].repeat(500, axis=0)
    drawn = imputation.fill(query(model, **sampling(method, burn_in=40)), rows, "draw")
    assert (drawn[rows == 1] == 1).all()
    pairs = (drawn[:, 1:] * drawn[:, :-1]).reshape(16, 500, 4).mean(axis=1)
    expected = [each.moments() for each in enumerated(model, rows[::500])]
    assert pairs == pytest.approx(np.array(expected), abs=0.17)


@pytest.mark.parametrize("how", imputation.FILLS)
def test_complete_rows_are_left_alone_and_an_impossible_row_is_named(how):
    asked = query(mixed(hard=True), "auto")
    assert imputation.fill(asked, GAPPY[:1], how).tolist() == GAPPY[:1].tolist()
    assert imputation.fill(asked, GAPPY[:0], how).shape == (0, 4)
    with pytest.raises(PgmbmError, match="row 16 is impossible"):
        imputation.fill(asked, np.vstack([GAPPY, [1, NAN, 2, NAN]]), how)


def test_chains_that_disagree_are_reported():
    stuck = Model.from_terms({(0, 1): 30.0, (1, 2): 0.1}, unit_type="spin")
    found = imputation.impute(query(stuck, "gibbs", sweeps=20), [[NAN, NAN, 1]], "mean")
    assert "have not mixed" in found.means.warnings[0]


@on_each_backend
@pytest.mark.parametrize("kind", ["cd", "pcd", "tempering", "annealing"])
def test_the_gradient_is_that_of_the_given_cells(backend, kind):
    model, rows = mixed(), GAPPY.repeat(300, axis=0)
    free = reference.enumerate_states(model).moments()
    expected = np.mean([each.moments() for each in enumerated(model, GAPPY)], axis=0) - free
    temperatures = [2] + [1] * (kind == "annealing") * 9 + [1]
    own = {"chains": 4000, "temperatures": temperatures}
    own = {name: value for name, value in own.items() if name in METHODS[kind].options()}
    options = Training(method=kind, batch_size="all", **own)
    objective = options.objective()
    objective.start(Job(model, rows, options, Runtime(backend, 1), np.random.default_rng(0)))
    batch = Batch(np.arange(len(rows)), np.full(len(rows), 1 / len(rows)))
    assert np.abs(expected).max() > 0.4
    found = objective.arrays.get(objective.gradient(parameters(model), batch, 12).vector)
    assert found[:-2] == pytest.approx(expected[:-2], abs=0.09)
    assert found[-2:] == pytest.approx(expected[-2:], abs=0.3)


def test_base_rates_and_standardising_skip_missing_cells():
    model = Model.from_terms({("x", "y"): 0.0, ("x", "z"): 0.0}, unit_type="gaussian")
    rows = [[NAN, 1e9 + 1, NAN], [10, NAN, NAN], [30, 1e9 + 3, NAN]]
    program = pgmbm.compile(model, backend="scipy")
    program.fit(rows, method="cd", epochs=2, learning_rate=1e-6, standardize=True, rng=0)
    assert program.model.notes.base_rates[:2] == pytest.approx(np.array([[20, 100], [1e9 + 2, 1]]))
    assert program.model.units.sigma == pytest.approx([10, 1, 1])
    assert np.isfinite(parameters(program.model)).all()


def test_rows_of_zero_weight_are_as_good_as_absent():
    rows, found = GAPPY[[15, 3, 0, 5]], []
    for data, weights in ((rows, [0, 0, 0, 2]), (rows[3:], None)):
        program = pgmbm.compile(mixed(), backend="scipy")
        program.fit(data, method="cd", sample_weight=weights, batch_size=1, epochs=3, rng=0)
        found.append(parameters(program.model).tolist())
    assert found[0] == found[1]
