"""A program plans a query once, and answers as a new one would."""

import pickle
from unittest import mock

import numpy as np
import pytest

import pgmbm
from benchmarks.exact_solvers import pgmbm_solver
from pgmbm.infer import exact
from pgmbm.ir.parameters import parameters
from pgmbm.lower.elimination import plan
from tests.infer.cluster.test_executors import bits, glassy
from tests.ir.test_isolated import with_isolated
from tests.machines import torus

ROWS = np.random.default_rng(0).integers(2, size=(5, 6))
LAYERED, LATTICE = glassy(pgmbm.rbm(6, 4, rng=0)), glassy(torus(5))
WIDE = with_isolated(LAYERED, 1200)


def compiled(model):
    return pgmbm.compile(model, backend="scipy")


@pytest.fixture
def planner():
    with (
        mock.patch.object(plan, "_fastest", wraps=plan._fastest) as search,
        mock.patch.object(plan, "fold", wraps=plan.fold) as fold,
    ):
        yield lambda: search.call_count + fold.call_count, fold


@pytest.mark.parametrize(
    ("model", "ask"),
    [
        (LAYERED, lambda program, n: program.transform(ROWS[n : n + 2])),
        (LAYERED, lambda program, n: program.log_prob(ROWS[n : n + 2]).value),
        (LATTICE, lambda program, n: program.log_partition({(0, 0): 2 * n - 1}).value),
        (LATTICE, lambda program, n: program.sample(3, rng=n)),
        (LATTICE, lambda program, n: program.log_partition(temperature=1 + n).value),
        (WIDE, lambda program, n: program.transform(np.eye(2, 1206, n))),
    ],
)
def test_a_query_with_other_values_is_not_planned_again(model, ask, planner):
    expected, program, (calls, _) = ask(compiled(model), 1), compiled(model), planner
    ask(program, 0)
    before = calls()
    assert bits(ask(program, 1)) == bits(expected)
    assert calls() == before > 0


def test_a_plan_serves_no_model_with_other_factors_or_hard_zeros():
    def chain(last, weight):
        tables = {("a", "b"): [[weight, weight], [0, 1]], (last, "c"): [[0, 2], [1, 0]]}
        return pgmbm.Model.from_terms({(): weight if weight > 0 else 0}, tables=tables)

    asked = plan.Problems()
    for model in (chain("b", -np.inf), chain("b", 1.0), chain("b", 2.0), chain("a", 2.0)):
        engine = exact.prepare(model, [], backend="scipy", asked=asked)
        (found,) = exact.log_partition(engine, parameters(model), np.empty((1, 0)))
        assert found == pytest.approx(compiled(model).log_partition().value)


def test_the_benchmark_plans_afresh(planner):
    solve, (calls, _) = pgmbm_solver(pgmbm.Model.from_terms({"a": 1.0}), "log_z"), planner
    solve()
    once = calls()
    solve()
    assert calls() == 2 * once > 0


def test_more_rows_share_the_fold(planner):
    program, (_, fold) = compiled(LAYERED), planner
    assert program.transform(ROWS[:2]) == pytest.approx(program.transform(ROWS)[:2])
    assert fold.call_count == 1


def test_plans_outlive_neither_pruning_nor_pickling():
    program = compiled(LAYERED)
    program.transform(ROWS[:1])
    assert b"Fold" not in (pickled := pickle.dumps(program))
    assert bits(pickle.loads(pickled).transform(ROWS)) == bits(program.transform(ROWS))
    program.fit(ROWS, method="cd", epochs=1, prune={"n_weights": 10}, rng=0, progress=False)
    assert bits(program.transform(ROWS)) == bits(compiled(program.model).transform(ROWS))
