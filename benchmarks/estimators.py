"""The scikit-learn estimators on the 8 x 8 digits, beside its own, all at their defaults.

A stratified quarter of the rows is the test set; no default was chosen on it. Features go to a
logistic regression, whose penalty suits some features better than others, so two are shown. The
pseudo-likelihood is exact, on the test images thresholded at one half.
"""

import argparse
import copy

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import BernoulliRBM, MLPClassifier

from pgmbm.interop.sklearn import BoltzmannClassifier, BoltzmannMachine

X, y = load_digits(return_X_y=True)
TRAIN, TEST, LABELS, TRUTH = train_test_split(X / 16, y, test_size=0.25, random_state=0, stratify=y)


def accuracies(features):
    regressions = (LogisticRegression(C=c, max_iter=2000) for c in (1, 1000))
    return [r.fit(features(TRAIN), LABELS).score(features(TEST), TRUTH) for r in regressions]


def pseudo_likelihood(machine, scorer):
    """BernoulliRBM's own is a noisy estimate, so every machine's weights go to one scorer."""
    scorer = copy.copy(scorer)
    for name in ("components_", "intercept_hidden_", "intercept_visible_"):
        setattr(scorer, name, getattr(machine, name))
    return scorer.score_samples(TEST > 0.5).mean()


def show(name, runs):
    cells = (f"{np.mean(column):.3f} +/- {np.std(column):.3f}" for column in np.transpose(runs))
    print(f"{name:34}", *cells, sep="  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    scorer = BoltzmannMachine(n_iter=0).fit(TRAIN)
    print("accuracy at C = 1 and C = 1000, and pseudo-likelihood: mean +/- deviation over seeds")
    show("pixels", [accuracies(np.asarray)])
    for machine in (BernoulliRBM(), BoltzmannMachine(), BoltzmannMachine(topology="xbm")):
        name = repr(machine)
        fits = (machine.set_params(random_state=seed).fit(TRAIN) for seed in seeds)
        show(name, [[*accuracies(m.transform), pseudo_likelihood(m, scorer)] for m in fits])
    for classifier in (MLPClassifier(max_iter=1000), BoltzmannClassifier()):
        name = repr(classifier)
        fits = (classifier.set_params(random_state=seed).fit(TRAIN, LABELS) for seed in seeds)
        show(name, [[fit.score(TEST, TRUTH)] for fit in fits])


if __name__ == "__main__":
    main()
