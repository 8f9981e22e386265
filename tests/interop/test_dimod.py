import itertools
import subprocess
import sys
import unittest

import dimod
import dimod.testing
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgmbm
from pgmbm import Model, PgmbmError, PgmbmWarning, Unit
from pgmbm.interop.dimod import AnnealingSampler, SamplerSource, from_dimod, to_bqm, to_polynomial
from pgmbm.interop.dimod.discrete import from_cqm
from pgmbm.ir import reference
from tests.strategies import all_states, models, random_states

ONE_TYPE = st.sampled_from([("binary",), ("spin",)])
SAMPLER = AnnealingSampler("scipy")


@dimod.testing.load_sampler_bqm_tests(AnnealingSampler)
class TestConformance(unittest.TestCase):
    def test_api(self):
        dimod.testing.assert_sampler_api(AnnealingSampler())
        assert isinstance(AnnealingSampler(), dimod.PolySampler)


@pytest.mark.parametrize(("convert", "max_order"), [(to_bqm, 2), (to_polynomial, 4)])
@given(data=st.data())
def test_conversions_keep_every_energy(convert, max_order, data):
    model = data.draw(models(data.draw(ONE_TYPE), max_order=max_order))
    states = random_states(model, np.random.default_rng(0)).astype(int)
    expected = reference.energy(model, states)
    problem = convert(model)
    np.testing.assert_allclose(problem.energies((states, model.labels)), expected, atol=1e-12)
    back = from_dimod(problem)
    assert back.labels == model.labels
    np.testing.assert_allclose(back.energy(states), expected, atol=1e-12)


def test_signs_offset_and_labels():
    bqm = dimod.BQM({"b": 1.0, 7: 0.0, (0, "x"): 0.0}, {(7, "b"): -2.0}, 3.0, "SPIN")
    model = from_dimod(bqm)
    assert model.labels == tuple(bqm.variables)
    assert model.energy({"b": -1, 7: -1, (0, "x"): 1}) == 0
    assert to_bqm(model) == bqm


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model.from_terms({("a", "b", "c"): 1}), "use to_polynomial"),
        (Model.from_terms({("a", "b"): 1}, units={"a": Unit("spin")}), "ToSpin"),
        (Model.from_terms({"a": 1}, unit_type="gaussian"), "'a' is gaussian"),
        (Model.from_terms({}, tables={"a": [0, -np.inf]}), "hard constraint"),
    ],
)
def test_what_a_bqm_cannot_hold_is_refused(model, message):
    with pytest.raises(PgmbmError, match=message):
        to_bqm(model)


def test_odd_labels_are_sampled_but_not_converted():
    bqm = dimod.BQM({frozenset("a"): 1.0, 0.5: -1.0, None.__class__: 1.0}, {}, 0, "BINARY")
    assert SAMPLER.sample(bqm).first.sample == {frozenset("a"): 0, 0.5: 1, None.__class__: 0}
    with pytest.raises(PgmbmError, match="relabel_variables"):
        from_dimod(bqm)
    with pytest.raises(PgmbmError, match="not dict"):
        from_dimod({})


def test_a_missing_dimod_names_the_extra():
    code = "import sys; sys.modules['dimod'] = None; import pgmbm.interop.dimod"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ".[dimod]" in result.stderr


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
def test_polynomials_reach_their_minimum(vartype):
    rng = np.random.default_rng(0)
    terms = {scope: rng.normal() for scope in itertools.combinations([3, "a", 1, (0, 1), 2, 0], 3)}
    polynomial = dimod.BinaryPolynomial(terms | {(): 2.5}, vartype)
    samples = SAMPLER.sample_poly(polynomial, num_reads=8, num_sweeps=30, seed=0)
    np.testing.assert_allclose(samples.record.energy, polynomial.energies(samples))
    lowest = dimod.ExactPolySolver().sample_poly(polynomial).first.energy
    assert samples.first.energy == pytest.approx(lowest)


