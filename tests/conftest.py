import gc
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from pgmbm.backends.cuda import device
from tests import emulator

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whatever modules are loaded, so a test's examples would
# depend on which tests its process had run before. There is no setting for that.
providers.is_local_module_file = lambda path: False

gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Libraries and compiled kernels stay to the end, and walking them took a tenth of the time."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--card",
        action="store_true",
        help="run the cuda backend on a real card, and not on the emulator",
    )


def pytest_itemcollected(item):
    """The emulator is slow, so only tests/backends runs it among the quick tests."""
    cases = getattr(item, "callspec", None)
    is_emulated = cases and "cuda" in cases.id and not item.config.getoption("--card")
    if is_emulated and item.path.parent.name != "backends":
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _emulated_card(request):
    if request.config.getoption("--card"):
        yield
        return
    stand_in = device.Device(emulator.cupy(request.config.cache.mkdir("kernels")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "current", lambda: stand_in)
        yield


def _folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def data_folder():
    return _folder("PGMBM_DATA")


@pytest.fixture(scope="session")
def instances():
    return _folder("PGMBM_INSTANCES")


@pytest.fixture
def loose_bounds(monkeypatch):
    """Mini-buckets would clip a small model's estimates to the truth, and so hide faults."""
    monkeypatch.setattr(
        "pgmbm.infer.minibucket.bracket",
        lambda query, clamped, rows, work: np.multiply.outer([-np.inf, np.inf], np.ones(len(rows))),
    )
