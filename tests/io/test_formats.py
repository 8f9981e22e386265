import codecs
import contextlib
import gzip
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pgmbm
from pgmbm import Model
from pgmbm.io.models import cnf
from pgmbm.io.models.formats import FORMATS, write
from pgmbm.ir.errors import FileError, InvalidValueError, PgmbmError
from pgmbm.tables.models import load
from tests.strategies import random_states

SAMPLES = {
    "uai": "MARKOV\n2\n2 3\n2\n1 0\n2 1 0\n2\n0.5 1\n6\n1 2 0 4 5 6\n",
    "gset": "4 3\n1 2 1\n2 3 -1\n3 1 1\n",
    "biqmac": "3 5\n1 1 -4\n2 2 -3\n3 3 -7\n1 2 5\n2 3 1\n",
    "qubo": "c note\np qubo 0 4 1 2\n0 0 -1.5\nc links\n0 1 2\n1 2 -3\n",
    "coo": "# vartype=SPIN\n2 2 1e-05\n2 7 2.\n7 2 -0.5\n",
    "cnf": "c note\np  cnf 3  2 \n 1 -2\n3 0 -1 0\n%\n0\n",
    "wcnf": "c note\nh 1 -2 0\n3 2 3 0\n2 -1 0\n",
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def read(content, name="problem.txt", format=None):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(folder / name, format)

    return read


def objective(model, states):
    _, scale, shift = model.notes.objective
    return scale * model.energy(states) + shift


def test_gset_gives_the_cut(read):
    model = read(SAMPLES["gset"])
    assert (model.labels, model.notes.objective[0]) == ((1, 2, 3, 4), "cut")
    assert objective(model, [[1, 1, 1, 1], [-1, 1, 1, 1], [1, -1, 1, 1]]).tolist() == [0, 2, 0]


def test_qubo_gives_its_value(read):
    model = read(SAMPLES["qubo"])
    assert (model.labels, model.notes.objective[0]) == ((0, 1, 2, 3), "qubo")
    assert objective(model, [[1, 0, 0, 0], [1, 1, 1, 1]]).tolist() == [-1.5, -2.5]


def test_a_diagonal_makes_it_a_qubo_whose_pairs_count_twice(read):
    program = pgmbm.compile(read(SAMPLES["biqmac"]), backend="scipy")
    assert program.model.notes.objective[0] == "qubo"
    assert [program.anneal(maximize=m, sweeps=9, rng=0).objective for m in (False, True)] == [
        -11,
        3,
    ]
    assert objective(read("2 1\n2 1 5\n", "no_diagonal.sparse"), [1, 1]) == 10


def test_a_published_qubo_has_its_minimum(instances, read):
    model = read((instances / "hard" / "gka1a.sparse").read_text())
    assert pgmbm.compile(model, backend="scipy").anneal(sweeps=100, rng=0).objective == -3414


def test_coo_adds_repeats_and_skips_nothing(read):
    model = read(SAMPLES["coo"])
    assert model.terms() == {(2,): -1e-05, (2, 7): -1.5}
    assert model.units[7].type == "spin"
    assert read("0 1 1", format="coo-binary").units[1].type == "binary"


@given(st.lists(st.lists(st.sampled_from([1, -1, 2, -2, 3, -3, 4]), max_size=5), max_size=6))
def test_cnf_counts_unsatisfied_clauses(read, clauses):
    body = "".join(f"{literal} " for clause in clauses for literal in [*clause, 0])
    model = read(f"p cnf 4 {len(clauses)}\n{body}")
    states = list(itertools.product([0, 1], repeat=4))
    expected = [
        sum(not any(state[abs(v) - 1] == (v > 0) for v in clause) for clause in clauses)
        for state in states
    ]
    assert objective(model, states).tolist() == expected


LITERALS = st.lists(st.sampled_from([1, -1, 2, -2, 3, -3, 4]), min_size=1, max_size=5)


@pytest.mark.parametrize("header", ["", "p wcnf 4 {} 9\n"])
@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 5, 9]), LITERALS), max_size=5), st.booleans())
def test_wcnf_weighs_unsatisfied_clauses(read, header, clauses, as_sums):
    clauses = [(2, [4]), *((w, [*c, 4] if w == 9 else c) for w, c in clauses)]
    lines = [["h" if w == 9 and not header else w, *c, 0] for w, c in clauses]
    text = header.format(len(lines)) + "\n".join(" ".join(map(str, line)) for line in lines)
    with mock.patch.object(cnf, "LONGEST_TABLE", 1 if as_sums else 10):
        model = read(text, "formula.wcnf")
    states = list(itertools.product([0, 1], repeat=4))
    expected = [
        sum(np.inf if w == 9 else w for w, c in clauses if all(x[abs(v) - 1] != (v > 0) for v in c))
        for x in states
    ]
    assert objective(model, states).tolist() == expected


