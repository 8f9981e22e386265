"""The scikit-learn estimators: its own checks, and BernoulliRBM as the yardstick."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import log_expit
from sklearn.datasets import load_digits, load_iris
from sklearn.ensemble import BaggingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import pgmbm
from pgmbm import passes
from pgmbm.interop.sklearn import BoltzmannClassifier, BoltzmannImputer, BoltzmannMachine
from tests.surveys import survey


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return (X[:600] > 7).astype(float), y[:600]


def small(**options):
    return BoltzmannMachine(6, n_iter=1, batch_size=50, random_state=0, **options)


@parametrize_with_checks(
    [
        BoltzmannMachine(3, n_iter=1, batch_size=50),
        BoltzmannClassifier(3, n_iter=3, batch_size=150, learning_rate=0.3, backend="scipy"),
    ]
)
def test_scikit_learn_s_checks_pass_with_no_exemption(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks([BoltzmannImputer()])
def test_the_imputer_passes_them_too(estimator, check):
    check(estimator)


def test_it_has_what_bernoulli_rbm_has_and_means_the_same_by_it(digits):
    X, _ = digits
    assert BernoulliRBM().get_params().items() <= BoltzmannMachine().get_params().items()
    ours, theirs = small().fit(X), BernoulliRBM(6, n_iter=0, batch_size=50).fit(X)
    assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(ours))
    for name in ("components_", "intercept_hidden_", "intercept_visible_", "h_samples_"):
        assert getattr(ours, name).shape == getattr(theirs, name).shape
        setattr(theirs, name, getattr(ours, name))
    assert ours.transform(1.1 * X) == pytest.approx(theirs.transform(1.1 * X))
    assert ours.transform(X) == pytest.approx(pgmbm.compile(ours.model_).transform(X))
    starts = np.tile(X[0], (20_000, 1))
    drawn = ours.gibbs(starts)
    assert drawn.dtype == theirs.gibbs(X).dtype
    assert ours.gibbs(X[0]).shape == (64,)
    assert drawn.mean(axis=0) == pytest.approx(theirs.gibbs(starts).mean(axis=0), abs=0.03)


@pytest.mark.parametrize("visible", ["binary", "spin", "gaussian"])
def test_scores_are_those_of_the_model(visible, digits):
    X = digits[0][:100, 26:31]
    X = {"binary": X, "spin": 2 * X - 1, "gaussian": 10 * X + 3}[visible]
    machine = small(learning_rate=1.0).fit(X)
    assert machine.visible_ == visible
    log_p, scores = pgmbm.compile(machine.model_).log_prob, machine.score_samples(X)
    if visible == "gaussian":
        assert np.ptp(scores - log_p(X).value) < 1e-8
        return
    flips = (np.where(column, (visible == "binary") - X, X) for column in np.eye(5))
    assert scores == pytest.approx(sum(log_expit(log_p(X).value - log_p(F).value) for F in flips))


def test_a_wide_row_s_score_is_its_own_whatever_holds_it(digits):
    X = np.hstack([digits[0][:60], digits[0][60:120]])
    machine = small().fit(X)
    scores = machine.score_samples(X)
    assert machine.score_samples(sparse.csr_array(X[7:8])) == pytest.approx(scores[7])
    assert small().fit(sparse.csr_matrix(X)).score_samples(X) == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize("visible", ["binary", "spin"])
def test_compiled_scores_are_the_plain_ones(visible):
    rng = np.random.default_rng(0)
    X = rng.random((9, 70))
    X = {"binary": X, "spin": np.sign(X - 0.5)}[visible]
    machine = BoltzmannMachine(2100, n_iter=0).fit(X)
    machine.components_ += rng.normal(scale=0.2, size=machine.components_.shape)
    plain, compiled = (machine.set_params(backend=b).score_samples(X) for b in ("scipy", "numba"))
    assert compiled == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("form", [np.asarray, np.float32, np.asfortranarray, sparse.csr_array])
def test_partial_fit_keeps_its_set_up_only_while_that_changes_nothing(form, digits):
    X, machines = form(np.vstack([digits[0][:20], 0.9 * digits[0][20:]])), [small(), small()]
    other = small().fit(X).model_
    changes = [{}, {}, {"learning_rate": 0.5}, {}, {"model_": other}, {}, {}, {}]
    for step, change in enumerate(changes):
        machines[1] = pickle.loads(pickle.dumps(machines[1]))
        for machine in machines:
            vars(machine).update(change)
            machine.partial_fit(X[20 * step :][: 20 - 7 * (step == 6)])
        assert np.array_equal(machines[0].components_, machines[1].components_)
    with pytest.raises(pgmbm.PgmbmError, match="scale grey levels"):
        machines[0].partial_fit(16 * X[:20])
    assert machines[0].model_ == machines[1].model_


@pytest.mark.slow
def test_one_short_epoch_on_wide_rows_already_learns(data_folder):
    X = pgmbm.load_dataset("mnist")[:1000] / 255
    history = BoltzmannMachine(n_iter=1, random_state=0).fit(X).history_
    assert not history.backups
    assert history[-1].log_likelihood > -190  # independent pixels have -205


def test_it_learns_at_least_as_well_as_bernoulli_rbm(digits):
    train, test = digits[0][:400], digits[0][400:]
    ours, theirs = BoltzmannMachine(12, random_state=0), BernoulliRBM(12, random_state=0)
    scores = [ours.fit(train).score_samples(test).mean()]
    theirs.fit(train)
    ours.components_, ours.intercept_hidden_ = theirs.components_, theirs.intercept_hidden_
    ours.intercept_visible_ = theirs.intercept_visible_
    assert scores[0] > ours.score_samples(test).mean()


@pytest.mark.parametrize("scale", [1, 50])
def test_partial_fit_goes_on_learning_and_pickles_midway(scale, digits):
    X = scale * digits[0][:100, [20] * 8 + [43]]
    machine = small(learning_rate=2.0).partial_fit(X)
    likelihood = pgmbm.compile(machine.model_).log_likelihood(X).value
    copy = pickle.loads(pickle.dumps(machine))
    for _ in range(10):
        machine.partial_fit(X), copy.partial_fit(X)
    assert np.array_equal(machine.components_, copy.components_)
    assert pgmbm.compile(machine.model_).log_likelihood(X).value > likelihood


def test_topologies_and_column_names(digits):
    frame = pd.DataFrame(digits[0], columns=[f"pixel {i}" for i in range(64)])
    machine = small(topology=passes.FixProb(n_weights=100)).set_output(transform="pandas")
    assert list(machine.fit_transform(frame))[:1] == ["boltzmannmachine0"]
    assert np.count_nonzero(machine.components_) == machine.model_.n_weights == 100
    assert machine.model_.observed_labels == tuple(frame)
    for options, message in [
        ({"topology": "xmb"}, "did you mean 'xbm'"),
        ({"topology": passes.Dense(("v", "v"))}, "may add no others"),
        ({"train_options": {"momentun": 0}}, "did you mean 'momentum'"),
    ]:
        with pytest.raises(pgmbm.PgmbmError, match=message):
            small(**options).fit(frame)
    with pytest.raises(pgmbm.PgmbmError, match="scale grey levels"):
        small(visible="binary").fit(16 * frame)


def test_the_classifier_learns_what_no_linear_one_can():
    X = np.random.default_rng(0).normal(100, 10, size=(300, 2))
    y = np.where((X > 100).sum(axis=1) == 1, "odd", "even")
    classifier = BoltzmannClassifier(16, learning_rate=0.2, n_iter=20, random_state=0)
    assert classifier.fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.85


@pytest.mark.parametrize("weights", [[1, 0, 1], [0, 0.3, 1], [0, 1, 0]])
def test_a_class_without_weight_is_listed_and_never_predicted(weights):
    X, y = load_iris(return_X_y=True)
    ours, theirs = (
        classifier.fit(X, np.array([*"abc"])[y], sample_weight=np.array(weights)[y])
        for classifier in (BoltzmannClassifier(4, random_state=0), LogisticRegression(max_iter=999))
    )
    assert ours.classes_.tolist() == theirs.classes_.tolist() == [*"abc"]
    assert (ours.predict_proba(X).max(axis=0) > 0).tolist() == [w > 0 for w in weights]
    kept = X[np.array(weights)[y] > 0]
    assert (ours.predict(kept) == theirs.predict(kept)).mean() > 0.8


def test_bagging_survives_a_bag_without_the_rare_class():
    X, y = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60) < 2
    bagging = BaggingClassifier(BoltzmannClassifier(2, n_iter=2), 20, random_state=0).fit(X, y)
    assert any(not y[bag].any() for bag in bagging.estimators_samples_)
    assert bagging.predict_proba(X).sum(axis=1) == pytest.approx(np.ones(60))


@pytest.mark.slow
def test_both_work_in_a_grid_search_with_two_jobs():
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(small(), LogisticRegression())
    classifier = BoltzmannClassifier(8, n_iter=10, learning_rate=0.3, random_state=0)
    grid = [{}, {"boltzmannmachine": ["passthrough"], "logisticregression": [classifier]}]
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X, y)
    assert search.best_score_ > 0.85
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_the_imputer_fills_numbers_and_text_and_keeps_what_was_given():
    table = survey(150)[["town", "smoker", "height", "income"]].set_axis(range(5, 155))
    blanked = table.mask(np.random.default_rng(0).random(table.shape) < 0.15)
    filled = BoltzmannImputer(random_state=0).fit_transform(blanked)
    assert filled.notna().all(axis=None)
    assert filled.where(blanked.notna()).equals(blanked)
    assert (filled.smoker == table.smoker)[blanked.smoker.isna()].mean() > 0.8
    assert (filled.height - table.height)[blanked.height.isna()].std() < 0.9 * table.height.std()


def test_the_imputer_fills_a_column_that_looks_like_an_identifier():
    X = np.column_stack([np.arange(60.0), np.arange(60) // 10])
    imputer = BoltzmannImputer(random_state=0).fit(X)
    assert imputer.transform([[np.nan, 4]])[0, 0] == pytest.approx(44.5, abs=3)


@pytest.mark.parametrize("kind", [pd.DataFrame, np.array])
def test_the_classifier_takes_text_with_gaps_and_new_labels(kind):
    table = survey(200)
    X, y = table[["town", "smoker"]].assign(noise=np.arange(200) % 7), table.owner
    X.loc[0, "town"] = None
    classifier = BoltzmannClassifier(4, n_iter=10, random_state=0, backend="scipy").fit(kind(X), y)
    assert classifier.n_features_in_ == 3
    assert classifier.score(kind(X), y) > 0.85
    assert classifier.score(kind(X.assign(town="Elsewhere")), y) > 0.7


@pytest.mark.parametrize(
    "cells", [["01", "05", "09"], [datetime.date(2024, 1, day) for day in (1, 5, 9)]]
)
def test_the_imputer_fills_codes_and_dates_as_such(cells):
    table = pd.DataFrame({"x": [*cells * 20, None], "y": [1, 2, 3] * 20 + [3]})
    filled = BoltzmannImputer("mode", random_state=0).fit_transform(table)
    assert str(filled.x[60]).startswith(str(cells[2]))


def test_the_imputer_names_durations_and_a_position_that_it_lacks():
    table = pd.DataFrame({"took": pd.to_timedelta(range(30), "min"), "y": [1, 2, 3] * 10})
    with pytest.warns(pgmbm.PgmbmWarning, match="durations"):
        assert BoltzmannImputer().fit_transform(table).equals(table)
    with pytest.raises(pgmbm.PgmbmError, match="unknown column '9'"):
        BoltzmannImputer(types={9: "ordered"}).fit(table)
