"""The CUDA backend as users meet it: where the data lies, and what is said when the card fails."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import pgmbm
from pgmbm import BudgetError, Model, PgmbmError, Unit, backends
from pgmbm.backends.cuda import device
from pgmbm.backends.cuda.device import current
from pgmbm.ir.parameters import parameters
from pgmbm.lower.plan import lower
from pgmbm.train.objective import Gradient
from tests.emulator.arrays import memory
from tests.machines import mixed
from tests.strategies import random_states

XBM = pgmbm.xbm(30, 20, rng=0)
BITS = np.random.default_rng(0).random((120, 30)) < 0.3


def trained(rows, model=XBM, backend="cuda", **options):
    program = pgmbm.compile(model, backend=backend)
    history = program.fit(
        rows, **{"method": "cd", "epochs": 2, "batch_size": 20, "rng": 0} | options
    )
    assert history.backend == backend
    return parameters(program.model)


@pytest.fixture
def emulated(request):
    if request.config.getoption("--card"):
        pytest.skip("only the emulator counts the bytes that pass")


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "pcd", "optimizer": "adam", "average": 0.5}, {"method": "tempering"}],
    ids=["cd", "pcd", "tempering"],
)
def test_only_row_numbers_travel_from_step_to_step(options, has_gaps):
    model = pgmbm.xbm(400, 8, rng=0)
    rows = (np.random.default_rng(0).random((40, 400)) < 0.3).astype(float)
    rows[::3, :2] = np.nan if has_gaps else 0
    options = options | (
        {"chains": 2, "temperatures": 2} if "tempering" in options.values() else {}
    )
    passed = []
    for epochs in (1, 1, 3):
        before = memory.sent + memory.fetched
        trained(rows, model, **options, epochs=epochs)
        passed.append(memory.sent + memory.fetched - before)
    # A batch of rows, or the parameters, would be more than this.
    assert 0 < (passed[2] - passed[1]) / 4 < 1000


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_an_array_on_the_card_is_read_where_it_lies(dtype, monkeypatch):
    card, read = device.current(), []
    wide = card.put(np.repeat(BITS, 2, axis=1).astype(dtype))
    expected, in_place = trained(BITS), device.Device.in_place

    def noting(self, rows):
        read.append(in_place(self, rows))
        return read[-1]

    monkeypatch.setattr(device.Device, "in_place", noting)
    assert np.array_equal(trained(wide[:, ::2]), expected)
    assert [array.data.ptr for array in read] == [wide.data.ptr]


def test_a_torch_tensor_on_the_card_is_taken_too(request):
    if not request.config.getoption("--card"):
        pytest.skip("torch needs a real card")
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(BITS).to("cuda", torch.float32)
    assert np.array_equal(trained(tensor), trained(BITS))
    with pytest.raises(PgmbmError, match="detach"):
        trained(tensor.requires_grad_())


def test_rows_on_the_card_serve_queries_and_other_backends():
    rows = device.current().put(BITS.astype(np.float32))
    assert np.array_equal(trained(rows, backend="scipy"), trained(BITS, backend="scipy"))
    program = pgmbm.compile(pgmbm.xbm(30, 8, rng=0), backend="cuda")
    assert np.array_equal(program.transform(rows), program.transform(BITS))
    assert program.log_likelihood(rows).value == program.log_likelihood(BITS).value
    assert np.array_equal(program.log_prob(rows[0]).value, program.log_prob(BITS[0]).value)
    with pytest.raises(PgmbmError, match="found 2, but a binary unit is 0 or 1"):
        program.fit(2 * rows)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_rows_that_do_not_fit_are_streamed_to_the_same_result(has_gaps, monkeypatch):
    rows = np.where(has_gaps & (np.arange(120) % 7 == 0)[:, None], np.nan, BITS)
    rows[:, 3:] = BITS[:, 3:]
    expected = trained(rows)
    monkeypatch.setattr(device, "_ROWS_SHARE", 0)
    assert device.current().resident(rows) is rows
    assert np.array_equal(trained(rows), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"center": True, "optimizer": "adam", "sigma": "learn", "weight_bound": 0.5},
        {"center": True, "coupling_bound": 0.5, "average": 0.5, "standardize": True},
        {"rewire": {"fraction": 0.2}, "epochs": 3},
    ],
    ids=["adam", "momentum", "rewire"],
)
@pytest.mark.parametrize("name", ["mixed", "dense"])
def test_optimisers_on_the_card_take_the_hosts_steps(name, options, monkeypatch):
    """With the kernels' noise taken out: each gets the same made-up gradients."""
    model = mixed() if name == "mixed" else pgmbm.rbm(100, 90, rng=0)
    rows = random_states(model, np.random.default_rng(0), 60)[:, model.units.observed]

    def gradient(self, at, batch, k):
        made_up = np.random.default_rng(batch.indices).normal(scale=0.1, size=len(at))
        return Gradient(self.arrays.put(made_up.astype(np.float32)))

    objective = "pgmbm.train.contrastive_divergence.CD"
    monkeypatch.setattr(f"{objective}.gradient", gradient)
    monkeypatch.setattr(f"{objective}.clamped_means", lambda _: np.full(model.units.n_slots, 0.4))
    monkeypatch.setattr(f"{objective}.repeats_allowed", lambda *_: 0)
    on_card, on_host = (trained(rows, model, name, **options) for name in ("cuda", "scipy"))
    assert on_card == pytest.approx(on_host, abs=1e-5)


