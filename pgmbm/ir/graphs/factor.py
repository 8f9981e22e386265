"""The factor graph: a node for each unit, then one for each factor, joined to its units.

A node's `kind` is "unit", "product" (with a `weight`) or "table" (with a `table`). A product's
edge to a categorical unit has a `state`, and a table's edges each have an `axis`.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.factors import Factors
from pgmbm.ir.graphs.libraries import PlainGraph
from pgmbm.ir.symbols import as_weights
from pgmbm.ir.terms import slot_of
from pgmbm.ir.units import State, Units

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


def draw(model: Model) -> PlainGraph:
    units, blank = model.units, [None] * model.n_units
    nodes: dict[str, list[Any]] = {name: list(blank) for name in ("weight", "table", "frozen")}
    nodes["kind"] = ["unit"] * len(units)
    links: dict[str, list[Any]] = {"state": [], "axis": []}
    edges = [np.empty((0, 2), np.int64)]
    for group, scopes in zip(model.factor_groups, unit_scopes(model), strict=True):
        factors = len(nodes["kind"]) + np.arange(len(group))
        edges.append(np.column_stack([scopes.ravel(), np.repeat(factors, group.order)]))
        is_table, nothing = group.weights.ndim > 1, [None] * len(group)
        nodes["kind"] += ["table" if is_table else "product"] * len(group)
        nodes["frozen"] += group.frozen.tolist()
        nodes["weight"] += nothing if is_table else group.weights.tolist()
        nodes["table"] += group.weights.tolist() if is_table else nothing
        links["axis"] += list(range(group.order)) * len(group) if is_table else [None] * scopes.size
        states = (group.index - units.first_slot[scopes]).astype(object)
        states[is_table | ~units.is_one_hot[scopes]] = None
        links["state"] += states.ravel().tolist()
    nodes["bipartite"] = [int(kind != "unit") for kind in nodes["kind"]]
    stem = "factor"
    while any(str(label).startswith(f"{stem}[") for label in units.labels):
        stem = "_" + stem
    names = [f"{stem}[{i}]" for i in range(len(nodes["kind"]) - len(units))]
    return PlainGraph([*units.labels, *names], np.concatenate(edges), nodes, links)


def unit_mask(graph: PlainGraph) -> Array:
    return np.array([kind == "unit" for kind in graph.node_values("kind", "unit")], bool)


def read(graph: PlainGraph, units: Units) -> tuple[list[Factors], list[Factors]]:
    """The products and the tables."""
    kinds, frozen = graph.node_values("kind"), graph.node_values("frozen", False)
    weights, log_tables = graph.node_values("weight", 0.0), graph.node_values("table")
    states, axes = graph.edge_values("state"), graph.edge_values("axis", 0)
    products, tables = defaultdict(list), defaultdict(list)
    for node, links in _links(graph).items():
        if one_of("kind of node", kinds[node], ("product", "table")) == "product":
            members = [u if states[edge] is None else State(u, states[edge]) for edge, u in links]
            row = [slot_of(units, member) for member in members]
            products[len(row)].append((row, weights[node], frozen[node]))
        else:
            row = [units.index(u) for _, u in sorted(links, key=lambda link: axes[link[0]])]
            table = as_weights(log_tables[node])
            tables[len(row), table.shape].append((row, table, frozen[node]))
    return (
        [Factors.of(*zip(*entries, strict=True)) for entries in products.values()],
        [Factors.of(*zip(*entries, strict=True)) for entries in tables.values()],
    )


def _links(graph: PlainGraph) -> dict[int, list[tuple[int, Any]]]:
    """For each factor's node, its edges' numbers and the labels of the units they lead to."""
    is_unit = unit_mask(graph)
    links: dict[int, list[tuple[int, Any]]] = {n: [] for n in np.flatnonzero(~is_unit).tolist()}
    for edge, (a, b) in enumerate(graph.edges.tolist()):
        if is_unit[a] == is_unit[b]:
            raise InvalidValueError(
                f"in a factor graph an edge joins a unit to a factor, "
                f"not {graph.labels[a]!r} to {graph.labels[b]!r}"
            )
        unit, factor = (a, b) if is_unit[a] else (b, a)
        links[factor].append((edge, graph.labels[unit]))
    return links
