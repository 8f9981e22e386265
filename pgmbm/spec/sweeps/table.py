"""A sweep's results: one row for each point of the grid, over its seeds and folds."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pgmbm.io.spelling import protect
from pgmbm.spec.sweeps.cells import Outcome, Point, describe

_QUALIFIERS = ("_stderr", "_exact", "_warnings", "_lower", "_upper")


@dataclass(frozen=True)
class Row:
    point: Point
    outcomes: list[Outcome]

    @property
    def done(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "done"]

    @property
    def status(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        parts = [f"{status}: {count}" for status, count in sorted(counts.items())]
        warned = ", warned" * any(map(_warnings, self.done))
        return (", ".join(parts) if len(counts) > 1 else self.outcomes[0].status) + warned

    def values(self, name: str) -> list[Any]:
        found = (outcome.metrics.get(name) for outcome in self.done)
        return [value for value in found if value is not None]

    def summary(self, name: str) -> Any:
        """The mean of numbers, the Monte Carlo error of that mean, or whether all flags hold."""
        values = self.values(name)
        if not values:
            return None
        if isinstance(values[0], bool):
            return all(values)
        if not is_number(values[0]):
            return "; ".join(dict.fromkeys(_joined(value) for value in values))
        if name.endswith("_stderr") and not name.endswith("_row_stderr"):
            return sum(value**2 for value in values) ** 0.5 / len(values)
        return statistics.mean(values)

    def spread(self, name: str) -> float | None:
        """The sample standard deviation between runs."""
        values = self.values(name)
        is_measured = len(values) > 1 and is_number(values[0]) and not name.endswith(_QUALIFIERS)
        return statistics.stdev(values) if is_measured and math.isfinite(sum(values)) else None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def rows_of(outcomes: Iterable[Outcome]) -> list[Row]:
    rows: dict[tuple[Any, ...], Row] = {}
    for outcome in outcomes:
        point = outcome.cell.point
        rows.setdefault(tuple(point.values()), Row(point, [])).outcomes.append(outcome)
    return list(rows.values())


def metric_names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for o in row.done for name in o.metrics))


def row_records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    names = metric_names(rows)
    spread = {name for name in names if any(row.spread(name) is not None for row in rows)}
    records = []
    for row in rows:
        record = row.point | {"status": row.status, "runs": len(row.done)}
        for name in names:
            column = _column(name, row.point)
            record[column] = row.summary(name)
            if name in spread:
                record[f"{column}_sd"] = row.spread(name)
        records.append(record)
    return records


def cell_record(outcome: Outcome) -> dict[str, Any]:
    labels = outcome.cell.labels
    metrics = {_column(name, labels): value for name, value in outcome.metrics.items()}
    tail = {"reason": outcome.reason, "folder": f"cells/{outcome.folder.name}"}
    return labels | {"status": outcome.status} | metrics | tail


def _column(name: str, point: Point) -> str:
    """A metric gives way to an axis of the same name, such as `epochs` or `backend`."""
    return f"metrics.{name}" if name in point else name


def as_csv(records: Sequence[dict[str, Any]]) -> bytes:
    names = list(dict.fromkeys(name for record in records for name in record))
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(map(protect, names))
    writer.writerows([_csv_value(record.get(name)) for name in names] for record in records)
    written = content.getvalue()
    # Without the mark, Excel takes UTF-8 for a local code page.
    return written.encode("utf-8" if written.isascii() else "utf-8-sig")


def _csv_value(value: Any) -> Any:
    value = _joined(value) if isinstance(value, list) else value
    return protect(value) if isinstance(value, str) and value else value


def _joined(value: Any) -> str:
    return "; ".join(map(str, value)) if isinstance(value, list) else str(value)


def as_markdown(rows: Sequence[Row], columns: Sequence[str] | None) -> str:
    if columns is None:
        columns = [name for name in metric_names(rows) if not name.endswith(_QUALIFIERS)]
    head = [*map(_escaped, [*rows[0].point, *columns]), "runs", "status"]
    body = [
        [
            *(str(v) if is_number(v) else _escaped(v) for v in row.point.values()),
            *(_shown(row, name) for name in columns),
            str(len(row.done)),
            row.status,
        ]
        for row in rows
    ]
    lines = ["| " + " | ".join(line) + " |" for line in (head, ["---"] * len(head), *body)]
    marks = {
        " ± ": "± is the Monte Carlo standard error.",
        " (sd ": "sd is the standard deviation between runs.",
        "≈": "≈ marks a figure from a sample of the units.",
    }
    key = " ".join(meaning for mark, meaning in marks.items() if mark in "".join(lines))
    notes = [
        f"- {_escaped(describe(outcome.cell.labels))}: {_escaped(note)}"
        for row in rows
        for outcome in row.outcomes
        for note in ([f"{outcome.status}: {outcome.reason}"] if outcome.reason else [])
        + _warnings(outcome)
    ]
    return "\n\n".join(filter(None, ["\n".join(lines), key, "\n".join(notes)])) + "\n"


def _warnings(outcome: Outcome) -> list[str]:
    lists = (value for name, value in outcome.metrics.items() if name.endswith("_warnings"))
    return list(dict.fromkeys(message for messages in lists for message in messages))


def _shown(row: Row, name: str) -> str:
    value = row.summary(name)
    if not is_number(value):
        return "" if value is None else _escaped(str(value))
    shown = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{5 if abs(value) >= 100 else 4}g}"
    if error := row.summary(f"{name}_stderr"):
        shown += f" ± {error:.2g}"
    elif row.summary(f"{name}_exact") is False:
        shown = f"≈{shown}"
    if spread := row.spread(name):
        shown += f" (sd {spread:,.0f})" if spread >= 10 else f" (sd {spread:.2g})"
    return shown


def _escaped(words: str) -> str:
    """As plain text on one line. An underscore inside a word means nothing to Markdown."""
    special = r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    return re.sub(special, r"\\\g<0>", " ".join(words.split()))
