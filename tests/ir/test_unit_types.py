"""A unit type is one class and one line in `UNIT_TYPES`, and other code only asks it questions."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pgmbm
from pgmbm import Model, State, Unit
from pgmbm.backends import BACKENDS, build, choose
from pgmbm.ir.unit_types import Kind
from pgmbm.ir.units import UNIT_TYPES
from pgmbm.lower.plan import lower
from tests.ir.die import Die

PACKAGE = Path(pgmbm.__file__).parent


@pytest.fixture
def die(monkeypatch):
    monkeypatch.setitem(UNIT_TYPES, Die.code, Die())
    return UNIT_TYPES[Die.code]


def loaded(type):
    terms = {(State("d", 2), "s"): 0.8, (State("d", 0),): -0.5, ("s",): 0.3}
    return Model.from_terms(terms, units={"d": Unit(type, states=3), "s": Unit("spin")})


@pytest.mark.parametrize("backend", ["scipy", "numba"])
def test_a_new_type_is_summed_exactly_by_its_support(die, backend):
    new, old = (pgmbm.compile(loaded(type), backend=backend) for type in ("die", "categorical"))
    assert new.log_partition().value == old.log_partition().value


def test_a_new_type_is_sampled_by_its_own_methods(die):
    program = pgmbm.compile(loaded("die"))
    with mock.patch.object(die, "draw_about", wraps=die.draw_about) as draw:
        rows = program.sample(4000, method="gibbs", rng=0)
    expected = program.marginals().value["d"]
    assert draw.called
    assert np.bincount(rows[:, 0]) / len(rows) == pytest.approx(expected, abs=0.05)


def test_a_new_type_is_trained_and_stored(die, tmp_path):
    rows = np.array([[0, 1], [2, 1], [2, -1], [2, 1], [1, -1]])
    before = pgmbm.compile(loaded("die"))
    after = pgmbm.compile(loaded("die"))
    after.fit(rows, method="cd", epochs=100, rng=0)
    assert after.log_likelihood(rows).value > before.log_likelihood(rows).value
    pgmbm.save(after.model, tmp_path / "model.npz")
    assert pgmbm.load(tmp_path / "model.npz").units["d"] == Unit("die", states=3)


def test_a_new_type_words_its_own_errors(die):
    with pytest.raises(pgmbm.PgmbmError, match="found 7, but this die has 3 faces"):
        pgmbm.compile(loaded("die")).log_likelihood([[7, 1]])
    with pytest.raises(pgmbm.PgmbmError, match="only categorical and die units take states"):
        Unit("spin", states=3)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if BACKENDS[name].unit_types])
def test_a_backend_without_the_kernel_refuses_the_type(die, backend):
    plan = lower(loaded("die"))
    with pytest.raises(pgmbm.PgmbmError, match=f"the {backend} backend has no kernel for die"):
        build(backend, plan)
    assert choose("auto", plan, 10**6, 10**6) == "scipy"


@pytest.mark.slow
def test_a_file_and_a_line_in_a_copy_of_the_package_add_a_type(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "pgmbm", ignore=shutil.ignore_patterns("*.nb?"))
    shutil.copy(Path(__file__).with_name("die.py"), copy / "ir")
    units, table = copy / "ir/units.py", "UNIT_TYPES: dict[int, UnitType] = {"
    line = f"from pgmbm.ir.die import Die\n{table}\n    Die.code: Die(),"
    units.write_text(units.read_text("utf-8").replace(table, line), "utf-8")
    (tmp_path / "spec.yaml").write_text(
        "model: {units: {d: {type: die, states: 6}}}\nevaluate: [log_z]\n"
    )
    script = "import pgmbm; print(pgmbm.run('spec.yaml').metrics['log_z'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert float(printed) == pytest.approx(np.log(6))


def test_the_manual_shows_the_type_that_is_tested():
    source = Path(__file__).with_name("die.py").read_text("utf-8")
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    assert source[source.index("class ") :] in page


def comparisons_of_kinds(source):
    """The lines that test for one particular type, by its code, its name or its class."""
    names = {each.name for each in UNIT_TYPES.values()}
    classes = {type(each).__name__ for each in UNIT_TYPES.values()}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            attributes = {n.attr for n in ast.walk(node) if isinstance(n, ast.Attribute)}
            words = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
            by_number = re.search(r"\.kind(\[.*\])? [=!<>]+ \d", ast.unparse(node))
            if (
                by_number
                or "code" in attributes
                or (attributes & {"type", "name"} and words & names)
            ):
                yield node.lineno
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
            if classes & set(re.findall(r"\w+", ast.unparse(node.args[1]))):
                yield node.lineno
        elif isinstance(node, ast.alias) and node.name == Kind.__name__:
            yield node.lineno


@pytest.mark.parametrize(
    "fault",
    [
        "from pgmbm.ir.unit_types import Kind",
        "units.kind[chosen] == 1",
        "Spin.code != units.kind",
        "unit.type in ('binary', 'spin')",
        "batch.type.name == 'gaussian'",
        "isinstance(batch.type, Gaussian)",
    ],
)
def test_a_comparison_of_kinds_is_noticed(fault):
    assert list(comparisons_of_kinds(fault)) == [1]


def test_only_types_and_kernels_compare_kinds():
    # A table's columns have types of their own, some of which share a name with a unit's.
    exempt = re.compile(r"backends/|ir/units\.py|tables/encoding/")
    found = [
        f"{name}:{line}"
        for path in PACKAGE.rglob("*.py")
        if not exempt.match(name := path.relative_to(PACKAGE).as_posix())
        for source in [path.read_text("utf-8")]
        for line in comparisons_of_kinds(source)
        if "codec.type" not in source.split("\n")[line - 1]
    ]
    assert found == []
