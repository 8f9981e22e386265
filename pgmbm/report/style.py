"""What all figures share: their colours, their axes, and text that is safe to draw."""

from __future__ import annotations

import unicodedata
from typing import TYPE_CHECKING

from pgmbm.ir.errors import InvalidValueError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#2a6fb0", "#d9701f", "#8a9099"


def axes(ax: Axes | None, height: float = 3.4, **labels: str) -> Axes:
    """The caller's axes, or new ones on a figure that pyplot knows nothing of."""
    if ax is None:
        from matplotlib.figure import Figure

        ax = Figure(figsize=(5.2, height), layout="constrained").add_subplot()
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[:].set_color(GREY)
        ax.tick_params(color=GREY, labelsize=9)
    ax.set(**labels)
    return ax


def require(kind: type, value: object) -> None:
    if not isinstance(value, kind):
        raise InvalidValueError(f"this takes a pgmbm {kind.__name__}, not {type(value).__name__}")


def printable(text: object, most: int | None = None) -> str:
    """Without the control characters and lone surrogates that fonts and files cannot hold."""
    whole = str(text)
    shown = whole if most is None or len(whole) <= most else whole[: most - 1] + "…"
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in shown)
