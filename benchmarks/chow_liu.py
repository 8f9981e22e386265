"""A Chow-Liu tree: the baseline for density models of discrete data.

It shares no code with pgmbm's passes or engine. The pseudo-count is chosen on the validation rows.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

import pgmbm

UCI = ("adult", "connect4", "dna", "mushrooms", "nips", "ocr_letters", "web")
PSEUDO_COUNTS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class Tree(NamedTuple):
    #: The root is its own parent, and its table has its marginal in every row.
    parents: np.ndarray
    #: (columns, states of the parent, states of the column) log conditional probabilities.
    tables: np.ndarray

    def log_likelihood(self, rows):
        """The mean over rows, in nats."""
        rows = np.asarray(rows, int)
        return self.tables[np.arange(rows.shape[1]), rows[:, self.parents], rows].sum(axis=1).mean()


def fit(train, valid):
    """The best tree for `valid`. Rows hold state numbers, from 0."""
    states = max(2, int(max(train.max(), valid.max())) + 1)
    indicators = np.eye(states)[np.asarray(train, int)].reshape(len(train), -1)
    counts = (indicators.T @ indicators).reshape((train.shape[1], states) * 2).swapaxes(1, 2)
    trees = (_tree(counts, pseudo_count) for pseudo_count in PSEUDO_COUNTS)
    return max(trees, key=lambda tree: tree.log_likelihood(valid))


def _tree(counts, pseudo_count):
    joint = counts + pseudo_count
    joint /= joint.sum(axis=(2, 3), keepdims=True)
    first, second = joint.sum(axis=3, keepdims=True), joint.sum(axis=2, keepdims=True)
    information = (joint * np.log(joint / first / second)).sum(axis=(2, 3))
    # scipy takes a length of 0 for no edge.
    spanning = minimum_spanning_tree(np.triu(1 + information.max() - information, 1))
    parents = breadth_first_order(spanning, 0, directed=False)[1].clip(min=0)
    tables = (joint / first)[parents, np.arange(len(parents))]
    tables[0] = second[0, 0]
    return Tree(parents, np.log(tables))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=UCI)
    for name in parser.parse_args().datasets:
        train, valid, test = (pgmbm.load_dataset(name, s) for s in ("train", "valid", "test"))
        tree = fit(train, valid)
        print(
            f"{name}: valid {tree.log_likelihood(valid):.2f}, test {tree.log_likelihood(test):.2f}"
        )


if __name__ == "__main__":
    main()
