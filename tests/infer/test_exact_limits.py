"""Exact queries and decimation at the edges of their budgets and of floating point."""

import math
import tracemalloc

import networkx as nx
import numpy as np
import pytest

import pgmbm
from pgmbm import Budget, BudgetError, Model, Unit
from pgmbm.backends.scipy.exact.enumeration import Leaves
from pgmbm.passes import Decimate
from tests.infer.test_exact_cases import bipartite, grid, on_edges, spins

QUERIES = {
    "log_partition": lambda program: program.log_partition(method="exact").value,
    "marginals": lambda program: list(program.marginals(method="exact").value.values()),
    "map": lambda program: program.map().energy,
    "thermodynamics": lambda program: program.thermodynamics([1], method="exact").energy.value,
}


def kings(rows, columns):
    return nx.strong_product(nx.path_graph(rows), nx.path_graph(columns))


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
@pytest.mark.parametrize(
    ("model", "backend"), [(bipartite(15, 30), "scipy"), (bipartite(18, 40), "numba")]
)
@pytest.mark.slow
def test_the_peak_stays_within_a_small_budget(model, backend, query):
    budget, expected = Budget(memory=4e6), query(pgmbm.compile(model, backend=backend))
    program = pgmbm.compile(model, backend=backend, budget=budget)
    query(program)  # loads the kernels
    tracemalloc.start()
    try:
        found, peak = query(program), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert peak < budget.memory


def test_thermodynamics_needs_no_room_for_a_pass_back():
    program = pgmbm.compile(grid(14), backend="numba", budget=Budget(seconds=1, memory=2e6))
    assert program.thermodynamics([1]).energy.exact
    with pytest.raises(BudgetError, match="slices"):
        program.marginals(method="exact")


def test_slices_that_cannot_be_batched_each_pay_for_their_steps():
    whole = pgmbm.compile(grid(10), backend="scipy").cost()
    budget = Budget(memory=whole.memory * 0.7)
    sliced = pgmbm.compile(grid(10), backend="scipy", budget=budget).cost()
    assert sliced.slices > 1
    assert sliced.seconds > whole.seconds * sliced.slices / 2


@pytest.mark.parametrize(
    ("graph", "width"),
    [
        (kings(18, 18), 21),
        (kings(18, 50), 21),
        (nx.triangular_lattice_graph(21, 42), 24),
        (nx.disjoint_union(kings(5, 5), kings(20, 20)), 23),
        (nx.compose(kings(18, 18), nx.Graph([((9, 9), "leaf")])), 21),
        (nx.compose(kings(22, 22), nx.Graph([((11, 11), "leaf")])), 25),
    ],
    ids=["square", "oblong", "triangular", "disconnected", "with a leaf", "costly, with a leaf"],
)
def test_lattices_with_diagonals_are_swept_straight(graph, width):
    shuffled = np.random.default_rng(0).permutation(len(graph))
    edges = shuffled[np.array(nx.convert_node_labels_to_integers(graph).edges)]
    assert pgmbm.compile(on_edges(edges, 1.0), backend="numba").cost().width <= width


@pytest.mark.parametrize("temperature", [1e-3, 1e-13, 1e-17])
def test_tied_slices_share_the_probability_however_cold(temperature):
    program = pgmbm.compile(spins({("a", "b"): -1, ("b", "c"): -1, ("a", "c"): -1}))
    assert program.cost().slices > 1
    moments = program.moments(temperature=temperature).value
    assert sum(moments.values()) == pytest.approx(-1, abs=1e-9)


def test_a_gaussian_far_from_zero_keeps_a_variance():
    model = Model.from_terms({("x",): 1e9}, units={"x": Unit("gaussian")})
    assert pgmbm.compile(model).marginals().value["x"].tolist() == [1e9, 1]


@pytest.mark.parametrize("scale", [0.1, 30, 100, 1000])
def test_products_of_leaves_never_overflow(scale):
    high, low = np.random.default_rng(0).uniform(-scale, scale, (2, 2000, 5))
    found = np.zeros((5, 5))
    Leaves(low, None).add_log_sums(high, found)
    np.testing.assert_allclose(found, np.logaddexp(0, high[..., None] + low[:, None]).sum(axis=0))


def test_a_grid_too_wide_to_decimate_points_to_log_partition():
    with pytest.raises(BudgetError, match="log_partition"):
        Decimate("visible").apply(grid(20))


@pytest.mark.parametrize("option", ["maximize", "tables"])
def test_decimation_takes_no_text_for_a_switch(option):
    with pytest.raises(pgmbm.PgmbmError, match=f"{option} must be true or false, not 'no'"):
        Decimate(["a"], **{option: "no"})


def test_a_temperature_that_differs_by_rounding_is_the_same():
    half = Decimate(["a"], temperature=0.1 + 0.2).apply(spins({("a", "b"): 0.3}))
    offset = Decimate(["b"], temperature=0.3).apply(half).terms()[()]
    assert offset == pytest.approx(0.3 * math.log(4 * math.cosh(1)))
