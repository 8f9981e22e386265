"""Summing or maximising out discrete units whose weights are sympy expressions.

The transforms are linear, so each logarithm passes through them as a placeholder. A weight then
reads sum_k c_k log(a_k), which is gathered into one c log(prod_k a_k^(c_k / c)).
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.expressions import exact
from pgmbm.ir.factors import Factors, table_products
from pgmbm.passes.decimation.discrete import require_allowed, star_tables
from pgmbm.passes.decimation.reduction import Reduction

#: One part of an expression counts as this many table entries, for the time that sympy takes.
ENTRIES_PER_PART = 128


def remove_round(
    reduction: Reduction, batches: list[Array], temperature: Any, table_order: float, budget: int
) -> None:
    """Remove the centres of these stars. Results up to `table_order` stay tables."""
    units = reduction.units
    removed = reduction.remove(np.concatenate([stars[:, 0] for stars in batches]))
    products, tables = ([g.with_weights(_each(exact, g.weights)) for g in part] for part in removed)
    parts = np.zeros(len(units))
    for group in products:
        np.add.at(parts, units.slot_unit[group.index], _sizes(group)[:, None])
    for group in tables:
        np.add.at(parts, group.index, _sizes(group)[:, None])
    _check_budget(reduction, batches, parts, budget)
    for stars in batches:
        log_weights = star_tables(units, stars, products, tables, object)
        for star, table in zip(stars[:, None], log_weights, strict=True):
            _remove_star(reduction, star, _each(exact, table), exact(temperature), table_order)


def _remove_star(
    reduction: Reduction, star: Array, log_weights: Array, temperature: Any, table_order: float
) -> None:
    units, logs = reduction.units, _Logarithms(temperature)
    is_spin = units.is_spin[star[0, 0]]
    columns = log_weights.reshape(len(log_weights), -1).T
    reduced = np.array([logs.sum_over(column, is_spin) for column in columns], object)
    is_allowed = np.array([not entry.is_Number or entry.is_finite for entry in reduced])
    require_allowed(units, star, np.array([is_allowed.any()]))
    left = Factors(star[:, 1:], reduced.reshape(1, *log_weights.shape[1:]), np.zeros(1, bool))
    if left.order <= table_order or not is_allowed.all():
        reduction.add(tables=[left.with_weights(_each(logs.gather, left.weights))])
        return
    groups = [g.with_weights(_each(logs.gather, g.weights)) for g in table_products(units, left)]
    reduction.add(products=[group.take(group.weights != 0) for group in groups])


class _Logarithms:
    """Placeholders for T log(argument). A temperature of 0 stands for maximising."""

    def __init__(self, temperature: Any) -> None:
        self.temperature = temperature
        self.placeholders: dict[Any, Any] = {}
        self.arguments: dict[Any, Any] = {}

    def sum_over(self, log_weights: Iterable[Any], is_spin: bool) -> Any:
        """T log sum exp(log_weight / T)."""
        import sympy

        allowed = [
            log_weight for log_weight in log_weights if not log_weight.has(sympy.oo, -sympy.oo)
        ]
        if len(allowed) < 2:
            return allowed[0] if allowed else -sympy.oo
        if self.temperature == 0:
            is_number = all(log_weight.is_number for log_weight in allowed)
            return sympy.Max(*allowed, evaluate=is_number)
        if is_spin:
            down, up = allowed
            field = (up - down) / 2
            field = -field if field.could_extract_minus_sign() else field
            cosh = _call(sympy.cosh, field / self.temperature)
            return (up + down) / 2 + self._log(sympy.Integer(2)) + self._log(cosh)
        terms = [
            _call(sympy.exp, (log_weight - allowed[0]) / self.temperature) for log_weight in allowed
        ]
        return allowed[0] + self._log(sympy.Add(*terms))

    def _log(self, argument: Any) -> Any:
        import sympy

        if argument not in self.placeholders:
            self.placeholders[argument] = sympy.Dummy()
            self.arguments[self.placeholders[argument]] = argument
        return self.placeholders[argument]

    def gather(self, weight: Any) -> Any:
        """Replace the placeholders with a single logarithm."""
        import sympy

        rest, powers = [], {}
        for term in sympy.Add.make_args(weight):
            coefficient, factor = term.as_coeff_Mul()
            if factor in self.arguments:
                powers[self.arguments[factor]] = coefficient
            else:
                rest.append(term)
        if not powers:
            return weight
        common = sympy.Rational(1, math.lcm(*(power.q for power in powers.values())))
        common *= math.gcd(*(power.p for power in powers.values()))
        ratio = sympy.Mul(*(base ** (power / common) for base, power in powers.items()))
        return sympy.Add(*rest, common * self.temperature * _call(sympy.log, ratio))


def _call(function: Any, argument: Any) -> Any:
    """Apply a function, unevaluated for symbols: sympy would search long and simplify nothing."""
    return function(argument, evaluate=bool(argument.is_number))


def _each(function: Any, weights: Array) -> Array:
    found = [function(weight) for weight in weights.ravel().tolist()]
    return np.array(found, object).reshape(weights.shape)


def _sizes(group: Factors) -> Array:
    """The parts of each factor's longest expression, written out."""
    known: dict[Any, int] = {}

    def size(expression: Any) -> int:
        if expression not in known:
            known[expression] = 1 + sum(map(size, expression.args))
        return known[expression]

    return _each(size, group.weights).reshape(len(group), -1).max(axis=1).astype(float)


def _check_budget(reduction: Reduction, batches: list[Array], parts: Array, budget: int) -> None:
    """Each of a star's N weights can hold N logarithms, each with all of the centre's weights."""
    units, total = reduction.units, 0.0
    for stars in batches:
        n_states = units.n_states[stars[0]].astype(float)
        sizes = n_states[1:].prod() ** 2 * (n_states[0] - 1) * parts[stars[:, 0]]
        total += sizes.sum()
        if total * ENTRIES_PER_PART > budget:
            raise BudgetError(
                f"removing {units.label(stars[sizes.argmax(), 0])!r}, which by then has "
                f"{len(n_states) - 1} neighbours, takes closed forms of up to {total:.3g} parts, "
                f"over the {budget // ENTRIES_PER_PART:,} that max_entries={budget:,} allows; "
                f"substitute numbers first, remove fewer units, or raise max_entries"
            )
