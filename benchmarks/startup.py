"""How long commands take to start, and what a first run spends compiling."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.section import ROOT, Target, in_process, in_turn, instances, table

SMALL_MODEL = "Grids_12"
#: Half of the seconds that version 0.1.0 took, on an AMD EPYC.
GOALS = {
    "run specs/xbm_digits.yaml": 4.5,
    "run specs/xbm_mnist.yaml": 5.3,
    "marginals Grids_15.uai": 8.6,
}
#: A few epochs call the same kernels as all of them.
JOBS = {
    "run specs/xbm_digits.yaml": [],
    "run specs/xbm_mnist.yaml": ["--set", "train.epochs=10"],
    "anneal G22.txt": [],
    "marginals Grids_15.uai": [],
}


def _python(*words):
    done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, check=True)
    return done.stdout


def compiling(words):
    """Seconds that a command spends in numba's compiler, which also loads what is cached."""
    from numba.core import event

    spent, sys.argv = [0.0], ["pgmbm", *words, "--json"]
    with (
        Path(os.devnull).open("w") as sys.stdout,
        event.install_timer("numba:compiler_lock", spent.append),
    ):
        try:
            runpy.run_module("pgmbm")
        except SystemExit as end:
            if end.code:
                raise
    sys.stdout = sys.__stdout__
    return {"seconds": sum(spent)}


def first_and_second_run(job):
    command, name = job.split()
    path = ROOT / name if command == "run" else next(instances().glob(f"*/{name}"))
    with tempfile.TemporaryDirectory() as folder:
        words = [command, str(path), *JOBS[job]]
        words += ["--out", f"{folder}/out"] if command == "run" else ["--backend", "numba"]
        cache = {"NUMBA_CACHE_DIR": f"{folder}/cache"}
        return [in_process(compiling, words, env=cache)["seconds"] for _ in range(2)]


def measure(quick):
    log_z = ("-m", "pgmbm", "logz", str(instances() / "uai" / f"{SMALL_MODEL}.uai"), "--json")
    assert json.loads(_python(*log_z))["exact"]
    commands = {
        "import": partial(_python, "-c", "import pgmbm"),
        "help": partial(_python, "-m", "pgmbm", "--help"),
        "logz": partial(_python, *log_z),
    }
    jobs = list(JOBS)[:2] if quick else JOBS
    return {
        "commands": in_turn(commands, 1 if quick else 5),
        "compiling": {job: first_and_second_run(job) for job in jobs},
    }


def tables(result):
    rows = [
        (f"`pgmbm {job}`", *(f"{s:.1f}" for s in both)) for job, both in result["compiling"].items()
    ]
    return {
        "startup": table(("command", "compiling on the first run, s", "loading later, s"), rows)
    }


def targets(result):
    seconds, limit = result["commands"], partial(Target, beside="", unit=" s", at_most=True)
    return [
        limit("`import pgmbm`", value=seconds["import"], goal=0.5),
        limit("`pgmbm --help`", value=seconds["help"], goal=0.5),
        limit(f"`pgmbm logz {SMALL_MODEL}.uai`", value=seconds["logz"], goal=1.5),
        *(
            limit(f"compiling, in a first `pgmbm {job}`", value=first, goal=GOALS[job])
            for job, (first, _) in result["compiling"].items()
            if job in GOALS
        ),
    ]
