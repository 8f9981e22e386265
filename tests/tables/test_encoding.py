"""Guessing the types of columns, and each codec against its own definition."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning
from pgmbm.spec.schema import ColumnType
from pgmbm.tables.cells import Cells, as_cells
from pgmbm.tables.encoding.guessing import CODECS, DATES
from pgmbm.tables.encoding.rows import encode
from pgmbm.tables.encoding.table import Encoding, infer_encoding
from pgmbm.tables.files.data_file import read_cells
from tests.surveys import LEFT_OUT, survey

RNG = np.random.default_rng(0)


def one(values, name="x", type=None):
    encoding = infer_encoding(
        as_cells(pd.DataFrame({name: values, "other": 0})), type and {name: type}
    )
    return encoding.left_out.get(name) or encoding[name]


def column(values):
    return as_cells(pd.DataFrame({"x": values})).column(0)


def test_a_survey():
    cells = as_cells(survey())
    encoding = infer_encoding(cells)
    assert encoding.types == dict.fromkeys(LEFT_OUT, "ignore") | {
        **{"smoker": "binary", "owner": "binary", "vote": "spin", "town": "categorical"},
        **{"zip": "code", "agree": "categorical", "visits": "count", "height": "gaussian"},
        **{"income": "positive", "bonus": "binned", "country": "categorical"},
    }
    reasons = [encoding.left_out[name].split(":")[0] for name in LEFT_OUT]
    assert reasons == ["an identifier", DATES, "free text", "empty"]
    assert infer_encoding(cells, encoding.types).codecs == encoding.codecs
    assert set(ColumnType.__args__) == {*CODECS, "ignore"}


def test_a_messy_file_is_encoded_like_a_clean_one(tmp_path):
    clean = survey(120).drop(columns=LEFT_OUT)
    clean.loc[::7, ["height", "town"]] = None
    messy = clean.assign(
        smoker=[w.upper() if i % 5 == 0 else f" {w} " for i, w in enumerate(clean.smoker)]
    )
    messy = messy.assign(
        town=[w if i % 9 or w != "Bern" else "bern" for i, w in enumerate(clean.town)]
    )
    messy = messy.rename(columns=lambda name: f" {name.title()}").iloc[:, ::-1]
    clean.to_csv(tmp_path / "clean.csv", index=False)
    messy.to_csv(
        tmp_path / "messy.csv", index=False, sep=";", decimal=",", na_rep="N/A", encoding="cp1252"
    )
    cells, other = read_cells(tmp_path / "clean.csv"), read_cells(tmp_path / "messy.csv")
    encoding = infer_encoding(cells)
    expected, found = (encode(encoding, encoding.units(), each) for each in (cells, other))
    np.testing.assert_array_equal(found.values, expected.values)
    np.testing.assert_array_equal(found.log_factor, expected.log_factor)
    from_messy = infer_encoding(other)
    assert [c.headings() for c in from_messy.codecs[::-1]] == [
        c.headings() for c in encoding.codecs
    ]
    assert "'bern'" in from_messy.remarks["Town"]
    assert "'N/A'" in from_messy.remarks["Height"]


@pytest.mark.parametrize(
    ("values", "type", "labels"),
    [
        (["Y", "no", "yes", "yes", "N", "no"], "binary", ("no", "yes")),
        (["TRUE", "TRUE"], "binary", ("FALSE", "TRUE")),
        ([1, 1, 1], "binary", (0, 1)),
        (["+1", "-1", "1.0"], "spin", (-1, 1)),
        (["M", "F", "m", "M"], "binary", ("F", "M")),
        (["AA", "Aa", "aa", "AA"], "categorical", ("AA", "Aa", "aa")),
        (["f", "n", "y", "y"], "categorical", ("f", "n", "y")),
        ([0.5, 1.5, 2.5] * 9, "categorical", (0.5, 1.5, 2.5)),
        ([7.25] * 5, "categorical", (7.25,)),
        (["None", "mild", "bad", "mild"], "categorical", ("bad", "mild", "None")),
        (pd.Categorical(["lo", "hi"], ["lo", "mid", "hi"]), "categorical", ("lo", "mid", "hi")),
    ],
)
def test_labels(values, type, labels):
    codec = one(values)
    assert (codec.type, codec.labels) == (type, labels)


@pytest.mark.parametrize(
    ("name", "values", "found"),
    [
        ("x", RNG.permutation(300) + 1001, "identifier"),
        ("t", np.arange(50) / 10, "counts the rows"),
        ("subject_id", np.arange(300) // 10, "by its name"),
        ("phone", RNG.integers(10**9, 10**10, 50), "identifier"),
        ("x", ["3/14/2021 10:30", "12/1/21"] * 9, "dates"),
        ("x", pd.date_range("2020-01-01", periods=9), "dates"),
        ("x", [f"${i}.50" for i in range(30)], "amounts"),
        ("x", [f"w{i % 300}" for i in range(900)], "300 labels"),
        ("paid", np.sort(RNG.lognormal(10, 1, 100).round()), "positive"),
        ("profit", np.append(RNG.lognormal(0, 1, 200), -1), "binned"),
        ("age", RNG.integers(18, 90, 300), "gaussian"),
        ("year", RNG.integers(2005, 2020, 300), "count"),
        ("x", RNG.normal(size=30) * 1e-200, "gaussian"),
        ("zip", RNG.choice(RNG.integers(10**4, 10**5, 30), 300), "code"),
    ],
)
def test_guesses(name, values, found):
    codec = one(values, name)
    assert found in getattr(codec, "type", codec)


def test_among_spins_a_column_of_ones_is_a_spin():
    assert set(infer_encoding(as_cells([[1, 1], [1, -1]])).types.values()) == {"spin"}


def test_a_likely_code_for_missing_is_pointed_out():
    values = np.append(RNG.normal(size=50), -999)
    assert "kept -999" in infer_encoding(as_cells(values)).remarks["v[0]"]
    assert abs(pgmbm.from_columns(values, na=[-999]).encoding["v[0]"].shift) < 1


@pytest.mark.parametrize(
    ("values", "type", "message"),
    [
        ([*map(str, range(0, 90, 3)), "refused"], None, "row 30.*'refused' among numbers.*--na"),
        ([1.5, np.inf, 2.0], None, "row 1.*found inf"),
        (["a", "b", "c"], "binary", "two values, not 3"),
        (["a", "b"], "gaussian", "expected a number"),
        ([3, 0], "positive", "row 1.*binned takes zeros"),
        ([3, 0.5], "count", "whole"),
        ([None, None], "count", "empty"),
        ([1, 2], "real", "unknown column type"),
    ],
)
def test_faults_name_their_cause(values, type, message):
    with pytest.raises(PgmbmError, match=message):
        one(values, type=type)


WHOLE = [
    RNG.poisson(4, 500),
    RNG.negative_binomial(1, 0.05, 500),
    RNG.integers(2005, 2020, 500),
    np.minimum(RNG.integers(0, 160, 500), 100),
    RNG.integers(-9, 9, 500),
    np.array([3, 3, 3]),
    np.array([0, 5]),
]
REAL = [
    np.where(RNG.random(500) < 0.4, 0, RNG.lognormal(0, 0.7, 500)),
    RNG.normal(0, 2, 500).clip(-1, 1.5),
    np.where(RNG.random(500) < 0.4, 0, RNG.normal(0, 2, 500)),
    np.array([0.5, 2.5]),
    np.array([1.5]),
]


@pytest.mark.parametrize("values", WHOLE)
def test_whole_numbers_share_out_exactly_their_range_s_probability(values):
    codec = one(values, type="binned")
    assert not np.isnan(codec.encode(column(values))[0]).any()
    states, log_share = codec.encode(column(np.arange(-3000, 5000)))
    held = ~np.isnan(states)
    totals = np.bincount(states[held].astype(int), np.exp(log_share[held]))
    assert totals == pytest.approx(np.ones(len(codec.ranges)))


@pytest.mark.parametrize("values", REAL)
def test_densities_integrate_to_1_and_a_pile_has_a_probability(values):
    codec = one(values, type="binned")
    assert not np.isnan(codec.encode(column(values))[0]).any()
    step = 5e-4
    states, log_share = codec.encode(column(np.arange(-40, 40, step) + step / 3))
    held = ~np.isnan(states)
    totals = np.bincount(
        states[held].astype(int), step * np.exp(log_share[held]), len(codec.ranges)
    )
    for (low, high, _), total in zip(codec.ranges, totals, strict=True):
        found = np.exp(codec.encode(column([low]))[1][0]) if low == high else total
        assert found == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("values", [*WHOLE[:5], *REAL[:3], REAL[0].round(2)])
def test_draws_from_ranges_encode_back_and_look_like_the_data(values):
    codec = one(values, type="binned")
    states = np.tile(codec.encode(column(values))[0], 10)
    drawn = codec.draw(states, np.random.default_rng(0))
    np.testing.assert_array_equal(codec.encode(column(drawn))[0], states)
    assert drawn.dtype.kind == values.dtype.kind
    assert drawn.std() == pytest.approx(values.std(), rel=0.15)
    assert stats.ks_2samp(drawn, values, method="asymp").statistic < 0.06


def test_densities_are_in_the_user_s_scale():
    table = pd.DataFrame({"a": RNG.normal(3, 2, 200), "b": RNG.lognormal(1, 1, 200)})
    logs = np.log(table.b)
    expected = stats.norm(table.a.mean(), table.a.std(ddof=0)).logpdf(table.a)
    expected += stats.lognorm(logs.std(ddof=0), scale=np.exp(logs.mean())).logpdf(table.b)
    for scale in (1, 10):
        program = pgmbm.compile(pgmbm.from_columns(scale * table))
        assert program.log_prob(scale * table).value == pytest.approx(expected - 2 * np.log(scale))


def test_a_label_that_was_never_seen_is_summed_out_charged_and_reported():
    program = pgmbm.compile(
        pgmbm.from_columns(pd.DataFrame({"a": list("xyzx"), "b": [0, 1, 0, 1]}))
    )
    with pytest.warns(PgmbmWarning, match="never saw: 1 .'w' at row 1, column 'a'.*1/5"):
        found = program.log_prob({"a": ["X ", "w", None], "b": [1, 1, 1]})
    assert np.exp(found.value) == pytest.approx([1 / 6, 1 / 10, 1 / 2])


def test_a_code_that_lost_its_zeros_is_still_known_unless_that_is_ambiguous():
    codec = one(["007", "010", "10", "007"])
    np.testing.assert_array_equal(
        codec.encode(column(["7", "10", "010", "0010"]))[0], [0, 2, 1, np.nan]
    )


def test_sparse_counts_stay_sparse():
    counts = RNG.poisson(0.2, (200, 4)) * RNG.integers(1, 30, (200, 4))
    encoding = infer_encoding(as_cells(sparse.csr_array(counts)))
    found, dense = (
        encode(encoding, encoding.units(), as_cells(x)) for x in (sparse.coo_matrix(counts), counts)
    )
    assert found.values.nnz == np.count_nonzero(counts)
    np.testing.assert_array_equal(found.values.toarray(), dense.values)


CELLS = st.one_of(
    st.lists(kind | st.none(), min_size=1, max_size=30)
    for kind in (
        st.floats(allow_infinity=False, allow_subnormal=False),
        st.integers(-(2**62), 2**62),
        st.integers(0, 40),
        st.sampled_from([0.0, 0.25, 1.5, 1e-9, 7e5]),
        st.text("aA 01.,-é", max_size=3),
    )
)


@settings(max_examples=100)
@given(values=CELLS, type=st.sampled_from([None, None, *CODECS]))
def test_any_column_is_refused_or_holds_its_own_cells_and_its_draws(values, type):
    cells = as_cells(pd.DataFrame({"x": pd.Series(values, dtype=object)}))
    try:
        encoding = infer_encoding(cells, type and {"x": type})
    except PgmbmError:
        return
    assert (
        Encoding.from_data(json.loads(json.dumps(encoding.to_data(), allow_nan=False))) == encoding
    )
    rows = encode(encoding, encoding.units(), cells)
    assert np.isfinite(rows.log_factor).all()
    states = rows.values[~cells.column(0).missing, 0]
    drawn = encoding["x"].draw(states, np.random.default_rng(0))
    assert not encode(encoding, encoding.units(), Cells.of({"x": drawn})).n_unseen.any()
