"""Running a spec: build, train, evaluate, and only then write."""

import dataclasses
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.infer.cluster import Executor, check_executor
from pgmbm.infer.estimate import Estimate
from pgmbm.ir.arguments import as_path, flag
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import CollapseError, InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.ir.views import Tabular
from pgmbm.program import Program, compile
from pgmbm.report import write_report
from pgmbm.sequences import potts
from pgmbm.spec.build import build_model
from pgmbm.spec.data import Rows, load_data
from pgmbm.spec.evaluations import check_evaluations, evaluate
from pgmbm.spec.families import read_family, run_family
from pgmbm.spec.measures import Metrics
from pgmbm.spec.outputs import CHECKPOINT, RunFolder, resolved
from pgmbm.spec.parse import Parsed, SpecSource, parse
from pgmbm.spec.schema import chosen
from pgmbm.tables.matrices import Table, stacked_rows, take_rows
from pgmbm.train.checkpoints import Checkpoint
from pgmbm.train.history import History


@dataclasses.dataclass(frozen=True)
class Result(Tabular):
    """What a spec gave.

    Attributes
    ----------
    model
        After its passes and training.
    metrics
        {name: value}, as in metrics.json.
    history
        Of the training; None if the spec does not train, or its model is `potts`.

    Examples
    --------
    >>> import pgmbm
    >>> spec = {"model": {"terms": [{"units": ["a", "b"], "weight": 1}]}, "evaluate": ["log_z"]}
    >>> result = pgmbm.run(spec)
    >>> result.model.n_units, result.history
    (2, None)
    """

    model: Model
    metrics: Metrics
    history: History | None

    def _records(self) -> Any:
        return [{"metric": name, "value": value} for name, value in self.metrics.items()]


def run(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    executor: "Executor | None" = None,
    progress: bool | None = None,
) -> Result:
    """Build, train and evaluate what a spec describes. See docs/specs.md.

    Parameters
    ----------
    spec
        A YAML, TOML or JSON file, or a mapping of the same content.
    overrides
        {dotted key: value}, such as {"train.epochs": 5}.
    out
        A folder for model.npz, metrics.json, the resolved spec.yaml and report.html, which are
        written once all is done. Training keeps a checkpoint there.
    resume
        Go on from that checkpoint.
    overwrite
        Replace the results of another spec or other data in `out`.
    executor
        Workers for the evaluations, and for training that has `parts`.
    progress
        Whether training shows its progress.

    Examples
    --------
    >>> import pgmbm
    >>> spec = {"model": {"terms": [{"units": ["a", "b"], "weight": 1}]}, "evaluate": ["log_z"]}
    >>> round(pgmbm.run(spec).metrics["log_z"], 2)
    1.74
    """
    check_executor(executor)
    parsed, folder, overwrite = parse(spec, overrides), None, flag("overwrite", overwrite)
    if out is not None:
        folder = RunFolder(as_path(out), parsed, resume=resume, overwrite=overwrite)
    elif resume:
        raise InvalidValueError("resume needs out, the folder of the run to go on with")
    if parsed.spec.sweep is not None:
        warn("this runs the spec without its sweep section; pgmbm sweep runs the grid")
    if parsed.spec.model.potts is not None:
        found = run_family(parsed, read_family(parsed), folder, resume=resume, progress=progress)
        return Result(*found, None)
    data = load_data(parsed)
    return run_loaded(parsed, data, folder, resume=resume, progress=progress, executor=executor)


def run_loaded(
    parsed: Parsed,
    data: Mapping[str, Rows],
    folder: RunFolder | None,
    *,
    resume: bool,
    progress: bool | None,
    executor: "Executor | None" = None,
    scores_collapse: bool = False,
    checkpoint: Checkpoint | None = None,
) -> Result:
    """As `run`, for a spec whose data has been read.

    A sweep compares collapsed runs too, and has a checkpoint for each but no `RunFolder`.
    """
    building, training, binarizing, evaluating = _streams(parsed)
    model = build_model(parsed, data, building)
    _check_model(parsed, model)
    check_evaluations(parsed, model)
    scored = _rows_to_score(parsed, model, data, binarizing)
    if folder is not None:
        folder.keep_users_files()
    metrics: Metrics = {"n_units": model.n_units, "n_weights": model.n_weights}
    history = log_z = None
    if parsed.spec.train is not None or parsed.spec.evaluate:
        machine = {key: getattr(parsed.spec, key) for key in ("backend", "threads", "budget")}
        program = compile(model, executor=executor, **machine)
        keeping = {"checkpoint": checkpoint or _checkpoint(parsed, folder), "resume": resume}
        try:
            history = _train(parsed, program, data, training, progress=progress, **keeping)
        except CollapseError as error:
            if not scores_collapse:
                if folder is not None:
                    best, last = folder.write_collapsed(error.best, error.last)
                    error.add_note(f"They are kept in {best} and {last}.")
                raise
            history, metrics["collapsed"] = error.history, True
            program = compile(error.last, executor=executor, **machine)
        model = program.model
        metrics["n_weights"] = model.n_weights
        metrics |= _training_metrics(history) if history is not None else {}
        try:
            if model.encoding is not None:  # the rows are encoded already
                program = compile(model.without_encoding(), executor=executor, **machine)
            seed = int(evaluating.integers(2**63))
            measured, log_z = evaluate(parsed, program, scored, seed, data.get("train"))
            metrics |= measured
        except BaseException as error:
            if folder is not None and history is not None:
                error.add_note(f"The trained model is kept in {folder.write_unscored(model)}.")
            raise
    if folder is not None:
        folder.write(parsed.spec, model, metrics)
        _report(folder.path / "report.html", Result(model, metrics, history), data, log_z)
    return Result(model, metrics, history)


