"""Nested validation: each seed and fold keeps the settings that its own metric prefers."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from pgmbm.ir.errors import unknown
from pgmbm.spec.schema import Choice
from pgmbm.spec.sweeps.cells import Outcome
from pgmbm.spec.sweeps.table import Row, is_number


def chosen_rows(outcomes: list[Outcome], choice: Choice) -> list[Row]:
    """A row for each point of the other axes. A chosen axis says how often each value won."""
    rivals: dict[Any, dict[Any, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        cell = outcome.cell
        others = tuple(value for name, value in cell.point.items() if name not in choice.axes)
        rivals[others][cell.seed, cell.fold].append(outcome)
    rows = []
    for runs in rivals.values():
        row = Row({}, [_winner(each, choice) for each in runs.values()])
        tallies = {name: _tally(row.done, name) for name in choice.axes}
        rows.append(replace(row, point=row.outcomes[0].cell.point | tallies))
    return rows


def unmeasured(outcomes: list[Outcome], choice: Choice) -> list[Outcome]:
    """As failures, the cells that are done and have no number to be chosen by."""
    found = []
    for outcome in (outcome for outcome in outcomes if outcome.status == "done"):
        known = [k for k, v in outcome.metrics.items() if is_number(v) and not math.isnan(v)]
        if choice.metric not in known:
            reason = f"sweep.choose: {unknown('metric', choice.metric, known)}"
            found.append(replace(outcome, status="failed", reason=reason))
    return found


def _winner(rivals: list[Outcome], choice: Choice) -> Outcome:
    """There is none until all can be compared, so a rival that cannot stands for the run."""
    if lacking := [each for each in rivals if each.status != "done"] or unmeasured(rivals, choice):
        return lacking[0]
    return (min if choice.least else max)(rivals, key=lambda each: each.metrics[choice.metric])


def _tally(winners: list[Outcome], axis: str) -> str:
    counts = Counter(outcome.cell.point[axis] for outcome in winners).most_common()
    return ", ".join(f"{value} ({count})" for value, count in counts)
