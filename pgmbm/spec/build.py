"""A spec's model, before and after its passes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.ir import expressions, terms
from pgmbm.ir.errors import InvalidValueError, one_of, unknown
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Group, Label, Role, State, Unit, Units, as_label
from pgmbm.passes.registry import run_passes
from pgmbm.passes.regressions import Regressions
from pgmbm.spec.data import Rows
from pgmbm.spec.parse import Parsed
from pgmbm.spec.schema import ModelSection, StateOf, chosen
from pgmbm.tables.encoding.rows import named_after
from pgmbm.tables.encoding.table import Encoding
from pgmbm.tables.matrices import Table
from pgmbm.tables.models import load, require_distinct


def build_model(parsed: Parsed, data: Mapping[str, Rows], rng: np.random.Generator) -> Model:
    spec = parsed.spec
    first = next(iter(data.values()), None)
    with parsed.at("model"):
        if spec.model.path is None:
            model = _declared(spec.model, first, with_biases=spec.train is not None)
        else:
            model = load(spec.model.path)
    unused, columns = dict(spec.parameters), model.units.take(model.units.observed)
    model = _bind(model, spec.parameters, unused)
    train = data["train"].table if "train" in data else None
    if spec.train is not None:
        model = named_after(model, train)
    for number, step in enumerate(spec.passes):
        with parsed.at("passes", number):
            if isinstance(own := chosen(step), Regressions) and train is not None:
                model = own.apply(model, data=train, rng=rng, sample_weight=data["train"].weights)
            else:
                model = run_passes(model, [own], data=train, rng=rng)
            model = _bind(model, spec.parameters, unused)  # a pass may bring a symbol of its own
            if model.encoding and (spec.train or spec.evaluate):
                _require_same_columns(columns, model.units.take(model.units.observed))
    with parsed.at("parameters"):
        for name in unused:
            one_of(
                "symbol", name, [*model.symbols, *(k for k in spec.parameters if k not in unused)]
            )
    return model


def _require_same_columns(before: Units, after: Units) -> None:
    if before.labels != after.labels or (before.kind != after.kind).any():
        raise InvalidValueError(
            "this changes the units that the columns are encoded for; choose their types in "
            "data.types, or apply the pass to the trained model"
        )


def _bind(model: Model, values: Mapping[str, float], unused: dict[str, float]) -> Model:
    present = {name: values[name] for name in model.symbols if name in values}
    for name in present:
        unused.pop(name, None)
    return model.substitute(present) if present else model


def _declared(section: ModelSection, rows: Rows | None, *, with_biases: bool) -> Model:
    weighted = [(_scope(term.units), _weight(term.weight)) for term in section.terms]
    tabulated = [(_scope(entry.units), _weight(entry.values)) for entry in section.tables]
    scopes = [scope for scope, _ in weighted + tabulated]
    named = dict.fromkeys(m.unit if isinstance(m, State) else m for scope in scopes for m in scope)
    if any(group.type == "columns" for group in section.units.values()):
        units = _column_units(section, rows)
    else:
        units = _units(section, rows.table if rows else None, named)
    if section.unit_type or not section.units:
        units = terms.collect_units(scopes, units, Unit(section.unit_type or "binary"))
    elif stray := [label for label in named if label not in units]:
        fault = unknown("unit", stray[0], units.labels[:10_000])
        raise InvalidValueError(f"{fault} (to leave units undeclared, give unit_type)")

    frozen_terms, frozen_tables = (
        {frozenset(_scope(entry.units)) for entry in entries if entry.frozen}
        for entries in (section.terms, section.tables)
    )
    products = list(terms.products_from(units, weighted, frozen_terms))
    products += [
        Factors.of(units.slots(units.select(name))[:, None], group.bias)
        for name, group in section.units.items()
        if group.bias
    ]
    if with_biases:
        modelled = units.slots(np.flatnonzero(units.role != Role.INPUT))
        products.append(Factors.of(modelled[:, None], 0.0))
    model = assemble(units, products, terms.tables_from(units, tabulated, frozen_tables))
    return _with_encoding(model, rows.encoding) if rows and rows.encoding else model


def _with_encoding(model: Model, encoding: Encoding) -> Model:
    encoding.codecs_of(model.units)  # terms may have brought a visible unit that is no column
    return replace(model, notes=replace(model.notes, encoding=encoding))


def _column_units(section: ModelSection, rows: Rows | None) -> Units:
    if rows is None:
        raise InvalidValueError("units of type columns need data")
    observed = [name for name, group in section.units.items() if group.role != "hidden"]
    if len(observed) > 1:
        raise InvalidValueError(
            f"type columns takes all the data, so only one of {observed} can be observed"
        )
    parts = []
    for name, group in section.units.items():
        if group.type == "columns" and rows.encoding is not None:
            parts.append(rows.encoding.units(str(name)))
        elif group.type == "columns":
            parts.append(Units.uniform(Group(str(name)), Unit(), rows.table.values.shape[1]))
        elif group.size is None:
            parts.append(Units.listed({name: group.unit()}))
        else:
            parts.append(Units.uniform(Group(str(name)), group.unit(), group.size))
    units = Units.concatenate(parts)
    if rows.encoding is not None:
        require_distinct(units)
    return units


def _scope(members: list[Any]) -> terms.Scope:
    return tuple(
        State(as_label(member.unit), member.state)
        if isinstance(member, StateOf)
        else as_label(member)
        for member in members
    )


def _weight(value: Any) -> Any:
    if isinstance(value, list):
        return [_weight(item) for item in value]
    return expressions.parse(value) if isinstance(value, str) else value


def _units(section: ModelSection, table: Table | None, named: Collection[Label]) -> Units:
    """An entry without a size is one unit, unless it is the one left to take the data's columns."""
    sizes = {name: group.size for name, group in section.units.items()}
    observed = [name for name, group in section.units.items() if group.role != "hidden"]
    unsized = [name for name in observed if sizes[name] is None]
    header = list(table.columns or ()) if table is not None else []
    is_open = len(unsized) == 1 and unsized[0] not in named and str(unsized[0]) not in header
    if table is not None and is_open:
        width, taken = table.values.shape[1], sum(sizes[name] or 0 for name in observed)
        if width <= taken:
            raise InvalidValueError(
                f"the data's {width} columns leave none for {unsized[0]!r} after {taken} others"
            )
        sizes[unsized[0]] = width - taken

    # Groups take the header's names, unless terms are there to speak of v[0], v[1], ...
    positions = tuple(f"{name}[" for name in observed)
    takes_header = (
        len(header) == len(set(header)) == sum(sizes[name] or 1 for name in observed)
        and set(header).isdisjoint(map(str, sizes))
        and not any(str(label).startswith(positions) for label in named)
    )
    parts = []
    for name, group in section.units.items():
        unit, size = group.unit(), sizes[name]
        labels = None
        if takes_header and name in observed:
            labels, header = tuple(header[: size or 1]), header[size or 1 :]
        if size is None:
            parts.append(Units.listed({name: unit}))
        else:
            parts.append(Units.uniform(Group(str(name), labels), unit, size))
    return Units.concatenate(parts)
