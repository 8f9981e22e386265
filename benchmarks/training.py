"""Epochs on MNIST, beside scikit-learn, learnergy, rbms and a plain scipy.sparse script."""

import numpy as np

import pgmbm
from benchmarks import learners
from benchmarks.section import Kernel, Target, figure, in_process, in_turn, table, thread_target

VISIBLE, EPOCH = 784, 60_000
#: Hidden units and weights, from Table 1 of Mocanu et al. 2016.
SIZES = {"xbm": (500, 10_790), "wide": (27_000, 387_955), "dense": (500, VISIBLE * 500)}
MODELS = {"xbm": "XBM, 784 x 500", "wide": "XBM, 784 x 27,000", "dense": "dense RBM, 784 x 500"}
CASES = MODELS | {"avx2": "XBM, 784 x 500, AVX2 alone", "half": "dense RBM, rows half ones"}
#: What holds numba, OpenBLAS and numpy to the instructions of a processor without AVX-512.
AVX2_ALONE = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
OURS, ONE = "pgmbm", "pgmbm, one thread"
SCIKIT, SCIPY, PLAIN = "BernoulliRBM", "pgmbm, scipy backend", "plain script"


def xbm(case, rows):
    n_hidden, n_weights = SIZES[case]
    return pgmbm.xbm(VISIBLE, n_hidden, data=rows, rng=0, n_weights=n_weights)


def contenders(case, rows, shrink):
    """Each gets about a second's work, and never less than ten batches."""

    def first(count):
        return rows[: max(count // shrink, 10 * learners.BATCH)]

    n_hidden, _ = SIZES.get(case, SIZES["xbm"])
    if case in ("dense", "half"):
        model, some = pgmbm.rbm(VISIBLE, n_hidden, rng=0), first(EPOCH // 2)
        recipe = {"binarize": None, "momentum": learners.MOMENTUM}
        peers = {SCIKIT: learners.scikit_learn}
        if case == "dense":
            peers |= {"learnergy": learners.learnergy, "rbms": learners.rbms}
        found = {name: peer(n_hidden, some) for name, peer in peers.items()}
        return found | {OURS: learners.ours(model, first(EPOCH), epochs=2, **recipe)}
    model = xbm("wide" if case == "wide" else "xbm", rows)
    if case == "wide":
        # The rate is scaled down with the fan-in, or so wide a dense machine would diverge.
        rate = learners.RATE * SIZES["xbm"][0] / n_hidden
        return {
            SCIKIT: learners.scikit_learn(n_hidden, first(0), rate),
            OURS: learners.ours(model, first(EPOCH)),
            ONE: learners.ours(model, first(EPOCH), threads=1),
        }
    found = {
        SCIKIT: learners.scikit_learn(n_hidden, first(EPOCH // 2)),
        OURS: learners.ours(model, first(EPOCH), epochs=10),
    }
    if case == "avx2":
        return found
    return found | {
        PLAIN: learners.plain_script(model, first(EPOCH)),
        SCIPY: learners.ours(model, first(EPOCH), backend="scipy"),
        ONE: learners.ours(model, first(EPOCH), epochs=10, threads=1),
    }


def half_ones(rows):
    """Half of the pixels are turned over in every row, which leaves as much to learn."""
    return ((rows > 0.5) ^ (np.random.default_rng(0).random(VISIBLE) < 0.5)).astype(np.float32)


def race(case, quick):
    rows = half_ones(learners.mnist()) if case == "half" else learners.mnist()
    entrants, some = contenders(case, rows, 20 if quick else 1), rows[-1000:]

    def error(learner):
        return float(np.sqrt(np.mean((learner.reconstruct(some) - some) ** 2)))

    untrained = {name: error(learner) for name, learner in entrants.items()}
    # Kernels are compiled, and torch's traced, outside the timing.
    for name, learner in contenders(case, rows, EPOCH).items():
        if name != SCIKIT:
            learner.train()
    seconds = in_turn({name: each.train for name, each in entrants.items()}, 1)
    found = {}
    for name, learner in entrants.items():
        trained = error(learner)
        assert trained < 0.9 * untrained[name], f"{name} did not learn"
        per_row = seconds[name] / learner.n_rows
        found[name] = {"seconds": per_row, "rows": learner.n_rows, "error": trained}
    return found


def measure(quick):
    found = {case: race(case, quick) for case in CASES if case != "avx2"}
    found["avx2"] = in_process(race, "avx2", quick, env=AVX2_ALONE)
    del found["avx2"]["peak"]
    return found


def tables(result):
    rows = [
        (
            CASES[case],
            name,
            f"{found['rows']:,}",
            figure(1e6 * found["seconds"]),
            figure(EPOCH * found["seconds"]),
            f"{found['error']:.3f}",
        )
        for case in CASES
        for name, found in result[case].items()
    ]
    header = ("case", "learner", "rows timed", "µs a row", "seconds an epoch", "error")
    return {"training": table(header, rows)}


def targets(result):
    xbm, wide, dense, avx2, half = (
        {name: found["seconds"] for name, found in result[case].items()} for case in CASES
    )

    def headline(case, beside, peer, own, goal):
        return Target(f"epoch of {case}", beside, peer / own, goal, is_headline=True)

    scikit, torch = "scikit-learn's dense BernoulliRBM", min(dense["learnergy"], dense["rbms"])
    return [
        headline("an XBM, 784 x 500", scikit, xbm[SCIKIT], xbm[OURS], 35),
        Target("epoch of an XBM, 784 x 500, AVX2 alone", scikit, avx2[SCIKIT] / avx2[OURS], 25),
        headline("an XBM, 784 x 27,000", scikit, wide[SCIKIT], wide[OURS], 55),
        headline("a dense RBM", scikit, dense[SCIKIT], dense[OURS], 1.8),
        Target("epoch of a dense RBM, rows half ones", scikit, half[SCIKIT] / half[OURS], 2),
        headline("a dense RBM", "the faster of learnergy and rbms", torch, dense[OURS], 1.2),
        Target(
            "CD on the scipy backend", "a plain scipy.sparse script", xbm[PLAIN] / xbm[SCIPY], 1
        ),
        thread_target("epoch of an XBM, 784 x 27,000", wide[ONE], wide[OURS]),
    ]


def kernels(result):
    """A row of CD-1 takes three fields and two outer products."""
    for case, (_, n_weights) in SIZES.items():
        products = 5 * n_weights
        yield Kernel(
            f"CD-1, {MODELS[case]}",
            "5 multiply-adds a weight and row",
            result[case][OURS]["seconds"],
            (2 * products, "float32"),
            None if case == "dense" else (4 * products, "cache"),
        )
