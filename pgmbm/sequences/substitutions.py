"""The effects of substitutions in a wild type, whose residues are first given their sites."""

import csv
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from pgmbm.io.files import FilePath, read_text
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.errors import InvalidValueError, warn
from pgmbm.ir.model import Model
from pgmbm.sequences.alignment import ALPHABETS, records, state_table
from pgmbm.sequences.family import require_family

#: In nats: BLAST's 11 and 1 half-bits.
_GAP_OPENING, _GAP_EXTENSION = -3.8, -0.35
#: The share of a site's frequencies that gives way to those of the whole family.
_SMOOTHING = 0.1
#: Nats by which shifting a sequence of the model's own length must gain, to be more than chance.
_CLEAR_GAIN = 7.0
_SUBSTITUTION = re.compile(r"([A-Z])(-?\d+)([A-Z])")


def mutations(
    model: Model, wild_type: Any, mutants: Iterable[str] | None = None, *, first: int | None = None
) -> dict[str, float]:
    """Score mutants by log p(mutant) - log p(wild type). Below 0, the family disfavours them.

    Parameters
    ----------
    model : Model
        Of an alignment, and trained.
    wild_type : path, [str] or {name: str}
        One sequence. A row of the family's alignment keeps its sites; any other is aligned to
        the sites' frequencies.
    mutants : iterable of str, optional
        Such as "P311A", or "P311A:K312R" for several changes at once. By default, every single
        substitution of the residues that align.
    first : int, optional
        The number of the wild type's first residue. By default 311 for a name such as
        "DLG4_RAT/311-393", and otherwise 1.

    Returns
    -------
    dict
        {mutant: score}, with NaN where a changed residue aligns to no site.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> model = sequences.fit(["GAC", "GUC"], weights=[20, 20], steps=5, rng=0)
    >>> sequences.mutations(model, {"mine/11-13": "GAC"}, ["G11A"])["G11A"] < 0
    True
    """
    letters = ALPHABETS[require_family("mutations", model)]
    place, names, texts = records(wild_type)
    if len(texts) != 1:
        raise InvalidValueError(f"{place}the wild type is one sequence, not {len(texts):,}")
    residues, table = re.sub(r"[.-]", "", texts[0].upper()), state_table(letters)
    if first is None:
        first = int(span[1]) if (span := re.match(r"\S*/(\d+)-\d+(\s|$)", names[0])) else 1
    first = whole("first", first, minimum=-(10**9))
    states = table[list(residues.encode())]
    sites = _sites(model, texts[0], states.clip(0))
    sites[states < 0] = -1
    if (n_aligned := np.count_nonzero(sites >= 0)) < len(model.units.observed) / 2:
        fault = f"{place}the wild type aligns to {n_aligned} of the model's {model.n_units} sites"
        if not n_aligned:
            raise InvalidValueError(f"{fault}; is it of this family?")
        warn(f"{fault}; is it of this family?")
    wild = np.zeros(model.n_units, np.uint8)
    wild[sites[sites >= 0]] = states[sites >= 0]
    if mutants is None:
        mutants = [
            f"{residues[at]}{first + at}{letter}"
            for at in np.flatnonzero(sites >= 0)
            for letter in letters[1:].replace(letters[states[at]], "")
        ]
    mutants = [mutants] if isinstance(mutants, str) else list(mutants)
    rows, is_placed = np.tile(wild, (len(mutants), 1)), np.ones(len(mutants), bool)
    for number, mutant in enumerate(mutants):
        for at, state in _changes(mutant, residues, first, table).items():
            is_placed[number] &= sites[at] >= 0
            rows[number, sites[at]] = state
    energies = model.without_encoding().energy(np.vstack([wild, rows]))
    scores = np.where(is_placed, energies[0] - energies[1:], np.nan)
    return dict(zip(mutants, scores.tolist(), strict=True))


