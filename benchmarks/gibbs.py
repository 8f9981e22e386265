"""Gibbs updates on a 100 x 100 Ising grid, beside thrml.

Both sweep the two colours of the grid at beta = 0.35, on all cores. thrml is compiled as one jitted
function over all chains, and gets the best of several chain counts; pgmbm is timed through
`Program.trace`, lowering included. The mean bonds that the two give must agree.
"""

import statistics
import time

import numpy as np

import pgmbm

SIDE, BETA, REPEATS = 100, 0.35, 3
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


def thrml(chains, sweeps):
    import jax
    import jax.numpy as jnp
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram, hinton_init

    nodes = [SpinNode() for _ in range(SIDE**2)]
    edges = [(nodes[i], nodes[j]) for i, j in BONDS]
    model = IsingEBM(nodes, edges, jnp.zeros(len(nodes)), jnp.ones(len(edges)), jnp.array(BETA))
    colour = (CELLS // SIDE + CELLS % SIDE).ravel() % 2
    blocks = [Block([nodes[i] for i in np.flatnonzero(colour == c)]) for c in (0, 1)]
    program = IsingSamplingProgram(model, blocks, clamped_blocks=[])
    schedule = SamplingSchedule(n_warmup=sweeps, n_samples=1, steps_per_sample=1)

    @jax.jit
    @jax.vmap
    def chain(key):
        first, second = jax.random.split(key)
        start = hinton_init(first, model, blocks, ())
        return sample_states(second, program, schedule, start, [], [Block(nodes)])[0][0]

    return lambda seed: 2 * np.asarray(chain(jax.random.split(jax.random.key(seed), chains))) - 1


def measure(build, chains, sweeps):
    """Nanoseconds an update, seconds to start, and the mean bond."""
    began = time.perf_counter()
    run = build(chains, sweeps)
    run(0)
    first, seconds = time.perf_counter() - began, []
    for seed in range(1, REPEATS + 1):
        began = time.perf_counter()
        states = run(seed)
        seconds.append(time.perf_counter() - began)
    median = statistics.median(seconds)
    bond = states[:, BONDS].prod(axis=2).mean()
    return 1e9 * median / (chains * sweeps * SIDE**2), first - median, bond


def main():
    print("| chains | thrml, ns an update | pgmbm | speed | start-up, s |")
    print("| --- | --- | --- | --- | --- |")
    best = [np.inf, np.inf]
    for chains, sweeps in ((1, 5000), (16, 1000), (64, 1000), (256, 250)):
        peer, own = (measure(build, chains, sweeps) for build in (thrml, ours))
        assert abs(peer[2] - own[2]) < 0.06 / chains**0.5, "the two samplers disagree"
        best = np.minimum(best, [peer[0], own[0]])
        figures = f"{peer[0]:.2f} | {own[0]:.2f} | {peer[0] / own[0]:.1f}x"
        print(f"| {chains} | {figures} | {peer[1]:.1f} and {own[1]:.1f} |", flush=True)
    print(f"| each at its best | {best[0]:.2f} | {best[1]:.2f} | {best[0] / best[1]:.1f}x | |")


if __name__ == "__main__":
    main()
