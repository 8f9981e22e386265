"""`fit`: plan a spec for a table, run it, and say what came of it."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from os import PathLike
from typing import Any
from warnings import catch_warnings, filterwarnings

from pgmbm.infer.runtime import Runtime
from pgmbm.ir.arguments import as_path, flag, mapping, positive
from pgmbm.ir.errors import InvalidValueError, PgmbmWarning
from pgmbm.ir.views import table
from pgmbm.program import Program
from pgmbm.spec.outputs import RunFolder
from pgmbm.spec.planning import HELD_OUT, FitPlan, plan
from pgmbm.spec.run import Result, run_loaded
from pgmbm.tables.cells import as_cells
from pgmbm.tables.encoding.table import warn_of_guesses
from pgmbm.tables.read_options import ReadOptions

#: What a limit keeps back from training, for scoring and the report: a share, and seconds.
_SCORING_SHARE, _REPORT_SECONDS = 0.15, 2.5
#: What stands in a spec for the file of rows that had none.
_IN_MEMORY = "a table in memory"


class Fitted(Program):
    """The `Program` that `fit` gives. `print` it to see its columns and its scores.

    Attributes
    ----------
    metrics
        {name: value}, as in metrics.json.
    history
        Of the training; None for a model made of regressions.
    """

    metrics: Mapping[str, Any]
    history: Any

    def __init__(self, result: Result, runtime: Runtime, summary: str) -> None:
        super().__init__(result.model, runtime)
        self.metrics, self.history, self._summary = result.metrics, result.history, summary

    def __str__(self) -> str:
        return "\n\n".join(map(str, filter(None, [self.model.encoding, self._summary])))

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"


def fit(
    data: Any,
    *,
    valid: Any = None,
    test: Any = None,
    types: Mapping[Any, str] | None = None,
    na: Sequence[Any] | None = None,
    blocks: int | None = None,
    group: str | None = None,
    weight: str | None = None,
    seconds: float | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    seed: int = 0,
    backend: str = "auto",
    threads: int | None = None,
) -> Fitted:
    """Learn a model of a table, with nothing to tune, as `pgmbm fit` does. See docs/fit.md.

    Parameters
    ----------
    data
        A data frame, a mapping of columns, an array, or the path of a data file. Cells may be
        missing.
    valid, test
        Rows to hold out in place of a tenth of `data`, and rows that are only scored.
    types
        {column: type}, to overrule a guess. See docs/columns.md.
    na
        The spellings of a missing value, such as ``[-999, "refused"]``.
    blocks, group
        Hold out whole runs of a time series that is cut into so many, or whole groups of a column.
    weight
        The column of sample weights.
    seconds
        Aim to end within this time.
    out, overwrite
        A folder for model.npz, metrics.json, spec.yaml and report.html, and whether to replace
        another run's. Without it, nothing is written.
    seed, backend, threads
        As in a spec.

    Returns
    -------
    Fitted
        A `Program`, with the `metrics` of the rows that were held out.

    Examples
    --------
    >>> import pgmbm
    >>> fitted = pgmbm.fit({"mass": [40, 80, 90] * 10, "size": ["small", "large", "large"] * 10})
    >>> fitted.marginals({"mass": ">50"}).value["size"].idxmax()
    'large'
    """
    began = time.perf_counter()
    if seconds is not None:
        positive("seconds", seconds)
    ways = {name: way for name, way in (("blocks", blocks), ("group", group)) if way is not None}
    if len(ways) + (valid is not None) > 1:
        raise InvalidValueError("give only one of valid, blocks and group")
    section: dict[str, Any] = {"types": dict(mapping("types", types)), "weight": weight}
    section |= {"validation": HELD_OUT | ways} if valid is None else {}
    reading, tables = ReadOptions(na=na), {}
    for split, rows in (("train", data), ("valid", valid), ("test", test)):
        if isinstance(rows, str | PathLike):
            section[split] = {"path": str(rows), **reading.given()}
        elif rows is not None or split == "train":
            section[split] = {"path": _IN_MEMORY, **reading.given()}
            tables[split] = as_cells(rows, reading)
    machine = {"seed": seed, "backend": backend, "threads": threads}
    planned = plan(section, machine, seconds, None, tables=tables)
    if encoding := planned.data["train"].encoding:
        warn_of_guesses(encoding)
    folder, asked = None, planned.parsed({"train.seconds": seconds})
    if out is not None:
        folder = RunFolder(
            as_path(out), asked, resume=False, overwrite=flag("overwrite", overwrite)
        )
    result = run_plan(planned, folder, seconds, began, resume=False, progress=None)
    return Fitted(result, Runtime(backend, threads), outcome(planned, result))


def run_plan(
    planned: FitPlan,
    folder: RunFolder | None,
    seconds: float | None,
    began: float,
    *,
    resume: bool,
    progress: bool | None,
) -> Result:
    """`seconds` count from `began`."""
    limit = {}
    if seconds is not None:
        left = (1 - _SCORING_SHARE) * seconds - _REPORT_SECONDS - (time.perf_counter() - began)
        limit["train.seconds"] = round(max(left, 0.2 * seconds), 1) or seconds
    with catch_warnings():
        # Any two labels that exclude each other cause this, and the recipe's decay is the remedy.
        filterwarnings("ignore", "the best weight is infinite", PgmbmWarning)
        parsed = planned.parsed(limit)
        return run_loaded(parsed, planned.data, folder, resume=resume, progress=progress)


def outcome(planned: FitPlan, result: Result) -> str:
    scored = [split for split in planned.data if split != "train"]
    heading = ["log-likelihood a row", "this model", "independent columns", "gain"]
    *how, remark = _training(planned, result, has_test="test" in scored)
    scores = table([heading, *(_scores(result.metrics, split) for split in scored)])
    errors = "Each +/- is one standard error, with that from having only these rows."
    return "\n".join(filter(None, [*how, scores, errors * ("+/-" in scores), remark]))


def _training(planned: FitPlan, result: Result, *, has_test: bool) -> Iterator[str]:
    """How the model was learnt, and last what that means for the valid rows' score."""
    count, history = result.metrics["n_weights"], result.history
    if history is None:
        links = sum(len(group) * (group.order - 1) for group in result.model.table_groups)
        yield f"a regression for each column, with {links:,} link{'s' * (links != 1)} in all"
        rows, most = len(planned.data["train"].table), planned.spec["passes"][0]["regressions"]
        is_cut = rows > most["max_rows"]
        yield f"It learnt from {most['max_rows']:,} of the rows; more seconds allow more." * is_cut
        return
    train = planned.spec["train"]
    how = "exact gradients" if train["method"] == "exact" else "persistent chains"
    yield (
        f"{count:,} weight{'s' * (count != 1)}, trained by {how}; "
        f"kept epoch {history.best_epoch:,} of {len(history):,}"
    )
    if history.stopped_by == "seconds":
        yield "--seconds cut the training short, so another run may differ"
    if "patience" in train:
        remedy = "" if has_test else "; --test scores other rows"
        yield f"The valid rows chose when to stop, so their score errs high{remedy}."
    else:
        yield "There was no time to score the valid rows on the way, so nothing stopped early."


def _scores(metrics: Mapping[str, Any], split: str) -> list[str]:
    name = f"{split}_log_likelihood"
    own, baseline = metrics[name], metrics[f"{split}_independent_log_likelihood"]
    error = math.hypot(metrics[f"{name}_stderr"], metrics.get(f"{name}_row_stderr", math.nan))
    how = "exact sums" if metrics[f"{name}_exact"] else "AIS"
    gain = _with_error(f"{own - baseline:+.3f}", metrics.get(f"{name}_gain_stderr", math.nan))
    return [split, f"{_with_error(f'{own:.3f}', error)} ({how})", f"{baseline:.3f}", gain]


def _with_error(value: str, error: float) -> str:
    return value if math.isnan(error) else f"{value} +/- {error:.2g}"
