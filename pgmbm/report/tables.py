"""The report's tables: metrics, the model's makeup, its columns and its interactions."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from pgmbm.infer.interactions import Interactions
from pgmbm.ir.model import Model
from pgmbm.ir.units import ROLES
from pgmbm.report.markup import html
from pgmbm.tables.encoding.table import Encoding

_MOST_COLUMNS = 100


def metric_table(metrics: Mapping[str, Any]) -> Iterator[Markup]:
    """Each metric beside its errors, and then every warning about them."""
    rows, doubts = [], dict[str, None]()
    for name, value in metrics.items():
        stem, _, suffix = name.rpartition("_")
        if suffix == "warnings":
            doubts |= dict.fromkeys(value)
        elif suffix not in ("stderr", "exact") or stem.removesuffix("_row") not in metrics:
            rows.append((name.replace("_", " "), _number(value), _trust(metrics, name)))
    if rows:
        yield html("values", "Results", rows)
    yield from (html("warning", doubt) for doubt in doubts)


def _trust(metrics: Mapping[str, Any], name: str) -> str:
    error, is_exact = metrics.get(f"{name}_stderr"), metrics.get(f"{name}_exact")
    if error or is_exact is False:
        verdict = f"± {error:.2g}, estimated" if error else "estimated"
    else:
        verdict = "exact" if is_exact or error == 0 else ""
    by_rows = metrics.get(f"{name}_row_stderr")
    return verdict + (f"; ± {by_rows:.2g} from the choice of rows" if by_rows else "")


def _number(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def makeup_table(model: Model) -> Markup:
    units, rows = model.units, list[tuple[str, Any]]()
    for role_name, role in ROLES.items():
        for each in units.types:
            if count := np.count_nonzero((units.role == role) & (units.kind == each.code)):
                rows.append((f"{role_name} {each.name} units", count))
    for order, group in model.products.items():
        rows.append(({1: "biases", 2: "pairs"}.get(order, f"products of {order}"), len(group)))
    if model.table_groups:
        rows.append(("tables", sum(map(len, model.table_groups))))
    if names := model.symbols:
        rows.append(("unbound symbols", ", ".join(names)))
    return html("values", "Model", [(name, _number(value), "") for name, value in rows])


def column_table(encoding: Encoding) -> Iterator[Markup]:
    """Of many columns, those that were left out or remarked on come first."""
    rows = list(encoding.described())
    if len(rows) > _MOST_COLUMNS:
        rows.sort(key=lambda row: (row[0] in encoding, row[0] not in encoding.remarks))
    yield html("columns", rows[:_MOST_COLUMNS])
    if len(rows) > _MOST_COLUMNS:
        yield html(
            "note", f"And {len(rows) - _MOST_COLUMNS:,} more; print(model.encoding) lists them all."
        )


def interaction_tables(found: Interactions) -> Iterator[Markup]:
    yield html(
        "note",
        "A coefficient is what making these changes together adds to the log-probability, beyond "
        "what their subsets add; for a pair it is the log odds ratio. It is exact for the model, "
        "with the other columns at the reference, which for a trained model is the commonest "
        f"value or the mean of each: {found.reference_line()}.",
    )
    largest = max((abs(term.coefficient) for term in found), default=0) or 1
    for order in found.complete:
        yield html(
            "interactions", found.heading(order).capitalize(), found.of_order(order), largest
        )
