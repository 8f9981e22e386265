"""dimod: its models, pgmbm's annealer as one of its samplers, and its samplers in training."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.backends import COMPILED
from pgmbm.infer.annealing import Schedule
from pgmbm.infer.minimisation import SWEEPS, Solutions, anneal
from pgmbm.infer.runtime import Runtime
from pgmbm.interop.dimod_discrete import from_cqm, from_dqm
from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.condition import at_temperature
from pgmbm.ir.errors import InvalidValueError, one_of, warn
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, refuse_constraints, require_numeric
from pgmbm.ir.parameters import products_at
from pgmbm.ir.terms import product_scopes
from pgmbm.ir.units import Group, Unit, Units, as_label
from pgmbm.passes.basis import ToProducts, ToSpin

try:
    import dimod
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "pgmbm.interop.dimod needs the dimod extra; in pgmbm's folder, run: pip install '.[dimod]'",
        name=error.name,
    ) from error

__all__ = ["AnnealingSampler", "SamplerSource", "from_dimod", "to_bqm", "to_polynomial"]

# Models to and from dimod's. Every state keeps its energy, so a weight is minus a bias.


def from_dimod(problem: Any) -> Model:
    """The model that gives every state the energy that dimod does, with all units visible.

    Parameters
    ----------
    problem : dimod.BinaryQuadraticModel or dimod.BinaryPolynomial
        Its variables must be strings, integers or tuples of those.

    Returns
    -------
    Model
        Its weights are minus the biases.

    Examples
    --------
    >>> import dimod
    >>> from pgmbm.interop.dimod import from_dimod
    >>> from_dimod(dimod.BinaryPolynomial({("a", "b"): -1.5}, "SPIN")).terms()
    {('a', 'b'): 1.5}
    """
    model, variables = _numbered(problem)
    try:
        labels = tuple(map(as_label, variables))
    except InvalidValueError as error:
        raise InvalidValueError(f"{error}; rename that variable with relabel_variables") from None
    return replace(model, units=replace(model.units, groups=(Group("", labels),)))


def _numbered(problem: Any) -> tuple[Model, Sequence[Hashable]]:
    """The model with labels of its own, so that any variable will do; and the variables."""
    if isinstance(problem, dimod.BinaryQuadraticModel):
        variables = list(problem.variables)
        linear, (first, second, biases), offset = problem.to_numpy_vectors(variables)
        products = [
            Factors.of(np.arange(len(variables))[:, None], 0.0 - linear.astype(float)),
            Factors.of(np.column_stack([first, second]), 0.0 - biases.astype(float)),
        ]
    elif isinstance(problem, dimod.BinaryPolynomial):
        variables, offset = _in_order(problem.variables), 0.0
        products = _products(problem, variables)
    else:
        raise InvalidValueError(
            f"expected a BinaryQuadraticModel or a BinaryPolynomial, not {type(problem).__name__}"
        )
    units = Units.uniform(Group("x"), Unit(problem.vartype.name.lower()), len(variables))
    return assemble(units, products, offset=0.0 - float(offset)), variables


def _in_order(variables: Any) -> list[Hashable]:
    """A polynomial's variables are a set, whose order changes from one process to the next."""
    by_text = sorted(variables, key=repr)
    try:
        return sorted(by_text)
    except TypeError:
        return by_text


def _products(polynomial: Any, variables: Sequence[Hashable]) -> list[Factors]:
    number = {variable: i for i, variable in enumerate(variables)}
    by_order = defaultdict(list)
    for term, bias in polynomial.items():
        by_order[len(term)].append(([number[variable] for variable in term], 0.0 - bias))
    return [Factors.of(*zip(*terms, strict=True)) for terms in by_order.values()]


def to_bqm(model: Model) -> Any:
    """A quadratic model for dimod, in which every state keeps its energy.

    Parameters
    ----------
    model : Model
        Of bits alone or of spins alone, with no factor above order 2.

    Returns
    -------
    dimod.BinaryQuadraticModel

    Examples
    --------
    >>> from pgmbm import Model
    >>> from pgmbm.interop.dimod import to_bqm
    >>> float(to_bqm(Model.from_terms({("a", "b"): 2.0})).energy({"a": 1, "b": 1}))
    -2.0
    """
    model, vartype = _as_products(model)
    for order, group in model.products.items():
        if order > 2 and group.weights.any():
            scope = product_scopes(model.units, group.index[group.weights != 0][:1])[0]
            raise InvalidValueError(
                f"the factor {scope} has order {order}, but a BinaryQuadraticModel stops at 2; "
                f"use to_polynomial, or apply passes.ToQubo() first"
            )
    (biased, biases), (pairs, weights) = model.factors(1), model.factors(2)
    linear = np.zeros(model.n_units)
    linear[biased[:, 0]] -= biases
    return dimod.BinaryQuadraticModel.from_numpy_vectors(
        linear,
        (pairs[:, 0].copy(), pairs[:, 1].copy(), 0.0 - weights),
        0.0 - model.offset,
        vartype,
        variable_order=model.labels,
    )


