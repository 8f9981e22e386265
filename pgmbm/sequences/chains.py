"""Drawing and scoring sequences."""

from typing import Any

import numpy as np

from pgmbm.infer.ais import start_at
from pgmbm.infer.estimate import Estimate
from pgmbm.infer.query import NO_UNITS, Query, tempered
from pgmbm.infer.runtime import Runtime
from pgmbm.infer.sampler import Sampler
from pgmbm.ir.arguments import Array, Seed, generator, whole
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.program import compile
from pgmbm.sequences.alignment import ALPHABETS, Alignment, read_alignment
from pgmbm.sequences.family import require_family

#: In standard errors, the drift of the chains' mean energy that chance would not explain.
_MOST_DRIFT = 5.0


def sample(
    model: Model,
    n: int = 10,
    *,
    burn_in: int = 200,
    temperature: float = 1.0,
    rng: Seed = None,
    threads: int | None = None,
) -> Alignment:
    """Draw new sequences, each from a Gibbs chain of its own that starts from independent sites.

    Parameters
    ----------
    model : Model
        Of an alignment.
    n : int
        How many.
    burn_in : int
        Sweeps of each chain.
    temperature : float
        Below 1, it favours the likelier sequences.
    rng : int or numpy.random.Generator, optional
    threads : int, optional
        By default, all cores.

    Returns
    -------
    Alignment

    Warns
    -----
    PgmbmWarning
        If the chains' mean energy still moved in the second half of the sweeps.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> sequences.sample(sequences.potts(["ACGU"]), 3, rng=0)
    <Alignment: 3 sequences, 4 sites>
    """
    letters = ALPHABETS[require_family("sample", model)]
    n, burn_in = whole("n", n), whole("burn_in", burn_in)
    if any(group.weights.min() == -np.inf for group in model.table_groups):
        raise InvalidValueError("this model has hard constraints; draw from it by Program.sample")
    query = Query(tempered(model, temperature), Runtime(threads=threads), generator(rng))
    sampler = Sampler(query, NO_UNITS, n, burn_in)
    start = start_at(model.units, model.notes.base_rates)
    states, drift = np.empty((n, len(model.units.observed)), np.uint8), np.zeros(n)
    for some in sampler.row_groups(n, 1):
        count = len(states[some])
        chains = sampler.chains_from(start, np.empty((1, 0)), count)
        for sweeps in burn_in // 2, burn_in - burn_in // 2:
            sampler.sweep(chains, count, sampler.weights, np.ones(sweeps))
            drift[some] = sampler.kernels.score(chains, sampler.weights) - drift[some]
        states[some] = sampler.states(chains)[:, model.units.observed]
    if n >= 30 and abs(drift.mean()) > _MOST_DRIFT * drift.std() / np.sqrt(n):
        warn(
            f"the chains have not settled: their mean energy moved by {-drift.mean():+.2g} in the "
            f"last {burn_in - burn_in // 2} sweeps; raise burn_in"
        )
    return Alignment(tuple(f"sample{number}" for number in range(1, n + 1)), states, letters)


def score(
    model: Model,
    alignment: Any,
    *,
    chains: int | None = None,
    sweeps: int | None = None,
    rng: Seed = None,
    threads: int | None = None,
) -> Estimate[Array]:
    """The log-probability of each aligned sequence.

    Differences between sequences are exact. The error is that of log Z, which they all share. It is
    found as `Program.log_prob` finds it: exactly for a few sites, and otherwise by annealing.

    Parameters
    ----------
    model : Model
        Of an alignment.
    alignment : Alignment, or what `read_alignment` takes
    chains, sweeps : int, optional
        The effort for log Z.
    rng : int or numpy.random.Generator, optional
    threads : int, optional
        By default, all cores.

    Returns
    -------
    Estimate
        With a value for each sequence.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> sequences.score(sequences.potts(["AC"]), ["GU"]).value.round(2)
    array([-3.22])
    """
    states = aligned_for(model, alignment, "score").states
    program = compile(model.without_encoding(), threads=threads)
    return program.log_prob(states, chains=chains, sweeps=sweeps, rng=rng)


def aligned_for(model: Model, source: Any, function: str) -> Alignment:
    alignment = read_alignment(source, require_family(function, model))
    if (found := alignment.states.shape[1]) != (wanted := len(model.units.observed)):
        raise InvalidValueError(
            f"the sequences have {found} sites and the model {wanted}; align them to its family"
        )
    return alignment
