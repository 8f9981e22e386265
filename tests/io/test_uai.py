import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

from pgmbm import Model, Unit
from pgmbm.io.models import uai
from pgmbm.ir.errors import BudgetError, FileError, InvalidValueError
from pgmbm.ir.reference import enumerate_states
from tests.strategies import DISCRETE, models


@pytest.fixture
def file(tmp_path):
    def write(text, name="model.uai"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def log_z(model):
    return enumerate_states(model).log_partition


def test_the_last_variable_as_written_changes_fastest(file):
    model = uai.read_model(file("MARKOV 2 2 3 1 2 0 1 6 1 2 3 4 5 6"))
    assert dict(model.units) == {0: Unit("binary"), 1: Unit("categorical", states=3)}
    assert log_z(model) == pytest.approx(math.log(21))
    assert enumerate_states(model).marginals()[0][0] == pytest.approx(6 / 21)
    swapped = uai.read_model(file("BAYES 2 2 3 1 2 1 0 6 1 2 3 4 5 6"))
    assert enumerate_states(swapped).marginals()[0][0] == pytest.approx(9 / 21)


def test_zeros_constants_and_unused_variables(file):
    model = uai.read_model(file("MARKOV 3 2 5 1  2  0  1 0   1 7   2 0 3e0"))
    assert model.tables[0,][0] == -np.inf
    assert log_z(model) == pytest.approx(math.log(7 * 3 * 5))
    assert uai.read_model(file("MARKOV 0 0")).n_units == 0


def test_logs_and_weights_beyond_a_double(file):
    logs = uai.read_model(file("MARKOV 1 3 1 1 0 3 -inf -2 900", "model.LG"))
    assert logs.tables[0,].tolist() == [-np.inf, -2, 900]
    weights = uai.read_model(file("MARKOV 1 2 1 1 0 2 1e-400 1e400"))
    assert weights.tables[0,] == pytest.approx(np.array([-400, 400]) * math.log(10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: expected MARKOV or BAYES"),
        ("MARKOV\n1000000000000\n2 2", "line 3: expected 1,000,000,000,000 cardinalities"),
        ("MARKOV\n1\n1000000000000\n0", "line 3: .* states are declared"),
        ("MARKOV\n1\n2\n1000000000000\n1 0", "line 5: expected 1,000,000,000,000 scopes"),
        ("MARKOV\n1\n0\n0", "line 3: expected a cardinality"),
        ("MARKOV\n1\n2\n1\n1 1\n2 1 1", "line 5: expected a variable .*0 to 0.*'1'"),
        ("MARKOV\n1\n2\n1\n2 0 0\n4 1 1 1 1", "line 5: .*twice"),
        ("MARKOV\n1\n2\n1\n1 0\n3 1 1 1", "line 6: expected 2, the number of entries"),
        ("MARKOV\n1\n2\n1\n1 0\n2\n1", "line 7: .*the end of the file"),
        ("MARKOV\n1\n2\n1\n1 0\n2\n1 1\n1", "line 8: expected the end of the file"),
        ("MARKOV\n1\n2\n1\n1 0\n2\n1 -1", "line 7: expected a weight.*'-1'"),
        ("MARKOV\n1\n2\n1\n1 0\n2\n1 nan", "line 7: expected a weight"),
        ("MARKOV\n1\n2\n1\n1 0\n2\n1 1_0", "line 7: expected a weight"),
        ("MARKOV\n1\n2\n1\n0\n1\n0", "line 7: .*Z = 0"),
    ],
)
def test_a_malformed_model_names_the_file_and_line(file, text, message):
    with pytest.raises(FileError, match=f"model.uai, {message}"):
        uai.read_model(file(text))


MIXED = Model.from_terms(
    {}, units={"s": Unit("spin"), "b": Unit(), "c": Unit("categorical", states=3)}
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", {}),
        ("0\n2 0", {}),
        ("1\n0", {}),
        ("1\n1 0\n", {"b": 0}),
        ("2 2 2 0 0", {"c": 2, "s": -1}),
        ("1\n1 0 1", {"s": 1}),
        ("1\n2 2 2 0 0", {"c": 2, "s": -1}),
    ],
)
def test_evidence_layouts(file, text, expected):
    assert uai.read_evidence(file(text), MIXED) == expected


@pytest.mark.parametrize("text", ["", "1 3 0", "1 1 2", "2 0 1", "2 0 0 0 1", "2\n1 0 1\n1 0 0"])
def test_malformed_evidence(file, text):
    with pytest.raises(FileError, match="line 1"):
        uai.read_evidence(file(text), MIXED)


