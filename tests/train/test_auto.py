"""The default method, and the checks that every run gets."""

import numpy as np
import pytest
from scipy.special import softmax

import pgmbm
from benchmarks import multimodal
from pgmbm import CollapseError, Model, Unit
from pgmbm.backends.interface import PACK
from pgmbm.backends.scipy.kernels import ScipyKernels
from pgmbm.infer.runtime import Runtime
from pgmbm.ir.parameters import parameters
from pgmbm.lower.plan import lower
from pgmbm.train import auto, calibration, jumps, tracking
from pgmbm.train.clusters import k_means
from pgmbm.train.objective import Job
from pgmbm.train.options import Training

SHARES = np.array([0.6, 0.3, 0.1])
CENTRES = np.random.default_rng(0).random((3, 48)) < 0.5


def clustered(count):
    rng = np.random.default_rng(1)
    noise = rng.random((count, CENTRES.shape[1])) < 0.05
    return (CENTRES[np.repeat(range(3), (count * SHARES).astype(int))] ^ noise).astype(np.uint8)


def share_error(program):
    drawn = program.sample(4000, method="exact", rng=0)
    nearest = (drawn[:, None] != CENTRES).sum(axis=2).argmin(axis=1)
    return np.abs(np.bincount(nearest, minlength=3) / len(drawn) - SHARES).max()


def machine(n_hidden=6):
    return pgmbm.compile(pgmbm.rbm(48, n_hidden, rng=0), backend="scipy")


@pytest.fixture
def _no_exact_sums(monkeypatch):
    monkeypatch.setattr(tracking, "_MOST_ENUMERATED", -1)


@pytest.mark.slow
def test_the_default_gives_clusters_their_shares_where_pcd_does_not():
    rows, ours, plain = clustered(600), machine(), machine()
    history = ours.fit(rows, epochs=80, rng=0)
    plain.fit(rows, method="pcd", epochs=80, checks=0, rng=0)
    assert share_error(ours) < 0.05 < 0.2 < share_error(plain)
    assert history[-1].log_likelihood == pytest.approx(ours.log_likelihood(rows).value, abs=1e-3)
    assert history.match.pairs > 0.95
    assert history.match.components[0] < 0.15


@pytest.mark.usefixtures("_no_exact_sums")
@pytest.mark.slow
def test_annealing_alone_calibrates_the_shares_and_tracks_log_z(monkeypatch):
    """As in a model too large for jumps and for exact sums."""
    monkeypatch.setattr(jumps, "MOST_HIDDEN", 0)
    program = machine()
    last = program.fit(clustered(600), epochs=160, k=3, rng=0)[-1]
    assert share_error(program) < 0.07
    assert last.log_likelihood_stderr > 0
    assert last.log_z == pytest.approx(program.log_partition().value, abs=0.5)


@pytest.mark.slow
def test_jumps_alone_reach_the_hidden_layers_distribution():
    units = {"c": Unit("categorical", role="hidden", states=3), "s": Unit("spin", role="hidden")}
    terms = {("s", "v"): 1.0, (pgmbm.State("c", 1), "v"): -2.0, (pgmbm.State("c", 2), "x"): 1.0}
    model = Model.from_terms(terms, units=units | {"x": Unit("gaussian")})
    kernels, rng = ScipyKernels(lower(model)), np.random.default_rng(0)
    chains, batch = kernels.chains(4000, rng), kernels.chains(2, rng)
    kernels.write(chains, np.arange(2), np.array([[1, -1]]), np.zeros(4000, int))
    kernels.write(batch, np.arange(2), np.array([[0, 1], [2, -1]]), np.arange(2))
    jumping, weights = jumps.Jumps(kernels, 4000, rng), parameters(model).astype(np.float32)
    for _ in range(150):
        jumping.jump(chains, weights, batch, 2)
    exact = pgmbm.compile(model).marginals().value
    expected = [*exact["c"], exact["s"] @ [-1, 1]]
    assert kernels.read(chains)[:, :4].mean(axis=0) == pytest.approx(expected, abs=0.07)