def test_a_long_clause_needs_no_table(read):
    model = read(f"p cnf 400 1\n-1 {' '.join(map(str, range(400, 1, -1)))} 0")
    assert model.energy(np.eye(400)[:2]).tolist() == [1, 0]


SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blanks": lambda text: "\n" + text.replace("\n", " \n\n").replace(" ", "\t"),
    "no last newline": str.strip,
    "typographic": lambda text: text.replace(" -", "\xa0\u2212"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_files_are_read_and_recognised_however_they_were_saved(read, name):
    expected = read(SAMPLES[name], f"problem.{name}")
    for how, save in SAVED_AS.items():
        assert read(save(SAMPLES[name])) == expected, how


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        ("gset", "3 2\n1 2 1\n", "line 1: .*2 edges, but 1 follow"),
        ("gset", "3 1\n\n0 2 1\n", "line 3: expected a vertex .*1 to 3"),
        ("gset", "3 1\n1 2\n", "line 2: expected a line 'i j weight'"),
        ("gset", "3 1\n1 2 0,5\n", "line 2: expected a weight"),
        ("gset", "1000000000000 0", "line 1: .*vertices are declared"),
        ("gset", "2 2\n1 2 1\n2 2 1\n", "line 3: .*no loops; .*biqmac"),
        ("biqmac", "2 2\n1 2 1\n2 1 1\n", "line 2: .*keep one triangle"),
        ("qubo", "c\nc energy offset = 1,5\np qubo 0 1 0 0\n", "line 2: expected the energy"),
        ("qubo", "0 1 2\n", "line 1: expected the header"),
        ("qubo", "c\np qubo 0 2 0 1\n0 2 1\n", "line 3: expected a node"),
        ("qubo", "p qubo 0 2 1 1\n0 1 1\n", "line 1: .*but 1 follow"),
        ("coo", "0 1 1\n", "line 1: the vartype is missing"),
        ("coo-binary", "\n# vartype=SPIN\n0 1 1\n", "line 2: .*BINARY, found 'SPIN'"),
        ("coo", "# vartype=SPIN\n# vartype=BINARY\n", "line 2: .*SPIN, found 'BINARY'"),
        ("coo-spin", "0 1 1\na b 1\n", "line 2: expected a variable"),
        ("cnf", "p cnf 2 1\n1 3 0\n", "line 2: expected a literal"),
        ("cnf", "p cnf 2 1\n1 2\n", "line 2: expected a 0"),
        ("cnf", "p cnf 2 1\n1 2 0\n0\n", "line 1: .*but 2 follow"),
        ("wcnf", "p wcnf 2 2 9\n9 1 2 0\n", "line 1: .*but 1 follow"),
        ("wcnf", "h 1 2\n3 -1 0\n", "line 2: expected the rest of a clause"),
        ("wcnf", "h 1 2 0\n-3 1 0\n", "line 2: expected a clause's weight"),
        ("wcnf", "h 1 2 0\nx 1 0\n", "line 2: expected h or a weight"),
        ("wcnf", "1 1 0\nh 0\n", "line 2: this hard clause is empty"),
        ("qubo", "c label 0 = [1.5]\np qubo 0 1 1 0\n0 0 1\n", "line 1: a label is"),
        (None, "\nname,age\n", "line 2: no model format"),
    ],
)
def test_faults_name_the_file_and_line(read, format, text, message):
    with pytest.raises(FileError, match=f"problem.txt, {message}"):
        read(text, format=format)


