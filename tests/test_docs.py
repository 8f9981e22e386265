"""The manual's own examples run, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path
from string import Template

import pandas as pd
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import pgmbm
from pgmbm.cli import app
from pgmbm.cli.options import assignments
from pgmbm.spec.parse import anchored, format_yaml, parse, parse_yaml, read
from tests.spec.test_spec import shrunk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return [text for found, text in fenced(page) if found == language]


def fenced(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.M)


def commands(text, variables):
    """The words of each pgmbm command. Shell variables that the text sets are remembered."""
    for name, value in re.findall(r'^([A-Z]+)="(.*)"$', text, re.MULTILINE):
        variables[name] = Template(value).substitute(variables)
    lines = Template(text).safe_substitute(variables).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("pgmbm ")]


def write_stand_ins():
    shutil.copytree(ROOT / "examples", "examples")
    survey = pd.read_csv("examples/survey.csv", dtype={"zip": str})
    pgmbm.from_columns(survey).save("model.npz")


def carry_out(words):
    """A spec of the repository runs at a small size; an experiment's is only checked."""
    if words[1:] and words[1].startswith("specs/"):
        path = ROOT / words[1]
        given = get_command(app).commands[words[0]].make_context(words[0], words[1:]).params
        settings = assignments("--set", given.get("settings"))
        spec = parse(path, {key: parse_yaml(text) for key, text in settings.items()}).spec
        if spec.sweep or (spec.data.train and spec.data.train.dataset not in (None, "digits")):
            return
        Path(words[1]).parent.mkdir(exist_ok=True)
        Path(words[1]).write_text(format_yaml(shrunk(anchored(read(path).content, path.parent))))
    if "--seconds" in words:
        words[words.index("--seconds") + 1] = "0.1"
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, (words, result.stderr)


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if fenced(p)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgmbm.passes.registry.PASSES", dict(pgmbm.passes.registry.PASSES))
    write_stand_ins()
    names, variables = {"__name__": __name__}, {}
    for language, text in fenced(page):
        if language == "python":
            exec(text, names)
        for words in commands(text, variables):
            carry_out(words)


def test_the_deep_machine_example_runs_for_a_few_epochs(capsys, monkeypatch):
    fit = pgmbm.Program.fit
    monkeypatch.setattr(pgmbm.Program, "fit", lambda *a, **how: fit(*a, **how | {"epochs": 3}))
    runpy.run_path(str(ROOT / "examples" / "deep_machine.py"))
    scores = dict(re.findall(r"(.*?) +train (\S+)", capsys.readouterr().out))
    assert float(scores["stack, trained jointly"]) > float(scores["stack, share 0.5"])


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
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(
        r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_ci_runs_the_readme_s_test_command():
    (command,) = [block for block in blocks(PAGES[0], "sh") if "pytest" in block]
    assert command.strip() in (ROOT / ".ci/run").read_text()
