"""pgmbm and its peers, each made ready to train on the same float32 rows.

A peer's set-up is not timed, and its step is taken without the logging that its own loop adds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pgmbm
from benchmarks.plain import PlainMachine, sigmoid
from benchmarks.section import ROOT
from pgmbm.spec.parse import read

#: The recipe of the paper's MNIST experiment, read from its spec.
RECIPE = read(ROOT / "specs" / "xbm_mnist.yaml").content["train"] | {"binarize": "sample"}
BATCH, RATE, DECAY = (RECIPE[key] for key in ("batch_size", "learning_rate", "weight_decay"))
MOMENTUM = 0.5


class Learner(NamedTuple):
    train: Callable[[], Any]
    #: How many rows one call of `train` goes through.
    n_rows: int
    reconstruct: Callable[[np.ndarray], np.ndarray]


def mnist() -> np.ndarray:
    return np.divide(pgmbm.load_dataset("mnist"), 255, dtype=np.float32)


def ours(model, rows, epochs=1, backend="numba", threads=None, **options) -> Learner:
    """Whole calls of `fit`, with their checks and lowering."""
    program = pgmbm.compile(model, backend=backend, threads=threads)
    options = RECIPE | options | {"epochs": epochs, "progress": False}
    train = partial(program.fit, rows, rng=np.random.default_rng(0), **options)
    return Learner(train, epochs * len(rows), program.reconstruct)


def plain_script(model, rows) -> Learner:
    machine = PlainMachine(model)
    train = partial(machine.epoch, rows, BATCH, RATE, MOMENTUM, DECAY)
    return Learner(train, len(rows), machine.reconstruct)


def scikit_learn(n_hidden, rows, rate=RATE) -> Learner:
    """PCD-1, which is all it has: no momentum, decay or shuffling."""
    from sklearn.neural_network import BernoulliRBM

    machine = BernoulliRBM(n_hidden, learning_rate=rate, batch_size=BATCH, n_iter=0, random_state=0)
    machine.fit(rows)
    assert machine.components_.dtype == np.float32
    rng = np.random.RandomState(0)

    def step(batch):
        machine._fit(batch, rng)

    def parameters():
        return machine.components_.T, machine.intercept_visible_, machine.intercept_hidden_

    return _dense(step, rows, parameters)


def learnergy(n_hidden, rows) -> Learner:
    """CD-1 with momentum and decay: `fit`'s step, less its loader and its pseudo-likelihood."""
    import torch
    from learnergy.models.bernoulli import RBM

    torch.manual_seed(0)
    machine = RBM(rows.shape[1], n_hidden, learning_rate=RATE, momentum=MOMENTUM, decay=DECAY)

    def step(batch):
        with torch.no_grad():
            drawn = machine.visible_sampling(machine.hidden_sampling(batch)[1])[1]
        machine.optimizer.zero_grad()
        (machine.energy(batch).mean() - machine.energy(drawn).mean()).backward()
        machine.optimizer.step()

    def parameters():
        return (values.detach().numpy() for values in (machine.W, machine.a, machine.b))

    return _dense(step, torch.from_numpy(rows), parameters)


def rbms(n_hidden, rows) -> Learner:
    """CD-1 with momentum and decay from its primitives, in fewer products than its own loop's."""
    import torch
    from rbms.bernoulli_bernoulli.classes import BBRBM

    torch.manual_seed(0)
    weights = 0.01 * torch.randn(rows.shape[1], n_hidden)
    machine = BBRBM(weights, vbias=torch.zeros(rows.shape[1]), hbias=torch.zeros(n_hidden))
    machine.init_grad()
    optimizer = torch.optim.SGD(
        machine.parameters(), RATE, MOMENTUM, weight_decay=DECAY, maximize=True, fused=True
    )

    @torch.no_grad()
    def step(batch):
        data = machine.init_chains(len(batch), start_v=batch)
        chains = machine.sample_hiddens(machine.sample_visibles(dict(data)))
        machine.compute_gradient(data, chains, centered=False)
        optimizer.step()

    def parameters():
        return (values.numpy() for values in machine.parameters())

    return _dense(step, torch.from_numpy(rows), parameters)


def _dense(step, rows, parameters) -> Learner:
    """`parameters` gives the (visible, hidden) weights, the visible biases and the hidden ones."""

    def train():
        for first in range(0, len(rows), BATCH):
            step(rows[first : first + BATCH])

    def reconstruct(some):
        weights, visible_bias, hidden_bias = parameters()
        return sigmoid(sigmoid(some @ weights + hidden_bias) @ weights.T + visible_bias)

    return Learner(train, len(rows), reconstruct)
