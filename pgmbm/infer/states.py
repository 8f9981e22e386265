"""Whole states: samples, the traces of chains, and the most probable state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pgmbm.infer import constrained, exact
from pgmbm.infer.mcmc import Draws, draw, markov_chain, sampler_for
from pgmbm.infer.minimisation import pose
from pgmbm.infer.query import Query, given
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.data import full_states, user_states
from pgmbm.ir.errors import warn
from pgmbm.ir.isolated import isolated
from pgmbm.ir.rows import require_room
from pgmbm.ir.units import Units

_TRACE_CHAINS = 32


@dataclass(frozen=True)
class Trace:
    """The draws of chains, in the order made.

    Attributes
    ----------
    states
        (draws, chains, units), with units in the order of the model's labels.
    r_hat, ess
        The worst split R-hat and effective sample size over the free units.
    method, diagnostics, warnings
        As in `Estimate`.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> trace = program.trace(50, chains=8, burn_in=10, rng=0)
    >>> trace.states.shape, trace.r_hat < 1.1
    ((50, 8, 2), True)
    """

    states: Array
    method: str
    diagnostics: Mapping[str, float]
    warnings: tuple[str, ...]
    _units: Units = field(repr=False)

    def to_frame(self) -> Any:
        """The `states` as a pandas DataFrame, indexed by draw and chain, with a column a unit."""
        import pandas as pd

        *shape, n_units = self.states.shape
        index = pd.MultiIndex.from_product(list(map(range, shape)), names=["draw", "chain"])
        columns = pd.Index(list(self._units.labels), tupleize_cols=False)
        return pd.DataFrame(self.states.reshape(len(index), n_units), index, columns)

    @property
    def r_hat(self) -> float:
        return self.diagnostics["r_hat"]

    @property
    def ess(self) -> float:
        return self.diagnostics["ess"]


class Minimum(NamedTuple):
    """A most probable (units,) `state`, in the order of the model's labels, and its `energy`.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> state, energy = program.map()
    >>> state.tolist(), float(energy)
    ([1, 1], -1.0)
    """

    state: Array
    energy: float


def trace(query: Query, count: int, evidence: Mapping[Any, Any] | None, initial: Any) -> Trace:
    units, method, chains = query.model.units, markov_chain(query), _TRACE_CHAINS
    method.refuse("sweeps", "target_error", on="draws")
    clamped, row = given(query.model, evidence)
    if initial is not None:
        initial = full_states(units, initial)[0]
        chains = len(initial) if len(initial) > 1 else chains
    chains, thin = method.chains or chains, method.thin or 1
    sampler = sampler_for(query, clamped, chains, whole("draws", count) * thin)
    draws = draw(sampler, row, chains, count, thin, initial=initial)
    states = _announced(units, draws, clamped, row).reshape(count, chains, len(units))
    return Trace(states, draws.method, draws.diagnostics, draws.warnings, units)


def sample(query: Query, count: int, evidence: Mapping[Any, Any] | None) -> Array:
    """(count, units) states."""
    units, count = query.model.units, whole("the number of samples", count, minimum=0)
    require_room("sample", (count, len(units)), 12, "ask for fewer samples at a time")
    clamped, row = given(query.model, evidence)
    if (alone := isolated(query.model)) is None:
        return _sample(query, count, clamped, row)
    core = _sample(replace(query, model=alone.core), count, *alone.core_evidence(clamped, row))
    states = alone.drawn_around(core, query.rng)
    states[:, clamped] = row[0]
    return states


def _sample(query: Query, count: int, clamped: Array, row: Array) -> Array:
    units = query.model.units
    found = query.exactly(exact.sample, clamped, row, count, query.rng)
    if found is not None:
        return user_states(units, found[0])
    if not count:
        return user_states(units, np.empty((0, len(units))))
    if (states := constrained.samples(query, clamped, row[0], count)) is not None:
        return user_states(units, states)
    return _announced(units, markov_chain(query).sample(query, clamped, row, count), clamped, row)


def _announced(units: Units, draws: Draws, clamped: Array, row: Array) -> Array:
    """The (draws, units) states, once their warnings are raised."""
    for warning in draws.warnings:
        warn(warning)
    slots = draws.slots.reshape(math.prod(draws.slots.shape[:-1]), units.n_slots)
    states = user_states(units, units.values_from_slots(slots))
    states[:, clamped] = row[0]  # chains hold only float32
    return states


def most_probable(query: Query, evidence: Mapping[Any, Any] | None, maximize: bool) -> Minimum:
    if maximize:
        problem = pose(query.model, evidence, maximize=True, reduce=False)
        found, _ = most_probable(replace(query, model=problem.model), None, False)
        (state,) = problem.lift(found[None], query.rng)
        return Minimum(state, query.model.energy(state))
    clamped, row = given(query.model, evidence)
    states = exact.most_probable(
        query.runtime.engine(query.model, clamped, 1), query.parameters, row
    )
    state = user_states(query.model.units, states)[0]
    return Minimum(state, query.model.energy(state))
