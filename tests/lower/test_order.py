"""Elimination orders, against networkx and against eliminating by hand."""

import itertools

import networkx as nx
import numpy as np
import pytest

from pgmbm.ir.greedy_order import eliminate_greedily
from pgmbm.lower.elimination.cost import Machine
from pgmbm.lower.elimination.order import HOPELESS_BITS, find_order, perfect_ranks, straight_sweep

#: With nothing at stake, the search stops at its first order.
HASTY = (Machine(lambda function: function, 1, 1, 1, 1, 0), lambda work: 0.0, 0.0)


def test_a_perfect_order_is_found_exactly_when_there_is_one():
    verdicts = set()
    for seed in range(150):
        graph = nx.gnp_random_graph(9, 0.3, seed)
        graph = nx.complete_to_chordal_graph(graph)[0] if seed % 3 == 0 else graph
        ranks = perfect_ranks(*np.reshape(graph.edges, (-1, 2)).T.tolist(), 9)
        verdicts.add(bool(ranks))
        assert bool(ranks) == nx.is_chordal(graph)
        for unit in graph if ranks else ():
            later = [other for other in graph[unit] if ranks[other] > ranks[unit]]
            assert all(graph.has_edge(a, b) for a in later for b in later if a != b)
    assert verdicts == {True, False}


def test_a_chordal_graph_is_not_left_to_minimum_degree():
    """Two cliques of four, joined by a path: its middle has the least degree, and must wait."""
    graph = nx.barbell_graph(4, 1)
    order = find_order(np.array(graph.edges), np.ones(9), *HASTY)
    assert order.work == 2 * (len(list(nx.enumerate_all_cliques(graph))))


def fill_of(graph, unit):
    return sum(not graph.has_edge(*pair) for pair in itertools.combinations(graph[unit], 2))


def remove(graph, unit):
    """Returns how many neighbours it had."""
    around = list(graph[unit])
    graph.add_edges_from(itertools.combinations(around, 2))
    graph.remove_node(unit)
    return len(around)


@pytest.mark.parametrize(("rule", "cost"), [((1, 0), fill_of), ((0, 1), nx.degree)])
@pytest.mark.parametrize("seed", range(5))
def test_each_greedy_step_takes_a_cheapest_unit(rule, cost, seed):
    graph = nx.gnp_random_graph(14, 0.25, seed)
    order, work, width, *_ = eliminate_greedily(
        *np.transpose(graph.edges).tolist(), [1.0] * 14, [0.0] * 14, *rule, np.inf
    )
    degrees = []
    for unit in order:
        assert cost(graph, unit) == min(cost(graph, other) for other in graph)
        degrees.append(remove(graph, unit))
    assert (len(graph), width, work) == (0, max(degrees), sum(2 ** (d + 1) for d in degrees))


def test_a_straight_sweep_crosses_a_lattice_by_its_short_side():
    lattice = nx.strong_product(nx.path_graph(6), nx.path_graph(20))
    graph = nx.convert_node_labels_to_integers(lattice)
    ranks = straight_sweep(np.array(graph.edges), len(graph))
    assert max(remove(graph, unit) for unit in np.argsort(ranks).tolist()) <= 8


class Searched(Exception):
    pass


def test_a_large_tangled_graph_is_refused_without_a_search():
    def compile(function):
        raise Searched

    idle = (Machine(compile, 1, 1, 1, 1, 0), *HASTY[1:])
    edges = np.random.default_rng(0).integers(100_000, size=(300_000, 2))
    found = find_order(edges[edges[:, 0] != edges[:, 1]], np.ones(100_000), *idle)
    assert found.units is None
    assert found.width > HOPELESS_BITS
    with pytest.raises(Searched):
        find_order(np.arange(200_000)[:, None] + np.arange(2), np.ones(200_001), *idle)
