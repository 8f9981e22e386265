"""Results as tables: in plain text, and in a notebook. The command line imports it before numpy."""

from collections.abc import Iterable, Sequence
from typing import Any


def cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class Tabular:
    """A result that a notebook shows as its data frame."""

    def to_frame(self) -> Any:
        """The result as a pandas DataFrame."""
        import pandas as pd

        return pd.DataFrame(self._records())

    def _records(self) -> Any:
        """A list of rows or a mapping of columns."""
        raise NotImplementedError

    def _caption(self) -> str:
        return type(self).__name__

    def _repr_html_(self) -> str:
        from html import escape

        shown = self.to_frame().to_html(max_rows=40, max_cols=30, na_rep="")
        shown = f"<p>{escape(self._caption())}</p>{shown}".replace("$", "<span>$</span>")
        # These classes and spans keep MathJax from reading a label's dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{shown}</div>'
