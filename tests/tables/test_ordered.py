"""Columns of ordered numbers and of dates: what is drawn from them, and how they are scored."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pgmbm

RNG = np.random.default_rng(0)
COLUMNS = {
    "skewed": RNG.lognormal(0, 1, 1000).round(2),
    "capped": RNG.normal(90, 10, 1000).clip(max=100).round(1),
    "mostly zero": np.where(RNG.random(1000) < 0.9, 0, RNG.integers(500, 9000, 1000)),
    "mostly whole": RNG.integers(1, 80, 1000) + 0.5 * (RNG.random(1000) < 0.04),
    "in fifties": 50 * RNG.normal(80, 15, 1000).round(),
    "real": RNG.standard_t(3, 1000),
    "few": np.array([1.5, 2.5, 7.0]),
    "constant": np.full(9, 2.5),
}


def alone(cells, type="ordered"):
    """The machine of one column, with the shares of its states."""
    table = pd.DataFrame({"x": cells})
    model = pgmbm.from_columns(table, types={"x": type})
    return pgmbm.compile(model, [pgmbm.passes.Regressions()], data=table, rng=0, backend="scipy")


@pytest.mark.parametrize("name", COLUMNS)
def test_draws_keep_the_ends_and_the_shape_also_after_saving(name, tmp_path):
    cells, program = COLUMNS[name], alone(COLUMNS[name])
    program.model.save(tmp_path / "model.npz")
    again = pgmbm.compile(pgmbm.load(tmp_path / "model.npz"), backend="scipy")
    drawn = again.sample(4000, rng=0)["x"]
    assert drawn.equals(program.sample(4000, rng=0)["x"])
    assert cells.min() <= drawn.min() <= drawn.max() <= cells.max()
    assert stats.ks_2samp(cells, drawn).pvalue > 1e-3
    assert np.quantile(drawn, 0.999) >= np.quantile(cells, 0.98) * 0.95


@pytest.mark.parametrize(
    ("name", "trait"),
    [
        ("capped", lambda x: x == 100),
        ("capped", lambda x: x == x.round(1)),
        ("mostly zero", lambda x: x == 0),
        ("mostly whole", lambda x: x % 1 == 0),
        ("mostly whole", lambda x: x % 0.5 == 0),
        ("in fifties", lambda x: x % 50 == 0),
    ],
)
def test_draws_keep_piles_and_granularity(name, trait):
    drawn = alone(COLUMNS[name]).sample(10_000, rng=0)["x"]
    assert trait(drawn).mean() == pytest.approx(trait(COLUMNS[name]).mean(), abs=0.02)


@pytest.mark.parametrize(("name", "step"), [("mostly whole", 0.1), ("in fifties", 1.0)])
def test_scores_sum_to_one_and_are_the_law_of_the_draws(name, step):
    program, values = alone(COLUMNS[name]), (step * np.arange(-10_000, 20_000)).round(1)
    shares = step * np.exp(program.log_prob({"x": values}).value)
    assert shares.min() > 0
    assert shares.sum() == pytest.approx(1, abs=1e-4)
    drawn = np.sort(program.sample(20_000, rng=0)["x"])
    below = np.searchsorted(drawn, values, side="right") / len(drawn)
    assert np.abs(below - shares.cumsum()).max() < 0.02


def test_a_density_integrates_to_one_and_follows_the_table_s_scale():
    cells, values = COLUMNS["real"], np.linspace(-60, 60, 40_001)
    scores = alone(cells).log_prob({"x": values}).value
    assert np.trapezoid(np.exp(scores), values) == pytest.approx(1, abs=3e-3)
    scaled = alone(8 * cells).log_prob({"x": 8 * cells}).value
    np.testing.assert_allclose(scaled, alone(cells).log_prob({"x": cells}).value - np.log(8))
    assert np.isfinite(alone(cells).log_prob({"x": [-1e99, 1e99]}).value).all()


def test_a_value_that_few_rows_hold_is_not_stored_unless_it_is_an_end():
    cells = COLUMNS["real"]
    (codec,) = alone(cells).model.encoding.codecs
    stored = [*codec.cuts, *codec.means, *np.ravel(codec.combs)]
    assert set(cells) & set(stored) == {cells.min(), cells.max()}


@pytest.mark.parametrize("format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d %b %Y", None])
def test_dates_are_drawn_and_filled_as_they_were_written_and_on_working_days(format):
    days = pd.bdate_range("2021-01-01", periods=500)[
        np.random.default_rng(0).integers(500, size=300)
    ]
    cells = pd.Series(days.strftime(format) if format else days)
    program = alone(cells, "date")
    drawn = program.sample(500, rng=0)["x"]
    filled = program.impute(cells.mask(cells.index == 0).to_frame("x"))["x"]
    assert drawn.dtype.kind == filled.dtype.kind == cells.dtype.kind
    assert filled[1:].equals(cells[1:])
    drawn, guess = (pd.to_datetime(each, format=format) for each in (drawn, filled[0]))
    assert drawn.between(days.min(), days.max()).all()
    assert drawn.dt.day_of_week.max() == 4
    assert abs(guess - days.to_series().median()).days < 30


def test_an_unclear_order_of_day_and_month_is_warned_of():
    with pytest.warns(pgmbm.PgmbmWarning, match="read as %m/%d/%Y, though %d/%m/%Y fits too"):
        alone(["01/02/2024", "03/04/2024", "05/11/2024"], "date")


@pytest.mark.parametrize(
    "format", ["%Y%m%d", "%Y%m%d.0", "%Y-%m", "%b %Y", "%Y-%m-%d %H:%M UTC", "%d/%m/%Y, %I:%M %p"]
)
def test_fit_takes_these_for_dates(format):
    days = np.random.default_rng(0).integers(20_000, size=100)
    times = pd.to_datetime(days, unit="D")
    fitted = pgmbm.fit({"x": times.strftime(format), "y": days % 997 / 997 + days / 900})
    assert fitted.model.encoding.types["x"] == "date"
    drawn = fitted.sample(200, rng=0)["x"]
    assert (drawn.dtype.kind == "i") == format.startswith("%Y%m")
    assert pd.to_datetime(drawn.astype(str), format=format.removesuffix(".0")).max() <= times.max()


def test_local_midnights_are_drawn_as_such():
    days = pd.date_range("2020-01-01", periods=200, freq="5D", tz="Europe/Zurich")
    drawn = alone(days, "date").sample(500, rng=0)["x"]
    assert drawn.dt.strftime("%H:%M").isin(["22:00", "23:00"]).all()


def test_the_year_one_is_written_so_that_it_reads_back():
    program = alone(["0001-01-01", "2020-05-05", "2021-05-06"] * 5, "date")
    assert program.sample(50, rng=0)["x"].min() == "0001-01-01"


@pytest.mark.parametrize(("bound", "month"), [(">=2024-02-15", "03"), ("<2024-01-15", "01")])
def test_a_bound_may_fall_between_a_column_s_dates(bound, month):
    program = alone(["2024-01-01", "2024-02-01", "2024-03-01"] * 5, "date")
    assert set(program.sample(50, {"x": bound}, rng=0)["x"]) == {f"2024-{month}-01"}


@pytest.mark.parametrize("far", [[9999], [-999] * 20, range(5000, 5030)])
def test_draws_keep_out_of_the_empty_stretch_before_far_values(far):
    cells = np.append(np.random.default_rng(0).uniform(18, 80, 100).round(1), far)
    drawn = alone(cells).sample(5000, rng=0)["x"].to_numpy()
    assert (np.abs(drawn[:, None] - cells).min(axis=1) > 50).mean() < 0.015


def test_a_draw_stays_in_its_range_where_values_differ_a_billionfold():
    rng = np.random.default_rng(0)
    cells = np.append(rng.integers(0, 9, 200), 10**9 * rng.integers(1, 90, 100))
    (codec,) = alone(cells).model.encoding.codecs
    states = rng.integers(len(codec.means), size=2000)
    assert (np.searchsorted(codec.cuts, codec.draw_numbers(states, rng)) == states).all()


def test_a_negative_zero_makes_no_codes_of_numbers():
    cells = [f"{x:.1f}" for x in np.random.default_rng(0).normal(size=200)]
    assert min(cells.count("0.0"), cells.count("-0.0")) > 1
    assert pgmbm.from_columns({"x": cells}).encoding.types == {"x": "gaussian"}


@pytest.mark.parametrize(
    ("type", "message"), [("date", "write them as 2024-12-31"), ("scale", "no known order")]
)
def test_words_have_no_order(type, message):
    with pytest.raises(pgmbm.PgmbmError, match=message):
        alone(["soon", "never"], type)


@pytest.mark.parametrize("fault", [{"cuts": [1.0]}, {"combs": []}, {"spare": 0}])
def test_a_damaged_law_is_refused(fault):
    encoding = alone(COLUMNS["skewed"]).model.encoding
    data = encoding.to_data()
    with pytest.raises(pgmbm.PgmbmError, match="column 'x'"):
        encoding.from_data(data | {"codecs": [data["codecs"][0] | fault]})