def test_too_little_memory_is_one_clear_error_and_the_model_is_kept(monkeypatch, request):
    program = pgmbm.compile(XBM, backend="cuda")
    if request.config.getoption("--card"):
        pool = device.current().xp.get_default_memory_pool()
        pool.free_all_blocks()
        pool.set_limit(pool.total_bytes() + 2**20)
        request.addfinalizer(lambda: pool.set_limit(0))
    else:
        monkeypatch.setattr(memory, "size", 2**20)
    message = "card's .* GB of memory are too few for this job .* use fewer chains"
    with pytest.raises(BudgetError, match=message):
        program.fit(BITS, method="pcd", chains=500_000)
    with pytest.raises(BudgetError, match=message):
        program.anneal(reads=500_000)
    assert program.model is XBM


class RuntimeFault(Exception):
    pass


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, r"needs CuPy; run pip install 'pgmbm\[cuda\]'"),
        ("cudaErrorInsufficientDriver: too old", "found no NVIDIA driver for CUDA 13"),
        ("cudaErrorNoDevice: none is detected", "found no NVIDIA card"),
        ("cudaErrorDevicesUnavailable: busy", r"a card that it cannot use \(cudaErrorDevices"),
    ],
)
def test_what_the_machine_lacks_is_named_at_once(fault, message, monkeypatch):
    def refuse():
        raise RuntimeFault(fault)

    cuda = SimpleNamespace(Device=refuse, runtime=SimpleNamespace(CUDARuntimeError=RuntimeFault))
    monkeypatch.setitem(sys.modules, "cupy", fault and SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(device, "current", current.__wrapped__)
    with pytest.raises(PgmbmError, match=message):
        pgmbm.compile(XBM, backend="cuda")


def test_cupy_itself_reports_a_missing_card_in_that_way(monkeypatch):
    cupy = pytest.importorskip("cupy")
    if cupy.is_available():
        pytest.skip("this machine has a card")
    with pytest.raises(PgmbmError, match=r"found no NVIDIA (driver|card)"):
        current.__wrapped__()


def test_auto_leaves_the_card_alone():
    assert backends.choose("auto", lower(XBM), 10**6, 10**6) == "numba"


def test_exact_sums_stay_on_the_host_and_say_so():
    model = Model.from_terms({("a", "b"): 1.0}, units={"b": Unit(role="hidden")})
    program = pgmbm.compile(model, backend="cuda")
    found = program.log_partition()
    assert found.exact
    assert found.value == pytest.approx(np.log(3 + np.e))
    assert program.fit(np.eye(2)[:, :1], method="exact", epochs=1).backend == "scipy"
