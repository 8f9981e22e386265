"""`compile`, and the `Program` that it gives. Every method hands its work down."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from pgmbm.infer import annealing, expectations, likelihood, prediction, states
from pgmbm.infer.cluster import Executor
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.exact import Budget, Cost
from pgmbm.infer.interactions import Interactions
from pgmbm.infer.query import CHAINS, SUMS, Query, ask, given
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.thermodynamics import Thermodynamics, thermodynamics
from pgmbm.ir.arguments import Array, Seed, flag, generator
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model, require_numeric
from pgmbm.ir.terms import Scope
from pgmbm.ir.units import Label
from pgmbm.tables import filling, queries
from pgmbm.tables.encoding.rows import unit_rows
from pgmbm.tables.evidence import encode_evidence
from pgmbm.tables.matrices import values_of
from pgmbm.train.history import History
from pgmbm.train.options import Training

Evidence: TypeAlias = Mapping[Any, Any] | None
T = TypeVar("T")

_LIKELIHOODS = (*SUMS, "raise")


def compile(
    model: Model,
    passes: Iterable[Any] = (),
    *,
    data: Any = None,
    rng: Seed = None,
    backend: str = "auto",
    threads: int | None = None,
    budget: Budget | None = None,
    executor: "Executor | None" = None,
) -> "Program":
    """Run the passes, which may read `data`, and make the result ready to train and query.

    `backend` is "scipy", "numba", "auto" to choose between those by the size of each job, or
    "cuda" (see docs/gpu.md). `budget` bounds exact inference. `executor`, a
    `concurrent.futures.Executor` or a Dask client, runs the chains and slices of queries, with the
    same results. See docs/cluster.md.
    """
    if not isinstance(model, Model):
        raise InvalidValueError(f"compile takes a Model, not {type(model).__name__}")
    runtime = Runtime(backend, threads, Budget() if budget is None else budget, executor)
    model = queries.after_passes(model, passes, data, rng)
    require_numeric(model)
    return Program(model, runtime)


class Program:
    """A model, and the means to train and query it.

    Queries take the keywords `method` ("auto" is exact whenever that fits the budget),
    `temperature`, `rng` and `executor`, and, for sampling, `chains`, `sweeps`, `burn_in`, `thin`
    and `target_error`. See docs/inference.md.

    If the model has an `encoding`, data and evidence hold a table's own labels and scales, in a
    DataFrame or an array alike. See docs/columns.md.
    """

    def __init__(self, model: Model, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime

    @property
    def model(self) -> Model:
        """An immutable snapshot, with the current weights."""
        return self._model

    def fit(
        self,
        X: Any,
        *,
        rng: Seed = None,
        valid: Any = None,
        sample_weight: Any = None,
        checkpoint: Any = None,
        resume: bool = False,
        progress: bool | None = None,
        **options: Any,
    ) -> History:
        """Train from the current weights, in place. See docs/training.md for the options."""
        for name in options:
            one_of("option", name, [field.name for field in fields(Training)])
        self._model, history = queries.fit(
            self._model,
            X,
            Training(**options),
            replace(self._runtime, executor=None),  # a step is too short to send anywhere
            generator(rng),
            valid=valid,
            sample_weight=sample_weight,
            checkpoint=checkpoint,
            resume=resume,
            progress=progress,
        )
        return history

    def log_partition(self, evidence: Evidence = None, **how: Any) -> Estimate[float]:
        """The log of the total weight of the states that agree with the evidence."""
        return self._answer(queries.log_partition, SUMS, how, evidence).announced()

    def log_prob(self, X: Any, **how: Any) -> Estimate[Array]:
        """One value a row, given its inputs. NaN entries are summed out."""
        return self._answer(queries.log_prob, _LIKELIHOODS, how, X).announced()

    def log_likelihood(self, X: Any, **how: Any) -> Estimate[float]:
        """The mean of `log_prob`."""
        return likelihood.mean_of(self._answer(queries.log_prob, _LIKELIHOODS, how, X)).announced()

    def marginals(self, evidence: Evidence = None, **how: Any) -> Estimate[dict[Label, Any]]:
        """{label: state probabilities, or a Gaussian's (mean, variance)}."""
        return self._answer(queries.marginals, CHAINS, how, evidence).announced()

    def moments(self, X: Any = None, **how: Any) -> Estimate[dict[Scope, float]]:
        """{labels: expectation} of each factor: free, or clamped to the rows of `X`."""
        return self._answer(expectations.moments, CHAINS, how, self._rows(X)).announced()

    def interactions(
        self,
        n: int = 10,
        *,
        order: int = 3,
        reference: Evidence = None,
        every_state: bool = False,
        temperature: float = 1.0,
    ) -> Interactions:
        """The n strongest pairs and triplets of columns, with the hidden units summed out."""
        how, every_state = {"temperature": temperature}, flag("every_state", every_state)
        return self._answer(queries.interactions, ("auto",), how, n, order, reference, every_state)

    def thermodynamics(
        self, temperatures: Any, evidence: Evidence = None, **how: Any
    ) -> Thermodynamics:
        """Free energy, energy, entropy and heat capacity at each temperature, with errors."""
        if "temperature" in how:
            raise InvalidValueError("thermodynamics takes a list of temperatures, not temperature")
        how["rng"] = generator(how.get("rng"))
        at = partial(self._query, (*CHAINS, "ais"), **how)
        with self._runtime.blas_threads():
            curves = thermodynamics(
                lambda t: at(temperature=t), temperatures, self._given(evidence)
            )
        curves.energy.announced()
        return curves

    def sample(
        self, n: int = 1, evidence: Evidence = None, *, hidden: bool = False, **how: Any
    ) -> Any:
        """n rows of `observed_labels`, or of all `labels` with `hidden`."""
        return self._answer(queries.sample, CHAINS, how, n, evidence, flag("hidden", hidden))

    def trace(
        self, draws: int, evidence: Evidence = None, *, initial: Any = None, **how: Any
    ) -> states.Trace:
        """The whole states of each chain, draw by draw, with R-hat and effective sample size."""
        methods = ("auto", "gibbs", "tempering")
        return self._answer(states.trace, methods, how, draws, self._given(evidence), initial)

    def map(
        self, evidence: Evidence = None, *, executor: "Executor | None" = None
    ) -> states.Minimum:
        """A most probable state of all units, exactly, and its energy."""
        how = {"executor": executor}
        return self._answer(states.most_probable, ("auto",), how, self._given(evidence))

    def cost(self, evidence: Evidence = None) -> Cost:
        """The width, time and memory of an exact log Z. `BudgetError` tells them if too large."""
        clamped, _ = given(self._model, self._given(evidence))
        return self._runtime.engine(self._model, clamped, 1).cost

    def anneal(
        self, evidence: Evidence = None, *, executor: "Executor | None" = None, **options: Any
    ) -> annealing.Solutions:
        """Search for states of low energy. See docs/annealing.md for the options."""
        for name in options:
            one_of("option", name, [*(annealing.anneal.__kwdefaults__ or ()), "executor"])
        runtime, given = self._on(executor), self._given(evidence)
        with runtime.blas_threads():
            return annealing.anneal(self._model, runtime, evidence=given, **options)

    def transform(self, X: Any, **how: Any) -> Array:
        """The hidden units' posterior means; a column for each state of a categorical one."""
        return self._answer(prediction.transform, CHAINS, how, self._rows(X))

    def reconstruct(self, X: Any, **how: Any) -> Any:
        """The visible units' means given `transform(X)`; a categorical unit's likeliest state."""
        return self._answer(queries.reconstruct, CHAINS, how, X)

    def impute(self, X: Any, how: str = "mode", *, probabilities: bool = False, **more: Any) -> Any:
        """`X` with each missing value filled by its "mode", its "mean" or a "draw".

        `probabilities` gives a DataFrame with more columns, which say how sure each fill is.
        """
        return self._answer(
            filling.impute, CHAINS, more, X, how, flag("probabilities", probabilities)
        )

    def predict(self, inputs: Any, **how: Any) -> Array:
        """Each visible unit's likeliest value given a row of inputs, or a Gaussian's mean."""
        return self._answer(prediction.predict, CHAINS, how, inputs)

    def predict_proba(self, inputs: Any, **how: Any) -> Array:
        """P(1) of each two-state visible unit, and a column for each state of a categorical one."""
        return self._answer(prediction.predict_proba, CHAINS, how, inputs)

    def _rows(self, data: Any) -> Any:
        return values_of(unit_rows(self._model, data))

    def _given(self, evidence: Evidence) -> Evidence:
        return encode_evidence(self._model, evidence).values

    def _query(
        self,
        methods: tuple[str, ...],
        method: str = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        **effort: Any,
    ) -> Query:
        return ask(self._model, self._on(executor), methods, method, temperature, rng, effort)

    def _on(self, executor: "Executor | None") -> Runtime:
        return self._runtime if executor is None else replace(self._runtime, executor=executor)

    def _answer(
        self, question: Callable[..., T], methods: tuple[str, ...], how: dict[str, Any], *about: Any
    ) -> T:
        with self._runtime.blas_threads():
            return question(self._query(methods, **how), *about)

    def __repr__(self) -> str:
        return f"<Program of {self._model!r}, backend {self._runtime.backend!r}>"
