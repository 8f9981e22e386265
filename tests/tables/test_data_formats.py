import datetime
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import arff, savemat

from pgmbm.ir.errors import FileError
from pgmbm.tables.files.data_file import read_cells, read_table
from pgmbm.tables.read_options import ReadOptions
from tests.data_samples import ARFF_HEAD, NAMES, VALUES, samples


@pytest.mark.parametrize("name", samples())
def test_every_format_is_known_by_its_content_also_when_gzipped(name, tmp_path):
    content = samples()[name]
    copies = {name: content, "unnamed": content, "packed": gzip.compress(content)}
    for file in copies if not name.endswith(".gz") else [name]:
        (tmp_path / file).write_bytes(copies[file])
        table, cells = read_table(tmp_path / file), read_cells(tmp_path / file)
        assert sparse.issparse(table.values) == name.startswith("sparse")
        np.testing.assert_array_equal(table, VALUES)
        np.testing.assert_array_equal([column.numbers() for column in cells.columns()], VALUES.T)
        has_names = any(part in name for part in ("sv.", ".csv", ".tsv", "xlsx", "parq", "arff"))
        assert table.columns == cells.names == (NAMES if has_names else None)


@pytest.mark.parametrize(
    ("file", "key", "name", "split"),
    [
        *((f"nltcs.{split}.data", None, "nltcs", split) for split in ("train", "valid", "test")),
        ("caltech101_silhouettes_16_split1.mat", "val_data", "caltech16", "valid"),
        ("caltech101_silhouettes_28_split1.mat", "train_data", "caltech28", "train"),
        ("caltech101_silhouettes_28_split1.mat", "test_labels", "caltech28", "test_labels"),
        ("t10k-images-idx3-ubyte.gz", None, "mnist", "test"),
        ("t10k-labels-idx1-ubyte.gz", None, "mnist", "test_labels"),
        ("default_features_1059_tracks.txt", None, "music", "data"),
        ("binarized_mnist_test_first500.amat", None, "mnist_binarized", "test"),
    ],
)
def test_published_files(file, key, name, split, data_folder):
    found = read_table(data_folder / "native" / file, ReadOptions(key=key)).values
    with np.load(data_folder / f"{name}.npz") as archive:
        expected = archive[split][: 500 if "first500" in file else None]
    np.testing.assert_array_equal(found, expected.reshape(len(expected), -1))


def test_a_published_libsvm_file_holds_the_rows_of_adult(data_folder):
    found = read_table(data_folder / "native/a5a", ReadOptions(n_features=123)).values.toarray()
    with np.load(data_folder / "adult.npz") as archive:
        expected = np.vstack([archive["train"], archive["valid"]])
    assert sorted(map(bytes, found[:, :-1].astype(np.uint8))) == sorted(map(bytes, expected))
    assert set(found[:, -1]) == {-1, 1}


def test_a_published_arff_file_is_read_as_scipy_reads_it(data_folder):
    rows, about = arff.loadarff(data_folder / "native/spect.train.arff")
    table = read_table(data_folder / "native/spect.train.arff")
    assert table.columns == about.names()
    np.testing.assert_array_equal(table.values, np.array(rows.tolist()).astype(float))


def test_libsvm_without_labels_and_from_zero(tmp_path):
    (tmp_path / "t.svm").write_text("0:1 2:nan\n1:0.5\n")
    np.testing.assert_array_equal(read_table(tmp_path / "t.svm"), [[1, 0, np.nan], [0, 0.5, 0]])


