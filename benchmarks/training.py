"""One epoch of training on MNIST, beside scikit-learn's BernoulliRBM.

Every learner gets the same 60,000 float32 rows, 500 hidden units, batches of 100 and all cores.
Whole calls of `fit` are timed, with their checks and set-up, and divided by their epochs. pgmbm
runs CD-1 with momentum and weight decay. scikit-learn takes grey levels as they are, so sampling
them afresh for each batch, as the paper's recipe does, has a row of its own.
"""

import argparse
import statistics
import time

import numpy as np
from sklearn.neural_network import BernoulliRBM

import pgmbm

HIDDEN, BATCH, WEIGHTS = 500, 100, 10_790


def scikit_learn(rows, epochs):
    machine = BernoulliRBM(HIDDEN, learning_rate=0.05, batch_size=BATCH, n_iter=epochs)
    machine.set_params(random_state=0).fit(rows)
    assert machine.components_.dtype == np.float32

    def reconstruct(some):
        field = machine.transform(some) @ machine.components_ + machine.intercept_visible_
        return (1 + np.tanh(field / 2)) / 2

    return reconstruct


def ours(model, binarize=None):
    def fit(rows, epochs):
        program = pgmbm.compile(model, backend="numba")
        program.fit(rows, epochs=epochs, batch_size=BATCH, binarize=binarize, rng=0, progress=False)
        return program.reconstruct

    return fit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    rows = np.divide(pgmbm.load_dataset("mnist"), 255, dtype=np.float32)
    xbm = pgmbm.xbm(784, HIDDEN, data=rows, rng=0, n_weights=WEIGHTS)
    learners = {
        "scikit-learn, dense": scikit_learn,
        "pgmbm, dense": ours(pgmbm.rbm(784, HIDDEN, rng=0)),
        "pgmbm, XBM": ours(xbm),
        "pgmbm, XBM, binarizing afresh": ours(xbm, "sample"),
    }
    for name, fit in learners.items():
        began = time.perf_counter()
        fit(rows[:BATCH], 1)
        print(f"{name}: start-up {time.perf_counter() - began:.1f} s")

    some = rows[:1000]
    seconds, errors = {name: [] for name in learners}, {}
    for _ in range(arguments.repeats):
        for name, fit in learners.items():
            began = time.perf_counter()
            reconstruct = fit(rows, arguments.epochs)
            seconds[name].append((time.perf_counter() - began) / arguments.epochs)
            errors[name] = np.sqrt(np.mean((reconstruct(some) - some) ** 2))
            assert errors[name] < np.sqrt(some.var(axis=0).mean()), f"{name} did not learn"

    print("\n| learner | seconds an epoch | µs a row | speed | reconstruction RMSE |")
    print("| --- | --- | --- | --- | --- |")
    peer = statistics.median(seconds["scikit-learn, dense"])
    for name, times in seconds.items():
        median = statistics.median(times)
        figures = f"{median:.3f} | {1e6 * median / len(rows):.1f} | {peer / median:.1f}x"
        print(f"| {name} | {figures} | {errors[name]:.3f} |")


if __name__ == "__main__":
    main()