@pytest.mark.parametrize("backend", ["scipy", "cuda"])
@pytest.mark.parametrize("shape", ["deep", "gaussian", "inputs", "third_order", "missing"])
@pytest.mark.slow
def test_the_default_learns_every_shape_and_its_curve_ends_at_the_true_score(shape, backend):
    hidden, rng = {"h": Unit(role="hidden"), "g": Unit(role="hidden")}, np.random.default_rng(0)
    units, terms = {
        "deep": (hidden, {("a", "h"): 4, ("b", "h"): 4, ("c", "g"): 3, ("g", "h"): 2, "h": -5}),
        "gaussian": (
            {"a": Unit("gaussian"), "h": hidden["h"]},
            {("a", "h"): 3, ("b", "h"): 2, "h": -5, "a": 0},
        ),
        "inputs": ({"a": Unit(role="input")}, {("a", "b"): 3, ("b", "c"): -3, "b": -1}),
        "third_order": (dict.fromkeys("abc", Unit("spin")), {("a", "b", "c"): 1.0, "a": 0.5}),
        "missing": ({}, {("a", "b"): 3, ("b", "c"): -3, "b": -1}),
    }[shape]
    true = pgmbm.compile(Model.from_terms(terms, units=units))
    given = [{"a": 0}, {"a": 1}] if shape == "inputs" else [None, None]
    rows = np.vstack([true.sample(150, each, rng=rng) for each in given]).astype(float)
    if shape == "missing":
        rows[rng.random(rows.shape) < 0.1] = np.nan
    program = pgmbm.compile(
        Model.from_terms(dict.fromkeys(terms, 0.0), units=units), backend=backend
    )
    before = program.log_likelihood(rows).value
    last = program.fit(rows, epochs=100 if backend == "scipy" else 5, k=2, rng=0)[-1]
    after = program.log_likelihood(rows).value
    assert after > (true.log_likelihood(rows).value - 0.06 if backend == "scipy" else before)
    assert last.log_likelihood == pytest.approx(after, abs=0.05)


def test_given_options_overrule_the_choices():
    given = {"epochs": 3, "k": 7, "learning_rate": 0.5, "center": False, "weight_decay": 0}
    chosen = auto.settled(Training(**given), pgmbm.rbm(4, 2, rng=0), 100)
    assert {name: getattr(chosen, name) for name in given} == given
    assert chosen.optimizer == "damped_adam"


@pytest.mark.slow
def test_the_default_backs_up_from_a_rate_that_is_far_too_high():
    rows, program = clustered(300), machine()
    history = program.fit(rows, epochs=24, checks=12, optimizer="adam", learning_rate=8, rng=0)
    assert history.backups
    assert history[-1].learning_rate <= 8 / 2 ** (len(history.backups) - 1)
    assert program.log_likelihood(rows).value > -30  # independent columns score -26


def test_a_resumed_default_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    def rate(epoch):
        if epoch == stop:
            raise KeyboardInterrupt
        return 0.05

    rows, whole, broken, stop = clustered(300), machine(), machine(), None
    options = {"epochs": 6, "checks": 6, "learning_rate": rate, "rng": 0}
    whole.fit(rows, **options)
    stop = 4
    with pytest.raises(KeyboardInterrupt):
        broken.fit(rows, checkpoint=tmp_path / "run", **options)
    stop = None
    broken.fit(rows, checkpoint=tmp_path / "run", resume=True, **options)
    assert broken.model == whole.model


COLLAPSING = {"method": "pcd", "learning_rate": [0.1] * 8 + [30], "epochs": 10, "checks": 5}


def test_a_named_method_that_collapses_says_so_and_hands_over_its_weights():
    rows, program = clustered(300), machine()
    before = program.model
    with pytest.raises(CollapseError, match="independent columns") as caught:
        program.fit(rows, rng=0, **COLLAPSING)
    assert program.model is before
    models = caught.value.best, caught.value.last
    best, last = (pgmbm.compile(model).log_likelihood(rows).value for model in models)
    assert last < -100 < -35 < best
    program.fit(rows, rng=0, **COLLAPSING | {"checks": 0})
    assert program.model == caught.value.last, "checks must change no draw of a named method"
    machine().fit(rows, rng=0, **COLLAPSING | {"method": "mean_cd"})


