"""Models with several modes and known answers. Each family draws one from a generator.

Answers come from closed forms, from sums over counts, or from the exact engine.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

import pgmbm


class Case(NamedTuple):
    model: pgmbm.Model
    log_z: float
    #: Each unit's probability of its last state.
    marginals: np.ndarray


def ising(pairs, couplings, fields):
    spins = dict.fromkeys(range(len(fields)), pgmbm.Unit("spin"))
    model = pgmbm.Model.from_terms({(i,): h for i, h in enumerate(fields) if h}, units=spins)
    return model.with_factors(pairs, couplings)


def solved(model):
    program = pgmbm.compile(model)
    return Case(
        model, program.log_partition(method="exact").value, last_states(program, method="exact")[0]
    )


def last_states(program, **options):
    found = program.marginals(**options)
    value, stderr = (
        np.array([p[-1] for p in each.values()]) for each in (found.value, found.stderr)
    )
    return value, stderr, found


def bonds(side):
    cells = np.arange(side**2).reshape(side, side)
    return np.column_stack(
        [np.tile(cells.ravel(), 2), np.ravel([np.roll(cells, 1, a) for a in (0, 1)])]
    )


def kaufman(side, k):
    """log Z of the Ising torus with coupling k."""
    gamma = np.arccosh(
        np.maximum(1, np.cosh(2 * k) / np.tanh(2 * k) - np.cos(np.pi * np.arange(2 * side) / side))
    )
    gamma[0] = 2 * k + np.log(np.tanh(k))
    half = (side * gamma / 2).reshape(side, 2)
    parts = np.array([1 + np.exp(-2 * abs(half)), np.sign(half) * (1 - np.exp(-2 * abs(half)))])
    total = logsumexp(np.tile(abs(half).sum(axis=0), (2, 1)), b=parts.prod(axis=1) / 2)
    return float(side**2 / 2 * np.log(2 * np.sinh(2 * k)) + total)


def torus(side, k, rng=None):
    """With a generator, random signs are absorbed into the spins."""
    pairs, signs = bonds(side), np.ones(side**2) if rng is None else rng.choice([-1, 1], side**2)
    model = ising(pairs, k * signs[pairs].prod(axis=1), np.zeros(side**2))
    return Case(model, kaufman(side, k), np.full(side**2, 0.5))


def log_choices(size):
    counts = np.arange(size + 1)
    return gammaln(size + 1) - gammaln(counts + 1) - gammaln(size - counts + 1)


def blocks(sizes, couplings, fields, signs):
    """Spins in blocks. Couplings and fields depend only on the blocks, and on each spin's sign."""
    sums = np.stack(np.meshgrid(*(np.arange(-n, n + 1, 2) for n in sizes), indexing="ij"), axis=-1)
    scores = ((sums @ couplings) * sums).sum(axis=-1) / 2 - np.diag(couplings) @ sizes / 2
    scores += sums @ fields + sum(np.ix_(*map(log_choices, sizes)))
    means = np.tensordot(softmax(scores), sums, len(sizes)) / sizes
    block = np.repeat(np.arange(len(sizes)), sizes)
    pairs = np.column_stack(np.triu_indices(len(block), 1))
    weights = couplings[tuple(block[pairs].T)] * signs[pairs].prod(axis=1)
    model = ising(pairs[weights != 0], weights[weights != 0], fields[block] * signs)
    return Case(model, float(logsumexp(scores)), (1 + means[block] * signs) / 2)


def uniform_rbm(n_visible, n_hidden, weight, visible_bias, hidden_bias):
    """Bits, with every weight alike."""
    on = np.arange(n_visible + 1)
    field = weight * on + hidden_bias
    scores = log_choices(n_visible) + visible_bias * on + n_hidden * np.logaddexp(0, field)
    means = softmax(scores) @ np.column_stack([on / n_visible, np.exp(-np.logaddexp(0, -field))])
    model = dense_rbm(
        np.full((n_visible, n_hidden), weight), [visible_bias] * n_visible, [hidden_bias] * n_hidden
    )
    return Case(model, float(logsumexp(scores)), np.repeat(means, [n_visible, n_hidden]))


def dense_rbm(weights, visible_bias, hidden_bias):
    model = pgmbm.rbm(*weights.shape, rng=0)
    model = model.with_factors(model.factors(2)[0], weights.ravel())
    return model.with_factors(
        np.arange(model.n_units)[:, None], np.append(visible_bias, hidden_bias)
    )


def ising_torus(rng):
    return torus(rng.choice([8, 12, 16]), rng.uniform(0.42, 0.9), rng)


