"""A cell that was given comes out of `impute` as it went in, and only data is modelled."""

import datetime
import decimal
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from pyarrow import parquet
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning
from pgmbm.cli import app
from pgmbm.tables.files.data_file import read_cells, read_table
from pgmbm.tables.read_options import ReadOptions


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """With a model that fills x with 3 and pet with cat."""
    monkeypatch.chdir(tmp_path)
    pgmbm.from_columns({"x": [1.5, 2.5, 4.25, 3.75], "pet": ["cat", "dog"] * 2}).save("m.npz")


def cli(line, status=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == status, result.output
    return result


def sheet_of(rows, path="t.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return book


UNUSED = {
    "version": ["1.10", "2.5"],
    "part": ["12E4", "7"],
    "n": ["NA", "4"],
    "account": ["12345678901234567", "1"],
    "padded": [" 5", "(6)"],
    "plain": [7, 8],
}


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "json"])
def test_unused_columns_keep_their_spelling_in_a_format_with_types(suffix):
    pd.DataFrame(UNUSED | {"x": ["1.50", ""], "pet": "dog"}).to_csv("t.csv", index=False)
    if suffix == "json":
        answer = json.loads(cli("impute m.npz t.csv --json").stdout)
        found = dict(
            zip(answer["columns"], map(list, zip(*answer["rows"], strict=True)), strict=True)
        )
    else:
        cli(f"impute m.npz t.csv --out out.{suffix}")
        found = (
            parquet.read_table("out.parquet").to_pydict()
            if suffix == "parquet"
            else {
                name.value: [c.value for c in rest]
                for name, *rest in openpyxl.load_workbook("out.xlsx").active.columns
            }
        )
    assert found == UNUSED | {"x": [1.5, 3], "pet": ["dog", "dog"]}


@pytest.mark.parametrize("cell", ["007", "1.10", "NA", "yes", "12345678901234567"])
def test_an_array_is_refused_if_it_would_change_a_cell(cell):
    pgmbm.from_columns({"x": [1.5, 2.5, 4.25, 3.75]}).save("m.npz")
    Path("t.csv").write_text(f"id,x\n{cell},\n5,1.50\n")
    assert f"cannot hold {cell!r}" in cli("impute m.npz t.csv --out out.npy", 2).stderr
    Path("t.csv").write_text("id,x\n4,\n5,1.50\n")
    cli("impute m.npz t.csv --out out.npy")
    assert np.load("out.npy").tolist() == [[4, 3], [5, 1.5]]


def test_text_is_written_back_whole():
    text = (
        '# by Ann\r\nPets\r\n\r\n"id",x,pet,,note\r\n"007",1.50,dog,,"a\nb"\r\n# late\r\n\r\n'
        '8,{},{},,"c\nd"\r\n9,2,dog,,{}\r\nTotal,3.5,,,\r\nSource: the vet, 2024'
    )
    Path("t.csv").write_bytes(text.format("", "NA", "=1+1").encode())
    result = cli("impute m.npz t.csv --out t.csv --overwrite")
    assert Path("t.csv").read_bytes() == text.format(3, "cat", "'=1+1").encode()
    assert "filled 2 cells in 3 rows" in result.stderr


def test_a_workbook_is_written_back_whole():
    rows = [["Pets"], [], ["sku", "share", "x", "pet"], [42, 0.125, 0.1 + 0.2, "dog"], [43, 0.5]]
    book = sheet_of([*rows, [44, 0.25, 2, "NA"], ["Total", None, 2.3]])
    sheet = book.active
    sheet["A4"].number_format, sheet["B4"].number_format = '"SKU-"0000', "0.0%"
    sheet["C5"].number_format, sheet["A1"].comment = "0.00", Comment("checked", "Ann")
    (chart := BarChart()).add_data(Reference(sheet, 2, 4, 2, 6))
    sheet.add_chart(chart)
    book.create_sheet("Read me").append(["=1+1"])
    book.save("t.xlsx")
    with zipfile.ZipFile("t.xlsx") as packed:
        before = {name: packed.read(name) for name in packed.namelist()}
    assert "SKU-0042,0.125" in cli("impute m.npz t.xlsx").stdout
    cli("impute m.npz t.xlsx --out t.xlsx --overwrite --probabilities")
    with zipfile.ZipFile("t.xlsx") as packed:
        changed = [name for name, content in before.items() if packed.read(name) != content]
    assert changed == ["xl/worksheets/sheet1.xml"]
    sheet = openpyxl.load_workbook("t.xlsx").active
    assert [c.number_format for c in (sheet["A4"], sheet["B4"], sheet["C5"])] == [
        '"SKU-"0000',
        "0.0%",
        "0.00",
    ]
    assert [[c.value for c in row[:4]] for row in sheet["5:7"]] == [
        [43, 0.5, 3, "cat"],
        [44, 0.25, 2, "cat"],
        ["Total", None, 2.3, None],
    ]
    assert [cell.value for cell in sheet["G"]][2:] == ["pet_probability", None, 0.5, 0.5, None]


