"""Models to and from networkx and igraph, as factor graphs or primal graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.adjacency import primal_edges, unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.expressions import as_weights
from pgmbm.ir.factors import Factors, row_keys
from pgmbm.ir.terms import slot_of
from pgmbm.ir.units import (
    ROLES,
    Group,
    Label,
    Role,
    State,
    Unit,
    Units,
    as_label,
    slot_choices,
    type_named,
    types_by_name,
)

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


def read(
    graph: Any, unit_type: str, hidden: Iterable[Label]
) -> tuple[Units, list[Factors], list[Factors], Any]:
    """The units, products, tables and offset of a graph. Only our own are factor graphs."""
    plain = unpack(graph)
    view = plain.attributes.get("pgmbm")
    is_unit = _unit_mask(plain) if view == "factor" else np.ones(len(plain.labels), bool)
    units = _read_units(plain, np.flatnonzero(is_unit).tolist(), type_named(unit_type).name)
    role = units.role.copy()
    role[units.select(hidden)] = Role.HIDDEN  # type: ignore[arg-type]
    units = units.with_columns(role=role)
    offset = plain.attributes.get("offset", 0.0) if view else 0.0
    if view == "factor":
        return units, *_read_factor_graph(plain, units), offset
    return units, _read_primal_graph(plain, units), [], offset


def to_networkx(model: Model, view: str) -> Any:
    return _as_networkx(_draw(model, view))


def to_igraph(model: Model, view: str) -> Any:
    return _as_igraph(_draw(model, view))


def _draw(model: Model, view: str) -> PlainGraph:
    is_primal = one_of("view", view, ("factor", "primal")) == "primal"
    graph = _primal_graph(model) if is_primal else _factor_graph(model)
    units = model.units
    described = [units.describe(i) for i in range(len(units))]
    columns: dict[str, list[Any]] = {
        "type": [unit.type for unit in described],
        "role": [unit.role for unit in described],
        "states": [unit.states for unit in described],
        "state_names": [unit.names and list(unit.names) for unit in described],
        "sigma": [unit.sigma if not unit.n_states else None for unit in described],
        "group": [units.groups[number].name or None for number in units.group.tolist()],
    }
    padding = [None] * (len(graph.labels) - len(units))
    return replace(
        graph,
        node_columns={name: c + padding for name, c in columns.items()} | graph.node_columns,
        attributes={"pgmbm": view, "offset": model.offset},
    )


def _read_units(graph: PlainGraph, nodes: list[int], unit_type: str) -> Units:
    types, roles, states = map(graph.node_values, ("type", "role", "states"))
    sigmas, called = graph.node_values("sigma", 1.0), graph.node_values("state_names")
    described: dict[Label, Unit] = {}
    known = types_by_name()
    for node in nodes:
        # Other graphs use these attribute names for other things, such as igraph's bipartite type.
        kind = types[node] if str(types[node]) in known else unit_type
        role = roles[node] if str(roles[node]) in ROLES else "visible"
        if (label := as_label(graph.labels[node])) in described:
            raise InvalidValueError(f"two nodes of the graph are named {label!r}")
        taken = known[kind].parameters
        n_states, own = (states[node], called[node]) if "states" in taken else (None, None)
        sigma = sigmas[node] if "sigma" in taken else 1.0
        described[label] = Unit(kind, role, n_states, sigma, own)
    units = Units.listed(described)
    if "pgmbm" not in graph.attributes or not nodes:
        return units
    names = graph.node_values("group", "")
    return _grouped(units, [names[node] for node in nodes])


def _grouped(units: Units, names: list[str]) -> Units:
    group, position = np.zeros((2, len(units)), np.int64)
    groups: list[Group] = []
    for name in dict.fromkeys(names):
        members = [i for i, found in enumerate(names) if found == name]
        group[members], position[members] = len(groups), np.arange(len(members))
        labels = tuple(units.labels[i] for i in members)
        is_lazy = all(label == f"{name}[{i}]" for i, label in enumerate(labels))
        called = tuple(map(units.names, members))
        groups.append(
            Group(name, None if is_lazy else labels, None, called if any(called) else None)
        )
    return replace(units, group=group, position=position, groups=tuple(groups))


# The factor graph: a node for each unit, then one for each factor, joined to its units.
#
# A node's `kind` is "unit", "product" (with a `weight`) or "table" (with a `table`). A product's
# edge to a categorical unit has a `state`, and a table's edges each have an `axis`.


def _factor_graph(model: Model) -> PlainGraph:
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


def _unit_mask(graph: PlainGraph) -> Array:
    return np.array([kind == "unit" for kind in graph.node_values("kind", "unit")], bool)


def _read_factor_graph(graph: PlainGraph, units: Units) -> tuple[list[Factors], list[Factors]]:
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
    is_unit = _unit_mask(graph)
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


# The primal graph: a node for each unit, and an edge wherever two units share a factor.
#
# It holds only what a `bias` on a node and a `weight` on an edge can say.


def _primal_graph(model: Model) -> PlainGraph:
    edges = primal_edges(model)
    biases = _weights_of(model, np.arange(model.n_units)[:, None])
    weights = _weights_of(model, edges)
    return PlainGraph(list(model.labels), edges, {"bias": biases}, {"weight": weights})


def _weights_of(model: Model, scopes: Array) -> list[Any]:
    """For sorted rows of units, the weight of their product; None if absent or categorical."""
    units = model.units
    index, weights = model.factors(scopes.shape[1])
    owners = units.slot_unit[index]
    is_plain = (~units.is_one_hot[owners]).all(axis=1)
    keys, wanted = row_keys(scopes, owners[is_plain])
    found = np.full(len(scopes), None, object)
    found[np.searchsorted(keys, wanted)] = weights[is_plain]
    return found.tolist()


def _read_primal_graph(graph: PlainGraph, units: Units) -> list[Factors]:
    """Biases and pairs. Both default to 0, and repeated or opposite edges add up."""
    edges = graph.edges
    if len(loops := edges[edges[:, 0] == edges[:, 1]]):
        raise InvalidValueError(
            f"the node {units.label(loops[0, 0])!r} has a self-loop, which is no coupling; "
            f"remove it, or make it the node's bias"
        )
    biases = Factors.of(np.arange(len(units))[:, None], graph.node_values("bias", 0.0))
    pairs = Factors.of(edges, graph.edge_values("weight", 0.0))
    biases = biases.take((units.role != Role.INPUT) | (biases.weights != 0))
    return [_over_slots(units, group) for group in (biases, pairs)]


def _over_slots(units: Units, group: Factors) -> Factors:
    is_ambiguous = units.is_one_hot[group.index] & (group.weights != 0)[:, None]
    if is_ambiguous.any():
        raise InvalidValueError(
            f"{units.label(group.index[is_ambiguous][0])!r} is categorical and has a weight for "
            f"each state, which a primal graph cannot hold; use a factor graph or from_terms"
        )
    index, source = slot_choices(units, group.index)
    return group.take(source).with_index(index)


# One plain form for the graphs of networkx and igraph.


@dataclass(frozen=True)
class PlainGraph:
    """Nodes, (n, 2) edges between their indices, and attributes by column, None where absent."""

    labels: list[Any]
    edges: Array
    node_columns: dict[str, list[Any]]
    edge_columns: dict[str, list[Any]]
    attributes: dict[str, Any] = field(default_factory=dict)

    def node_values(self, name: str, default: Any = None) -> list[Any]:
        return _filled(self.node_columns.get(name), len(self.labels), default)

    def edge_values(self, name: str, default: Any = None) -> list[Any]:
        return _filled(self.edge_columns.get(name), len(self.edges), default)


def _filled(column: list[Any] | None, size: int, default: Any) -> list[Any]:
    if column is None:
        return [default] * size
    return [default if value is None else value for value in column]


def is_library_graph(graph: Any) -> bool:
    return hasattr(graph, "get_edgelist") or hasattr(graph, "is_multigraph")


def unpack(graph: Any) -> PlainGraph:
    """An igraph vertex is labelled by its `name`, or else by its index."""
    if not is_library_graph(graph):
        raise InvalidValueError(f"expected a networkx or igraph graph, not {type(graph).__name__}")
    return _unpack_igraph(graph) if hasattr(graph, "get_edgelist") else _unpack_networkx(graph)


def _unpack_igraph(graph: Any) -> PlainGraph:
    nodes = {name: graph.vs[name] for name in graph.vs.attributes()}
    # Graph.from_networkx keeps the labels in _nx_name.
    labels = nodes.pop("_nx_name", None) or nodes.pop("name", None) or range(graph.vcount())
    return PlainGraph(
        list(labels),
        np.array(graph.get_edgelist(), np.int64).reshape(-1, 2),
        nodes,
        {name: graph.es[name] for name in graph.es.attributes()},
        {name: graph[name] for name in graph.attributes()},
    )


def _unpack_networkx(graph: Any) -> PlainGraph:
    index = {node: i for i, node in enumerate(graph)}
    edges = list(graph.edges(data=True))
    return PlainGraph(
        list(graph),
        np.array([(index[a], index[b]) for a, b, _ in edges], np.int64).reshape(-1, 2),
        _columns([row for _, row in graph.nodes(data=True)]),
        _columns([row for _, _, row in edges]),
        dict(graph.graph),
    )


def _columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _as_networkx(plain: PlainGraph) -> Any:
    import networkx

    def row(columns: dict[str, list[Any]], i: int) -> dict[str, Any]:
        return {name: column[i] for name, column in columns.items() if column[i] is not None}

    graph, labels = networkx.Graph(**plain.attributes), plain.labels
    graph.add_nodes_from((label, row(plain.node_columns, i)) for i, label in enumerate(labels))
    graph.add_edges_from(
        (labels[a], labels[b], row(plain.edge_columns, i))
        for i, (a, b) in enumerate(plain.edges.tolist())
    )
    return graph


def _as_igraph(plain: PlainGraph) -> Any:
    import igraph

    return igraph.Graph(
        n=len(plain.labels),
        edges=plain.edges,
        graph_attrs=plain.attributes,
        vertex_attrs={"name": plain.labels, **plain.node_columns},
        edge_attrs=plain.edge_columns,
    )
