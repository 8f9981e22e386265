"""A sparse RBM as one would write it by hand: float32 numpy and scipy.sparse, and nothing else.

States are (units, chains), which is the layout that scipy multiplies without a copy.
"""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array


def sigmoid(field):
    """Several times faster than scipy's `expit`, which is not vectorised."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-field))


def softplus(field):
    """Likewise faster than `np.logaddexp`."""
    return np.maximum(field, 0) + np.log1p(np.exp(-np.abs(field)))


class PlainMachine:
    def __init__(self, model, seed=0):
        """A copy of a pgmbm model whose visible units come before its hidden ones."""
        n_visible, n_hidden = len(model.observed_labels), len(model.hidden_labels)
        pairs, singles = model.products[2], model.products[1]
        visible, hidden = np.sort(pairs.index, axis=1).T.astype(np.int32)
        edges = (pairs.weights.astype(np.float32), (hidden - n_visible, visible))
        self.weights = csr_array(edges, shape=(n_hidden, n_visible))
        biases = np.zeros((model.n_units, 1), np.float32)
        biases[singles.index[:, 0], 0] = singles.weights
        self.visible_bias, self.hidden_bias = biases[:n_visible], biases[n_visible:]
        self.offset, self.rng = model.offset, np.random.default_rng(seed)

    def draw(self, means):
        return (self.rng.random(means.shape, np.float32) < means).astype(np.float32)

    def hidden_means(self, visible):
        return sigmoid(self.weights @ visible + self.hidden_bias)

    def visible_means(self, hidden):
        return sigmoid(self.weights.T @ hidden + self.visible_bias)

    def reconstruct(self, rows):
        return self.visible_means(self.hidden_means(rows.T)).T

    def epoch(self, rows, batch_size, learning_rate, momentum, weight_decay):
        """CD-1, with grey levels drawn afresh for each batch."""
        hidden_of, visible_of = self.weights.tocoo().coords
        parameters = (self.weights.data, self.visible_bias, self.hidden_bias)
        velocities = [np.zeros_like(values) for values in parameters]
        # Fresh arrays of this size would cost more in page faults than in arithmetic.
        left, right = np.empty((2, len(hidden_of), batch_size), np.float32)

        def on_edges(visible, hidden):
            visible.take(visible_of, 0, left, "clip")
            hidden.take(hidden_of, 0, right, "clip")
            return np.einsum("ij,ij->i", left, right)

        for pick in self.rng.permutation(len(rows)).reshape(-1, batch_size):
            v0 = self.draw(np.ascontiguousarray(rows[pick].T))
            h0 = self.hidden_means(v0)
            v1 = self.draw(self.visible_means(self.draw(h0)))
            h1 = self.hidden_means(v1)
            gradients = (
                (on_edges(v0, h0) - on_edges(v1, h1)) / len(pick)
                - weight_decay * self.weights.data,
                (v0 - v1).mean(axis=1, keepdims=True),
                (h0 - h1).mean(axis=1, keepdims=True),
            )
            for values, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
                velocity *= momentum
                velocity += learning_rate * gradient
                values += velocity

    def log_partition(self, rates, chains, steps):
        """AIS from independent pixels at these rates, hidden units summed out; and its error."""
        base = np.log(rates / (1 - rates)).astype(np.float32)[:, None]
        lean, transposed = self.visible_bias - base, self.weights.T.tocsr()
        log_weights = np.full(chains, softplus(base).sum(dtype=float) + self.offset)
        log_weights += len(self.hidden_bias) * np.log(2)
        visible = self.draw(sigmoid(base).repeat(chains, axis=1))
        for before, beta in pairwise(np.linspace(0, 1, steps + 1).tolist()):
            field = self.weights @ visible + self.hidden_bias
            gain = softplus(beta * field) - softplus(before * field)
            log_weights += gain.sum(axis=0) + (beta - before) * (lean[:, 0] @ visible)
            hidden = self.draw(sigmoid(beta * field))
            visible = self.draw(sigmoid(beta * (transposed @ hidden + lean) + base))
        weights = np.exp(log_weights - log_weights.max())
        error = weights.std(ddof=1) / weights.mean() / np.sqrt(chains)
        return log_weights.max() + np.log(weights.mean()), error
