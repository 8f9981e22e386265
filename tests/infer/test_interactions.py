"""Interactions against brute force, against decimation, and when the search must be cut short."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from typer.testing import CliRunner

import pgmbm
from pgmbm import Budget, Model, State, Unit, passes
from pgmbm.cli import app
from pgmbm.ir.reference import enumerate_states, values_of
from tests.strategies import models, random_states, seeds


def ask(model, n=10, budget=None, **options):
    return pgmbm.compile(model, backend="scipy", budget=budget).interactions(n, **options)


def by_changes(found):
    return {
        tuple((label, new) for label, (_, new) in term.changes.items()): term.coefficient
        for term in found
    }


def brute_force(model, reference, order):
    """Every coefficient that is not zero, as an alternating sum of enumerations."""

    def others(label):
        unit = model.units[label]
        values = values_of(unit) or [reference[label] + unit.sigma]
        return [(label, value) for value in values if value != reference[label]]

    scores, found = {}, {}
    for size in range(order + 1):
        for labels in itertools.combinations(reference, size):
            for changes in itertools.product(*map(others, labels)):
                scores[changes] = enumerate_states(model, reference | dict(changes)).log_partition
                parts = (s for k in range(size + 1) for s in itertools.combinations(changes, k))
                total = sum((-1) ** (size - len(part)) * scores[part] for part in parts)
                is_modelled = any(model.units[label].role == "visible" for label in labels)
                if size > 1 and is_modelled and abs(total) > 1e-10:
                    found[changes] = total
    return found


def check_against_brute_force(model, seed):
    state = random_states(model, np.random.default_rng(seed), 1)[0]
    reference = dict(zip(model.observed_labels, state[model.units.observed].tolist(), strict=True))
    found = ask(model, 10_000, reference=reference, every_state=True)
    assert found.complete == {2: True, 3: True}
    assert found.reference == reference
    assert by_changes(found) == pytest.approx(brute_force(model, reference, 3), abs=1e-9)
    strongest = {term.labels: term for term in reversed(found)}
    pairs = [term for term in found.of_order(2) if strongest[term.labels] is term]
    sizes = [abs(term.coefficient) for term in ask(model, 3, reference=reference, order=2)]
    assert sizes == pytest.approx([abs(term.coefficient) for term in pairs[:3]])
    return found


@settings(max_examples=40)
@given(models(roles=("visible", "visible", "hidden", "input"), min_units=4), seeds)
def test_every_coefficient_of_any_model_matches_brute_force(model, seed):
    check_against_brute_force(model, seed)


@pytest.mark.parametrize("deep", [False, True])
def test_every_type_of_hidden_unit_induces_its_terms(deep):
    kinds = {"binary": None, "spin": None, "categorical": 3, "gaussian": None}
    units = {
        f"{role}_{kind}": Unit(kind, role, states, 0.7 if kind == "gaussian" else 1)
        for role in ("visible", "hidden")
        for kind, states in kinds.items()
    }
    terms = {("visible_spin", State("visible_categorical", 0)): 0.4}
    terms |= {("hidden_spin", "hidden_binary"): 0.8} if deep else {}
    model = passes.Dense(scale=0.5).apply(Model.from_terms(terms, units=units), rng=0)
    found = check_against_brute_force(model, 1)
    assert len(found.of_order(3)) == 7
    # With so many columns a table of all triplets would not fit, and sets are sorted instead.
    wide = Model.from_terms(model.terms(), units=units | dict.fromkeys(range(400), Unit()))
    again = ask(wide, 10_000, reference=found.reference, every_state=True)
    assert by_changes(again) == pytest.approx(by_changes(found), abs=1e-9)


def test_a_hub_too_wide_for_one_grid_gives_all_its_triplets():
    weights = np.random.default_rng(0).uniform(0.5, 1, 50)
    units = dict.fromkeys(range(50), Unit()) | {"h": Unit(role="hidden")}
    model = Model.from_terms({(i, "h"): w for i, w in enumerate(weights)}, units=units)
    found = {term.labels: term.coefficient for term in ask(model, 20_000).of_order(3)}
    triplets = list(itertools.combinations(range(50), 3))
    subsets = np.array(list(itertools.product((0, 1), repeat=3)))
    expected = np.logaddexp(0, weights[triplets] @ subsets.T) @ (-1) ** (3 - subsets.sum(axis=1))
    assert np.array([found[triplet] for triplet in triplets]) == pytest.approx(expected)


def test_the_coefficients_of_bits_about_zero_are_the_weights_after_decimation():
    model = pgmbm.rbm(6, 3, scale=1.0, rng=0)
    weights = passes.Decimate(units="hidden").apply(model)
    weights = passes.ToProducts().apply(weights).terms()
    found = {term.labels: term.coefficient for term in ask(model, 100, order=4)}
    expected = {k: w for k, w in weights.items() if 2 <= len(k) <= 4 and abs(w) > 1e-10}
    assert found == pytest.approx(expected, abs=1e-9)


def test_the_reference_is_the_data_s_usual_row_and_a_step_is_one_deviation():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.random(50) < 0.9, rng.normal(5, 2, 50), np.full(50, 2)])
    units = {"a": Unit(), "x": Unit("gaussian"), "c": Unit("categorical", states=3)}
    program = pgmbm.compile(Model.from_terms({("a", "x"): 0.5}, units=units), backend="scipy")
    program.fit(rows, method="cd", epochs=0)
    (term,), mean, step = program.interactions(), rows[:, 1].mean(), rows[:, 1].std()
    assert program.interactions().reference == pytest.approx({"a": 1, "x": mean, "c": 2})
    assert term.changes == {"a": (1, 0), "x": pytest.approx((mean, mean + step))}
    assert term.coefficient == pytest.approx(-0.5 * step)


def test_a_search_cut_short_says_so_and_its_coefficients_are_still_exact():
    model = pgmbm.rbm(30, 8, scale=0.3, rng=0)
    index, weights = model.factors(2)
    planted = np.isin(index[:, 0], [3, 7, 20]) & (index[:, 1] == 30)
    model = model.with_factors(index, np.where(planted, -3, weights))
    whole, partial = ask(model, 5000), ask(model, 3, Budget(seconds=0.005))
    assert (whole.complete, partial.complete) == ({2: True, 3: True}, {2: True, 3: False})
    assert "candidates only" in str(partial)
    assert partial.of_order(3)[0].labels == ("v[3]", "v[7]", "v[20]")
    truth = by_changes(whole)
    assert by_changes(partial) == pytest.approx({key: truth[key] for key in by_changes(partial)})


def test_what_cannot_be_answered_is_refused_with_the_reason():
    units = {i: Unit(role="hidden" if i > 1 else "visible") for i in range(70)}
    clique = Model.from_terms(dict.fromkeys(itertools.combinations(units, 2), 0.1), units=units)
    with pytest.raises(pgmbm.BudgetError, match="joined to each other"):
        ask(clique, budget=Budget(seconds=0.1))
    with pytest.raises(pgmbm.PgmbmError, match="is hidden"):
        ask(clique, reference={5: 1})
    with pytest.raises(pgmbm.PgmbmError, match="hard constraint"):
        ask(Model.from_terms({}, tables={("a", "b"): [[-np.inf, 0], [0, 0]]}))
    assert len(ask(Model.from_terms({}))) == 0


def test_the_command_prints_terms_by_name(tmp_path):
    Model.from_terms({("a", "b"): 0.5, ("a", "b", "c"): -2.0}).save(tmp_path / "m.npz")
    command = ["interactions", str(tmp_path / "m.npz"), "--reference", "c=1", "--order", "2"]
    assert "-1.5  a: 0 -> 1, b: 0 -> 1" in CliRunner().invoke(app, command).stdout
    answer = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert answer["interactions"] == [
        {"labels": ["a", "b"], "from": [0, 0], "to": [1, 1], "coefficient": -1.5}
    ]
    assert (answer["reference"], answer["complete"]) == ([0, 0, 1], {"2": True})
