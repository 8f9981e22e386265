"""Whole states: samples, the traces of chains, and the most probable state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pgmbm.infer import constrained, exact
from pgmbm.infer.mcmc import draw, markov_chain, sampler_for
from pgmbm.infer.query import Query, given
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.data import full_states, user_states
from pgmbm.ir.errors import warn
from pgmbm.ir.rows import require_room

# Fewer draws from a chain would tell too little about its mixing.
_DIAGNOSTIC_DRAWS = 20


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


def trace(
    query: Query,
    count: int,
    evidence: Mapping[Any, Any] | None,
    initial: Any,
    chains: int = 32,
    thin: int = 1,
    kept: int | None = None,
) -> Trace:
    """The method's own `chains` and `thin` come first. `kept` is that of `draw`."""
    units, method = query.model.units, markov_chain(query)
    method.refuse("sweeps", "target_error", on="draws")
    clamped, row = given(query.model, evidence)
    if initial is not None:
        initial = full_states(units, initial)[0]
        chains = len(initial) if len(initial) > 1 else chains
    chains, thin = method.chains or chains, method.thin or thin
    sampler = sampler_for(query, clamped, chains, whole("draws", count) * thin)
    draws = draw(sampler, row, chains, count, thin, initial=initial, kept=kept)
    for warning in draws.warnings:
        warn(warning)
    kept = len(draws.slots)
    states = units.values_from_slots(draws.slots.reshape(kept * chains, units.n_slots))
    states = user_states(units, states).reshape(kept, chains, len(units))
    states[..., clamped] = row[0]  # chains hold only float32
    return Trace(states, draws.method, draws.diagnostics, draws.warnings)


def sample(query: Query, count: int, evidence: Mapping[Any, Any] | None) -> Array:
    """(count, units) states."""
    units, count = query.model.units, whole("the number of samples", count, minimum=0)
    require_room("sample", (count, len(units)), 12, "ask for fewer samples at a time")
    found = query.exactly(exact.sample, *given(query.model, evidence), count, query.rng)
    if found is not None:
        return user_states(units, found[0])
    if not count:
        return user_states(units, np.empty((0, len(units))))
    clamped, row = given(query.model, evidence)
    if (states := constrained.samples(query, clamped, row[0], count)) is not None:
        return user_states(units, states)
    method = markov_chain(query)
    chains = method.chains or int(np.clip(count, 16, method.most_chains))
    kept = -(-count // chains)
    made = trace(query, max(_DIAGNOSTIC_DRAWS, kept), evidence, None, chains, thin=10, kept=kept)
    in_line = made.states.reshape(kept * chains, len(units))
    return in_line[len(in_line) - count :]


def most_probable(query: Query, evidence: Mapping[Any, Any] | None) -> Minimum:
    clamped, row = given(query.model, evidence)
    states = exact.most_probable(
        query.runtime.engine(query.model, clamped, 1), query.parameters, row
    )
    state = user_states(query.model.units, states)[0]
    return Minimum(state, query.model.energy(state))
