import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from scipy.special import logsumexp

import pgmbm
from pgmbm import Model, Unit, passes
from pgmbm.ir import reference
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Notes
from tests.strategies import models, random_states, seeds


@settings(max_examples=25)
@given(models(hard_zeros=True, coupled_gaussians=False), seeds)
def test_the_stack_adds_a_share_of_the_upper_energy(upper, seed):
    visible = upper.observed_labels
    units = {("low", u): dataclasses.replace(upper.units[u], role="hidden") for u in visible[::-1]}
    lower = Model.from_terms({("x", "y"): 0.7}, units={"x": Unit(), **units})
    deep = passes.Stack(upper, on=[("low", u) for u in visible], share=0.3).apply(lower)
    states = random_states(deep, np.random.default_rng(seed))
    names = {u: f"h2[{i}]" for i, u in enumerate(upper.hidden_labels)}
    above = states[:, [deep.labels.index(names.get(u, ("low", u))) for u in upper.labels]]
    shared = np.intersect1d(upper.units.gaussians, upper.units.observed)
    squares = ((above / upper.units.sigma)[:, shared] ** 2).sum(axis=1) / 2
    expected = reference.energy(lower, states[:, : lower.n_units])
    expected += 0.3 * (reference.energy(upper, above) - squares)
    np.testing.assert_allclose(reference.energy(deep, states), expected, atol=1e-9)


def test_an_upper_machine_that_knows_only_the_base_rates_changes_next_to_nothing():
    lower, rates = pgmbm.rbm(3, 2, scale=1, rng=0), np.array([0.2, 0.7])
    upper = Model.from_terms(dict(enumerate(np.log(rates / (1 - rates)))))
    upper = dataclasses.replace(upper, notes=Notes(base_rates=np.c_[rates, rates * (1 - rates)]))
    assert pgmbm.stack(lower, upper).terms() == pytest.approx(lower.terms(), abs=0.02)


def brute_force_likelihood(model, rows):
    found = reference.enumerate_states(model)
    agrees = (found.states[:, model.units.observed] == rows[:, None]).all(axis=2)
    return logsumexp(np.where(agrees, found.log_weights, -np.inf), 1).mean() - found.log_partition


def test_joint_training_improves_on_the_stack():
    # Three causes of even parity, each seen twice. The lower machine holds them independent, so
    # it cannot beat a chance of 1/8 a row; the best is 1/4.
    causes = np.array([c for c in itertools.product((0, 1), repeat=3) if sum(c) % 2 == 0])
    rows = causes.repeat(2, axis=1)
    pairs = passes.ReceptiveFields(shape=[6], size=2, scale=1)
    unjoined = passes.Prune(fraction=1).apply(pgmbm.rbm(6, 3, rng=0))
    lower = pgmbm.compile(unjoined, [pairs], rng=0, backend="scipy")
    upper = pgmbm.compile(pgmbm.rbm(3, 6, scale=2, rng=0), backend="scipy")
    recipe = {"method": "exact", "optimizer": "lbfgs", "epochs": 60, "weight_decay": 1e-4, "rng": 0}
    lower.fit(rows, **recipe)
    upper.fit(lower.transform(rows).round(), **recipe)
    deep = pgmbm.compile(pgmbm.stack(lower.model, upper.model), backend="scipy")
    before = brute_force_likelihood(deep.model, rows)
    deep.fit(rows, **recipe)
    after = brute_force_likelihood(deep.model, rows)
    assert brute_force_likelihood(lower.model, rows) < np.log(1 / 8) < before < after - 0.03
    assert deep.log_likelihood(rows).value == pytest.approx(after)


def test_three_layers_from_python_and_from_a_spec(tmp_path):
    sizes = itertools.pairwise((4, 3, 3, 2))
    machines = [pgmbm.rbm(*pair, rng=seed) for seed, pair in enumerate(sizes)]
    deep = pgmbm.stack(*machines)
    assert deep.hidden_labels[2:] == ("h[2]", "h2[0]", "h2[1]", "h2[2]", "h3[0]", "h3[1]")
    assert deep.terms()["h2[1]", "h3[0]"] == machines[2].terms()["v[1]", "h[0]"] / 2
    for number, machine in enumerate(machines):
        machine.save(tmp_path / f"{number}.npz")
    (tmp_path / "deep.yaml").write_text(
        "model: {path: 0.npz}\npasses: [stack: {path: 1.npz}, stack: {path: 2.npz, on: h2}]"
    )
    pgmbm.run(tmp_path / "deep.yaml").model.save(tmp_path / "deep.npz")
    assert pgmbm.load(tmp_path / "deep.npz") == deep


@pytest.mark.parametrize(
    ("upper", "options", "message"),
    [
        (pgmbm.rbm(4, 2), {}, "4 visible units, but would stand on 2"),
        (pgmbm.grbm(2, 2), {}, "binary, but .* gaussian"),
        (pgmbm.rbm(3, 2), {"on": "v"}, "is not one"),
        (pgmbm.rbm(2, 2), {"share": 2}, "at most 1"),
        (Model.from_terms({}, units={"a": Unit(role="input")}), {}, "input units"),
        ("upper.npz", {}, "as path"),
        (None, {}, "either"),
    ],
)
def test_faults(upper, options, message):
    with pytest.raises(InvalidValueError, match=message):
        passes.Stack(upper, **options).apply(pgmbm.rbm(3, 2))
