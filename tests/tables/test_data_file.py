import gzip
import io

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from pgmbm import Model, PgmbmWarning, Unit, passes
from pgmbm.ir.data import as_streamed, streamed_rows
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.ir.units import Units
from pgmbm.machines import rbm
from pgmbm.tables.cells import Cells
from pgmbm.tables.files.data_file import read_table
from pgmbm.tables.files.table_writer import write_cells
from pgmbm.tables.matrices import Table
from pgmbm.tables.read_options import ReadOptions

PLAIN = "a,é,c\n1,0.5,-2\n0,1234.25,nan\n"
VALUES = [[1, 0.5, -2], [0, 1234.25, np.nan]]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "rows").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "rows"

    return save


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n")),
        *(PLAIN.replace(",", gap) for gap in ("\t", " , ", "   ", ";", "|", ",\t")),
        *(title + PLAIN for title in ("My rows\n", "Rows,,\n", "Rows, all, mine\n\n", "# x\n")),
        *(PLAIN.replace("nan", missing) for missing in ("", "NA", "#N/A", "null", "?")),
        pytest.param(gzip.compress(PLAIN.encode()), id="gzip"),
        PLAIN.replace("é", "e\u0301").replace("-", "\u2212"),
        "sep=;\na;é;c\nTRUE;0,5;-2\nfalse;1.234,25;\n",
        '"a","é","c"\n"1","0.5","-2"\n"0","1,234.25",""',
        '"","a","é","c"\n"x",1,0.5,-2\n"y",0,1234.25,NA\n',
    ],
)
def test_text_as_people_save_it(content, saved):
    table = read_table(saved(content))
    assert table.columns == ["a", "é", "c"]
    np.testing.assert_array_equal(table.values, VALUES)


@pytest.mark.parametrize(
    ("content", "columns", "values"),
    [
        ("0,1\n1,0", None, [[0, 1], [1, 0]]),
        ("NA,true\n1,0", None, [[np.nan, 1], [1, 0]]),
        ("Four words of title\n1 0\n0 1", None, [[1, 0], [0, 1]]),
        ("0,1,2\n1,0,2\n1,1,0", None, [[0, 1, 2], [1, 0, 2], [1, 1, 0]]),
        ("x\n1\n2", ["x"], [[1], [2]]),
        ("x,y\n1,\n2,", ["x", "y"], [[1, np.nan], [2, np.nan]]),
        (",0,1,2\n0,1,1,0\n1,0,0,1", ["0", "1", "2"], [[1, 1, 0], [0, 0, 1]]),
    ],
)
def test_header_or_none(content, columns, values, saved):
    table = read_table(saved(content))
    assert table.columns == columns
    np.testing.assert_array_equal(table.values, values)


def test_the_default_header_of_pandas_is_no_row(saved):
    with pytest.warns(PgmbmWarning, match="as the header"):
        table = read_table(saved(pd.DataFrame(np.eye(3)).to_csv(index=False)))
    np.testing.assert_array_equal(table.values, np.eye(3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,0\n\n1,x\n", "rows, line 4, column 'b': expected a number, found 'x'"),
        ("1,x,0\n1,0,0\n", "line 1, column 2"),
        ("a,b\nred,green\n1,0\n", "line 2, column 'a'"),
        ("a,b\n1,1_0\n", "found '1_0'"),
        ("a,b\n1,0\n1\n1,0", "line 3: found 1 values, but the header has 2"),
        ("a,b\n1,0,1\n1,0,1", "line 2: found 3 values"),
        ("1,0\n1,0,1\n1,0,1", "line 2: found 3 values, but line 1 has 2"),
        ("1,234\t1\n2\t3", "'1,234' is ambiguous"),
        ("0,5;1\n1.25;3\n0,1;1", "line 2.*other decimal marks"),
        ("a,b\n", "no rows"),
        ("\n", "is empty"),
        (b"\x89PNG\0\0\0\x01", "not a text file"),
        pytest.param(gzip.compress(PLAIN.encode())[:-9], "truncated", id="gzip"),
    ],
)
def test_faults_name_the_place(content, message, saved):
    with pytest.raises(FileError, match=message):
        read_table(saved(content))


