"""Running the cells that a sweep's folder lacks, and then writing its table and figures."""

import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pgmbm.infer.cluster import Executor, ExecutorError, as_they_end, check_executor, compute
from pgmbm.io.files import check_folder, check_outputs, replacing
from pgmbm.ir.arguments import as_path, flag, mapping
from pgmbm.ir.errors import InvalidValueError, PgmbmError, unknown, warn
from pgmbm.ir.views import Tabular
from pgmbm.spec import outputs
from pgmbm.spec.outputs import input_files
from pgmbm.spec.parse import SpecSource
from pgmbm.spec.sweeps import choice, figures, table
from pgmbm.spec.sweeps.cells import (
    Cell,
    Finished,
    Outcome,
    Store,
    SweepPlan,
    describe,
    plan,
    run_cell,
    run_on_worker,
    wanted,
)

_TABLES = ("table.csv", "cells.csv", "table.md")


@dataclass(frozen=True)
class SweepResult(Tabular):
    """What a sweep gave.

    Attributes
    ----------
    rows, cells
        The lines of table.csv and cells.csv, ready for `pandas.DataFrame`.
    markdown
        The text of table.md.
    n_failed
        How many of the cells that were asked for failed.
    figures
        The files that were drawn.

    Examples
    --------
    >>> import pgmbm
    >>> spec = {"model": {"terms": [{"units": ["a", "b"], "weight": 1}]}, "evaluate": ["log_z"]}
    >>> result = pgmbm.sweep(spec | {"sweep": {"seeds": [0, 1]}})
    >>> len(result.rows), len(result.cells), result.n_failed
    (1, 2, 0)
    """

    rows: list[dict[str, Any]] = field(repr=False)
    cells: list[dict[str, Any]] = field(repr=False)
    markdown: str = field(repr=False)
    n_failed: int
    figures: list[Path]

    def _records(self) -> Any:
        return self.rows


def sweep(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | PathLike[str] | None = None,
    only: Mapping[str, Any] | None = None,
    replace_stale: bool = False,
    executor: "Executor | None" = None,
    progress: bool | None = None,
) -> SweepResult:
    """Run a spec at every point of its grid, for every seed and fold. See docs/sweeps.md.

    Parameters
    ----------
    spec, overrides
        As for `run`. The spec needs a `sweep` section.
    out
        A folder that keeps each cell as it ends, and its checkpoint until then, so that a later
        call does only the rest.
    only
        {axis, "seed" or "fold": the values to run}.
    replace_stale
        Run again the kept cells whose spec or data has changed, which are otherwise an error.
    executor
        Workers that run the cells.
    progress
        Report each cell as it ends.

    Examples
    --------
    >>> import pgmbm
    >>> spec = {"model": {"terms": [{"units": ["a", "b"], "weight": 1}]}, "evaluate": ["log_z"]}
    >>> spec["sweep"] = {"grid": {"model.terms.0.weight": [0, 1]}}
    >>> [round(row["log_z"], 2) for row in pgmbm.sweep(spec).rows]
    [1.39, 1.74]
    """
    check_executor(executor)
    flag("replace_stale", replace_stale)
    planned = plan(spec, overrides)
    cells = planned.cells
    chosen = wanted(mapping("only", only), [cell.labels for cell in cells])
    if not any(chosen):
        raise InvalidValueError(f"no cell has all of {describe(dict(only or {}))}")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory())) if out is None else as_path(out)
        store = Store(folder)
        _check_outputs(planned, store, folder)
        outcomes = [store.load(cell) for cell in cells]
        pending = [i for i, kept in enumerate(outcomes) if chosen[i] and kept.status != "done"]
        if not replace_stale:
            _refuse_stale([outcomes[i] for i in pending], folder)
        to_run = {i: cells[i] for i in pending}
        ending = _outcomes(to_run, store, executor, progress, is_kept=out is not None)
        try:
            for count, (index, outcome) in enumerate(stack.enter_context(closing(ending)), start=1):
                outcomes[index] = outcome
                if progress:
                    cell = f"[{count}/{len(pending)}] {describe(outcome.cell.labels)}"
                    print(f"{cell}: {outcome.reason or outcome.status}", file=sys.stderr)
        except (KeyboardInterrupt, ExecutorError) as stop:
            if out is not None and folder.is_dir():
                _write_tables(planned, outcomes, folder)
                stop.add_note(f"Finished cells are kept in {folder}; run it again to go on.")
            raise
        rows, cell_records, markdown = _write_tables(planned, outcomes, folder)
        drawn = [] if out is None else _draw(planned, outcomes, folder)
    failed = [outcomes[i] for i in pending if outcomes[i].status == "failed"]
    if planned.sweep.choose is not None:
        failed += choice.unmeasured(outcomes, planned.sweep.choose)
    if failed:
        first = f"{describe(failed[0].cell.labels)}: {failed[0].reason}"
        warn(f"{len(failed)} of {sum(chosen)} cells failed; the first is {first}")
    elif all(outcome.status == "done" for outcome in outcomes):
        known = table.metric_names(table.rows_of(outcomes))
        for name in (name for name in planned.sweep.columns or () if name not in known):
            warn(f"sweep.columns: {unknown('metric', name, known)}")
    return SweepResult(rows, cell_records, markdown, len(failed), drawn)