def test_a_run_keeps_the_collapsed_weights_and_a_sweep_scores_them(tmp_path):
    np.save(tmp_path / "rows.npy", clustered(300))
    spec = {
        "data": {"train": {"path": str(tmp_path / "rows.npy")}},
        "model": {"units": {"v": {"role": "visible"}, "h": {"role": "hidden", "size": 6}}},
        "passes": [{"dense": {"between": ["v", "h"]}}],
        "train": COLLAPSING,
        "evaluate": [{"log_likelihood": {"on": "train"}}],
    }
    with pytest.raises(CollapseError):
        pgmbm.run(spec, out=tmp_path / "run")
    assert pgmbm.load(tmp_path / "run" / "model.best.npz").n_units == 54
    pgmbm.sweep(spec | {"sweep": {"grid": {"train.k": [1]}}}, out=tmp_path / "sweep")
    (metrics,) = (tmp_path / "sweep").glob("cells/*/metrics.json")
    assert '"collapsed": true' in metrics.read_text()


@pytest.mark.usefixtures("_no_exact_sums")
def test_a_named_methods_tracked_log_z_is_near_the_exact_one():
    program = machine()
    history = program.fit(clustered(300), method="cd", epochs=40, checks=8, rng=0)
    assert sum(epoch.log_z is not None for epoch in history) == 8
    assert history[-1].log_z == pytest.approx(program.log_partition().value, abs=1)


@pytest.mark.parametrize(
    ("options", "count"), [({"method": "cd"}, 0), ({"method": "cd", "checks": 2}, 2), ({}, 1)]
)
def test_a_huge_model_has_checks_only_if_they_are_needed_or_asked_for(options, count, monkeypatch):
    monkeypatch.setattr("pgmbm.train.checks._MOST_WATCHED_SLOTS", 48)
    history = machine().fit(clustered(100), epochs=2, rng=0, **options)
    assert sum(epoch.log_z is not None for epoch in history) == count


@pytest.mark.parametrize(
    ("version", "method"), [("", "cd"), ("version: 1", "cd"), ("version: 2", "auto")]
)
def test_a_stored_spec_that_names_no_method_keeps_its_meaning(tmp_path, version, method):
    from pgmbm.spec.parse import parse

    (path := tmp_path / "spec.yaml").write_text(
        f"{version}\nmodel: {{terms: [{{units: [a], weight: 1}}]}}\ntrain: {{epochs: 1}}"
    )
    assert parse(path).spec.train.method == method


def test_free_energy_is_minus_the_log_probability_less_log_z():
    program = pgmbm.compile(pgmbm.rbm(4, 3, rng=0))
    rows = [[0, 1, 1, 0], [1, np.nan, 1, 1]]
    found = program.free_energy(rows)
    assert found.exact
    assert found.value == pytest.approx(
        -program.log_prob(rows).value - program.log_partition().value
    )
    assert pgmbm.compile(pgmbm.rbm(200, 200, rng=0)).free_energy(np.eye(200)).exact


def test_no_epochs_change_no_weight_and_leave_the_next_run_as_it_would_be():
    units = {"x": Unit("gaussian"), "h": Unit(role="hidden")}
    model = Model.from_terms({("x", "h"): 0.5, ("b", "h"): -1, "x": 0, "b": 0}, units=units)
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(50, 10, 60), rng.random(60) < 0.2])
    rows = rows if model.units.is_real[model.units.observed][0] else rows[:, ::-1]
    waited, direct = (pgmbm.compile(model, backend="scipy") for _ in range(2))
    waited.fit(rows, epochs=0, rng=0)
    assert np.array_equal(parameters(waited.model), parameters(model))
    for program in (waited, direct):
        program.fit(rows, epochs=2, rng=0)
    assert waited.model == direct.model


