"""`pgmbm fit` with no options, on mixed tables and on binary sets. See docs/accuracy.md.

gaps: a fifth of the cells are blanked at random, and every method sees only that table. Numbers are
scored by their root mean squared error in standard deviations, and labels by the share that is
wrong, each averaged over columns. A peer gets whichever of its settings, or of its rounds, does
best on the very cells that are scored.

draws: of the complete rows, 30% are held out. Gradient boosting tries to tell as many drawn rows
from them, and is scored by its cross-validated AUC, over three sets of draws.

likelihood: the training and test rows of each set are saved as CSV. The command holds out its own
validation rows; a Chow-Liu tree gets all training rows and the set's own validation rows.

The tables are read from tables/ in PGMBM_DATA, and any other CSV file may be named. The peers'
results are kept in runs/tables, since they take most of the time.
"""

import argparse
import hashlib
import inspect
import json
import os
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score

import pgmbm
from benchmarks import chow_liu
from benchmarks import table_peers as peers

SETS = ("nltcs", "adult", "mushrooms", "dna")
TABLES = ("penguins", "titanic", "adult", "diamonds")
PREDICTED = {"diamonds": "price"}
BLANKED, HELD_OUT, DRAWS = 0.2, 0.3, 3
KEPT = Path("runs/tables")


def command(*words):
    """What a pgmbm command prints with --json, its CPU seconds, and its warnings."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    line = [sys.executable, "-m", "pgmbm", *map(str, words), "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return json.loads(done.stdout), seconds, done.stderr.count("warning: ")


def fitted(table, folder, seed):
    table.to_csv(folder / "rows.csv", index=False)
    _, seconds, n_warnings = command(
        "fit", folder / "rows.csv", "--out", folder, "--overwrite", "--seed", seed
    )
    return pgmbm.compile(pgmbm.load(folder / "model.npz")), seconds, n_warnings


def load_table(name):
    if name in TABLES:
        name = Path(os.environ.get("PGMBM_DATA", "."), "tables", f"{name}.csv")
    return pd.read_csv(name)


def blanked_of(truth, seed):
    return truth.mask(np.random.default_rng(seed).random(truth.shape) < BLANKED)


def split(truth, seed):
    rows = truth.dropna().sample(frac=1, random_state=seed).reset_index(drop=True)
    return rows[int(HELD_OUT * len(rows)) :], rows[: int(HELD_OUT * len(rows))]


def errors(truth, blanked, filled):
    is_scored, numbers = blanked.isna() & truth.notna(), peers.numbers_of(truth)
    labels = truth.columns.difference(numbers)
    squares = ((filled[numbers].astype(float) - truth[numbers]) / truth[numbers].std()) ** 2
    is_wrong = (filled[labels] != truth[labels]).astype(float)
    rmse = np.sqrt(squares.where(is_scored[numbers]).mean()).mean()
    return rmse, is_wrong.where(is_scored[labels]).mean().mean()


def auc(real, drawn, seed):
    rows = pd.concat([real, drawn[real.columns]], ignore_index=True)
    rows = rows.astype(
        dict.fromkeys(rows.columns.difference(rows.select_dtypes("number").columns), "category")
    )
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    judge = HistGradientBoostingClassifier(random_state=seed)
    return cross_val_score(judge, rows, rows.index >= len(real), cv=folds, scoring="roc_auc").mean()


def n_outside(truth, drawn):
    """Cells with a new label, beyond the column's ends, or with more decimals than it has."""
    count = 0
    for name, own in truth.items():
        own, is_held = own.dropna(), drawn[name].isin(own)
        if name in peers.numbers_of(truth):
            decimals = next((d for d in range(9) if (own.round(d) == own).all()), None)
            is_held = drawn[name].between(own.min(), own.max())
            is_held &= decimals is None or drawn[name].round(decimals) == drawn[name]
        count += (~is_held).sum()
    return int(count)


def copies(train, rows):
    known = set(train.itertuples(index=False, name=None))
    return np.mean([row in known for row in rows[train.columns].itertuples(index=False, name=None)])


def rmse(truth, found):
    return float(np.sqrt(np.mean((np.asarray(truth) - np.asarray(found)) ** 2)))


def of_peers(name, seed):
    truth = load_table(name)
    blanked, (train, test) = blanked_of(truth, seed), split(truth, seed)
    about = [inspect.getsource(each) for each in (peers, errors, auc)]
    about += [table.to_csv() for table in (blanked, train, test)]
    digest = hashlib.sha256("".join(about).encode()).hexdigest()[:12]
    file = KEPT / f"{Path(name).stem}-{seed}-{digest}.json"
    if file.exists():
        return json.loads(file.read_text())
    found, rng = {}, np.random.default_rng(seed)
    for peer, fill in (("missForest", peers.miss_forest), ("iterative", peers.iterative)):
        each = [errors(truth, blanked, filled) for filled in fill(blanked, seed)]
        found[f"{peer} rmse"], found[f"{peer} wrong"] = np.min(each, axis=0)
    drawn = (peers.copula(train, len(test), rng) for _ in range(DRAWS))
    found["copula auc"] = np.mean([auc(test, rows, seed) for rows in drawn])
    if column := PREDICTED.get(name):
        each = peers.boosting(train, test, column, seed)
        found["boosting"] = min(rmse(test[column], guess) for guess in each)
    KEPT.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(found))
    return found