def untrained_model(spec: SpecSource, overrides: Mapping[str, Any]) -> Model:
    """The model that `run` would start to train."""
    parsed = parse(spec, overrides)
    if parsed.spec.model.potts is not None:
        return potts(read_family(parsed))
    return build_model(parsed, load_data(parsed), _streams(parsed)[0])


def _report(
    path: Path, result: Result, data: Mapping[str, Rows], log_z: Estimate[Any] | None
) -> None:
    rows = next(iter(data.values()), None)
    if rows and rows.encoding and (held := data.get("valid")) and held.source is rows.source:
        rows = _rejoined(rows, held)
    write_report(
        path,
        result.model,
        metrics=result.metrics,
        history=result.history,
        data=rows and rows.table,
        sample_weight=rows and rows.weights,
        row_numbers=rows and rows.numbers,
        log_z=log_z,
    )


def _rejoined(rows: Rows, held: Rows) -> Rows:
    """In the order of their file, since a surprising row may be among those held out."""
    if rows.numbers is None or held.numbers is None or hasattr(rows.table.values, "tocsr"):
        return rows
    order = np.argsort(numbers := np.append(rows.numbers, held.numbers))
    weights = None
    if rows.weights is not None and held.weights is not None:
        weights = np.append(rows.weights, held.weights)[order]
    table = take_rows(stacked_rows([rows.table, held.table]), order)
    return dataclasses.replace(rows, table=table, weights=weights, numbers=numbers[order])


def _streams(parsed: Parsed) -> list[np.random.Generator]:
    """One for each stage, so that a change to one leaves the draws of the others alone."""
    return np.random.default_rng(parsed.spec.seed).spawn(4)


def _check_model(parsed: Parsed, model: Model) -> None:
    if parsed.spec.train is None and parsed.spec.evaluate and (names := model.symbols):
        with parsed.at("model"):
            raise InvalidValueError(
                f"it has unbound symbols ({', '.join(names)}); give them values under "
                f"parameters, or with --param {names[0]}=1"
            )


def _rows_to_score(
    parsed: Parsed, model: Model, data: Mapping[str, Rows], rng: np.random.Generator
) -> dict[str, Table]:
    """Checked now, so that a fault in them does not wait for the end of training."""
    found = {}
    for number, step in enumerate(parsed.spec.evaluate):
        split = getattr(chosen(step), "on", None)
        if split is not None and split not in found:
            with parsed.at("evaluate", number):
                rows = _required(data, split)
            with parsed.at("data", split):
                found[split] = rows.fixed(rng)
                streamed_rows(model.units, found[split], missing=True)
    return found


def _required(data: Mapping[str, Rows], split: str) -> Rows:
    if split not in data:
        raise InvalidValueError(f"this needs data.{split}, which the spec does not give")
    return data[split]


def _train(
    parsed: Parsed,
    program: Program,
    data: Mapping[str, Rows],
    rng: np.random.Generator,
    **keywords: Any,
) -> History | None:
    if parsed.spec.train is None:
        return None
    options, units = dataclasses.asdict(parsed.spec.train), program.model.units
    with parsed.at("train"):
        rows = _required(data, "train")
    is_exact = parsed.spec.train.objective().is_exact
    table = rows.fixed(rng) if is_exact else rows.table
    if rows.source.binarize == "sample" and not is_exact:
        options["binarize"] = "sample"
    with parsed.at("data", "train"):
        values = (
            table if rows.encoding else streamed_rows(units, table, fractions=True, missing=True)
        )
    if options["patience"] or options["validate_every"]:
        with parsed.at("train"):
            valid = _required(data, "valid")
        with parsed.at("data", "valid"):
            held = valid.fixed(rng.spawn(1)[0])
            keywords["valid"] = held if valid.encoding else streamed_rows(units, held, missing=True)
    with parsed.at("train"):
        return program.fit(values, rng=rng, sample_weight=rows.weights, **keywords, **options)


def _checkpoint(parsed: Parsed, folder: RunFolder | None) -> Checkpoint | None:
    """Training itself knows its data, model and options. The rest helps to name a change."""
    if folder is None:
        return None
    spec = resolved(parsed.spec)
    context = {key: spec[key] for key in ("seed", "parameters", "passes")}
    return Checkpoint(folder.path / CHECKPOINT, context | {"model.units": spec["model"]["units"]})


def _training_metrics(history: History) -> Metrics:
    metrics = {"epochs": len(history), "train_seconds": history.seconds, "backend": history.backend}
    if history.stopped_by != "epochs":
        metrics["stopped_by"] = history.stopped_by
    if history.best_epoch != len(history):
        metrics["best_epoch"] = history.best_epoch
    if history.moments is None:
        return metrics
    return metrics | {"converged": history.converged, "moments_met": history.moments.met}