def test_arff_words_and_what_a_sparse_row_omits(tmp_path):
    head = (
        "@relation r\n@attribute k {NA,'b, \\'c'}\n@attribute s string\n@attribute x real\n@data\n"
    )
    (tmp_path / "t.arff").write_text(head + "{1 \"100%\"}\n'b, \\'c',007,?\n")
    kind, text, number = read_cells(tmp_path / "t.arff").columns()
    assert kind.levels == kind.categories == ["NA", "b, 'c"]
    assert text.levels == ["100%", "007"]
    np.testing.assert_array_equal(number.numbers(), [0, np.nan])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.svm", "1 1:1\n1 2:x\n", "line 2: expected a finite number, or nan, found 'x'"),
        ("t.svm", "1 1:1 3\n", "line 1: expected index:value, found '3'"),
        ("t.svm", "1 1:1\n2:1\n", "line 2: expected a label"),
        ("t.svm", "1 1:1\n1 2:1 2:3\n", "line 2: index 2 is given twice"),
        ("t.svm", "1 4:1\n", "index 4 is beyond the 3 features; set `n_features`"),
        ("t.arff", ARFF_HEAD + "@data\n1,5,1\n", "line 7, column 'b c': expected one of 0, 7"),
        ("t.arff", ARFF_HEAD + "@data\nx,0,1\n", "column 'a': expected a number"),
        ("t.arff", ARFF_HEAD + "@data\n1,0\n", "line 7: found 2 values for 3 attributes"),
        ("t.arff", ARFF_HEAD + "@data\n{3 1}\n", "index 3 is beyond"),
        ("t.arff", ARFF_HEAD + "@data\n{0 1, 2 1\n", "expected a sparse row"),
        ("t.arff", ARFF_HEAD + "@data\n1,0,1,{5}\n", "has a weight"),
        ("t.arff", "@relation r\n@attribute bag relational\n", "line 2: the type of 'bag'"),
        ("t.mat", "MATLAB 7.3 MAT-file".ljust(124) + "\0\2IM", "v7.3 file.*save -v7"),
        ("t.xls", "\xd0\xcf\x11\xe0\0", "save it as .xlsx"),
    ],
)
def test_faults_name_the_place_and_the_remedy(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content.encode("latin-1"))
    with pytest.raises(FileError, match=message):
        read_cells(tmp_path / name, ReadOptions(n_features=3))


def test_matlab_arrays_are_chosen_by_key(tmp_path):
    bits = sparse.csc_array(VALUES > 0)
    savemat(tmp_path / "t.mat", {"bits": bits, "images": np.arange(8).reshape(2, 2, 2), "z": 1j})
    np.testing.assert_array_equal(
        read_table(tmp_path / "t.mat", ReadOptions(key="bits")), VALUES > 0
    )
    assert read_table(tmp_path / "t.mat", ReadOptions(key="images")).values.tolist() == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]
    with pytest.raises(FileError, match="the arrays bits, images; set `key`"):
        read_table(tmp_path / "t.mat")


def test_a_workbook_as_people_keep_it(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    sheet = book.create_sheet("Answers")
    day = datetime.datetime(2024, 3, 1)
    for row in [
        ["Survey"],
        [],
        [" zip", "x", "day"],
        [712, "1,5", day],
        [],
        ["04109", 2.25, "#N/A"],
    ]:
        sheet.append(row)
    book.create_sheet("Read me").append(["Collected in March."])
    sheet["A4"].number_format = "00000"
    book.save(path)
    code, number, date = read_cells(path).columns()
    assert (code.name, code.levels) == ("zip", ["00712", "04109"])
    assert number.numbers().tolist() == [1.5, 2.25]
    assert (date.levels, date.missing.tolist()) == (["2024-03-01"], [False, True])
    assert len(read_cells(path, keep_blank=True)) == 3

    book.active.append(["n", "twice"])
    book.active.append([1, "=2*A2"])
    book.save(path)
    with pytest.raises(FileError, match="the sheets Sheet, Answers; set `key`"):
        read_cells(path)
    with pytest.raises(FileError, match="formula in B2 has no stored result"):
        read_cells(path, ReadOptions(key="Sheet"))
    assert read_cells(path, ReadOptions(key="Answers")).shape == (2, 3)


def test_parquet_keeps_types_and_a_named_index(tmp_path):
    columns = {
        "n": pd.array([2**60 + 1, None], "Int64"),
        "k": pd.Categorical(["b", "b"], ["a", "b"]),
    }
    pd.DataFrame(columns, pd.Index(["01", "02"], name="id")).to_parquet(tmp_path / "t.parquet")
    name, number, kind = read_cells(tmp_path / "t.parquet").columns()
    assert (name.levels, name.categories) == (["01", "02"], None)
    assert (number.levels, kind.categories) == ([str(2**60 + 1)], ["a", "b"])
    pd.DataFrame({"v": [[1], [2]]}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(FileError, match="column 'v' holds list"):
        read_cells(tmp_path / "t.parquet")