JUNK = [b"", b"\n", b" ", b"0", b"9", b"-", b".", b"e308", b"9" * 12, b"nan", b"c", b"%", b"\xff"]


@pytest.mark.parametrize("name", SAMPLES)
@given(data=st.data())
def test_damaged_files_give_only_our_errors(read, name, data):
    content = SAMPLES[name].encode()
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        end = start + data.draw(st.sampled_from([0, 1, 2, 100]))
        content = content[:start] + data.draw(st.sampled_from(JUNK)) + content[end:]
    for format in (None, name):
        with contextlib.suppress(PgmbmError):
            read(content, format=format)


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_missing_files_and_folders(tmp_path, format):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(FileError, match=path.name):
            load(path, format)


@pytest.mark.parametrize("name", ["out.npz", "out.qubo", "out.coo", "out.coo.gz"])
def test_writing_loses_nothing(tmp_path, name):
    model = Model.from_terms({(): 1 / 3, 0: 1e-20, (0, 1): 0.1, (1, 2): 0.0, (0, 2): -1e30})
    write(model, tmp_path / name)
    assert load((tmp_path / name).rename(tmp_path / "unnamed")) == model


def test_a_graph_is_written_as_a_qubo_with_the_same_energies(tmp_path, read):
    graph, bits = read(SAMPLES["gset"]), np.array(list(itertools.product([0, 1], repeat=4)))
    pgmbm.passes.ToBinary().apply(graph).save(tmp_path / "g.qubo")
    assert (tmp_path / "g.qubo").read_text().startswith("c energy offset = 1.0\nc label 0 = 1\n")
    assert load(tmp_path / "g.qubo").energy(bits).tolist() == graph.energy(2 * bits - 1).tolist()


def test_coo_keeps_lone_units_and_dimod_reads_it(tmp_path, read):
    coo = pytest.importorskip("dimod.serialization.coo")
    model = Model.from_terms({(): 2, (9, 4): 1e-7, (5, 5): 0}, unit_type="spin")
    write(model, tmp_path / "out.coo")
    theirs = coo.loads((tmp_path / "out.coo").read_text())
    assert (set(theirs.variables), theirs.get_quadratic(4, 9)) == ({4, 5, 9}, -1e-7)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (Model.from_terms({"a": 1}, unit_type="spin"), "out.qubo", "not all binary"),
        (Model.from_terms({("a", "b", "c"): 1}), "out.qubo", "above order 2"),
        (Model.from_terms({}, tables={"a": [0, 1]}), "out.coo", "tables"),
        (Model.from_terms({"a": 1}), "out.cnf", "only read"),
        (Model.from_terms({"a": 1}), "out.txt", "names no format"),
    ],
)
def test_a_model_that_does_not_fit_is_not_written(tmp_path, model, name, message):
    with pytest.raises(InvalidValueError, match=message):
        write(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


def plain_objective(path, value):
    """The objective at {label: value}, straight from the text."""
    lines = path.read_text().split("%")[0].splitlines()
    rows = [line.split() for line in lines if line.strip() and line[0] not in "cp"]
    if path.suffix == ".cnf":
        clauses = [[int(word) for word in row[:-1]] for row in rows]
        return sum(not any(value[abs(v)] == (v > 0) for v in clause) for clause in clauses)
    terms = [(value[int(r[0])], value[int(r[1])], float(r[2])) for r in rows if len(r) == 3]
    return sum(w * (a * b if path.suffix == ".qubo" else a != b) for a, b, w in terms)


@pytest.mark.parametrize("folder", ["gset", "qubo", "cnf"])
def test_published_problems(instances, folder):
    paths = sorted(set((instances / folder).iterdir()) - {instances / "qubo" / "coo_qubo.qubo"})
    assert paths
    for path in paths:
        model = load(path)
        (state,) = random_states(model, np.random.default_rng(0), 1)
        expected = plain_objective(path, dict(zip(model.labels, state.tolist(), strict=True)))
        assert objective(model, state) == pytest.approx(expected), path.name


def test_a_truncated_published_file_is_refused(instances):
    with pytest.raises(FileError, match="line 1"):
        load(instances / "qubo" / "coo_qubo.qubo")
