"""Pieces of HTML. Whatever is not `Markup` is escaped on its way into the page."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, cast

from pgmbm.report.style import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CHARACTERS = 2000

_STYLE = """
body{margin:0 auto;max-width:1060px;padding:24px 20px 60px;color:#1f2630;background:#fff;
font:15px/1.5 system-ui,-apple-system,"Segoe UI",Roboto,sans-serif}
h1{font-size:26px;margin:0;overflow-wrap:anywhere}
h2{font-size:18px;margin:34px 0 12px;padding-bottom:4px;border-bottom:1px solid #dde1e7}
.grid{display:grid;gap:18px 32px;
grid-template-columns:repeat(auto-fill,minmax(min(420px,100%),1fr))}
.wide{grid-column:1/-1}
figure{margin:0;min-width:0;break-inside:avoid}
figure svg{width:100%;height:auto;display:block}
figcaption,.note{color:#59626e;font-size:13px;overflow-wrap:anywhere}
p{margin:4px 0}
.warning{border-left:3px solid #d9701f;background:#fdf4ec;padding:4px 10px;font-size:13px}
table{border-collapse:collapse;width:100%;font-size:14px;font-variant-numeric:tabular-nums}
caption{text-align:left;font-weight:600;padding:0 0 4px}
td,th{text-align:left;vertical-align:top;padding:3px 12px 3px 0;border-bottom:1px solid #eef0f3;
overflow-wrap:break-word;max-width:28em;unicode-bidi:plaintext}
th{color:#59626e;font-weight:500}
td:first-child{min-width:11em}
.bar{display:inline-block;height:10px;min-width:1px;margin-right:6px;background:#2a6fb0}
.bar.positive{background:#d9701f}
.size{white-space:nowrap}
.change{display:inline-block;background:#eef0f3;border-radius:4px;padding:0 6px;
margin:1px 4px 1px 0;overflow-wrap:anywhere;font-size:13px}
"""
# The page needs nothing from outside, so it may load and run nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Markup(str):
    """HTML that is safe as it stands."""


def tag(name: str, *content: object, css: str = "", style: str = "") -> Markup:
    parts = (
        p if isinstance(p, Markup) else escape(printable(p, _MOST_CHARACTERS)) for p in content
    )
    attributes = f' class="{css}"' * bool(css) + f' style="{style}"' * bool(style)
    return Markup(f"<{name}{attributes}>{''.join(parts)}</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, css="note wide")


def warning(text: str) -> Markup:
    return tag("p", text, css="warning wide")


def table(rows: Iterable[Sequence[object]], head: Sequence[str] = (), caption: str = "") -> Markup:
    lines = [tag("caption", caption)] * bool(caption)
    lines += [tag("tr", *(tag("th", cell) for cell in head))] * bool(head)
    lines += [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div", tag("table", *lines))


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
    return tag("figure", Markup(re.sub(r"\s*\n\s*", " ", text)), tag("figcaption", caption))


def document(title: str, body: Iterable[Markup]) -> str:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{_STYLE}</style>"
    )
    parts = "\n".join([tag("h1", title), *body])
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{parts}\n</body></html>\n'
