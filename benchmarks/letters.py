"""The letter experiment of Farguell et al. (2006, section 5): prints its two tables as Markdown.

Every run is cached under runs/, so an interrupted experiment goes on where it stopped.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pgmbm
from pgmbm import Model, Unit, passes
from pgmbm.io.files import replacing
from pgmbm.ir.arguments import Array
from pgmbm.tables.datasets import CODE_BITS, LETTERS, SIDE

PIXELS = SIDE**2
ETA, ALPHA, TOLERANCE = 0.2, 0.1, 0.05
#: Noise: accuracy in percent of the paper's Boltzmann machine, and of its perceptron.
PAPER_ACCURACY = {
    0.10: (97.25, 60.38),
    0.15: (96.87, 68.77),
    0.20: (94.58, 83.49),
    0.25: (94.05, 88.55),
    0.30: (86.90, 84.87),
}
#: Method: the paper's mean epochs, and its seconds an epoch.
PAPER_EFFORT = {"exact": (11, 4.39), "annealing": (45, 586.68)}
#: The paper gives no schedule. This one cools for 10 sweeps, and measures over 10.
ANNEALING = {"temperatures": np.geomspace(10, 1, 10).tolist(), "k": 10}

Settings = dict[str, Any]


def grid(**choices: Sequence[Any]) -> list[Settings]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


CODES = ["bits", "category"]
RECIPES = grid(code=CODES, spread=[0.01, 1.0], weight_decay=[0.01, 1.0])
PERCEPTRONS = [
    *grid(code=CODES, width=[5, 50], activation=["identity", "tanh"], alpha=[1e-4, 1]),
    *grid(code=CODES, width=[250], activation=["tanh"], alpha=[1e-4]),
]


class Size(NamedTuple):
    noises: Sequence[float] = tuple(PAPER_ACCURACY)
    hidden: Sequence[int] = (0, 1, 2)
    seeds: int = 3
    copies: int = 100
    max_epochs: int = 200
    #: The step through the lists of candidate settings.
    stride: int = 1


QUICK = Size(noises=(0.2,), hidden=(1,), seeds=1, copies=2, max_epochs=4, stride=5)


@dataclass(frozen=True)
class Case:
    """One draw of the data. The seed also draws the initial weights."""

    noise: float
    seed: int
    copies: int
    max_epochs: int
    scored_on: str = "test"

    def rows(self, split: str, code: str) -> Array:
        return _rows(split, code, self.noise, self.copies, self.seed)


class Outcome(NamedTuple):
    accuracy: float
    epochs: int
    seconds: float
    converged: bool


@lru_cache(4)
def _rows(split: str, code: str, noise: float, copies: int, seed: int) -> Array:
    """With every bit as a spin."""
    rows = pgmbm.load_dataset("letters", split, noise=noise, code=code, copies=copies, seed=seed)
    spins = 2 * rows.astype(np.int8) - 1
    if code == "category":
        spins[:, PIXELS] = rows[:, PIXELS]
    return spins


def machine(code: str, hidden: int, spread: float, rng: np.random.Generator) -> Model:
    """Fully connected, with weights and biases uniform in [-spread, spread]."""
    units = {("x", i): Unit("spin", role="input") for i in range(PIXELS)}
    if code == "bits":
        units |= {("y", i): Unit("spin") for i in range(CODE_BITS)}
    else:
        units["y", 0] = Unit("categorical", states=len(LETTERS))
    units |= {("h", i): Unit("spin", role="hidden") for i in range(hidden)}
    model = passes.AllFactors(order=2).apply(Model.from_terms({}, units=units), rng=rng)
    for order in (1, 2):
        index, _ = model.factors(order)
        model = model.with_factors(index, rng.uniform(-spread, spread, len(index)))
    return model


def boltzmann(case: Case, code: str, hidden: int, spread: float, **training: Any) -> Outcome:
    rng = np.random.default_rng(case.seed)
    # Each method has one core and its quicker backend: so few free units give numba no edge.
    backend = "scipy" if training["method"] == "exact" else "auto"
    program = pgmbm.compile(machine(code, hidden, spread, rng), backend=backend, threads=1)
    with warnings.catch_warnings():
        # Codes 24 to 31 are unused, so some optima are infinite; runs cut off are in the tables.
        warnings.filterwarnings("ignore", "the best weight is infinite|the moments are not met")
        # The paper's recipe is run to its end, even where it collapses.
        training |= {} if training["method"] == "exact" else {"checks": 0}
        history = program.fit(
            case.rows("train", code), epochs=case.max_epochs, rng=rng, progress=False, **training
        )
    rows = case.rows(case.scored_on, code)
    is_right = (program.predict(rows[:, :PIXELS]) == rows[:, PIXELS:]).all(axis=1)
    # The first epoch may compile kernels.
    seconds = float(np.mean([epoch.seconds for epoch in history[1:] or history]))
    return Outcome(100 * is_right.mean(), len(history), seconds, history.converged)


def literal(case: Case, hidden: int, method: str) -> Outcome:
    """The paper's recipe. Its gradient is a sum over the patterns, where `fit`'s is their mean."""
    count = len(LETTERS) * case.copies
    training = {
        "learning_rate": ETA * (1 - ALPHA) * count,
        "momentum": ALPHA,
        "weight_decay": 0,
        "tolerance": TOLERANCE / count,
        **(ANNEALING if method == "annealing" else {}),
    }
    return boltzmann(case, "bits", hidden, 1.0, method=method, **training)


def ours(case: Case, hidden: int, **recipe: Any) -> Outcome:
    training = {"method": "exact", "optimizer": "lbfgs", "tolerance": 1e-3}
    return boltzmann(case, hidden=hidden, **recipe, **training)


def perceptron(case: Case, code: str, width: int, **settings: Any) -> Outcome:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    def split(name: str) -> tuple[Array, Array]:
        rows = case.rows(name, code)
        labels = rows[:, PIXELS:] > 0 if code == "bits" else rows[:, PIXELS]
        return rows[:, :PIXELS].astype(np.float32), labels

    network = MLPClassifier(
        (width,), solver="lbfgs", max_iter=case.max_epochs, random_state=case.seed, **settings
    )
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(*split("train"))
    seconds = (time.perf_counter() - began) / network.n_iter_
    accuracy, epochs = 100 * network.score(*split(case.scored_on)), network.n_iter_
    return Outcome(accuracy, epochs, seconds, epochs < case.max_epochs)


class Experiment:
    def __init__(self, size: Size, cache: Path, *, fresh: bool) -> None:
        self.size, self._cache = size, cache
        self._known = json.loads(cache.read_text()) if cache.exists() and not fresh else {}

    def run(self, learner: Callable[..., Outcome], case: Case, **settings: Any) -> Outcome:
        key = json.dumps([learner.__name__, asdict(case), settings], sort_keys=True)
        if key not in self._known:
            began = time.perf_counter()
            self._known[key] = learner(case, **settings)
            print(f"{time.perf_counter() - began:5.1f} s  {key}", file=sys.stderr)
            self._cache.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._cache) as file:
                file.write(json.dumps(self._known).encode())
        return Outcome(*self._known[key])

    def tested(
        self, learner: Callable[..., Outcome], noise: float, **settings: Any
    ) -> list[Outcome]:
        size = self.size
        cases = [Case(noise, seed, size.copies, size.max_epochs) for seed in range(size.seeds)]
        return [self.run(learner, case, **settings) for case in cases]

    def chosen(
        self, learner: Callable[..., Outcome], candidates: list[Settings], **fixed: Any
    ) -> Settings:
        """The best on validation rows at the highest noise: by accuracy, then by fewest epochs."""
        size = self.size
        case = Case(max(size.noises), 0, size.copies, size.max_epochs, scored_on="valid")

        def merit(settings: Settings) -> tuple[float, int]:
            outcome = self.run(learner, case, **settings, **fixed)
            return outcome.accuracy, -outcome.epochs

        return max(candidates[:: size.stride], key=merit)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def effort_table(experiment: Experiment) -> str:
    rows, cap = [], experiment.size.max_epochs
    for method, name in (("exact", "exact"), ("annealing", "annealed Monte Carlo")):
        accuracy, epochs, seconds, converged = np.transpose(
            experiment.tested(literal, 0.2, hidden=1, method=method)
        )
        paper_epochs, paper_seconds = PAPER_EFFORT[method]
        rows.append(
            [
                name,
                f"{'' if converged.all() else 'over '}{epochs.mean():.1f}",
                f"{(converged == 0).sum()} of {len(epochs)}",
                f"{1000 * np.average(seconds, weights=epochs):.1f} ms",
                f"{accuracy.mean():.2f}",
                str(paper_epochs),
                f"{paper_seconds} s",
            ]
        )
    header = ["gradient", "mean epochs", f"runs cut off at {cap}", "time an epoch", "accuracy, %"]
    return markdown([*header, "paper: epochs", "paper: time an epoch"], rows)


def accuracy_cell(outcomes: Sequence[Outcome]) -> str:
    accuracies = [outcome.accuracy for outcome in outcomes]
    spread = f" ± {np.std(accuracies, ddof=1):.2f}" if len(outcomes) > 1 else ""
    return f"{np.mean(accuracies):.2f}{spread}" + "†" * sum(not o.converged for o in outcomes)


def accuracy_table(experiment: Experiment) -> str:
    size, tested = experiment.size, experiment.tested
    recipe = experiment.chosen(ours, RECIPES, hidden=1)
    network = experiment.chosen(perceptron, PERCEPTRONS)
    learners: dict[str, tuple[Callable[..., Outcome], Settings]] = {}
    for name, learner, settings in (
        ("literal recipe", literal, {"method": "exact"}),
        ("our recipe", ours, recipe),
    ):
        learners |= {
            f"{name}, {n} hidden": (learner, settings | {"hidden": n}) for n in size.hidden
        }
    learners["scikit-learn perceptron"] = perceptron, network
    columns = [
        [
            accuracy_cell(tested(learner, noise, **settings))
            for learner, settings in learners.values()
        ]
        + [f"{accuracy:.2f}" for accuracy in PAPER_ACCURACY[noise]]
        for noise in size.noises
    ]
    names = [*learners, "paper: Boltzmann machine", "paper: perceptron"]
    header = ["noise", *(f"{noise:.0%}" for noise in size.noises)]
    table = markdown(header, zip(names, *columns, strict=True))
    return (
        f"{table}\n\nEach † is a run cut off at {size.max_epochs} epochs. Chosen on validation "
        f"rows: `{json.dumps(recipe)}` for our recipe, and `{json.dumps(network)}` for the "
        f"perceptron."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fresh", action="store_true", help="discard the cached runs")
    parser.add_argument("--quick", action="store_true", help="a tiny size, to see that it works")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / "runs")
    options = parser.parse_args(arguments)
    size, name = (QUICK, "letters-quick.json") if options.quick else (Size(), "letters.json")
    experiment = Experiment(size, options.cache / name, fresh=options.fresh)
    print("Table 1. The literal recipe at 20% noise, with 1 hidden unit.\n")
    print(effort_table(experiment))
    print(f"\nTable 2. Test accuracy in percent: mean ± standard deviation, {size.seeds} seeds.\n")
    print(accuracy_table(experiment))


if __name__ == "__main__":
    main()
