"""A unit type is one class and one line in `UNIT_TYPES`, and other code only asks it questions."""

import ast
from pathlib import Path

import numpy as np
import pytest

import pgmbm
from pgmbm import Model, State, Unit
from pgmbm.backends import BACKENDS, build, choose
from pgmbm.ir.unit_types import Categorical, Kind
from pgmbm.ir.units import UNIT_TYPES
from pgmbm.lower.plan import lower

PACKAGE = Path(pgmbm.__file__).parent


class Die(Categorical):
    """Drawn by the Gumbel-max trick, so that a test can tell whose code ran."""

    name, code = "die", 200
    n_draws = 0

    def draw_about(self, mean, precision, rng):
        self.n_draws += 1
        return self.mode(np.log(mean) + rng.gumbel(size=mean.shape).astype(mean.dtype), precision)

    def refusal(self, value, n_states):
        return f"this die has {n_states} faces"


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
    rows = program.sample(4000, method="gibbs", rng=0)
    expected = program.marginals().value["d"]
    assert die.n_draws > 0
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


def test_only_types_and_kernels_name_kinds():
    def is_code(node):
        return isinstance(node, ast.Attribute) and node.attr == "kind"

    def faults(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.alias) and node.name == Kind.__name__:
                yield node.lineno
            if isinstance(node, ast.Compare) and is_code(node.left):
                other = node.comparators[0]
                if isinstance(other, ast.Constant) and isinstance(other.value, int):
                    yield node.lineno

    paths = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "backends" not in path.parents]
    assert paths
    assert not [(p.name, n) for p in paths for n in faults(ast.parse(p.read_text("utf-8")))]
