"""Jumps between modes, for the persistent chains of a model of two layers.

A jump is a Metropolis-Hastings step on the hidden layer, with the visible one summed out. Its
proposal is the mixture of the batch's posteriors p(h | x), so it reaches every cluster of the data
however high the barriers between them. The batch does not depend on the chains, so the step leaves
the model's distribution as it is.
"""

from typing import Any

import numpy as np

from pgmbm import backends
from pgmbm.backends.blas_threads import blas_threads
from pgmbm.backends.interface import Kernels
from pgmbm.infer.sampler import neutral_start
from pgmbm.ir.arguments import Array
from pgmbm.lower.plan import Plan

#: With more hidden units than this, next to no proposal would be accepted.
MOST_HIDDEN = 64
#: Posteriors are mixed with this share of a uniform one, so that no state is out of reach.
_SMOOTHING = 0.03
_COMPONENTS = 512
_FROM_0_TO_1, _ONE = np.array([0.0, 1.0]), np.ones(1)


def can_jump(plan: Plan) -> bool:
    units = plan.layout.units
    is_two_layers = len(plan.colours) == 2 and np.array_equal(np.sort(plan.summed), units.hidden)
    is_small = len(units.hidden) <= MOST_HIDDEN and not units.is_real[units.hidden].any()
    return is_two_layers and is_small and not len(units.inputs)


class Jumps:
    def __init__(self, kernels: Kernels[Any], n_chains: int, rng: np.random.Generator) -> None:
        plan, units = kernels.plan, kernels.plan.layout.units
        self._kernels, self._rng, self._hidden = kernels, rng, units.hidden
        self._layer, self._slots = units.take(units.hidden), units.slots(units.hidden)
        self._batches = list(self._layer.batches(np.arange(len(self._layer))))
        # Kernels sum out their last colour, which here must be the visible one.
        turned = Plan(plan.layout, plan.colours[::-1])
        self._summing = backends.build(kernels.name, turned, kernels.threads)
        # Only the sums over these chains are used, so their random streams do not matter.
        self._both = self._summing.chains(2 * n_chains, np.random.default_rng(0))
        self._start = neutral_start(units)
        #: (hidden slots, rows): of the latest rows, the newest first.
        self._posteriors = np.empty((len(self._slots), 0), np.float32)

    def state(self) -> dict[str, Array]:
        return {"posteriors": self._posteriors}

    def restore(self, state: dict[str, Array]) -> None:
        self._posteriors = state.get("posteriors", self._posteriors)

    def jump(self, chains: Any, weights: Array, positive: Any, n_rows: int) -> None:
        """`chains` and the first `n_rows` of `positive` hold their hidden units' means."""
        read, rng = self._kernels.read, self._rng
        new = read(positive)[:n_rows, self._slots].T
        self._posteriors = np.hstack([new, self._posteriors])[:, :_COMPONENTS]
        means = self._posteriors.copy()
        fields, log_normalisers = np.empty_like(means), 0.0
        for kind, _, slots in self._batches:
            means[slots] += _SMOOTHING * (kind.mean(0 * means[slots, :1], _ONE) - means[slots])
            fields[slots] = kind.field_for(means[slots], _ONE)
            log_normalisers += kind.log_normaliser(fields[slots], _ONE).sum(axis=0)
        own = read(chains)[:, self._slots].T
        count = own.shape[1]
        both = np.hstack([own, means[:, rng.integers(means.shape[1], size=count)]])
        for kind, _, slots in self._batches:
            both[slots] = kind.draw_about(both[slots], _ONE, rng)
        states = np.ascontiguousarray(self._layer.values_from_slots(both.T), np.float32)
        self._summing.write(self._both, self._hidden, states, np.arange(2 * count))
        logs = self._summing.importance(self._both, weights, _FROM_0_TO_1, self._start)
        with blas_threads(1):
            proposal = both.T @ fields
        proposal -= log_normalisers
        proposal -= (top := proposal.max(axis=1))[:, None]
        # The floor keeps `exp` out of the slow subnormal range.
        np.exp(np.maximum(proposal, -60, out=proposal), out=proposal)
        logs = logs - top - np.log(proposal.sum(axis=1))
        is_accepted = logs[:count] - logs[count:] < rng.standard_exponential(count)
        self._kernels.write(chains, self._hidden, states, np.arange(count) + count * is_accepted)