def to_polynomial(model: Model) -> Any:
    """A polynomial for dimod, in which every state keeps its energy.

    Parameters
    ----------
    model : Model
        Of bits alone or of spins alone, with factors of any order.

    Returns
    -------
    dimod.BinaryPolynomial

    Examples
    --------
    >>> from pgmbm import Model
    >>> from pgmbm.interop.dimod import to_polynomial
    >>> to_polynomial(Model.from_terms({("a", "b", "c"): 2.0}))["a", "b", "c"]
    -2.0
    """
    model, vartype = _as_products(model)
    # A polynomial knows a variable only through its terms.
    terms = {(label,): 0.0 for label in model.labels} | model.terms()
    return dimod.BinaryPolynomial({scope: 0.0 - w for scope, w in terms.items()}, vartype)


def _require_two_states(model: Model) -> None:
    if len(others := np.flatnonzero(~model.units.is_two_state)):
        raise InvalidValueError(
            f"dimod has only bits and spins, but {model.units.label(others[0])!r} is "
            f"{model.units.describe(others[0]).type}; passes.ToQubo() lowers any discrete model"
        )


def _as_products(model: Model) -> tuple[Model, str]:
    require_numeric(model)
    refuse_constraints("a dimod model", model, "apply passes.ToQubo() first")
    _require_two_states(model)
    is_spin = model.units.is_spin
    if is_spin.any() and not is_spin.all():
        raise InvalidValueError(
            "a dimod model has one type of variable, but this one has both bits and spins; "
            "apply passes.ToSpin() or passes.ToBinary() first"
        )
    model = ToProducts().apply(model) if model.table_groups else model
    return model, "SPIN" if is_spin.any() else "BINARY"


# The annealer behind dimod's sampler interfaces, with the keywords of dwave-samplers.

_SCHEDULE_TYPES = ("geometric", "linear", "custom")
_KEYWORDS_OF_ANY = ("num_reads", "num_sweeps", "seed")
_KEYWORDS = (
    *_KEYWORDS_OF_ANY,
    "num_sweeps_per_beta",
    "beta_range",
    "beta_schedule",
    "beta_schedule_type",
    "initial_states",
    "initial_states_generator",
    "time_limit",
    "descend",
)


