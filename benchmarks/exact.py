"""Exact inference on the UAI models in $PGMBM_INSTANCES, against published answers and peers.

    python benchmarks/exact.py --check    every model against its published answers
    python benchmarks/exact.py            times beside dwave-samplers, cotengra and pyAgrum

Each model and solver runs in a process of its own, under a cap on time and memory. Times cover
planning and solving, but not imports, reading the file or compiling. Timings are kept under
runs/exact/, so a run resumes where it stopped; --fresh discards them.
"""

import argparse
import contextlib
import csv
import json
import math
import os
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pgmbm import Model
from pgmbm.infer import exact
from pgmbm.io.models.uai import read_evidence, read_model
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.condition import condition
from pgmbm.ir.errors import BudgetError
from pgmbm.ir.parameters import parameters

RESULTS = Path(__file__).parents[1] / "runs" / "exact"
MEMORY_CAP = 12 * 2**30
#: Minimum fill finds width 29 on these, where a sweep finds 20.
GRIDS = ("Grids_15", "Grids_17")
PEERS = {"log_z": ("dwave", "cotengra"), "marginals": ("dwave", "pyagrum")}
NO_ROW = np.empty((1, 0))


def instances():
    return Path(os.environ["PGMBM_INSTANCES"])


def read_csv(name):
    with (instances() / name).open() as file:
        return list(csv.DictReader(file))


def widths():
    return {Path(row["file"]).stem: int(row["minfill_width"]) for row in read_csv("uai/index.csv")}


def must_be_solved(name):
    return widths()[name] <= 26 or name in GRIDS


def load(name):
    """The model, its observed units and one row of their values."""
    model = read_model(instances() / "uai" / f"{name}.uai")
    paths = sorted((instances() / "uai").glob(f"{name}.*evid"))
    evidence = read_evidence(paths[0], model) if paths else {}
    observed = sorted((model.units.index(label), value) for label, value in evidence.items())
    units, values = np.array(observed).reshape(-1, 2).T
    return model, units.astype(np.int64), values[None]


def state_probabilities(model, means):
    """Slot means as the probability of every state of every unit, end to end."""
    parts = np.split(means, model.units.first_slot[1:])
    return np.concatenate([p if len(p) > 1 else [1 - p[0], p[0]] for p in parts])


def published_marginals(path):
    tokens, found = iter(path.read_text().split()[2:]), []
    for count in tokens:
        found += [float(next(tokens)) for _ in range(int(count))]
    return np.array(found)


def check(name, backend="numba"):
    """Solve one model, and say which of its published answers are met."""
    model, clamped, row = load(name)
    theta, start, met = parameters(model), time.perf_counter(), {}
    try:
        engine = exact.prepare(model, clamped, backend=backend)
        probabilities = state_probabilities(model, exact.marginals(engine, theta, row)[0][0])
        score = -model.energy(exact.most_probable(engine, theta, row)[0])
        log_z = exact.log_partition(engine, theta, row)[0]
    except BudgetError:
        return {"cost": "refused", "met": met, "seconds": time.perf_counter() - start}
    for answer in read_csv("answers.csv"):
        quantity, value = answer["quantity"], answer["value"]
        if answer["file"] != f"uai/{name}.uai":
            continue
        if quantity == "marginals":
            met["marginals"] = np.allclose(
                probabilities, published_marginals(instances() / value), rtol=0, atol=2e-6
            )
        elif quantity.startswith("MAP"):
            met["MAP"] = bool(score >= float(value) - 1e-6)
        else:
            base = math.log(10) if quantity == "log10_Z" else 1
            met["log Z"] = math.isclose(log_z / base, float(value), rel_tol=6e-6)
    return {"cost": str(engine.cost), "met": met, "seconds": time.perf_counter() - start}


# A solver takes a model with its evidence applied, and does what is not timed. It returns a
# function that gives log Z or all state probabilities, or None if it cannot take the model.


def pgmbm_solver(model, task):
    def solve():
        engine, theta = exact.prepare(model, [], backend="numba"), parameters(model)
        if task == "log_z":
            return exact.log_partition(engine, theta, NO_ROW)[0]
        return exact.marginals(engine, theta, NO_ROW)[0][0]

    solve()
    return solve