def test_a_first_epoch_that_collapses_is_judged_against_the_first_weights():
    program = machine()
    with pytest.raises(CollapseError, match="after epoch 0") as caught:
        program.fit(clustered(300), method="pcd", learning_rate=30, epochs=1, rng=0)
    assert np.array_equal(parameters(caught.value.best), parameters(program.model))


def test_clusters_that_chains_mix_are_joined_and_distinct_ones_keep_their_weights():
    """Two modes, of which k-means makes six clusters."""
    terms = {(f"v{i}", "h"): 3.0 for i in range(24)} | {f"v{i}": -1.5 for i in range(24)}
    model = Model.from_terms(terms | {"h": -35.0}, units={"h": Unit(role="hidden")})
    program, rng = pgmbm.compile(model, backend="scipy"), np.random.default_rng(0)
    rows = program.sample(512, method="exact", rng=rng).astype(np.float32)
    job = Job(model, rows, Training(method="cd"), Runtime("scipy"), rng)
    (objective := job.options.objective()).start(job)
    tracker = tracking.Tracker(job, objective, rows, np.full(512, 1 / 512), 6)
    work = 20_000 * tracker.kernels.plan.cost
    first, second = (tracker.annealed(parameters(model), work) for _ in range(2))
    assert len(first.log_weights) == 7 * PACK
    assert len(second.log_weights) == 3 * PACK, "a run for each mode, and one for all the rows"
    assert second.log_z == pytest.approx(program.log_partition().value, abs=0.15)
    assert 0.02 < tracker.share_error < 0.1, "about 0.2 times the root of 1 / 32 + 1 / 64"
    drawn = tracker.draws(second, 500)[:, model.units.hidden]
    assert drawn.mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.08)


def test_the_last_step_gives_basins_their_odds_along_the_direction_that_costs_least():
    rng, basins = np.random.default_rng(0), np.repeat([0, 2, 3], 300)
    scores = (basins[:, None] == [0, 0, 2, 9]) + rng.normal(0, [0.1, 1, 0.1, 0], (900, 4))
    logs, shares = rng.normal(basins / 2, 1), np.array([0.4, 0.2, 0.3, 0.1])
    step = calibration._levelling(logs, scores, basins, shares, np.diag([0.01, 1, 0.01, 0]))
    found = np.bincount(basins, softmax(logs + scores @ step))
    assert found == pytest.approx([0.5, 0, 0.375, 0.125], abs=1e-3), "no chain is in basin 1"
    assert abs(step[1]) < step[0] / 20


def test_basins_that_no_direction_tells_apart_are_not_levelled():
    """As the two phases of a lattice, whose one coupling would be spoilt by the attempt."""
    scores, basins = np.random.default_rng(0).normal(size=(400, 1)), np.arange(400) % 2
    step = calibration._levelling(np.zeros(400), scores, basins, np.array([0.49, 0.51]), np.eye(1))
    assert step == 0


def test_a_check_finds_a_mode_that_is_far_from_every_row():
    case, rng = multimodal.uniform_rbm(100, 40, 0.5, 0, -47), np.random.default_rng(0)
    rows, vector = rng.integers(2, size=(64, 100)).astype(np.float32), parameters(case.model)
    job = Job(case.model, rows, Training(method="cd"), Runtime("scipy"), rng)
    (objective := job.options.objective()).start(job)
    tracker = tracking.Tracker(job, objective, rows, np.full(64, 1 / 64), 2)
    blind = tracker.annealed(vector, 0)
    assert blind.log_z < case.log_z - 50
    found = tracker.with_stray_mode(blind, vector)
    assert found.log_z == pytest.approx(case.log_z, abs=0.2)
    assert tracker.draws(found, 100).mean() > 0.95
    assert tracker.with_stray_mode(found, vector) is found


def test_k_means_finds_small_clusters_and_stops_at_the_distinct_points():
    centres = k_means(clustered(600).astype(np.float32), 3)
    assert sorted((centres > 0.5).tolist()) == sorted(CENTRES.tolist())
    assert len(k_means(CENTRES.repeat(5, axis=0).astype(np.float32), 8)) == 3
