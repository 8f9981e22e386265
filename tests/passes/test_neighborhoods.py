import itertools
import tracemalloc

import numpy as np
import pytest
from scipy import sparse, stats

from pgmbm import BudgetError, Model, Unit, passes
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import assemble
from pgmbm.ir.units import Group, Units
from pgmbm.passes.neighborhoods import Dependence
from pgmbm.tables.matrices import Table


def unjoined(n_visible, n_hidden, unit_type="binary"):
    visible = Units.uniform(Group("v"), Unit(unit_type), n_visible)
    hidden = Units.uniform(Group("h"), Unit(role="hidden"), n_hidden)
    return assemble(Units.concatenate([visible, hidden]))


MIXED = Units.listed(
    {
        "bit": Unit(),
        "colour": Unit("categorical", states=4),
        "size": Unit("gaussian"),
        "spin": Unit("spin"),
        "kind": Unit("categorical", states=3),
        "mass": Unit("gaussian"),
        "constant": Unit(),
        "only": Unit("categorical", states=1),
    }
)
DISCRETE = (0, 1, 3, 4)


def mixed_rows(n=500):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(n, 1)) + rng.normal(size=(n, 6))
    colour, kind = np.digitize(z[:, 1], [-1, 0, 1]), np.digitize(z[:, 4], [-1, 1])
    spin = np.sign(z[:, 3] - 0.5)
    columns = z[:, 0] > 1, colour, 100 + z[:, 2], spin, kind, -1e-3 * z[:, 5]
    return np.column_stack([*columns, np.ones(n), np.zeros(n)])


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, sparse.coo_matrix])
def test_dependence_agrees_with_the_textbook_measures(container):
    rows, order = mixed_rows(), np.array([4, 0, 7, 2, 6, 1, 5, 3])
    dependence, back = Dependence(MIXED, order, container(rows)), np.argsort(order)
    strength = dependence.strength(back, "correlation")[:, back]
    information = dependence.information(back)[:, back]
    for i, j in itertools.permutations(range(6), 2):
        if i in DISCRETE and j in DISCRETE:
            counts = stats.contingency.crosstab(rows[:, i], rows[:, j]).count
            expected = stats.contingency.association(counts, method="cramer")
            nats = stats.entropy(counts.ravel(), stats.contingency.expected_freq(counts).ravel())
        else:
            code, value = rows[:, [i, j] if i in DISCRETE else [j, i]].T
            if i in DISCRETE or j in DISCRETE:
                code = np.array([value[code == state].mean() for state in code])
            expected = abs(np.corrcoef(code, value)[0, 1])
            nats = -np.log(1 - expected**2) / 2
        assert (strength[i, j], information[i, j]) == pytest.approx((expected, nats), abs=1e-5)
    assert not strength[6:].any()
    assert not information[:, 6:].any()
    assert (dependence.spread[back] > 0).tolist() == [True] * 6 + [False] * 2


@pytest.mark.parametrize("measure", ["correlation", "mutual_information"])
def test_missing_values_weaken_a_pair_alike_in_dense_and_sparse_rows(measure):
    rows, every = mixed_rows(4000), np.arange(8)
    whole = Dependence(MIXED, every, rows).strength(every, measure)
    rows[np.random.default_rng(1).random(rows.shape) < 0.2] = np.nan
    rows[:, 6] = np.nan
    dense = Dependence(MIXED, every, rows).strength(every, measure)
    stored = Dependence(MIXED, every, sparse.csr_array(rows)).strength(every, measure)
    # Dense rows are summed in float32, in an order that depends on the processor's BLAS kernel.
    np.testing.assert_allclose(stored, dense, atol=1e-4)
    pairs = np.triu_indices(8, 1)
    np.testing.assert_allclose(dense[pairs], 0.8**2 * whole[pairs], atol=0.05)


