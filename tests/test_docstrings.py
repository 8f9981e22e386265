"""Every public name describes its parameters, and has an example that runs."""

import doctest
import inspect
import re

import pytest

import pgmbm
from tests import surface

NAMES = (getattr(module, name) for module in surface.MODULES for name in module.__all__)
PUBLIC = [each for each in NAMES if getattr(each, "__module__", "").startswith("pgmbm.")]


@pytest.mark.parametrize("public", [*PUBLIC, *surface.RESULTS], ids=lambda each: each.__name__)
def test_the_examples_run(public):
    runner = doctest.DocTestRunner(verbose=False)
    for test in doctest.DocTestFinder().find(public, globs={"pgmbm": pgmbm}):
        runner.run(test)
    assert inspect.getdoc(public)
    assert runner.tries or public not in PUBLIC  # a result's example is on the call that gives it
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
        if public is pgmbm.Program:  # its own docstring has the keywords that queries share
            described |= set(re.findall(r"`(\w+)`[,:]", inspect.getdoc(public)))
        assert set(inspect.signature(each).parameters) - described <= {"self"}, each
