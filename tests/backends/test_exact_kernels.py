"""The numba backend's own orders and vector kernels, against plain ones."""

import networkx as nx
import numpy as np
import pytest
from scipy.special import logsumexp

from pgmbm import Model, Unit
from pgmbm.backends.numba.exact import tiles
from pgmbm.backends.numba.exact.blocks import CAN_PERMUTE
from pgmbm.backends.numba.exact.elimination import FusedPasses
from pgmbm.backends.numba.exact.enumeration import FusedLeaves
from pgmbm.backends.numba.exact.orders import BitGraph
from pgmbm.infer import exact
from pgmbm.ir.greedy_order import eliminate_greedily
from pgmbm.ir.parameters import parameters
from pgmbm.lower.elimination.cost import LOG_Z
from tests.infer.test_exact import close, engine_for
from tests.infer.test_exact_cases import NO_ROW, answers, grid
from tests.lower.test_order import fill_of, remove


def tangle(n, n_edges, seed):
    """Edges, and the bits of units of 2, 4 and 8 states, whose sums no rounding disturbs."""
    edges = np.array(nx.gnm_random_graph(n, n_edges, seed).edges)
    return edges, np.random.default_rng(seed).choice([1.0, 1.0, 1.0, 2.0, 3.0], n)


def work_of(order, edges, bits):
    ranks = np.argsort(order).tolist()
    return eliminate_greedily(*edges.T.tolist(), bits.tolist(), ranks, 0, 0, np.inf)[1]


