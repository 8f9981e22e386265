"""The tractable topology keeps its width, finds planted structure, and trains exactly."""

import networkx as nx
import numpy as np
import pytest
from scipy.sparse import csr_array

import pgmbm
from pgmbm import Model, PgmbmError, Unit
from pgmbm.ir import reference
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.parameters import parameters, with_parameters
from pgmbm.lower.elimination.order import find_order
from pgmbm.passes import Dense, Tractable
from tests.lower.test_order import HASTY

pytestmark = pytest.mark.filterwarnings("ignore:the best weight is infinite")

HUB, LOCAL = Unit("categorical", "hidden", 3), Unit(role="hidden")
KINDS = [Unit(), Unit("spin"), Unit("categorical", states=3), Unit("categorical", states=1)]


def blank(visible, **hidden):
    return Model.from_terms({}, units=dict(enumerate(visible)) | hidden)


def tangled_rows(visible, rng, n_rows=300):
    """Every column depends on every other, through a few shared causes."""
    causes = rng.normal(size=(n_rows, 4)) @ rng.normal(size=(4, len(visible)))
    ranks = (causes + rng.normal(size=causes.shape) / 2).argsort(axis=0).argsort(axis=0)
    numbers = ranks * np.array([unit.n_states for unit in visible]) // n_rows
    return np.where([unit.type == "spin" for unit in visible], 2 * numbers - 1, numbers)


@pytest.mark.parametrize("seed", range(8))
def test_the_engine_finds_an_order_within_the_width(seed):
    rng = np.random.default_rng(seed)
    visible = [KINDS[kind] for kind in rng.choice(4 if seed % 2 else 2, 24)]
    hidden = dict.fromkeys("abcde", LOCAL) | ({"hub": HUB} if seed % 4 > 1 else {})
    rows, width = tangled_rows(visible, rng).astype(float), 4 + seed % 2
    rows[rng.random(rows.shape) < 0.05] = np.nan
    model = Tractable(width).apply(blank(visible, **hidden), data=rows, rng=seed)

    graph, bits = model.to_networkx("primal"), np.log2(model.units.n_states.clip(2))
    assert nx.is_chordal(graph)
    cliques = [[model.labels.index(unit) for unit in c] for c in nx.find_cliques(graph)]
    widest = max(bits[clique].sum() for clique in cliques)
    assert width < widest <= width + 1 + 1e-9
    assert find_order(primal_edges(model), bits, *HASTY).bits == pytest.approx(widest)
    if seed % 2 == 0:  # the others are so sparse that enumeration may be quicker still
        cost = pgmbm.compile(model, backend="scipy").cost({0: 1})
        assert (cost.method, cost.width <= width) == ("elimination", True)


def test_a_planted_loop_and_triple_are_found():
    loop = {(i, (i + 1) % 7): 0.8 for i in range(7)}
    terms = loop | {(7, 8): 0.5, (8, 9): 0.5, (7, 9): 0.5, (7, 8, 9): 0.7}
    truth = pgmbm.compile(Model.from_terms(terms, unit_type="spin"), backend="scipy")
    train, test = truth.sample(4000, rng=0), truth.sample(2000, rng=1)
    model = blank([Unit("spin")] * 10)
    program = pgmbm.compile(model, [Tractable(2)], data=train, rng=0, backend="scipy")
    assert {tuple(sorted(scope)) for scope in terms} <= program.model.terms().keys()
    program.fit(train, method="exact", optimizer="lbfgs", epochs=30)
    assert program.log_likelihood(test).value > truth.log_likelihood(test).value - 0.02


def test_width_one_starts_as_the_best_tree():
    visible = [Unit(), Unit("spin"), Unit(), Unit("spin"), Unit()]
    rows = tangled_rows(visible, np.random.default_rng(0), 4000)

    def entropy(*columns):
        shares = np.unique(rows[:, columns], axis=0, return_counts=True)[1] / len(rows)
        return -shares @ np.log(shares)

    graph = nx.complete_graph(5)
    for a, b in graph.edges:
        graph[a][b]["weight"] = entropy(a) + entropy(b) - entropy(a, b)
    best = nx.maximum_spanning_tree(graph).size("weight") - sum(map(entropy, graph))
    program = pgmbm.compile(blank(visible), [Tractable(1)], data=rows, rng=0, backend="scipy")
    assert program.log_likelihood(rows).value == pytest.approx(best, abs=1e-3)


