import math
import subprocess
import sys
import tracemalloc

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pgmbm import Model, PgmbmWarning, Unit, passes
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.moments import column_deviations
from pgmbm.ir.topology import topology_statistics
from pgmbm.ir.units import Group, Units
from pgmbm.machines import grbm, gxbm, rbm, xbm
from pgmbm.passes.topology import draw_ranks
from pgmbm.passes.xbm import (
    _neighbours,
    havel_hakimi,
    is_realisable,
    power_law_degrees,
    realisable_degrees,
)
from tests.strategies import seeds

sizes = st.integers(1, 12)


def layers(n_visible, n_hidden):
    parts = [("v", "visible", n_visible), ("h", "hidden", n_hidden)]
    units = [Units.uniform(Group(name), Unit(role=role), size) for name, role, size in parts]
    return Model.from_terms({}, units=Units.concatenate(units))


def degrees_of(model):
    return np.bincount(model.factors(2)[0].ravel(), minlength=model.n_units)


def networkx_keys(left, right):
    graph = nx.bipartite.havel_hakimi_graph(left.tolist(), right.tolist())
    return sorted(a * len(right) + b - len(left) for a, b in map(sorted, graph.edges()))


@given(sizes, sizes, seeds)
def test_havel_hakimi_gives_the_graph_that_networkx_gives(n_left, n_right, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.random((n_left, n_right)) < rng.random()
    left, right = (np.sort(matrix.sum(axis=axis))[::-1] for axis in (1, 0))
    assert is_realisable(left, right)
    assert havel_hakimi(left, right).tolist() == networkx_keys(left, right)


@pytest.mark.parametrize("shape", [(300, 200), (40, 900), (900, 40)])
@pytest.mark.parametrize("gamma", [1.5, 2, 3])
def test_havel_hakimi_equals_networkx_on_power_laws(shape, gamma):
    drawn = power_law_degrees(*shape, gamma, 4, np.random.default_rng(0))
    left, right = realisable_degrees(*drawn, max(int(layer.sum()) for layer in drawn))
    assert havel_hakimi(left, right).tolist() == networkx_keys(left, right)


def test_a_small_graph_needs_no_heavy_import():
    code = (
        "import sys, pgmbm.machines as m; m.xbm(784, 500); "
        "assert not {'numba', 'networkx', 'igraph', 'pandas', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unrealisable_sequence_loses_only_its_hubs():
    wanted = np.array([6, 6, 6, 2, 2, 2])
    assert not is_realisable(wanted, wanted)
    left, right = realisable_degrees(wanted, wanted, 24)
    assert len(set(havel_hakimi(left, right))) == 24
    assert 2 <= left.min() < left.max() < 6


def test_a_nearly_complete_graph_that_capping_cannot_mend():
    wanted = np.array([9] * 8 + [1])
    left, right = realisable_degrees(wanted, wanted, 73)
    assert len(set(havel_hakimi(left, right))) == 73


@given(sizes, sizes, seeds, st.booleans(), st.sampled_from([0, 5]), st.data())
def test_the_budget_is_exact_and_leaves_no_unit_out(n_visible, n_hidden, seed, last, phi, data):
    budget = data.draw(st.integers(1, n_visible * n_hidden))
    step = passes.XBM(n_weights=budget, relabel_last=last, phi=phi, sigma_neigh=0.3)
    keys = step.draw(np.zeros(n_visible), n_hidden, np.random.default_rng(seed))
    assert len(keys) == len(set(keys) & set(range(n_visible * n_hidden))) == budget
    assert len(set(keys // n_hidden)) == min(budget, n_visible) or budget > n_visible
    if budget >= max(n_visible, n_hidden):
        assert (len(set(keys // n_hidden)), len(set(keys % n_hidden))) == (n_visible, n_hidden)


def local_share(model):
    visible, hidden = (model.factors(2)[0] - [0, 784]).T
    return np.mean(np.abs(visible * 500 / 784 - hidden) < 15)


def test_the_papers_size_is_a_scale_free_small_world():
    counts = [xbm(784, 500, rng=seed).n_weights for seed in range(9)]
    assert 10_000 < np.median(counts) < 12_000
    found = topology_statistics(xbm(784, 500, rng=0))
    assert found.mean_path < math.log(1284)
    assert found.degrees.min() >= 4
    assert found.degrees.max() > 10 * np.median(found.degrees)
    assert topology_statistics(xbm(5000, 5000, phi=0, rng=0)).exponent == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("budget", [5000, 20_000])
def test_a_budget_keeps_hubs_and_local_edges_in_proportion(budget):
    model = xbm(784, 500, rng=0, n_weights=budget)
    assert local_share(model) == pytest.approx(local_share(xbm(784, 500, rng=0)), abs=0.05)
    assert degrees_of(model).max() > 10 * np.median(degrees_of(model))


def test_relabelling_last_scatters_the_neighbourhoods():
    importance = np.random.default_rng(0).random(784)
    first = xbm(784, 500, rng=0, importance=importance)
    last = xbm(784, 500, rng=0, importance=importance, relabel_last=True)
    assert local_share(first) > 0.45 > 0.15 > local_share(last)
    assert degrees_of(first)[importance.argmax()] == degrees_of(first)[:784].max()
    assert (np.diff(degrees_of(last)[np.argsort(importance)]) >= 0).all()


def test_hubs_go_to_the_features_that_vary_most():
    spread = np.random.default_rng(0).permutation(100) + 1
    model = xbm(100, 100, data=np.array([0 * spread, spread], np.uint8), phi=0, rng=0)
    assert (np.diff(degrees_of(model)[np.argsort(spread)]) >= 0).all()


def test_neighbours_follow_the_normal_law_drawn_again_when_out_of_range():
    drawn = _neighbours(4, 12, 20_000, 5.0, np.random.default_rng(0))
    for i, column in enumerate(drawn.T, start=1):
        mass = np.diff(stats.norm.cdf(np.arange(13), 3 * i, 5))
        assert stats.chisquare(np.bincount(column), 20_000 * mass / mass.sum()).pvalue > 1e-6


def test_a_budget_too_small_for_a_small_world_warns():
    with pytest.warns(PgmbmWarning, match="in pieces"):
        assert xbm(50, 50, n_weights=50, rng=0).n_weights == 50


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (passes.XBM(n_weights=13), "only 12"),
        (passes.FixProb(n_weights=13), "only 12"),
        (passes.XBM(("v", "v")), "in both"),
        (passes.XBM(importance=[1.0]), "has 4 units"),
        (passes.Dense(("v", "input")), "selects no unit"),
    ],
)
def test_impossible_requests(step, message):
    with pytest.raises(InvalidValueError, match=message):
        step.apply(layers(4, 3))


def test_fixprob_counts():
    def count(model, **options):
        return passes.FixProb(**options).apply(model, rng=0).n_weights

    model = layers(784, 500)
    assert count(model, n_weights=10_790) == 10_790
    assert count(model, between=("h", "h"), probability=1) == 500 * 499 // 2
    assert count(model, probability=0.1) == pytest.approx(39_200, abs=5 * 188)
    assert count(model) == xbm(784, 500, rng=0).n_weights
    assert count(layers(200_000, 200_000), n_weights=1000) == 1000


@pytest.mark.parametrize("count", [3, 15])
def test_ranks_are_uniform(count):
    rng = np.random.default_rng(0)
    drawn = np.concatenate([draw_ranks(20, count, rng) for _ in range(2000)])
    assert stats.chisquare(np.bincount(drawn, minlength=20)).pvalue > 1e-6


def test_data_is_not_copied_whole():
    rows = np.ones((40_000, 784), np.uint8)
    tracemalloc.start()
    column_deviations(Units.uniform(Group("v"), Unit(), 784), rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * rows.size


def test_machines():
    model = rbm(3, 2, rng=0)
    assert model.labels == ("v[0]", "v[1]", "v[2]", "h[0]", "h[1]")
    assert (model.n_weights, model.n_parameters, len(model.hidden_labels)) == (6, 11, 2)
    assert grbm(3, 2, sigma=[1, 2, 4]).units.sigma.tolist() == [1, 2, 4, 1, 1]
    assert gxbm(30, 20, sigma=2, n_weights=200, rng=0).units["v[0]"] == Unit("gaussian", sigma=2)


def test_sigma_from_data_leaves_constant_columns_at_one():
    rows = [[0, 0.1, 1.5], [0, 0.1, -0.5], [0, 0.1, 2]]
    spread = np.std([1.5, -0.5, 2])
    found = grbm(3, 1, sigma="data", data=rows).units.sigma[:3]
    np.testing.assert_allclose(found, [1, 1, spread])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gama": 2}, "did you mean 'gamma'"),
        ({"sigma": "data"}, "needs data"),
        ({"sigma": [1, 2]}, "3 numbers"),
        ({"sigma": 0}, "sigma of"),
        ({"data": np.zeros((5, 4))}, "4 columns"),
        ({"data": [[0, 1, np.inf]]}, "infinite"),
    ],
)
def test_machine_faults(options, message):
    with pytest.raises(InvalidValueError, match=message):
        gxbm(3, 2, **options)