def read_mutants(path: FilePath) -> list[str]:
    """One a line, or a table's column "mutant"."""
    lines = [line for line in read_text(path).splitlines() if line.strip() and line[0] != "#"]
    for delimiter in ",;\t" if lines else ():
        header, *rows = csv.reader(lines, delimiter=delimiter)
        if "mutant" in (names := [name.strip().lower() for name in header]):
            at = names.index("mutant")
            lines = [row[at] for row in rows if row[at:] and row[at].strip()]
            break
    if not lines:
        raise InvalidValueError(f"{path} lists no mutants")
    return [line.strip() for line in lines]


def _changes(mutant: str, residues: str, first: int, table: Array) -> dict[int, int]:
    """{position in the wild type: new state}"""
    found: dict[int, int] = {}
    for part in re.split(r"[:,;+/ ]+", str(mutant).strip().upper()):
        if not (match := _SUBSTITUTION.fullmatch(part)) or table[ord(match[3])] < 0:
            raise InvalidValueError(
                f"{mutant!r} is not a substitution such as {residues[0]}{first}A"
            )
        at, old = int(match[2]) - first, match[1]
        own = residues[at] if 0 <= at < len(residues) else None
        if own is None or (own != old and not table[ord(own)] == table[ord(old)] > 0):
            raise InvalidValueError(
                f"{mutant}: the wild type has {own or 'no residue'} at {match[2]}, when numbered "
                f"from {first} to {first + len(residues) - 1}; first (--first) sets the numbering"
            )
        if at in found:
            raise InvalidValueError(f"{mutant} changes residue {match[2]} twice")
        found[at] = int(table[ord(match[3])])
    return found


def _sites(model: Model, text: str, states: Array) -> Array:
    """Each residue's site, or -1. Frequencies alone misplace residues that are not conserved."""
    if model.notes.base_rates is None or len(model.units.hidden):
        raise InvalidValueError("mutations needs a trained model without hidden units")
    written = _as_written(text, model.n_units)
    is_marked = len(states) < len(text) or text not in (text.upper(), text.lower())
    if written is not None and is_marked:
        return written
    counts = model.notes.base_rates[:, 0].reshape(model.n_units, -1)[:, 1:] + 1e-6
    odds = counts / counts.sum(axis=1, keepdims=True) / (counts.sum(axis=0) / counts.sum())
    scores = np.pad(np.log((1 - _SMOOTHING) * odds + _SMOOTHING), ((0, 0), (1, 0)))
    found, best = _aligned(scores, states)
    if written is not None and best < scores[written, states].sum() + _CLEAR_GAIN:
        return written
    return found


def _as_written(text: str, n_sites: int) -> Array | None:
    """Each residue's site, or -1, if the text has this many as a row of an alignment."""
    if text in (text.upper(), text.lower()):
        text = text.upper().replace(".", "-") if len(text) == n_sites else text.upper()
    cells = np.array(list(text), "U1")
    is_site = np.char.isupper(cells) | (cells == "-")
    if is_site.sum() != n_sites:
        return None
    return np.where(is_site, np.cumsum(is_site) - 1, -1)[np.char.isalpha(cells)]


def _aligned(scores: Array, states: Array) -> tuple[Array, float]:
    """The sites and the score of the best alignment, with free ends, to (sites, letters) scores."""
    from Bio.Align import PairwiseAligner

    if not len(states):
        return np.empty(0, np.int64), 0.0
    n_sites, q = scores.shape
    # The aligner compares two strings of one alphabet, so each site is a letter of its own.
    matrix = np.zeros((q + n_sites,) * 2)
    matrix[q:, :q] = scores
    aligner: Any = PairwiseAligner()
    aligner.substitution_matrix = matrix
    aligner.open_gap_score, aligner.extend_gap_score = _GAP_OPENING, _GAP_EXTENSION
    aligner.end_gap_score = 0
    best = aligner.align(np.arange(q, len(matrix), dtype=np.int32), states.astype(np.int32))[0]
    (site, residue), found = best.indices, np.full(len(states), -1)
    found[residue[residue >= 0]] = site[residue >= 0]
    return found, best.score
