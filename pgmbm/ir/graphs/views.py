"""The choice between the factor and the primal graph, and the units' nodes, which both have."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.factors import Factors
from pgmbm.ir.graphs import factor, primal
from pgmbm.ir.graphs.libraries import PlainGraph, as_igraph, as_networkx, unpack
from pgmbm.ir.unit_types import type_named, types_by_name
from pgmbm.ir.units import ROLES, Group, Label, Role, Unit, Units, as_label

if TYPE_CHECKING:
    from pgmbm.ir.model import Model

_VIEWS = {"factor": factor.draw, "primal": primal.draw}


def read(
    graph: Any, unit_type: str, hidden: Iterable[Label]
) -> tuple[Units, list[Factors], list[Factors], Any]:
    """The units, products, tables and offset of a graph. Only our own are factor graphs."""
    plain = unpack(graph)
    view = plain.attributes.get("pgmbm")
    is_unit = factor.unit_mask(plain) if view == "factor" else np.ones(len(plain.labels), bool)
    units = _read_units(plain, np.flatnonzero(is_unit).tolist(), type_named(unit_type).name)
    role = units.role.copy()
    role[units.select(hidden)] = Role.HIDDEN  # type: ignore[arg-type]
    units = units.with_columns(role=role)
    offset = plain.attributes.get("offset", 0.0) if view else 0.0
    if view == "factor":
        return units, *factor.read(plain, units), offset
    return units, primal.read(plain, units), [], offset


def to_networkx(model: Model, view: str) -> Any:
    return as_networkx(_draw(model, view))


def to_igraph(model: Model, view: str) -> Any:
    return as_igraph(_draw(model, view))


def _draw(model: Model, view: str) -> PlainGraph:
    graph = _VIEWS[one_of("view", view, _VIEWS)](model)
    units = model.units
    described = [units.describe(i) for i in range(len(units))]
    columns: dict[str, list[Any]] = {
        "type": [unit.type for unit in described],
        "role": [unit.role for unit in described],
        "states": [unit.states for unit in described],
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
    sigmas = graph.node_values("sigma", 1.0)
    described: dict[Label, Unit] = {}
    known = types_by_name()
    for node in nodes:
        # Other graphs use these attribute names for other things, such as igraph's bipartite type.
        kind = types[node] if str(types[node]) in known else unit_type
        role = roles[node] if str(roles[node]) in ROLES else "visible"
        if (label := as_label(graph.labels[node])) in described:
            raise InvalidValueError(f"two nodes of the graph are named {label!r}")
        taken = known[kind].parameters
        n_states = states[node] if "states" in taken else None
        described[label] = Unit(kind, role, n_states, sigmas[node] if "sigma" in taken else 1.0)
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
        groups.append(Group(name, None if is_lazy else labels))
    return replace(units, group=group, position=position, groups=tuple(groups))
