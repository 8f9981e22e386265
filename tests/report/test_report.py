"""The report and its figures: what they say, that text stays text, and that any model gets one."""

import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import sympy
from scipy import sparse

import pgmbm
from pgmbm import Model, State, Unit, passes, report
from pgmbm.report.images import guess_shape

NAMES = ["<script>alert(1)</script>", r"$\frac{$", "地域\x00", 'a" & b']


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(markup)
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def page_of(tmp_path):
    def write(model, **arguments):
        report.write_report(tmp_path / "report.html", model, **arguments)
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def test_a_run_writes_a_page_that_needs_nothing_else(tmp_path):
    spec = {
        "version": 1,
        "backend": "scipy",
        "data": {"train": {"dataset": "digits", "binarize": "threshold", "rows": [0, 200]}},
        "model": {"units": {"v": {}, "h": {"role": "hidden", "size": 3}}},
        "passes": [{"dense": {}}],
        "train": {"epochs": 2},
        "evaluate": [{"log_likelihood": {"on": "train", "method": "ais", "sweeps": 20}}],
    }
    metrics = pgmbm.run(spec, out=tmp_path).metrics
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.tags.count("svg") == 8
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert f"{metrics['log_z']:.6g} ± {metrics['log_z_stderr']:.2g}, estimated" in page.text
    assert f"effective sample size {metrics['ess']:.0f} of" in page.text


def test_a_table_s_names_and_labels_stay_text(page_of):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(["<i>no", "yes"], 40) for name in NAMES})
    frame["height"], frame["<b>note"] = rng.normal(170, 9, 40), "x"
    frame.loc[3, "height"] = np.nan
    model = pgmbm.from_columns(frame, 2, types={"<b>note": "ignore", "height": "gaussian"})
    model = passes.Dense(scale=1.0).apply(model, rng=0)
    page = page_of(model, data=frame, title="</title><img>")
    assert not {"script", "i", "img"} & set(page.tags)
    assert f"{NAMES[0]}: <i>no → yes" in page.text
    assert "<b>noteleft out" in page.text
    assert page.texts.count(NAMES[1]) == page.texts.count("地域 ") == 3  # a cell, and two figures
    shown = Page(model._repr_html_())
    assert "script" not in shown.tags
    assert NAMES[1] in shown.text

    found = pgmbm.compile(model).interactions(20, reference={NAMES[1]: "yes", "height": 160})
    term = next(term for term in found if term.labels == (NAMES[1], "height"))
    step = frame["height"].std(ddof=0)
    assert term.changes == {NAMES[1]: ("yes", "<i>no"), "height": pytest.approx((160, 160 + step))}
    ax = report.plot_interactions(replace(found, terms=(term,)))
    ax.figure.draw_without_rendering()
    assert [bar.get_width() for bar in ax.patches] == [term.coefficient]


def test_an_estimate_is_never_shown_as_exact(page_of):
    metrics = {"a": 1.5, "a_stderr": 0.0, "a_exact": True, "b": 2.5, "b_exact": False}
    metrics |= {"c": 3.5, "c_stderr": 0.25, "c_warnings": ["too few chains"]}
    text = page_of(Model.from_terms({}), metrics=metrics).text
    assert "a1.5 exactb2.5 estimatedc3.5 ± 0.25, estimated" in text
    assert "too few chains" in text


def test_the_same_arguments_give_the_same_page(tmp_path):
    model = pgmbm.rbm(2, 1, rng=0)
    for name in "ab":
        report.write_report(tmp_path / name, model, data=np.eye(2))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Model.from_terms({("a", "b", "c"): sympy.Symbol("J")}), "unbound symbols"),
        (Model.from_terms({}, tables={("a", "b"): [[-np.inf, 0], [0, 0]]}), "hard constraint"),
        (pgmbm.rbm(20_000, 1, rng=0), "too large for a report"),
    ],
)
def test_a_section_that_cannot_be_made_says_why(model, reason, page_of):
    page = page_of(model, data=np.ones((4, model.n_units)))
    assert re.search(f"Not shown: [^.]*{reason}", page.text)
    assert "The degree distribution" in page.text


def test_chains_stand_in_for_exact_draws_and_say_so():
    drawn = report.rows.quick_draws(pgmbm.rbm(40, 40, scale=2.0, rng=0))
    assert "64 Gibbs chains of 1,200 sweeps" in drawn.method
    assert "not mixed" in drawn.warnings[0]


