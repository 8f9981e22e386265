import json
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import pgmbm
from pgmbm import PgmbmError, State, passes
from pgmbm.passes.registry import PASSES
from pgmbm.spec.parse import anchored, parse, read
from pgmbm.spec.schema import json_schema
from pgmbm.tables.datasets import DATASETS
from tests.machines import prototypes

SPECS = sorted((Path(__file__).parents[2] / "specs").rglob("*.yaml"))
SWEEPS = [path for path in SPECS if "sweep" in read(path).content]

YAML = """\
version: 1
data:
  train: {path: rows.csv}
  test: {path: rows.csv, rows: [0, 50]}
model:
  units:
    v: {type: binary}
    h: {role: hidden, size: 4}
passes:
  - dense: {between: [v, h]}
train:
  epochs: 3
  learning_rate: 1e-1
  momentum: {1: 0.5, 3: 0.9}
evaluate:
  - log_likelihood: {on: test}
"""
TOML = """\
passes = [{dense = {between = ["v", "h"]}}]
evaluate = [{log_likelihood = {on = "test"}}]
[data]
train = {path = "rows.csv"}
test = {path = "rows.csv", rows = [0, 50]}
[model.units]
v = {type = "binary"}
h = {role = "hidden", size = 4}
[train]
epochs = 3
learning_rate = 1e-1
momentum = {1 = 0.5, 3 = 0.9}
"""


@pytest.fixture
def folder(tmp_path):
    rows = prototypes(np.random.default_rng(0))
    np.savetxt(tmp_path / "rows.csv", rows, "%d", ",", header=",".join("abcdefgi"), comments="")
    (tmp_path / "spec.yaml").write_text(YAML)
    return tmp_path


def test_a_run_writes_what_reproduces_it(folder):
    result = pgmbm.run(folder / "spec.yaml", out=folder / "out")
    assert result.model.observed_labels == tuple("abcdefgi")
    assert (result.metrics["n_weights"], len(result.history)) == (32, 3)
    rows = np.loadtxt(folder / "rows.csv", delimiter=",", skiprows=1)[:50]
    expected = pgmbm.compile(result.model).log_likelihood(rows).value
    assert result.metrics["test_log_likelihood"] == pytest.approx(expected)
    assert json.loads((folder / "out/metrics.json").read_text()) == result.metrics
    assert pgmbm.load(folder / "out/model.npz") == result.model
    assert pgmbm.run(folder / "out/spec.yaml").model == result.model


def test_yaml_toml_json_and_windows_text_read_alike(folder):
    (folder / "spec.toml").write_text(TOML)
    (folder / "spec.json").write_text(json.dumps(read(folder / "spec.yaml").content, indent="\t"))
    (folder / "notepad.yml").write_bytes(YAML.replace("\n", "\r\n").encode("utf-16"))
    expected = pgmbm.run(folder / "spec.yaml").model
    for name in ("spec.toml", "spec.json", "notepad.yml"):
        assert pgmbm.run(folder / name).model == expected


def test_units_start_at_their_bias_and_terms_add_to_it():
    units = {"h": {"role": "hidden", "size": 2, "bias": -4}, 7: {"bias": 1}, "plain": {}}
    model = {"units": units, "terms": [{"units": ["h[1]"], "weight": 0.5}]}
    biases = pgmbm.run({"model": model, "passes": ["dense"]}).model.factors(1)[1]
    assert biases.tolist() == [-4, -3.5, 1, 0]


def test_overrides(folder):
    overrides = {"model.units.h.size": 2, "passes.0.dense.scale": 0, "train.epochs": 0}
    result = pgmbm.run(folder / "spec.yaml", overrides=overrides)
    assert (result.model.n_weights, len(result.history)) == (16, 0)
    with pytest.raises(PgmbmError, match=r"override: train\.epoch: .*did you mean 'epochs'"):
        pgmbm.run(folder / "spec.yaml", overrides={"train.epoch": 1})
    with pytest.raises(PgmbmError, match="passes is a list of 1"):
        pgmbm.run(folder / "spec.yaml", overrides={"passes.3.dense": {}})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epocs", r"line 12: train\.epocs: unknown key 'epocs'; did you mean 'epochs'"),
        ("dense", "dence", r"line 10: .*unknown pass 'dence'; did you mean 'dense'"),
        ("between", "betwen", r"line 10: .*did you mean 'between'"),
        ("[v, h]", "[v, hh]", r"line 10: .*did you mean 'h'"),
        ("evaluate", "evalute", r"line 15: .*did you mean 'evaluate'"),
        ("on: test", "on: valid", r"line 16: .*needs data\.valid"),
        ("size: 4", "size: four", r"line 8: model\.units\.h\.size: .*integer.*'four'"),
        ("type: binary", "type: spin", r"line 4: data\.test: .*a spin is -1 or \+1"),
        ("type: binary", "size: 9", r"8 columns, but the model has 9"),
        ("role: hidden", "role: input, bias: 1", r"line 8: .*bias has no effect"),
        ("type: binary", "type: categorical, states: 2, bias: 1", r"line 7: .*bias has no effect"),
        ("size: 4", "size: 4, bias: .nan", r"line 8: model\.units\.h\.bias: .*finite"),
        ("epochs: 3", "epochs: -3", r"line 11: train: epochs must be"),
        ("version: 1", "version: 3", r"line 1: version"),
        ("{path: rows.csv}", "{path: none.csv}", r"line 3: .*none\.csv"),
        ("{path: rows.csv}", "{dataset: mnst}", r"line 3: .*did you mean 'mnist'"),
        ("  epochs: 3", "\tepochs: 3", r"line 12: .*not tabs"),
        ("  epochs: 3", "  epochs: 3\n  epochs: 4", r"line 13: .*duplicate key"),
        ("version: 1", "version: !!python/object/apply:os.getpid []", r"line 1: not valid YAML"),
    ],
)
def test_a_bad_spec_names_the_line_and_keeps_the_last_result(folder, old, new, message):
    (folder / "out").mkdir()
    (folder / "out/model.npz").write_text("earlier")
    (folder / "spec.yaml").write_text(YAML.replace(old, new))
    with pytest.raises(PgmbmError, match=message):
        pgmbm.run(folder / "spec.yaml", out=folder / "out")
    assert [path.read_text() for path in (folder / "out").iterdir()] == ["earlier"]


