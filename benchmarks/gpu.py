"""The CUDA backend, beside peers on the same card and beside numba on the same machine's cores.

Each case runs in a process of its own, since torch and JAX keep the card's memory to themselves.
"""

import itertools
import math
import statistics
import time
from importlib import metadata

import networkx as nx
import numpy as np

import pgmbm
from benchmarks import gibbs, gpu_peers, learners, scale, training
from benchmarks.section import CORES, Target, figure, in_turn, instances, table
from pgmbm.backends.cuda import device
from pgmbm.lower.plan import lower

BATCHES, EPOCHS = (100, 1000), 20
#: A peer takes so many steps before it is timed, which is enough to show that it learns.
PEER_STEPS = 3000
#: The size and degree of the graph of Niazi et al. 2023, with its links drawn at random.
SPINS, DEGREE = 4264, 15
CHAINS, AIS_STEPS = 4096, 14_500
GIBBS_SWEEPS, PEER_SWEEPS = 20_000, 1000
ANNEALING_SWEEPS = (1000, 10_000, 100_000)
GIANT, GIANT_EPOCHS = 10**7, 5
LIBRARIES = ("cupy-cuda13x", "torch", "jax", "thrml", "numba", "numpy")
OURS = "pgmbm"


def describe():
    cupy = device.current().xp
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in LIBRARIES)
    return {"text": f"One {card} and {CORES} cores, with {versions}."}


