"""A run that is cut short goes on to the very weights of an unbroken one."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning, backends, passes
from pgmbm.interop.dimod import AnnealingSampler, SamplerSource
from pgmbm.io.documents import digest
from pgmbm.lower.plan import lower
from pgmbm.train.checkpoints import Checkpoint
from tests.machines import mixed, prototypes

ROWS = prototypes(np.random.default_rng(0), 150)
LINE = {"start": 0.1, "end": 0}


def program(backend="scipy"):
    model = passes.Prune(fraction=0.3).apply(pgmbm.rbm(8, 4, rng=0))
    return pgmbm.compile(model, backend=backend)


def interrupt_after(monkeypatch, epochs):
    write = Checkpoint.write

    def write_and_stop(self, saved):
        write(self, saved)
        if len(saved.header["epochs"]) == epochs:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    monkeypatch.setattr(Checkpoint, "write", write_and_stop)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("scipy", {"learning_rate": LINE, "binarize": "sample"}),
        ("numba", {"method": "pcd", "optimizer": "adam", "center": True, "average": 0.5}),
        ("cuda", {"method": "pcd", "binarize": "sample", "batch_size": 20}),
        ("cuda", {"method": "pcd", "optimizer": "adam", "center": True, "average": 0.5}),
        ("cuda", {"method": "tempering", "chains": 2, "temperatures": 3, "batch_size": 50}),
        ("scipy", {"method": "tempering", "chains": 2, "temperatures": 3, "batch_size": 7}),
        ("scipy", {"method": "exact", "optimizer": "lbfgs"}),
        ("scipy", {"method": "exact", "batch_size": 50, "center": True}),
        ("scipy", {"method": "pcd", "rewire": {"until": 1, "fraction": 0.3}, "center": True}),
        ("scipy", {"epochs": 2, "prune": {"n_weights": 12}, "valid": ROWS, "patience": 1}),
        ("scipy", {"valid": 1 - ROWS, "patience": 4, "learning_rate": 1}),
    ],
)
@pytest.mark.slow
def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, backend, options):
    options, path = {"epochs": 6, "rng": 1, **options}, tmp_path / "checkpoint.npz"
    unbroken, broken = program(backend), program(backend)
    whole = unbroken.fit(ROWS, **options)
    interrupt_after(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(ROWS, checkpoint=path, **options)
    pieced = broken.fit(ROWS, checkpoint=path, resume=True, **options | {"rng": None})
    assert broken.model == unbroken.model
    assert [epoch.gradient for epoch in pieced] == [epoch.gradient for epoch in whole]
    assert (pieced.stopped_by, pieced.best_epoch) == (whole.stopped_by, whole.best_epoch)


def assert_that_it_goes_on(monkeypatch, path, make, rows, options):
    """`make` gives a new program, and `options` new options, as another process would have."""
    unbroken, resumed = make(), make()
    unbroken.fit(rows, rng=0, **options())
    interrupt_after(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        make().fit(rows, rng=0, checkpoint=path, **options())
    assert "up to epoch 1; go on with --resume" in interrupt.value.__notes__[0]
    resumed.fit(rows, checkpoint=path, resume=True, **options())
    assert resumed.model == unbroken.model


def test_a_sources_estimate_of_beta_goes_on(tmp_path, monkeypatch):
    def options():
        source = SamplerSource(AnnealingSampler("scipy"), num_reads=20, num_sweeps=2)
        return {"method": source, "epochs": 2}

    assert_that_it_goes_on(monkeypatch, tmp_path / "run", program, ROWS, options)


def test_exact_training_goes_on_to_the_last_bit(tmp_path, monkeypatch):
    terms = {(0, 1): 0.3, (1, 2): 0.2, (2, "g"): 0.2, (0,): 0, (0, "g", "h"): 0.1}
    hidden = dict.fromkeys("gh", pgmbm.Unit("binary", role="hidden"))
    model = pgmbm.Model.from_terms(terms, unit_type="gaussian", units=hidden)
    rows = np.random.default_rng(0).normal(1, 1.5, (24, 3))
    make = partial(pgmbm.compile, model, backend="scipy")
    options = partial(dict, method="exact", optimizer="lbfgs", epochs=6)
    assert_that_it_goes_on(monkeypatch, tmp_path / "run", make, rows, options)


def test_each_round_of_pruning_chooses_its_backend_again(tmp_path, monkeypatch):
    def by_size(backend, plan, *_):
        """Only the 22 weights of the first round are worth compiling for."""
        is_large = plan.cost >= lower(program().model).cost
        return backend if backend != "auto" else "numba" if is_large else "scipy"

    options = partial(dict, method="cd", epochs=2, prune={"n_weights": 11, "fraction": 0.5})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "choose", by_size)
        make = partial(program, "auto")
        assert_that_it_goes_on(monkeypatch, tmp_path / "run", make, ROWS, options)


def test_a_run_that_was_extended_and_interrupted_goes_on(tmp_path, monkeypatch):
    options = {"method": "cd", "checkpoint": tmp_path / "run", "rng": 0, "k": {np.int64(1): 1}}
    unbroken, broken = program(), program()
    unbroken.fit(ROWS, method="cd", epochs=3, rng=0)
    broken.fit(ROWS, epochs=1, **options)
    interrupt_after(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(ROWS, epochs=3, resume=True, **options)
    broken.fit(ROWS, epochs=3, resume=True, seconds=1e6, **options)
    assert broken.model == unbroken.model


@pytest.mark.parametrize("is_same_program", [True, False])
@pytest.mark.slow
def test_five_epochs_and_five_more_are_ten(tmp_path, is_same_program):
    rows, path = pgmbm.compile(mixed()).sample(40, rng=0), tmp_path / "new" / "checkpoint.npz"
    options = {"method": "pcd", "sigma": "learn", "standardize": True, "rng": 0}
    ten, five, fresh = (pgmbm.compile(mixed()) for _ in range(3))
    ten.fit(rows, epochs=10, **options)
    five.fit(rows, epochs=5, checkpoint=path, **options)
    resumed = five if is_same_program else fresh
    assert len(resumed.fit(rows, epochs=10, checkpoint=path, resume=True, **options)) == 10
    assert resumed.model == ten.model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": ROWS[::-1]}, "the training data changed"),
        ({"sample_weight": np.arange(1, 151)}, "the sample weights changed"),
        ({"k": 2}, "train.k was 1 and is now 2"),
        ({"epochs": 3}, "learning_rate is laid out over the whole run"),
        ({"epochs": 1}, "2 are done"),
        ({"model": pgmbm.rbm(8, 4, rng=1)}, "the model changed"),
    ],
)
def test_a_stale_checkpoint_is_refused_and_kept(tmp_path, change, message):
    path = tmp_path / "checkpoint.npz"
    options = {"X": ROWS, "method": "cd", "epochs": 2, "learning_rate": LINE, "checkpoint": path}
    program().fit(**options)
    before, options = path.read_bytes(), options | change
    again = pgmbm.compile(options.pop("model", program().model), backend="scipy")
    with pytest.raises(PgmbmError, match=message):
        again.fit(resume=True, **options)
    assert path.read_bytes() == before


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "checkpoint.npz"
    program().fit(ROWS, method="cd", epochs=2, checkpoint=path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(PgmbmError, match=r"cannot write .* No space"):
        program().fit(ROWS, method="cd", epochs=4, checkpoint=path, resume=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_forgetting_to_resume_loses_nothing(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.npz"
    interrupt_after(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt), pytest.warns(PgmbmWarning, match="no checkpoint"):
        program().fit(ROWS, method="cd", checkpoint=path, resume=True)
    before = path.read_bytes()
    interrupt_after(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt), pytest.warns(PgmbmWarning, match="unfinished.npz"):
        program().fit(ROWS, method="cd", checkpoint=path)
    with pytest.warns(PgmbmWarning, match="unfinished2.npz"):
        program().fit(ROWS, method="cd", epochs=1, checkpoint=path)
    assert (tmp_path / "checkpoint.unfinished.npz").read_bytes() == before


def test_another_kind_of_file_is_neither_resumed_nor_overwritten(tmp_path):
    path = tmp_path / "model.npz"
    program().model.save(path)
    for resume in (True, False):
        with pytest.raises(PgmbmError, match="not a checkpoint"):
            program().fit(ROWS, method="cd", checkpoint=path, resume=resume)
    assert pgmbm.load(path) == program().model


def test_a_damaged_checkpoint_is_refused(tmp_path):
    path, rng = tmp_path / "checkpoint.npz", np.random.default_rng(0)
    program().fit(ROWS, method="cd", epochs=1, checkpoint=path)
    whole = path.read_bytes()
    with np.load(path) as archive:
        members = dict(archive)
    for length in rng.integers(len(whole), size=5):
        path.write_bytes(whole[:length])
        with pytest.raises(PgmbmError, match="damaged"):
            program().fit(ROWS, method="cd", epochs=1, checkpoint=path, resume=True)
    np.savez(path, **members | {"learner/values": np.zeros(3)})
    with pytest.raises(PgmbmError, match="damaged"):
        program().fit(ROWS, method="cd", epochs=1, checkpoint=path, resume=True)


def test_a_checkpoint_of_format_1_goes_on(tmp_path):
    """The fixture is this run after 3 epochs."""
    path = shutil.copy(Path(__file__).parents[1] / "fixtures" / "checkpoint_format_1.npz", tmp_path)
    rows = [[1, 0, 2], [-1, 1, 0], [1, 1, 1]]
    options = {"method": "pcd", "optimizer": "adam", "center": True, "average": 0.5, "epochs": 6}
    resumed, unbroken = (pgmbm.compile(mixed(gaussian=False), backend="scipy") for _ in range(2))
    resumed.fit(rows, checkpoint=path, resume=True, **options)
    unbroken.fit(rows, rng=0, **options)
    assert resumed.model.terms() == pytest.approx(unbroken.model.terms(), abs=1e-6)


@pytest.mark.slow
def test_a_killed_command_goes_on(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    spec = {
        "backend": "scipy",
        "data": {"train": {"path": str(tmp_path / "rows.npy")}},
        "model": {"units": {"v": {}, "h": {"role": "hidden", "size": 3}}},
        "passes": ["dense"],
        "train": {"method": "pcd", "epochs": 10**9},
    }
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    command = [sys.executable, "-m", "pgmbm", "run", "spec.json", "--out", "."]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "checkpoint.npz").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    with np.load(tmp_path / "checkpoint.npz") as archive:
        epochs = {"train.epochs": len(json.loads(archive["header"].tobytes())["epochs"]) + 3}
    with pytest.raises(PgmbmError, match="seed was 0 and is now 1"):
        pgmbm.run(spec, overrides=epochs | {"seed": 1}, out=tmp_path, resume=True)
    resumed = pgmbm.run(spec, overrides=epochs, out=tmp_path, resume=True)
    assert resumed.model == pgmbm.run(spec, overrides=epochs).model


def n_rows_held(path, rows):
    """How many of the rows of bits stand in some array of the file, in any numeric type."""
    with np.load(path) as archive:
        arrays = [archive[name] for name in archive]
    with np.errstate(invalid="ignore"):
        texts = [(a.ravel(order) > 0.5).tobytes() for a in arrays for order in "CF"]
    return sum(any((row > 0.5).tobytes() in text for text in texts) for row in rows)


@pytest.mark.parametrize("method", ["cd", "mean_cd", "pcd", "tempering", "annealing", "exact"])
@pytest.mark.parametrize("kind", ["plain", "gaps", "deep"])
def test_no_checkpoint_holds_a_row(tmp_path, method, kind):
    """Each hidden unit has learnt a row by heart, so chains that start at the data stay there."""
    rows = np.random.default_rng(0).integers(2, size=(4, 64)).astype(float)
    terms = {(v, f"h{h}"): 8 * rows[h, v] - 4 for v in range(64) for h in range(4)}
    terms |= {(f"h{h}",): 20 - 4 * rows[h].sum() for h in range(4)}
    terms |= {("h0", "h1"): 0.1} if kind == "deep" else {}
    hidden = {f"h{h}": pgmbm.Unit("binary", role="hidden") for h in range(4)}
    model = pgmbm.Model.from_terms(terms, units=dict.fromkeys(range(64), pgmbm.Unit()) | hidden)
    given = np.where(np.eye(4, 64, 63) * (kind == "gaps"), np.nan, rows)
    path = tmp_path / "checkpoint.npz"
    pgmbm.compile(model, backend="scipy").fit(given, method=method, epochs=1, checkpoint=path)
    with np.load(path) as archive:
        state = {name: archive[name] for name in archive if " model/" not in name}
    np.savez(path, **state)  # the weights that were given spell the rows
    assert n_rows_held(path, rows) == 0
    assert digest(given).encode() not in state["header"].tobytes()


def test_the_key_is_not_given_away_and_no_stream_is_used_twice(tmp_path):
    states = []
    for name in "ab":
        program().fit(ROWS, method="cd", valid=ROWS, epochs=1, rng=0, checkpoint=tmp_path / name)
        with np.load(tmp_path / name) as archive:
            assert digest(ROWS).encode() not in archive["header"].tobytes()
            states.append(archive["learner/values"].tobytes())
    assert states[0] != states[1]
