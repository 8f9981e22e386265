"""Tied weights: numbers that are functions of a few symbols, which training learns in their place.

A tied weight is a constant plus multiples of *terms*, which are expressions in the symbols. The
model holds its value as it does any other, so only training and files know of ties.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.parameters import parameters, with_parameters

if TYPE_CHECKING:
    from pgmbm.ir.model import Model

#: The key of the offset.
_OFFSET = 0
#: Symbols start near the one of these that makes the weights smallest, as in J, log(J) and 1 / T.
_STARTS = (0.05, 1.0, 10.0)


@dataclass(frozen=True, eq=False)
class Ties:
    names: tuple[str, ...]
    values: Array
    #: None if the terms are the symbols themselves.
    terms: tuple[Any, ...] | None
    #: An entry for each term of each tied weight: the weight's `keys` and value, the term's
    #: number, and its coefficient.
    key: Array
    weight: Array
    term: Array
    coefficient: Array

    @property
    def n_terms(self) -> int:
        return len(self.names if self.terms is None else self.terms)

    def terms_at(self, values: Array) -> Array:
        return values if self.terms is None else np.array(self._functions[0](values), float)

    def chained(self, values: Array, by_term: Array) -> Array:
        """From a gradient by the terms to that by the symbols."""
        if self.terms is None:
            return by_term
        return by_term @ np.array(self._functions[1](values), float)

    @cached_property
    def _functions(self) -> list[Callable[[Array], Any]]:
        import sympy

        number = {name: i for i, name in enumerate(self.names)}
        real = [sympy.Dummy(real=True) for _ in self.names]
        terms = [
            term.xreplace({s: real[number[s.name]] for s in term.free_symbols})
            for term in self.terms or ()
        ]
        jacobian = [[term.diff(symbol) for symbol in real] for term in terms]
        return [sympy.lambdify([real], each, "numpy") for each in (terms, jacobian)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the functions, which cannot be pickled."""
        entries = self.key, self.weight, self.term, self.coefficient
        return Ties, (self.names, self.values, self.terms, *entries)


def keys(model: Model) -> Array:
    """A hash of the factor behind each weight. Unlike its position, it outlasts other factors."""
    found = [np.empty(0, np.uint64)]
    for number, group in enumerate(model.factor_groups):
        key = np.full(len(group), 1 + (number >= len(model.products)), np.uint64)
        for column in group.index.T:
            key = _mixed(key) + column.astype(np.uint64)
        entries = np.arange(np.prod(group.weights.shape[1:], dtype=int), dtype=np.uint64)
        found.append(_mixed(_mixed(key)[:, None] + entries).ravel())
    return np.concatenate(found)


def _mixed(key: Array) -> Array:
    """The finaliser of SplitMix64."""
    key = (key ^ key >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ key >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return key ^ key >> np.uint64(31)


def positions(model: Model, ties: Ties) -> Array:
    """Each entry's place among the parameters, or -1 for the offset or a factor that is gone."""
    own = keys(model)
    if not len(own):
        return np.full(len(ties.key), -1)
    order = np.argsort(own)
    found = order[np.searchsorted(own, ties.key, sorter=order).clip(max=len(own) - 1)]
    return np.where(own[found] == ties.key, found, -1)


def current(model: Model) -> Ties | None:
    """The model's ties, unless its tied weights have since been changed one by one."""
    if (ties := model.notes.ties) is None or model.symbols:
        return None
    at = positions(model, ties)
    is_kept = np.array_equal(parameters(model)[at[at >= 0]], ties.weight[at >= 0])
    return ties if is_kept and (at >= 0).any() else None


def tied_positions(model: Model) -> Array:
    ties = model.notes.ties
    return np.empty(0, int) if ties is None else (at := positions(model, ties))[at >= 0]


def with_values(model: Model, values: Array) -> Model:
    """For a model whose parameters are already those at these values of its symbols."""
    ties = model.notes.ties
    assert ties is not None
    at, change = positions(model, ties), ties.terms_at(values) - ties.terms_at(ties.values)
    offset = model.offset + (ties.key == _OFFSET) @ (ties.coefficient * change[ties.term])
    ties = replace(ties, values=values, weight=parameters(model)[at])
    return replace(model, offset=float(offset), notes=replace(model.notes, ties=ties))


def ready_to_learn(model: Model) -> Model:
    """With first values for any symbols, and no ties that have ceased to hold."""
    if model.notes.ties is not None and current(model) is None:
        warn("the tied weights were changed after they were tied, so each now learns on its own")
        model = replace(model, notes=replace(model.notes, ties=None))
    return _bound(model) if model.symbols else model


def _bound(model: Model) -> Model:
    import sympy

    names, groups = tuple(model.symbols), model.factor_groups
    if any(g.frozen.any() and _has_symbols(g.weights[g.frozen]) for g in groups):
        raise InvalidValueError("a frozen weight holds a symbol; substitute it, or unfreeze it")
    if getattr(model.notes.decimated_at, "free_symbols", None):
        raise InvalidValueError("the temperature of a decimation cannot be learnt; substitute it")
    weights = [*np.concatenate([g.weights.ravel() for g in groups]).tolist(), model.offset]
    constants, entries, numbers = np.zeros(len(weights)), [], dict[Any, int]()
    for position, weight in enumerate(weights):
        for term, coefficient in sympy.sympify(weight).as_coefficients_dict().items():
            if term.free_symbols:
                entries.append((position, numbers.setdefault(term, len(numbers)), coefficient))
            else:
                constants[position] += float(coefficient * term)
    at, term, coefficient = (np.array(column) for column in zip(*entries, strict=True))
    terms: tuple[Any, ...] | None = tuple(numbers)
    if all(each.is_Symbol for each in numbers):
        number = {name: i for i, name in enumerate(names)}
        terms, term = None, np.array([number[each.name] for each in numbers])[term]
    key, coefficient = np.append(keys(model), np.uint64(_OFFSET))[at], coefficient.astype(float)
    ties = Ties(names, np.empty(0), terms, key, np.empty(0), term, coefficient)

    def sums(values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.bincount(at, coefficient * ties.terms_at(values)[term], len(weights))

    # Unequal values keep hidden units apart. They never vary, so that a run can be resumed.
    spread = np.random.default_rng(0).uniform(0.5, 1, len(names))
    sizes = [np.nan_to_num(np.abs(sums(start * spread)).max(), nan=np.inf) for start in _STARTS]
    values = _STARTS[np.argmin(sizes)] * spread
    if not np.isfinite(found := sums(values)).all():
        raise InvalidValueError(f"no first values of {', '.join(names)} make the weights finite")
    found += constants
    squares = -0.5 / model.units.sigma[model.units.gaussians] ** 2
    notes = replace(model.notes, ties=replace(ties, values=values, weight=found[at]))
    numeric = with_parameters(model, np.append(found[:-1], squares))
    return replace(numeric, offset=float(found[-1]), notes=notes)


def _has_symbols(weights: Array) -> bool:
    return any(getattr(weight, "free_symbols", None) for weight in weights.flat)
