"""Where a drawing puts each unit: on a lattice, in layers, or else on a circle."""

import numpy as np

from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model


def on_lattice(model: Model) -> Array | None:
    """(units, 2) places, from labels such as (row, column), or from a grid numbered by rows."""
    labels, count, edges = model.labels, model.n_units, primal_edges(model)
    if count and all(isinstance(x, tuple) and list(map(type, x)) == [int, int] for x in labels):
        return np.array(labels, float)[:, ::-1] * [1, -1]
    for width in range(2, count // 2 + 1):
        height, rest = divmod(count, width)
        if (
            rest
            or len(model.units.hidden)
            or not 2 * count - width - height <= len(edges) <= 2 * count
        ):
            continue
        places = np.column_stack([np.arange(count) % width, np.arange(count) // width])
        steps = np.abs(places[edges[:, 0]] - places[edges[:, 1]])
        if count > 4 and (np.minimum(steps, [width, height] - steps).sum(axis=1) == 1).all():
            return places * [1.0, -1.0]
    return None


def in_layers(model: Model) -> Array | None:
    """(units, 2) places, as high as each is far from the inputs, or else from the visible units."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    units, edges = model.units, primal_edges(model)
    bottom = units.inputs if len(units.inputs) else units.observed
    if not 0 < len(bottom) < len(units):
        return None
    graph = csr_array(
        (np.ones(len(edges)), tuple(edges.T.astype(np.int32))), shape=(len(units),) * 2
    )
    depth = dijkstra(graph, directed=False, indices=bottom, min_only=True)
    depth[np.isinf(depth)] = 1
    if len(outputs := np.setdiff1d(units.observed, bottom)):
        depth[outputs] = depth[units.hidden].max(initial=0) + 1
    places = np.column_stack([np.zeros(len(units)), depth])
    for level in np.unique(depth):
        count = np.count_nonzero(depth == level)
        places[depth == level, 0] = (np.arange(count) + 0.5) / count
    return places


def on_circle(count: int) -> Array:
    angles = np.pi / 2 - np.linspace(0, 2 * np.pi, count, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)])
