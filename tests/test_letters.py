import runpy
from pathlib import Path

import numpy as np
import pytest

import pgmbm
from pgmbm import PgmbmError, load_dataset
from pgmbm.tables.datasets import DATASETS

ROOT = Path(__file__).parents[1]


def clean():
    return load_dataset("letters", noise=0, copies=1)[:, :2500]


def test_the_letters_are_distinct_upright_and_whole():
    images = clean().reshape(24, 50, 50)
    assert len(np.unique(images, axis=0)) == 24
    assert not images[:, [0, -1]].any()
    assert not images[:, :, [0, -1]].any()
    letter_l, letter_o = images[11], images[14]
    assert letter_l[25:].sum() > letter_l[:25].sum()
    assert letter_l[:, :25].sum() > letter_l[:, 25:].sum()
    assert not letter_o[20:30, 20:30].any()


@pytest.mark.parametrize("noise", [0.1, 0.15, 0.3, 1])
def test_exactly_that_share_of_the_pixels_is_negated(noise):
    rows = load_dataset("letters", noise=noise, code="category", copies=3)
    assert ((rows[:, :-1] != clean()[rows[:, -1]]).sum(axis=1) == round(2500 * noise)).all()


def test_both_codes_name_the_same_letters():
    bits, category = load_dataset("letters"), load_dataset("letters", code="category")
    entry = DATASETS["letters"]
    assert bits.shape == (entry.splits["train"].n_rows, entry.n_columns)
    assert np.array_equal(bits[:, :2500], category[:, :2500])
    assert np.array_equal(bits[:, 2500:] @ [16, 8, 4, 2, 1], category[:, 2500])
    assert np.bincount(category[:, 2500]).tolist() == [100] * 24


def test_splits_and_seeds_have_independent_noise():
    cases = [("train", 0), ("valid", 0), ("test", 0), ("train", 1)]
    noise = [
        (load_dataset("letters", split, copies=1, seed=seed)[:, :2500] ^ clean()).ravel()
        for split, seed in cases
    ]
    assert np.abs(np.corrcoef(noise) - np.eye(4)).max() < 5 / np.sqrt(24 * 2500)
    assert np.array_equal(load_dataset("letters", copies=1), load_dataset("letters", copies=1))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("letters", {"noise": 20}, "from 0 to 1, not 20"),
        ("letters", {"nose": 0.1}, "did you mean 'noise'"),
        ("letters", {"code": "bit"}, "did you mean 'bits'"),
        ("letters", {"copies": 0}, "copies must be"),
        ("digits", {"noise": 0.1}, "digits is fixed data and takes no options.*noise"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(PgmbmError, match=message):
        load_dataset(name, **options)


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(ROOT / "benchmarks/letters.py"))


def test_the_experiment_prints_both_tables_and_resumes(benchmark, tmp_path, capsys):
    def run(*flags):
        benchmark["main"](["--quick", "--cache", str(tmp_path), *flags])
        return capsys.readouterr()

    first = run()
    assert "| annealed Monte Carlo | over 4.0 | 1 of 1 |" in first.out
    assert "| our recipe, 1 hidden |" in first.out
    assert "| paper: Boltzmann machine | 94.58 |" in first.out
    assert run() == (first.out, "")
    assert run("--fresh").err.count("\n") == first.err.count("\n") > 0


def test_settings_are_chosen_without_the_test_rows(benchmark, tmp_path):
    def learner(case, accuracy):
        assert case.scored_on == "valid"
        return benchmark["Outcome"](accuracy, 1, 0, True)

    experiment = benchmark["Experiment"](benchmark["Size"](), tmp_path / "runs.json", fresh=True)
    assert experiment.chosen(learner, benchmark["grid"](accuracy=[1, 3, 2])) == {"accuracy": 3}


@pytest.mark.slow
def test_the_spec_beats_the_papers_accuracy():
    result = pgmbm.run(ROOT / "specs/letters.yaml", overrides={"backend": "scipy"})
    assert result.metrics["test_accuracy"] > 0.9458
