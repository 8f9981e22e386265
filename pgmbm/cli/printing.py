"""Results as text and as JSON content."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgmbm.infer.estimate import Estimate


def described(found: "Estimate[Any]") -> dict[str, Any]:
    """All but the value."""
    head = {"stderr": found.stderr, "exact": found.exact, "method": found.method}
    return {**head, **found.diagnostics, "warnings": found.warnings}


def with_error(found: "Estimate[float]") -> str:
    if found.exact:
        return f"{found.value:.10g} (exact)"
    how, figures = found.method.upper(), found.diagnostics
    if "ess" in figures:
        how += f", effective sample size {figures['ess']:.0f} of {figures['chains']:.0f}"
    return f"{found.value:.4f} +/- {found.stderr:.2g} ({how})"


def metric_lines(metrics: Mapping[str, Any]) -> str:
    """A metric's error stands beside it."""
    rows = []
    for name, value in metrics.items():
        if name.endswith(("_stderr", "_exact", "_warnings")):
            continue
        text, error = cell(value), metrics.get(f"{name}_stderr")
        if error is not None:
            text += f" +/- {error:.2g}" if error else " (exact)"
        elif metrics.get(f"{name}_exact") is False:
            text += " (sampled)"
        rows.append([name, text])
    return table(rows)


def cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def write_text(path: Path, text: str) -> None:
    from pgmbm.io.files import replacing

    with replacing(path) as file:
        file.write(text.encode())
