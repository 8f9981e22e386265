import dataclasses
import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
import scipy.io

from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.tables.datasets import DATASETS, Dataset, Download, Split, load_dataset

ROWS = np.random.default_rng(0).integers(2, size=(5, 4), dtype=np.uint8)


def digest(rows):
    return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """An empty cache, and no public address that a test could reach."""
    monkeypatch.setenv("PGMBM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    public = dict(DATASETS)
    for name, dataset in public.items():
        monkeypatch.setitem(DATASETS, name, dataclasses.replace(dataset, downloads={}))
    return public


@pytest.fixture
def serve(monkeypatch):
    """Serve a folder on the loopback interface, and give its address."""
    monkeypatch.delenv("PGMBM_DATA", raising=False)
    servers = []

    def start(folder):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        servers.append(server := http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def add_toy(monkeypatch, download):
    toy = Dataset("", 4, {"test": Split(5, digest(ROWS))}, {"test": download})
    monkeypatch.setitem(DATASETS, "toy", toy)


def test_digits_are_split_once_and_for_all():
    from sklearn.datasets import load_digits

    parts = [load_dataset("digits", split) for split in ("train", "valid", "test")]
    assert sorted(np.concatenate(parts).tolist()) == sorted(load_digits().data.tolist())
    assert digest(parts[2]) == "ccd5b41cbafc53da"


@pytest.mark.parametrize("name", [name for name in DATASETS if name != "digits"])
def test_the_table_describes_the_real_files(name, data_folder):
    for split, (_, expected) in DATASETS[name].splits.items():
        rows = load_dataset(name, split)
        assert not expected or digest(rows) == expected
        assert name in ("music", "normal") or rows.max() == DATASETS[name].gray_levels


def test_every_download_has_a_digest(offline):
    assert all(d.splits[split].digest for d in offline.values() for split in d.downloads)


@pytest.mark.parametrize("form", ["idx", "text", "mat", "npz"])
def test_a_download_is_converted_and_cached(form, serve, tmp_path, monkeypatch):
    with (tmp_path / "rows").open("wb") as file:
        if form == "idx":
            file.write(gzip.compress(np.array([2051, 5, 2, 2], ">u4").tobytes() + ROWS.tobytes()))
        elif form == "text":
            np.savetxt(file, ROWS, fmt="%d")
        elif form == "mat":
            scipy.io.savemat(file, {"x": ROWS})
        else:
            np.savez(file, x=ROWS.astype(np.float32))
    key = "x" if form in ("mat", "npz") else None
    add_toy(monkeypatch, Download(f"{serve(tmp_path)}/rows", form, key))
    first = load_dataset("toy", "test")
    (tmp_path / "rows").unlink()
    for rows in (first, load_dataset("toy", "test")):
        np.testing.assert_array_equal(rows, ROWS, strict=True)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["toy.test.npz"]


@pytest.mark.parametrize(
    ("name", "split"), [("mnist", "test"), ("caltech16", "valid"), ("nltcs", "train")]
)
def test_the_publishers_own_files(name, split, data_folder, serve, offline, monkeypatch):
    download = offline[name].downloads[split]
    url = f"{serve(data_folder)}/native/{download.url.rpartition('/')[2]}"
    local = dataclasses.replace(offline[name], downloads={split: download._replace(url=url)})
    monkeypatch.setitem(DATASETS, name, local)
    with np.load(data_folder / f"{name}.npz") as expected:
        np.testing.assert_array_equal(load_dataset(name, split), expected[split], strict=True)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (None, {}, "404"),
        (ROWS[:4], {}, r"shape \(4, 4\)"),
        (1 - ROWS, {}, "differ from the published"),
        (ROWS, {"checksum": "md5:" + "0" * 32}, "MD5"),
        (ROWS, {"format": "idx"}, "not an IDX file"),
    ],
)
def test_a_bad_download_is_not_cached(rows, options, message, serve, tmp_path, monkeypatch):
    if rows is not None:
        np.savetxt(tmp_path / "rows", rows)
    add_toy(monkeypatch, Download(f"{serve(tmp_path)}/rows", "text")._replace(**options))
    with pytest.raises(FileError, match=f"{message}.*put toy.npz"):
        load_dataset("toy", "test")
    assert not list((tmp_path / "cache").iterdir())


def test_faults_say_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PGMBM_DATA", str(tmp_path))
    with pytest.raises(FileError, match=r"put music\.npz, with an array 'data' of shape \(1059"):
        load_dataset("music")
    np.savez(tmp_path / "music.npz", data=ROWS)
    with pytest.raises(FileError, match="remove or replace"):
        load_dataset("music")
    with pytest.raises(InvalidValueError, match="did you mean 'mnist'"):
        load_dataset("mnst")
    with pytest.raises(InvalidValueError, match="'train', 'test'"):
        load_dataset("mnist", "valid")


def test_mnist_comes_from_its_mirror(offline):
    folders = {download.url.rpartition("/")[0] for download in offline["mnist"].downloads.values()}
    assert folders == {"https://ossci-datasets.s3.amazonaws.com/mnist"}
