import numpy as np
import pytest
import sympy

import pgmbm
from pgmbm import Model, PgmbmError, PgmbmWarning, Unit, passes

J, K = sympy.symbols("J K")
RING = Model.from_terms({(i, (i + 1) % 8): J for i in range(8)}, unit_type="spin")


def ring_rows(coupling, count=2000):
    return pgmbm.compile(RING.substitute({"J": coupling})).sample(count, rng=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "exact", "optimizer": "lbfgs"}, {"method": "cd", "learning_rate": 0.02}],
)
def test_one_symbol_serves_a_whole_ring(options):
    program = pgmbm.compile(RING)
    program.fit(ring_rows(0.6), rng=0, **options)
    assert program.model.tied["J"] == pytest.approx(0.6, abs=0.04)
    assert set(program.model.terms().values()) == {program.model.tied["J"]}


@pytest.mark.parametrize("backend", ["scipy", "cuda"])
def test_the_gradient_of_symbols_is_that_of_finite_differences(backend):
    model = Model.from_terms(
        {("a", "h"): 2 * J + 1, ("b", "h"): J * sympy.cosh(K), ("x", "h"): -K, "x": J, (): K},
        units={"h": Unit(role="hidden"), "x": Unit("gaussian", sigma=2)},
        tables={("a", "b"): [[0, J], [K**2, 0.3]]},
    )
    rows = np.array([[0.5, 1, 0], [-1, 1, 1], [2, 0, 1], [1, 0, 0]])
    program = pgmbm.compile(model, backend=backend)
    program.fit(rows, method="exact", epochs=0)
    start, step = program.model.tied, {"epochs": 1, "momentum": 0, "weight_decay": 0}

    def score(name, change):
        moved = model.substitute(start | {name: start[name] + change})
        return pgmbm.compile(moved).log_likelihood(rows).value

    assert program.model.terms() == pytest.approx(model.substitute(start).terms())
    how = (
        {"method": "exact"}
        if backend == "scipy"
        else {"method": "cd", "k": 20, "batch_size": "all"}
    )
    program.fit(rows.repeat(1000, axis=0), learning_rate=1e-3, rng=0, **how, **step)
    # A step follows the gradient divided by the sum of the symbol's squared coefficients.
    for name, count in (("J", 7), ("K", 3)):
        found = (program.model.tied[name] - start[name]) * count / 1e-3
        expected = (score(name, 1e-5) - score(name, -1e-5)) / 2e-5
        assert found == pytest.approx(expected, abs=1e-6 if backend == "scipy" else 0.15)
    assert program.model.offset == pytest.approx(program.model.tied["K"])


def test_ties_are_saved_and_outlast_a_pass_that_adds_factors(tmp_path):
    ring = RING.substitute({"J": sympy.exp(K) / 4})
    (program := pgmbm.compile(ring)).fit(ring_rows(0.6, 200), epochs=3, rng=0)
    program.model.save(tmp_path / "ring.npz")
    loaded = pgmbm.load(tmp_path / "ring.npz").with_factors(np.arange(8)[:, None], 0.0)
    assert loaded.tied == program.model.tied
    (again := pgmbm.compile(loaded)).fit(ring_rows(0.2, 200), epochs=3, rng=0)
    assert again.model.tied != loaded.tied
    assert again.model.factors(2)[1] == pytest.approx(np.exp(again.model.tied["K"]) / 4)


def test_weights_that_were_changed_by_hand_are_untied_with_a_warning():
    tied = passes.TieTranslations(shape=[8], wrap=True).apply(RING.substitute({"J": 0.1}))
    program = pgmbm.compile(tied.with_factors(tied.factors(2)[0], np.arange(8) / 10))
    with pytest.warns(PgmbmWarning, match="learns on its own"):
        program.fit(ring_rows(0.2, 20), method="cd", epochs=1, rng=0)
    assert program.model.tied == {}


def test_what_would_undo_ties_is_refused():
    with pytest.raises(PgmbmError, match="weight_bound would undo"):
        pgmbm.compile(RING).fit(ring_rows(0.2, 20), weight_bound=1)


def test_translations_make_a_convolutional_machine():
    units = {i: Unit(role="visible" if i < 16 else "hidden") for i in range(16 + 2 * 9)}
    layers = Model.from_terms(dict.fromkeys(units, 0.0), units=units)
    steps = [passes.ReceptiveFields(shape=[4, 4], size=2), passes.TieTranslations(shape=[4, 4])]
    program = pgmbm.compile(layers, steps, rng=0)
    assert len(program.model.tied) == 1 + 2 * (1 + 4)
    program.fit(np.random.default_rng(0).random((50, 16)) < 0.3, epochs=5, rng=0)
    index, weights = program.model.factors(2)
    filters = weights[np.argsort(index[:, 1], kind="stable")].reshape(2, 9, 4)
    assert (filters == filters[:, :1]).all()
    assert len(np.unique(filters)) == 8


@pytest.mark.parametrize(("wrap", "count"), [(True, 2), (False, 4)])
def test_a_torus_has_one_coupling_for_each_axis(wrap, count):
    sites = np.arange(16).reshape(4, 4)
    edges = np.vstack([np.c_[sites.ravel(), np.roll(sites, 1, axis).ravel()] for axis in (0, 1)])
    model = Model.from_terms({}, units=dict.fromkeys(range(16), Unit("spin")))
    tied = passes.TieTranslations(shape=[4, 4], wrap=wrap).apply(model.with_factors(edges, 1.0))
    assert len(tied.tied) == count


def test_centring_brings_tied_weights_to_the_same_optimum_sooner():
    """Bits that are mostly 1 make a coupling's gradient nearly that of their bias."""
    ring = Model.from_terms({(i, (i + 1) % 8): J for i in range(8)} | dict.fromkeys(range(8), K))
    rows = pgmbm.compile(ring.substitute({"J": -1, "K": 3})).sample(500, rng=0)

    def learnt(**options):
        program = pgmbm.compile(ring, backend="scipy")
        program.fit(rows, method="exact", weight_decay=0, **options)
        return np.array([program.model.tied[name] for name in "JK"])

    best, steps = learnt(optimizer="lbfgs", epochs=50), {"learning_rate": 2, "epochs": 100}
    assert learnt(center=True, **steps) == pytest.approx(best, abs=0.02)
    assert learnt(center=False, **steps) != pytest.approx(best, abs=0.1)
