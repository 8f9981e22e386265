"""A layout holds the model's energy, and a plan's colours can each move at once."""

import numpy as np
import pytest
from hypothesis import given

import pgmbm
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.parameters import parameters
from pgmbm.lower.layout import lay_out
from pgmbm.lower.plan import lower
from tests.strategies import models


@given(models())
def test_free_units_have_one_colour_and_neighbours_differ(model):
    colours = lower(model, clamped=np.array([0])).colours
    free = sorted(set(range(1, model.n_units)) - set(model.units.inputs))
    assert sorted(unit for units in colours for unit in units) == free
    for units in colours:
        assert not np.isin(primal_edges(model), units).all(axis=1).any()


@given(models())
def test_products_of_rows_sum_to_the_energy(model):
    units, layout = model.units, lay_out(model, trainable=False)
    rng = np.random.default_rng(0)
    numbers = rng.integers(units.n_states.clip(1))
    state = np.where(units.is_real, rng.normal(size=len(units)), units.values_from_numbers(numbers))
    rows = np.ones(layout.n_rows)
    rows[: layout.ones] = units.slot_values(state[None])[0]
    for unit in np.flatnonzero(layout.indicator):
        rows[layout.indicator[unit] + 1 - numbers[unit]] = 0
    total = model.offset
    for terms in layout.terms:
        values = rows[terms.rows].prod(axis=1)
        total += parameters(model)[terms.parameter[values != 0]] @ values[values != 0]
    assert -total == pytest.approx(model.energy(state))


def test_a_large_block_is_a_view_of_the_weights_and_a_small_one_is_none():
    model = pgmbm.rbm(128, 64, rng=0)
    (block,) = lay_out(model, trainable=True).blocks
    assert np.array_equal(block.matrix(parameters(model)), model.factors(2)[1].reshape(128, 64))
    assert lay_out(pgmbm.rbm(12, 6, rng=0), trainable=True).blocks == ()
