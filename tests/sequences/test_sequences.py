import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import chisquare
from typer.testing import CliRunner

import pgmbm
from pgmbm import PgmbmError, PgmbmWarning, passes, report, sequences
from pgmbm.cli import app
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.sequences.comparison import components
from pgmbm.train.checkpoints import Checkpoint
from pgmbm.train.pairwise_pcd import PairwisePCD
from pgmbm.train.preparation import with_base_rates

STOCKHOLM = "# STOCKHOLM 1.0\n#=GF ID x\na MKv\nb MR.\n\na L-W\nb LFW\n//\n"


def randomised(texts, scale=0.5):
    """Random weights, with the frequencies of these sequences."""
    family, model = sequences.read_alignment(texts), sequences.potts(texts)
    vector = np.random.default_rng(0).normal(0, scale, model.n_parameters)
    return with_base_rates(with_parameters(model, vector), family.states, np.ones(len(family)))


def hairpin(count=300):
    """Sites 1 and 9, 2 and 8 pair; the rest are free."""
    states = np.random.default_rng(0).integers(1, 5, (count, 9))
    states[:, [8, 7]] = 5 - states[:, :2]
    return sequences.Alignment(tuple(map(str, range(count))), states, "-ACGU")


@pytest.mark.parametrize(
    "text",
    [
        ">a\nMKL-W\n>b\nMRLFW\n",
        "\ufeff\r\n; note\r\n>a \r\nMK\r\nL- W\r\n\r\n>b\r\nMRL\tFW",
        ">a\nmkl-w\n>b\nmrlfw\n",
        ">a\nMKL.W\n>b\nMRLFW\n",
        ">a\nMKvlL-W\n>b\nMR..LFW\n",
        ">a\nMKvlL-W\n>b\nMRLFW\n",
        ">a\nMK.L-W\n>b\nMR.LFW\n",
        STOCKHOLM,
        "# STOCKHOLM 1.0\na MKVL.W\nb MR-LFW\n#=GC RF xx.xxx\n//\n",
    ],
)
def test_each_spelling_gives_the_same_alignment(text, tmp_path):
    (path := tmp_path / "family.fasta.gz").write_bytes(gzip.compress(text.encode()))
    found = sequences.read_alignment(path)
    assert (found.names, found.sequences) == (("a", "b"), ["MKL-W", "MRLFW"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (">a\nACGU\n>b\nACG\n>c\nACGU\n", r"record 2 \(b\) has 3 sites, where .* is 4"),
        (">a\nACGU\n>b\nAC*U\n", r"record 2 \(b\) has '\*' at position 3"),
        (">a\n>b\n", "no sites"),
        ("", "no sequences"),
        ("a,b\n1,2\n", "starts with 'a,b'"),
        (STOCKHOLM * 2, "not one Stockholm alignment"),
        (STOCKHOLM.replace("LFW", "LF"), "not one Stockholm alignment"),
    ],
)
def test_a_bad_file_is_refused_by_record(text, message, tmp_path):
    (path := tmp_path / "family.fasta").write_text(text)
    with pytest.raises(PgmbmError, match=message):
        sequences.read_alignment(path)


def test_the_alphabet_is_recognised_and_other_letters_are_told_of():
    assert sequences.read_alignment(["ACGT-"]).letters == "-ACGT"
    assert sequences.read_alignment(["ACGT"], "rna").sequences == ["ACGU"]
    with pytest.warns(PgmbmWarning, match=r"1 letters outside .* gaps \(X\)"):
        assert sequences.read_alignment(["MKXW"]).sequences == ["MK-W"]


def test_weights_count_the_sequences_within_80_percent():
    states = np.random.default_rng(0).integers(2, size=(2100, 10))
    close = states @ states.T + (1 - states) @ (1 - states).T >= 8
    found = sequences.Alignment(("",) * 2100, states, "-ACGU").weights()
    np.testing.assert_allclose(found, 1 / close.sum(axis=1))


def test_draws_and_scores_agree_with_enumeration():
    model, states = (
        randomised(["ACG", "CGU", "GU-", "U-A", "-AC"]),
        np.indices((5,) * 3).reshape(3, -1).T,
    )
    logs = log_softmax(-model.energy(states))
    found = sequences.score(model, sequences.Alignment(("",) * 125, states, "-ACGU"))
    np.testing.assert_allclose(found.value, logs)
    drawn = sequences.sample(model, 20_000, burn_in=20, temperature=2, rng=0).states
    counts = np.bincount(drawn @ [25, 5, 1], minlength=125)
    assert chisquare(counts, 20_000 * np.exp(log_softmax(logs / 2))).pvalue > 1e-6


def test_chains_that_have_not_settled_are_told_of():
    with pytest.warns(PgmbmWarning, match="raise burn_in"):
        sequences.sample(randomised(["ACGUACGU"]), 200, burn_in=1, rng=0)


