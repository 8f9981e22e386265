"""The annealer behind dimod's sampler interfaces, with the keywords of dwave-samplers."""

from collections.abc import Hashable, Sequence
from typing import Any

import dimod
import numpy as np

from pgmbm.backends import COMPILED
from pgmbm.infer.annealing import anneal
from pgmbm.infer.annealing.schedule import Schedule
from pgmbm.infer.annealing.solve import SWEEPS
from pgmbm.infer.runtime import Runtime
from pgmbm.interop.dimod.convert import numbered
from pgmbm.ir.arguments import Array, Seed, generator, whole
from pgmbm.ir.errors import InvalidValueError, one_of

_SCHEDULE_TYPES = ("geometric", "linear", "custom")
_KEYWORDS = (
    "num_reads",
    "num_sweeps",
    "num_sweeps_per_beta",
    "beta_range",
    "beta_schedule",
    "beta_schedule_type",
    "seed",
    "initial_states",
    "initial_states_generator",
    "time_limit",
    "descend",
)


class AnnealingSampler(dimod.Sampler, dimod.PolySampler, dimod.Initialized):  # type: ignore[misc]
    """Simulated annealing of quadratic models and polynomials of any order.

    Samplers are called over and over, so compiling pays and the default backend is numba.
    """

    def __init__(self, backend: str = COMPILED, *, threads: int | None = None) -> None:
        self._runtime = Runtime(backend, threads)

    @property
    def parameters(self) -> dict[str, list[str]]:
        described = {"beta_schedule_type": ["beta_schedule_options"]}
        return {keyword: described.get(keyword, []) for keyword in _KEYWORDS}

    @property
    def properties(self) -> dict[str, Any]:
        return {"beta_schedule_options": _SCHEDULE_TYPES}

    def sample(self, bqm: Any, **parameters: Any) -> Any:
        """A `SampleSet` for a `BinaryQuadraticModel`. See docs/annealing.md for the keywords."""
        return self._sample(bqm, **self.remove_unknown_kwargs(**parameters))

    def sample_poly(self, polynomial: Any, **parameters: Any) -> Any:
        """As `sample`, for a `BinaryPolynomial`."""
        return self._sample(polynomial, **self.remove_unknown_kwargs(**parameters))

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


def states_of(samples: Any, variables: Sequence[Hashable]) -> Array:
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
    """Checked, and with zeros raised to a beta whose temperature is finite but as good."""
    try:
        betas = np.array(given, np.float64)
    except (TypeError, ValueError):
        betas = np.empty(0)
    if betas.ndim != 1 or not len(betas) or not (np.isfinite(betas) & (betas >= 0)).all():
        raise InvalidValueError(f"{name} must list finite numbers from 0 up, not {given!r}")
    return np.where(betas > 0, betas, 1e-15 * (betas.max() or 1))
