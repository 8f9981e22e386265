"""Drawing and scoring sequences, by chains that gather by state."""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from pgmbm.backends.by_state.panels import Panels, Weights
from pgmbm.infer.estimate import Estimate
from pgmbm.ir.arguments import Array, Seed, generator, positive, whole
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import parameters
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
    from pgmbm.backends.by_state.kernels import sweep

    letters, rng = ALPHABETS[require_family("sample", model)], generator(rng)
    vector = parameters(model) / positive("temperature", temperature)
    weights = Panels(model, "sample").spread(vector)
    states = np.zeros((whole("n", n), model.n_units), np.uint8)
    sweep(Weights(_independent(model, weights), weights.couplings), states, rng, threads, beta=0)
    for number in range(whole("burn_in", burn_in)):
        if number == burn_in // 2:
            halfway = _scores(weights, states)
        sweep(weights, states, rng, threads)
    drift = _scores(weights, states) - halfway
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
    chains: int = 256,
    sweeps: int = 2000,
    rng: Seed = None,
    threads: int | None = None,
) -> Estimate[Array]:
    """The log-probability of each aligned sequence.

    Differences between sequences are exact. The error is that of log Z, which they all share. It is
    found by annealed importance sampling from independent sites.

    Parameters
    ----------
    model : Model
        Of an alignment.
    alignment : Alignment, or what `read_alignment` takes
    chains, sweeps : int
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
    >>> sequences.score(sequences.potts(["AC"]), ["GU"], sweeps=10, rng=0).value.round(2)
    array([-3.22])
    """
    from pgmbm.backends.by_state.kernels import sweep

    alignment, rng = aligned_for(model, alignment, "score"), generator(rng)
    weights = Panels(model, "score").spread(parameters(model))
    start, states = (
        _independent(model, weights),
        np.zeros((whole("chains", chains, 2), model.n_units), np.uint8),
    )
    rest = Weights(weights.biases - start, weights.couplings)
    log_weights = np.full(chains, logsumexp(start.astype(float), axis=1).sum() + model.offset)
    for beta in (np.arange(whole("sweeps", sweeps)) / sweeps).tolist():
        sweep(Weights(start + beta * rest.biases, weights.couplings), states, rng, threads, beta)
        log_weights += _scores(rest, states) / sweeps
    log_z = logsumexp(log_weights, b=1 / chains)
    error = np.exp(log_weights - log_z).std(ddof=1) / np.sqrt(chains)
    doubts = [
        f"the annealing's log weights spread by {log_weights.std():.2g}, so log Z may be too low "
        f"and the scores too high; raise sweeps"
    ] * bool(log_weights.std() > 1)
    values = _scores(weights, alignment.states) + model.offset - log_z
    errors = np.full(len(values), error)
    return Estimate(
        values, errors, False, "ais", {"log_z_stderr": float(error)}, tuple(doubts), log_weights
    ).announced()


def aligned_for(model: Model, source: Any, function: str) -> Alignment:
    alignment = read_alignment(source, require_family(function, model))
    if (found := alignment.states.shape[1]) != (wanted := len(model.units.observed)):
        raise InvalidValueError(
            f"the sequences have {found} sites and the model {wanted}; align them to its family"
        )
    return alignment


def _independent(model: Model, weights: Weights) -> Array:
    """Biases for the frequencies in the training data; for an untrained model, its own."""
    biases, rates = weights.biases.copy(), model.notes.base_rates
    if rates is not None:
        frequencies = rates[:, 0].reshape(model.n_units, -1)
        biases[:, : frequencies.shape[1]] = np.log(frequencies + 1e-4)
    return biases


def _scores(weights: Weights, states: Array) -> Array:
    from pgmbm.backends.by_state.kernels import coupling_scores

    picked = weights.biases[np.arange(states.shape[1]), states]
    return picked.sum(axis=1, dtype=float) + coupling_scores(weights.couplings, states)