def coupled_magnets(rng):
    """One to three mean-field magnets, weakly joined, in fields that favour one side a little."""
    sizes = rng.integers(20, 36, rng.integers(1, 4))
    couplings = rng.normal(size=(len(sizes),) * 2) / np.outer(sizes, sizes) / 2
    couplings += couplings.T + np.diag(rng.uniform(1.3, 3, len(sizes)) / sizes)
    return blocks(
        sizes, couplings, rng.normal(size=len(sizes)) / sizes, rng.choice([-1, 1], sizes.sum())
    )


def hopfield(rng):
    """Three stored patterns, which part the spins into four blocks."""
    sizes, patterns = (
        rng.integers(10, 20, 4),
        np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1]]),
    )
    couplings = rng.uniform(1.5, 4) * patterns.T @ patterns / sizes.sum()
    return blocks(
        sizes, couplings, rng.normal(size=4) / sizes / 2, rng.choice([-1, 1], sizes.sum())
    )


def first_order_rbm(rng):
    """A wide mode with the hidden bits off, and a narrow one with all bits on, of like weight."""
    n_visible, n_hidden, weight = rng.integers(50, 120), rng.integers(20, 50), rng.uniform(0.4, 0.8)
    balance = (n_visible * np.log(2) + rng.normal(scale=2)) / n_hidden - weight * n_visible
    return uniform_rbm(n_visible, n_hidden, weight, 0.0, balance)


def memorising_rbm(rng):
    """Each hidden bit holds a random pattern, of about the weight of all unpatterned rows."""
    n_visible, n_hidden = rng.integers(80, 200), rng.integers(3, 11)
    weights = rng.uniform(1.5, 4) * rng.choice([-1, 1], (n_visible, n_hidden))
    gain = (np.logaddexp(0, weights) - np.log(2)).sum(axis=0)
    return solved(dense_rbm(weights, np.zeros(n_visible), rng.normal(size=n_hidden) - gain))


def potts(rng):
    """All sites are coupled, near the first-order transition or below it, in a weak field."""
    size, q = rng.integers(12, 20), rng.integers(3, 7)
    coupling = rng.uniform(0.95, 1.4) * 2 * (q - 1) / (q - 2) * np.log(q - 1) / size
    fields, n = rng.normal(size=q) / size * rng.integers(2), np.arange(size + 1)
    colours = coupling * n * (n - 1) / 2 + np.outer(fields, n) - gammaln(n + 1)
    others = colours[0]
    for colour in colours[1:-1]:
        others = np.array([logsumexp(others[: k + 1] + colour[k::-1]) for k in n])
    scores = gammaln(size + 1) + colours[-1] + others[::-1]
    tables = dict.fromkeys(itertools.combinations(range(size), 2), coupling * np.eye(q))
    tables |= {(i,): fields for i in range(size)}
    sites = dict.fromkeys(range(size), pgmbm.Unit("categorical", states=int(q)))
    model = pgmbm.Model.from_terms({}, units=sites, tables=tables)
    return Case(model, float(logsumexp(scores)), np.full(size, softmax(scores) @ n / size))


def three_spin_magnet(rng):
    """Every triple is coupled, so no pair of spins shows where the ordered mode lies."""
    size = rng.integers(14, 22)
    triples = np.array(list(itertools.combinations(range(size), 3)))
    coupling, total = rng.uniform(0.6, 0.9) * size / len(triples), np.arange(-size, size + 1, 2)
    scores = log_choices(size) + coupling * total * (total**2 - 3 * size + 2) / 6
    signs = rng.choice([-1, 1], size)
    model = ising(triples, coupling * signs[triples].prod(axis=1), np.zeros(size))
    return Case(model, float(logsumexp(scores)), (1 + signs * (softmax(scores) @ total) / size) / 2)


def lattice_glass(rng):
    side = rng.integers(6, 9)
    couplings = rng.uniform(1.2, 2.5) * rng.normal(size=2 * side**2)
    return solved(ising(bonds(side), couplings, rng.normal(scale=0.1, size=side**2)))


def sk_glass(rng):
    size = rng.integers(18, 24)
    pairs = np.column_stack(np.triu_indices(size, 1))
    couplings = rng.uniform(3, 8) * rng.normal(size=len(pairs)) / size**0.5
    return solved(ising(pairs, couplings, rng.normal(scale=0.2, size=size)))


FAMILIES = {
    "Ising torus": ising_torus,
    "coupled magnets": coupled_magnets,
    "Hopfield": hopfield,
    "first-order RBM": first_order_rbm,
    "memorising RBM": memorising_rbm,
    "mean-field Potts": potts,
    "three-spin magnet": three_spin_magnet,
    "lattice glass": lattice_glass,
    "SK glass": sk_glass,
}
