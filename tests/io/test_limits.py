"""Files that lie about their size, inflate, nest without end, or are damaged at random."""

import bz2
import contextlib
import gzip
import io
import lzma
import random
import re
import struct
import tracemalloc
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgmbm
from pgmbm import Model, PgmbmError, PgmbmWarning, Unit
from pgmbm.io import limits
from pgmbm.io.models.edge_list import read_edges
from pgmbm.io.models.uai import read_evidence
from pgmbm.spec.parse import parse
from pgmbm.tables.files.data_file import read_cells, read_table
from pgmbm.tables.files.table_writer import write_cells
from tests.data_samples import ARFF_HEAD, samples, written

HUGE = 10**12
MODEL = Path(__file__).parents[1] / "fixtures/model_format_1.npz"


def npy(shape, data=b"\0" * 8):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    return written(lambda file: np.lib.format.write_array_header_1_0(file, header)) + data


def zipped(entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def workbook(rows):
    parts, sheet = unzipped(samples()["t.xlsx"]), "xl/worksheets/sheet1.xml"
    return zipped(parts | {sheet: parts[sheet].replace(b"</sheetData>", rows + b"</sheetData>")})


def matlab(packed):
    return samples()["t.mat"][:128] + struct.pack("<II", 15, len(packed)) + packed


def sparse_npz(shape):
    entries = unzipped(samples()["sparse-coo.npz"])
    return zipped(entries | {"shape.npy": written(lambda file: np.save(file, shape))})


def model_with(name, content):
    return zipped(unzipped(MODEL.read_bytes()) | {name: content})


def aliases(use):
    lines = (f"k{i + 1}: &k{i + 1} " + use % ", ".join([f"*k{i}"] * 10) for i in range(12))
    return "\n".join(["k0: &k0 {a: 1}", *lines])


ZEROS = b"0" * 2**23
WIDE_ROWS = b"".join(b'<row r="%d"><c r="XFD%d"><v>1</v></c></row>' % (i, i) for i in range(9, 99))
PAST_A_LIMIT = {
    "gzip.csv.gz": (lambda: gzip.compress(ZEROS), read_cells, "unpacks to more than"),
    "gzip.uai.gz": (lambda: gzip.compress(ZEROS), pgmbm.load, "unpacks to more than"),
    "gzip.yaml": (lambda: gzip.compress(ZEROS), parse, "unpacks to more than"),
    "xz.csv.xz": (lambda: lzma.compress(ZEROS, preset=0), read_cells, "unpacks to more than"),
    "bzip2.csv.bz2": (lambda: bz2.compress(ZEROS), read_cells, "unpacks to more than"),
    "zeros.npz": (lambda: zipped({"a.npy": npy((2**20,), ZEROS)}), read_cells, "unpacks"),
    "twice.npz.gz": (lambda: gzip.compress(zipped({"a.npy": ZEROS})), read_cells, "unpacks"),
    "bzip2.npz": (lambda: zipped({"a.npy": npy((1,))}, zipfile.ZIP_BZIP2), read_cells, "method"),
    "zeros.mat": (lambda: matlab(zlib.compress(ZEROS)), read_cells, "unpacks"),
    "zeros.xlsx": (lambda: workbook(ZEROS), read_cells, "unpacks"),
    "long.xlsx": (lambda: workbook(b'<row r="%d"/>' % HUGE), read_cells, "Excel's size"),
    "wide.xlsx": (lambda: workbook(WIDE_ROWS), read_cells, "empty cells"),
    "run.parquet": (
        lambda: written(pd.DataFrame({"a": np.zeros(2**21, bool)}).to_parquet),
        read_cells,
        "limit",
    ),
    "lies.npy": (lambda: npy((HUGE, 1)), read_cells, "declares float64 of shape"),
    "lies.npz": (lambda: zipped({"a.npy": npy((HUGE,))}), read_cells, "declares float64"),
    "lies.idx": (lambda: struct.pack(">4B2I", 0, 0, 8, 2, 10**6, 10**6), read_cells, "declares"),
    "lies.mat": (
        lambda: samples()["t.mat"].replace(
            struct.pack("<2i", 4, 3), struct.pack("<2i", 10**6, 10**6)
        ),
        read_cells,
        "declares the shape",
    ),
    "lies-sparse.npz": (lambda: sparse_npz([HUGE, 3]), read_cells, "declares a matrix"),
    "index.libsvm": (lambda: f"1 {HUGE}:1\n", read_cells, "declares a matrix"),
    "index.arff": (lambda: ARFF_HEAD + f"@data\n{{{HUGE} 1}}", read_cells, "beyond the 3"),
    "wide.csv": (lambda: "1," * 10**4, read_cells, "columns; the limit"),
    "lies.uai": (lambda: f"MARKOV {HUGE} 2 2", pgmbm.load, "only 2 follow"),
    "lies.cnf": (lambda: f"p cnf {HUGE} 1\n1 0", pgmbm.load, "are declared"),
    "lies.gset": (lambda: f"{HUGE} 1\n1 2 1", pgmbm.load, "are declared"),
    "lies.qubo": (lambda: f"p qubo 0 {HUGE} 1 0\n0 0 1", pgmbm.load, "are declared"),
    "model-lies.npz": (lambda: model_with("units.sigma.npy", npy((HUGE,))), pgmbm.load, "declares"),
    "model-zeros.npz": (lambda: model_with("header.npy", ZEROS), pgmbm.load, "unpacks"),
    "aliases.yaml": (lambda: aliases("[%s]"), parse, "aliases expand"),
    "merges.yaml": (lambda: aliases("{<<: [%s]}"), parse, "aliases expand"),
    "deep.yaml": (lambda: "a: " + "[" * 110 + "]" * 110, parse, "nested too deeply"),
    "deep.json": (lambda: '{"a":' * 110 + "1" + "}" * 110, parse, "nested too deeply"),
    "deeper.json": (lambda: "[" * 10**5, parse, "nested too deeply"),
    "deep.toml": (lambda: "a = " + "[" * 10**4, parse, "nested too deeply"),
    "dotted.toml": (lambda: "a." * 10**5 + "a = 1", parse, "nested too deeply"),
    "long.yaml": (lambda: "#" * 2**19, parse, "limit for a spec"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_before_it_takes_memory(name, tmp_path, monkeypatch):
    lowered = {"INFLATED_BYTES": 2**20, "INFLATION": 20, "MAX_UNMENTIONED": 10**4}
    for limit, value in (lowered | {"MAX_COLUMNS": 10**3, "MAX_SPEC_LENGTH": 2**18}).items():
        monkeypatch.setattr(limits, limit, value)
    make, read, message = PAST_A_LIMIT[name]
    content = make()
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(PgmbmError, match=message):
        read(tmp_path / name)
    if name != "long.xlsx":  # its million empty rows are slow to trace
        tracemalloc.start()
        with contextlib.suppress(PgmbmError):
            read(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < len(ZEROS)


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    for name in ("INFLATION", "MAX_COLUMNS", "MAX_UNMENTIONED", "MAX_DEPTH", "MAX_ALIASED"):
        assert re.search(rf"\b{getattr(limits, name):,} ", page)
    assert f"{limits.INFLATED_BYTES >> 20} MiB" in page


JUNK = [
    *(
        word.encode()
        for word in [*",;\t\"'#:{}[]&*!%@=-.?\n\r\0 ", "", "nan", "1e999", "é", "\ufeff"]
    ),
    *(b"9" * 30, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0" * 4, b"-1", b"true", b"null", b"<<: "),
]
SPEC = "model:\n  units: {v: {type: spin, size: 2}}\npasses: [to_spin]  # all\nseed: 1\n"
BITS = Model.from_terms({}, units=dict.fromkeys("abc", Unit()))


def use_cells(path):
    cells = read_cells(path, keep_blank=True)
    for position in range(min(cells.shape[1], 5)):
        column = cells.column(position)
        assert len(column.codes) == len(cells)
        with contextlib.suppress(PgmbmError):
            assert not column.is_numeric or len(column.numbers()) == len(cells)
    if cells.matrix is None:
        write_cells(io.StringIO(), cells)
    read_table(path)


def parsers():
    mixed = 'Title\n\nid;x;k\n007;1,5;"a\nb"\n008;NA;yes\n009;1.234,5;yes\n'
    texts = {
        "mixed.csv": (mixed, use_cells),
        "spec.yaml": (SPEC, parse),
        "spec.json": ('{"model": {"units": {"v": {"size": 2}}}, "seed": 1}', parse),
        "spec.toml": ('seed = 1\n[model.units.v]\nsize = 2\ntype = "spin"\n', parse),
        "edges.csv": (
            "source,target,weight\na,b,0.5\nb,c,\n",
            lambda path: read_edges(path, BITS.units),
        ),
        "t.evid": ("2 0 1 2 0\n", lambda path: read_evidence(path, BITS)),
    }
    found = {name: (text.encode(), read) for name, (text, read) in texts.items()}
    found["model.npz"] = MODEL.read_bytes(), pgmbm.load
    return found | {name: (content, use_cells) for name, content in samples().items()}


def damaged(content, rng):
    """Mostly inside an archive's entries, since its checksums would stop all other damage."""
    if content.startswith(b"PK") and rng.random() < 0.7:
        entries = unzipped(content)
        name = rng.choice(sorted(entries))
        return zipped(entries | {name: damaged(entries[name], rng)}, zipfile.ZIP_STORED)
    for _ in range(rng.randint(1, 3)):
        start, junk = rng.randint(0, len(content)), rng.choice([*JUNK, *[rng.randbytes(1)] * 10])
        cut = rng.choice([0, 1, *[len(junk)] * 4, 10, len(content)])
        content = content[:start] + junk + content[start + cut :]
    return content


def feed(name, folder, seeds):
    content, read = parsers()[name]
    for seed in seeds:
        (folder / name).write_bytes(damaged(content, random.Random(f"{name} {seed}")))
        with contextlib.suppress(PgmbmError), warnings.catch_warnings():
            warnings.simplefilter("ignore", PgmbmWarning)
            read(folder / name)


@pytest.mark.parametrize("name", parsers())
def test_damaged_files_give_only_our_errors(name, tmp_path):
    content, read = parsers()[name]
    (tmp_path / name).write_bytes(content)
    with contextlib.suppress(PgmbmError) if name == "mixed.csv" else contextlib.nullcontext():
        read(tmp_path / name)
    feed(name, tmp_path, range(40))
