"""Any dimod sampler, such as annealing hardware, as the source of free statistics in training."""

import math
from typing import Any

import numpy as np

from pgmbm.interop.dimod.conversions import require_two_states, states_of, to_bqm, to_polynomial
from pgmbm.ir.arguments import Array, positive
from pgmbm.ir.condition import at_temperature
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import products_at
from pgmbm.passes.basis import ToProducts, ToSpin

# The estimate of beta discounts the Fisher information of earlier steps by this factor a step.
_MEMORY = 0.8
_MAX_CHANGE = 16
_MAX_BETA = 1e6


class SamplerSource:
    """A `method` for `Program.fit` that takes the model's statistics from a dimod sampler.

    A sampler at inverse temperature beta follows the model if it is sent the model divided by beta.

    Parameters
    ----------
    sampler : dimod.Sampler or dimod.PolySampler
        Such as annealing hardware.
    beta : float, optional
        The sampler's inverse temperature. By default it starts at 1, and is estimated from each
        step's samples by maximum pseudo-likelihood (Besag 1975).
    **sample_kwargs
        Passed to the sampler at every step.

    Attributes
    ----------
    beta : float
        Its present value.

    Examples
    --------
    >>> import pgmbm
    >>> from pgmbm.interop.dimod import AnnealingSampler, SamplerSource
    >>> how = {"num_reads": 20, "num_sweeps": 5, "beta_range": (1, 1), "descend": False}
    >>> source = SamplerSource(AnnealingSampler("scipy"), beta=1.0, **how)
    >>> len(pgmbm.compile(pgmbm.rbm(2, 1, rng=0)).fit([[0, 1]], method=source, epochs=2, rng=0))
    2
    """

    def __init__(self, sampler: Any, *, beta: float | None = None, **sample_kwargs: Any) -> None:
        if not hasattr(sampler, "sample") and not hasattr(sampler, "sample_poly"):
            raise InvalidValueError(f"expected a dimod sampler, not {sampler!r}")
        if "seed" in sample_kwargs:
            raise InvalidValueError(
                "one seed would repeat the same noise at every step; give fit an rng instead"
            )
        self.sampler = sampler
        self.beta = 1.0 if beta is None else positive("beta", beta)
        self._is_estimated = beta is None
        self._information = 0.0
        self._keywords = sample_kwargs
        self._warned_of: set[str] = set()

    def __call__(self, model: Model, rng: np.random.Generator) -> tuple[Array, Array]:
        """(n, units) states of the model, and their (n,) sample weights, which sum to 1."""
        spins = _as_spins(model)
        excess = self._excess(spins)
        samples = self._sample(at_temperature(spins, self.beta * excess), rng)
        states = np.where(states_of(samples, model.labels) > 0, 1.0, -1.0)
        counts = samples.record.num_occurrences.astype(np.float64)
        if not counts.sum():
            raise InvalidValueError(f"{type(self.sampler).__name__} returned no samples")
        if self._is_estimated:
            self._estimate(_flip_costs(spins, states) / excess, counts)
        if excess > 1 and (excess := self._excess(spins)) > 1:
            self._warn_once(
                "range",
                f"at beta {self.beta:.3g} the model is {excess:.3g} times too strong for the "
                f"sampler's h_range or j_range, so it was scaled down and its samples are too hot; "
                f"give fit a smaller weight_bound and bias_bound",
            )
        is_bit = model.units.is_bit
        return np.where(is_bit, states > 0, states), counts / counts.sum()

    @property
    def _memory(self) -> Array:
        """What a checkpoint must hold for the estimate of beta to go on."""
        return np.array([self.beta, self._information])

    @_memory.setter
    def _memory(self, saved: Array) -> None:
        if self._is_estimated:
            self.beta, self._information = saved.tolist()

    def _excess(self, spins: Model) -> float:
        """How many times too strong the model is for the sampler at the present beta, or 1."""
        excess = 1.0
        for order, name in ((1, "h_range"), (2, "j_range")):
            if (limits := self.sampler.properties.get(name)) is not None:
                biases = -spins.factors(order)[1] / self.beta
                bounds = np.where(biases < 0, *limits)[biases != 0]
                if (bounds * biases[biases != 0] <= 0).any():
                    raise InvalidValueError(
                        f"the sampler's {name} is {limits}, but the model needs the other sign too"
                    )
                excess = max(excess, (biases[biases != 0] / bounds).max(initial=0))
        return excess * (1 + 1e-12) if excess > 1 else 1.0  # lest rounding pass a limit

    def _sample(self, spins: Model, rng: np.random.Generator) -> Any:
        # A sampler that rescaled each problem would have a different beta at every step.
        wanted = {"seed": int(rng.integers(2**31)), "auto_scale": False}
        keywords = {k: v for k, v in wanted.items() if k in self.sampler.parameters}
        keywords |= self._keywords
        order = max(spins.products, default=0)
        if order <= 2 and hasattr(self.sampler, "sample"):
            return self.sampler.sample(to_bqm(spins), **keywords)
        if not hasattr(self.sampler, "sample_poly"):
            raise InvalidValueError(
                f"the model has factors of order {order}, but {type(self.sampler).__name__} "
                f"takes only quadratic ones; use a sampler that has sample_poly"
            )
        return self.sampler.sample_poly(to_polynomial(spins), **keywords)

    def _estimate(self, costs: Array, counts: Array) -> None:
        """Scale beta by the r that maximises sum log sigmoid(r cost), under a prior on log r.

        The prior stands for earlier steps, and holds beta still while the weights are too small
        to tell anything about it.
        """
        from scipy.optimize import minimize_scalar
        from scipy.special import expit, log_expit

        precision = 1 + _MEMORY * self._information

        def loss(log_ratio: float) -> float:
            fit = log_expit(math.exp(log_ratio) * costs).sum(axis=0) @ counts
            return precision * log_ratio**2 / 2 - fit

        if not costs.any():
            return
        reach = math.log(_MAX_CHANGE)
        ratio = math.exp(minimize_scalar(loss, bounds=(-reach, reach), method="bounded").x)
        odds = ratio * costs
        learned = (odds**2 * expit(odds) * expit(-odds)).sum(axis=0) @ counts
        self._information = _MEMORY * self._information + learned
        self.beta = min(max(self.beta * ratio, 1 / _MAX_BETA), _MAX_BETA)
        if self.beta in (1 / _MAX_BETA, _MAX_BETA):
            self._warn_once(
                "runaway",
                f"the estimate of beta has run away to {self.beta:g}, as it does if the sampler "
                f"only optimises or adapts to each problem's scale; fix its temperature, as with "
                f"beta_range, or give beta",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message)


def _as_spins(model: Model) -> Model:
    """Hardware states its ranges for spins, and bits would carry other biases there."""
    require_two_states(model)
    if len(inputs := model.units.inputs):
        raise InvalidValueError(
            f"a sampler would draw the input {model.units.label(inputs[0])!r}, which must be "
            f"given; train models with inputs by another method"
        )
    model = ToProducts().apply(model) if model.table_groups else model
    return ToSpin().apply(model) if model.units.is_bit.any() else model


def _flip_costs(spins: Model, states: Array) -> Array:
    """(units, states): the rise in energy as one spin flips, twice the terms that hold it."""
    from scipy.sparse import coo_array

    values = np.ascontiguousarray(states.T)
    costs = np.zeros_like(values)
    for order, group in spins.products.items():
        places = (group.index.ravel(), np.arange(len(group)).repeat(order))
        holds = coo_array((group.weights.repeat(order), places), (spins.n_units, len(group)))
        costs += 2 * (holds @ products_at(values, group.index))
    return costs
