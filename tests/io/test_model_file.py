import dataclasses
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import sympy
from hypothesis import given

from pgmbm import Model, State, Unit
from pgmbm.io.files import replacing
from pgmbm.io.models.model_file import save
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.ir.model import Notes, assemble
from pgmbm.ir.units import Group, Units
from pgmbm.machines import rbm
from pgmbm.tables.encoding.bins import Bins
from pgmbm.tables.encoding.codec import Scaled
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.models import load as load_any
from tests.strategies import models

load = partial(load_any, format="npz")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "model_format_1.npz"


def fixture_model():
    j = sympy.Symbol("J")
    model = Model.from_terms(
        {(1, "1", (0, 1)): 0.5, (State("c", 2), "g"): j / 3, "1": -1.0, (): sympy.log(j)},
        units={
            "lone": Unit("spin", role="input"),
            "c": Unit("categorical", states=3, role="hidden"),
            "g": Unit("gaussian", sigma=2.0),
        },
        tables={(1, "1"): [[-np.inf, 0], [1, 2]]},
        frozen=["1"],
    )
    rates = np.arange(16.0).reshape(8, 2)
    return dataclasses.replace(model, notes=Notes(2 * j, rates, ("cut", -0.5, 3.0)))


def encoded_fixture_model():
    codecs = (
        Labels("smoker", "binary", ("no", "yes")),
        Labels("vote", "spin", (-1, 1)),
        Labels("dose", "categorical", (0.5, 1, 2)),
        Labels("zip", "code", ("007", "010")),
        Bins("visits", "count", ((-0.5, 0.5, 0.0), (0.5, None, 3.0)), 0),
        Bins("profit", "binned", ((None, 0.0, -2.0), (0.0, 0.0, 0.0), (0.0, None, 4.0)), 2),
        Scaled("height", "gaussian", 170.0, 9.0, 1, 0.1),
        Scaled("income", "positive", 10.0, 0.5, None, None),
    )
    names = ("id", *(codec.name for codec in codecs))
    encoding = Encoding(codecs, names, True, {"id": "why"}, 99, ("-9",), {"dose": "noted"})
    return assemble(encoding.units(), notes=Notes(encoding=encoding))


@pytest.fixture
def path(tmp_path):
    save(fixture_model(), tmp_path / "model")
    return tmp_path / "model"


def test_format_1_still_loads_and_everything_is_kept(path):
    expected = fixture_model()
    for model in (load(FIXTURE), load(path)):
        assert model == expected
        assert model.frozen == expected.frozen
        np.testing.assert_equal(vars(model.notes), vars(expected.notes))


