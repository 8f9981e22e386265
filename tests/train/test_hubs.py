"""Flips of hubs, against exact sums."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import pgmbm
from pgmbm import Model, Unit, backends
from pgmbm.infer import ais
from pgmbm.infer.sampler import neutral_start
from pgmbm.ir.parameters import parameters
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from pgmbm.train.hubs import Hubs

CHAINS = 2000
BACKENDS = pytest.mark.parametrize(
    "backend", ["scipy", "cuda", pytest.param("numba", marks=pytest.mark.slow)]
)


def copied_hubs():
    """Hubs a and b, a bit and a spin, among 40 hidden units of both types that copy a."""
    rng, units, terms = np.random.default_rng(0), {"a": Unit(), "b": Unit("spin")}, {}
    for j in range(40):
        span = 1 if j % 2 else 2  # of the hidden unit's values
        units[f"h{j}"] = Unit("binary" if j % 2 else "spin", role="hidden")
        terms |= {("a", f"h{j}"): 4 / span, f"h{j}": -2 / span}
        terms |= {("b", f"h{j}"): (1.1 if j % 4 < 2 else -1) / span}
        terms |= {(f"v{j}", f"h{j}"): rng.normal(0, 0.1), f"v{j}": rng.normal()}
    return Model.from_terms(terms | {"a": -40.5, "b": -0.5}, units=units)


def on_kernels(model, backend):
    kernels = backends.build(backend, lower(model, layout=lay_out(model, trainable=True)), 1)
    return kernels, Hubs(model, kernels), parameters(model).astype(np.float32)


def exact_means(model):
    found = pgmbm.compile(model, backend="scipy").marginals(method="exact").value
    return [found["a"] @ [0, 1], found["b"] @ [-1, 1], found["h0"] @ [-1, 1], found["h1"] @ [0, 1]]


@BACKENDS
def test_flips_reach_the_distribution_that_sweeps_alone_do_not(backend):
    model, rng = copied_hubs(), np.random.default_rng(0)
    (kernels, hubs, weights), expected = on_kernels(model, backend), exact_means(model)
    chains, every = kernels.chains(CHAINS, rng), np.arange(model.n_units)
    kernels.write(chains, every, np.ones((1, len(every)), np.float32), np.zeros(CHAINS, int))
    kernels.sweep(chains, weights, np.ones(30))
    assert kernels.read(chains)[:, 0].mean() > expected[0] + 0.2
    for _ in range(30):
        kernels.sweep(chains, weights, keep_means=True)
        hubs.flip(chains, weights, rng)
    errors = kernels.read(chains)[:, :4].mean(axis=0) - expected
    assert (np.abs(errors) < [0.05, 0.1, 0.1, 0.05]).all()


@BACKENDS
def test_annealing_with_flips_gives_log_z(backend):
    model, rng = copied_hubs(), np.random.default_rng(0)
    (kernels, hubs, weights), start = on_kernels(model, backend), neutral_start(model.units)
    start.field[:2] = 1.5, -1.0
    chains = kernels.chains(CHAINS // 2, rng)
    kernels.sweep(chains, weights, np.zeros(1), start=start)
    logs = hubs.importance(chains, weights, np.linspace(0, 1, 200), start, rng)
    base = ais.log_normaliser(model.units, start, kernels.plan.free) - np.log(len(logs))
    exact = pgmbm.compile(model, backend="scipy").log_partition(method="exact").value
    assert logsumexp(logs) + base == pytest.approx(exact, abs=0.15)
    assert softmax(logs) @ kernels.read(chains)[:, 0] == pytest.approx(
        exact_means(model)[0], abs=0.1
    )


def test_only_a_sparse_layer_has_hubs():
    assert on_kernels(copied_hubs(), "scipy")[1]
    assert not on_kernels(pgmbm.rbm(200, 4, rng=0), "scipy")[1]


def test_a_resumed_run_with_hubs_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    def rate(epoch):
        if epoch == stop:
            raise KeyboardInterrupt
        return 0.05

    whole, broken = (pgmbm.compile(copied_hubs(), backend="scipy") for _ in range(2))
    rows, stop = whole.sample(300, method="exact", rng=0), None
    options = {"epochs": 3, "checks": 0, "learning_rate": rate, "rng": 0}
    whole.fit(rows, **options)
    stop = 2
    with pytest.raises(KeyboardInterrupt):
        broken.fit(rows, checkpoint=tmp_path / "run", **options)
    stop = None
    broken.fit(rows, checkpoint=tmp_path / "run", resume=True, **options)
    assert broken.model == whole.model
