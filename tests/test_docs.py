"""The manual's own examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import pgmbm
from pgmbm.spec.document import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_first_example_of_a_page_runs_as_it_stands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgmbm.passes.registry.PASSES", dict(pgmbm.passes.registry.PASSES))
    exec(blocks(page, "python")[0], {"__name__": __name__})


def test_the_specs_in_the_manual_run():
    digits, symbols = (
        pgmbm.run(parse_yaml(text)) for text in blocks(ROOT / "docs/specs.md", "yaml")
    )
    assert digits.metrics["test_log_likelihood"] > -64 * 0.7
    assert symbols.model.terms()["a", "b"] == pytest.approx(0.6)


def test_the_sweep_in_the_manual_runs():
    (text,) = blocks(ROOT / "docs/sweeps.md", "yaml")
    xbm, random = pgmbm.sweep(parse_yaml(text), only={"model.units.h.size": 8}).rows[2:]
    assert (xbm["runs"], xbm["n_weights"]) == (2, random["n_weights"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+\.md)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_readme_s_test_command():
    (command,) = [block for block in blocks(PAGES[0], "sh") if "pytest" in block]
    assert command.strip() in (ROOT / ".ci/run").read_text()