@pytest.mark.parametrize("name", ["spec.yaml", "spec.toml", "spec.json"])
def test_any_blank_may_be_a_no_break_space(folder, name):
    (folder / "spec.toml").write_text(TOML)
    (folder / "spec.json").write_text(json.dumps(read(folder / "spec.yaml").content))
    text, expected = (folder / name).read_text(), parse(folder / name).spec
    places = [at for at, letter in enumerate(text) if letter == " "]
    for pasted in (
        text.replace(" ", "\u202f"),
        *(f"{text[:i]}\xa0{text[i + 1 :]}" for i in places),
    ):
        (folder / name).write_text(pasted, "utf-8")
        assert parse(folder / name).spec == expected, pasted


def test_a_no_break_space_stays_within_a_name_and_not_at_its_end(folder):
    for written, meant in (("Q1:\xa0age", "Q1:\xa0age"), ("\xa0b", "b"), ("b\xa0", "b")):
        (folder / "a.yaml").write_text(f"model:\n  terms:\n  - units:\n    - {written}\n", "utf-8")
        assert pgmbm.run(folder / "a.yaml").model.labels == (meant,)


@pytest.mark.parametrize("name", ["a.json", "a.toml"])
def test_a_fault_of_syntax_shows_its_line(folder, name):
    (folder / name).write_text("\n```\n")
    with pytest.raises(PgmbmError, match=f"not valid {name[2:].upper()}: .*line 2.*in '```'"):
        parse(folder / name)


def test_an_unknown_key_in_toml_has_its_line(folder):
    (folder / "spec.toml").write_text(TOML.replace("epochs", "epocs"))
    with pytest.raises(PgmbmError, match="line 10"):
        parse(folder / "spec.toml")


def test_aliases_that_explode_or_hold_themselves_are_refused(tmp_path):
    lines = ["a0: &a0 [1, 1]"] + [f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]" for i in range(60)]
    for text, message in (("\n".join(lines), "aliases expand"), ("a: &a [*a]", "holds itself")):
        (tmp_path / "spec.yaml").write_text(text)
        with pytest.raises(PgmbmError, match=message):
            parse(tmp_path / "spec.yaml")


def test_a_failed_evaluation_keeps_the_trained_model_apart(folder):
    overrides = {"model.units.h.size": 80, "evaluate": [{"log_z": {"method": "exact"}}]}
    np.savetxt(folder / "rows.csv", np.eye(60), delimiter=",")
    with pytest.raises(pgmbm.BudgetError):
        pgmbm.run(folder / "spec.yaml", overrides=overrides, out=folder / "out")
    assert {path.name for path in (folder / "out").iterdir()} == {"checkpoint.npz", "unscored.npz"}


def test_terms_tables_and_symbols(tmp_path):
    (tmp_path / "spec.yaml").write_text("""\
model:
  units:
    a: {type: spin}
    colour: {type: categorical, states: 3}
  terms:
    - {units: [a, {unit: colour, state: 2}], weight: 2*beta, frozen: true}
    - {units: [], weight: 0.5}
  tables:
    - {units: [colour], values: [0, -.inf, 1]}
parameters: {beta: 0.25}
evaluate: [log_z]
""")
    result = pgmbm.run(tmp_path / "spec.yaml", out=tmp_path / "out")
    assert result.model.terms() == {(): 0.5, ("a", State("colour", 2)): 0.5}
    assert result.model.frozen == [("a", State("colour", 2))]
    assert result.metrics["log_z"] == pytest.approx(0.5 + np.log(2 + 2 * np.e * np.cosh(0.5)))
    assert pgmbm.run(tmp_path / "out/spec.yaml").model == result.model


