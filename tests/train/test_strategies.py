"""What goes around the plain step: centring, Adam, averaging, stopping, pruning and rewiring."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import pgmbm
from pgmbm import Model, PgmbmError, PgmbmWarning, Unit, passes
from pgmbm.ir import reference
from pgmbm.ir.parameters import mean_statistics, parameters, with_parameters
from pgmbm.train import loop, parameter_map
from pgmbm.train.rewiring import carried_over
from tests.machines import mixed, prototypes

EXACT = {"method": "exact", "momentum": 0, "weight_decay": 0}


def fitted(model, rows, **options):
    program = pgmbm.compile(model, backend="scipy")
    history = program.fit(rows, rng=0, **{"method": "cd"} | options)
    return program, history


def visible_machine():
    terms = {("a",): 0.1, ("b",): -0.2, ("c",): 0.3, ("a", "b"): 0.5, ("b", "c"): -0.4}
    rows = np.array([[1, 1, 0], [1, 0, 0], [1, 1, 1], [0, 1, 0], [1, 1, 0], [0, 0, 1], [1, 0, 1]])
    return Model.from_terms(terms), rows


def gradient(model, rows):
    return mean_statistics(model, rows) - reference.enumerate_states(model).moments()


def test_a_centred_step_is_a_plain_step_on_units_less_their_means():
    model, rows = visible_machine()
    (a, b, c), plain = rows.mean(axis=0), gradient(model, rows)
    # w (x - mean x) (y - mean y) has the product w, and the biases -w mean y and -w mean x.
    to_model = np.eye(5)
    to_model[:3, 3:] = [[-b, 0], [-a, -c], [0, -b]]
    program, _ = fitted(model, rows, epochs=1, learning_rate=0.3, center=True, **EXACT)
    step = parameters(program.model) - parameters(model)
    np.testing.assert_allclose(step, 0.3 * to_model @ to_model.T @ plain, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_centring_keeps_the_optimum_and_what_is_frozen(optimizer):
    terms = {("a",): 0, ("b",): 0.3, ("x",): 0, ("a", "b"): 0, ("a", "b", "x"): 0, ("a", "x"): 0.2}
    units = {"a": Unit("binary"), "b": Unit("spin"), "x": Unit("gaussian", sigma=2)}
    model = Model.from_terms(terms, units=units, frozen=[("b",), ("a", "x")])
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.random(50) < 0.7, rng.choice([-1, 1], 50), rng.normal(1, 2, 50)])
    options = {"method": "exact", "weight_decay": 0.05}
    best, _ = fitted(model, rows, optimizer="lbfgs", epochs=100, **options)
    rate = {"start": 0.1, "end": 0}
    options |= {"optimizer": optimizer, "learning_rate": rate, "momentum": 0.8}
    centred, _ = fitted(model, rows, epochs=250, center=True, **options)
    np.testing.assert_allclose(parameters(centred.model), parameters(best.model), atol=2e-3)
    assert (centred.model.terms()[("b",)], centred.model.terms()[("a", "x")]) == (0.3, 0.2)


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_centring_keeps_the_optimum_within_a_bound(optimizer):
    model, rows = Model.from_terms({(0,): 0, (1,): 0, (0, 1): 0}), [[0, 0], [1, 1], [1, 1]]
    options = EXACT | {"optimizer": optimizer, "learning_rate": {"start": 1, "end": 0}}
    with pytest.warns(PgmbmWarning, match="infinite"):
        program, _ = fitted(model, rows, epochs=40, center=True, weight_bound=0.5, **options)
    # Only the weight is held back, so the biases can still give the data's means.
    moments = reference.enumerate_states(program.model).moments()
    assert (parameters(program.model)[2], *moments[:2]) == pytest.approx([0.5, 2 / 3, 2 / 3], 0.01)


def test_data_biases_start_at_the_smoothed_base_rates():
    units = {"a": Unit("binary"), "s": Unit("spin"), "c": Unit("categorical", states=3)}
    terms = dict.fromkeys(["a", "s", *(pgmbm.State("c", state) for state in range(3))], 5.0)
    rows = [[1, -1, 0], [1, -1, 0], [1, 1, 1]]
    program, _ = fitted(Model.from_terms(terms, units=units), rows, epochs=0, data_biases=True)
    found = np.concatenate(list(program.marginals().value.values()))
    np.testing.assert_allclose(found, np.array([0.5, 3.5, 2.5, 1.5, 7 / 3, 4 / 3, 1 / 3]) / 4)


def test_sparse_hidden_bits_keep_their_rates_and_ais_starts_from_them():
    rows = prototypes(np.random.default_rng(0))
    plain = pgmbm.rbm(8, 12, rng=0)
    biases = plain.units.hidden[:, None]
    sparse = plain.with_factors(np.vstack([np.arange(8)[:, None], biases]), [0] * 8 + [-3] * 12)
    for model, center in ((plain, True), (sparse, False)):
        program, _ = fitted(model, rows, epochs=2, center=center)
        assert np.isnan(program.model.notes.base_rates[8:]).all()
    program, _ = fitted(sparse, rows, epochs=2, center=True)
    rates = program.model.notes.base_rates
    assert rates[8:, 0] == pytest.approx(program.transform(rows).mean(axis=0), abs=0.01)

    rates = np.vstack([rates[:8], np.full((12, 2), np.nan)])
    without = replace(program.model, notes=replace(program.model.notes, base_rates=rates))
    near, far = (
        pgmbm.compile(model, backend="scipy").log_partition(method="ais", sweeps=100, rng=0)
        for model in (program.model, without)
    )
    assert abs(near.value - program.log_partition().value) < 5 * near.stderr
    assert near.stderr < far.stderr


def test_a_coupling_bound_keeps_twin_columns_normalisable():
    rows = np.random.default_rng(0).normal(0, 30, (50, 1)).repeat(2, axis=1)
    model = Model.from_terms({("x", "y"): 0}, unit_type="gaussian")
    options = {"optimizer": "adam", "learning_rate": 0.3, "epochs": 20}
    with pytest.raises(PgmbmError, match="diverged"):
        fitted(model, rows, **options)
    program, _ = fitted(model, rows, coupling_bound=0.9, **options)
    assert program.model.terms()["x", "y"] == pytest.approx(0.9)


def test_adam_follows_its_paper():
    model, rows = visible_machine()
    values, first, second = parameters(model), 0, 0
    for step in (1, 2, 3):
        ascent = gradient(with_parameters(model, values), rows) - 0.01 * values
        first, second = 0.9 * first + 0.1 * ascent, 0.999 * second + 0.001 * ascent**2
        values = values + 0.1 * first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.999**step))
    options = {"method": "exact", "learning_rate": 0.1, "weight_decay": 0.01}
    program, _ = fitted(model, rows, epochs=3, optimizer="adam", **options)
    np.testing.assert_allclose(parameters(program.model), values, atol=1e-4)


def test_the_average_of_everything_is_the_mean_of_the_steps():
    model, rows = visible_machine()
    each = [parameters(fitted(model, rows, epochs=n, **EXACT)[0].model) for n in (1, 2, 3, 4)]
    program, _ = fitted(model, rows, epochs=4, average=1, **EXACT)
    np.testing.assert_allclose(parameters(program.model), np.mean(each, axis=0))


def test_early_stopping_keeps_the_best_weights():
    rng = np.random.default_rng(0)
    rows, valid = prototypes(rng, 6, noise=0.2), prototypes(rng, 100, noise=0.2)
    options = {"optimizer": "adam", "learning_rate": 0.05, "validate_every": 2, "patience": 3}
    program, history = fitted(pgmbm.rbm(8, 6, rng=0), rows, epochs=500, valid=valid, **options)
    scores = [epoch.valid_log_likelihood for epoch in history[1::2]]
    assert (history.stopped_by, len(history)) == ("patience", history.best_epoch + 6)
    assert history[0].valid_log_likelihood is None
    assert program.log_likelihood(valid).value == pytest.approx(max(scores))
    assert max(scores) == history[history.best_epoch - 1].valid_log_likelihood > scores[-1]


def test_validation_speaks_of_the_data_and_not_of_its_standardised_form():
    rows = np.random.default_rng(0).normal(500, 30, (60, 3))
    options = {"standardize": True, "epochs": 2, "valid": rows[:20]}
    program, history = fitted(pgmbm.grbm(3, 2, rng=0), rows, **options)
    score = program.log_likelihood(rows[:20]).value
    assert (history[-1].valid_log_likelihood, history[-1].valid_stderr) == (pytest.approx(score), 0)


def test_the_bar_and_the_history_speak_of_a_tables_own_cells(capsys):
    table = pd.DataFrame(np.random.default_rng(0).normal(500, 30, (30, 2)), columns=["a", "b"])
    options = {"epochs": 1, "learning_rate": 0, "valid": table, "progress": True, **EXACT}
    program, history = fitted(pgmbm.from_columns(table), table, **options)
    score = program.log_likelihood(table).value
    assert [history[0].log_likelihood, history[0].valid_log_likelihood] == pytest.approx(
        [score] * 2
    )
    assert f"validation {score:.2f}" in capsys.readouterr().err


def test_validation_changes_no_draw():
    rows, model = prototypes(np.random.default_rng(0), 50), pgmbm.rbm(8, 3, rng=0)
    scored, plain = (fitted(model, rows, epochs=2, valid=v)[0].model for v in (rows[:9], None))
    assert scored == plain


def test_the_training_likelihood_speaks_of_the_data_too():
    rows, weights = np.random.default_rng(0).normal(500, 30, (20, 3)), np.arange(20)
    rows[::3, 0] = np.nan
    options = {"standardize": True, "learning_rate": 0, "sample_weight": weights, **EXACT}
    program, history = fitted(pgmbm.grbm(3, 2, rng=0), rows, epochs=1, **options)
    score = np.average(program.log_prob(rows).value, weights=weights)
    assert history[0].log_likelihood == pytest.approx(score)


def test_validation_rows_that_cannot_occur_choose_no_weights():
    equal, rows = [[0, -np.inf], [-np.inf, 0]], [[1, 1], [1, 1], [0, 0]]
    options = {"epochs": 3, "valid": [[0, 1]], "patience": 1, **EXACT}
    with pytest.raises(PgmbmError, match=r"validation rows: .* hard constraint"):
        fitted(Model.from_terms({}, tables={(0, 1): equal}), rows, **options)
    tables, units = {(0, "h"): equal, (1, "h"): equal}, {"h": Unit("binary", "hidden")}
    model = Model.from_terms({}, tables=tables, units=units)
    with pytest.warns(PgmbmWarning, match="no validation score was finite"):
        program, history = fitted(model, rows, **options)
    assert (history.stopped_by, history.best_epoch) == ("epochs", 3)
    assert program.model == fitted(model, rows, epochs=3, **EXACT)[0].model


def test_the_last_epoch_is_scored_wherever_time_runs_out(monkeypatch):
    model, rows = visible_machine()
    options = {"epochs": 1000, "valid": rows, "validate_every": 500, **EXACT}
    for seconds in range(20, 28):
        monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
        program, history = fitted(model, rows, seconds=seconds, **options)
        assert history.stopped_by == "seconds"
        assert history[-1].valid_log_likelihood == pytest.approx(program.log_likelihood(rows).value)


def test_a_table_over_one_unit_decays_as_a_bias():
    model = Model.from_terms({}, tables={(0,): [1, 1], (1, 2): np.ones((2, 2))})
    rows = list(itertools.product((0, 1), repeat=3))
    options = EXACT | {"weight_decay": 0.1, "bias_decay": 0.3, "learning_rate": 1, "epochs": 1}
    trained = fitted(model, rows, **options)[0].model
    assert parameters(trained) == pytest.approx([0.7] * 2 + [0.9] * 4)


def test_a_time_limit_ends_the_run_and_its_schedule():
    rows = prototypes(np.random.default_rng(0))
    options = {"epochs": 10**9, "seconds": 1e-9, "learning_rate": {"start": 1, "end": 0}}
    with pytest.warns(PgmbmWarning, match="ran out in the first step"):
        _, history = fitted(pgmbm.rbm(8, 2, rng=0), rows, **options)
    assert (history.stopped_by, len(history), history[0].learning_rate) == ("seconds", 1, 0)


def test_train_prune_train_is_those_steps_in_turn():
    rows, model = prototypes(np.random.default_rng(0), 50), pgmbm.rbm(8, 3, rng=0)
    options = {"method": "exact", "epochs": 3, "learning_rate": {"start": 1, "end": 0.1}}
    program, history = fitted(model, rows, prune={"n_weights": 7, "fraction": 0.5}, **options)
    assert [epoch.n_weights for epoch in history] == [24] * 3 + [12] * 3 + [7] * 3
    for size in (24, 12, 7):
        model = fitted(passes.Prune(n_weights=size).apply(model), rows, **options)[0].model
    assert program.model == model


def test_pruning_says_when_its_rounds_run_out():
    rows, prune = prototypes(np.random.default_rng(0), 50), {"n_weights": 2, "rounds": 2}
    with pytest.warns(PgmbmWarning, match="stopped at 15 weights, above 2"):
        fitted(pgmbm.rbm(8, 3, rng=0), rows, method="pcd", epochs=1, prune=prune)


@pytest.mark.parametrize("options", [{"center": True}, {"method": "exact", "optimizer": "lbfgs"}])
def test_pruning_may_leave_nothing(tmp_path, options):
    model, prune = Model.from_terms({(0, 1): 0.1}), {"n_weights": 0}
    rows = [[0, 0], [0, 1], [1, 0], [1, 1]]
    program, _ = fitted(model, rows, epochs=1, prune=prune, checkpoint=tmp_path / "run", **options)
    assert program.model.terms() == {}
    with pytest.warns(PgmbmWarning, match="stopped at 1 weights, above 0; raise epochs"):
        fitted(model, rows, epochs=0, prune=prune, **options)


def test_pruning_goes_on_where_a_cut_would_leave_no_distribution():
    precision = np.array([[1, 0.8, 0.75], [0.8, 1, 0.9], [0.75, 0.9, 1]])
    rows = np.random.default_rng(0).multivariate_normal([0, 0, 0], np.linalg.inv(precision), 300)
    whole, chain = (
        Model.from_terms(dict.fromkeys(pairs, 0), unit_type="gaussian")
        for pairs in ([(0, 1), (1, 2), (0, 2)], [(0, 1), (1, 2)])
    )
    options = {"optimizer": "lbfgs", "epochs": 30, "method": "exact", "weight_decay": 0}
    found = fitted(whole, rows, prune={"n_weights": 2}, **options)[0].model.terms()
    assert found == pytest.approx(fitted(chain, rows, **options)[0].model.terms(), abs=1e-4)


def test_rewiring_finds_the_pairs_that_matter():
    rng = np.random.default_rng(0)
    rows = np.tile(rng.integers(2, size=(600, 4)), 2) ^ (rng.random((600, 8)) < 0.03)
    terms = {(i,): 0 for i in range(8)} | {(i, (i + 1) % 8): 0 for i in range(8)}
    options = {"method": "pcd", "epochs": 25, "optimizer": "adam", "learning_rate": 0.1}
    program, _ = fitted(Model.from_terms(terms), rows, rewire={"fraction": 0.4}, **options)
    assert program.model.n_weights == 8
    assert all(program.model.terms().get((i, i + 4), 0) > 2 for i in range(4))


def test_rewiring_keeps_the_budget_of_each_order_and_the_layers():
    model = mixed()
    rows = pgmbm.compile(model).sample(60, rng=0)
    rewire = {"fraction": 1, "until": 1}
    after = fitted(model, rows, epochs=4, rewire=rewire, center=True)[0].model
    assert set(after.terms()) != set(model.terms())
    assert list(map(len, after.factor_groups)) == list(map(len, model.factor_groups))
    sparse = passes.Prune(fraction=0.5).apply(pgmbm.rbm(8, 4, rng=0))
    pairs = fitted(sparse, prototypes(np.random.default_rng(0)), epochs=3, rewire=rewire)
    index = pairs[0].model.factors(2)[0]
    assert index[:, 0].max() < 8 <= index[:, 1].min()


def test_an_optimisers_memory_follows_its_products():
    old = Model.from_terms({(0,): 1, (0, 1): 2, (1, 2): 3}, tables={(2,): [4, 5]})
    new = old.with_factors([[0, 2], [1, 2]], [0, 0])
    assert carried_over(old, new, parameters(old)).tolist() == [1, 0, 3, 4, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "need validation rows"),
        ({"valid": [[0, 2, 0]]}, "validation rows: .* found 2"),
        ({"center": "no"}, "value of center"),
        ({"center": True, "bias_bound": 1}, "free biases"),
        ({"learning_rate": "0.1"}, "must be a number, .* not '0.1'"),
        ({"average": 2}, "at most 1"),
        ({"prune": {"fraction": 0.5}}, "prune needs n_weights"),
        ({"prune": 5}, "must be a mapping"),
        ({"rewire": {"fractoin": 0.5}}, "did you mean 'fraction'"),
        ({"rewire": {}, "method": "exact"}, "widen"),
        ({"center": True, "method": "exact", "optimizer": "lbfgs"}, "momentum and adam"),
        ({"resume": True}, "path of a checkpoint"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(PgmbmError, match=message):
        fitted(*visible_machine(), **options)


@pytest.mark.parametrize("options", [{}, {"optimizer": "adam"}, {"weight_bound": 0.02}])
def test_dense_blocks_are_centred_as_any_other_weights_are(options, monkeypatch):
    model = pgmbm.rbm(100, 90, rng=0)
    model = pgmbm.Model.from_terms(model.terms() | {("h[0]", "h[1]"): 0.01}, units=model.units)
    rows, found = np.random.default_rng(0).random((60, 100)) < 0.3, []
    for plainly in (False, True):
        if plainly:
            monkeypatch.setattr(
                parameter_map, "find_blocks", lambda p, _: ((), np.zeros(len(p), bool))
            )
        program = pgmbm.compile(model, backend="scipy")
        program.fit(rows, method="cd", center=True, epochs=1, batch_size=20, rng=0, **options)
        found.append(parameters(program.model))
    assert 0 < np.abs(found[0] - found[1]).max() < 1e-5