def test_contacts_are_norms_in_the_zero_sum_gauge_less_the_average_product():
    model, norms = randomised(["ACGUA"]), np.zeros((5, 5))
    for scope, table in passes.ZeroSum().apply(model).tables.items():
        if len(scope) == 2:
            i, j = map(model.units.index, scope)
            norms[i, j] = norms[j, i] = np.linalg.norm(table[1:, 1:])
    expected = norms - np.outer(norms.sum(0), norms.sum(0)) / norms.sum() * 5 / 4
    found = sequences.contacts(model)
    assert len(found) == 10
    assert [score for *_, score in found] == pytest.approx(
        sorted((expected[i - 1, j - 1] for i, j, _ in found), reverse=True), abs=1e-5
    )


def test_a_wild_type_is_aligned_and_keeps_its_own_numbers():
    model = randomised(["MKWCHYFDEP" + "WCMHFY"])
    wild = {"mine/11-29": "GG" + "MKWCHYFDEP" + "S" + "WCMHFY"}
    found = sequences.mutations(model, wild)
    rows = ["MKWCHYFDEPWCMHFY", "MAWCHYFDEPWCMHFY", "MAWCHYFDEPWCMHFG"]
    energies = model.energy(sequences.read_alignment(rows).states)
    assert len(found) == 16 * 19
    assert found["K14A"] == pytest.approx(energies[0] - energies[1])
    listed = sequences.mutations(model, wild, ["K14A:Y29G", "S23A", "G11A", "K14K"])
    np.testing.assert_allclose([*listed.values()], [energies[0] - energies[2], np.nan, np.nan, 0])
    with pytest.raises(PgmbmError, match="K15A: the wild type has W at 15"):
        sequences.mutations(model, wild, ["K15A"])


@pytest.mark.parametrize(
    ("text", "row", "mutant", "changed"),
    [
        ("GAUCCAGUC", "GAUCCAGUC", "C9A", "GAUCCAGUA"),
        ("gauccaguc", "GAUCCAGUC", "G1A", "AAUCCAGUC"),
        ("GA-CCAGUC", "GA-CCAGUC", "C3A", "GA-ACAGUC"),
        ("GA.CCAGUC", "GA-CCAGUC", "C3A", "GA-ACAGUC"),
        ("ccGA..-CuCAGUC", "GA-CCAGUC", "C7A", "GA-CAAGUC"),
        (
            "# STOCKHOLM 1.0\nw ccGA-CuCAGUC\n#=GC RF ..xxxx.xxxxx\n//\n",
            "GA-CCAGUC",
            "C7A",
            "GA-CAAGUC",
        ),
    ],
)
def test_an_aligned_wild_type_keeps_its_sites(text, row, mutant, changed, tmp_path):
    model = randomised(hairpin().sequences)  # no site is conserved, so none can guide an aligner
    (path := tmp_path / "wild.fa").write_text(text if text[0] == "#" else f">w\n{text}\n")
    before, after = model.energy(sequences.read_alignment([row, changed]).states)
    assert sequences.mutations(model, path, [mutant])[mutant] == pytest.approx(before - after)


def test_a_shifted_wild_type_of_the_model_s_length_is_aligned():
    model = randomised(["MKWCHYFDEP"])
    before, after = model.energy(sequences.read_alignment(["MKWCHYFDE-", "MAWCHYFDE-"]).states)
    assert sequences.mutations(model, ["GMKWCHYFDE"], ["K3A"]) == pytest.approx(
        {"K3A": before - after}
    )


def test_dots_in_different_columns_are_gaps():
    assert sequences.read_alignment(["AC.G-U", "A.CG-U"]).sequences == ["AC-G-U", "A-CG-U"]


def test_names_outlast_a_change_of_alphabet_and_take_one_line():
    family = sequences.read_alignment(sequences.read_alignment({"a\nb": "ACGT"}), "rna")
    assert family.fasta == ">a b\nACGU"


def test_principal_components_are_those_of_the_one_hot_rows():
    family = hairpin(40)
    hot = np.eye(5)[family.states].reshape(40, -1)
    left, sizes, _ = np.linalg.svd(hot - hot.mean(axis=0))
    found = components(family, family, np.ones(40))[1]
    np.testing.assert_allclose(np.abs(found), np.abs(left[:, :2] * sizes[:2]), atol=1e-3)


