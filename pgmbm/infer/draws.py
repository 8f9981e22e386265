"""Draws from chains in equilibrium: plain Gibbs sampling, or parallel tempering."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.backends.interface import kernel_weights
from pgmbm.infer.diagnostics import mixing
from pgmbm.infer.query import Query
from pgmbm.infer.runtime import bursts
from pgmbm.infer.sampler import Sampler, no_allowed_state
from pgmbm.infer.tempering import Tempering, first_betas
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.unit_types import Kind

BURN_IN = 1000
_FIRST_RUNGS = 16


@dataclass(frozen=True)
class Draws:
    #: (draws, rows, chains, slots)
    slots: Array
    method: str
    diagnostics: dict[str, float]
    complaints: tuple[str, ...]


def sampler_for(query: Query, clamped: Array, chains: int, sweeps: int) -> Sampler:
    rungs = _FIRST_RUNGS if query.method == "tempering" else 1
    burn_in = BURN_IN if query.effort.burn_in is None else query.effort.burn_in
    return Sampler(query, clamped, chains * rungs, burn_in + sweeps)


def draw(
    sampler: Sampler,
    rows: Array,
    each: int,
    count: int,
    thin: int,
    *,
    burn_in: int = BURN_IN,
    initial: Any = None,
) -> Draws:
    """`count` draws from `each` chains for every row. The query may overrule `burn_in`."""
    query, units = sampler.query, sampler.units
    burn_in = burn_in if query.effort.burn_in is None else query.effort.burn_in
    run, method = (_tempering, "tempering") if query.method == "tempering" else (_gibbs, "gibbs")
    slots, diagnostics = run(sampler, rows, each, count, thin, burn_in, initial)
    slots = slots.reshape(count, len(rows), each, units.n_slots)

    free = units.slots(sampler.plan.free)
    series = slots[..., free].transpose(0, 2, 1, 3).reshape(count, each, -1)
    is_discrete = np.tile(units.kind[units.slot_unit[free]] != Kind.GAUSSIAN, len(rows))
    r_hat, ess, complaint = mixing(series, is_discrete)
    complaints = []
    if complaint:
        other = "" if method == "tempering" else ", or method 'tempering'"
        complaints.append(f"{complaint}; try more sweeps, burn_in or thin{other}")
    if diagnostics.get("swap_rate", 1) < 0.02:
        complaints.append("some temperatures hardly swap, so the chains may be stuck")
    return Draws(slots, method, {"r_hat": r_hat, "ess": ess, **diagnostics}, tuple(complaints))


def _begin(sampler: Sampler, rows: Array, each: int, rungs: int, initial: Any) -> Any:
    chains = sampler.chains_from(sampler.neutral_start, rows, each * rungs)
    if initial is not None:
        states, _ = full_states(sampler.units, initial)
        if len(states) not in (1, each):
            raise InvalidValueError(f"{len(states)} initial states were given for {each} chains")
        free = np.sort(sampler.plan.free)
        pick = np.arange(len(rows) * each).repeat(rungs) % len(states)
        sampler.kernels.write(chains, free, states[:, free], pick)
    return chains


def _gibbs(
    sampler: Sampler, rows: Array, each: int, count: int, thin: int, burn_in: int, initial: Any
) -> tuple[Array, dict[str, float]]:
    """Unless states are given, the first half of the burn-in cools the chains."""
    kernels, total = sampler.kernels, len(rows) * each
    chains = _begin(sampler, rows, each, 1, initial)
    cooling = burn_in // 2 if initial is None else 0
    sampler.cool(chains, total, cooling)
    sampler.sweep(chains, total, sampler.weights, np.ones(burn_in - cooling))
    _replace_forbidden(sampler, chains, len(rows), each)
    parts = [
        kernels.trace(chains, sampler.weights, some.stop - some.start, thin)
        for some in bursts(kernels, total, count, thin)
    ]
    return np.concatenate(parts), {}


def _replace_forbidden(sampler: Sampler, chains: Any, n_rows: int, each: int) -> None:
    """Restart chains that break a hard constraint from others of their row that do not."""
    is_allowed = sampler.are_allowed(chains, n_rows * each).reshape(n_rows, each)
    if is_allowed.all():
        return
    if not is_allowed.any(axis=1).all():
        raise no_allowed_state()
    allowed_first = np.argsort(~is_allowed, axis=1, kind="stable")
    turn = np.arange(each) % is_allowed.sum(axis=1, keepdims=True)
    pick = np.take_along_axis(allowed_first, turn, axis=1) + each * np.arange(n_rows)[:, None]
    sampler.kernels.write(
        chains, np.arange(len(sampler.units)), sampler.states(chains), pick.ravel()
    )


def _tempering(
    sampler: Sampler, rows: Array, each: int, count: int, thin: int, burn_in: int, initial: Any
) -> tuple[Array, dict[str, float]]:
    """The burn-in tunes the ladder in rounds that double in length; then it is held fixed."""
    query, kernels = sampler.query, sampler.kernels
    # No gain elsewhere can pay this penalty, so the coldest rung keeps the hard constraints.
    weights = kernel_weights(query.parameters, 40 + 2 * sampler.sizes.sum())
    chains = _begin(sampler, rows, each, _FIRST_RUNGS, initial)
    betas = first_betas(query.model, _FIRST_RUNGS)
    tempering = Tempering(kernels, chains, betas, len(rows) * each, query.rng)
    for share in (128, 128, 64, 32, 16, 8, 4):
        if burn_in >= share:
            tempering.advance(weights, burn_in // share)
            tempering = tempering.resized()
    tempering.advance(weights, burn_in // 2)
    records = np.empty((count, len(rows) * each, sampler.units.n_slots), np.float32)
    for record in records:
        tempering.advance(weights, thin)
        if not sampler.are_allowed(tempering.chains, tempering.lanes.size)[tempering.coldest].all():
            raise no_allowed_state()
        record[:] = kernels.read(tempering.chains)[tempering.coldest]
    swap_rate = 1 - float(tempering.rejection_rates.max())
    return records, {"rungs": len(tempering.betas), "swap_rate": swap_rate}
