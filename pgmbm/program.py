"""`compile`, and the `Program` that it gives. Every method hands its work down."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from functools import wraps
from inspect import signature
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias, TypeVar

from pgmbm.infer import expectations, likelihood, minimisation, prediction, states
from pgmbm.infer.cluster import Executor
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.interactions import Interactions
from pgmbm.infer.method import Effort, Question, no_effect
from pgmbm.infer.query import Query, given
from pgmbm.infer.registry import MethodLike, ask
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.thermodynamics import Thermodynamics, thermodynamics
from pgmbm.ir.arguments import Array, Seed, flag, generator
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model, refuse_constraints, require_numeric, tabulated
from pgmbm.ir.terms import Scope
from pgmbm.ir.units import Label
from pgmbm.lower.elimination.cost import Budget, Cost
from pgmbm.lower.elimination.plan import Problems
from pgmbm.tables import decisions, filling, predictions, queries
from pgmbm.tables.encoding.rows import unit_rows
from pgmbm.tables.evidence import encode_evidence
from pgmbm.tables.matrices import values_of
from pgmbm.train.history import History
from pgmbm.train.objective import Schedule
from pgmbm.train.options import Training

Evidence: TypeAlias = Mapping[Any, Any] | None
T = TypeVar("T")
P = ParamSpec("P")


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
    """Run passes on a model, and make the result ready to train and query.

    Parameters
    ----------
    model
        Symbols in its weights are learnt by `fit`, which must then come before any query.
    passes
        Applied in order.
    data, rng
        For the passes: (rows, observed units) to read, and a seed or a numpy Generator.
    backend
        "scipy", "numba", "cuda", or "auto" to choose between the first two by each job's size.
    threads
        By default, all cores.
    budget
        The time and memory that exact inference may take.
    executor
        A `concurrent.futures.Executor` or a Dask client. It runs the chains and slices of
        queries, with the same results. See docs/cluster.md.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.compile(pgmbm.rbm(3, 2, rng=0), backend="scipy").model.n_units
    5
    """
    if not isinstance(model, Model):
        raise InvalidValueError(f"compile takes a Model, not {type(model).__name__}")
    runtime = Runtime(backend, threads, Budget() if budget is None else budget, executor)
    model = queries.after_passes(model, passes, data, rng)
    return Program(model, runtime)


def _with_hints(
    function: Callable[Concatenate["Program", P], T],
) -> Callable[Concatenate["Program", P], T]:
    """Make a wrong keyword a `PgmbmError` that suggests the right one."""
    known, shared = list(signature(function).parameters)[1:], vars(Effort())

    @wraps(function)
    def checked(program: "Program", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        for name in keywords:
            if name in shared and name not in known:
                raise no_effect(name, f"on {function.__name__}", [k for k in known if k in shared])
            one_of("argument", name, known)
        return function(program, *arguments, **keywords)

    return checked


def _query(
    function: Callable[Concatenate["Program", P], T],
) -> Callable[Concatenate["Program", P], T]:
    """Hold BLAS to the program's threads, and give hints."""

    @wraps(function)
    def held(program: "Program", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        with program._runtime.blas_threads():
            return function(program, *arguments, **keywords)

    return _with_hints(held)


class Program:
    """A model, and the means to train and query it. `compile` makes one.

    If the model has an `encoding`, data and evidence hold a table's own labels and scales, in a
    DataFrame or an array alike. For `sample`, `marginals` and `log_partition`, evidence on a column
    may also be a range or a set, such as ">5000" or ["a", "b"]. See docs/columns.md.

    Notes
    -----
    Queries share these keywords, and refuse one that their method does not use. See
    docs/inference.md for the defaults.

    - `method`: "auto" is exact whenever that fits the budget, and else samples. "exact" raises
      `BudgetError` instead. "adaptive", "gibbs" and "tempering" always sample; a query that has
      other methods lists them. {name: options} gives a method with its options.
    - `temperature`: T in p(x) ~ exp(-E(x) / T).
    - `rng`: a seed or a numpy Generator.
    - `executor`: workers for this query, in place of `compile`'s.
    - `chains`, `sweeps`: how many chains to run, and for how long.
    - `burn_in`, `thin`: the sweeps to discard first, and those between draws.
    - `target_error`: go on until the largest standard error is this small.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> found = program.log_partition(method="ais", sweeps=50, rng=0)
    >>> found.exact, round(found.value, 1)
    (False, 1.7)
    """

    def __init__(self, model: Model, runtime: Runtime) -> None:
        self._model, self._runtime = model, replace(runtime, asked=Problems())

    @property
    def model(self) -> Model:
        """An immutable snapshot, with the current weights."""
        return self._model

    @_with_hints
    def fit(
        self,
        X: Any,
        *,
        method: str | Mapping[str, Any] | Callable[..., tuple[Array, Array]] = "auto",
        epochs: int | None = None,
        batch_size: int | Literal["all"] | None = None,
        learning_rate: Schedule | None = None,
        momentum: Schedule | None = None,
        weight_decay: float | None = None,
        bias_decay: float | None = None,
        k: Schedule | None = None,
        chains: int | None = None,
        clamped_sweeps: int = 10,
        temperatures: int | list[float] | None = None,
        optimizer: Literal["momentum", "adam", "damped_adam", "lbfgs"] | None = None,
        center: bool | None = None,
        average: float | None = None,
        tolerance: float | None = None,
        seconds: float | None = None,
        patience: int | None = None,
        validate_every: int | None = None,
        checks: int | None = None,
        prune: Mapping[str, Any] | None = None,
        rewire: Mapping[str, Any] | None = None,
        data_biases: bool | None = None,
        sigma: Literal["fixed", "data", "learn"] | None = None,
        binarize: Literal["sample"] | None = None,
        standardize: bool | None = None,
        weight_bound: float | None = None,
        bias_bound: float | None = None,
        coupling_bound: float | None = None,
        parts: int | None = None,
        combine_every: int | None = None,
        rng: Seed = None,
        valid: Any = None,
        sample_weight: Any = None,
        checkpoint: Any = None,
        resume: bool = False,
        progress: bool | None = None,
        executor: "Executor | None" = None,
    ) -> History:
        """Train from the current weights, in place. docs/training.md has the details.

        The default method chooses every option that is left as None. The defaults below are those
        of the named methods. An option that the method or the optimizer would ignore is refused.

        Parameters
        ----------
        X
            (rows, observed units): an array, a sparse matrix, a memory map or a data frame, or
            with `parts` a Dask array. NaN is a missing value.
        method
            "auto", "cd", "mean_cd", "pcd", "tempering", "annealing", "exact", "pseudolikelihood"
            or "pairwise_pcd"; {name: options}; or a sampler, such as a `SamplerSource`.
        epochs
            Passes over the rows, by default 10.
        batch_size
            Rows in a step, or "all". By default 100, and all for "annealing" and the last three.
        learning_rate, momentum
            By default 0.05 and 0.5, and for "adam" 0.003 and 0.9. These and `k` may be schedules:
            {"start": a, "end": b}, {first epoch: value}, a list, or a function of the epoch.
        weight_decay, bias_decay
            The L2 penalty, by default 0.0002. The second is for biases and log sigmas, and defaults
            to the first.
        k
            Sweeps of the free chains in a step, by default 1.
        chains
            Persistent chains for "pcd", by default one a row of the batch. Ladders for
            "tempering", by default 32.
        clamped_sweeps
            Sweeps for hidden units and missing values whose means have no closed form.
        temperatures
            For "tempering" and "annealing": how many, or a list whose lowest is 1.
        optimizer
            "momentum", which is the default, "adam", "damped_adam", or for "exact" and
            "pseudolikelihood" also "lbfgs".
        center
            Follow the centred gradient.
        average
            Keep the mean of the weights over about this last fraction of the steps.
        tolerance
            Stop after an epoch whose last gradient is below this everywhere.
        seconds
            Stop after this long.
        patience, validate_every
            Stop after this many scores of `valid` without a gain, and keep the best weights; and
            the epochs between two scores.
        checks
            How often to score the training rows, for the learning curve and against a collapse.
            By default up to 20 times. With 0, the default method also goes without calibration.
        prune
            {"n_weights": n, "fraction": 0.2, "rounds": 50}: train and prune in turn, down to n.
        rewire
            {"fraction": 0.1, "every": 1, "until": 0.7}: move weights, and keep their number.
        data_biases
            First set the discrete visible units' biases to their base rates.
        sigma
            The visible Gaussians' sigmas: "fixed", set from the "data", or "learn".
        binarize
            "sample" draws two-state units from grey levels, afresh for each batch.
        standardize
            Train on Gaussian columns of mean 0 and deviation 1, and convert the model back.
        weight_bound, bias_bound
            The largest magnitudes allowed.
        coupling_bound
            A bound, below 1, on the largest eigenvalue of the couplings between Gaussians.
        parts, combine_every
            Split the rows and chains this many ways, and average the parts after at most this
            many steps, by default 100. See docs/cluster.md.
        rng
            A seed or a numpy Generator.
        valid
            (rows, observed units), held out and scored during the run.
        sample_weight
            (rows,) weights of 0 or more.
        checkpoint, resume
            A file in which to keep the run's state, and whether to go on from it.
        progress
            Whether to show a bar. By default only on a terminal.
        executor
            Workers for the `parts`, in place of `compile`'s.

        Returns
        -------
        History
            An `Epoch` for each, and why the run ended.

        Raises
        ------
        CollapseError
            If a named method ends far below both independent columns and its earlier weights.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 0.0}))
        >>> history = program.fit([[1, 1], [0, 0]], epochs=50, rng=0)
        >>> len(history), history.stopped_by
        (50, 'epochs')
        >>> program.model.terms()["a", "b"] > 0
        True
        """
        given = locals()
        chosen = Training(**{option.name: given[option.name] for option in fields(Training)})
        runtime = replace(self._on(executor), asked=None)  # its plans are of no use afterwards
        if chosen.parts is None:
            if executor is not None:
                raise InvalidValueError("executor has no effect without parts; give parts too")
            runtime = replace(runtime, executor=None)  # a step is too short to send anywhere
        self._model, history = queries.fit(
            self._model,
            X,
            chosen,
            runtime,
            generator(rng),
            valid=valid,
            sample_weight=sample_weight,
            checkpoint=checkpoint,
            resume=resume,
            progress=progress,
        )
        return history

    @_query
    def log_partition(
        self,
        evidence: Evidence = None,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        target_error: float | None = None,
    ) -> Estimate[float]:
        """The log of the total weight of the states that agree with the evidence.

        Parameters
        ----------
        evidence
            {label: value} for the units to hold fixed, every input among them.
        method
            "auto", "exact" or "ais".

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> round(program.log_partition().value, 4)  # log(3 + e)
        1.7437
        """
        effort = Effort(chains, sweeps, target_error=target_error)
        query = self._ask(Question.LOG_Z, method, effort, temperature, rng, executor)
        return queries.log_partition(query, evidence).announced()

    @_query
    def log_prob(
        self,
        X: Any,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        target_error: float | None = None,
    ) -> Estimate[Array]:
        """The (rows,) log-probabilities of rows, each given its inputs.

        Parameters
        ----------
        X
            (rows, observed units). Hidden units and missing values are summed out.
        method
            "auto", "exact", "ais", which errs high, or "raise", which tends to err low.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> program.log_prob([[1, 1], [0, 1]]).value.round(2)
        array([-0.74, -1.74])
        """
        effort = Effort(chains, sweeps, target_error=target_error)
        query = self._ask(Question.LOG_PROB, method, effort, temperature, rng, executor)
        return queries.log_prob(query, X).announced()

    @_query
    def free_energy(
        self,
        X: Any,
        *,
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
    ) -> Estimate[Array]:
        """The (rows,) values of -log sum_h exp(-E(x, h) / T): -`log_prob`, less log Z.

        Lower is likelier. It needs no log Z, so it is exact whenever the hidden units and missing
        values of a row can be summed out, as in any RBM. Otherwise those sums are estimated.

        Parameters
        ----------
        X
            (rows, observed units).

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 2.0, "a": -0.5}))
        >>> program.free_energy([[1, 1], [1, 0]]).value
        array([-1.5,  0.5])
        """
        query = self._ask(Question.LOG_PROB, "auto", Effort(), temperature, rng, executor)
        return queries.free_energy(query, X).announced()

    @_query
    def log_likelihood(
        self,
        X: Any,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        target_error: float | None = None,
    ) -> Estimate[float]:
        """The mean of `log_prob`, which takes the same arguments.

        `diagnostics["row_stderr"]` is the error from having only these rows.

        Parameters
        ----------
        X
            (rows, observed units). NaN is summed out.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> round(program.log_likelihood([[1, 1], [0, 1]]).value, 2)
        -1.24
        """
        effort = Effort(chains, sweeps, target_error=target_error)
        query = self._ask(Question.LOG_PROB, method, effort, temperature, rng, executor)
        return likelihood.mean_of(queries.log_prob(query, X)).announced()

    @_query
    def marginals(
        self,
        evidence: Evidence = None,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Estimate[dict[Label, Any]]:
        """{label: its (states,) probabilities, or a Gaussian's (mean, variance)}.

        Parameters
        ----------
        evidence
            {label: value} for the units to hold fixed, every input among them.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> program.marginals({"a": 1}).value["b"].round(2)
        array([0.27, 0.73])
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        query = self._ask(Question.MEANS, method, effort, temperature, rng, executor)
        return queries.marginals(query, evidence).announced()

    @_query
    def moments(
        self,
        X: Any = None,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Estimate[dict[Scope, float]]:
        """{labels: expectation} for each factor.

        Parameters
        ----------
        X
            (rows, observed units), to clamp to and average over. None leaves all units free.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> round(program.moments().value["a", "b"], 2)
        0.48
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        refuse_constraints("moments", self._model)
        query = self._ask(Question.AVERAGES, method, effort, temperature, rng, executor)
        return expectations.moments(query, self._rows(X)).announced()

    @_query
    def interactions(
        self,
        n: int = 10,
        *,
        order: int = 3,
        reference: Evidence = None,
        every_state: bool = False,
        temperature: float = 1.0,
        data: Any = None,
        fitted_by: Literal["likelihood", "pseudolikelihood"] | Mapping[str, Any] | None = None,
        resamples: int | None = None,
        rng: Seed = None,
    ) -> Interactions:
        """The strongest pairs and triplets of columns, with the hidden units summed out exactly.

        Parameters
        ----------
        n
            How many of each order.
        order
            The most columns in one interaction: 2, 3 or 4.
        reference
            {label: value} to measure changes from, in place of a column's usual value.
        every_state
            List all categories, not only the strongest for a set of columns.
        data, fitted_by
            For standard errors: the training rows, and the objective or the options of `fit`. See
            docs/report.md.
        resamples
            Find the errors by this many fits to resampled rows. By default 50, where needed.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> [(term.labels, term.coefficient) for term in program.interactions()]
        [(('a', 'b'), 1.0)]
        """
        refuse_constraints("interactions", self._model)
        query = self._ask(Question.LOG_Z, "exact", Effort(), temperature, rng, None)
        return queries.interactions(
            query,
            n,
            order,
            reference,
            flag("every_state", every_state),
            data,
            fitted_by,
            resamples,
            temperature,
        )

    @_query
    def thermodynamics(
        self,
        temperatures: Any,
        evidence: Evidence = None,
        *,
        method: MethodLike = "auto",
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Thermodynamics:
        """Free energy, energy, entropy, heat capacity and spins' order, at each temperature.

        Parameters
        ----------
        temperatures
            A list of numbers above 0.
        evidence
            {label: value} for the units to hold fixed, every input among them.
        method
            "auto", "exact" or "ais"; or "gibbs" or "tempering", for the energy alone.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> program.thermodynamics([0.5, 1]).energy.value.round(2)
        array([-0.71, -0.48])
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        runtime, given = self._on(executor), self._given(evidence)
        require_numeric(model := tabulated(self._model))
        curves = thermodynamics(model, runtime, method, effort, rng, temperatures, given)
        curves.energy.announced()
        return curves

    @_query
    def sample(
        self,
        n: int = 1,
        evidence: Evidence = None,
        *,
        hidden: bool = False,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
    ) -> Any:
        """(n, observed units) draws; a DataFrame for a model of named columns.

        Parameters
        ----------
        n
            How many rows to draw.
        evidence
            {label: value} for the units to hold fixed, every input among them.
        hidden
            Give a column for each of `model.labels`, the hidden units too.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
        >>> program.sample(4, rng=0).shape
        (4, 3)
        """
        effort = Effort(chains, burn_in=burn_in, thin=thin)
        query = self._ask(Question.SAMPLES, method, effort, temperature, rng, executor)
        return queries.sample(query, n, evidence, flag("hidden", hidden))

    @_query
    def trace(
        self,
        draws: int,
        evidence: Evidence = None,
        *,
        initial: Any = None,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
    ) -> states.Trace:
        """The (draws, chains, units) `states` of chains, with their `r_hat` and `ess`.

        Parameters
        ----------
        draws
            How many states to record from each chain.
        evidence
            {label: value} for the units to hold fixed, every input among them.
        initial
            One state of all units, or (chains, units) states, to start from.
        method
            "gibbs", which "auto" stands for here, or "tempering".

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
        >>> program.trace(50, chains=8, burn_in=10, rng=0).states.shape
        (50, 8, 5)
        """
        effort = Effort(chains, burn_in=burn_in, thin=thin)
        query = self._ask(Question.TRACE, method, effort, temperature, rng, executor)
        return states.trace(query, draws, self._given(evidence), initial)

    @_query
    def map(
        self,
        evidence: Evidence = None,
        *,
        maximize: bool = False,
        executor: "Executor | None" = None,
    ) -> states.Minimum:
        """A most probable (units,) `state` given the evidence, exactly, and its `energy`.

        Parameters
        ----------
        evidence
            {label: value} for the units to hold fixed, every input among them.
        maximize
            Seek the highest value of the problem's own objective, as `anneal` does.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> program.map().state.tolist()
        [1, 1]
        """
        query = self._ask(Question.LOG_Z, "exact", Effort(), 1.0, None, executor)
        return states.most_probable(query, self._given(evidence), flag("maximize", maximize))

    def cost(self, evidence: Evidence = None) -> Cost:
        """The `width`, `seconds` and `memory` of an exact log Z; past the budget, a `BudgetError`.

        Parameters
        ----------
        evidence
            {label: value} for the units to hold fixed, every input among them.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
        >>> program.cost().seconds < 1
        True
        """
        require_numeric(self._model)
        clamped, _ = given(self._model, self._given(evidence))
        return self._on(None).engine(tabulated(self._model), clamped, 1).cost

    @_query
    def anneal(
        self,
        evidence: Evidence = None,
        *,
        reads: int | None = None,
        sweeps: int | None = None,
        seconds: float | None = None,
        temperatures: Any = None,
        initial: Any = None,
        maximize: bool = False,
        descend: bool = True,
        rng: Seed = None,
        executor: "Executor | None" = None,
    ) -> minimisation.Solutions:
        """(reads, units) `states` of low energy, by simulated annealing. See docs/annealing.md.

        Parameters
        ----------
        evidence
            {label: value} for the units to hold fixed, every input among them.
        reads
            Independent chains; 64 by default.
        sweeps
            Metropolis sweeps of each; 1,000 by default.
        seconds
            Run ever longer rounds, or rounds of `sweeps`, this long, and keep the best.
        temperatures
            (hot, cold), or a schedule to spread over the sweeps. By default, a range
            that suits the weights.
        initial
            One state of all units, or (reads, units) states, to start from.
        maximize
            Seek the highest value of the problem's own objective.
        descend
            End each read in a local minimum, from the best state that its chain saw.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> program.anneal(sweeps=10, rng=0).best_energy
        -1.0
        """
        return minimisation.anneal(
            self._model,
            self._on(executor),
            reads=reads,
            sweeps=sweeps,
            seconds=seconds,
            temperatures=temperatures,
            initial=initial,
            evidence=self._given(evidence),
            maximize=maximize,
            descend=descend,
            rng=rng,
        )

    @_query
    def transform(
        self,
        X: Any,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Array:
        """(rows, hidden units) posterior means; a categorical unit has a column for each state.

        Parameters
        ----------
        X
            (rows, observed units). Missing values are summed out.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
        >>> program.transform([[0, 1, 1]]).shape
        (1, 2)
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        query = self._ask(Question.MEANS, method, effort, temperature, rng, executor)
        return prediction.transform(query, self._rows(X))

    @_query
    def reconstruct(
        self,
        X: Any,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Any:
        """The visible units' means given `transform(X)`, or a categorical one's likeliest state.

        Parameters
        ----------
        X
            (rows, observed units), which is the result's shape too.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.rbm(3, 2, rng=0))
        >>> program.reconstruct([[0, 1, 1]]).round(1)
        array([[0.5, 0.5, 0.5]])
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        query = self._ask(Question.MEANS, method, effort, temperature, rng, executor)
        return queries.reconstruct(query, X)

    @_query
    def impute(
        self,
        X: Any,
        how: str = "mode",
        *,
        probabilities: bool = False,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Any:
        """`X` with its missing values filled in, and every other cell as it was.

        Parameters
        ----------
        X
            (rows, observed units), or a table.
        how
            "mode" or "mean" of each cell, or one joint "draw" for each row.
        probabilities
            Give a DataFrame with more columns, which say how sure each fill is.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
        >>> program.impute([[1, float("nan")]], "mean").round(2)
        array([[1.  , 0.73]])
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        question = Question.SAMPLES if isinstance(how, str) and how == "draw" else Question.MEANS
        query = self._ask(question, method, effort, temperature, rng, executor)
        return filling.impute(query, X, how, flag("probabilities", probabilities))

    @_query
    def predict(
        self,
        inputs: Any,
        column: Any = None,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Any:
        """(rows, visible units): each one's likeliest value, or a Gaussian's mean.

        Parameters
        ----------
        inputs
            (rows, input units); or with `column`, rows of the model's table, which may have gaps.
        column
            The column to predict from the others, as a Series of likeliest labels or of means.

        Examples
        --------
        >>> import pgmbm
        >>> units = {"x": pgmbm.Unit(role="input")}
        >>> model = pgmbm.Model.from_terms({("x", "y"): 3, "y": -1}, units=units)
        >>> pgmbm.compile(model).predict([[0], [1]]).tolist()
        [[0], [1]]
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        query = self._ask(Question.MEANS, method, effort, temperature, rng, executor)
        if column is not None:
            return predictions.predict(query, inputs, column)
        return prediction.predict(query, inputs)

    @_query
    def predict_proba(
        self,
        inputs: Any,
        column: Any = None,
        *,
        method: MethodLike = "auto",
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
        chains: int | None = None,
        sweeps: int | None = None,
        burn_in: int | None = None,
        thin: int | None = None,
        target_error: float | None = None,
    ) -> Any:
        """(rows, visible units): P(1) of each; a categorical unit has a column for each state.

        Parameters
        ----------
        inputs
            (rows, input units); or with `column`, rows of the model's table, which may have gaps.
        column
            The column to predict from the others, as a DataFrame with a column for each of its
            labels or ranges.

        Examples
        --------
        >>> import pgmbm
        >>> units = {"x": pgmbm.Unit(role="input")}
        >>> model = pgmbm.Model.from_terms({("x", "y"): 3, "y": -1}, units=units)
        >>> pgmbm.compile(model).predict_proba([[0], [1]]).round(2).tolist()
        [[0.27], [0.88]]
        """
        effort = Effort(chains, sweeps, burn_in, thin, target_error)
        query = self._ask(Question.MEANS, method, effort, temperature, rng, executor)
        if column is not None:
            return predictions.predict_proba(query, inputs, column)
        return prediction.predict_proba(query, inputs)

    @_query
    def decide(
        self,
        X: Any,
        columns: Any,
        loss: Any,
        *,
        among: Any = None,
        temperature: float = 1.0,
        rng: Seed = None,
        executor: "Executor | None" = None,
    ) -> Any:
        """(rows, columns): the joint value of least expected loss, given the rest of each row.

        Parameters
        ----------
        X
            (rows, observed units), or a table. It may have gaps, and `columns` may be blank.
        columns
            A selection of visible units. Of a table, one column gives a Series, and a list gives a
            DataFrame.
        loss
            "zero_one", "absolute", "squared", "great_circle", a function of (truth, guess), or
            the matrix of its values.
        among
            (candidates, columns) values, one of which is taken to be the truth. By default, every
            joint state.

        Examples
        --------
        >>> import pgmbm
        >>> program = pgmbm.compile(pgmbm.Model.from_terms({("cough", "ill"): 2, "ill": -3}))
        >>> rows = [[0, float("nan")], [1, float("nan")]]
        >>> program.decide(rows, "ill", [[0, 1], [10, 0]]).tolist()  # a miss costs ten alarms
        [[0], [1]]
        """
        query = self._ask(Question.LOG_PROB, "auto", Effort(), temperature, rng, executor)
        return decisions.decide(query, X, columns, loss, among)

    def _rows(self, data: Any) -> Any:
        return values_of(unit_rows(self._model, data))

    def _given(self, evidence: Evidence) -> Evidence:
        return encode_evidence(self._model, evidence).single_values

    def _ask(
        self,
        question: Question,
        method: MethodLike,
        effort: Effort,
        temperature: float,
        rng: Seed,
        executor: "Executor | None",
    ) -> Query:
        require_numeric(model := tabulated(self._model))
        return ask(model, self._on(executor), question, method, effort, temperature, rng)

    def _on(self, executor: "Executor | None") -> Runtime:
        return self._runtime if executor is None else replace(self._runtime, executor=executor)

    def __repr__(self) -> str:
        return f"<Program of {self._model!r}, backend {self._runtime.backend!r}>"
