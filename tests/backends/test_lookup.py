"""Fields that are looked up, against fields that are multiplied out."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given

from pgmbm.backends.interface import BaseDistribution, Update
from pgmbm.backends.numba import chains as packing
from pgmbm.backends.numba import fields
from pgmbm.lower.plan import lower
from tests.backends.test_kernels import check_backends_agree, check_contrast, loaded, weights_of
from tests.machines import crowded
from tests.strategies import models, random_states, seeds

pytestmark = pytest.mark.skipif(not fields.CAN_LOOK_UP, reason="needs AVX2")
MODEL = crowded(np.random.default_rng(0))
START = BaseDistribution(*np.zeros((2, MODEL.units.n_slots)))


def looking_up(does):
    return mock.patch.object(packing, "_LOOKUP_DEGREE", 1e-9 if does else np.inf)


def walked(states, *, looks_up):
    """Every way in which rows are written, each followed by a sweep that reads them."""
    weights, betas = weights_of(MODEL), np.linspace(0.2, 1, 4)
    with looking_up(looks_up):
        kernels, chains = loaded("numba", lower(MODEL), states)
    assert chains.team_size == 1 + looks_up
    found = [kernels.importance(chains, weights, betas, START)[:, None]]
    for rule in (
        {},
        {"update": Update.METROPOLIS},
        {"keep_means": True},
        {"update": Update.MEAN},
        {},
    ):
        kernels.sweep(chains, weights, betas, **rule)
        found.append(kernels.read(chains))
    return np.hstack(found)


@pytest.mark.parametrize("count", [20, 64, 90])
def test_chains_take_the_same_course(count):
    states = random_states(MODEL, np.random.default_rng(1), count)
    assert walked(states, looks_up=True) == pytest.approx(walked(states, looks_up=False), abs=1e-4)


def test_a_fraction_is_not_taken_for_a_state_and_leaves_the_next_pack_alone():
    states = random_states(MODEL, np.random.default_rng(1), 64).astype(float)
    whole = walked(states, looks_up=True)
    states[3, 2:40] = 0.4
    found = walked(states, looks_up=True)
    assert found == pytest.approx(walked(states, looks_up=False), abs=1e-4)
    assert found[3, 0] != whole[3, 0]
    assert np.array_equal(found[32:], whole[32:])


@given(models(types=("binary", "categorical"), roles=("visible", "hidden", "input")), seeds)
def test_any_model_agrees_with_the_reference_backend(model, seed):
    with looking_up(True):
        check_backends_agree(model, np.random.default_rng(seed), n_chains=70)
        check_contrast("numba", model, np.random.default_rng(seed))


@pytest.mark.skipif(fields.GROUP == 3, reason="these are the tables that the other tests use")
@pytest.mark.slow
def test_the_smaller_tables_of_avx2_give_the_same_fields():
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    script = "from tests.backends.test_lookup import *; assert fields.GROUP == 3; check_fields()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | features, check=True)
    bits = [sys.executable, "-m", "pytest", str(Path(__file__).with_name("test_bit_sweeps.py"))]
    subprocess.run(bits, env=os.environ | features, check=True)


def check_fields():
    import numba

    from pgmbm.backends.numba.wiring import wire

    @numba.njit
    def fill(memory, rows, wiring, weights):
        for pack in range(2):
            assert fields.pack_bits(
                memory.values[pack], np.arange(len(memory.values[0])), memory.bits_by_team, pack
            )
        fields.look_up(rows, wiring, weights, memory.bits_by_team, memory, (0, 2), False)

    plan, weights = lower(MODEL), weights_of(MODEL)
    kernels, chains = loaded("numba", plan, random_states(MODEL, np.random.default_rng(1), 64))
    rows, memory = np.arange(44, 74, dtype=np.uint32), chains.memory(weights.dtype)
    fill(memory, rows, wire(plan), weights)
    pairs, expected = next(plan.incidences(plan.free)), np.zeros((plan.layout.n_rows, 64))
    values = kernels.dump(chains).T[pairs.others[:, 0]]
    np.add.at(expected, pairs.target, weights[pairs.parameter, None] * values)
    assert pytest.approx(expected[rows], abs=1e-5) == chains.unpack(memory.fields[:, :30]).T