def of_pgmbm(name, seed, folder):
    truth, found = load_table(name), {}
    blanked, (train, test) = blanked_of(truth, seed), split(truth, seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        program, found["seconds with gaps"], first = fitted(blanked, folder, seed)
        filled = program.impute(blanked, "mean", rng=seed)
        for column in truth.select_dtypes("number").columns.difference(peers.numbers_of(truth)):
            low, high = truth[column].min(), truth[column].max()
            filled[column] = np.where(filled[column] > (low + high) / 2, high, low)
        found["rmse"], found["wrong"] = errors(truth, blanked, filled)

        program, found["seconds"], second = fitted(train, folder, seed)
        drawn = program.sample(DRAWS * len(test), rng=seed)
        found["auc"] = np.mean([auc(test, drawn[i::DRAWS], seed) for i in range(DRAWS)])
        if column := PREDICTED.get(name):
            guess = program.impute(test.assign(**{column: np.nan}), "mean")[column]
            found["predicted"] = rmse(test[column], guess)
    own = [each for each in caught if issubclass(each.category, pgmbm.PgmbmWarning)]
    found |= {"outside": n_outside(truth, drawn), "warnings": first + second + len(own)}
    return found | {"copies": copies(train, drawn), "held-out copies": copies(train, test)}


def show(heading, rows):
    print(f"\n| {' | '.join(heading)} |\n|{' --- |' * len(heading)}")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)


def mixed(names, seeds, folder):
    means, totals = {}, {}
    for name in names:
        each = pd.DataFrame([of_peers(name, s) | of_pgmbm(name, s, folder) for s in seeds], seeds)
        print(name, each.round(4).T.to_string(), sep="\n", file=sys.stderr)
        means[Path(name).stem], totals[Path(name).stem] = each.mean(), each.sum()
    means = pd.DataFrame(means).T
    methods = "", "missForest ", "iterative "
    gaps = [
        [name, *(f"{m[f'{way}rmse']:.3f}, {m[f'{way}wrong']:.1%}" for way in methods)]
        for name, m in [*means.iterrows(), ("mean", means.mean())]
    ]
    show(["table", "`impute --how mean`", "missForest", "`IterativeImputer`"], gaps)
    draws = [
        [
            name,
            *(f"{m[key]:.3f}" for key in ("auc", "copula auc")),
            *(f"{totals[name][key]:.0f}" for key in ("outside", "warnings")),
            f"{m['copies']:.1%} ({m['held-out copies']:.1%})",
            f"{m['seconds']:.0f}, {m['seconds with gaps']:.0f}",
        ]
        for name, m in means.iterrows()
    ]
    heading = ["table", "AUC", "a copula's", "values outside", "warnings", "copies (held out)"]
    show([*heading, "CPU seconds of `fit`: whole, blanked"], draws)
    for name in PREDICTED.keys() & set(names):
        own, theirs = means.loc[name, ["predicted", "boosting"]]
        print(f"\nRMSE of {PREDICTED[name]} in {name}: {own:.0f}; gradient boosting {theirs:.0f}")


def likelihood(name, folder):
    train, valid, test = (pgmbm.load_dataset(name, split) for split in ("train", "valid", "test"))
    for file, rows in (("train.csv", train), ("test.csv", test)):
        np.savetxt(folder / file, rows, "%d", ",")
    files = folder / "train.csv", "--test", folder / "test.csv"
    found, seconds, _ = command("fit", *files, "--out", folder, "--overwrite")
    error = "exact" if found["test_log_likelihood_exact"] else found["test_log_likelihood_stderr"]
    tree = chow_liu.fit(train, valid).log_likelihood(test)
    own, alone = found["test_log_likelihood"], found["test_independent_log_likelihood"]
    return [name, f"{own:.2f} ({error})", f"{tree:.2f}", f"{alone:.2f}", f"{seconds:.0f}"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", nargs="*", default=TABLES, metavar="TABLE_OR_CSV")
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int)
    parser.add_argument("--likelihood", nargs="*", default=SETS, metavar="SET")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.tables:
            mixed(options.tables, options.seeds, Path(folder))
        if options.likelihood:
            rows = [likelihood(name, Path(folder)) for name in options.likelihood]
            show(["set", "fit", "Chow-Liu", "independent", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
