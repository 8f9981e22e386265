"""The public names of models, passes, files, figures and adapters have examples that run."""

import doctest
import inspect

import pytest

from tests import surface

OWNERS = tuple(f"pgmbm.{name}" for name in ("ir", "passes", "lower", "io", "interop", "report"))
NAMES = (getattr(module, name) for module in surface.MODULES for name in module.__all__)
PUBLIC = [each for each in NAMES if getattr(each, "__module__", "").startswith(OWNERS)]


@pytest.mark.parametrize("public", [*PUBLIC, surface.Rewrite], ids=lambda each: each.__name__)
def test_the_examples_run(public):
    runner = doctest.DocTestRunner(verbose=False)
    for test in doctest.DocTestFinder().find(public, globs={}):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


@pytest.mark.parametrize("public", PUBLIC, ids=lambda each: each.__name__)
def test_every_parameter_is_described(public):
    methods = surface.members(public) if inspect.isclass(public) else []
    functions = filter(inspect.isroutine, (getattr(public, name, None) for name in methods))
    is_made = not inspect.isclass(public) or not issubclass(public, surface.NOT_CONSTRUCTED)
    is_made = is_made or public in surface.passes.registry.PASSES.values()
    for each in [*functions, *[public] * is_made]:
        section = inspect.getdoc(each).partition("Parameters\n---")[2].partition("Examples")[0]
        heads = [line.split(" : ")[0] for line in section.split("\n") if not line.startswith(" ")]
        described = {name.strip("* ") for head in heads for name in head.split(",")}
        assert set(inspect.signature(each).parameters) - described <= {"self"}, each
