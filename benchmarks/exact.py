"""Exact inference on the wide UAI models, beside dwave-samplers, cotengra and pyAgrum.

Each solver runs in a forked process, under a cap on time and memory. Times cover planning and
solving, but not imports, reading the file or compiling.
"""

import contextlib
import multiprocessing
import os
import resource
import signal
import statistics
import time
from functools import partial
from importlib import import_module

import numpy as np

import pgmbm
from benchmarks import uai
from benchmarks.exact_solvers import MEMORY_CAP, NO_ROW, PEERS, pgmbm_solver
from benchmarks.section import Kernel, Target, figure, in_turn, table, thread_target
from pgmbm.infer import exact
from pgmbm.ir.condition import condition
from pgmbm.ir.parameters import parameters

MIN_WIDTH = 18
#: A peer is stopped at this many seconds, and counted as if it had finished then.
CAPS = {"log_z": 2.0, "marginals": 1.0}
#: How many of the costliest models are also timed on one thread.
LARGER_CASES = 5
#: A larger sum than any of those.
RBM = (784, 22)
# A forked process takes several runs to make the pages that it inherits its own.
_MOST_RUNS, _SECONDS_OF_RUNS = 41, 0.7


def load(name):
    model, clamped, row = uai.load(name)
    return condition(model, clamped, row[0])


def _time_solver(solver, model, task, cap, pipe):
    os.setsid()
    resource.setrlimit(resource.RLIMIT_DATA, (2 * MEMORY_CAP, 2 * MEMORY_CAP))
    solve, times = solver(model, task), []
    while solve and len(times) < _MOST_RUNS and sum(times) < _SECONDS_OF_RUNS:
        signal.setitimer(signal.ITIMER_REAL, cap)  # unhandled, so it also ends compiled code
        began = time.perf_counter()
        try:
            answer = solve()
        except MemoryError:
            signal.raise_signal(signal.SIGALRM)
        times.append(time.perf_counter() - began)
        signal.setitimer(signal.ITIMER_REAL, 0)
        pipe.send((statistics.median(times), answer))


def timed(solver, model, task, cap):
    """(median seconds, answer); (cap, None) if stopped; None if it cannot take the model."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_time_solver, args=(solver, model, task, cap, theirs))
    child.start()
    found = None
    try:
        while child.is_alive() or ours.poll():
            if ours.poll(0.05):
                found = ours.recv()
    finally:
        # A peer's own pool of processes would outlive it, so its whole session is ended.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return found or ((cap, None) if child.exitcode == -signal.SIGALRM else None)


def race(model, task):
    """Only the fastest peer counts, so each is stopped once it is well behind the best so far."""
    pgmbm_solver(model, task)()
    seconds, truth = timed(pgmbm_solver, model, task, 60)
    best = None
    for peer, variants in PEERS[task].items():
        for solver in variants:
            # A first run may be slowed by what the solver imports or starts.
            cap = min(CAPS[task], 1.5 * best["seconds"] + 0.3) if best else CAPS[task]
            if (found := timed(solver, model, task, cap)) is None:
                continue
            if found[1] is not None and not np.allclose(np.ravel(found[1]), truth, 0, 1e-6):
                print(f"{peer} disagrees, and is left out", flush=True)
            elif best is None or found[0] < best["seconds"]:
                best = {"name": peer, "seconds": found[0], "is_stopped": found[1] is None}
    return {"seconds": seconds, "peer": best}


def on_threads(model, repeats):
    """The sum alone, from a plan already made; and its size, if it is an elimination."""
    engines = {str(n): exact.prepare(model, [], backend="numba", threads=n) for n in (1, 2)}
    theta = parameters(model)
    sums = {n: partial(exact.log_partition, engine, theta, NO_ROW) for n, engine in engines.items()}
    assert sums["1"]() == sums["2"]()
    steps = getattr(engines["2"].plan.structure, "schedule", None)
    return in_turn(sums, repeats) | {"entries": steps and float(steps.work.sum())}


def measure(quick):
    for library in ("cotengra", "dwave.samplers", "pyagrum"):
        import_module(library)
    wide = [n for n, width in uai.widths().items() if width >= MIN_WIDTH and uai.must_be_solved(n)]
    models = {name: load(name) for name in (wide[::8] if quick else wide)}
    result = {task: {name: race(model, task) for name, model in models.items()} for task in PEERS}
    costliest = sorted(models, key=lambda name: -result["log_z"][name]["seconds"])[:LARGER_CASES]
    result["threads"] = {name: on_threads(models[name], 1 if quick else 7) for name in costliest}
    result["rbm"] = on_threads(pgmbm.rbm(*RBM, rng=0), 1 if quick else 7)
    return result


def ratios(found):
    return {name: f["peer"]["seconds"] / f["seconds"] for name, f in found.items() if f["peer"]}


def tables(result):
    def cells(found):
        if (peer := found["peer"]) is None:
            return figure(1e3 * found["seconds"]), "none", ""
        over = "over " * peer["is_stopped"]
        theirs = f"{over}{figure(1e3 * peer['seconds'])}" + f", {peer['name']}" * (not over)
        ratio = f"{over}{figure(peer['seconds'] / found['seconds'])}x"
        return figure(1e3 * found["seconds"]), theirs, ratio

    rows = [
        (name, *cells(found), *cells(result["marginals"][name]))
        for name, found in result["log_z"].items()
    ]
    beside = ("the faster peer", "speed")
    return {"exact": table(("model", "log Z, ms", *beside, "marginals, ms", *beside), rows)}


def targets(result):
    log_z, marginals = (list(ratios(result[task]).values()) for task in PEERS)
    peers, mean = "the faster of dwave-samplers and cotengra", statistics.geometric_mean
    one, two = (mean(found[count] for found in result["threads"].values()) for count in "12")
    return [
        Target(
            f"exact log Z, mean of {len(log_z)} UAI models", peers, mean(log_z), 4, is_headline=True
        ),
        Target("exact log Z, the least of them", peers, min(log_z), 3),
        Target(
            "exact marginals, mean",
            "the faster of dwave-samplers and pyAgrum",
            mean(marginals),
            None,
        ),
        thread_target(f"exact sums, the {len(result['threads'])} costliest UAI models", one, two),
        thread_target(
            "exact sum, RBM {} x {}".format(*RBM), result["rbm"]["1"], result["rbm"]["2"]
        ),
    ]


def kernels(result):
    found = [each for each in result["threads"].values() if each["entries"]]
    entries, seconds = (sum(each[key] for each in found) for key in ("entries", "2"))
    yield Kernel(
        f"elimination, the {len(found)} costliest UAI models",
        "for each entry of a product, 2 operations, and 4 bytes written and read again",
        seconds,
        (2 * entries, "float64"),
        (8 * entries, "cache"),
    )
    sums = RBM[0] * 2 ** RBM[1]
    yield Kernel(
        "enumeration, RBM {} x {}".format(*RBM),
        "for each visible unit and hidden state, 3 operations, and 8 bytes read",
        result["rbm"]["2"],
        (3 * sums, "float64"),
        (8 * sums, "cache"),
    )
