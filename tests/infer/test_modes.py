"""Models that mislead plain chains get right answers by default, and the bounds hold."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from scipy.special import logsumexp, ndtri

import pgmbm
from benchmarks import multimodal
from pgmbm import Budget, Model, PgmbmWarning, Unit
from pgmbm.infer import ais, mean_field
from pgmbm.infer.symmetry import symmetry_of
from pgmbm.ir import reference
from pgmbm.passes import ToBinary
from tests.machines import clique, torus
from tests.strategies import models, random_states, seeds

DISCRETE = ("binary", "spin", "categorical")


def sampled(model):
    return pgmbm.compile(model, backend="numba", budget=Budget(seconds=1e-9))


def narrow(log_odds=0.0):
    """60 x 12 bits, where the mode with all bits on is narrow and has about these odds."""
    return multimodal.uniform_rbm(60, 12, 0.8, 0.0, (60 * np.log(2) + log_odds) / 12 - 48)


def random_products(model, rng, count):
    """(count, slots) means, and the (count, states) probabilities that they give every state."""
    found, units = reference.enumerate_states(model), model.units
    numbers, means, chances = units.state_numbers(found.states), [], np.ones((count, 1))
    for unit, n_states in enumerate(units.n_states):
        own = rng.dirichlet(np.ones(n_states), count)
        own[rng.random(count) < 0.3] = np.eye(n_states)[0]
        chances = chances * own[:, numbers[:, unit]]
        means.append(own if units.is_one_hot[unit] else own @ [[units.low[unit]], [1]])
    return np.hstack(means), chances, found


@given(models(types=DISCRETE, hard_zeros=True), seeds)
def test_mean_field_bounds_are_the_sums_that_they_stand_for(model, seed):
    means, chances, found = random_products(model, np.random.default_rng(seed), 4)
    bounds, overlaps = (
        mean_field.lower_bounds(model, means),
        mean_field.log_overlaps(model.units, means),
    )

    def bound(q):
        return q[q > 0] @ (found.log_weights[q > 0] - np.log(q[q > 0]))

    assert bounds == pytest.approx([bound(q) for q in chances], abs=1e-4)
    assert np.exp(overlaps) == pytest.approx(chances**0.5 @ chances.T**0.5, abs=1e-3)
    assert bounds.max() <= mean_field.mixture_bound(bounds, overlaps) <= found.log_partition


def test_a_mixture_counts_distinct_modes_and_not_copies():
    bounds = np.array([1.0, 1.0])
    assert mean_field.mixture_bound(bounds, np.zeros((2, 2))) == pytest.approx(1)
    apart = np.where(np.eye(2), 0, -np.inf)
    assert mean_field.mixture_bound(bounds, apart) == pytest.approx(1 + np.log(2))


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
@given(models(types=DISCRETE, roles=("visible", "hidden", "input"), hard_zeros=True), seeds)
def test_sampled_sums_lie_inside_bounds_that_hold(model, seed):
    rng, observed = np.random.default_rng(seed), model.units.observed
    rows = np.tile(model.units.values_from_numbers(np.zeros(model.n_units))[observed], (3, 1)) * 1.0
    rows[(rng.random(rows.shape) < 0.4) & ~np.isin(observed, model.units.inputs)] = np.nan
    truth = pgmbm.compile(model, backend="scipy").log_prob(rows).value
    found = sampled(model).log_prob(rows, method="ais", chains=32, sweeps=12, rng=seed)
    assert (found.lower <= truth + 1e-9).all()
    assert (truth <= found.upper + 1e-9).all()
    assert (np.clip(found.value, found.lower, found.upper) == found.value).all()


def test_more_budget_tightens_the_bracket_down_to_the_exact_value():
    model, widths = torus(4, 0.4), []
    for seconds in (1e-9, 2, 100):
        program = pgmbm.compile(model, backend="numba", budget=Budget(seconds=seconds))
        found = program.log_partition(method="ais", sweeps=100, rng=0)
        widths.append(found.upper - found.lower)
    assert widths[0] > widths[1] >= widths[2] == pytest.approx(0, abs=1e-6)


def potts(q, field=0.0):
    tables = {(0, 1): np.eye(q), (1, 2): 2 * np.eye(q), (0,): field * np.eye(q)[0]}
    return Model.from_terms(
        {}, units=dict.fromkeys(range(3), Unit("categorical", states=q)), tables=tables
    )


@pytest.mark.parametrize(
    ("model", "symmetric"),
    [
        (torus(3), [True] * 9),
        (ToBinary().apply(torus(3, 0.3)), [True] * 9),
        (potts(3), [True] * 3),
        (potts(3, field=1e-6), [False] * 3),
        (
            Model.from_terms({(0, 1): 1, (2, 3): 1, (3,): 1e-6}, unit_type="spin"),
            [True, True, False, False],
        ),
        (Model.from_terms({(0, 1): 1, (0, 1, 2): 1}, unit_type="spin"), [False] * 3),
        (Model.from_terms({(0, 1): 1}, units={0: Unit("spin"), 1: Unit("gaussian")}), [True] * 2),
    ],
)
def test_the_symmetry_is_found_where_it_holds(model, symmetric):
    assert (symmetry_of(model).component >= 0).tolist() == symmetric


@given(models(), seeds)
def test_a_symmetry_keeps_every_energy(model, seed):
    rng, units, symmetry = np.random.default_rng(seed), model.units, symmetry_of(model)
    states = random_states(model, rng)
    images = symmetry.apply(units.slot_values(states), symmetry.random_steps(len(states), rng))
    assert model.energy(units.values_from_slots(images)) == pytest.approx(model.energy(states))


def test_a_narrow_mode_that_holds_all_the_weight():
    case, seed = multimodal.uniform_rbm(100, 40, 0.5, 0, -47), 0
    program = sampled(case.model)
    found = program.log_partition(rng=seed)
    assert found.value == pytest.approx(121.94, abs=0.1)
    assert 121 < found.lower <= case.log_z <= found.upper
    assert program.log_prob(np.ones((1, 100)), rng=seed).value[0] == pytest.approx(0, abs=0.1)
    assert program.marginals(rng=seed).value["v[0]"][1] == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("signs", [None, np.random.default_rng(0)])
def test_a_cold_torus_counts_both_phases(signs):
    case = multimodal.torus(32, 0.6, signs)
    found = sampled(case.model).log_partition(sweeps=600, rng=3)
    assert found.value == pytest.approx(case.log_z, abs=0.1)
    assert found.diagnostics["modes"] == 2
    assert logsumexp(found.log_weights, b=1 / len(found.log_weights)) == pytest.approx(found.value)


def test_modes_come_in_their_true_proportions():
    case = narrow(log_odds=-1.0)
    program, share = sampled(case.model), case.marginals[-1]
    assert 0.2 < share < 0.4
    with pytest.warns(PgmbmWarning, match="not mixed"):
        program.marginals(sweeps=100, rng=0)
    value, stderr, found = multimodal.last_states(program, rng=0)
    assert found.method == "ais+gibbs"
    assert value == pytest.approx(case.marginals, abs=0.025)
    assert (np.abs(value - case.marginals) < 6 * stderr).all()
    assert program.moments(rng=0).value["v[0]", "h[0]"] == pytest.approx(share, abs=0.025)
    assert program.sample(4000, rng=0).all(axis=1).mean() == pytest.approx(share, abs=0.04)


def test_each_row_gets_its_own_proportions():
    model, rows = narrow(log_odds=-2.0).model, np.full((3, 60), np.nan)
    rows[0, 0], rows[1, :3], rows[2, :30] = 1, 1, 0
    program, exact = sampled(model), pgmbm.compile(model, budget=Budget(seconds=600))
    truth = exact.impute(rows, "mean", method="exact")
    assert program.impute(rows, "mean", method="adaptive", rng=0) == pytest.approx(truth, abs=0.06)
    scores = exact.log_prob(rows, method="exact").value
    assert program.log_prob(rows, rng=0).value == pytest.approx(scores, abs=0.15)
    drawn = program.impute(rows.repeat(400, axis=0), "draw", rng=0).reshape(3, 400, 60)
    assert drawn.mean(axis=(1, 2)) == pytest.approx(truth.mean(axis=1), abs=0.06)


def test_a_flip_makes_marginals_even_and_leaves_correlations():
    program = sampled(clique(14, 1.0))
    assert multimodal.last_states(program, rng=0)[0] == pytest.approx(0.5, abs=1e-6)
    assert program.moments(rng=0).value[0, 1] == pytest.approx(1, abs=1e-3)


def test_one_run_gives_a_glass_at_every_temperature():
    couplings = np.random.default_rng(0).choice([-1.0, 1.0], 72)
    model, temperatures = (
        multimodal.ising(multimodal.bonds(6), couplings, np.zeros(36)),
        [1, 0.3, 3, 1],
    )
    truth = pgmbm.compile(model).thermodynamics(temperatures, rng=0)
    found = sampled(model).thermodynamics(temperatures, rng=0)
    assert truth.entropy.exact
    assert not truth.overlap.exact
    for name in ("free_energy", "energy", "entropy", "heat_capacity", "magnetisation", "overlap"):
        own, other = getattr(found, name), getattr(truth, name)
        assert (np.abs(own.value - other.value) < 6 * np.hypot(own.stderr, other.stderr)).all(), (
            name
        )
    assert found.entropy.stderr.max() < 0.1
    assert (found.free_energy.lower <= truth.free_energy.value).all()
    assert (truth.free_energy.value <= found.free_energy.upper).all()


def test_magnetisation_and_overlap_of_two_spins():
    found = pgmbm.compile(clique(2, 1.0)).thermodynamics([1], rng=0)
    aligned = 1 / (1 + np.exp(-2))
    assert found.magnetisation.value[0] == pytest.approx(aligned, abs=0.04)
    assert found.overlap.value[0] == pytest.approx(aligned**2 + (1 - aligned) ** 2, abs=0.06)
    assert pgmbm.compile(pgmbm.rbm(2, 2, rng=0)).thermodynamics([1]).overlap is None


def test_thermodynamics_crosses_a_first_order_transition():
    model, temperatures = narrow().model, [0.9, 1.0, 1.1]
    truth = pgmbm.compile(model, budget=Budget(seconds=600)).thermodynamics(
        temperatures, method="exact"
    )
    found = sampled(model).thermodynamics(temperatures, rng=0)
    assert found.free_energy.value == pytest.approx(truth.free_energy.value, abs=0.15)
    assert found.entropy.value == pytest.approx(truth.entropy.value, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_every_family_is_right_by_default(family):
    case = multimodal.FAMILIES[family](np.random.default_rng(2024))
    found = sampled(case.model).log_partition(rng=0)
    assert found.lower <= case.log_z <= found.upper
    assert abs(found.value - case.log_z) < 5 * found.stderr < 0.15


def test_a_model_keeps_its_clusters_and_they_lead_to_a_mode_that_no_pair_shows(tmp_path):
    rng = np.random.default_rng(0)
    pattern = rng.choice([-1, 1], 150)
    scopes = np.sort([rng.choice(150, 4, replace=False) for _ in range(600)])
    model = multimodal.ising(scopes, 0.3 * pattern[scopes].prod(axis=1), np.zeros(150))
    rows = np.where(rng.random((200, 150)) < 0.1, -pattern, pattern)
    program = pgmbm.compile(model, backend="numba")
    program.fit(rows, method="cd", epochs=1, learning_rate=1e-9, rng=0)
    program.model.save(tmp_path / "m.npz")
    trained = pgmbm.load(tmp_path / "m.npz")
    assert not (np.abs(trained.notes.modes.T[:, None] - rows) < 1e-9).all(axis=2).any()
    planted = -model.energy(pattern)
    assert sampled(ToBinary().apply(trained)).log_partition(sweeps=400, rng=0).lower > planted
    assert sampled(model).log_partition(sweeps=400, rng=0).value < planted - 20


def switch(extra, prefix=""):
    """Terms of a bit h that turns 30 others on. With `extra` 0, both ways weigh the same."""
    bias = 30 * (np.log(2) - np.log1p(np.exp(6))) + extra
    return {(f"{prefix}h",): bias} | {(f"{prefix}h", f"{prefix}x{i}"): 6.0 for i in range(30)}


def hidden_switch(extra, weight, bias):
    terms = switch(extra)
    hidden = {label: Unit(role="hidden") for scope in terms for label in scope}
    return Model.from_terms(terms | {("v", "h"): weight, ("v",): bias}, units=hidden)


def test_the_modes_of_independent_parts_multiply():
    terms = {scope: weight for k in range(8) for scope, weight in switch(0, str(k)).items()}
    found = sampled(Model.from_terms(terms)).log_partition(sweeps=200, rng=0)
    assert found.lower <= 8 * 31 * np.log(2) == pytest.approx(found.value, abs=0.25)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_mode_that_only_some_rows_have(order):
    program = sampled(hidden_switch(-1000, 1010, -10))
    means = program.transform(np.array(order)[:, None], method="adaptive", rng=0)
    assert means[:, 0] == pytest.approx(order, abs=0.02)


def test_equal_rows_that_share_an_estimate_share_its_error():
    program, rows = sampled(hidden_switch(0, 0.5, 0)), np.ones((100, 1))
    each = program.log_prob(rows, sweeps=300, chains=128, rng=0)
    mean = program.log_likelihood(rows, sweeps=300, chains=128, rng=0)
    assert mean.stderr == pytest.approx(each.stderr[0], rel=0.05)


def test_evidence_on_every_unit():
    program, evidence = pgmbm.compile(clique(3, 0.5)), dict.fromkeys(range(3), 1)
    assert program.log_partition(evidence, method="ais", rng=0).value == pytest.approx(1.5)
    found = program.thermodynamics([1, 2], evidence, method="ais", rng=0)
    assert found.free_energy.value == pytest.approx(-1.5)


def test_rounding_is_no_reason_for_more_chains():
    model = Model.from_terms({("a", "b"): 1, ("a",): 3e4}, unit_type="spin")
    found = sampled(model).log_partition(rng=0)
    assert found.diagnostics["chains"] <= 128 and found.stderr > 0.03  # noqa: PT018


@pytest.mark.parametrize("method", ["exact", "ais"])
def test_bounds_are_in_the_scale_of_the_table(method):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": rng.choice(["a", "b"], 200), "count": rng.poisson(40, 200)})
    model = pgmbm.from_columns(frame, types={"count": "count"})
    found = pgmbm.compile(model).log_prob(frame[:5], method=method, rng=0)
    assert (found.lower <= found.value).all()
    assert found.upper == pytest.approx(found.value, abs=1e-6)


@pytest.mark.parametrize(("spread", "luck", "missed"), [(1.6, 1, 1.5), (1, 15, 3.5)])
def test_a_modes_run_does_not_replace_an_uneven_run_that_found_more(
    spread, luck, missed, monkeypatch
):
    """On a wide machine, short runs from a mode agreed on a log Z that was 3.4 too low."""
    uneven, forward = np.exp(spread * ndtri((np.arange(128) + 0.5) / 128)), ais.forward
    uneven[-1] *= luck
    calls = []

    def distorted(*arguments, **options):
        log_weights, slots = forward(*arguments, **options)
        calls.append(len(log_weights))
        change = np.log(uneven / uneven.mean())[:, None] if len(calls) == 1 else -missed
        return log_weights + change, slots

    model = pgmbm.rbm(8, 4, rng=0)
    exact = pgmbm.compile(model).log_partition().value
    monkeypatch.setattr(ais, "forward", distorted)
    program = pgmbm.compile(model, backend="scipy")
    with pytest.warns(PgmbmWarning, match="not to be trusted"):
        found = program.log_partition(method="ais", chains=128, sweeps=100, rng=0)
    assert len(calls) > 1
    assert found.value == pytest.approx(exact, abs=0.05)