@pytest.mark.parametrize("rule", [(0, 1, 99), (1, 0.25, 99), (1, -0.5, 99), (0, 0, 12)])
@pytest.mark.parametrize("n", [5, 64, 150])
def test_a_bit_graph_gives_the_plain_greedy_order(n, rule):
    edges, bits = tangle(n, 3 * n // 2, n)
    bias = np.random.default_rng(0).integers(4, size=n) / 2
    order, *figures, _ = BitGraph(edges, bits).eliminate(bias, *rule)
    plain, *expected, _ = eliminate_greedily(*edges.T.tolist(), bits.tolist(), bias, *rule)
    assert order.tolist() == plain
    assert figures == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_annealing_turns_a_poor_order_into_one_that_rivals_minimum_fill(seed):
    edges, bits = tangle(100, 150, seed)
    graph, rng = BitGraph(edges, bits), np.random.default_rng(seed)
    poor = graph.eliminate(8 * rng.random(100), 0, 1, 99)[0]
    by_fill = graph.eliminate(np.zeros(100), 1, 0, 99)[1]
    order = graph.anneal(poor, 400_000, rng)
    assert sorted(order) == list(range(100))
    assert work_of(order, edges, bits) < min(1.5 * by_fill, work_of(poor, edges, bits) / 2)
    assert work_of(graph.anneal(poor, 0, rng), edges, bits) == work_of(poor, edges, bits)


@pytest.mark.parametrize("seed", range(3))
def test_peeling_leaves_the_graph_that_its_units_would(seed):
    edges, bits = tangle(70, 100, seed)
    (peeled, *_), left = BitGraph(edges, np.ones_like(bits)).peel(99)
    graph = nx.empty_graph(70)
    graph.add_edges_from(edges)
    for unit in peeled:
        assert fill_of(graph, unit) <= 1
        remove(graph, unit)
    assert min(fill_of(graph, unit) for unit in graph) > 1
    assert np.array(sorted(graph))[left].tolist() == sorted(map(sorted, graph.edges))


def mixed(states, sizes, scale, forbidden, seed=0):
    """Random tables over so many of these units each."""
    rng, tables = np.random.default_rng(seed), {}
    states = rng.permutation(states).tolist()
    for size in sizes:
        scope = tuple(sorted(rng.choice(len(states), size, replace=False).tolist()))
        table = scale * rng.normal(size=[states[unit] for unit in scope])
        tables[scope] = np.where(rng.random(table.shape) < forbidden, -np.inf, table)
    units = {i: Unit("categorical", states=count) for i, count in enumerate(states)}
    return Model.from_terms({}, units=units, tables=tables)


@pytest.mark.parametrize(("scale", "forbidden"), [(1, 0), (1, 0.03), (40, 0)])
@pytest.mark.slow
def test_wide_steps_on_mixed_units_agree_with_the_plain_backend(scale, forbidden):
    model = mixed([2] * 26 + [3, 3, 4, 4], [2] * 25 + [3] * 10 + [4] * 5, scale, forbidden)
    fused, plain = (engine_for(model, [], "elimination", name) for name in ("numba", "scipy"))
    np.testing.assert_allclose(answers(fused, model), answers(plain, model), 1e-7, 1e-8)
    runs = fused.runner(1, LOG_Z).solver.passes._chained.tiling.runs
    assert any(steps["has_windows"].any() for steps, _ in runs) == CAN_PERMUTE


@pytest.mark.parametrize(("scale", "forbidden"), [(1, 0), (3, 0.05), (200, 0)])
@pytest.mark.parametrize("seed", range(6))
def test_chains_of_small_tiles_agree_with_the_plain_backend(seed, scale, forbidden, monkeypatch):
    sizes = {"_BLOCK": 4 << seed % 2 * 3, "_USUAL_TILE": 32, "LARGEST_TILE": 256, "_CHAINED": 16}
    for name, size in (sizes | {"_RUN_OFFSETS": 500}).items():
        monkeypatch.setattr(tiles, name, size)
    model = mixed([2] * 20 + [3, 4], [2] * 30 + [3] * 10 + [4] * 3, scale, forbidden, seed)
    rows, engines = np.array([[0, 0], [0, 1], [1, 1]]), []
    for backend in ("numba", "scipy"):
        engines.append(engine_for(model, [0, 1], "elimination", backend))
    close(*(exact.log_partition(engine, parameters(model), rows) for engine in engines))
    assert engines[0].runner(3, LOG_Z).solver.passes._chained.tiling.longest_chain > 1


def test_shared_steps_that_are_rescaled_agree_on_any_threads_and_with_the_plain_backend():
    model = grid(16, scale=4)

    def moments(**runtime):
        engine = exact.prepare(model, [], **runtime)
        return np.concatenate(exact.moments(engine, parameters(model), NO_ROW, np.ones(1)))

    one, two = (moments(backend="numba", threads=threads) for threads in (1, 2))
    np.testing.assert_array_equal(one, two)
    np.testing.assert_allclose(two, moments(backend="scipy"), 1e-9, 1e-9)


def test_a_sweep_of_a_grid_stores_few_of_its_entries_and_ignores_the_threads():
    model = grid(18)
    one, two = (exact.prepare(model, [], backend="numba", threads=count) for count in (1, 2))
    passes = FusedPasses(two.plan.structure.schedule, 2)
    sizes, places = passes.schedule.sizes, passes._chained.places[:-1]
    assert sizes[places >= 0].sum() < sizes.sum() / 5
    first, second = (exact.log_partition(each, parameters(model), NO_ROW) for each in (one, two))
    assert first == second
    close(first, exact.moments(one, parameters(model), NO_ROW, np.ones(1))[0])


@pytest.mark.parametrize("scale", [0.1, 30, 80, 1000])
@pytest.mark.parametrize(("n_leaves", "n_high", "n_low"), [(0, 1, 1), (3, 9, 33), (700, 17, 64)])
def test_fused_leaves_sum_as_the_formula_does(n_leaves, n_high, n_low, scale):
    rng = np.random.default_rng(0)
    high, low, left, right = (
        rng.uniform(-scale, scale, (rows, count))
        for rows in (n_leaves, 3)
        for count in (n_high, n_low)
    )
    expected = np.logaddexp(0, high[..., None] + low[:, None]).sum(axis=0)
    leaves, found = FusedLeaves(low, None), np.zeros((n_high, n_low))
    leaves.add_log_sums(high, found)
    np.testing.assert_allclose(found, expected, 1e-13, 1e-14)
    close(leaves.log_total(high, left, right), logsumexp(expected + left.T @ right))
