import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from pgmbm import PgmbmWarning
from pgmbm.io.spelling import MISSING_NUMBER
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.tables.cells import Cells, as_cells
from pgmbm.tables.files.data_file import read_cells, read_table
from pgmbm.tables.files.table_writer import write_cells
from pgmbm.tables.read_options import ReadOptions

ROWS = [
    ["id", "zip", "income", "pet", "town"],
    ["P1", "00712", "1234.5", "None", "Köln"],
    ["P2", "04109", "", "cat", 'a "b", c\nd'],
    ["#3", "00712", "-0.25", "NA", "Köln"],
    ["P4", "-", "7", "cat", "Köln"],
]
CONTENT = {
    "id": ["P1", "P2", "#3", "P4"],
    "zip": ["00712", "04109", "00712", None],
    "income": [1234.5, None, -0.25, 7],
    "pet": ["None", "cat", None, "cat"],
    "town": ["Köln", 'a "b", c\nd', "Köln", "Köln"],
}


def as_csv(rows=ROWS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


PLAIN = as_csv()
GERMAN = as_csv(delimiter=";").replace("1234.5", "1.234,5").replace("0.25", "0,25")


def content(cells):
    found = {}
    for column in cells.columns():
        is_number = column.is_numeric and column.name != "zip"
        values = column.numbers() if is_number else np.array([*column.levels, ""])[column.codes]
        pairs = zip(values.tolist(), column.missing, strict=True)
        found[column.name or column.position] = [None if gap else value for value, gap in pairs]
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cells")


@pytest.fixture(scope="module")
def read(folder):
    def read(text, keep_blank=False, name="t.csv", **options):
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_cells(folder / name, ReadOptions(**options), keep_blank=keep_blank)

    return read


VARIANTS = {
    "plain": PLAIN,
    "german": GERMAN.encode("cp1252"),
    "sep line": "sep=;\n" + GERMAN,
    "unicode text": as_csv(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "quoted": as_csv(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "titles": "Survey, 2024\nExported:,today,,,\n,,,,\n\n" + PLAIN,
    "blank lines": as_csv(lineterminator="\n\n") + ",,,,\n",
    "comments": "# a, b\n" + PLAIN.replace("P4", "# late\nP4"),
    "spaces": as_csv([[f" {cell} " for cell in row] for row in ROWS]),
    "trailing": as_csv([[*row, "", ""] for row in ROWS]),
    "pandas index": as_csv([[i - 1 if i else "", *row] for i, row in enumerate(ROWS)]),
    "R row names": as_csv([[i, *row] if i else row for i, row in enumerate(ROWS)]),
    "reordered": as_csv([row[::-1] for row in ROWS]),
    "joined": as_csv([*ROWS[:3], ROWS[0], *ROWS[3:]]),
    "accounts": PLAIN.replace("1234.5", '"1,234.50"').replace("-0.25", "(0.25)"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_mixed_table_as_people_save_it(name, read):
    assert content(read(VARIANTS[name])) == CONTENT


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("p,x\ne,x\ne,b\np,b\np,x\n", None),
        ("kind,cap\ne,x\ne,b\np,b\np,x\n", ["kind", "cap"]),
        ("Mushrooms,,\np,x,s\ne,x,s\ne,b,y\np,b,y\np,x,s\n", None),
        ("ann,3,yes\nbob,4,no\n", None),
        ("ann,3\nbob,refused\ncy,4\ndi,5\n", None),
        ("name,town\nann,Paris\n", ["name", "town"]),
        ("country,2019,2020\nPeru,1.5,2\nChad,3,4\n", ["country", "2019", "2020"]),
        ("Na,no,K\n1,2,3\n", ["Na", "no", "K"]),
        ("# a,b\n1,2\n3,4\n", ["a", "b"]),
        ("town\nNew York\nSan Jose\nNew York\n", ["town"]),
        ("Run 1, day 2\nLab, west\n\nx;y\n1,5;2\n3,5;4\n", ["x", "y"]),
        ("x;y\n1,5;2,5\n3,5;4,5\n", ["x", "y"]),
        ("id,picks\n1,a;b\n2,a;b;c\n3,a;c\n", ["id", "picks"]),
    ],
)
def test_the_header_is_told_from_the_data(text, names, read):
    cells = read(text)
    assert cells.names == names
    assert len(cells) == text.count("\n") - (names is not None) - {"Mus": 1, "Run": 3}.get(
        text[:3], 0
    )


TOYS = [
    "colour,shape,size\n" + "red,round,big\nblue,flat,small\n" * 5,
    "a,b,c\n" + "1,2,3\n4,5,7\n",
]


@pytest.mark.parametrize("table", TOYS, ids=["words", "numbers"])
@pytest.mark.parametrize("title", ["Toys, wave two, final", "Table 1,2020,3", "Toys,Toys,Toys"])
def test_a_title_may_be_as_wide_as_the_table(title, table, read):
    assert content(read(f"{title}\n{table}")) == content(read(table))


def test_of_two_rows_of_names_the_second_is_never_data_unannounced(read):
    with pytest.raises(FileError, match=r"line 2: .*looks like a header.*--skip-rows"):
        read("Exported,today,by Ann\n" + TOYS[0])
    for first in ("Exported,today,by Ann\n", "land,2019,2020\n", "1,2,3\n"):
        with pytest.raises(FileError, match=r"line 2.*--skip-rows"):
            read(first + TOYS[1])


@pytest.mark.parametrize(
    ("text", "message", "option", "expected"),
    [
        (
            'x,y\n"1,234",1\n',
            "line 2, column 'x'.*--decimal",
            {"decimal": "."},
            {"x": [1234], "y": [1]},
        ),
        ("x\n1,5\n2,25\n", "one column.*--decimal", {"decimal": ","}, {"x": [1.5, 2.25]}),
        ("x;y\n1.234;1\n", "ambiguous.*--decimal", {"decimal": ","}, {"x": [1234], "y": [1]}),
        (
            "x,1,1\n3,5,6\n",
            "line 1, column 1.*--no-header",
            {"header": False},
            {0: ["x", "3"], 1: [1, 5], 2: [1, 6]},
        ),
        ("body,body2\nkg,m\n1,2\n", "line 2.*--skip-rows", {"skip_rows": 1}, {"kg": [1], "m": [2]}),
        (
            "x:y\na:b\nc:d,e\nf:g\n",
            "line .*--delimiter",
            {"delimiter": ":"},
            {"x": ["a", "c", "f"], "y": ["b", "d,e", "g"]},
        ),
        ('"Title\nx\n1\n', "line 1.*quote left open.*--skip-rows", {"skip_rows": 1}, {"x": [1]}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(text, message, option, expected, read):
    with pytest.raises(FileError, match=message):
        content(read(text))
    assert content(read(text, **option)) == expected


def test_the_user_overrules_what_is_missing(read):
    text = "land,n\nNA,-99.0\nunknown,NA\nPE,1\n"
    assert [column.na_found for column in read(text).columns()] == [["NA"], ["NA"]]
    named = {"land": ["NA", None, "PE"], "n": [None, None, 1]}
    assert content(read(text, na=["unknown", "-99"])) == named
    assert content(read(text, na=[""]))["n"] == ["-99.0", "NA", "1"]
    assert content(as_cells(np.array([[-99], [1]]), ReadOptions(na=[-99]))) == {0: [None, 1]}


def test_names_and_rows_that_need_a_word(read):
    assert content(read("ц\nж\n".encode("cp1251"), encoding="cp1251")) == {"ц": ["ж"]}
    cells = read("Body  Mass,x,X\n1,2,3\n")
    assert [cells.find(name) for name in ("body mass ", "X", "x ")] == [0, 2, None]
    with pytest.raises(FileError, match="two columns named 'x'"):
        read("x,x \n1,2\n")
    with pytest.warns(PgmbmWarning, match="line 4: left out this row of totals"):
        assert len(read("who,n\nann,1\nbob,2\nTotal,3\n")) == 2
    with pytest.raises(InvalidValueError, match="unknown encoding"):
        ReadOptions(encoding="rot13")


@pytest.mark.parametrize(
    "name", ["plain", "german", "sep line", "unicode text", "titles", "spaces", "pandas index"]
)
def test_an_unchanged_table_is_written_back_byte_for_byte(name, read, folder):
    write_cells(folder / "out.csv", read(VARIANTS[name], keep_blank=True))
    assert (folder / "out.csv").read_bytes() == (folder / "t.csv").read_bytes()


def test_only_gaps_are_filled_and_in_the_files_own_dialect(read, folder):
    cells = read("id;x;k\r\n007;1,50;NA\r\n;;\r\n009;;é\r\n".encode("cp1252"), keep_blank=True)
    filled = cells.filled({1: [9, 1.234, 2], 2: ["é", None, "z"]}).extended({"p": [0.5, 1, 1]})
    write_cells(folder / "out.csv", filled)
    expected = "id;x;k;p\r\n007;1,50;é;0,5\r\n;1,2340;;1\r\n009;2;é;1\r\n"
    assert (folder / "out.csv").read_bytes() == expected.encode("cp1252")
    with pytest.warns(PgmbmWarning, match="wrote UTF-8"):
        write_cells(folder / "out.csv", cells.filled({2: ["ж"] * 3}))
    assert read_cells(folder / "out.csv").column(2).levels == ["ж", "é"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "xlsx", "parquet"])
@pytest.mark.filterwarnings("ignore:text such as")
def test_any_table_format_reads_back_equal(suffix, read, folder):
    path, thirds = folder / f"out.{suffix}", [0.1 + 0.2, 1 / 3, 1e-300, 2.0**60]
    write_cells(path, read(GERMAN).extended({"=p": thirds}))
    assert content(read_cells(path)) == CONTENT | {"=p": thirds}


def test_users_text_never_becomes_a_formula(read, folder):
    labels = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", " =x", "'=q"]
    cells = Cells.of({"=name": labels, "n": [-1.5] * 6})
    with pytest.warns(PgmbmWarning, match="'=name' is written after an apostrophe"):
        write_cells(text := io.StringIO(), cells)
    written = list(csv.reader(text.getvalue().splitlines()))
    assert [row[0] for row in written] == ["'" + label for label in ["=name", *labels]]
    assert content(read(text.getvalue())) == content(cells)
    write_cells(folder / "out.xlsx", cells)
    column = openpyxl.load_workbook(folder / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in column] == [
        (x, "s") for x in ["=name", *labels]
    ]


WORDS = st.text("ab1 ,;\t\"'=-.#\né|", min_size=1, max_size=5).filter(
    lambda word: word == word.strip() and word not in MISSING_NUMBER
)


@pytest.mark.filterwarnings("ignore:text such as", "ignore:.*looks like a header")
@given(st.lists(WORDS, min_size=1, max_size=3, unique=True), st.integers(1, 4), st.data())
def test_awkward_names_and_labels_read_back_equal(folder, names, n_rows, data):
    column = st.lists(WORDS, min_size=n_rows, max_size=n_rows)
    columns = {name: data.draw(column) for name in names}
    write_cells(folder / "out.csv", Cells.of(columns))
    found = read_cells(folder / "out.csv")
    assert {c.name: [c.levels[code] for code in c.codes] for c in found.columns()} == columns


def test_a_failed_write_leaves_the_old_file(folder):
    (folder / "old.xlsx").write_text("old")
    with pytest.raises(FileError, match="cannot hold the text"):
        write_cells(folder / "old.xlsx", Cells.of({"a": ["\x07"]}))
    assert (folder / "old.xlsx").read_text() == "old"


def test_a_dataframe_keeps_its_index_labels_and_types():
    columns = {
        "n": pd.array([1, None], "Int64"),
        "ok": pd.array([None, False], "boolean"),
        7: pd.Categorical([None, 3], [3, 4]),
        "x": np.array([np.nan, 0.1], np.float32),
        "word": ["007", None],
        "day": pd.to_datetime(["2024-03-01", None]),
    }
    frame = pd.DataFrame(columns).set_axis(["r", "r"])
    before, cells = frame.copy(), as_cells(frame)
    assert [c.levels for c in cells.columns()] == [
        ["1"],
        ["false"],
        ["3"],
        ["0.1"],
        ["007"],
        ["2024-03-01"],
    ]
    fills = {0: [5, 5], 1: ["true"] * 2, 2: ["4"] * 2, 3: [2.5] * 2, 4: ["008"] * 2}
    expected = frame.fillna({"n": 5, "ok": True, 7: 4, "x": 2.5, "word": "008"})
    pd.testing.assert_frame_equal(cells.filled(fills).to_frame(), expected)
    pd.testing.assert_frame_equal(frame, before)


def test_matrices_are_neither_copied_nor_made_dense(folder):
    np.save(folder / "t.npy", np.eye(3, dtype=np.uint8))
    mapped = read_cells(folder / "t.npy").matrix
    assert isinstance(mapped, np.memmap)
    for data in (mapped, np.eye(3), sparse.coo_array(np.eye(3))):
        assert as_cells(data).matrix is data
        assert as_cells(data).column(1).numbers().tolist() == [0, 1, 0]
    write_cells(folder / "t.npz", Cells(None, matrix=sparse.eye_array(10**5, format="csr")))
    assert read_table(folder / "t.npz").values.nnz == 10**5