def test_a_hub_starts_at_the_clusters():
    rng = np.random.default_rng(0)
    clusters = rng.choice(3, 600, p=[0.5, 0.3, 0.2])
    rows = (rng.random((3, 30)) < 0.5)[clusters] ^ (rng.random((600, 30)) < 0.05)
    model = blank([Unit()] * 30, hub=HUB)
    program = pgmbm.compile(model, [Tractable(3)], data=rows, rng=0, backend="scipy")
    found = program.transform(rows).argmax(axis=1)
    assert len(set(zip(clusters, found, strict=True))) == len(set(found)) == 3
    assert program.marginals().value["hub"] == pytest.approx(np.bincount(found) / 600, abs=0.01)


def test_biases_and_inputs_are_respected_and_containers_agree():
    rows = tangled_rows([Unit()] * 4, np.random.default_rng(0))
    terms = {"a": 0.0, "b": 0.7, "c": 0.0, ("x", "a"): 0.3}
    model = Model.from_terms(terms, units={"x": Unit(role="input")}, frozen=["c"])
    result = Tractable(2).apply(model, data=rows, rng=0)
    after = {frozenset(scope): weight for scope, weight in result.terms().items()}
    assert [after[frozenset(scope)] for scope in ("b", "c", "xa")] == [0.7, 0.0, 0.3]
    assert after[frozenset("a")] != 0
    assert result.frozen == [("c",)]
    assert result == Tractable(2).apply(model, data=csr_array(rows), rng=0)


@pytest.mark.parametrize("rows", [[[1, 0]], [[np.nan, 1], [np.nan, 1]], [[0.3, 1], [0.9, 0]]])
@pytest.mark.parametrize("hidden", [{}, {"hub": HUB, "h": LOCAL}])
def test_scant_data_gives_a_finite_model(rows, hidden):
    model = Tractable(4).apply(blank([Unit()] * 2, **hidden), data=rows, rng=0)
    assert np.isfinite(reference.enumerate_states(model).log_weights).all()
    alone = Tractable(4).apply(blank([Unit()], **hidden), data=np.array(rows)[:, :1], rng=0)
    assert (0,) in alone.terms()


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (blank([Unit()]), None, "give data"),
        (blank([Unit()]), np.empty((0, 1)), "no rows"),
        (blank([Unit()]), [[2]], "0 or 1"),
        (blank([], h=LOCAL), [[]], "needs visible"),
        (blank([Unit("gaussian")]), [[0]], "0 is Gaussian"),
        (blank([Unit()], a=HUB, b=HUB), [[0]], "one categorical hidden unit"),
        (blank([Unit("categorical", states=9)], a=HUB), [[0]], "0 with 'a'; that takes 4"),
        (blank([Unit("categorical", states=4)], a=HUB, h=LOCAL), [[0]], "'a' with 'h'"),
        (blank([Unit("categorical", states=5000)]), [[0]], "5,000"),
        (Dense().apply(blank([Unit()], h=LOCAL), rng=0), [[0]], "put it first"),
    ],
)
def test_what_cannot_be_bounded_is_refused(model, data, message):
    with pytest.raises(PgmbmError, match=message):
        Tractable(3).apply(model, data=data)


@pytest.mark.parametrize("options", [{"width": 0}, {"width": 31}, {"triples": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(PgmbmError, match=next(iter(options))):
        Tractable(**options)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_exact_training_sums_out_missing_cells(batch_size):
    """An epoch of tiny steps moves the weights along the gradient of an enumerated likelihood."""
    rng, visible = np.random.default_rng(0), KINDS[:3]
    rows = tangled_rows(visible, rng, 20).astype(float)
    rows[rng.random(rows.shape) < 0.2] = np.nan
    model = Tractable(4).apply(blank(visible, h=LOCAL), data=rows, rng=0)
    model = Model(model.units, 1.5, model.products, ())
    states = reference.enumerate_states(model)
    agrees = ((states.states[:, None, :3] == rows) | np.isnan(rows)).all(axis=2)

    def log_likelihood(model):
        weights = np.exp(-reference.energy(model, states.states))
        return np.log(weights @ agrees / weights.sum()).mean()

    rate, program = 1e-6, pgmbm.compile(model, backend="scipy")
    steps = {"learning_rate": rate, "momentum": 0, "weight_decay": 0, "batch_size": batch_size}
    history = program.fit(rows, method="exact", epochs=1, rng=0, **steps)
    assert history[0].log_likelihood == pytest.approx(log_likelihood(model), abs=1e-5)
    moved = (parameters(program.model) - parameters(model)) / rate * (batch_size or 20) / 20
    for place, nudge in enumerate(1e-6 * np.eye(len(moved))):
        above, below = (with_parameters(model, parameters(model) + s * nudge) for s in (1, -1))
        slope = (log_likelihood(above) - log_likelihood(below)) / 2e-6
        assert moved[place] == pytest.approx(slope, abs=1e-5)