def epochs(peers):
    """By batch size: each contender's seconds an epoch, and ours for the rest of `fit`."""
    rows, found = learners.mnist(), {}
    model, some = training.xbm("wide", rows), rows[:200].round()
    blind = np.abs(some - some.mean(axis=0)).mean()
    for batch in BATCHES:
        options = learners.RECIPE | {"batch_size": batch, "momentum": learners.MOMENTUM}
        options |= {"rng": 0, "progress": False}
        program = pgmbm.compile(model, backend="cuda")
        program.fit(rows[: 3 * batch], **options | {"epochs": 1})
        began = time.perf_counter()
        each = [epoch.seconds for epoch in program.fit(rows, **options | {"epochs": EPOCHS})]
        seconds = {OURS: statistics.median(each), "rest": time.perf_counter() - began - sum(each)}
        made = {OURS: program.reconstruct(some)}
        for name in peers:
            epoch, reconstruct = gpu_peers.torch_rbm(len(model.units.hidden), rows, batch, name)
            for _ in range(PEER_STEPS * batch // len(rows)):
                epoch()
            seconds |= in_turn({name: epoch}, 5)
            made[name] = reconstruct(some)
        errors = {name: np.abs(again - some).mean() / blind for name, again in made.items()}
        print(batch, seconds, errors, flush=True)
        assert max(errors.values()) < 0.7, "one has not learnt"
        found[str(batch)] = seconds
    return {"seconds": found}


def flips(peers, sweeps):
    """Each sampler's updates a nanosecond. Ours is a whole call of `trace`."""
    rng, seeds = np.random.default_rng(0), itertools.count()
    pairs = np.array(nx.random_regular_graph(DEGREE, SPINS, seed=0).edges)
    biases, weights = rng.normal(scale=0.2, size=SPINS), rng.normal(scale=0.2, size=len(pairs))
    spins = dict.fromkeys(range(SPINS), pgmbm.Unit("spin"))
    model = pgmbm.Model.from_terms({(i,): bias for i, bias in enumerate(biases)}, units=spins)
    program = pgmbm.compile(model.with_factors(pairs, weights), backend="cuda")
    graph = biases, pairs, weights, lower(program.model).colours

    def ours(seed):
        return program.trace(1, chains=CHAINS, burn_in=sweeps - 1, rng=seed).states[0]

    makers = {"thrml": gibbs.thrml, "jitted JAX": gpu_peers.jax_gibbs}
    samplers = {OURS: (ours, sweeps)}
    samplers |= {name: (makers[name](*graph, CHAINS, PEER_SWEEPS), PEER_SWEEPS) for name in peers}
    rates, energies = {}, {}
    for name, (sample, length) in samplers.items():
        energies[name] = program.model.energy(sample(next(seeds))[:512])
        (seconds,) = in_turn({name: lambda sample=sample: sample(next(seeds))}, 3).values()
        rates[name] = CHAINS * SPINS * length / seconds / 1e9
        error = energies[name].std() * (2 / 512) ** 0.5
        assert abs(energies[name].mean() - energies[OURS].mean()) < 5 * error, f"{name} disagrees"
    return {"rates": rates}


def _race(run, repeats):
    """Seconds on each backend for run(backend, is_brief), and the last answers."""
    answers = {}
    for backend in ("cuda", "numba"):
        run(backend, True)
    contenders = {
        backend: lambda backend=backend: answers.update({backend: run(backend, False)})
        for backend in ("cuda", "numba")
    }
    return {"seconds": in_turn(contenders, repeats), "answers": answers}


def ais(steps, repeats):
    rows = learners.mnist()
    program = pgmbm.compile(training.xbm("xbm", rows), backend="cuda")
    program.fit(rows, rng=0, progress=False, **learners.RECIPE | {"epochs": 10})

    def run(backend, is_brief):
        # By default numba would spend longer on the bounds than on AIS.
        compiled = pgmbm.compile(program.model, backend=backend, budget=pgmbm.Budget(seconds=0.1))
        sweeps = 1000 if is_brief else steps
        found = compiled.log_partition(method="ais", chains=CHAINS, sweeps=sweeps, rng=0)
        return found.value, found.stderr

    found = _race(run, repeats)
    values, errors = zip(*found["answers"].values(), strict=True)
    assert abs(values[0] - values[1]) < 5 * math.hypot(*errors), found
    return found


def annealing(lengths, repeats):
    model, races = pgmbm.load(instances() / "gset" / "G22.txt"), {}
    for sweeps in lengths:

        def run(backend, is_brief, sweeps=sweeps):
            program = pgmbm.compile(model, backend=backend)
            found = program.anneal(reads=CHAINS, sweeps=10 if is_brief else sweeps, rng=0)
            _, factor, shift = model.notes.objective
            return float(factor * found.energies.mean() + shift), found.objective

        races[str(sweeps)] = _race(run, repeats if sweeps < 10**5 else 1)
        (own, _), (other, _) = races[str(sweeps)]["answers"].values()
        assert own > 0.999 * other, races
    return {"races": races}


def giant(side):
    rows, timed = scale.sparse_bits(2 * scale.N_ROWS, side), scale.Times()
    model = timed("xbm", lambda: pgmbm.xbm(side, side, data=rows, rng=0))
    program = pgmbm.compile(model, backend="cuda")
    history = timed(
        "fit", lambda: program.fit(rows, method="cd", epochs=GIANT_EPOCHS, rng=0, progress=False)
    )
    errors = [scale.reconstruction_error(m, rows[:1]) for m in (model, program.model)]
    assert errors[1] < 0.95 * errors[0], errors
    step = statistics.median(epoch.seconds for epoch in history) / 2
    card = device.current().xp.get_default_memory_pool().total_bytes()
    return {"side": side, "weights": model.n_weights, "step": step, "card": card, **timed}


def cases(quick):
    """name -> a function and its arguments"""
    shrink, repeats = (10, 1) if quick else (1, 3)
    return {
        "machine": (describe,),
        "epochs": (epochs, list(gpu_peers.TORCH)),
        "flips": (flips, ["thrml", "jitted JAX"], GIBBS_SWEEPS // shrink),
        "ais": (ais, AIS_STEPS // shrink, repeats),
        "annealing": (annealing, ANNEALING_SWEEPS[: 1 if quick else None], repeats),
        "giant": (giant, GIANT // shrink**2),
    }


def tables(result):
    epoch_rows = [
        (
            f"{int(batch):,}",
            *(figure(1e3 * seconds[name]) for name in (*gpu_peers.TORCH, OURS, "rest")),
        )
        for batch, seconds in result["epochs"]["seconds"].items()
    ]
    peers = [f"torch, {name}" for name in gpu_peers.TORCH]
    ais_row = (
        f"AIS, {AIS_STEPS:,} steps: log Z",
        *_race_cells(result["ais"], "{:.3f} ± {:.3f}"),
    )
    race_rows = [
        (f"G22, {int(sweeps):,} sweeps: mean and best cut", *_race_cells(race, "{:,.0f}, {:,.0f}"))
        for sweeps, race in result["annealing"]["races"].items()
    ]
    large = result["giant"]
    giant_rows = [
        ("weights", f"{large['weights']:,}"),
        ("Algorithm 1, on the host", f"{figure(large['xbm'], 2)} s"),
        (f"`fit`, {GIANT_EPOCHS} epochs of two batches", f"{figure(large['fit'], 2)} s"),
        ("one step on 100 rows", f"{figure(large['step'], 2)} s"),
        (
            "memory of the card, and of the host",
            f"{large['card'] / 1e9:.0f} GB, {large['peak'] / 1e9:.0f} GB",
        ),
    ]
    rates = result["flips"]["rates"]
    return {
        "gpu-machine": result["machine"]["text"],
        "gpu-epochs": table(("batch", *peers, OURS, "the rest of `fit`, once"), epoch_rows),
        "gpu-gibbs": table(("sampler", "updates a ns"), [(n, figure(r)) for n, r in rates.items()]),
        "gpu-races": table(
            ("work", "numba, s", "cuda, s", "numba found", "cuda found"), [ais_row, *race_rows]
        ),
        "gpu-giant": table(("XBM", f"{large['side']:,} units a layer"), giant_rows),
    }


def _race_cells(race, answer):
    names = "numba", "cuda"
    seconds = [figure(race["seconds"][name]) for name in names]
    return *seconds, *(answer.format(*race["answers"][name]) for name in names)


def targets(result):
    found = [
        Target(f"epoch, batches of {int(batch):,}", f"dense torch, {name}", s[name] / s[OURS], 10)
        for batch, s in result["epochs"]["seconds"].items()
        for name in gpu_peers.TORCH
    ]
    rates = dict(result["flips"]["rates"])
    own = rates.pop(OURS)
    found.append(Target("Gibbs sampling", "", own, 150, " a ns"))
    found += [Target("Gibbs sampling", name, own / rate, 5) for name, rate in rates.items()]
    races = {"AIS": result["ais"]}
    races |= {
        f"annealing G22, {int(n):,} sweeps": r for n, r in result["annealing"]["races"].items()
    }
    for work, race in races.items():
        found.append(Target(work, "numba", race["seconds"]["numba"] / race["seconds"]["cuda"], 20))
    return found
