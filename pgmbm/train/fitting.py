"""One call of `fit`: check and prepare, run the loop, keep checkpoints, and report."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pgmbm import backends
from pgmbm.infer.cluster import Crew
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError, one_of, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters
from pgmbm.ir.units import Role
from pgmbm.train.checkpoints import Checkpoint, model_digest, run_identity
from pgmbm.train.estimator import Job
from pgmbm.train.exact import Exact
from pgmbm.train.history import Ending, Epoch, History
from pgmbm.train.learner import Local
from pgmbm.train.loop import Loop
from pgmbm.train.options import Training
from pgmbm.train.parts import Parts
from pgmbm.train.preparation import (
    break_symmetry,
    require_allowed,
    weighted_rows,
    with_base_rates,
    with_data_biases,
)
from pgmbm.train.progress import progress_bar
from pgmbm.train.shards import unloaded
from pgmbm.train.standardising import Scaling, log_factor, rescaled, standardised
from pgmbm.train.validation import Validation


def train(
    model: Model,
    data: Any,
    options: Training,
    runtime: Runtime,
    rng: np.random.Generator,
    *,
    valid: Any = None,
    log_factors: Array | None = None,
    valid_log_factors: Array | None = None,
    sample_weight: Any = None,
    checkpoint: Any = None,
    resume: bool = False,
    progress: bool | None = None,
) -> tuple[Model, History]:
    """`data` and `valid` hold the values of units.

    The log factors are what each row's log-probability gains in the scale of the user's table.
    """
    _check_request(model, options, valid, checkpoint, resume)
    data = unloaded(data) if options.parts else data
    rows = streamed_rows(model.units, data, fractions=True, missing=True)
    rows, row_weights = weighted_rows(rows, sample_weight)
    if len(rows) < (options.parts or 1):
        raise InvalidValueError(f"{options.parts} parts need a row each, and there are {len(rows)}")
    require_allowed(model, rows)
    job = Job(model, rows, options, runtime, rng)
    validation = None if valid is None else Validation(job, valid, valid_log_factors)
    saved = None
    if checkpoint is not None:
        checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        tables = {"the training data": rows, "the sample weights": row_weights}
        tables["the validation data"] = validation and validation.rows  # type: ignore[assignment]
        identity = run_identity(options, tables) | {"backend": runtime.backend}
        saved = checkpoint.open(identity, model, resume=resume)
    job, back = _prepared(job, row_weights)
    finish = partial(_in_data_units, back)
    arrays = backends.arrays_of(runtime.backend)
    crew = Crew(runtime.executor, options.parts) if options.parts else None
    with nullcontext() if saved is None else checkpoint.trusting(), arrays.within_memory():
        if saved is not None:
            if _has_one_backend(options):
                runtime = replace(runtime, backend=saved.header["backend"])
            job = replace(job, model=saved.models["current"], runtime=runtime)
        if options.method != "exact" and crew is None:
            job = replace(job, rows=arrays.resident(job.rows))
        learner = Local if crew is None else partial(Parts, crew=crew)
        loop = Loop(job, learner, row_weights, validation, finish)
        if saved is not None:
            loop.restore(saved)
    with (
        nullcontext() if checkpoint is None else checkpoint.telling_of_itself(),
        crew or nullcontext(),
        progress_bar(loop.n_rows, progress) as report,
        runtime.blas_threads(),
        arrays.within_memory(),
        np.errstate(over="ignore", invalid="ignore"),  # divergence has a message of its own
    ):
        while (ending := loop.ending) is None:
            loop.epoch(report)
            if checkpoint is not None and loop.ending is None and checkpoint.is_due():
                checkpoint.write(loop.saved())
        trained, moments = loop.model(), None
        estimator = loop.learner.estimator if isinstance(loop.learner, Local) else None
        if isinstance(estimator, Exact):
            fixed = loop.learner.coordinates.fixed
            moments = estimator.check(parameters(trained), row_weights, fixed)
    trained = finish(trained)
    if checkpoint is not None and loop.epochs:
        last = loop.saved()
        checkpoint.write(last._replace(header=last.header | {"result": model_digest(trained)}))
    _warn_of_shortfalls(loop, ending, trained.n_weights)
    epochs = tuple(loop.epochs)
    if isinstance(estimator, Exact):  # its likelihoods are yet to be put in the user's scale
        gain = 0.0 if back is None else log_factor(model.units, rows, row_weights, back)
        if log_factors is not None:
            gain += float(np.average(log_factors, weights=sample_weight))
        epochs = tuple(_raised(epoch, gain) for epoch in epochs)
    return trained, History(epochs, loop.learner.backend, ending, loop.best_epoch, moments)


def _raised(epoch: Epoch, gain: float) -> Epoch:
    known = epoch.log_likelihood
    return epoch if known is None else replace(epoch, log_likelihood=known + gain)


def _warn_of_shortfalls(loop: Loop, ending: Ending, n_weights: int) -> None:
    job = loop.learner.job
    options = job.options
    if options.prune and n_weights > options.prune.n_weights:
        remedy = "raise prune.fraction or prune.rounds"
        if ending == "seconds" or not options.epochs:
            remedy = f"raise {ending}"
        elif job.model.n_weights <= options.prune.n_weights:
            remedy = "undoing standardize added products of lower order; scale the data yourself"
        target = options.prune.n_weights
        warn(f"pruning stopped at {n_weights:,} weights, above {target:,}; {remedy}")
    if options.patience and loop.epochs and loop.best is None:
        warn(
            "no validation score was finite, so patience had no effect and the last weights are "
            "kept; log_prob gives -inf for the rows at fault"
        )
    if ending == "seconds" and len(loop.epochs) == loop.learner.n_steps == 1 < job.n_steps:
        warn(
            "seconds ran out in the first step, which includes any compiling, "
            "so next to nothing was learnt; raise seconds"
        )


def _check_request(
    model: Model, options: Training, valid: Any, checkpoint: Any, resume: bool
) -> None:
    if not (model.units.role == Role.VISIBLE).any() or not model.n_parameters:
        raise InvalidValueError("training needs a model with visible units and factors")
    if (idle := _unwired_hidden_unit(model)) is not None:
        raise InvalidValueError(
            f"the hidden unit {model.units.label(idle)!r} and the rest of its group are joined to "
            f"no observed unit, so they cannot learn; add terms or a pass, as in "
            f"compile(model, [pgmbm.passes.Dense()]), or leave them out"
        )
    if valid is None and (options.patience or options.validate_every):
        raise InvalidValueError("patience and validate_every need validation rows: give valid")
    one_of("value of resume", resume, (False, True))
    if resume and checkpoint is None:
        raise InvalidValueError("resume needs the path of a checkpoint")


def _unwired_hidden_unit(model: Model) -> int | None:
    """One from a group that no path of factors joins to the data.

    A sparse topology may leave single units out, and that is no mistake.
    """
    units = model.units
    scopes = [units.owners(g.index) for g in model.products.values() if g.order > 1]
    scopes += [g.index for g in model.table_groups]
    is_reached, n_before = units.role != Role.HIDDEN, 0
    while True:
        hidden = units.hidden
        idle = hidden[~np.isin(units.group[hidden], units.group[hidden[is_reached[hidden]]])]
        if not len(idle) or is_reached.sum() == n_before:
            return int(idle[0]) if len(idle) else None
        n_before = is_reached.sum()
        for index in scopes:
            is_reached[index[is_reached[index].any(axis=1)]] = True


def _has_one_backend(options: Training) -> bool:
    """If so, a resumed run keeps it, whatever "auto" would choose for more epochs.

    Otherwise each structure, or each phase of exact training, has a choice of its own.
    """
    return not (options.prune or options.rewire or options.method == "exact")


def _prepared(job: Job, row_weights: Array) -> tuple[Job, Scaling | None]:
    model, rows, back = job.model, job.rows, None
    if job.options.standardize:
        model, rows, back = standardised(model, rows)
    model = with_base_rates(model, rows, row_weights)
    if job.options.data_biases:
        model = with_data_biases(model, len(rows))
    model = break_symmetry(model, job.rng)
    return replace(job, model=model, rows=rows), back


def _in_data_units(back: Scaling | None, model: Model) -> Model:
    return model if back is None else rescaled(model, back)