def dwave_solver(model, task):
    """It is given, free of charge, the better of its own order and one from our search."""
    import dimod
    from dwave.samplers import TreeDecompositionSampler
    from dwave.samplers.tree.utilities import elimination_order_width, min_fill_heuristic

    from pgmbm.infer.exact.backends import MACHINES
    from pgmbm.lower.elimination.search import find_order

    groups = model.table_groups
    if any(
        g.order > 2 or max(g.weights.shape[1:]) > 2 or np.isinf(g.weights).any() for g in groups
    ):
        return None
    bqm = dimod.BQM(dict.fromkeys(range(model.n_units), 0.0), {}, 0.0, "BINARY")
    offset = model.offset
    for scope, table in tables(model):
        offset += table.flat[0]
        bqm.add_linear(scope[-1], table.flat[0] - table.flat[1])
        if len(scope) == 2:
            bqm.add_linear(scope[0], table[0, 0] - table[1, 0])
            bqm.add_quadratic(*scope, table[0, 1] + table[1, 0] - table[0, 0] - table[1, 1])
    ours = find_order(primal_edges(model), np.ones(model.n_units), MACHINES["numba"], float, 0.2)
    orders = ours.units.tolist(), list(min_fill_heuristic(bqm)[1])
    order = min(orders, key=lambda order: elimination_order_width(bqm, order))

    def solve():
        options = {"elimination_order": order, "beta": 1.0, "marginals": task == "marginals"}
        info = TreeDecompositionSampler().sample(bqm, num_reads=1, **options).info
        if task == "log_z":
            return info["log_partition_function"] + offset
        return [info["variable_marginals"][unit] for unit in range(model.n_units)]

    return solve


def cotengra_solver(model, task, preset):
    import cotengra

    scopes, logs = zip(*tables(model), strict=True)
    inputs = [tuple(map(cotengra.get_symbol, scope)) for scope in scopes]
    arrays = [np.exp(table - table.max()) for table in logs]
    alone = np.setdiff1d(np.arange(model.n_units), np.concatenate(scopes))
    offset = model.offset + sum(t.max() for t in logs) + np.log(model.units.n_states[alone]).sum()

    def solve():
        shapes = [array.shape for array in arrays]
        tree = cotengra.array_contract_tree(inputs, (), shapes=shapes, optimize=preset)
        if tree.max_size() * 8 > MEMORY_CAP:
            raise MemoryError
        mantissa, exponent = tree.contract(arrays, strip_exponent=True)
        return np.log(mantissa) + exponent * math.log(10) + offset

    return solve


def pyagrum_solver(model, task):
    import pyagrum

    field = pyagrum.MarkovRandomField()
    for unit, n_states in enumerate(model.units.n_states.tolist()):
        field.add(f"u{unit}", n_states)
    given = dict(tables(model))
    for unit, n_states in enumerate(model.units.n_states.tolist()):
        given.setdefault((unit,), np.zeros(n_states))
    for scope, table in given.items():
        factor = field.addFactor([f"u{unit}" for unit in scope])
        # Its first variable runs fastest.
        axes = [scope.index(int(name[1:])) for name in reversed(factor.names)]
        factor.fillWith(np.exp(table - table.max()).transpose(axes).ravel().tolist())

    def solve():
        inference = pyagrum.ShaferShenoyMRFInference(field)
        inference.makeInference()
        found = [inference.posterior(f"u{unit}").toarray() for unit in range(model.n_units)]
        return np.concatenate([p if len(p) > 2 else p[1:] for p in found])

    return solve


SOLVERS = {
    "pgmbm": pgmbm_solver,
    "dwave": dwave_solver,
    "cotengra-greedy": lambda model, task: cotengra_solver(model, task, "greedy"),
    "cotengra-random-greedy": lambda model, task: cotengra_solver(model, task, "random-greedy"),
    "cotengra-auto": lambda model, task: cotengra_solver(model, task, "auto"),
    "pyagrum": pyagrum_solver,
}


def tables(model):
    for group in model.table_groups:
        yield from zip(map(tuple, group.index.tolist()), group.weights, strict=True)


def time_solver(name, task, solver, cap):
    """The median of as many as five runs that fit in half a second, and the answer."""
    model, clamped, row = load(name)
    solve = SOLVERS[solver](condition(model, clamped, row[0]), task)
    if solve is None:
        return {"status": "n/a"}
    times = []
    while len(times) < 5 and sum(times) < 0.5:
        signal.setitimer(signal.ITIMER_REAL, cap)  # unhandled, so it also ends compiled code
        start = time.perf_counter()
        try:
            answer = solve()
        except MemoryError:
            return {"status": "memory"}
        times.append(time.perf_counter() - start)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {
        "status": "ok",
        "seconds": statistics.median(times),
        "answer": np.ravel(answer).tolist(),
    }


def time_start_up():
    """Of the first answers in a process: loading the kernels, or compiling them."""
    start = time.perf_counter()
    grid = {(i, j): 0.1 for i in range(100) for j in (i + 1, i + 10)}
    pgmbm_solver(Model.from_terms(grid), "marginals")
    return {"seconds": time.perf_counter() - start}


