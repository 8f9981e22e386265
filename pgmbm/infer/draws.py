"""Draws from chains in equilibrium: plain Gibbs sampling, or parallel tempering."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.backends.interface import FORBIDDEN, kernel_weights
from pgmbm.infer.diagnostics import mixing
from pgmbm.infer.pieces import bursts
from pgmbm.infer.query import Query
from pgmbm.infer.sampler import Sampler, always_given, neutral_start, no_allowed_state
from pgmbm.infer.tempering import Tempering, first_betas
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import full_states
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.rows import Rows, require_room

BURN_IN = 1000
_FIRST_RUNGS = 16
# With fewer chains than this, all may well have frozen in the same one of two states.
_TELLING_CHAINS, _FROZEN_DRAWS = 8, 1000
_MAX_WEIGHT, _MAX_SIGMA = 1e30, 1e15
#: Past this many values, mixing is judged on an even sample of the slots, and no fewer than these.
_WATCHED_VALUES, _WATCHED_SLOTS = 2**25, 4096


@dataclass(frozen=True)
class Draws:
    #: (draws, rows, chains, slots)
    slots: Array
    method: str
    diagnostics: dict[str, float]
    complaints: tuple[str, ...]


class _Record:
    """The last `kept` of `count` draws whole, and the `watched` slots of them all."""

    def __init__(self, sampler: Sampler, chains: int, count: int, kept: int) -> None:
        free = sampler.units.slots(sampler.plan.free)
        step = min(-(-count * chains * len(free) // _WATCHED_VALUES), len(free) // _WATCHED_SLOTS)
        self.count, self.watched = count, free[:: max(1, step)]
        self.whole: list[Array] = []
        self.series: list[Array] = []
        self._to_skip = count - kept

    def add(self, draws: Array) -> None:
        """(draws, chains, slots)"""
        self.series.append(draws[..., self.watched])
        if self._to_skip < len(draws):
            self.whole.append(draws[max(0, self._to_skip) :])
        self._to_skip -= len(draws)


def sampler_for(
    query: Query, clamped: Array, chains: int, sweeps: int, rows: Rows | None = None
) -> Sampler:
    _require_within_float32(query, clamped if rows is None else always_given(clamped, rows))
    rungs = _FIRST_RUNGS if query.method == "tempering" else 1
    burn_in = BURN_IN if query.effort.burn_in is None else query.effort.burn_in
    return Sampler(query, clamped, chains * rungs, burn_in + sweeps, rows=rows)


def _require_within_float32(query: Query, clamped: Array) -> None:
    units = query.model.units
    free = np.setdiff1d(units.gaussians, clamped)
    if len(faulty := free[np.abs(np.log(units.sigma[free])) > np.log(_MAX_SIGMA)]):
        raise InvalidValueError(
            f"at this temperature {units.label(faulty[0])!r} has a sigma of "
            f"{units.sigma[faulty[0]]:.3g}, but chains need {1 / _MAX_SIGMA:g} to {_MAX_SIGMA:g}; "
            f"rescale the unit, or use an exact method"
        )
    is_finite = query.parameters > -np.inf
    limit = _MAX_WEIGHT if is_finite.all() else FORBIDDEN / 1000
    if (largest := np.abs(query.parameters[is_finite]).max(initial=0)) > limit:
        raise InvalidValueError(
            f"at this temperature a weight is {largest:.3g}, but chains need at most {limit:g}; "
            f"raise the temperature, or use anneal or an exact method"
        )


def draw(
    sampler: Sampler,
    rows: Array,
    each: int,
    count: int,
    thin: int,
    *,
    burn_in: int = BURN_IN,
    initial: Any = None,
    kept: int | None = None,
) -> Draws:
    """`count` draws from `each` chains for every row. The query may overrule `burn_in`.

    With `kept`, only that many of the last are returned, and the others serve the diagnostics.
    """
    query, units, kept = sampler.query, sampler.units, kept or count
    shape = kept, len(rows) * each, units.n_slots
    require_room("sampling", shape, 12, "ask for fewer chains or draws")
    record = _Record(sampler, len(rows) * each, count, kept)
    burn_in = burn_in if query.effort.burn_in is None else query.effort.burn_in
    run, method = (_tempering, "tempering") if query.method == "tempering" else (_gibbs, "gibbs")
    diagnostics = run(sampler, rows, each, record, thin, burn_in, initial)
    slots = np.concatenate(record.whole).reshape(kept, len(rows), each, units.n_slots)

    watched = record.watched
    series: Array = np.concatenate(record.series).reshape(count, len(rows), each, len(watched))
    del record
    series = series.swapaxes(1, 2).reshape(count, each, -1)
    is_discrete = np.tile(~units.is_real[units.slot_unit[watched]], len(rows))
    r_hat, ess, complaint = mixing(series, is_discrete)
    complaints = []
    if complaint:
        other = "" if method == "tempering" else ", or method 'tempering'"
        complaints.append(f"{complaint}; try longer chains, more burn_in or thin{other}")
    if diagnostics.get("swap_rate", 1) < 0.02:
        complaints.append("some temperatures hardly swap, so the chains may be stuck")
    elif not complaint and method == "gibbs" and each < _TELLING_CHAINS and _is_frozen(series):
        complaints.append(
            f"no unit ever changed, and {each} chains are too few to show whether other states "
            f"matter; try more chains, or method 'tempering'"
        )
    if (share := diagnostics.get("allowed_share", 1)) < 0.5:
        complaints.append(
            f"only {share:.0%} of the chains found a state that the hard constraints allow, and "
            f"the others are copies of those, so errors may be too small; try more burn_in"
        )
    complaints += _unresolved_gaussians(sampler, slots[-1])
    return Draws(slots, method, {"r_hat": r_hat, "ess": ess, **diagnostics}, tuple(complaints))


def _is_frozen(series: Array) -> bool:
    return len(series) >= _FROZEN_DRAWS and series.size > 0 and (series == series[0]).all()


def _unresolved_gaussians(sampler: Sampler, slots: Array) -> list[str]:
    """A complaint about the first Gaussian whose noise is lost in the rounding of its value."""
    units = sampler.units
    free = units.gaussians[np.isin(units.gaussians, sampler.plan.free)]
    sizes = np.abs(slots[..., units.first_slot[free]]).max(axis=(0, 1))
    return [
        f"{units.label(free[i])!r} is near {sizes[i]:.3g}, where the chains' float32 cannot "
        f"resolve its sigma of {units.sigma[free[i]]:.3g}; centre that unit"
        for i in np.flatnonzero(np.spacing(sizes) > units.sigma[free] / 4)[:1]
    ]


def _begin(sampler: Sampler, rows: Array, each: int, rungs: int, initial: Any) -> Any:
    shape = len(rows) * each * rungs, sampler.units.n_slots
    require_room("sampling", shape, 8, "ask for fewer chains")
    chains = sampler.chains_from(neutral_start(sampler.units), rows, each * rungs)
    if initial is not None:
        states, _ = full_states(sampler.units, initial)
        if len(states) not in (1, each):
            raise InvalidValueError(f"{len(states)} initial states were given for {each} chains")
        free = np.sort(sampler.plan.free)
        pick = np.arange(len(rows) * each).repeat(rungs) % len(states)
        sampler.kernels.write(chains, free, states[:, free], pick)
    return chains


def burnt_in(
    sampler: Sampler, rows: Array, each: int, burn_in: int, initial: Any = None
) -> tuple[Any, dict[str, float]]:
    """Gibbs chains, and diagnostics. Unless states are given, the first half cools the chains."""
    chains, total = _begin(sampler, rows, each, 1, initial), len(rows) * each
    cooling = burn_in // 2 if initial is None else 0
    sampler.cool(chains, total, cooling)
    # Copies of a chain are given the last quarter to part ways.
    sampler.sweep(chains, total, sampler.weights, np.ones(burn_in - cooling - burn_in // 4))
    diagnostics = _replace_forbidden(sampler, chains, (len(rows), each, 1))
    sampler.sweep(chains, total, sampler.weights, np.ones(burn_in // 4))
    return chains, diagnostics


def _gibbs(
    sampler: Sampler, rows: Array, each: int, record: _Record, thin: int, burn_in: int, initial: Any
) -> dict[str, float]:
    chains, diagnostics = burnt_in(sampler, rows, each, burn_in, initial)
    for some in bursts(sampler.kernels, len(rows) * each, record.count, thin):
        record.add(sampler.kernels.trace(chains, sampler.weights, some.stop - some.start, thin))
    return diagnostics


def _replace_forbidden(
    sampler: Sampler, chains: Any, shape: tuple[int, int, int]
) -> dict[str, float]:
    """Restart chains that break a hard constraint from others of their ladder, or else row.

    `shape` is (rows, ladders, rungs). Gives the share of ladders that had an allowed state.
    """
    is_allowed = sampler.are_allowed(chains, math.prod(shape)).reshape(shape)
    if is_allowed.all():
        return {}
    has_allowed = np.asarray(is_allowed.any(axis=2))
    if not has_allowed.any(axis=1).all():
        raise no_allowed_state()
    pick = np.arange(is_allowed.size).reshape(shape)
    pick = np.take_along_axis(pick, _donors(is_allowed), axis=2)
    pick = np.take_along_axis(pick, _donors(has_allowed)[..., None], axis=1)
    everyone = np.arange(len(sampler.units))
    sampler.kernels.write(chains, everyone, sampler.states(chains), pick.ravel())
    return {"allowed_share": float(has_allowed.mean())}


def _donors(is_allowed: Array) -> Array:
    """Along the last axis: each allowed place itself, and for the others those in turn."""
    places = np.arange(is_allowed.shape[-1])
    allowed_first = np.argsort(~is_allowed, axis=-1, kind="stable")
    turn = places % np.maximum(1, is_allowed.sum(axis=-1, keepdims=True))
    return np.where(is_allowed, places, np.take_along_axis(allowed_first, turn, axis=-1))


def _tempering(
    sampler: Sampler, rows: Array, each: int, record: _Record, thin: int, burn_in: int, initial: Any
) -> dict[str, float]:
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
    tempering.advance(weights, burn_in // 4)
    shape = (len(rows), each, len(tempering.betas))
    diagnostics = _replace_forbidden(sampler, tempering.chains, shape)
    tempering.advance(weights, burn_in // 4)
    n_mended = 0
    for _ in range(record.count):
        tempering.advance(weights, thin)
        is_allowed = sampler.are_allowed(tempering.chains, tempering.lanes.size)
        if not is_allowed[tempering.coldest].all():
            # Only a ladder too coarse to be in equilibrium hands a forbidden state down.
            _replace_forbidden(sampler, tempering.chains, shape)
            n_mended += 1
        record.add(kernels.read(tempering.chains)[None, tempering.coldest].astype(np.float32))
    swap_rate = 0.0 if n_mended else 1 - float(tempering.rejection_rates.max())
    return {"rungs": len(tempering.betas), "swap_rate": swap_rate, **diagnostics}
