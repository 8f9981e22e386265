"""What a machine of regressions learns, on tables whose laws are known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pgmbm
from pgmbm.passes import Regressions
from pgmbm.tables.encoding.rows import unit_rows


def learnt(table, sample_weight=None, **options):
    table = pd.DataFrame(table)
    types = dict.fromkeys(table.select_dtypes("number"), "ordered")
    model = pgmbm.from_columns(table, types=types)
    rows = unit_rows(model, table).values
    model = Regressions(**options).apply(model, data=rows, rng=0, sample_weight=sample_weight)
    return pgmbm.compile(model, backend="scipy")


def chain(count, seed):
    """Gaussians, each of which follows the one before."""
    steps = np.random.default_rng(seed).normal(size=(count, 4))
    return pd.DataFrame(steps.cumsum(axis=1), columns=list("abcd")), stats.norm.logpdf(steps)


def test_it_is_normalised_and_a_few_hundred_rows_come_near_the_truth():
    program, (test, truth) = learnt(chain(300, 0)[0]), chain(2000, 1)
    assert program.log_partition().value == pytest.approx(0, abs=1e-6)
    # Independent columns would lose 1.6 nats.
    assert -0.4 < program.log_likelihood(test).value - truth.sum(axis=1).mean() < 0


def test_gaps_in_training_cost_little_and_are_filled_from_both_sides():
    table, test = chain(400, 0)[0], chain(1000, 1)[0]
    program = learnt(table.mask(np.random.default_rng(2).random(table.shape) < 0.25))
    filled = program.impute(test.assign(b=np.nan), "mean")
    assert (filled.b - test.b).std() == pytest.approx(0.5**0.5, rel=0.1)


def test_curves_and_changing_spreads_are_learnt():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 600)
    noise = rng.normal(size=(2, 600))
    drawn = learnt({"x": x, "y": x**2 + noise[0] / 5, "z": noise[1] * 2**x}).sample(4000, rng=0)
    assert (drawn.y - drawn.x**2).abs().median() < 0.22
    assert drawn.z[drawn.x > 1].std() > 4 * drawn.z[drawn.x < -1].std()


def test_one_wild_value_does_not_hide_a_relation():
    x = np.random.default_rng(0).normal(size=300)
    drawn = learnt({"x": np.append(x[:-1], 1e9), "y": x}).sample(1000, rng=0)
    assert drawn.corr("spearman").x.y > 0.9


def test_exact_relations_hold_in_draws_and_a_broken_one_has_a_low_finite_score():
    rng = np.random.default_rng(0)
    item, age, prices = rng.integers(30, size=800), rng.integers(90, size=800), rng.permutation(30)
    table = pd.DataFrame({"item": item, "age": age, "price": 7 * prices[item], "twice": 2 * item})
    table = table.assign(name=table.item.map("n{}".format), adult=np.where(age >= 18, "y", "n"))
    program = learnt(table)
    drawn = program.sample(3000, rng=0)
    assert (drawn.name == drawn.item.map("n{}".format)).mean() > 0.995
    assert (drawn.price == 7 * prices[drawn.item]).mean() > 0.995
    assert (drawn.twice == 2 * drawn.item).mean() > 0.995
    assert ((drawn.adult == "y") == (drawn.age >= 18)).mean() > 0.995
    broken = program.log_prob(table[:20].assign(price=(table.price + 7) % 210)).value
    assert np.isfinite(broken).all()
    assert broken.max() < program.log_prob(table).value.min()


def test_unrelated_columns_of_many_labels_lose_nothing():
    labels = pd.DataFrame(np.random.default_rng(0).integers(40, size=(1600, 3))).map("n{}".format)
    found = learnt(labels[:800].add_prefix("c")).log_likelihood(labels[800:].add_prefix("c"))
    assert found.value > -3 * np.log(40) - 0.12


def test_weights_count_as_shares():
    table = {"a": ["x", "y"] * 100, "b": ["u", "u", "v", "v"] * 50}
    found = learnt(table, [3, 1] * 100).marginals().value["a"]
    assert found["x"] == pytest.approx(0.75, abs=0.01)


def test_entries_bound_the_tables():
    model = learnt(chain(300, 0)[0], entries=20_000).model
    assert len(model.tables) == 4
    assert 500 < sum(table.size for table in model.tables.values()) <= 20_000


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (pgmbm.rbm(2, 1, rng=0), [[0, 1]], "visible discrete units"),
        (pgmbm.Model.from_terms({("a", "b"): 1}), [[0, 1]], "frozen or joined"),
        (pgmbm.Model.from_terms({"a": 1}), None, "give data"),
    ],
)
def test_what_it_cannot_learn_is_refused(model, data, message):
    with pytest.raises(pgmbm.PgmbmError, match=message):
        Regressions().apply(model, data=data)