def test_grey_levels_become_spins_on_request(tmp_path):
    np.save(tmp_path / "rows.npy", np.array([[0, 255]] * 300, np.uint8))
    source = {"path": tmp_path / "rows.npy", "gray_levels": 255, "binarize": "sample"}
    result = pgmbm.run(
        {
            "data": {"train": source | {"spins": True}},
            "model": {"units": {"v": {"type": "spin"}}},
            "train": {"epochs": 100, "learning_rate": 0.5},
        }
    )
    assert pgmbm.compile(result.model).map().state.tolist() == [-1, 1]


def test_a_registered_pass_is_usable_and_checked(monkeypatch):
    @dataclass(frozen=True)
    class Scale:
        by: float = 1.0

        def apply(self, model, *, data=None, rng=None):
            index, weights = model.factors(2)
            return model.with_factors(index, self.by * weights)

    monkeypatch.setitem(PASSES, "scale", Scale)
    passes.register("scale", Scale)
    spec = {"model": {"terms": [{"units": ["a", "b"], "weight": 1}]}}
    assert pgmbm.run(spec | {"passes": [{"scale": {"by": 3}}]}).model.terms() == {("a", "b"): 3}
    with pytest.raises(PgmbmError, match="did you mean 'by'"):
        pgmbm.run(spec | {"passes": [{"scale": {"byy": 3}}]})


def test_the_json_schema_accepts_our_specs_and_rejects_a_stray_key():
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.check_schema(validator.schema)
    for path in SPECS:
        content = json.loads(json.dumps(read(path).content))
        validator.validate(content)
        assert not validator.is_valid(content | {"train": {"epocs": 1}})


#: The most that each of these options may be, wherever it stands in a spec that trains.
SMALL = {
    "model.units.h.size": 1,
    "epochs": 1,
    "train.epochs": 1,
    "n_weights": 60,
    "n_links": 10,
    "chains": 4,
    "raise_rows": 2,
    "rounds": 2,
    "width": 5,
}


def shrunk(value, key=None):
    if isinstance(value, list):
        return [shrunk(item) for item in value]
    if not isinstance(value, dict):
        return min(value, SMALL[key]) if key in SMALL and isinstance(value, int) else value
    found = {name: shrunk(item, name) for name, item in value.items()}
    if found.get("role") == "hidden" and "size" in found:
        found["size"] = min(found["size"], 2)
    if "dataset" in found:
        found["rows"] = [0, 40]
    if key == "log_likelihood" and found.get("method") != "exact":
        found |= {"sweeps": 5, "target_error": None}
    return found


@pytest.fixture
def stand_in_data(monkeypatch):
    """A few random rows for the named sets, which would be slow to read so many times."""

    def load(name, split, **options):
        rng, dataset = np.random.default_rng(0), DATASETS[name]
        assert split in dataset.splits
        if name in ("adult", "dna"):  # a spec may read these as runs of one-hot bits
            return np.eye(40, dataset.n_columns, dtype=int)
        shape = 40, dataset.n_columns if name == "music" else 12
        return (
            rng.normal(size=shape) if name in ("music", "normal") else rng.integers(2, size=shape)
        )

    for module in ("data", "sweeps.cells"):
        monkeypatch.setattr(f"pgmbm.spec.{module}.load_dataset", load)


def are_finite(metrics):
    return all(np.isfinite(value) for value in metrics.values() if isinstance(value, float))


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@pytest.mark.parametrize("path", [p for p in SPECS if p not in SWEEPS], ids=lambda path: path.stem)
def test_every_spec_runs_at_a_small_size(path, request):
    spec, content = parse(path).spec, anchored(read(path).content, path.parent)
    if spec.train is not None:
        content = shrunk(content) | {"backend": "scipy"}
        if spec.data.train.dataset not in (None, "digits", "letters"):
            request.getfixturevalue("data_folder")
    metrics = pgmbm.run(content).metrics
    assert metrics["n_weights"] > 0
    assert are_finite(metrics)


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@pytest.mark.usefixtures("stand_in_data")
@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_sweep_runs_each_of_its_machines_at_a_small_size(path):
    """The last axis is run in full. Planning checks the cells that are not run."""
    content = shrunk(read(path).content) | {"backend": "scipy"}
    sweep = content["sweep"]
    grid = sweep.get("grid", {})
    grid |= {name: [2] for name, axis in grid.items() if isinstance(axis, list)}
    only = {name: list(axis)[-1] for name, axis in list(grid.items())[:-1]}
    only |= {"seed": 0} | ({"fold": 0} if "cross_validation" in content.get("data", {}) else {})
    result = pgmbm.sweep(content, only=only)
    done = [cell for cell in result.cells if cell["status"] == "done"]
    assert result.n_failed == 0 < len(done)
    assert all(map(are_finite, done))
    drawn = [
        f.get(key, []) for f in sweep.get("figures", {}).values() for key in ("x", "y", "value")
    ]
    assert set(np.hstack([sweep.get("columns", []), *drawn])) <= set().union(*done)