def clusters(unit_type="binary"):
    """Four independent groups of five columns, interleaved, then two constant columns."""
    rng = np.random.default_rng(0)
    z = np.tile(rng.normal(size=(2000, 4)), 5) + 0.3 * rng.normal(size=(2000, 20))
    z = np.column_stack([z, np.ones((2000, 2))])
    return {"binary": stats.norm.cdf(z), "spin": np.sign(z), "gaussian": 1e6 + z}[unit_type]


@pytest.mark.parametrize("measure", ["correlation", "mutual_information"])
@pytest.mark.parametrize("unit_type", ["binary", "spin", "gaussian"])
def test_neighborhoods_find_the_groups(unit_type, measure):
    step = passes.Neighborhoods(n_weights=93, n_links=40, measure=measure, sharpness=12)
    model = step.apply(unjoined(22, 12, unit_type), data=clusters(unit_type), rng=0)
    index, _ = model.factors(2)
    links, edges = index[index[:, 1] < 22], index[index[:, 1] >= 22]
    assert (len(links), len(edges), model.n_parameters) == (40, 53, 93 + 34)
    assert not (np.diff(links) % 4).any()
    assert index[:, 0].max() < 20
    for hidden in range(22, 34):
        seen = edges[edges[:, 1] == hidden, 0]
        assert len(seen) in (4, 5)
        assert len(set(seen % 4)) == 1


def test_features_are_drawn_in_proportion_to_a_power_of_their_correlation():
    rng, n = np.random.default_rng(0), 30_000
    rows = rng.normal(size=(500, 1)) * [1, 2, 0.5] + rng.normal(size=(500, 3))
    step = passes.Neighborhoods(n_weights=2 * n, sharpness=2)
    index, _ = step.apply(unjoined(3, n, "gaussian"), data=rows, rng=0).factors(2)
    chance = np.corrcoef(rows.T) ** 2 - np.eye(3)
    chance /= chance.sum(axis=1, keepdims=True)
    expected = (1 + chance.sum(axis=0)) / 3
    np.testing.assert_allclose(np.bincount(index[:, 0]) / n, expected, atol=5 * 0.5 / n**0.5)


def test_the_budget_is_an_upper_bound():
    def count(rows=None, n_hidden=3, **options):
        rows = clusters() if rows is None else rows
        return passes.Neighborhoods(**options).apply(unjoined(22, n_hidden), data=rows).n_weights

    assert count(n_weights=2) == 2
    assert count() == count(n_weights=10**9) == 60
    assert count(n_weights=10**9, n_links=10**6) == 60 + 190
    assert count(n_hidden=0, n_weights=7, n_links=7) == 7
    assert count(np.ones((1, 22)), n_links=5) == 0


def test_inputs_are_not_linked_to_each_other():
    units = {"a": Unit(role="input"), "b": Unit(role="input"), "y": Unit()}
    step = passes.Neighborhoods((list(units), "hidden"), n_weights=3, n_links=3)
    model = step.apply(Model.from_terms({}, units=units), data=clusters()[:, [0, 4, 1]])
    assert set(model.terms()) == {("y",), ("a", "y"), ("b", "y")}


def test_a_dense_array_of_mostly_zeros_gives_the_same_correlations():
    rows, every = np.random.default_rng(0).random((2000, 5)) < 0.02, np.arange(5)
    found = Dependence(unjoined(5, 0).units, every, rows).strength(every, "correlation")
    np.testing.assert_allclose(found, np.abs(np.corrcoef(rows.T)), atol=1e-9)


@pytest.mark.parametrize("step", [passes.Neighborhoods(n_links=3), passes.XBM()])
def test_the_table_of_a_sparse_file_is_never_made_dense(step, monkeypatch):
    rows = sparse.csr_array(clusters() > 0.9)
    expected = step.apply(unjoined(22, 6), data=rows, rng=0)
    monkeypatch.setattr(Table, "__array__", None)
    original = sparse.csr_array.toarray

    def guarded(matrix, *arguments, **options):
        assert matrix.shape != rows.shape
        return original(matrix, *arguments, **options)

    monkeypatch.setattr(sparse.csr_array, "toarray", guarded)
    assert step.apply(unjoined(22, 6), data=Table(rows), rng=0) == expected


