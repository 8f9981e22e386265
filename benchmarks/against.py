"""Time this checkout against another commit: `python benchmarks/against.py COMMIT`.

The two take turns, each in processes of its own, and their exact answers must agree. The work uses
only the public API, so this file imports nothing else of the benchmarks.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]


def workloads(backend, threads):
    """name -> a call. One that returns a float returns an exact answer."""
    import networkx as nx
    import numpy as np

    import pgmbm

    def compiled(model):
        return pgmbm.compile(model, backend=backend, threads=threads)

    def epoch(model, n_rows, **options):
        options = {"method": "cd"} | options
        options |= {"epochs": 1, "binarize": "sample", "rng": 0, "progress": False}
        return lambda: compiled(model).fit(rows[:n_rows], **options)

    def exact(name):
        model = pgmbm.load(instances / "uai" / f"{name}.uai")
        return lambda: compiled(model).log_partition(method="exact").value

    @cache
    def trained():
        program = compiled(xbm)
        program.fit(rows, method="cd", epochs=5, momentum=0.9, binarize="sample", rng=0)
        return program

    instances = Path(os.environ["PGMBM_INSTANCES"])
    rows = np.divide(pgmbm.load_dataset("mnist"), 255, dtype=np.float32)
    xbm, wide = (pgmbm.xbm(784, n, data=rows[:5000], rng=0) for n in (500, 27_000))
    torus = nx.convert_node_labels_to_integers(nx.grid_2d_graph(64, 64, periodic=True))
    torus = pgmbm.Model.from_terms(dict.fromkeys(torus.edges, 0.3), unit_type="spin")
    cut = pgmbm.load(instances / "gset" / "G22.txt")
    halves = np.where(np.random.default_rng(0).random((200, 784)) < 0.5, rows[:200].round(), np.nan)
    return {
        "default log Z, trained XBM": lambda: trained().log_partition(rng=0),
        "default marginals, trained XBM": lambda: trained().marginals(rng=0),
        "default samples, trained XBM": lambda: trained().sample(1000, rng=0),
        "default impute, trained XBM": lambda: trained().impute(halves, rng=0),
        "default scores with gaps, trained XBM": lambda: trained().log_prob(halves, rng=0),
        "CD, XBM 784 x 500": epoch(xbm, 60_000, method="cd"),
        "CD, XBM 784 x 27,000": epoch(wide, 10_000, method="cd"),
        "PCD with Adam, XBM 784 x 500": epoch(xbm, 60_000, method="pcd", optimizer="adam"),
        "CD, RBM 784 x 500": epoch(pgmbm.rbm(784, 500, rng=0), 20_000, method="cd"),
        "AIS, XBM 784 x 500": lambda: compiled(xbm).log_partition(method="ais", sweeps=5000, rng=0),
        "Gibbs, 64 x 64 torus": lambda: compiled(torus).trace(10, chains=128, burn_in=2000, rng=0),
        "annealing, G22": lambda: compiled(cut).anneal(reads=64, sweeps=3000, rng=0),
        **{f"exact log Z, {name}": exact(name) for name in ("Grids_11", "DBN_13", "CSP_12")},
    }


def measure(backend, only, cpu):
    warnings.simplefilter("ignore")
    found, clock = {}, time.process_time if cpu else time.perf_counter
    for name, run in workloads(backend, 1 if cpu else None).items():
        if re.search(only, name):
            run()
            began = clock()
            answer = run()
            found[name] = clock() - began, answer if isinstance(answer, float) else None
    return found


def compare(options):
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", options.commit, "pgmbm"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        command, runs = [sys.executable, __file__, *sys.argv[1:], "--child"], {other: [], ROOT: []}
        for _ in range(options.rounds):
            for tree, found in runs.items():
                env = os.environ | {"PYTHONPATH": str(tree)}
                found.append(json.loads(subprocess.check_output(command, env=env)))
    before, after = runs.values()
    print(f"{'seconds: median (least to most)':40}{options.commit:>24}{'this checkout':>24}")
    for name, (_, answer) in before[0].items():
        assert answer is None or math.isclose(answer, after[0][name][1], rel_tol=1e-12), name
        cells = ([run[name][0] for run in side] for side in (before, after))
        shown = (f"{statistics.median(s):.3f} ({min(s):.3f} to {max(s):.3f})" for s in cells)
        print(f"{name:40}" + "".join(f"{cell:>24}" for cell in shown))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--backend", default="numba")
    parser.add_argument("--only", default="", help="the work whose name matches this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="CPU seconds on one thread")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.backend, options.only, options.cpu)))
    else:
        compare(options)