def test_numpy_files(tmp_path, saved):
    rows = np.eye(3, dtype=np.uint8)
    write_cells(tmp_path / "rows.npy", Cells(list("abc"), matrix=rows))
    assert isinstance(read_table(tmp_path / "rows.npy").values, np.memmap)
    np.savez(tmp_path / "two.npz", train=rows, names=np.array(["a"]))
    np.testing.assert_array_equal(
        read_table(tmp_path / "two.npz", ReadOptions(key="train")), rows, strict=True
    )
    for key, message in [(None, "train, names"), ("trian", "mean 'train'"), ("names", "numbers")]:
        with pytest.raises(FileError, match=message):
            read_table(tmp_path / "two.npz", ReadOptions(key=key))
    for name in ("rows.npy", "two.npz"):
        with pytest.raises(FileError, match="truncated"):
            read_table(saved((tmp_path / name).read_bytes()[:-4]))


def rows_for(labels, table):
    return as_streamed(Units.listed(dict.fromkeys(labels, Unit())), table, "observed")


def test_columns_are_matched_by_name():
    table = Table(np.array([[0, 1, 0]]), ["x1", "x10", "2"])
    assert rows_for(["x10", 2, "x1"], table).tolist() == [[1, 0, 0]]
    assert streamed_rows(rbm(3, 1).units, table).tolist() == [[0, 1, 0]]
    assert rows_for("abc", Table(table.values)).tolist() == [[0, 1, 0]]
    with pytest.raises(InvalidValueError, match="no column named 'x3'"):
        rows_for(["x1", "x3"], table)


@pytest.mark.parametrize("n_rows", [1, 3])
@pytest.mark.parametrize(
    "labels",
    [[0, 1, 2], ["=1+1", "007", "NA", "'q", "MAR1", "#"], ["a;b", (0, "x"), 'é"'], ["a b"], ["no"]],
)
@pytest.mark.filterwarnings("ignore:text such as")
def test_written_tables_read_back_equal(labels, n_rows, tmp_path):
    values = np.random.default_rng(0).normal(size=(n_rows, len(labels)))
    write_cells(tmp_path / "rows.csv", Cells(list(map(str, labels)), matrix=np.asarray(values)))
    table = read_table(tmp_path / "rows.csv")
    assert table.columns == list(map(str, labels))
    np.testing.assert_array_equal(rows_for(labels, table), values)


@pytest.mark.filterwarnings("ignore:text such as")
def test_a_spreadsheet_finds_no_formula():
    write_cells(stream := io.StringIO(), Cells(["v[0]", "=A1", "7"], matrix=np.array([[1, -1, 0]])))
    assert stream.getvalue() == "v[0],'=A1,'7\n1,-1,0\n"


def with_edges(path):
    start = Model.from_terms({}, units=dict.fromkeys(["a", "é", 3], Unit()))
    terms = passes.Graph(path=path, scale=0).apply(start).terms()
    return {scope: weight for scope, weight in terms.items() if len(scope) == 2}


@pytest.mark.parametrize(
    "content",
    [
        "a é 0.5\né 3",
        "# edges\nfrom\tto\tw\na\te\u0301\t.5\né\t3\t\n",
        "My graph\n\nWeight;Target;Source\n0,5;a;é\n;3;é\n".encode("utf-16"),
        "\n".join(nx.generate_edgelist(nx.Graph([("a", "é", {"weight": 0.5}), ("é", 3)]))),
    ],
)
def test_edge_lists(content, saved):
    assert with_edges(saved(content)) == {("a", "é"): 0.5, ("é", 3): 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x y\na é", "line 1: unknown unit 'x'"),
        ("a é\na", "line 2: expected two labels"),
        ("a é heavy", "found 'heavy'"),
        ("a é nan", "finite"),
        ("source,target", "no edges"),
    ],
)
def test_edge_list_faults(content, message, saved):
    with pytest.raises(FileError, match=message):
        with_edges(saved(content))


def test_a_fault_far_down_a_long_file_names_its_line(saved):
    with pytest.raises(FileError, match="line 30002, column 'b'"):
        read_table(saved("a,b\n" + "1,2\n" * 30_000 + "3,x\n4,5\n"))
