"""The short cuts of the reference backend, against the formulas that they stand for."""

import numpy as np
import pytest

import pgmbm
from pgmbm import Model, Unit, backends
from pgmbm.backends.interface import Start
from pgmbm.backends.scipy.sites import Site, cohorts
from pgmbm.ir.unit_types import TwoState
from pgmbm.lower.plan import lower


@pytest.mark.parametrize("source", [np.random.PCG64, np.random.MT19937])
def test_bulk_draws_are_those_of_numpy_s_own_stream(source):
    ours, plain = (np.random.Generator(source(0)) for _ in range(2))
    for size in (5000, 7, 5000, 4097, 6000):
        means = np.linspace(-1, 1, size, dtype=np.float32)
        expected = np.where(2 * plain.random(size, np.float32) - 1 < means, 1, -1)
        np.testing.assert_array_equal(TwoState(low=-1).draw_about(means, means, ours), expected)


@pytest.mark.parametrize("scale", [1, 50, 1e4])
@pytest.mark.parametrize(("before", "beta"), [(0.5, 0.501), (0.9, 0.89), (0.0, 1.0)])
def test_a_gain_is_the_difference_of_log_normalisers(before, beta, scale):
    rng, layout = np.random.default_rng(0), lower(pgmbm.rbm(3, 3, rng=0)).layout
    (cohort,) = cohorts(layout, np.arange(6))
    field, start = rng.uniform(-scale, scale, (6, 1, 4)), Start(rng.normal(size=6), np.zeros(6))
    site = Site(cohort, field.astype(np.float32), 0.0, 0.0)
    means = cohort.type.mean(site.tempered(beta, start).field, 0.0)
    then, now = (
        np.logaddexp(0, b * field[:, 0] + (1 - b) * start.field[:, None]).sum(axis=0)
        for b in (before, beta)
    )
    np.testing.assert_allclose(site.gain(before, beta, start, means), now - then, 1e-4, 1e-6)


def test_many_kinds_of_categorical_unit_make_compiling_pay_sooner():
    def chosen(states):
        units = {i: Unit("categorical", states=count) for i, count in enumerate(states)}
        return backends.choose("auto", lower(Model.from_terms({}, units=units)), 8, 4000)

    assert (chosen([12] * 19), chosen(range(3, 22))) == ("scipy", "numba")
