"""One call of `fit`: check and prepare, run the loop, keep checkpoints, and report."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pgmbm import backends
from pgmbm.infer.cluster import Crew
from pgmbm.infer.cluster.shards import unloaded
from pgmbm.infer.runtime import Runtime
from pgmbm.ir import ties
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import CollapseError, InvalidValueError, one_of, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters
from pgmbm.train import auto, preparation
from pgmbm.train.checkpoints import Checkpoint, model_digest, run_identity
from pgmbm.train.checks import Score
from pgmbm.train.clusters import with_clusters
from pgmbm.train.history import Ending, Epoch, History
from pgmbm.train.learner import Learner
from pgmbm.train.local_sgd import LocalSGD
from pgmbm.train.loop import Loop, Validation
from pgmbm.train.objective import Job
from pgmbm.train.options import Training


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
    preparation.require_trainable(model := ties.ready_to_learn(model))
    if model.notes.ties is not None:
        for name in ("prune", "rewire", "standardize", "weight_bound", "bias_bound"):
            if getattr(options, name):
                raise InvalidValueError(f"{name} would undo the ties between weights; leave it out")
    if valid is None and (options.patience or options.validate_every):
        raise InvalidValueError("patience and validate_every need validation rows: give valid")
    if one_of("value of resume", resume, (False, True)) and checkpoint is None:
        raise InvalidValueError("resume needs the path of a checkpoint")
    data = unloaded(data) if options.parts else data
    rows = streamed_rows(model.units, data, fractions=True, missing=True)
    rows, weights = preparation.weighted_rows(rows, sample_weight)
    if len(rows) < (options.parts or 1):
        raise InvalidValueError(f"{options.parts} parts need a row each, and there are {len(rows)}")
    preparation.require_allowed(model, rows)
    if checkpoint is not None:
        checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        options = checkpoint.continued(options) if resume else options
    job, saved = Job(model, rows, auto.settled(options, model, len(rows)), runtime, rng), None
    validation = None if valid is None else Validation(job, valid, valid_log_factors)
    if checkpoint is not None:
        identity = run_identity(options, rows, weights, validation and validation.rows)
        saved = checkpoint.open(identity | {"backend": runtime.backend}, model, resume=resume)
    job, back = prepared(job, weights)

    def finish(model: Model) -> Model:
        return model if back is None else preparation.rescaled(model, back)

    arrays = backends.arrays_of(runtime.backend)
    crew = Crew(runtime.executor, options.parts) if options.parts else None
    with nullcontext() if saved is None else checkpoint.blaming_the_file(), arrays.within_memory():
        if saved is not None:
            # The run keeps its backend, whatever "auto" would choose for more epochs, unless
            # each structure or each exact sum has a choice of its own.
            if not (options.prune or options.rewire or options.objective().is_exact):
                runtime = replace(runtime, backend=saved.header["backend"])
            job = replace(job, model=saved.models["current"], runtime=runtime)
        learner = Learner if crew is None else partial(LocalSGD, crew=crew)
        loop = Loop(job, learner, weights, validation, finish)
        if saved is not None:
            loop.restore(saved)
    with (
        nullcontext() if checkpoint is None else checkpoint.noting_how_to_resume(),
        crew or nullcontext(),
        _progress_bar(loop.n_rows, progress) as report,
        runtime.blas_threads(),
        arrays.within_memory(),
        np.errstate(over="ignore", invalid="ignore"),  # divergence has a message of its own
    ):
        while (ending := loop.ending) is None:
            loop.epoch(report)
            if checkpoint is not None and loop.ending is None and checkpoint.is_due():
                checkpoint.write(loop.saved())
        trained, objective = loop.model(), loop.learner.objective
        moments = objective.check_moments(parameters(trained), weights, loop.learner.map.fixed)
        match = loop.checks.match(loop.learner) if loop.best is None else None
    trained = preparation.with_hidden_rates(objective.without_zeros(trained), loop.learner.means)
    trained, epochs = with_clusters(finish(trained), rows), list(loop.epochs)
    if options.method == "auto" and not epochs and back is None:
        # Base rates mark a model as trained, and the next call would then not scale its weights.
        trained = replace(trained, notes=replace(trained.notes, base_rates=model.notes.base_rates))
    if checkpoint is not None and epochs:
        last = loop.saved()
        checkpoint.write(last._replace(header=last.header | {"result": model_digest(trained)}))
    _warn_of_shortfalls(loop, ending, trained.n_weights)
    gain = 0.0 if log_factors is None else float(np.average(log_factors, weights=sample_weight))
    log_volume = 0.0
    if back is not None:
        gain += preparation.log_factor(model.units, rows, weights, back)
        log_volume = float(np.log(back.scale[model.units.gaussians]).sum())
    rescaled = tuple(_in_users_scale(epoch, gain, log_volume) for epoch in epochs)
    found = moments, match, tuple(loop.backups)
    history = History(rescaled, objective.backend, ending, loop.best_epoch, *found)
    if error := _collapse(loop, gain):
        assert loop.checks.best is not None
        error.best, error.last, error.history = finish(loop.checks.best.model), trained, history
        raise error
    return trained, history


def _in_users_scale(epoch: Epoch, gain: float, log_volume: float) -> Epoch:
    if epoch.log_likelihood is None:
        return epoch
    log_z = None if epoch.log_z is None else epoch.log_z + log_volume
    return replace(epoch, log_likelihood=epoch.log_likelihood + gain, log_z=log_z)


def _collapse(loop: Loop, gain: float) -> CollapseError | None:
    """The error for a run that ends far below both its own best and independent columns."""
    checks, objective = loop.checks, loop.learner.job.options.objective()
    is_judged = objective.follows_likelihood and not objective.recovers and loop.best is None
    last = loop.epochs[-1].log_likelihood if loop.epochs else None
    if not is_judged or last is None or checks.best is None:
        return None
    if last > (independent := checks.independent(loop.learner.job.model)) - checks.margin:
        return None
    if loop.puts_off_first_score:
        checks.note_first(loop.learner)
    error = loop.epochs[-1].log_likelihood_stderr or 0.0
    if checks.fall(Score(last, error)) <= checks.margin:
        return None
    cause = "Its chains have probably lost a mode, whose weight then drifted unseen. "
    return CollapseError(
        f"training collapsed: the last weights score {'about ' * bool(error)}{last + gain:,.1f} "
        f"nats on training rows, against {independent + gain:,.1f} for independent columns and "
        f"{checks.best.score.value + gain:,.1f} after epoch {checks.best.epoch}. "
        f"{'' if objective.is_exact else cause}Lower learning_rate, or leave out method; checks=0 "
        f"accepts any result. The model is as it was before, and this error's best and last hold "
        f"those weights."
    )


def prepared(job: Job, weights: Array) -> tuple[Job, preparation.Scaling | None]:
    """The job to train on, and if that is standardised, the scaling that leads back."""
    model, rows, back = job.model, job.rows, None
    if job.options.standardize:
        model, rows, back = preparation.standardised(model, rows)
    model = preparation.with_base_rates(model, rows, weights)
    if job.options.data_biases:
        model = preparation.with_data_biases(model, len(rows))
    return replace(job, model=preparation.break_symmetry(model, job.rng), rows=rows), back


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
    if loop.backups and loop.best_epoch == 0:
        warn("no epoch improved on the first weights, so they are kept; lower any learning_rate")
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


@contextmanager
def _progress_bar(total_rows: int, show: bool | None) -> Iterator[Callable[[int, str], None]]:
    """Gives report(rows done, text). The bar is on stderr, and by default only on a terminal."""
    one_of("value of progress", show, (None, False, True))
    if not (sys.stderr is not None and sys.stderr.isatty() if show is None else show):
        yield lambda done, text: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.fields[rate]:,.0f} rows/s"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=total_rows, rate=0)

        def report(done: int, text: str) -> None:
            bar.update(task, completed=done, description=text, rate=bar.tasks[0].speed or 0)

        yield report
