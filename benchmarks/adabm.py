"""How far adabmDCA's Boltzmann learning gets in a given time; compare `benchmarks.potts generate`.

Times are CPU seconds on one thread. It gets pgmbm's sequence weights, and pgmbm draws the fresh
samples of its model, so the time that its own sampler would need is told apart.
"""

import argparse

import numpy as np
import torch
from adabmDCA.sampling import prepare_training_sampler
from adabmDCA.stats import get_freq_single_point, get_freq_two_points
from adabmDCA.training import train_graph
from adabmDCA.utils import init_chains, init_parameters
from threadpoolctl import threadpool_limits

from benchmarks.potts import read, timed
from pgmbm import sequences
from pgmbm.ir.parameters import with_parameters

AIM, SAMPLES, BURN_IN, CPU = 0.9, 10_000, 200, torch.device("cpu")
#: The steps between two looks at the clock.
STEPS = 10


def race(name, seconds, n_chains, sweeps, rate, sampler):
    family, weights = read(name)
    n_sites, q = family.states.shape[1], len(family.letters)
    data = torch.eye(q)[family.states.astype(int)], torch.tensor(weights, dtype=torch.float32)
    singles, pairs = (
        each(*data, 1 / weights.sum()) for each in (get_freq_single_point, get_freq_two_points)
    )
    mask = ~torch.eye(n_sites, dtype=torch.bool)[:, None, :, None].expand(pairs.shape)
    params, sweep = init_parameters(singles), prepare_training_sampler(sampler, CPU)
    chains = init_chains(n_chains, n_sites, q, CPU, fi=singles)
    (i, j), spent, steps = np.triu_indices(n_sites, 1), 0.0, 0
    for mark in seconds:
        while spent < mark:
            given = sweep, chains, mask, singles, pairs, params, sweeps, rate, STEPS, 1.0
            (chains, params, *_), more = timed(train_graph, *given)
            spent, steps = spent + more, steps + STEPS
        vector = np.append(params["bias"].numpy(), params["coupling_matrix"].numpy()[i, :, j])
        model = with_parameters(sequences.potts(family), vector)
        drawn = sequences.sample(model, SAMPLES, burn_in=BURN_IN, rng=0, threads=1)
        r = sequences.pair_correlation(family, drawn, weights=weights)
        print(f"{name}: r {r:.3f} after {steps} steps, in {spent:.0f} s", flush=True)
        if r >= AIM:
            break
    pace = timed(sweep, chains, params, 50)[1] / (50 * n_chains)
    print(f"{name}: at its sampler's pace, the samples would take {pace * SAMPLES * BURN_IN:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--seconds", type=float, nargs="+", required=True, help="when to draw")
    parser.add_argument("--chains", type=int, default=1000, dest="n_chains")
    parser.add_argument("--sweeps", type=int, default=4)
    parser.add_argument("--rate", type=float, default=0.05)
    parser.add_argument("--sampler", choices=["gibbs", "metropolis"], default="gibbs")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with threadpool_limits(1):
        race(**vars(parser.parse_args()))