@pytest.mark.parametrize(
    ("keywords", "beta_range"),
    [
        ({"beta_range": (0.1, 4), "num_sweeps": 20}, (0.1, 4)),
        ({"beta_range": (0, 4), "num_sweeps": 20, "beta_schedule_type": "linear"}, (0, 4)),
        ({"beta_range": (1, 4), "num_sweeps": 20, "num_sweeps_per_beta": 5}, (1, 4)),
        ({"beta_schedule": [0, 1, 3], "beta_schedule_type": "custom"}, (0, 3)),
        ({"beta_schedule": [3, 1], "num_sweeps_per_beta": 4}, (3, 1)),
        ({"beta_schedule_type": "linear", "num_sweeps": 20}, None),
    ],
)
def test_schedules_and_seeds(keywords, beta_range):
    bqm = dimod.generators.ran_r(1, 8, seed=0)
    samples, again = (SAMPLER.sample(bqm, num_reads=5, seed=1, **keywords) for _ in range(2))
    dimod.testing.assert_sampleset_energies(samples, bqm)
    assert len(samples) == 5
    assert samples == again
    assert beta_range is None or samples.info["beta_range"] == pytest.approx(beta_range)


def test_initial_states_are_matched_by_name_and_type():
    bqm = dimod.BQM({"b": 1.0, "a": 1.0, "c": 0.0}, {}, 0, "SPIN")
    given = dimod.SampleSet.from_samples(([[1, 0, 0], [0, 0, 1]], "abc"), "BINARY", [0, 0])
    still = {"initial_states": given, "num_sweeps": 0, "descend": False}
    samples = SAMPLER.sample(bqm, num_reads=3, initial_states_generator="tile", **still)
    assert samples.record.sample.tolist() == [[1, -1, -1], [-1, -1, 1], [1, -1, -1]]
    assert len(SAMPLER.sample(bqm, **still)) == 2
    with pytest.raises(PgmbmError, match="initial_states"):
        SAMPLER.sample(bqm, num_reads=3, initial_states_generator="none", **still)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_reads": 0}, "num_reads"),
        ({"beta_range": (0, 1)}, "above 0 if geometric"),
        ({"beta_range": (-1, 1)}, "from 0 up"),
        ({"beta_schedule_type": "custom"}, "beta_schedule goes with"),
        ({"beta_schedule_type": "liner"}, "did you mean 'linear'"),
        ({"beta_schedule": [1, 2, 3], "num_sweeps": 4}, "makes 3"),
        ({"num_sweeps": 10, "num_sweeps_per_beta": 3}, "multiple"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(PgmbmError, match=message):
        SAMPLER.sample_ising({"a": 1}, {}, **keywords)


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
@pytest.mark.parametrize("bias", [1, 0.1])
def test_reads_reach_every_ground_state_of_a_frustrated_ring(vartype, bias):
    ring = dimod.BQM.from_ising({}, {(i, (i + 1) % 5): bias for i in range(5)})
    samples = SAMPLER.sample(ring.change_vartype(vartype, False), num_reads=600, seed=0)
    assert samples.aggregate().record.energy == pytest.approx([-3 * bias] * 10)


def test_unknown_keywords_warn():
    with pytest.warns(dimod.exceptions.SamplerUnknownArgWarning):
        SAMPLER.sample_ising({"a": 1}, {}, annealing_time=20)


class Thermal:
    """Exact Boltzmann samples at a hidden beta: aggregated, with the variables reversed."""

    def __init__(self, beta, **properties):
        self.beta, self.properties = beta, properties
        self.parameters = {"seed": [], "num_reads": [], "auto_scale": []}

    def sample(self, problem, *, seed, auto_scale, num_reads=20_000):
        assert not auto_scale
        self.last = problem
        variables = sorted(problem.variables, reverse=True)
        states = np.array(list(itertools.product([-1, 1], repeat=len(variables))))
        energies = problem.energies((states, variables))
        weights = np.exp(-self.beta * (energies - energies.min()))
        counts = np.random.default_rng(seed).multinomial(num_reads, weights / weights.sum())
        return dimod.SampleSet.from_samples(
            (states, variables), "SPIN", energies, num_occurrences=counts, sort_labels=False
        )


class ThermalPoly(Thermal):
    sample_poly = Thermal.sample


MIXED = Model.from_terms(
    {("a", "b"): 1.0, ("b", "c"): -0.8, "a": -0.5, "c": 0.7}, units={"b": Unit("spin")}
)
CUBIC = Model.from_terms({("a", "b", "c"): 1.5, ("a", "b"): -1.0, "c": 0.3})


@pytest.mark.parametrize(("sampler", "model"), [(Thermal, MIXED), (ThermalPoly, CUBIC)])
@pytest.mark.parametrize(("beta", "told"), [(3.0, 3.0), (3.0, None), (0.2, None), (50.0, None)])
def test_a_source_follows_the_model_at_any_temperature(sampler, model, beta, told):
    source, rng = SamplerSource(sampler(beta), beta=told, num_reads=10**6), np.random.default_rng(0)
    for _ in range(8):
        states, shares = source(model, rng)
    assert source.beta == pytest.approx(beta, rel=0.03)
    exact = np.exp(-model.energy(states) - reference.enumerate_states(model).log_partition)
    np.testing.assert_allclose(shares, exact, atol=0.01)


def test_the_estimate_tracks_a_drifting_sampler():
    sampler, rng = Thermal(2.0), np.random.default_rng(0)
    source = SamplerSource(sampler)
    for sampler.beta in [2.0] * 10 + [3.0] * 25:
        source(MIXED, rng)
    assert source.beta == pytest.approx(3, rel=0.03)


def test_a_model_without_weights_says_nothing_about_beta():
    source = SamplerSource(Thermal(5.0))
    source(Model.from_terms({("a", "b"): 0.0}), np.random.default_rng(0))
    assert source.beta == 1


def test_ranges_are_never_passed():
    model = Model.from_terms({("a", "b"): -3.0, ("b", "c"): 1.0, "a": 1.0}, unit_type="spin")
    sampler, rng = Thermal(4.0, h_range=[-2, 2], j_range=[-2, 1]), np.random.default_rng(0)
    source = SamplerSource(sampler)
    source(model, rng)  # too strong at the first guess of beta only, which is no cause to warn
    assert 0.999 < sampler.last.quadratic["a", "b"] <= 1
    with pytest.warns(PgmbmWarning, match="1.5 times too strong.*weight_bound"):
        SamplerSource(sampler, beta=2)(model, rng)
    assert sampler.last.quadratic["a", "b"] <= 1


def test_an_optimiser_has_no_temperature():
    source, rng = SamplerSource(SAMPLER, num_reads=500, num_sweeps=2), np.random.default_rng(0)
    with pytest.warns(PgmbmWarning, match="run away"):
        list(map(source, [MIXED] * 100, [rng] * 100))


def test_what_a_source_cannot_do_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(PgmbmError, match=r"order 3.*sample_poly"):
        SamplerSource(Thermal(1))(CUBIC, rng)
    with pytest.raises(PgmbmError, match="input 'x'"):
        SamplerSource(Thermal(1))(Model.from_terms({}, units={"x": Unit(role="input")}), rng)
    with pytest.raises(PgmbmError, match="rng instead"):
        SamplerSource(Thermal(1), seed=0)
    with pytest.raises(PgmbmError, match="expected a dimod sampler"):
        SamplerSource("qpu")


def test_training_through_a_sampler_recovers_the_weights():
    truth = {("a", "b"): 0.8, ("b", "c"): -0.6, ("a",): 0.4, ("b",): 0.0, ("c",): -0.3}
    exact = reference.enumerate_states(Model.from_terms(truth, unit_type="spin"))
    data = exact.states.repeat(np.rint(2000 * exact.probabilities).astype(int), axis=0)
    program = pgmbm.compile(Model.from_terms(dict.fromkeys(truth, 0.0), unit_type="spin"))
    source = SamplerSource(Thermal(2.5, h_range=[-1, 1], j_range=[-1, 1]))
    options = {"epochs": 150, "batch_size": 2000, "learning_rate": 0.2, "rng": 0}
    program.fit(data, method=source, weight_bound=1, bias_bound=1, **options)
    assert program.model.terms() == pytest.approx(truth, abs=0.05)
    assert source.beta == pytest.approx(2.5, rel=0.05)


def random_cqm(seed):
    """Every kind of variable, sense and penalty. The hard constraints all hold somewhere."""
    rng, cqm = np.random.default_rng(seed), dimod.ConstrainedQuadraticModel()
    count = dimod.Integer(frozenset("n"), lower_bound=-2, upper_bound=3)
    bits = list(dimod.Binaries("abc"))
    variables = [*bits, dimod.Spin(("s", 0)), count]

    def linear(members):
        return dimod.quicksum(int(rng.integers(-3, 4)) * member for member in members) + 0.5

    cqm.set_objective(linear(variables) * linear(variables) + linear(variables))
    cqm.add_discrete(list("abc"), label="one")
    planted = {"a": 1, "b": 0, "c": 0, ("s", 0): -1, frozenset("n"): 1}
    for sense in ("<=", ">=", "=="):
        total = linear(variables)
        cqm.add_constraint_from_model(total, sense, total.energy(planted), label=sense)
    cqm.add_constraint(linear(variables) <= -1, weight=2.5)
    cqm.add_constraint(linear(variables[:4]) == 2, weight=1.5, penalty="quadratic")
    return cqm


@pytest.mark.parametrize("backend", ["scipy", pytest.param("numba", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(4))
def test_a_cqm_is_solved_as_dimod_solves_it(backend, seed):
    cqm = random_cqm(seed)
    model, values_of = from_cqm(cqm)
    states = all_states(model)
    judged = dimod.SampleSet.from_samples_cqm((values_of(states), cqm.variables), cqm).record
    np.testing.assert_allclose(
        model.energy(states), np.where(judged.is_feasible, judged.energy, np.inf)
    )
    found = AnnealingSampler(backend).sample_cqm(cqm, num_sweeps=30, seed=seed)
    best, exact = (
        samples.filter(lambda sample: sample.is_feasible).first.energy
        for samples in (found, dimod.ExactCQMSolver().sample_cqm(cqm))
    )
    assert best == pytest.approx(exact)
    assert found.info["constraint_labels"] == list(cqm.constraints)
    assert found == AnnealingSampler(backend).sample_cqm(cqm, num_sweeps=30, seed=seed)


@pytest.mark.parametrize("limit", [{"num_sweeps": 20}, {"time_limit": 60}])
def test_a_dqm_is_solved_as_dimod_solves_it(limit):
    rng, dqm = np.random.default_rng(0), dimod.DiscreteQuadraticModel()
    sizes = {"b": 3, ("a", 1): 1, 0: 4, "c": 2}
    for label, size in sizes.items():
        dqm.set_linear(dqm.add_variable(size, label), rng.normal(size=size))
    for one, other in itertools.combinations(sizes, 2):
        dqm.set_quadratic(one, other, rng.normal(size=(sizes[one], sizes[other])))
    dqm.offset = 3.0
    found = SAMPLER.sample_dqm(dqm, seed=0, **limit)
    np.testing.assert_allclose(found.record.energy, dqm.energies(found))
    assert found.first.sample == dimod.ExactDQMSolver().sample_dqm(dqm).first.sample


def test_empty_constrained_and_discrete_models():
    assert len(SAMPLER.sample_cqm(dimod.ConstrainedQuadraticModel(), num_sweeps=1).variables) == 0
    assert len(SAMPLER.sample_dqm(dimod.DiscreteQuadraticModel(), num_sweeps=1).variables) == 0


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (dimod.Real("x") <= 1, {}, "'x' is real"),
        (dimod.Integer("n") <= 1, {}, "'n' runs from 0"),
        (dimod.Binary("a") * dimod.Binary("b") <= 0, {}, "'rule' is quadratic"),
        (dimod.Binary("a") >= 2, {}, "'rule' cannot hold"),
        (dimod.Binary("a") >= 1, {"beta_range": (1, 2)}, "beta_range has no effect"),
    ],
)
def test_what_a_cqm_cannot_have_is_named(rule, options, message):
    cqm = dimod.ConstrainedQuadraticModel()
    cqm.add_constraint(rule, label="rule")
    with pytest.raises(PgmbmError, match=message):
        SAMPLER.sample_cqm(cqm, **options)
    with pytest.raises(PgmbmError, match="expected a DiscreteQuadraticModel"):
        SAMPLER.sample_dqm(cqm)
