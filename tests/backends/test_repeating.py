"""Steps that the kernels take by themselves, against steps that the loop takes one by one."""

from dataclasses import replace

import numpy as np
import pytest

import pgmbm
from pgmbm.backends.numba import fields, tally
from pgmbm.backends.numba.kernels import NumbaKernels
from pgmbm.train.contrastive_divergence import CD
from tests.machines import crowded
from tests.strategies import random_states

SPARSE = crowded(np.random.default_rng(0), only_pairs=True)
MODELS = {"sparse": SPARSE, "dense": pgmbm.rbm(100, 90, rng=0)}


def trained(model, monkeypatch, most, **options):
    """The model, the history without its times, and how many steps were repeats."""
    rows = random_states(model, np.random.default_rng(1), 530)[:, model.units.observed]
    program, repeats, repeat = pgmbm.compile(model, backend="numba"), [], NumbaKernels.repeat
    with monkeypatch.context() as patch:
        patch.setattr(CD, "MAX_REPEATS", most)
        patch.setattr(NumbaKernels, "repeat", lambda *a: (repeats.extend(a[1]), repeat(*a)))
        history = program.fit(
            rows.astype(np.uint8), epochs=2, batch_size=40, rng=0, **{"method": "cd"} | options
        )
    return program.model, [replace(epoch, seconds=0) for epoch in history.epochs], len(repeats)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{"momentum": [0.5, 0.9]}, {"method": "pcd", "k": [1, 2]}])
def test_repeats_change_nothing(name, options, monkeypatch):
    *found, n_repeats = trained(MODELS[name], monkeypatch, 5, **options)
    assert n_repeats == 2 * 10
    assert trained(MODELS[name], monkeypatch, 0, **options) == (*found, 0)


@pytest.mark.parametrize("options", [{"center": True}, {"average": 0.5}])
def test_repeats_follow_the_rate_and_stop_for_the_averages(options, monkeypatch):
    options = options | {"learning_rate": {"start": 0.1, "end": 0}}
    *found, n_repeats = trained(MODELS["dense"], monkeypatch, 100, **options)
    assert n_repeats == 2 * (9 + 1)
    assert trained(MODELS["dense"], monkeypatch, 0, **options) == (*found, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": {"start": 0.1, "end": 0.5}},
        {"sample_weight": np.arange(1, 531)},
        {"optimizer": "adam"},
        {"center": True},
        {"weight_bound": 1},
        {"seconds": 1000},
        {"method": "mean_cd"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_steps_that_differ_or_need_python_are_not_repeated(options, monkeypatch):
    assert trained(SPARSE, monkeypatch, 5, **options)[2] == 0


@pytest.mark.parametrize("options", [{"k": 2}, {"method": "pcd", "chains": 70, "center": True}])
def test_a_wide_hidden_layer_learns_the_same_when_it_is_tallied(options, monkeypatch):
    model, found = pgmbm.xbm(200, 2100, rng=0), []
    rows = np.random.default_rng(0).random((150, 200)) < 0.3
    for least in (tally._LEAST_HIDDEN, 10**6):
        monkeypatch.setattr(tally, "_LEAST_HIDDEN", least)
        program = pgmbm.compile(model, backend="numba")
        program.fit(rows, epochs=1, batch_size=70, rng=0, **{"method": "cd"} | options)
        found.append(program.model.factors(2)[1])
    assert 0 < np.abs(found[0] - found[1]).max() < 1e-6 or not fields.CAN_LOOK_UP