def test_moments_are_those_of_the_rows():
    units = {"a": Unit("spin"), "x": Unit("gaussian"), "c": Unit("categorical", states=2)}
    model, rng = (
        Model.from_terms({("a", State("c", 1)): 1.0}, units=units),
        np.random.default_rng(0),
    )
    rows = [np.c_[rng.choice([-1, 1], 30), rng.normal(size=30), np.arange(30) % 2] for _ in "dm"]
    slots = [np.c_[part[:, :2], 1 - part[:, 2], part[:, 2]] for part in rows]
    means = report.plot_moments(model, sparse.coo_array(rows[0]), rows[1], order=1).lines[1]
    assert np.allclose(means.get_data(), [part.mean(axis=0) for part in slots])
    pairs = [np.corrcoef(part.T)[np.triu_indices(4, 1)][:-1] for part in slots]
    assert np.allclose(report.plot_moments(model, *rows).lines[1].get_data(), pairs)


def test_figures_hold_the_model_s_weights():
    model = pgmbm.rbm(6, 2, scale=1.0, rng=0)
    weights = model.factors(2)[1].reshape(6, 2)
    assert np.array_equal(report.plot_adjacency(model).images[0].get_array(), abs(weights))
    largest = weights[:, np.linalg.norm(weights, axis=0).argmax()]
    first = report.plot_filters(model, (2, 3)).images[0].get_array()[1:3, 1:4]
    assert np.allclose(first, largest.reshape(2, 3) / abs(largest).max())
    points = [line.get_xydata().tolist() for line in report.plot_degrees(model).lines]
    assert points == [[[2, 6]], [[6, 2]]]
    with pytest.raises(pgmbm.PgmbmError, match="6 columns do not make a square"):
        report.plot_filters(model)


def test_a_square_number_of_columns_is_not_enough_for_an_image():
    model, digits = pgmbm.rbm(64, 1), pgmbm.load_dataset("digits").astype(float)
    assert guess_shape(model, digits) == (8, 8)
    assert guess_shape(model, np.random.default_rng(0).permutation(digits, axis=1)) is None


def test_a_table_s_report_names_a_missed_pair_and_an_odd_row_but_not_its_content(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.choice(["a", "b"], (200, 2)), columns=["<i>", "other"])
    table = table.assign(twin=table["<i>"], x=rng.normal(size=200).round(2))
    table.loc[41, "x"] = 7.77
    report.write_report(tmp_path / "page.html", pgmbm.from_columns(table), data=table)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    pair, row = re.findall(r"(?s)<caption>(?:Worst|Most surp).*?<td>(.*?)</td>", page)
    assert (pair, row) == ("&lt;i&gt; and twin", "42")
    assert page.partition("Each column<")[2].partition("Worst fits")[0].count("<svg") == 4
    assert ">7.77" not in page
    assert "<i>" not in page


def test_a_run_numbers_rows_as_its_file_does_and_states_the_gain(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("pgmbm.spec.run.write_report", lambda *a, **k: calls.append(k))
    table = pd.DataFrame({"x": np.sin(np.arange(40)), "w": np.arange(40) % 4})
    fitted = pgmbm.fit(table, weight="w", out=tmp_path)
    assert calls[0]["row_numbers"].tolist() == (table.index[table.w > 0] + 1).tolist()
    scores = (fitted.log_prob(rows).value for rows in (calls[0]["data"], table[table.w > 0]))
    np.testing.assert_allclose(*scores)
    report.write_report(tmp_path / "page.html", fitted.model, metrics=fitted.metrics)
    assert "On the valid rows, the model gains" in (tmp_path / "page.html").read_text("utf-8")


def places_of(model):
    return np.array([text.xy for text in report.plot_hypergraph(model).texts])


def test_layers_are_drawn_as_rows():
    units = {label: pgmbm.Unit(role="hidden") for label in ("h", "i", "top")}
    pairs = [("a", "h"), ("b", "h"), ("b", "i"), ("a", "b"), ("h", "top")]
    model = pgmbm.Model.from_terms(dict.fromkeys(pairs, 1.0), units=units)
    heights = dict(zip(model.labels, places_of(model)[:, 1], strict=True))
    assert heights == {"a": 0, "b": 0, "h": 1, "i": 1, "top": 2}


@pytest.mark.parametrize("name", [lambda r, c: (r, c), lambda r, c: 4 * r + c])
def test_a_lattice_is_drawn_as_one(name):
    sites = [(r, c) for r in range(3) for c in range(4)]
    terms = {(name(*site),): 0.0 for site in sites}
    terms |= {(name(r, c), name(r, (c + 1) % 4)): 1.0 for r, c in sites}
    terms |= {(name(r, c), name(r + 1, c)): 1.0 for r, c in sites[:8]}
    assert places_of(pgmbm.Model.from_terms(terms)).tolist() == [[c, -r] for r, c in sites]