def test_evidence_after_the_tables_is_named(file):
    text = "MARKOV\n2\n2 2\n1\n1 0\n2\n1 3\n"
    for evidence in ("1 0 1", "2\n0 1\n1 0", "1\n1 1 0"):
        with pytest.raises(FileError, match=r"line 8: .*evidence follows; .*--evidence"):
            uai.read_model(file(text + evidence))
    for nothing in ("0", "1\n0"):
        assert log_z(uai.read_model(file(text + nothing))) == pytest.approx(math.log(8))


#: Random models that pyAgrum 3.3 saved, and its marginals of them.
PYAGRUM = Path(__file__).parents[1] / "fixtures" / "pyagrum"


@pytest.mark.parametrize("name", ["network.uai", "field.uai"])
def test_pyagrums_files_have_its_marginals(name):
    found = enumerate_states(uai.read_model(PYAGRUM / name)).marginals()
    expected = json.loads((PYAGRUM / "marginals.json").read_text())[name]
    assert len(expected) == len(found)
    for unit, marginal in enumerate(expected):
        assert found[unit] == pytest.approx(marginal, abs=1e-5)


@pytest.mark.parametrize("name", ["network.uai", "field.uai"])
def test_comments_that_leave_the_order_in_doubt_are_refused(file, name):
    text = (PYAGRUM / name).read_text()
    own = "BAYES\n1\n2\n1\n1 0 # a\n2\n1 1"
    for edited in (own, "# " + own, text.replace("   # c", "").replace("# {2, 3}", "")):
        with pytest.raises(FileError, match=r"UAI has no comments\. pyAgrum"):
            uai.read_model(file(edited))


@pytest.mark.parametrize("name", ["out.uai", "out.LG", "out.uai.gz"])
@given(model=models(types=DISCRETE, hard_zeros=True))
def test_writing_keeps_every_energy(tmp_path_factory, name, model):
    path = tmp_path_factory.getbasetemp() / name
    uai.write_model(model, path)
    expected = enumerate_states(model).log_weights
    assert enumerate_states(uai.read_model(path)).log_weights == pytest.approx(expected)


def test_large_weights_are_written_as_doubles_or_refused(tmp_path):
    path = tmp_path / "out.uai"
    model = Model.from_terms({("a", "b"): 800, (): -5000}, unit_type="spin")
    uai.write_model(model, path)
    assert uai.read_model(path).energy([[0, 0], [0, 1]]) == pytest.approx([4200, 5800])
    assert all(math.isfinite(float(word)) for word in path.read_text().split()[1:])
    with pytest.raises(InvalidValueError, match="LG"):
        uai.write_model(Model.from_terms({"a": 1e8}), path)
    with pytest.raises(InvalidValueError, match="Gaussian"):
        uai.write_model(Model.from_terms({"a": 1}, unit_type="gaussian"), path)
    with pytest.raises(BudgetError):
        uai.write_model(Model.from_terms({tuple(range(40)): 1}), path)
    assert uai.read_model(path).n_units == 2
    uai.write_model(Model.from_terms({(): 1.5}), path)
    assert uai.read_model(path).offset == pytest.approx(1.5)


def test_results():
    assert uai.format_log_partition(2 * math.log(10)) == "PR\n2.0\n"
    assert uai.format_marginals([np.array([0.25, 0.75]), [1]]) == "MAR\n2 2 0.25 0.75 1 1.0\n"
    assert uai.format_state(MIXED, [-1, 1, 2]) == "MAP\n3 0 1 2\n"


def test_published_models_give_their_published_weights(instances):
    with (instances / "answers.csv").open() as answers:
        rows = [r for r in csv.DictReader(answers) if r["quantity"] == "MAP_ln_weight_lower_bound"]
    assert rows
    for row in rows:
        path = instances / row["file"]
        model = uai.read_model(path)
        words = path.with_suffix(".uai.MAP").read_text().split()
        state = [int(word) for word in words[-model.n_units :]]
        assert -model.energy(state) == pytest.approx(float(row["value"]), abs=2e-6), path.name
        evidence = uai.read_evidence(path.with_suffix(".uai.evid"), model)
        assert all(state[unit] == value for unit, value in evidence.items()), path.name


def test_published_models_have_their_stated_sizes(instances):
    with (instances / "uai" / "index.csv").open() as index:
        for row in csv.DictReader(index):
            path = instances / row["file"]
            model = uai.read_model(path)
            (evidence,) = path.parent.glob(f"{path.stem}.*evid")
            found = (model.n_units, len(uai.read_evidence(evidence, model)))
            assert found == (int(row["variables"]), int(row["observed"])), path.name
