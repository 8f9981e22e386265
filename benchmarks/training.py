"""Epochs on MNIST, beside scikit-learn, learnergy, rbms and a plain scipy.sparse script."""

import numpy as np

import pgmbm
from benchmarks import learners
from benchmarks.section import Kernel, Target, figure, in_turn, table, thread_target

VISIBLE, EPOCH = 784, 60_000
#: Hidden units and weights, from Table 1 of Mocanu et al. 2016.
SIZES = {"xbm": (500, 10_790), "wide": (27_000, 387_955), "dense": (500, VISIBLE * 500)}
MODELS = {"xbm": "XBM, 784 x 500", "wide": "XBM, 784 x 27,000", "dense": "dense RBM, 784 x 500"}
OURS, ONE = "pgmbm", "pgmbm, one thread"
SCIKIT, SCIPY, PLAIN = "BernoulliRBM", "pgmbm, scipy backend", "plain script"


def xbm(case, rows):
    n_hidden, n_weights = SIZES[case]
    return pgmbm.xbm(VISIBLE, n_hidden, data=rows, rng=0, n_weights=n_weights)


def contenders(case, rows, shrink):
    """Each gets about a second's work, and never less than ten batches."""

    def first(count):
        return rows[: max(count // shrink, 10 * learners.BATCH)]

    n_hidden, _ = SIZES[case]
    if case == "dense":
        model, some = pgmbm.rbm(VISIBLE, n_hidden, rng=0), first(EPOCH // 2)
        recipe = {"binarize": None, "momentum": learners.MOMENTUM}
        return {
            SCIKIT: learners.scikit_learn(n_hidden, some),
            "learnergy": learners.learnergy(n_hidden, some),
            "rbms": learners.rbms(n_hidden, some),
            OURS: learners.ours(model, first(EPOCH), **recipe),
        }
    model = xbm(case, rows)
    if case == "wide":
        # The rate is scaled down with the fan-in, or so wide a dense machine would diverge.
        rate = learners.RATE * SIZES["xbm"][0] / n_hidden
        return {
            SCIKIT: learners.scikit_learn(n_hidden, first(0), rate),
            OURS: learners.ours(model, first(EPOCH // 2)),
            ONE: learners.ours(model, first(EPOCH // 2), threads=1),
        }
    return {
        SCIKIT: learners.scikit_learn(n_hidden, first(EPOCH // 2)),
        PLAIN: learners.plain_script(model, first(EPOCH)),
        SCIPY: learners.ours(model, first(EPOCH), backend="scipy"),
        OURS: learners.ours(model, first(EPOCH), epochs=10),
        ONE: learners.ours(model, first(EPOCH), epochs=10, threads=1),
    }


def race(case, rows, quick):
    entrants, some = contenders(case, rows, 20 if quick else 1), rows[-1000:]

    def error(learner):
        return float(np.sqrt(np.mean((learner.reconstruct(some) - some) ** 2)))

    untrained = {name: error(learner) for name, learner in entrants.items()}
    # Kernels are compiled, and torch's traced, outside the timing.
    for name, learner in contenders(case, rows, EPOCH).items():
        if name != SCIKIT:
            learner.train()
    seconds = in_turn({name: each.train for name, each in entrants.items()}, 1 if quick else 5)
    found = {}
    for name, learner in entrants.items():
        trained = error(learner)
        assert trained < 0.9 * untrained[name], f"{name} did not learn"
        per_row = seconds[name] / learner.n_rows
        found[name] = {"seconds": per_row, "rows": learner.n_rows, "error": trained}
    return found


def measure(quick):
    rows = learners.mnist()
    return {case: race(case, rows, quick) for case in SIZES}


def tables(result):
    rows = [
        (
            MODELS[case],
            name,
            f"{found['rows']:,}",
            figure(1e6 * found["seconds"]),
            figure(EPOCH * found["seconds"]),
            f"{found['error']:.3f}",
        )
        for case in SIZES
        for name, found in result[case].items()
    ]
    header = ("case", "learner", "rows timed", "µs a row", "seconds an epoch", "error")
    return {"training": table(header, rows)}


def targets(result):
    xbm, wide, dense = (
        {name: found["seconds"] for name, found in result[case].items()} for case in SIZES
    )

    def headline(case, beside, peer, own, goal):
        return Target(f"epoch of {case}", beside, peer / own, goal, is_headline=True)

    scikit, torch = "scikit-learn's dense BernoulliRBM", min(dense["learnergy"], dense["rbms"])
    return [
        headline("an XBM, 784 x 500", scikit, xbm[SCIKIT], xbm[OURS], 25),
        headline("an XBM, 784 x 27,000", scikit, wide[SCIKIT], wide[OURS], 40),
        headline("a dense RBM", scikit, dense[SCIKIT], dense[OURS], 1.8),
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
