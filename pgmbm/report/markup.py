"""Pieces of HTML, from the macros of page.html. Whatever is not `Markup` is escaped."""

from __future__ import annotations

import io
import re
from typing import TYPE_CHECKING, Any, cast

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from pgmbm.report.style import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TEMPLATES = Environment(
    loader=PackageLoader("pgmbm", "report"),
    autoescape=True,
    trim_blocks=True,
    finalize=lambda value: value if isinstance(value, Markup) else printable(value, 2000),
)


def html(macro: str, *arguments: Any) -> Markup:
    return getattr(_TEMPLATES.get_template("page.html").module, macro)(*arguments)


def figure(ax: Axes, caption: str) -> Markup:
    """As SVG whose text is text, so that the browser's fonts serve every script."""
    from matplotlib import rc_context

    drawing, whole = io.StringIO(), cast("Figure", ax.figure)
    blank = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": caption}):
        whole.savefig(drawing, format="svg", dpi=150, metadata=blank)
    text = drawing.getvalue()
    text = re.sub(r"'DejaVu Sans',[^;\"<>]*sans-serif", "'DejaVu Sans',sans-serif", text)
    text = re.sub(r'<g id="[\w.]+">', "<g>", text[text.index("<svg") :])
    return html("figure", Markup(re.sub(r"\s*\n\s*", " ", text)), caption)