class AnnealingSampler(dimod.Sampler, dimod.PolySampler, dimod.Initialized):  # type: ignore[misc]
    """Simulated annealing of dimod's quadratic, polynomial, constrained and discrete models.

    Parameters
    ----------
    backend : str
        Samplers are called over and over, so compiling pays, and the default is numba.
    threads : int, optional
        As for `pgmbm.compile`.

    Examples
    --------
    >>> import dimod
    >>> from pgmbm.interop.dimod import AnnealingSampler
    >>> samples = AnnealingSampler("scipy").sample_ising({"a": 1}, {("a", "b"): 1}, num_sweeps=5)
    >>> float(samples.first.energy)
    -2.0
    """

    def __init__(self, backend: str = COMPILED, *, threads: int | None = None) -> None:
        self._runtime = Runtime(backend, threads)

    @property
    def parameters(self) -> dict[str, list[str]]:
        """The keywords that `sample` takes, each with the `properties` that bear on it."""
        described = {"beta_schedule_type": ["beta_schedule_options"]}
        return {keyword: described.get(keyword, []) for keyword in _KEYWORDS}

    @property
    def properties(self) -> dict[str, Any]:
        """The values that `beta_schedule_type` takes, under `beta_schedule_options`."""
        return {"beta_schedule_options": _SCHEDULE_TYPES}

    def sample(self, bqm: Any, **parameters: Any) -> Any:
        """Anneal a quadratic model, with the keywords of dwave-samplers.

        Parameters
        ----------
        bqm : dimod.BinaryQuadraticModel
        **parameters
            Those below. As in dimod, any other is dropped with a warning.

        Other Parameters
        ----------------
        num_reads : int
            By default 1, or one for each initial state.
        num_sweeps, num_sweeps_per_beta : int
            The sweeps in all, 1,000 by default, and at each step of the schedule.
        beta_range : (float, float)
            The first and last inverse temperature. By default they follow from the biases.
        beta_schedule_type : {"geometric", "linear", "custom"}
            How the two are joined.
        beta_schedule : sequence of float
            Every inverse temperature, for the type "custom".
        seed : int
        initial_states : samples-like
            Where the reads start, in any form that dimod takes.
        initial_states_generator : {"random", "tile", "none"}
            As in dimod, what supplies the initial states that are missing.
        time_limit : float
            In seconds.
        descend : bool
            End each read in a local minimum, which is the default.

        Returns
        -------
        dimod.SampleSet

        Examples
        --------
        >>> import dimod
        >>> from pgmbm.interop.dimod import AnnealingSampler
        >>> bqm = dimod.BinaryQuadraticModel({"a": -1.0}, {}, 0.0, "BINARY")
        >>> len(AnnealingSampler("scipy").sample(bqm, num_reads=4, num_sweeps=5, seed=0))
        4
        """
        return self._sample(bqm, **self.remove_unknown_kwargs(**parameters))

    def sample_poly(self, polynomial: Any, **parameters: Any) -> Any:
        """Anneal a polynomial of any order.

        Parameters
        ----------
        polynomial : dimod.BinaryPolynomial
        **parameters
            As for `sample`.

        Returns
        -------
        dimod.SampleSet

        Examples
        --------
        >>> import dimod
        >>> from pgmbm.interop.dimod import AnnealingSampler
        >>> cubic = dimod.BinaryPolynomial({("a", "b", "c"): 1.0}, "SPIN")
        >>> float(AnnealingSampler("scipy").sample_poly(cubic, num_sweeps=5).first.energy)
        -1.0
        """
        return self._sample(polynomial, **self.remove_unknown_kwargs(**parameters))

    def sample_cqm(self, cqm: Any, time_limit: float | None = None, **parameters: Any) -> Any:
        """Anneal a constrained quadratic model, with no slack bits and no penalties to choose.

        Parameters
        ----------
        cqm : dimod.ConstrainedQuadraticModel
            Of bits, spins and bounded integers, with linear constraints that are hard or soft.
        time_limit : float, optional
            In seconds.
        **parameters
            `num_reads`, by default 64, `num_sweeps` and `seed`.

        Returns
        -------
        dimod.SampleSet
            With `is_feasible` and `is_satisfied`. As from any solver of these, the sample of
            lowest energy may be infeasible, so filter first.

        Examples
        --------
        >>> import dimod
        >>> from pgmbm.interop.dimod import AnnealingSampler
        >>> cqm = dimod.generators.knapsack([3, 4, 5], [2, 3, 4], 5)
        >>> samples = AnnealingSampler("scipy").sample_cqm(cqm, num_sweeps=20, seed=0)
        >>> float(samples.filter(lambda sample: sample.is_feasible).first.energy)
        -7.0
        """
        _require(cqm, dimod.ConstrainedQuadraticModel)
        model, values_of = from_cqm(cqm)
        states = self._anneal(model, time_limit, parameters).states
        return dimod.SampleSet.from_samples_cqm((values_of(states), list(cqm.variables)), cqm)

    def sample_dqm(self, dqm: Any, time_limit: float | None = None, **parameters: Any) -> Any:
        """Anneal a discrete quadratic model, with a categorical unit for each variable.

        Parameters
        ----------
        dqm : dimod.DiscreteQuadraticModel
        time_limit, **parameters
            As for `sample_cqm`.

        Returns
        -------
        dimod.SampleSet
            Of each variable's case, by number.

        Examples
        --------
        >>> import dimod
        >>> from pgmbm.interop.dimod import AnnealingSampler
        >>> dqm = dimod.DiscreteQuadraticModel()
        >>> dqm.set_linear(dqm.add_variable(3, "die"), [0, -1, 2])
        >>> int(AnnealingSampler("scipy").sample_dqm(dqm, num_sweeps=5).first.sample["die"])
        1
        """
        _require(dqm, dimod.DiscreteQuadraticModel)
        # The subclass with labelled cases withholds its arrays.
        vectors = dimod.DiscreteQuadraticModel.to_numpy_vectors(dqm, return_offset=True)
        found = self._anneal(from_dqm(vectors), time_limit, parameters)
        samples = (found.states, list(dqm.variables))
        return dimod.SampleSet.from_samples(samples, "INTEGER", found.energies)

    def _anneal(self, model: Model, seconds: float | None, given: dict[str, Any]) -> Solutions:
        given = self.remove_unknown_kwargs(**given)
        reads, sweeps, seed = (given.pop(name, None) for name in _KEYWORDS_OF_ANY)
        for name in given:
            raise InvalidValueError(f"{name} has no effect on sample_cqm or sample_dqm; remove it")
        return anneal(model, self._runtime, reads=reads, sweeps=sweeps, seconds=seconds, rng=seed)

    def _sample(
        self,
        problem: Any,
        *,
        num_reads: int | None = None,
        num_sweeps: int | None = None,
        num_sweeps_per_beta: int = 1,
        beta_range: Any = None,
        beta_schedule: Any = None,
        beta_schedule_type: str | None = None,
        seed: Seed = None,
        initial_states: Any = None,
        initial_states_generator: str = "random",
        time_limit: float | None = None,
        descend: bool = True,
    ) -> Any:
        model, variables = _numbered(problem)
        rng = generator(seed)
        reads = None if num_reads is None else whole("num_reads", num_reads)
        sweeps = None if num_sweeps is None else whole("num_sweeps", num_sweeps, minimum=0)
        hold = whole("num_sweeps_per_beta", num_sweeps_per_beta)
        shape = _schedule_type(beta_schedule_type, beta_schedule)
        if beta_range is None and shape != "custom" and (shape == "linear" or hold > 1):
            beta_range = np.reciprocal(anneal(model, self._runtime, sweeps=0, rng=rng).temperatures)
        schedule, sweeps = _schedule(shape, beta_range, beta_schedule, hold, sweeps)
        initial = None
        if initial_states is not None or initial_states_generator != "random":
            given = (initial_states, initial_states_generator, reads, int(rng.integers(2**31)))
            initial = self._initial(variables, problem.vartype, given)
            reads = len(initial)
        found = anneal(
            model,
            self._runtime,
            reads=reads or 1,
            sweeps=sweeps,
            seconds=time_limit,
            temperatures=schedule,
            initial=initial,
            descend=descend,
            rng=rng,
        )
        info = {"beta_range": [1 / t for t in found.temperatures], "beta_schedule_type": shape}
        samples = (found.states.astype(np.int8), variables)
        return dimod.SampleSet.from_samples(samples, problem.vartype, found.energies, info=info)

    def _initial(self, variables: Sequence[Hashable], vartype: Any, given: Any) -> Array:
        stand_in = dimod.BinaryQuadraticModel(dict.fromkeys(variables, 0), {}, 0, vartype)
        try:
            return _states_of(self.parse_initial_states(stand_in, *given).initial_states, variables)
        except ValueError as error:
            raise InvalidValueError(f"initial_states: {error}") from None


