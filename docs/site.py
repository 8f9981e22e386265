"""Gives MkDocs the pages that are not in this folder: README, changelog and API reference."""

import inspect
from pathlib import Path

from mkdocs.structure.files import File

from tests import surface

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = {
        page: (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        for page, name in (("index.md", "README.md"), ("changelog.md", "CHANGELOG.md"))
    }
    for module in surface.MODULES:
        values = (getattr(module, name) for name in sorted(module.__all__))
        pages[f"reference/{module.__name__}.md"] = _reference(module.__name__, values)
    pages["reference/results.md"] = _reference("What calls return", surface.RESULTS)
    for page, content in pages.items():
        files.append(File.generated(config, page, content=content))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../CHANGELOG.md", "](changelog.md")


def _reference(title, values):
    lines = [f"# {title}"]
    for value in values:
        if not inspect.ismodule(value):
            members = surface.members(value) if inspect.isclass(value) else []
            lines.append(f"::: {value.__module__}.{value.__qualname__}")
            lines.append(f"    options: {{members: {members}}}\n")
    return "\n".join(lines)