def test_parquet_keeps_each_column_s_type():
    columns = {
        "small": pa.array([1, None], pa.int8()),
        "price": pa.array([decimal.Decimal("1.10"), None]),
        "day": pa.array([datetime.date(2024, 3, 1), None]),
        "nan": pa.array([float("inf"), 0.1], pa.float32()),
        "note": ["", None],
    }
    parquet.write_table(pa.table(columns | {"x": [1.5, None], "pet": ["dog", None]}), "t.parquet")
    cli("impute m.npz t.parquet --out out.parquet")
    expected = pa.table(columns | {"x": [1.5, 3], "pet": ["dog", "cat"]})
    assert parquet.read_table("out.parquet").to_pydict() == expected.to_pydict()
    assert parquet.read_schema("out.parquet").types[:4] == expected.schema.types[:4]
    assert pd.read_parquet("out.parquet").x.dtype == float


def test_totals_are_carried_to_another_format_or_it_is_refused():
    Path("t.csv").write_text("pet,x\ncat,1\ndog,\ndog,2\nTotal,3\n")
    cli("impute m.npz t.csv --out out.xlsx")
    cli("impute m.npz t.csv --out out.tsv")
    assert pd.read_excel("out.xlsx").pet.tolist()[-1] == "Total"
    assert Path("out.tsv").read_text().endswith("dog\t3\ndog\t2\nTotal\t3\n")
    assert "no place for rows" in cli("impute m.npz t.csv --out out.parquet", 2).stderr


PAY = [
    ["team", "pay"],
    *([team, pay] for team, pay in zip("ababab", range(800, 860, 10), strict=True)),
]
FOOTERS = [
    [["", 4950]],
    [["Total", 4950]],
    [["Insgesamt", 4950]],
    [["Total", "$4,950"]],
    [["Average", 825]],
    [["Total", 4950], ["Max", 850], ["Count", 6]],
    [["---", "---"], ["Grand total:", 4950]],
    [["Source: HR", ""]],
    [["Source: HR"]],
    [["", ""], ["Confidential", ""]],
    [["Figures are before tax", ""], ["* provisional figures"]],
]


def saved(rows, suffix):
    if suffix == "xlsx":
        sheet_of([[None if cell == "" else cell for cell in row] for row in rows])
    else:
        lines = (",".join(f'"{cell}"' * (cell != "") for cell in row) for row in rows)
        Path("t.csv").write_text("\n".join(lines) + "\n")
    return f"t.{suffix}"


def content(path, **options):
    cells = read_cells(path, ReadOptions(**options), keep_blank=True)
    return [cells.names, *([team, int(pay)] for team, pay in zip(*cells.arrays, strict=True))]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "rows",
    [
        *(PAY + footer for footer in FOOTERS),
        [PAY[0], ["-", "-"], *PAY[1:]],
        [*PAY[:4], ["Subtotal", 2430], *PAY[4:], ["Subtotal", 2520], ["Total", 4950]],
    ],
)
def test_rows_that_are_no_data_are_left_out(rows, suffix):
    with pytest.warns(PgmbmWarning, match="left out this row"):
        assert content(saved(rows, suffix)) == PAY


@pytest.mark.parametrize("last", [["", 830], ["Max", 900], ["c", 4951], ["a", 4950]])
def test_a_last_row_that_only_resembles_them_is_data(last):
    assert content(saved([*PAY, last], "csv")) == [*PAY, last]


def test_a_row_with_gaps_after_an_empty_one_is_data():
    rows = [["cut", "n", "x"], *[["fair", 1, 2]] * 6, ["", "", ""], ["very good", "", 5]]
    assert len(read_cells(saved(rows, "csv"))) == 7


def test_a_title_above_names_and_one_column_of_labels_is_refused():
    people = [[f"{a}{b}", "Bern"] for a in "ABCDEF" for b in "aeiou"]
    with pytest.raises(PgmbmError, match="'name, city' looks like a header"):
        read_cells(saved([["Staff survey", "Confidential"], ["name", "city"], *people], "csv"))


def test_the_user_says_where_the_data_ends():
    path = saved([*PAY, ["Total", 4950]], "csv")
    assert content(path, skip_footer=0) == [*PAY, ["Total", 4950]]
    assert content(path, skip_footer=2) == PAY[:-1]


