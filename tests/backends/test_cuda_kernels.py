"""The fast CUDA kernels against the general ones, draw for draw, and the source against NVRTC."""

from importlib.resources import files

import numpy as np
import pytest
from cuda.bindings import nvrtc
from scipy.sparse import random_array

import pgmbm
from pgmbm import Model, Unit
from pgmbm.backends.cuda import device, kernels, packed, two_layers
from pgmbm.backends.interface import BaseDistribution, Kernels, Phases, Picked, Update
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from tests.backends.test_kernels import (
    check_backends_agree,
    check_contrast,
    check_score,
    loaded,
    weights_of,
)
from tests.strategies import random_states

H100 = {"WARP": 32, "THREADS": 256, "MOST_THREADS": 1024}
OF_PRODUCTS = [
    {"Real": real, "HAS_HIGHER": flag, "HAS_OTHER_KINDS": flag}
    for real, flag in (("float", 0), ("double", 1))
]
VARIANTS = {
    "sweeps.cu": OF_PRODUCTS,
    "sums.cu": OF_PRODUCTS,
    "two_layers.cu": [{"WIDTH": width} for width in (4, 32)],
}
FILES = sorted(p.name for p in files("pgmbm.backends.cuda").iterdir() if p.name.endswith(".cu"))


@pytest.mark.parametrize("name", FILES)
def test_nvrtc_compiles_every_kernel_for_sm_90(name):
    for macros in VARIANTS.get(name, [{}]):
        options = [f"-D{key}={value}".encode() for key, value in (H100 | macros).items()]
        options += b"-arch=sm_90", b"-std=c++17"
        _, program = nvrtc.nvrtcCreateProgram(device.source(name).encode(), b"k.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert (int(status), log.decode().strip("\0 ")) == (0, "")
        assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0


def philox(counter, key):
    for _ in range(7):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        mixed = second >> 32 ^ counter[1] ^ key[0], first >> 32 ^ counter[3] ^ key[1]
        counter = [mixed[0], second % 2**32, mixed[1], first % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_draws_come_from_philox():
    # One of the known answers that its authors publish with Random123.
    known = philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0])
    assert known == [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A]
    model = Model.from_terms({(i,): 0.0 for i in range(20)})
    cuda, chains = loaded("cuda", lower(model), np.zeros((12, 20)))
    cuda.load(chains, None, np.array([5 << 32 | 6, 7 << 32 | 8], np.uint64))
    cuda.sweep(chains, weights_of(model))
    bits = [[philox([unit, quad, 8, 7], [6, 5]) for quad in range(3)] for unit in range(20)]
    assert np.array_equal(cuda.read(chains).T, np.reshape(bits, (20, 12)) < 2**31)


@pytest.mark.parametrize("steps", [1, 5])
def test_a_sweep_after_importance_has_draws_of_its_own(steps):
    model = Model.from_terms({(i,): 0.0 for i in range(20)})
    cuda, chains = loaded("cuda", lower(model), np.zeros((12, 20)))
    start = BaseDistribution(*np.zeros((2, 20)))
    cuda.importance(chains, weights_of(model), np.linspace(0, 1, steps + 1), start)
    before = cuda.read(chains)
    cuda.sweep(chains, weights_of(model))
    assert (cuda.read(chains) == before).mean() == pytest.approx(0.5, abs=0.15)