def in_subprocess(function, *arguments, environment=None):
    command = [sys.executable, __file__, "--worker", json.dumps([function.__name__, *arguments])]
    with tempfile.TemporaryFile("w+") as output:
        # A peer's own pool of processes would outlive it, so its whole session is ended.
        worker = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            code = worker.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().splitlines()
    if code == -signal.SIGALRM:
        return {"status": "time"}
    if code:
        return {"status": "failed", "error": lines[-1:]}
    return json.loads(next(line for line in lines if line.startswith('{"')))


def work(request):
    function, *arguments = json.loads(request)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    result = {f.__name__: f for f in (check, time_solver, time_start_up)}[function](*arguments)
    print(json.dumps(result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))


def measure(name, task, solver, cap):
    path = RESULTS / f"{name}.{task}.{solver}.json"
    if not path.exists():
        result = in_subprocess(time_solver, name, task, solver, cap)
        if result["status"] in ("time", "memory"):
            result["seconds"] = cap
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def best_of(name, task, peer, ours, cap):
    """A peer's best time, or None, and how to print it. Each variant is capped at the best yet."""
    best, shown = None, "n/a"
    for solver in (solver for solver in SOLVERS if solver.startswith(peer)):
        result = measure(name, task, solver, best or cap)
        if result["status"] == "ok" and not np.allclose(result["answer"], ours, atol=1e-6):
            result = {"status": "wrong"}
        if "seconds" not in result:
            shown = shown if best else result["status"]
        elif best is None or result["seconds"] < best:
            best = result["seconds"]
            shown = f"{'' if result['status'] == 'ok' else '>'}{best:.3f}"
    return best, shown


def compare(names, cap):
    RESULTS.mkdir(parents=True, exist_ok=True)
    for task, peers in PEERS.items():
        print(
            f"\n{task + ', seconds':22}" + "".join(f"{x:>10}" for x in ("pgmbm", *peers, "ratio"))
        )
        ratios = {peer: [] for peer in (*peers, "the faster")}
        for name in names:
            ours = measure(name, task, "pgmbm", 60)
            found = {peer: best_of(name, task, peer, ours["answer"], cap) for peer in peers}
            times = {peer: seconds for peer, (seconds, _) in found.items() if seconds}
            if times:
                times["the faster"] = min(times.values())
            for peer, seconds in times.items():
                ratios[peer].append(seconds / ours["seconds"])
            cells = [f"{ours['seconds']:.3f}", *(shown for _, shown in found.values())]
            cells.append(f"{ratios['the faster'][-1]:.1f}" if times else "")
            print(f"{name:22}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
        for peer, values in filter(lambda item: item[1], ratios.items()):
            mean = statistics.geometric_mean(values)
            print(
                f"against {peer}: {mean:.1f}x over {len(values)} models, least {min(values):.1f}x"
            )
    print(f"\n> marks a lower bound: stopped at {cap:g} s or {MEMORY_CAP >> 30} GiB.")
    print("A peer that failed, or gave a wrong answer, is left out of that model's ratios.")
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        cold, warm = (in_subprocess(time_start_up, environment=environment) for _ in range(2))
    print(f"Start-up: {cold['seconds']:.1f} s to compile once, then {warm['seconds']:.1f} s.")


def check_all(names):
    failures = 0
    for name in names:
        result = in_subprocess(check, name)
        if "met" not in result:
            sys.exit(f"{name}: {result}")
        is_missing = result["cost"] == "refused" and must_be_solved(name)
        is_good = all(result["met"].values()) and result["peak"] < 4e9 and not is_missing
        failures += not is_good
        answers = ", ".join(f"{'' if ok else 'NOT '}{what}" for what, ok in result["met"].items())
        print(
            f"{name:19}{'ok' if is_good else 'FAILED':7}{result['seconds']:6.1f} s"
            f"{result['peak'] / 1e6:6.0f} MB  {answers:22} {result['cost']}",
            flush=True,
        )
    sys.exit(f"{failures} models failed" if failures else 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help="names such as Grids_11; by default all")
    parser.add_argument("--check", action="store_true", help="compare with published answers")
    parser.add_argument("--fresh", action="store_true", help="discard the timings kept")
    parser.add_argument("--cap", type=float, default=6.0, help="seconds allowed to a peer")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker)
    if not os.environ.get("PGMBM_INSTANCES"):
        parser.error("set PGMBM_INSTANCES to the folder that holds answers.csv and uai/")
    if options.check:
        return check_all(options.models or widths())
    if options.fresh:
        shutil.rmtree(RESULTS, ignore_errors=True)
    wide = [name for name, width in widths().items() if width >= 18 and must_be_solved(name)]
    return compare(options.models or wide, options.cap)


if __name__ == "__main__":
    main()
