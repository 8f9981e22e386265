"""The Potts model of an alignment, and the recipe that trains it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, Seed, as_path, generator, positive, share, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, Notes, refuse_constraints, require_model
from pgmbm.passes import PruneByEffect
from pgmbm.passes.base import check_budget
from pgmbm.program import compile
from pgmbm.sequences.alignment import ALPHABETS, Alignment, read_alignment
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.table import Encoding
from pgmbm.train.checkpoints import Checkpoint, model_digest
from pgmbm.train.preparation import weighted_rows

#: plmc's penalties on squares, beside a sum over sequences; a coupling's is for each other site.
_ON_FIELDS, _ON_COUPLINGS = 0.01, 0.2
_SWEEPS, _SHARE_AFTER_CUT = 4, 3 / 8
_DRAWS_FOR_PRUNING = 4000


def site_names(count: int) -> tuple[str, ...]:
    return tuple(f"site{number}" for number in range(1, count + 1))


def alphabet_of(model: Model) -> str | None:
    """The name of the alphabet, if this is the model of an alignment."""
    encoding = model.encoding
    if encoding is None or model.observed_labels != site_names(len(encoding.names)):
        return None
    used = {getattr(codec, "labels", None) for codec in encoding.codecs}
    return next((name for name, letters in ALPHABETS.items() if used == {tuple(letters)}), None)


def require_family(function: str, model: Model) -> str:
    require_model(function, model)
    refuse_constraints(function, model)
    if (alphabet := alphabet_of(model)) is None:
        raise InvalidValueError(
            f"{function} needs the model of an alignment, as pgmbm fit family.fasta makes"
        )
    return alphabet


def require_pairs(n_sites: int) -> int:
    """Their number."""
    if n_sites < 2:
        raise InvalidValueError("the alignment has one site, and a Potts model needs two or more")
    return n_sites * (n_sites - 1) // 2


def potts(alignment: Any) -> Model:
    """An untrained model: a categorical unit for each site, and a table for each pair of them.

    Parameters
    ----------
    alignment : Alignment, or what `read_alignment` takes

    Returns
    -------
    Model
        Its columns are "site1", "site2" and so on, and their labels are the letters.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> sequences.potts(["ACGU", "AC-U"])
    <Model: 4 units, 150 weights>
    """
    alignment = read_alignment(alignment)
    n_sites, q = alignment.states.shape[1], len(alignment.letters)
    n_pairs = require_pairs(n_sites)
    check_budget(f"{n_sites:,} sites", n_pairs * q * q, 0, "cut the alignment into domains")
    names = site_names(n_sites)
    codecs = tuple(Labels(name, "categorical", tuple(alignment.letters)) for name in names)
    # Every letter has a state, so the count of rows, which prices an unseen one, plays no part.
    encoding = Encoding(codecs, names, True, {}, len(alignment))
    pairs = np.column_stack(np.triu_indices(n_sites, 1))
    tables = Factors(pairs, np.zeros((n_pairs, q, q)), np.zeros(n_pairs, bool))
    biases = Factors.of(np.arange(n_sites * q)[:, None], 0.0)
    return Model(encoding.units(), 0.0, {1: biases}, (tables,), Notes(encoding=encoding))


def weights_for(alignment: Alignment, weights: Any, threads: int | None) -> Array:
    if weights is None:
        return alignment.weights(threads=threads)
    weighted_rows(alignment.states, weights)  # for its checks
    return np.asarray(weights, float)


def fit(
    alignment: Any,
    *,
    weights: Any = None,
    density: float = 1.0,
    steps: int = 400,
    seconds: float | None = None,
    checkpoint: Any = None,
    resume: bool = False,
    rng: Seed = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Model:
    """Learn a generative Potts model of a family, by Boltzmann learning.

    Parameters
    ----------
    alignment : Alignment, or what `read_alignment` takes
    weights : array_like of shape (sequences,), optional
        By default `alignment.weights()`. Their sum sets the strength of the data against the prior.
    density : float
        The share of the couplings to keep. Below 1, they are pruned by their effect on the
        likelihood, at most half at a time, with more training after each cut.
    steps : int
        Of the first training. Each cut adds three eighths as many.
    seconds : float, optional
        Cut the training short, so that it takes about this long at most.
    checkpoint : path, optional
        Keep the run in this file, and the training after each cut in one beside it.
    resume : bool
        Go on from those files.
    rng : int or numpy.random.Generator, optional
    threads : int, optional
        By default, all cores.
    progress : bool, optional
        Whether to show a bar. By default only on a terminal.

    Returns
    -------
    Model

    Examples
    --------
    >>> from pgmbm import sequences
    >>> sequences.fit(["GC", "CG"] * 5, steps=5, rng=0)
    <Model: 2 units, 25 weights>
    """
    from pgmbm.sequences.chains import sample

    alignment = read_alignment(alignment)
    n_cuts = int(np.ceil(-np.log2(share("density", density))))
    model, weights = potts(alignment), weights_for(alignment, weights, threads)
    sizes = model.n_weights * np.geomspace(1, density, n_cuts + 1)
    lengths = [whole("steps", steps)] + [math.ceil(_SHARE_AFTER_CUT * steps)] * n_cuts
    rngs = generator(rng).spawn(len(sizes))
    for cut, (size, length) in enumerate(zip(sizes, lengths, strict=True)):
        if cut:
            # Not the run's generator: the same model gives the same cut when the run is resumed.
            drawn = sample(model, _DRAWS_FOR_PRUNING, rng=cut, threads=threads).states
            model = PruneByEffect(n_weights=round(size)).apply(model, data=drawn)
        how = {"method": "pairwise_pcd", "epochs": length, "k": _SWEEPS, "data_biases": not cut}
        if seconds is not None:
            how["seconds"] = positive("seconds", seconds) * length / sum(lengths)
        how |= {"rng": rngs[cut], "progress": progress, "momentum": 0.5}
        how |= {"checkpoint": checkpoint, "resume": resume}
        if cut and checkpoint is not None:
            path = _beside(checkpoint, cut, model)
            how |= {"checkpoint": path, "resume": resume and path.exists()}
        model = trained(model, alignment.states, weights, threads, 0.02, how)
    return model


def _beside(checkpoint: Any, cut: int, pruned: Model) -> Path:
    """Named after the model that it starts from, so that another run's is never taken for it."""
    first = checkpoint.path if isinstance(checkpoint, Checkpoint) else as_path(checkpoint)
    return first.with_stem(f"{first.stem}.cut{cut}-{model_digest(pruned)[-8:]}")


def trained(
    model: Model,
    states: Array,
    weights: Array,
    threads: int | None,
    rate: float,
    how: dict[str, Any],
) -> Model:
    """By centred Adam. The model has a table for each of its visible units and each other site."""
    n_sites = len(model.units.inputs) or model.n_units
    program = compile(model.without_encoding(), threads=threads)
    program.fit(
        states,
        sample_weight=weights,
        optimizer="adam",
        center=True,
        learning_rate={"start": rate, "end": 0},
        weight_decay=_ON_COUPLINGS * (n_sites - 1) / weights.sum(),
        bias_decay=2 * _ON_FIELDS / weights.sum(),
        **how,
    )
    return replace(program.model, notes=replace(program.model.notes, encoding=model.encoding))
