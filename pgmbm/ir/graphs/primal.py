"""The primal graph: a node for each unit, and an edge wherever two units share a factor.

It holds only what a `bias` on a node and a `weight` on an edge can say.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, row_keys
from pgmbm.ir.graphs.libraries import PlainGraph
from pgmbm.ir.slots import slot_choices
from pgmbm.ir.units import Role, Units

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


def draw(model: Model) -> PlainGraph:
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


def read(graph: PlainGraph, units: Units) -> list[Factors]:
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
