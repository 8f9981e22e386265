"""What is public stays public, and nothing becomes public by accident."""

import re
from importlib.metadata import version

import pytest

import pgmbm
from tests import surface
from tests.test_docs import PAGES, ROOT


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
def test_the_listing_is_what_the_package_offers():
    listed = set(surface.LISTING.read_text(encoding="utf-8").splitlines())
    offered = set(surface.listing().splitlines())
    assert not listed - offered, "this was removed or changed, which breaks users' programs"
    assert not offered - listed, (
        "to make this public for good, run python -m tests.surface; "
        "or else give it an underscore, or add it to PRIVATE there"
    )
    assert pgmbm.__version__ == version("pgmbm")


def test_the_manual_and_the_examples_teach_only_public_names():
    listed = surface.LISTING.read_text(encoding="utf-8")
    taught = set()
    for path in [*PAGES, *(ROOT / "examples").glob("*.py")]:
        text = path.read_text(encoding="utf-8")
        taught.update(re.findall(r"\bpgmbm(?:\.\w+)+", text))
        for module, names in re.findall(r"from (pgmbm[\w.]*) import ([\w, ]+)", text):
            taught.update(f"{module}.{name}" for name in names.split(", "))
    assert [name for name in taught if not re.search(rf"(?m)^{name}\b", listed)] == []
