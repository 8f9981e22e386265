"""One plain form for the graphs of networkx and igraph."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError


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


def as_networkx(plain: PlainGraph) -> Any:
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


def as_igraph(plain: PlainGraph) -> Any:
    import igraph

    return igraph.Graph(
        n=len(plain.labels),
        edges=plain.edges,
        graph_attrs=plain.attributes,
        vertex_attrs={"name": plain.labels, **plain.node_columns},
        edge_attrs=plain.edge_columns,
    )
