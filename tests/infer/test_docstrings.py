"""The examples of queries, of specs and of their results run as printed."""

import doctest
import sys

import pytest

import pgmbm
from tests import surface

OWNERS = ("pgmbm.program", "pgmbm.infer", "pgmbm.spec", "pgmbm.train")
PUBLIC = [*(getattr(pgmbm, name) for name in pgmbm.__all__), *surface.RESULTS]
MODULES = {m for each in PUBLIC if (m := getattr(each, "__module__", "")).startswith(OWNERS)}


@pytest.mark.parametrize("name", sorted(MODULES))
def test_the_examples_run(name):
    failed, attempted = doctest.testmod(sys.modules[name], verbose=False)
    assert attempted
    assert not failed
