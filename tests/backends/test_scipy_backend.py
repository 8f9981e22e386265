"""The short cuts of the reference backend, against the formulas that they stand for."""

import numpy as np
import pytest

import pgmbm
from pgmbm import Model, Unit, backends
from pgmbm.backends.interface import BaseDistribution
from pgmbm.backends.scipy.sites import Site, cohorts
from pgmbm.ir.unit_types import Binary, Spin
from pgmbm.lower.plan import lower


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("low", [0, -1])
def test_bulk_draws_have_their_chances_even_within_one_byte(low, dtype):
    chances, count = np.array([0, 1e-4, 1 / 256, 0.006, 0.3, 0.5, 0.999, 1]), 1_000_001
    means = np.tile(low + (1 - low) * chances, (count, 1)).astype(dtype).T
    drawn = (Spin() if low else Binary()).draw_about(means, means, np.random.default_rng(0))
    assert drawn.dtype == dtype
    assert np.isin(drawn, [low, 1]).all()
    errors = np.abs((drawn == 1).mean(axis=1) - chances)
    assert (errors <= 5.3 * np.sqrt(chances * (1 - chances) / count)).all()


@pytest.mark.parametrize("scale", [1, 50, 1e4])
@pytest.mark.parametrize(("before", "beta"), [(0.5, 0.501), (0.9, 0.89), (0.0, 1.0)])
def test_a_gain_is_the_difference_of_log_normalisers(before, beta, scale):
    rng, layout = np.random.default_rng(0), lower(pgmbm.rbm(3, 3, rng=0)).layout
    (cohort,) = cohorts(layout, np.arange(6))
    field, start = (
        rng.uniform(-scale, scale, (6, 1, 4)),
        BaseDistribution(rng.normal(size=6), np.zeros(6)),
    )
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