def test_sums_below_plain_numbers_are_left_out():
    Path("t.csv").write_text("a,b\n1,20\n2,30\n4,50\n7,100\n")
    with pytest.warns(PgmbmWarning, match="line 5: left out this row of totals"):
        assert len(read_table("t.csv")) == 3


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_title_is_never_the_header(suffix):
    table = [["colour", "city"], *[["red", "Bern"], ["blue", "Zug"]] * 3]
    with pytest.raises(PgmbmError, match=r"line 2: 'colour, city' looks like a header"):
        read_cells(saved([["Staff survey", "Confidential"], *table], suffix))
    notes = [["Prepared by", "Ann"], ["Status", "draft"], ["Year", 2024], []]
    assert content(saved(notes + PAY, suffix)) == PAY
    assert read_cells(saved(notes + table, suffix)).names == table[0]


@pytest.mark.parametrize(
    "labels",
    [
        ["12345678901234567", "12345678901234568"],
        [12345678901234567, 12345678901234568],
        ["250.1", "250.10", "401.9"],
        ["kW", "MW", "mW"],
        ["CO", "Co", "Fe"],
        ["Polish", "polish"],
        ["APAC", "EU", "NA"],
        ["Cl", "K", "Na"],
    ],
)
def test_distinct_labels_stay_distinct(labels):
    table = pd.DataFrame({"x": labels * 5 + labels[:1] * 5})
    program = pgmbm.compile(pgmbm.from_columns(table))
    assert program.model.encoding["x"].labels == tuple(map(str, labels))
    assert program.log_prob(table).value == pytest.approx(-np.log(len(labels)))
    assert program.impute(table, "draw", rng=0).equals(table)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["Yes", "No", "Maybe"] * 9 + ["yes ", "YES", "maybe"], ("Maybe", "No", "Yes")),
        (["Male", "Female"] * 6 + ["male", "female"] * 5, ("Female", "Male")),
        (["1", "1.0", "2", "2.0"] * 3, (1, 2)),
        (["US", "DE", "NA", ""] * 3, ("DE", "NA", "US")),
        (["AA", "AG", "NA"] * 3, ("AA", "AG")),
    ],
)
def test_slips_join_their_label_and_gaps_stay_gaps(cells, labels):
    assert pgmbm.from_columns({"x": cells}).encoding["x"].labels == labels


def test_na_among_codes_is_settled_by_other_columns_or_by_the_user():
    table = {"land": ["US", "DE", "NA"] * 3}
    with pytest.raises(PgmbmError, match="row 2, column 'land': among codes or regions, 'NA'"):
        pgmbm.from_columns(table)
    assert "NA" in pgmbm.from_columns(table, na=[""]).encoding["land"].labels
    assert "NA" not in pgmbm.from_columns(table, na=["NA"]).encoding["land"].labels
    assert (
        "NA" not in pgmbm.from_columns(table | {"n": ["1", "NA", "0"] * 3}).encoding["land"].labels
    )


def test_no_cell_of_a_column_that_is_left_out_is_stored():
    table = pd.DataFrame({"pet": ["cat", "dog"] * 20})
    table["pay"], table["who"] = (
        [f"${73016 + 7 * i}" for i in range(40)],
        [f"Zq{i}x" for i in range(40)],
    )
    table.to_csv("t.csv", index=False)
    cli("fit t.csv --out run --backend scipy")
    assert set(pgmbm.load("run/model.npz").encoding.left_out) == {"pay", "who"}
    for path in Path("run").iterdir():
        stored = path.read_bytes()
        if path.suffix == ".npz":
            stored = b"".join(array.tobytes() for array in dict(np.load(path)).values())
        assert not [cell for cell in [*table.pay, *table.who] if cell.encode() in stored]


@pytest.mark.parametrize("packer", ["gz", "bz2", "xz", "zst"])
def test_packed_files_are_written_and_read(packer):
    model = pgmbm.Model.from_terms({(0, 1): 1.0})
    model.save(f"m.uai.{packer}")
    assert b"MARKOV" not in Path(f"m.uai.{packer}").read_bytes()[:6]
    assert pgmbm.compile(pgmbm.load(f"m.uai.{packer}")).log_partition().value == pytest.approx(
        np.log(3 + np.e)
    )
    Path("t.csv.xz").write_bytes(lzma.compress(b"x,pet\n,dog\n"))
    cli(f"impute m.npz t.csv.xz --out out.xlsx.{packer}")
    assert read_cells(f"out.xlsx.{packer}").column(0).levels == ["3"]


@pytest.mark.parametrize("delimiter", ",;\t ")
def test_long_and_ragged_lines_do_not_hide_the_delimiter(delimiter):
    rows = np.random.default_rng(0).integers(0, 10**4, (40, 3000)) // 10 ** (
        np.arange(40)[:, None] % 4
    )
    np.savetxt("t.csv", rows, "%d", delimiter)
    assert np.array_equal(read_table("t.csv").values, rows)
    Path("t.csv").write_text("".join(delimiter.join("1" * (2 + i % 15)) + "\n" for i in range(60)))
    with pytest.raises(PgmbmError, match=r"found \d+ values"):
        read_table("t.csv")
