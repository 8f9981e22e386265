import dataclasses

import igraph
import networkx as nx
import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pgmbm import Model, State, Unit
from pgmbm.ir import topology
from pgmbm.ir.adjacency import adjacency_matrix, primal_edges
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.topology import fit_power_law, topology_statistics
from pgmbm.machines import gxbm, rbm, xbm
from tests.strategies import models, seeds

exports = pytest.mark.parametrize("export", [Model.to_networkx, Model.to_igraph])


@exports
@given(model=models(roles=("visible", "hidden", "input"), hard_zeros=True, coupled_gaussians=False))
def test_a_factor_graph_round_trips(export, model):
    frozen = [scope for scope in [*model.terms(), *model.tables][::2] if scope]
    model = Model.from_terms(model.terms(), units=model.units, tables=model.tables, frozen=frozen)
    back = Model.from_graph(export(model))
    assert back == model
    assert back.frozen == model.frozen


@exports
def test_odd_labels_symbols_and_groups_survive(export):
    j = sympy.Symbol("J")
    odd = Model.from_terms({(1, "1", (0, 1)): j, ("factor[0]",): 1.0, (): 2 * j})
    for model in (odd, Model.from_terms({(): 1.5})):
        assert Model.from_graph(export(model)) == model
    machine = gxbm(8, 5, sigma=2.0, rng=0)
    for view in ("factor", "primal"):
        back = Model.from_graph(export(machine, view))
        assert back == machine
        assert back.units.groups == machine.units.groups


def test_the_primal_graph_weighs_only_plain_pairs():
    model = Model.from_terms(
        {("a", "b"): 0.5, ("a", "b", "d"): 1.0, (State("c", 1), "d"): 2.0, "a": -1.0},
        units={"c": Unit("categorical", states=2, role="hidden")},
    )
    graph = model.to_networkx("primal")
    assert graph.number_of_edges() == 4
    assert nx.get_edge_attributes(graph, "weight") == {("a", "b"): 0.5}
    assert graph.nodes["a"] == {"type": "binary", "role": "visible", "bias": -1.0}
    assert Model.from_graph(graph).n_weights == 5


def test_plain_graphs():
    graph = nx.MultiDiGraph([("a", "b", {"weight": 0.5}), ("b", "a", {"weight": 0.25}), ("b", "c")])
    graph.add_node("d", bias=2.0, type="person")
    for source in (graph, igraph.Graph.from_networkx(graph)):
        model = Model.from_graph(source, unit_type="spin", hidden={"b"})
        biases = {("a",): 0, ("b",): 0, ("c",): 0, ("d",): 2}
        assert model.terms() == biases | {("a", "b"): 0.75, ("b", "c"): 0}
        assert (model.hidden_labels, model.units["d"]) == (("b",), Unit("spin"))
    assert Model.from_graph(igraph.Graph.Full_Bipartite(2, 1)).labels == (0, 1, 2)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (nx.Graph([("a", "a")]), "'a' has a self-loop"),
        (nx.Graph([("a", "b", {"weight": "heavy"})]), "heavy"),
        (igraph.Graph(2, vertex_attrs={"name": ["a", "a"]}), "two nodes"),
        (nx.Graph([("a", "b")], pgmbm="factor"), "a unit to a factor"),
        ([("a", "b")], "not list"),
    ],
)
def test_graphs_that_are_no_model(graph, message):
    with pytest.raises(InvalidValueError, match=message):
        Model.from_graph(graph)


def mean_path(graph):
    lengths = [d for _, row in nx.all_pairs_shortest_path_length(graph) for d in row.values() if d]
    return np.mean(lengths)


@pytest.mark.parametrize("blas_advantage", [1e-9, 1e9])
@given(st.integers(1, 45), st.integers(1, 45), st.floats(0.02, 1), seeds)
def test_statistics_agree_with_networkx(blas_advantage, n_left, n_right, density, seed):
    graph = nx.bipartite.random_graph(n_left, n_right, density**2, seed=seed)
    graph.add_edge(0, n_left)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topology, "_BLAS_ADVANTAGE", blas_advantage)
        found = topology_statistics(Model.from_graph(graph))
    assert found.degrees.tolist() == [degree for _, degree in graph.degree]
    assert found.n_components == nx.number_connected_components(graph)
    assert found.mean_path == pytest.approx(mean_path(graph))
    assert found.clustering == pytest.approx(nx.bipartite.average_clustering(graph))
    assert found.mean_path_exact
    assert found.clustering_exact


def test_a_deep_odd_ring():
    found = topology_statistics(Model.from_graph(nx.cycle_graph(601)))
    assert dataclasses.astuple(found)[2:] == (None, None, 1, 602 / 4, True, None, True)


def test_dense_and_empty_models():
    assert topology_statistics(rbm(784, 500)).clustering == 1
    assert topology_statistics(Model.from_terms({"a": 1.0})).mean_path is None


def test_samples_say_that_they_are():
    model, rng = xbm(400, 300, rng=0), np.random.default_rng(0)
    exact, graph = topology_statistics(model), adjacency_matrix(primal_edges(model), 700)
    paths = topology.path_lengths(graph, rng, max_sources=64)
    clustering, is_exact = topology.bipartite_clustering(
        graph, np.arange(700) < 400, rng, 2 * 10**5
    )
    assert (paths.exact, is_exact) == (False, False)
    assert paths.mean == pytest.approx(exact.mean_path, rel=0.06)
    assert clustering == pytest.approx(exact.clustering, rel=0.2)


def test_the_fit_finds_the_exponent_and_where_the_law_starts():
    degrees = stats.zipf.rvs(2.5, size=200_000, random_state=0)
    exponent, k_min = fit_power_law(np.maximum(degrees, 4))
    assert exponent == pytest.approx(2.5, abs=0.1)
    assert 5 <= k_min <= 15