def test_format_1_keeps_an_encoding(path):
    expected = encoded_fixture_model()
    save(expected, path)
    for model in (load(FIXTURE.with_name("model_format_1_encoded.npz")), load(path)):
        assert (model, model.encoding) == (expected, expected.encoding)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        (0, {"type": "colour"}, "unknown column type"),
        (0, {"labels": ["no", "no"]}, "twice"),
        (0, {"labels": ["no", 1]}, "text or finite numbers"),
        (0, {"name": "other"}, "each of its columns once"),
        (2, {"labels": [1, 2]}, "'dose' is not as"),
        (4, {"ranges": [[0.5, None, 3], [-0.5, 0.5, 0]]}, "not in order"),
        (4, {"ranges": [[0], [1]]}, "damaged"),
        (6, {"scale": 0}, "scale is not valid"),
        (6, {"shift": "x"}, "damaged"),
        (6, {"decimals": 10**9}, "scale is not valid"),
    ],
)
def test_an_encoding_is_verified(path, column, change, message):
    save(encoded_fixture_model(), path)
    with np.load(path) as archive:
        stored = dict(archive)
    header = json.loads(stored["header"].tobytes())
    header["encoding"]["codecs"][column] |= change
    with path.open("wb") as file:
        np.savez(file, **stored | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(FileError, match=message):
        load(path)


@given(model=models(min_units=0, hard_zeros=True))
def test_round_trip(model, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "round_trip.npz"
    model.save(path)
    assert load(path) == model


def test_energies_are_equal_in_a_new_process(path):
    state = [1, 2, 0.5, 1, 1, 1]
    code = (
        f"from pgmbm.io.models.model_file import load; "
        f"print(load({str(path)!r}).substitute({{'J': 2}}).energy({state}))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code])
    assert float(printed) == fixture_model().substitute({"J": 2}).energy(state)


def test_lazy_labels_stay_lazy(path):
    groups = (Group("v"), Group("", range(1, 6)))
    units = Units.concatenate(Units.uniform(group, Unit(), 5) for group in groups)
    save(assemble(units.take(np.arange(1, 9))), path)
    found = load(path).units
    assert found.groups == groups
    assert "labels" not in vars(found)
    assert found.labels == ("v[1]", "v[2]", "v[3]", "v[4]", 1, 2, 3, 4)


@pytest.mark.slow
def test_a_cut_or_flipped_file_never_gives_another_model(path):
    content, expected = path.read_bytes(), fixture_model()
    for at in range(0, len(content), 13):
        path.write_bytes(content[:at])
        with pytest.raises(FileError):
            load(path)
        path.write_bytes(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])
        try:
            assert load(path) == expected
        except FileError:
            continue


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"format": 3}, {}, "format 3.*upgrade"),
        ({"pgmbm": "other"}, {}, "not a pgmbm model"),
        ({"offset": "many"}, {}, "damaged"),
        ({"groups": [{"name": "", "labels": [1, 2, 3]}] * 2}, {}, "same label"),
        ({}, {"units.position": np.full(6, 9)}, "no label"),
        ({}, {"units.sigma": np.ones(5)}, "differ in length"),
        ({}, {"factors.0.index": np.zeros((1, 1))}, "float64"),
        ({}, {"factors.0.index": np.full((1, 1), 99)}, "leaves the indices"),
        ({}, {"factors.0.weights": np.array([np.nan])}, "is nan"),
        ({}, {"factors.0.weights": np.array([None])}, "pickled"),
        ({}, {"base_rates": np.ones((2, 2))}, "base_rates"),
    ],
)
def test_contents_are_verified(path, header, arrays, message):
    with np.load(path) as archive:
        stored = dict(archive)
    text = json.dumps(json.loads(stored["header"].tobytes()) | header)
    with path.open("wb") as file:
        np.savez(file, **stored | arrays | {"header": np.frombuffer(text.encode(), np.uint8)})
    with pytest.raises(FileError, match=message):
        load(path)


def test_missing_and_foreign_files(tmp_path):
    np.savez(tmp_path / "rows.npz", rows=np.ones(3))
    (tmp_path / "text").write_text("a,b")
    for name, message in [
        ("none", "No such"),
        ("rows.npz", "not a pgmbm"),
        ("text", "not a pgmbm"),
    ]:
        with pytest.raises(FileError, match=message):
            load(tmp_path / name)
    with pytest.raises(FileError, match="cannot write"):
        save(rbm(2, 2), tmp_path / "absent" / "model.npz")


def test_a_failed_write_leaves_the_old_file(path):
    def fail():
        with replacing(path) as file:
            file.write(b"half")
            raise OSError(28, "No space left on device")

    with pytest.raises(FileError, match="No space"):
        fail()
    with pytest.raises(InvalidValueError, match="offset"):
        save(dataclasses.replace(rbm(2, 2), offset=np.nan), path)
    assert load(path) == fixture_model()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
def test_permissions_and_links_are_as_for_a_plain_write(path):
    plain, link = path.with_name("plain"), path.with_name("link")
    plain.write_bytes(b"")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    save(rbm(2, 2), link)
    assert (load(path).n_units, path.stat().st_mode & 0o777) == (4, 0o600)
