"""`BoltzmannMachine` beside the `BernoulliRBM` that it stands in for, both at their defaults.

Those are 256 hidden units, batches of 10 and ten epochs. The rows are MNIST's grey levels in
float32, on which BernoulliRBM is at its fastest.
"""

import copy

from benchmarks import learners
from benchmarks.section import Target, figure, in_turn, table

ROWS, BATCHES = 10_000, 300
PEER, OURS = "BernoulliRBM", "BoltzmannMachine"
GOALS = {"fit": 2, "partial_fit": 1, "score_samples": 1}
WORK = {
    "fit": f"ten epochs of {ROWS:,} rows",
    "partial_fit": f"{BATCHES} calls on 10 rows",
    "score_samples": f"{ROWS:,} rows",
}


def measure(quick):
    from sklearn.neural_network import BernoulliRBM

    from pgmbm.interop.sklearn import BoltzmannMachine

    rows, held_out = learners.mnist()[: 1000 if quick else ROWS], learners.mnist()[-1000:] > 0.5
    machines = {PEER: BernoulliRBM(random_state=0), OURS: BoltzmannMachine(random_state=0)}
    BoltzmannMachine(n_iter=1, backend="numba").fit(rows[:1000]).partial_fit(
        rows[:10]
    ).score_samples(rows)

    def race(work, repeats):
        return in_turn({name: lambda m=m: work(m) for name, m in machines.items()}, repeats)

    def in_batches(machine):
        for batch in rows.reshape(-1, 10, rows.shape[1])[:BATCHES]:
            machine.partial_fit(batch)

    result = {"fit": race(lambda machine: machine.fit(rows), 1)}
    # BernoulliRBM's own score is a noisy estimate, so both sets of weights go to one scorer.
    scorer, result["scores"] = copy.copy(machines[OURS]), {}
    for name, machine in machines.items():
        for part in ("components_", "intercept_hidden_", "intercept_visible_"):
            setattr(scorer, part, getattr(machine, part))
        result["scores"][name] = float(scorer.score_samples(held_out).mean())
    result["score_samples"] = race(lambda machine: machine.score_samples(rows), 5)
    return result | {"partial_fit": race(in_batches, 3)}


def tables(result):
    rows = [
        (f"`{method}`, {work}, s", *(figure(result[method][name]) for name in (PEER, OURS)))
        for method, work in WORK.items()
    ]
    scores = (f"{result['scores'][name]:.1f}" for name in (PEER, OURS))
    rows.append(("pseudo-likelihood of held-out rows after `fit`", *scores))
    return {"stand-in": table(("", f"`{PEER}`", f"`{OURS}`"), rows)}


def targets(result):
    return [
        Target(
            f"{OURS}.{method}, at the defaults",
            f"scikit-learn's {PEER}",
            result[method][PEER] / result[method][OURS],
            goal,
            is_headline=method == "fit",
        )
        for method, goal in GOALS.items()
    ]
