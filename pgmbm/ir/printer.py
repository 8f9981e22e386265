"""The IR as text."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.expressions import exact
from pgmbm.ir.factors import Factors, row_keys
from pgmbm.ir.terms import Scope, product_scopes, table_scopes
from pgmbm.ir.units import State, Units

if TYPE_CHECKING:
    from pgmbm.ir.model import Model


def format_model(model: Model, limit: int = 8) -> str:
    """The units, then at most `limit` factors of each group."""
    units = model.units
    lines = [f"model: {len(units):,} units, {model.n_weights:,} weights"]
    lines += [f"  {line}" for line in _unit_lines(units, limit)]
    lines.append(f"  offset {format_weight(model.offset)}")
    for title, factors in _groups(model, limit):
        lines += [f"  {title}", *factors]
    return "\n".join(lines)


def format_html(model: Model, limit: int = 8) -> str:
    """For a notebook: the units, and each group of factors folded away under its size."""
    units = "".join(f"<li>{_text(line)}</li>" for line in _unit_lines(model.units, limit))
    groups = "".join(
        f"<details><summary>{title}</summary><pre>{_text(chr(10).join(lines))}</pre></details>"
        for title, lines in _groups(model, limit)
    )
    # These classes keep MathJax from reading a label's dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>Model</b>: {model.n_units:,} units, '
        f"{model.n_weights:,} weights, offset {_text(format_weight(model.offset))}"
        f"<ul>{units}</ul>{groups}</div>"
    )


def _text(plain: str) -> str:
    return escape(plain).replace("$", "<span>$</span>")


def _groups(model: Model, limit: int) -> Iterator[tuple[str, Iterator[str]]]:
    for order, group in model.products.items():
        scopes = product_scopes(model.units, group.index[:limit])
        yield f"products of order {order}: {len(group):,}", _factor_lines(group, scopes, model)
    for group in model.table_groups:
        shape = " x ".join(map(str, group.weights.shape[1:]))
        scopes = table_scopes(model.units, group.index[:limit])
        yield f"tables of {shape}: {len(group):,}", _factor_lines(group, scopes, None)
    if len(model.linear):
        yield f"constraints: {len(model.linear):,}", _constraint_lines(model, limit)


def _constraint_lines(model: Model, limit: int) -> Iterator[str]:
    shown = model.linear.take(np.arange(len(model.linear)) < limit)
    for name, each in shown.spelt_out(model.units).items():
        terms = [
            f"{'' if size == 1 else f'{size:.6g} '}{format_scope((member,), model)}"
            for member, size in list(each.terms.items())[:limit]
        ]
        total = " + ".join(terms + ["..."] * (len(each.terms) > limit)).replace("+ -", "- ")
        limits = zip((">=", "<=", "="), (each.at_least, each.at_most, each.equals), strict=True)
        text = " and ".join(f"{sign} {value:.6g}" for sign, value in limits if value is not None)
        soft = f", or else {each.penalty:.6g} d{'^2' * (each.power - 1)}" if each.penalty else ""
        yield f"    {name}: {total or 0} {text}{soft}"
    if len(model.linear) > limit:
        yield f"    ... and {len(model.linear) - limit:,} more"


def format_terms(model: Model, *, latex: bool = False) -> dict[Scope, str]:
    """The model's terms with each weight written out.

    Parameters
    ----------
    model : Model
    latex : bool
        Write LaTeX, and not the plain text that a spec can hold.

    Returns
    -------
    dict
        {labels: str}, with the keys of `Model.terms`.

    Examples
    --------
    >>> import sympy
    >>> from pgmbm import Model, passes
    >>> passes.format_terms(Model.from_terms({("a", "b"): sympy.Symbol("J") / 2}))
    {('a', 'b'): 'J/2'}
    """
    from pgmbm.ir.model import require_model  # which imports this module

    require_model("format_terms", model)
    terms = model.terms()
    if not latex:
        return {scope: str(weight) for scope, weight in terms.items()}
    import sympy

    return {scope: sympy.latex(exact(w), ln_notation=True) for scope, w in terms.items()}


def format_scope(scope: Scope, model: Model | None = None) -> str:
    """With the model, a product's members are named by their columns' own labels."""
    return " ".join(_format_member(member, model) for member in scope)


def _format_member(member: Any, model: Model | None) -> str:
    label, state = (member.unit, member.state) if isinstance(member, State) else (member, None)
    if model and model.notes.encoding and (headings := model.notes.encoding.state_names(label)):
        if isinstance(state, int):
            state = headings[state]
        elif model.units.is_bit[model.units.index(label)] and headings != [0, 1]:
            state = headings[1]
    return str(label) if state is None else f"{label}={state}"


def format_weight(weight: Any) -> str:
    if isinstance(weight, np.ndarray):
        entries = ", ".join(map(format_weight, weight.ravel()[:8].tolist()))
        return f"[{entries}{', ...' if weight.size > 8 else ''}]"
    return f"{weight:.6g}" if isinstance(weight, float) else str(weight)


def _unit_lines(units: Units, limit: int) -> Iterator[str]:
    (keys,) = row_keys(np.column_stack([units.group, units.kind, units.role, units.n_states]))
    for first in np.sort(np.unique(keys, return_index=True)[1]):
        members = np.flatnonzero(keys == keys[first])
        unit = units.describe(first)
        kind = f"{unit.type}({unit.states})" if unit.states else unit.type
        shown = [str(units.label(index)) for index in members[:limit]]
        if len(members) > limit:
            shown = [shown[0], "...", str(units.label(members[-1]))]
        yield f"{len(members):,} {unit.role} {kind}: {', '.join(shown)}"


def _factor_lines(group: Factors, scopes: list[Scope], model: Model | None) -> Iterator[str]:
    for scope, weight, frozen in zip(scopes, group.weights, group.frozen, strict=False):
        name = format_scope(scope, model)
        yield f"    {name}: {format_weight(weight)}{' (frozen)' if frozen else ''}"
    if len(group) > len(scopes):
        yield f"    ... and {len(group) - len(scopes):,} more"