def _check_outputs(planned: SweepPlan, store: Store, folder: Path) -> None:
    names = [*_TABLES, *(f"{name}.png" for name in planned.sweep.figures)]
    inputs = {path for cell in planned.cells for path in input_files(cell.parsed().spec)}
    of_cells = (store.folder(cell) / name for cell in planned.cells for name in outputs.RESULTS)
    read = [planned.parsed.document.path, *inputs]
    check_folder(folder, names, read)
    check_outputs(of_cells, read)
    if not (folder / "cells").is_dir():
        outputs.keep_copies(folder, names)


def _refuse_stale(outcomes: list[Outcome], folder: Path) -> None:
    if stale := [outcome for outcome in outcomes if outcome.status == "stale"]:
        raise InvalidValueError(
            f"{folder} holds stale cells ({len(stale)}). At {describe(stale[0].cell.labels)}: "
            f"{stale[0].reason}. Use another folder, or --replace-stale to run them again"
        )


def _outcomes(
    cells: Mapping[int, Cell],
    store: Store,
    executor: "Executor | None",
    progress: bool | None,
    *,
    is_kept: bool,
) -> Generator[tuple[int, Outcome], None, None]:
    """Run cells and keep each as it ends. Its data is read first, to record what it ran on."""
    origins: dict[int, dict[str, Any]] = {}

    def kept(index: int, result: Callable[[], Finished]) -> tuple[int, Outcome]:
        try:
            found = result()
        except Exception as error:  # whatever ends one cell, the others go on
            return index, store.save_failure(cells[index], error)
        return index, store.save(cells[index], origins.pop(index), found)

    for index, cell in cells.items():
        try:
            origins[index] = store.origin(cell)
        except PgmbmError as error:
            yield index, store.save_failure(cell, error)
    ready = list(origins)
    items = ((cells[i], store.checkpoint(cells[i], origins[i]) if is_kept else None) for i in ready)
    if executor is None:
        for index, item in zip(ready, items, strict=True):
            yield kept(index, partial(compute, run_cell, *item, None if progress else False))
        return
    with closing(as_they_end(executor, run_on_worker, (), items)) as replies:
        for number, reply in replies:
            yield kept(ready[number], reply.result)


def _write_tables(
    planned: SweepPlan, outcomes: list[Outcome], folder: Path
) -> tuple[list[dict[str, Any]], list[dict[str, Any]], str]:
    rows, by_cell = table.rows_of(outcomes), list(map(table.cell_record, outcomes))
    if planned.sweep.choose is not None:
        rows = choice.chosen_rows(outcomes, planned.sweep.choose)
        winners = {outcome.folder for row in rows for outcome in row.done}
        for record, outcome in zip(by_cell, outcomes, strict=True):
            record["chosen"] = outcome.folder in winners
    by_row = table.row_records(rows)
    markdown = table.as_markdown(rows, planned.sweep.columns)
    contents = table.as_csv(by_row), table.as_csv(by_cell), markdown.encode()
    for name, content in zip(_TABLES, contents, strict=True):
        with replacing(folder / name) as file:
            file.write(content)
    return by_row, by_cell, markdown


def _draw(planned: SweepPlan, outcomes: list[Outcome], folder: Path) -> list[Path]:
    """A figure that cannot be drawn loses neither the table nor the others."""
    drawn = []
    for name, figure in planned.sweep.figures.items():
        path = folder / f"{name}.png"
        try:
            with planned.parsed.at("sweep", "figures", name):
                if figures.draw(figure, planned.sweep, table.rows_of(outcomes), path):
                    drawn.append(path)
        except PgmbmError as error:
            warn(f"a figure was not drawn: {error}")
        if path not in drawn:
            path.unlink(missing_ok=True)  # or it would stand beside a table that it does not show
    return drawn
