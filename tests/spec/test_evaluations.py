import numpy as np
import pytest
from scipy import special, stats

import pgmbm
from pgmbm import Model, PgmbmError, Unit
from pgmbm.infer.ais_methods import AIS
from pgmbm.infer.decisions import great_circle_km

#: Given h, each Gaussian has deviation 1 about BIAS + h WEIGHT.
BIAS, WEIGHT = np.array([0.5, 10.0, -20.0]), np.array([1.0, 0.5, -0.3])
ROWS = BIAS + np.random.default_rng(0).normal(size=(12, 3)) * [1, 2, 3]


@pytest.fixture
def measure(tmp_path):
    terms = {(name,): b for name, b in zip("xyz", BIAS, strict=True)} | {("h",): -12.0}
    terms |= {(name, "h"): w for name, w in zip("xyz", WEIGHT, strict=True)}
    units = dict.fromkeys("xyz", Unit("gaussian")) | {"h": Unit("binary", role="hidden")}
    Model.from_terms(terms, units=units).save(tmp_path / "model.npz")
    np.save(tmp_path / "rows.npy", ROWS)
    source = {"path": tmp_path / "rows.npy"}
    spec = {
        "backend": "scipy",
        "model": {"path": tmp_path / "model.npz"},
        "data": {"train": source | {"rows": [0, 5]}, "test": source},
    }
    return lambda *entries: pgmbm.run(spec | {"evaluate": list(entries)}).metrics


@pytest.mark.parametrize("standardize", [False, True])
def test_reconstruction(measure, standardize):
    truth, found = ROWS, BIAS + special.expit(ROWS @ WEIGHT - 12)[:, None] * WEIGHT
    if standardize:
        truth, found = ((each - ROWS.mean(0)) / ROWS.std(0) for each in (truth, found))
    r = np.corrcoef(truth.ravel(), found.ravel())[0, 1]
    p_value = 2 * stats.t.sf(abs(r) * np.sqrt(34 / (1 - r**2)), 34)
    metrics = measure({"reconstruction": {"standardize": standardize}})
    given = [metrics[f"test_reconstruction_{name}"] for name in ("rmse", "pcc", "p_value")]
    expected = [np.sqrt(np.mean((truth - found) ** 2)), r, p_value]
    assert given == pytest.approx(expected, rel=1e-3, abs=0)


def test_imputation_sees_only_the_other_columns(measure):
    summed_out = (BIAS * WEIGHT + WEIGHT**2 / 2)[1:].sum()
    hidden = special.expit(ROWS[:, 0] * WEIGHT[0] - 12 + summed_out)
    found = (BIAS + hidden[:, None] * WEIGHT)[:, 1:]
    metrics = measure(
        {"imputation": {"units": ["z", "y"]}},
        {"imputation": {"units": ["y", "z"], "great_circle": True, "name": "place"}},
    )
    rmse = np.sqrt(np.mean((found - ROWS[:, 1:]) ** 2))
    assert metrics["test_imputation_rmse"] == pytest.approx(rmse)
    assert metrics["place_km"] == pytest.approx(great_circle_km(found, ROWS[:, 1:]).mean())


def test_a_loss_chooses_among_the_training_rows_alone(measure):
    places = ROWS[:5, 1:]
    rows = np.concatenate([np.tile(ROWS[:, None, :1], (1, 5, 1)), np.tile(places, (12, 1, 1))], 2)
    weights = rows @ BIAS - (rows**2).sum(axis=2) / 2 + np.logaddexp(0, rows @ WEIGHT - 12)
    distances = np.abs(places[:, None] - places).sum(axis=2)
    found = places[(special.softmax(weights, axis=1) @ distances).argmin(axis=1)]
    entry = {"units": ["y", "z"], "loss": "absolute"}
    metrics = measure(
        {"imputation": entry}, {"imputation": entry | {"great_circle": True, "name": "place"}}
    )
    assert metrics["test_imputation_loss"] == pytest.approx(np.abs(found - ROWS[:, 1:]).sum() / 12)
    assert metrics["place_km"] == pytest.approx(great_circle_km(found, ROWS[:, 1:]).mean())
    with pytest.raises(PgmbmError, match="no effect with loss"):
        measure({"imputation": entry | {"chains": 4}})


def test_one_hot_runs_keep_the_likelihood_of_their_bits(tmp_path):
    bits = np.array([[*a, *b] for a in np.eye(3, 2) for b in np.eye(4, 3)], int)

    def score(rows, one_hot):
        np.save(tmp_path / "bits.npy", rows)
        units = {
            "a": {"type": "categorical", "states": 3},
            "b": {"type": "categorical", "states": 4},
        }
        tables = [{"units": ["a", "b"], "values": np.arange(12.0).reshape(3, 4).tolist()}]
        spec = {
            "data": {"test": {"path": tmp_path / "bits.npy", "one_hot": one_hot}},
            "model": {"units": units, "tables": tables},
            "evaluate": ["log_likelihood"],
        }
        return pgmbm.run(spec).metrics["test_log_likelihood"]

    expected = special.log_softmax(np.arange(12.0))
    assert score(bits[[1, 6, 11]], [2, 3]) == pytest.approx(expected[[1, 6, 11]].mean())
    assert score(bits[[0, 5], :4], 2) == pytest.approx(expected[[0, 5]].mean())
    with pytest.raises(PgmbmError, match="covers 4 columns of 5"):
        score(bits, 2)
    for wrong in ([1, 1, 0], [0, 2, 0], [0, 0.5, 0], [0, np.nan, 0]):
        with pytest.raises(PgmbmError, match=r"row 1: .* at most one 1 in columns 2 to 4"):
            score([bits[0], [1, 0, *wrong]], [2, 3])


def test_great_circles():
    first, second = [[0, 179], [90, 5], [60, 0]], [[0, -179], [-90, 77], [60, 180]]
    degrees = great_circle_km(np.array(first), np.array(second)) / (6371 * np.pi / 180)
    assert degrees == pytest.approx([2, 180, 60])


@pytest.mark.filterwarnings("ignore::pgmbm.PgmbmWarning")
def test_splits_share_one_log_z_and_raise_checks_the_same_rows(measure, monkeypatch):
    how, runs, log_sums = {"method": "ais", "sweeps": 30, "chains": 16}, [], AIS.log_sums
    monkeypatch.setattr(AIS, "log_sums", lambda *a: runs.append(a) or log_sums(*a))
    both = measure(
        {"log_likelihood": how | {"on": "train"}}, {"log_likelihood": how | {"raise_rows": 5}}
    )
    assert len(runs) == 1
    alone = measure({"log_likelihood": how})
    assert both["test_log_likelihood"] == pytest.approx(alone["test_log_likelihood"])
    reverse = measure({"log_likelihood": {"method": "raise", "sweeps": 30, "max_rows": 5}})
    assert both["test_log_likelihood_raise"] == reverse["test_log_likelihood_raise"]
    gap = both["train_log_likelihood"] - both["test_log_likelihood_raise"]
    assert both["test_log_likelihood_raise_gap"] == pytest.approx(gap)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"imputation": {"units": ["h"]}}, "'h' is not a visible unit"),
        ({"imputation": {"units": ["x", "x"]}}, "twice"),
        ({"imputation": {"units": ["x"], "great_circle": True}}, "two units"),
        ({"log_likelihood": {"method": "raise", "raise_rows": 5}}, "leave method out"),
    ],
)
def test_bad_evaluations(measure, entry, message):
    with pytest.raises(PgmbmError, match=message):
        measure(entry)