def test_the_commands_take_and_give_sequences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hairpin().save("family.fasta")
    randomised(["ACGU"], 0.1).save("model.npz")
    Path("wild.fa").write_text(">w\nACGU\n")
    Path("list.csv").write_text("effect,mutant\n0.5,C2A\n")

    def run(words, status=0):
        result = CliRunner().invoke(app, f"{words} --json", catch_exceptions=False)
        assert bool(result.exit_code) == status, result.stderr
        return result.stderr if status else json.loads(result.stdout)

    found = run("contacts family.fasta")["contacts"]
    assert (len(found), sorted(pair[:2] for pair in found[:2])) == (36, [[1, 9], [2, 8]])
    ((name, _),) = run("mutations model.npz --wild-type wild.fa --mutants list.csv")["mutations"]
    assert name == "C2A"
    run("sample model.npz -n 3 --given site2=G --out new.fa")
    assert {text[1] for text in sequences.read_alignment("new.fa").sequences} == {"G"}
    exact, quick = (
        run(f"score model.npz new.fa {how}") for how in ("", "--method ais --sweeps 200 --seed 0")
    )
    assert (exact["exact"], quick["exact"]) == (True, False)
    assert quick["log_likelihood"] == pytest.approx(
        exact["log_likelihood"], abs=6 * quick["stderr"]
    )
    assert "9 sites and the model 4" in run("score model.npz family.fasta", 1)
    assert "overwrite the input" in run(
        "mutations model.npz --wild-type wild.fa --mutants list.csv --out list.csv", 1
    )
    assert "--weight has no effect on an alignment" in run("fit family.fasta --weight w", 1)
    Path("metrics.json").write_text("{}")
    assert "with --overwrite" in run("fit family.fasta --out .", 1)


@pytest.mark.parametrize("joined", [[], [(0, 2)], [(1, 3), (2, 3)]])
def test_a_site_without_couplings_has_no_contacts(joined):
    model, rng = sequences.potts(["ACGU"]), np.random.default_rng(0)
    (tables,) = model.table_groups
    is_kept = np.array([tuple(pair) in joined for pair in tables.index.tolist()])
    tables = replace(tables, weights=rng.normal(size=(6, 5, 5)) * is_kept[:, None, None])
    model = replace(model, table_groups=(tables,))
    pruned = replace(model, table_groups=(tables.take(is_kept),) if joined else ())
    np.testing.assert_allclose(sequences.contacts(pruned), sequences.contacts(model), atol=1e-6)


def test_regressing_a_few_sites_at_a_time_changes_nothing(monkeypatch):
    whole = sequences.contacts(hairpin(100))
    monkeypatch.setattr("pgmbm.sequences.contact_map._WEIGHTS_AT_ONCE", 700)
    np.testing.assert_allclose(sorted(sequences.contacts(hairpin(100))), sorted(whole), atol=1e-4)


@pytest.mark.parametrize("interrupted_at", [3, 8])
@pytest.mark.filterwarnings("ignore:the chains have not settled")
def test_a_resumed_fit_ends_as_a_whole_one_does(interrupted_at, tmp_path, monkeypatch):
    monkeypatch.setattr("pgmbm.sequences.family._DRAWS_FOR_PRUNING", 20)
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    family, how = ["GAC", "CAG", "GUC"], {"density": 0.5, "steps": 6, "rng": 0}
    whole, steps, gradient = sequences.fit(family, **how), [], PairwisePCD.gradient

    def counted(*arguments):
        steps.append(None)
        if len(steps) == interrupted_at:
            raise KeyboardInterrupt
        return gradient(*arguments)

    sequences.fit(family, checkpoint=tmp_path / "run.npz", **how | {"rng": 1})  # leaves its files
    monkeypatch.setattr(PairwisePCD, "gradient", counted)
    with pytest.raises(KeyboardInterrupt):
        sequences.fit(family, checkpoint=tmp_path / "run.npz", **how)
    assert sequences.fit(family, checkpoint=tmp_path / "run.npz", resume=True, **how) == whole
    assert len(steps) == 6 + 3 + 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"train": {"epochs": 1}}, "train has no effect with model.potts"),
        ({"data": {"train": {"path": "a.fasta", "rows": [0, 1]}}}, "data holds only"),
        ({"model": {"potts": {}, "path": "m.npz"}}, "give either"),
    ],
)
def test_a_family_s_spec_refuses_what_it_would_ignore(more, message):
    with pytest.raises(PgmbmError, match=message):
        pgmbm.run({"data": {"train": {"path": "a.fasta"}}, "model": {"potts": {}}} | more)


@pytest.mark.slow
def test_fit_writes_a_spec_that_gives_the_same_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hairpin().save("family.fasta")
    for words in ("fit family.fasta --out a", "run a/spec.yaml --out b"):
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    monkeypatch.setattr(PairwisePCD, "gradient", None)
    assert CliRunner().invoke(app, "fit family.fasta --out a --resume").exit_code == 0
    assert pgmbm.load("a/model.npz") == pgmbm.load("b/model.npz")
    assert "seed" in CliRunner().invoke(app, "fit family.fasta --out a --seed 1").stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the chains have not settled")
@pytest.mark.parametrize("density", [1, 0.1])
def test_a_fitted_model_generates_the_family(density, tmp_path):
    family = hairpin(1000)
    model = sequences.fit(family, density=density, steps=150, rng=0)
    model.save(tmp_path / "model.npz")
    model = pgmbm.load(tmp_path / "model.npz")
    assert model.n_weights == 900 * density
    assert np.isfinite(parameters(model)).all()
    assert sequences.pair_correlation(family, sequences.sample(model, 3000, rng=0)) > 0.9
    report.write_report(tmp_path / "report.html", model, data=family)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 3
    assert not any(text in page for text in family.sequences)
