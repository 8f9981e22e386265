"""Random hypergraphs of mixed types and orders, small enough to enumerate."""

import itertools
from functools import cache

import numpy as np
from hypothesis import strategies as st

from pgmbm import Constraint, Model, State, Unit
from pgmbm.ir.reference import values_of

DISCRETE = ("binary", "spin", "categorical")
ALL_TYPES = (*DISCRETE, "gaussian")

seeds = st.integers(0, 2**32 - 1)


@cache
def _scopes(labels, max_order, most):
    scope = st.lists(st.sampled_from(labels), min_size=1, max_size=max_order, unique=True)
    return st.lists(scope, max_size=most)


@st.composite
def models(
    draw,
    types=ALL_TYPES,
    roles=("visible", "hidden"),
    min_units=1,
    max_units=6,
    max_order=4,
    tables=True,
    hard_zeros=False,
    coupled_gaussians=True,
):
    """Hypothesis picks the structure; weights are generic, so that no error hides in a zero."""
    rng = np.random.default_rng(draw(seeds))
    units = {}
    for i in range(draw(st.integers(min_units, max_units))):
        kind = draw(st.sampled_from(types))
        units[f"u{i}"] = Unit(
            kind,
            role=draw(st.sampled_from(roles)),
            states=draw(st.integers(2, 3)) if kind == "categorical" else None,
            sigma=rng.uniform(0.5, 1.2) if kind == "gaussian" else 1.0,
        )

    def scopes(labels, most):
        return draw(_scopes(tuple(labels), max_order, most)) if labels else []

    terms = {(): rng.normal()}
    for scope in scopes(list(units), 10):
        n_gaussians = sum(units[label].type == "gaussian" for label in scope)
        has_gaussian_input = any(
            (units[label].type, units[label].role) == ("gaussian", "input") for label in scope
        )
        if n_gaussians > (2 if coupled_gaussians or has_gaussian_input else 1):
            continue
        key = tuple(
            State(label, int(rng.integers(units[label].states))) if units[label].states else label
            for label in scope
        )
        # Ten couplings this weak cannot make the precision singular.
        terms[key] = rng.uniform(-1, 1) * (0.06 if n_gaussians == 2 else 1)

    log_tables = {}
    discrete = [label for label, unit in units.items() if unit.type != "gaussian"]
    for scope in scopes(discrete, 3) if tables else []:
        table = rng.uniform(-1, 1, [units[label].n_states for label in scope])
        if hard_zeros:
            # The first entry is spared, so one state is always allowed.
            table.flat[1:] = np.where(rng.random(table.size - 1) < 0.3, -np.inf, table.flat[1:])
        log_tables[tuple(scope)] = table
    return Model.from_terms(terms, units=units, tables=log_tables)


@st.composite
def constrained_models(draw, *, whole=True, soft=True, **options):
    """With up to three constraints, of which the hard ones all hold in one allowed state."""
    model = draw(models(**{"types": DISCRETE, "roles": ("visible",), "max_units": 5} | options))
    rng = np.random.default_rng(draw(seeds))
    states = random_states(model, rng, 16)
    states[-1] = model.units.low  # which no table forbids
    planted = dict(
        zip(model.labels, states[np.isfinite(model.energy(states)).argmax()], strict=True)
    )
    values = {}
    for label, unit in model.units.items():
        values |= {State(label, s): float(planted[label] == s) for s in range(unit.states or 0)}
        values |= {label: planted[label]} if unit.type in ("binary", "spin") else {}
    constraints = {}
    for number in range(draw(st.integers(1, 3))):
        members = [member for member in values if rng.random() < 0.7]
        sizes = rng.integers(-3, 4, len(members)) if whole else rng.normal(size=len(members))
        total, how = sizes @ [values[member] for member in members], {}
        if soft and draw(st.booleans()):
            total += rng.integers(-3, 4)
            how = {"penalty": rng.uniform(0.1, 2), "power": draw(st.integers(1, 2))}
        below, above = {"at_least": total - rng.integers(3)}, {"at_most": total + rng.integers(3)}
        how |= draw(st.sampled_from([below, above, below | above, {"equals": total}]))
        constraints[f"c{number}"] = Constraint(dict(zip(members, sizes, strict=True)), **how)
    return model.with_constraints(constraints)


def all_states(model):
    return np.array(list(itertools.product(*map(values_of, model.units.values()))), float)


def random_states(model, rng, n_rows=8):
    states = np.empty((n_rows, model.n_units))
    for column, unit in zip(states.T, model.units.values(), strict=True):
        values = values_of(unit)
        column[:] = rng.choice(values, n_rows) if values else rng.normal(size=n_rows)
    return states