def _require(problem: Any, kind: type) -> None:
    if not isinstance(problem, kind):
        raise InvalidValueError(f"expected a {kind.__name__}, not {type(problem).__name__}")


def _states_of(samples: Any, variables: Sequence[Hashable]) -> Array:
    """A `SampleSet`'s samples, with columns in the order of `variables`."""
    return samples.record.sample[:, [samples.variables.index(v) for v in variables]]


def _schedule_type(name: str | None, beta_schedule: Any) -> str:
    if name is None:
        return "geometric" if beta_schedule is None else "custom"
    if (one_of("beta_schedule_type", name, _SCHEDULE_TYPES) == "custom") == (beta_schedule is None):
        raise InvalidValueError(
            "beta_schedule goes with beta_schedule_type='custom', and only with it"
        )
    return name


def _schedule(
    shape: str, beta_range: Any, beta_schedule: Any, hold: int, sweeps: int | None
) -> tuple[Schedule | None, int | None]:
    """The temperatures and the sweeps that dimod's keywords ask for."""
    if shape == "custom":
        betas = _betas("beta_schedule", beta_schedule).repeat(hold)
        if sweeps not in (None, len(betas)):
            raise InvalidValueError(
                f"num_sweeps is {sweeps}, but beta_schedule makes {len(betas)}; leave it out"
            )
        return Schedule(1 / betas), len(betas)
    if beta_range is None:
        return None, sweeps
    ends = _betas("beta_range", beta_range)
    if len(ends) != 2 or (shape == "geometric" and min(beta_range) == 0):
        raise InvalidValueError(
            f"beta_range must be (first, last), above 0 if geometric, not {beta_range!r}"
        )
    if sweeps == 0 or (shape == "geometric" and hold == 1):
        return Schedule(1 / ends), sweeps
    steps, rest = divmod(sweeps or SWEEPS, hold)
    if rest:
        raise InvalidValueError(f"num_sweeps must be a multiple of num_sweeps_per_beta, {hold}")
    spaced: Any = np.linspace if shape == "linear" else np.geomspace
    # Spaced from the end, so that a single step is a cold one.
    return Schedule(1 / spaced(ends[1], ends[0], steps)[::-1].repeat(hold)), sweeps


def _betas(name: str, given: Any) -> Array:
    """Checked betas. A zero becomes tiny instead, so that its temperature is finite."""
    try:
        betas = np.array(given, np.float64)
    except (TypeError, ValueError):
        betas = np.empty(0)
    if betas.ndim != 1 or not len(betas) or not (np.isfinite(betas) & (betas >= 0)).all():
        raise InvalidValueError(f"{name} must list finite numbers from 0 up, not {given!r}")
    return np.where(betas > 0, betas, 1e-15 * (betas.max() or 1))


# Any dimod sampler, such as annealing hardware, as the source of free statistics in training.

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
        states = np.where(_states_of(samples, model.labels) > 0, 1.0, -1.0)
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
    _require_two_states(model)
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