def hubs(rng, size=150, types=("spin", "binary")):
    """A sparse graph with a few colours, two hubs, and units with no bias or no link."""
    pairs = {tuple(sorted(pair)) for pair in rng.integers(size - 3, size=(2 * size, 2)).tolist()}
    pairs |= {(hub, unit) for hub in (0, 1) for unit in range(2, size // (1 + hub) - 3)}
    terms = {(a, b): rng.normal(scale=0.3) for a, b in pairs if a != b}
    terms |= {(unit,): rng.normal() for unit in range(0, size, 2)}
    return Model.from_terms(terms, units={i: Unit(types[i % len(types)]) for i in range(size)})


def test_hubs_are_summed_in_pieces_to_the_same_fields():
    rng = np.random.default_rng(0)
    model = hubs(rng).with_factors(np.array([[0, 5, 9], [0, 1, 3]]), 0.5)
    check_backends_agree(model, rng)
    check_score("cuda", model, random_states(model, rng, 9))
    check_contrast("cuda", model, rng)


def dense_layers():
    """A block whose rows are interleaved, in the parameters, with other weights."""
    model, rng = pgmbm.rbm(100, 92, rng=0), np.random.default_rng(0)
    pairs = model.factors(2)[0]
    pairs = pairs[(pairs[:, 1] != 190) & ((pairs[:, 1] != 191) | (pairs[:, 0] < 95))]
    units = {i: Unit(role="hidden" if i >= 100 else "visible") for i in range(192)}
    model = Model.from_terms({(i,): 0.0 for i in units}, units=units).with_factors(pairs, 0.0)
    assert [(block.shape, block.stride) for block in lower(model).layout.blocks] == [((96, 90), 91)]
    return with_parameters(model, rng.normal(scale=0.1, size=model.n_parameters))


def packed_and_not(monkeypatch, model, count, run, clamped=None):
    """What run(kernels, chains) gives, and the states after it, on both sets of kernels."""
    states, found, launches = random_states(model, np.random.default_rng(1), count), [], []
    launch = packed.Bits._launch
    monkeypatch.setattr(packed.Bits, "_launch", lambda *a: (launches.append(a), launch(*a)))
    for can_pack in (True, False):
        monkeypatch.setattr(kernels, "can_pack", lambda *_, answer=can_pack: answer)
        cuda, chains = loaded("cuda", lower(model, clamped), states)
        launches.clear()
        found.append((run(cuda, chains), cuda.read(chains), cuda.streams(chains)))
        assert bool(launches) == can_pack
    (result, states, streams), (plain_result, plain_states, plain_streams) = found
    assert np.array_equal(streams, plain_streams)
    # Rounding may turn a draw, and that chain then goes its own way.
    is_same = (states == plain_states).all(axis=1)
    assert is_same.mean() > 0.97
    return result, plain_result, is_same


#: These take blocks of 8, 16 and 32 chains, on the emulator and on an H100.
COUNTS = [5, 27, 70, 1700, 3300]


@pytest.fixture(params=COUNTS)
def count(request):
    if request.param > 100 and device.current().processors < 10:
        pytest.skip("a small grid is filled by fewer chains")
    return request.param


@pytest.mark.parametrize("update", [Update.DRAW, Update.METROPOLIS])
def test_packed_sweeps_make_the_same_draws(monkeypatch, count, update):
    model = hubs(rng := np.random.default_rng(0))
    start = BaseDistribution(rng.normal(size=model.n_units), np.zeros(model.n_units))

    def run(cuda, chains):
        cuda.sweep(chains, weights_of(model), np.linspace(0.2, 1, 5), update=update, start=start)

    packed_and_not(monkeypatch, model, count, run, clamped=np.array([3, 4]))


def test_packed_importance_gives_the_same_weights(monkeypatch, count):
    model = hubs(rng := np.random.default_rng(0))
    start = BaseDistribution(rng.normal(size=model.n_units), np.zeros(model.n_units))
    betas = np.append(np.linspace(0, 0.2, 19), 0.9)

    def run(cuda, chains):
        return cuda.importance(chains, weights_of(model), betas, start)

    found, plain, is_same = packed_and_not(monkeypatch, model, count, run, np.array([3, 4]))
    assert found[is_same] == pytest.approx(plain[is_same], abs=2e-4)


def test_dense_blocks_are_packed_to_the_draws_and_weights_of_matrix_products(monkeypatch):
    model, rng = dense_layers(), np.random.default_rng(0)
    start = BaseDistribution(rng.normal(size=model.n_units), np.zeros(model.n_units))

    def run(cuda, chains):
        cuda.sweep(chains, weights_of(model), np.ones(4))
        return cuda.importance(chains, weights_of(model), np.linspace(0, 0.2, 6), start)

    found, plain, is_same = packed_and_not(monkeypatch, model, 40, run)
    assert found[is_same] == pytest.approx(plain[is_same], abs=2e-4)


def test_packed_cooling_keeps_the_same_best_states(monkeypatch, count):
    model = hubs(np.random.default_rng(0), size=100)
    # Whole weights leave no ties between scores to rounding.
    weights = np.rint(4 * weights_of(model))

    def run(cuda, chains):
        cuda.cooler(weights, 5, 1)(chains, [np.full(11, 0.3), np.full(17, 0.2)], None)

    packed_and_not(monkeypatch, model, count, run)


def test_chains_that_hold_means_are_not_packed():
    model = Model.from_terms({("x", "y"): 4.0, "y": -2.0})
    cuda, chains = loaded("cuda", lower(model, np.array([0])), np.full((4000, 2), 0.5))
    cuda.sweep(chains, weights_of(model), np.ones(10))
    assert cuda.read(chains).mean(axis=0) == pytest.approx([0.5, 0.5], abs=0.04)


def layers(n_visible=70, n_hidden=1100):
    """Hubs in both layers, of which a visible one fills several tiles, and some idle units."""
    rng = np.random.default_rng(0)
    is_joined = rng.random((n_visible, n_hidden)) < 0.01
    is_joined[0], is_joined[1, ::3], is_joined[:, :2] = True, True, True
    is_joined[-1], is_joined[:, -1] = False, False
    units = {
        i: Unit(role="hidden" if i >= n_visible else "visible") for i in range(n_visible + n_hidden)
    }
    model = Model.from_terms({(i,): 0.0 for i in units if i % 7}, units=units)
    model = model.with_factors(np.argwhere(is_joined) + np.array([0, n_visible]), 0.0)
    return with_parameters(model, rng.normal(scale=0.1, size=model.n_parameters))


@pytest.mark.parametrize("draw", [False, True])
@pytest.mark.parametrize(
    ("build", "n_rows", "n_free", "is_persistent"),
    [
        (layers, 10, 10, False),
        (layers, 150, 150, False),
        (layers, 100, 20, True),
        (layers, 30, 140, True),
        (dense_layers, 10, 10, False),
    ],
)
def test_the_fused_step_equals_its_parts(build, n_rows, n_free, is_persistent, draw):
    model, found = build(), []
    layout, observed = lay_out(model, trainable=True), model.units.observed
    data = np.random.default_rng(0).random((200, len(observed)), np.float32)
    data = data if draw else data.round()
    for step in (Kernels.divergence, kernels.CudaKernels.divergence):
        rng, weights = np.random.default_rng(1), weights_of(model)
        free = kernels.CudaKernels(lower(model, None, layout))
        clamped = free.for_fewer(lower(model, observed, layout))
        chains = free.chains(n_rows, rng), free.chains(n_free, rng)
        free.write(chains[1], observed, data.round(), np.arange(n_free))
        clamped.sweep(chains[1], weights, keep_means=True)
        phases = Phases(clamped, observed, draw, np.ones(1), *chains, is_persistent)
        for count, k in [(n_rows, 1), (7, 2)]:
            batch = Picked(data, rng.integers(len(data), size=count))
            own = np.full(count, 1 / n_rows)
            sample_weights = own, np.full(n_free, 1 / n_free) if is_persistent else own
            found.append(free.arrays.get(step(free, phases, weights, batch, k, sample_weights)))
            found.append(np.resize(free.total(chains[0], own), len(weights)))
        assert free.can_repeat == (step is not Kernels.divergence)
    plain, fused = np.split(np.array(found), 2)
    assert np.abs(plain).max() > 0.1
    assert fused == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize(
    "options", [{"momentum": [0.5, 0.9]}, {"method": "pcd", "k": [1, 2], "binarize": "sample"}]
)
def test_steps_on_the_card_equal_steps_from_python(options, monkeypatch):
    model, found, n_steps = layers(40, 100), [], []
    rows = np.random.default_rng(0).random((130, 40))
    rows = rows if "binarize" in options else rows.round()
    run = two_layers.TwoLayers.run
    monkeypatch.setattr(
        two_layers.TwoLayers, "run", lambda *a: (n_steps.append(len(a[1]) // 20), run(*a))
    )
    for most in (3, 0):
        monkeypatch.setattr("pgmbm.train.contrastive_divergence.CD.MAX_REPEATS", most)
        program = pgmbm.compile(model, backend="cuda")
        program.fit(rows, epochs=2, batch_size=20, rng=0, **{"method": "cd"} | options)
        found.append(parameters(program.model))
    assert max(n_steps) == 3
    assert np.abs(found[0] - parameters(model)).max() > 0.01
    assert np.array_equal(*found)


@pytest.mark.parametrize("shape", [(3, 900), (900, 3)])
@pytest.mark.parametrize("density", [0, 0.7])
def test_a_sparse_matrix_multiplies_as_scipys_does(shape, density):
    card, rng = device.current(), np.random.default_rng(0)
    matrix = random_array(shape, density=density, format="csr", dtype=np.float32, rng=rng)
    on_card = card.sparse(matrix)
    turned = on_card.T
    on_card.data *= 2
    for own, plain in ((on_card, matrix), (turned, matrix.T)):
        vector = rng.normal(size=plain.shape[1])
        assert card.get(own @ card.put(vector)) == pytest.approx(2 * plain @ vector)
