"""Any data frame is matched by name, and comes back from `impute` as it was, but for its gaps."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import pgmbm
from pgmbm import PgmbmError, passes

RNG = np.random.default_rng(0)
BITS = pd.DataFrame((RNG.random((200, 3)) < [0.9, 0.5, 0.1]).astype(int), columns=list("abc"))
LIBRARIES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "polars": pl.from_pandas,
}
MODELS = {
    "rbm": lambda data: pgmbm.rbm(3, 2, data=data, rng=0),
    "rbm, made without data": lambda data: pgmbm.rbm(3, 2, rng=0),
    "columns": lambda data: passes.Dense().apply(pgmbm.from_columns(data, 2), rng=0),
    "columns of an array": lambda data: pgmbm.from_columns(BITS.to_numpy()),
}


def trained(model, data):
    program = pgmbm.compile(model, backend="scipy")
    program.fit(data, method="cd", epochs=1, data_biases=True, learning_rate=1e-6, rng=0)
    return program


def as_pandas(frame):
    return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", MODELS)
def test_columns_are_matched_by_the_names_seen_in_training(name, library, tmp_path):
    own = LIBRARIES[library]
    trained(MODELS[name](own(BITS)), own(BITS)).model.save(tmp_path / "m.npz")
    program = pgmbm.compile(pgmbm.load(tmp_path / "m.npz"), backend="scipy")
    later = BITS[["c", "b", "a"]].assign(note="x")
    expected = program.log_prob(BITS.to_numpy()).value
    assert program.log_prob(own(later)).value == pytest.approx(expected)
    assert program.log_prob(BITS.to_numpy()[:, ::-1]).value.mean() < expected.mean() - 1

    gaps = own(
        later.astype({"a": float, "c": float})
        .mask(later.index.to_series() == 0)
        .fillna({"note": "y"})
    )
    filled = program.impute(gaps, "mean")
    assert type(filled) is type(gaps)
    assert as_pandas(filled).loc[0, ["a", "c"]].tolist() == pytest.approx([0.9, 0.1], abs=0.06)
    with pytest.raises(PgmbmError, match="no column named 'b'"):
        program.log_prob(own(BITS.rename(columns={"b": "z"})))


@pytest.mark.parametrize("machine", [pgmbm.xbm, pgmbm.grbm, pgmbm.gxbm])
def test_a_machine_remembers_names_before_any_training(machine):
    table = pd.DataFrame(RNG.integers(0, 2, (50, 30))).add_prefix("c")
    program = pgmbm.compile(machine(30, 12, data=table, scale=1.0, rng=0), backend="scipy")
    assert program.transform(table.iloc[:, ::-1]) == pytest.approx(program.transform(table.values))


@pytest.mark.parametrize("first", [[0, 1, 2], [2, 0, 1]])
@pytest.mark.parametrize("name", ["rbm", "columns"])
def test_whole_numbers_are_names_too(name, first):
    table = BITS.set_axis(first, axis=1)
    program = trained(MODELS[name](table), table)
    expected = program.log_prob(BITS.to_numpy()).value
    for order in ([0, 1, 2], [2, 1, 0]):
        assert program.log_prob(table[order]).value == pytest.approx(expected)


def test_a_spec_s_model_remembers_the_header(tmp_path):
    BITS.to_csv(tmp_path / "rows.csv", index=False)
    pgmbm.rbm(3, 2, rng=0).save(tmp_path / "start.npz")
    spec = {
        "backend": "scipy",
        "data": {"train": {"path": str(tmp_path / "rows.csv")}},
        "model": {"path": str(tmp_path / "start.npz")},
        "train": {"epochs": 5},
    }
    program = pgmbm.compile(pgmbm.run(spec).model, backend="scipy")
    assert program.log_prob(BITS[["c", "b", "a"]]).value == pytest.approx(
        program.log_prob(BITS).value
    )


@pytest.mark.parametrize("dtype", ["int64[pyarrow]", "bool[pyarrow]", "UInt8", "boolean"])
def test_a_mean_is_never_rounded_to_a_column_s_type(dtype):
    model = pgmbm.Model.from_terms({"a": np.log(91 / 9), "b": np.log(9 / 91)})
    table = pd.DataFrame({"a": [None, True], "b": [None, False]}, dtype="boolean").astype(dtype)
    program = pgmbm.compile(model)
    assert program.impute(table, "mean").to_numpy(float) == pytest.approx(
        np.array([[0.91, 0.09], [1, 0]])
    )
    assert (program.impute(table).dtypes == table.dtypes).all()


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize("labels", [["Bern", "Zug"], ["007", "012"]])
def test_an_empty_column_is_filled_with_text(labels, backend, tmp_path):
    (tmp_path / "t.csv").write_text("id,town\n1,\n2,\n")
    table = pd.read_csv(tmp_path / "t.csv", dtype_backend=backend)
    program = pgmbm.compile(pgmbm.from_columns({"town": labels * 3}))
    assert program.impute(table).town.tolist() == [labels[0]] * 2
    arrow = pa.Table.from_pandas(table)
    assert program.impute(arrow)["town"].to_pylist() == [labels[0]] * 2


def test_polars_keeps_its_types():
    columns = {
        "id": pl.Series([2**60 + 1, None, 3]),
        "n": pl.Series([1, None, 0], dtype=pl.Int8),
        "town": pl.Series(["Zug", None, "Bern"], dtype=pl.Categorical),
        "tags": [["a"], [], None],
        "day": pl.Series(["2024-03-01"] * 3).str.to_date(),
    }
    table = pl.DataFrame(columns)
    program = pgmbm.compile(pgmbm.from_columns(table.select("n", "town").lazy()))
    filled = program.impute(table)
    assert filled.schema == table.schema
    assert filled.drop("n", "town").equals(table.drop("n", "town"))
    assert filled["n"].to_list() == [1, 0, 0]
    assert filled["town"].null_count() == 0
