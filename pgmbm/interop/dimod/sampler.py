"""The annealer behind dimod's sampler interfaces, with the keywords of dwave-samplers."""

from collections.abc import Hashable, Sequence
from typing import Any

import dimod
import numpy as np

from pgmbm.backends import COMPILED
from pgmbm.infer.annealing import Schedule
from pgmbm.infer.minimisation import SWEEPS, Solutions, anneal
from pgmbm.infer.runtime import Runtime
from pgmbm.interop.dimod.conversions import numbered, states_of
from pgmbm.interop.dimod.discrete import from_cqm, from_dqm
from pgmbm.ir.arguments import Array, Seed, generator, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model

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
        model, variables = numbered(problem)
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
            return states_of(self.parse_initial_states(stand_in, *given).initial_states, variables)
        except ValueError as error:
            raise InvalidValueError(f"initial_states: {error}") from None


def _require(problem: Any, kind: type) -> None:
    if not isinstance(problem, kind):
        raise InvalidValueError(f"expected a {kind.__name__}, not {type(problem).__name__}")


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