def test_wide_sparse_data_needs_no_square_matrix():
    width, rng = 6000, np.random.default_rng(0)
    rows = sparse.random_array((3000, width - 3), density=0.006, rng=rng).tocsc() > 0
    rows = sparse.hstack([rows, rows[:, [0, 2500, 5000]]])
    tracemalloc.start()
    model = passes.Neighborhoods(n_links=3).apply(unjoined(width, 10), data=rows, rng=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    index, _ = model.factors(2)
    assert index[index[:, 1] < width].tolist() == [[0, 5997], [2500, 5998], [5000, 5999]]
    assert peak < 4 * width**2


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({}, None, "data=X"),
        ({}, np.zeros((0, 2)), "no values"),
        ({}, np.zeros((4, 3)), "3 columns"),
        ({}, [[0, 255]], r"'v\[1\]': found 255"),
        ({}, sparse.csr_array([[0, 255]]), r"'v\[1\]': found 255"),
        ({"between": ("h", "v")}, [[0, 1]], "is hidden"),
        ({"between": ("v", "v")}, [[0, 1]], "in both"),
        ({"n_weights": 3, "n_links": 4}, [[0, 1]], "includes"),
        ({"measure": "corelation"}, [[0, 1]], "correlation"),
    ],
)
def test_neighborhood_faults(options, rows, message):
    with pytest.raises(InvalidValueError, match=message):
        passes.Neighborhoods(**options).apply(unjoined(2, 2), data=rows)


def windows(n_hidden, **options):
    n = int(np.prod(options["shape"]))
    index, _ = passes.ReceptiveFields(**options).apply(unjoined(n, n_hidden), rng=0).factors(2)
    seen = [tuple(index[index[:, 1] == n + j, 0].tolist()) for j in range(n_hidden)]
    return seen, index[index[:, 1] < n]


def test_receptive_fields_tile_the_shape():
    tiles = np.arange(24).reshape(2, 2, 3, 2).transpose(0, 2, 1, 3).reshape(6, 4)
    assert windows(6, shape=(4, 6), size=2)[0] == list(map(tuple, tiles.tolist()))
    for n_hidden in (1, 7, 15, 37):
        seen, _ = windows(n_hidden, shape=(4, 6, 3), size=(2, 2, 9))
        assert len(set(seen)) == min(n_hidden, 15)
        for window in seen:
            places = np.column_stack(np.unravel_index(window, (4, 6, 3)))
            assert len(window) == 12
            assert np.ptp(places, axis=0).tolist() == [1, 1, 2]


@pytest.mark.parametrize(("radius", "count"), [(0, 0), (1, 38), (1.5, 68), (100, 276)])
def test_links_join_near_places(radius, count):
    _, links = windows(1, shape=(4, 6), link_radius=radius)
    assert len(links) == count
    assert (np.hypot(*np.diff(np.unravel_index(links, (4, 6)))) <= radius).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": [3, 3]}, "9 places"),
        ({"shape": 4}, "list of lengths"),
        ({"shape": [2, 2], "size": [1]}, "each axis"),
        ({"shape": [2, 2], "size": 0}, "size"),
    ],
)
def test_receptive_field_faults(options, message):
    with pytest.raises(InvalidValueError, match=message):
        passes.ReceptiveFields(**options).apply(unjoined(4, 2))


def test_hours_of_work_are_refused():
    size = 400_000
    layers = [Units.uniform(Group(role), Unit(role=role), size) for role in ("visible", "hidden")]
    with pytest.raises(BudgetError, match=r"weigh 1.6e\+11 pairs"):
        passes.Neighborhoods().apply(
            assemble(Units.concatenate(layers)), data=sparse.eye_array(2, size)
        )
