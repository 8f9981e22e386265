"""Brute force, written to be obviously right: what every faster method is tested against.

It reads the model through `terms()`, `tables` and `constraints` alone. Discrete units are
enumerated, and in each of their states the Gaussian units are integrated as one multivariate
normal.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.model import Model
from pgmbm.ir.terms import Scope
from pgmbm.ir.units import Label, State, Unit, type_named

MAX_STATES = 2**22


def values_of(unit: Unit) -> list[int]:
    return [type_named(unit.type).low, *range(1, unit.n_states)][: unit.n_states]


def energy(model: Model, states: Any) -> Array:
    """E of each of the (rows, units) states, term by term."""
    states = np.asarray(states, float)
    column = _columns(model, states)
    log_weight = np.zeros(len(states))
    for each in model.constraints.values():
        total = sum(c * _product((member,), column) for member, c in each.terms.items())
        lower, upper = each._limits
        beyond = np.maximum(np.maximum(lower - total, total - upper), np.zeros(len(states)))
        cost = np.inf if each.penalty is None else each.penalty * beyond**each.power
        log_weight -= np.where(beyond > 1e-9, cost, 0)
    for scope, weight in model.terms().items():
        log_weight += weight * _product(scope, column)
    for scope, table in model.tables.items():
        log_weight += table[_entries(scope, column)]
    for label, unit in model.units.items():
        if not unit.n_states and unit.role != "input":
            log_weight -= column[label] ** 2 / (2 * unit.sigma**2)
    return -log_weight


def _columns(model: Model, states: Array) -> dict[Any, Array]:
    """The values of each unit, and of each `State` of the categorical ones."""
    column: dict[Any, Array] = dict(zip(model.labels, states.T, strict=True))
    for label, unit in model.units.items():
        called: Any = unit.names or range(unit.states or 0)
        for number, state in enumerate(called):
            column[State(label, state)] = column[label] == number
    return column


def _product(scope: Scope, column: Mapping[Any, Array]) -> Any:
    return math.prod(column[member] for member in scope)


def _entries(scope: Scope, column: Mapping[Any, Array]) -> tuple[Array, ...]:
    return tuple(np.maximum(column[label], 0).astype(int) for label in scope)


@dataclass(frozen=True)
class Enumeration:
    """Every discrete state that agrees with the evidence, and its weight."""

    model: Model
    #: (states, units). A free Gaussian holds its mean in that state.
    states: Array
    log_weights: Array
    #: The free Gaussians' labels, and their (states, g, g) covariance in each state.
    gaussians: list[Label]
    covariances: Array

    @cached_property
    def _column(self) -> dict[Any, Array]:
        return _columns(self.model, self.states)

    @property
    def log_partition(self) -> float:
        return float(np.logaddexp.reduce(self.log_weights))

    @property
    def probabilities(self) -> Array:
        return np.exp(self.log_weights - self.log_partition)

    def marginals(self) -> dict[Label, Array]:
        """State probabilities, or a Gaussian's (mean, variance)."""
        found = {}
        for (label, unit), values in zip(self.model.units.items(), self.states.T, strict=True):
            if not unit.n_states:
                mean = self._expect((label,))
                found[label] = np.array([mean, self._expect((label, label)) - mean**2])
            else:
                found[label] = np.array(
                    [self.probabilities @ (values == v) for v in values_of(unit)]
                )
        return found

    def moments(self) -> Array:
        """The expected statistics, laid out as `parameters.parameters`."""
        model = self.model
        column = self._column
        found = [self._expect(scope) for scope in model.terms() if scope]
        for scope, table in model.tables.items():
            probability = np.zeros(table.shape)
            np.add.at(probability, _entries(scope, column), self.probabilities)
            found.extend(probability.flat)
        found.extend(self._expect((model.labels[i],) * 2) for i in model.units.gaussians)
        return np.array(found)

    def _expect(self, scope: Scope) -> float:
        column = self._column
        values = _product(scope, column)
        pair = [self.gaussians.index(m) for m in scope if m in self.gaussians]
        if len(pair) == 2:
            others = tuple(member for member in scope if member not in self.gaussians)
            values = values + _product(others, column) * self.covariances[:, pair[0], pair[1]]
        return float(self.probabilities @ values)


def enumerate_states(
    model: Model, evidence: Mapping[Label, float] | None = None, temperature: float = 1.0
) -> Enumeration:
    evidence = evidence or {}
    choices = [
        [evidence[label]] if label in evidence else values_of(unit) or [0.0]
        for label, unit in model.units.items()
    ]
    if (count := math.prod(map(len, choices))) > MAX_STATES:
        raise BudgetError(f"brute force is limited to {MAX_STATES:,} states, not {count:,}")
    states = np.array(list(itertools.product(*choices)), float).reshape(count, len(choices))
    gaussians = [
        label for label, unit in model.units.items() if not unit.n_states and label not in evidence
    ]

    # With the free Gaussians y at 0 in `states`, -E = log_weight + field.y - y.precision.y / 2.
    log_weight = -energy(model, states)
    column = _columns(model, states)
    field = np.zeros((count, len(gaussians)))
    precision = np.tile(np.diag([model.units[g].sigma ** -2 for g in gaussians]), (count, 1, 1))
    for scope, weight in model.terms().items():
        inside = [gaussians.index(member) for member in scope if member in gaussians]
        strength = weight * _product(tuple(m for m in scope if m not in gaussians), column)
        if len(inside) == 1:
            field[:, inside[0]] += strength
        elif len(inside) == 2:
            precision[:, inside[0], inside[1]] -= strength
            precision[:, inside[1], inside[0]] -= strength

    covariances = np.linalg.inv(precision) * temperature
    means = np.einsum("sij,sj->si", covariances, field) / temperature
    states[:, [model.labels.index(label) for label in gaussians]] = means
    log_weights = (log_weight + (field * means).sum(axis=1) / 2) / temperature
    log_weights += np.linalg.slogdet(2 * np.pi * covariances)[1] / 2
    return Enumeration(model, states, log_weights, gaussians, covariances)
