"""Gibbs updates on a 100 x 100 Ising grid, beside thrml.

Both sweep the two colours of the grid at beta = 0.35, on all cores. thrml is compiled as one jitted
function over all chains, and gets the best of several chain counts; pgmbm is timed through
`Program.trace`, lowering included. The mean bonds that the two give must agree.
"""

import itertools

import numpy as np

import pgmbm
from benchmarks.section import Kernel, Target, figure, in_turn, table

SIDE, BETA = 100, 0.35
CELLS = np.arange(SIDE**2).reshape(SIDE, SIDE)
BONDS = np.concatenate(
    [
        np.column_stack([CELLS[:, :-1].ravel(), CELLS[:, 1:].ravel()]),
        np.column_stack([CELLS[:-1].ravel(), CELLS[1:].ravel()]),
    ]
)


def ours(chains, sweeps):
    units = dict.fromkeys(range(SIDE**2), pgmbm.Unit("spin"))
    model = pgmbm.Model.from_terms({}, units=units).with_factors(BONDS, BETA)
    program = pgmbm.compile(model, backend="numba")
    return lambda seed: program.trace(1, chains=chains, burn_in=sweeps - 1, rng=seed).states[0]


def thrml(biases, pairs, weights, colours, chains, sweeps):
    import jax
    import jax.numpy as jnp
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram, hinton_init

    nodes = [SpinNode() for _ in biases]
    edges = [(nodes[i], nodes[j]) for i, j in pairs]
    model = IsingEBM(nodes, edges, jnp.array(biases), jnp.array(weights), jnp.array(1.0))
    blocks = [Block([nodes[i] for i in colour]) for colour in colours]
    program = IsingSamplingProgram(model, blocks, clamped_blocks=[])
    schedule = SamplingSchedule(n_warmup=sweeps, n_samples=1, steps_per_sample=1)

    @jax.jit
    @jax.vmap
    def chain(key):
        first, second = jax.random.split(key)
        start = hinton_init(first, model, blocks, ())
        is_up = sample_states(second, program, schedule, start, [], [Block(nodes)])[0][0]
        return 2 * is_up.astype(jnp.int8) - 1

    return lambda seed: np.asarray(chain(jax.random.split(jax.random.key(seed), chains)))


def race(chains, sweeps, repeats):
    """Seconds an update."""
    latest, seeds = {}, itertools.count()

    def timed(name, run):
        def sample():
            latest[name] = run(next(seeds))

        sample()
        return sample

    colours = [np.flatnonzero(c == (CELLS // SIDE + CELLS % SIDE) % 2) for c in (0, 1)]
    grid = np.zeros(SIDE**2), BONDS, np.full(len(BONDS), BETA), colours
    runs = {"thrml": thrml(*grid, chains, sweeps), "pgmbm": ours(chains, sweeps)}
    seconds = in_turn({name: timed(name, run) for name, run in runs.items()}, repeats)
    peer, own = (states[:, BONDS].prod(axis=2).mean() for states in latest.values())
    assert abs(peer - own) < 0.06 / chains**0.5, "the two samplers disagree"
    return {name: total / (chains * sweeps * SIDE**2) for name, total in seconds.items()}


def measure(quick):
    sizes = {1: 500, 64: 100} if quick else {1: 2500, 16: 500, 64: 500, 256: 250}
    return {"races": {n: race(n, sweeps, 1) for n, sweeps in sizes.items()}}


def _best(result):
    return (min(found[name] for found in result["races"].values()) for name in ("thrml", "pgmbm"))


def tables(result):
    rows = [
        (
            chains,
            figure(1e9 * f["thrml"]),
            figure(1e9 * f["pgmbm"]),
            figure(f["thrml"] / f["pgmbm"]) + "x",
        )
        for chains, f in result["races"].items()
    ]
    return {"gibbs": table(("chains", "thrml, ns an update", "pgmbm", "speed"), rows)}


def targets(result):
    peer, own = _best(result)
    work, alone = "Gibbs updates on a grid", result["races"]["1"]
    return [
        Target(f"{work}, each at its best", "thrml", peer / own, 30, is_headline=True),
        Target(f"{work}, one chain", "thrml", alone["thrml"] / alone["pgmbm"], 20),
    ]


def kernels(result):
    counted, (_, seconds) = "4 multiply-adds an update", _best(result)
    return [Kernel("Gibbs, 100 x 100 grid", counted, seconds, (8, "float32"), (16, "cache"))]
