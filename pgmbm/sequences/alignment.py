"""Alignments: reading FASTA, A2M and Stockholm files, writing FASTA, and weighting sequences."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmbm.io.files import FilePath, plain_suffix, read_text, write_lines
from pgmbm.ir.arguments import Array, share
from pgmbm.ir.errors import FileError, InvalidValueError, one_of, warn

#: The gap is state 0 of each.
ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "rna": "-ACGU", "dna": "-ACGT"}
FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fna", ".fas", ".afa", ".mfa", ".a2m", ".a3m")
_STOCKHOLM_SUFFIXES = (".sto", ".stk", ".sth", ".stockholm")
_NUCLEIC_SHARE = 0.9


@dataclass(frozen=True, eq=False, repr=False)
class Alignment:
    """Sequences of one length. `read_alignment` makes one from a file or from strings.

    Parameters
    ----------
    names : tuple of str
    states : ndarray of shape (sequences, sites)
        Positions in `letters`. They are also the values of a model's units.
    letters : str
        The alphabet, with the gap first.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> family = sequences.read_alignment(["ACGU", "AC-U"])
    >>> family, family.letters, family.sequences
    (<Alignment: 2 sequences, 4 sites>, '-ACGU', ['ACGU', 'AC-U'])
    """

    names: tuple[str, ...]
    states: Array
    letters: str

    def __post_init__(self) -> None:
        one_of("alphabet", self.letters, ALPHABETS.values())
        states = np.asarray(self.states)
        is_valid = states.ndim == 2 and states.dtype.kind in "iu" and len(states) == len(self.names)
        if not (is_valid and states.size and 0 <= states.min() <= states.max() < len(self.letters)):
            raise InvalidValueError(
                f"states must have a row for each name, of integers below {len(self.letters)}"
            )
        object.__setattr__(self, "states", np.ascontiguousarray(states, np.uint8))

    @property
    def sequences(self) -> list[str]:
        """Each row as text."""
        codes = np.frombuffer(self.letters.encode(), np.uint8)[self.states]
        return [row.tobytes().decode() for row in codes]

    def weights(self, identity: float = 0.8, *, threads: int | None = None) -> Array:
        """One over the number of sequences that are close to each, so that clones count once.

        Parameters
        ----------
        identity : float
            The share of the sites, gaps included, in which close sequences agree at least.
        threads : int, optional
            By default, all cores.

        Returns
        -------
        ndarray of shape (sequences,)
            Their sum is the effective number of sequences.

        Examples
        --------
        >>> from pgmbm import sequences
        >>> sequences.read_alignment(["ACGUA", "ACGUC", "GGGGG"]).weights().tolist()
        [0.5, 0.5, 1.0]
        """
        from pgmbm.backends.by_state.kernels import neighbours

        least = math.ceil(share("identity", identity) * self.states.shape[1] - 1e-9)
        return 1 / neighbours(self.states, least, threads)

    def save(self, path: FilePath) -> None:
        """Write it as FASTA.

        Parameters
        ----------
        path : str or path
            It is packed if it ends in .gz, .bz2, .xz or .zst.

        Examples
        --------
        >>> import tempfile
        >>> from pgmbm import sequences
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sequences.read_alignment({"a": "AC-U"}).save(f"{folder}/a.fasta")
        ...     sequences.read_alignment(f"{folder}/a.fasta").names
        ('a',)
        """
        write_lines(path, [self.fasta])

    def __len__(self) -> int:
        return len(self.states)

    def __repr__(self) -> str:
        return f"<Alignment: {len(self):,} sequences, {self.states.shape[1]:,} sites>"

    @property
    def fasta(self) -> str:
        """All records as text."""
        names = (" ".join(name.splitlines()) for name in map(str, self.names))
        return "\n".join(map(">{}\n{}".format, names, self.sequences))


def is_alignment(path: FilePath) -> bool:
    """By its name alone: a pipe can be read only once, and a table may begin with a >."""
    return plain_suffix(path) in FASTA_SUFFIXES + _STOCKHOLM_SUFFIXES


def read_alignment(source: Any, alphabet: str | None = None) -> Alignment:
    """Read aligned sequences, and leave out their insertions.

    Parameters
    ----------
    source : path, list of str, or {name: str}
        A file is FASTA, A2M or Stockholm, packed or not. Lower case and dots are insertions.
    alphabet : {"protein", "rna", "dna"}, optional
        By default it is a nucleic acid's if nine letters in ten are A, C, G, T, U or N.

    Returns
    -------
    Alignment

    Warns
    -----
    PgmbmWarning
        If letters outside the alphabet, such as X, are read as gaps.

    Examples
    --------
    >>> from pgmbm import sequences
    >>> sequences.read_alignment({"a": "MKvlL-W", "b": "MR..LFW"}).sequences
    ['MKL-W', 'MRLFW']
    """
    if isinstance(source, Alignment):
        if alphabet is not None and source.letters != ALPHABETS.get(alphabet):
            return replace(read_alignment(source.sequences, alphabet), names=source.names)
        return source
    place, names, texts = records(source)
    texts = _without_insertions(texts)
    lengths = np.array([len(text) for text in texts])
    usual = int(np.bincount(lengths).argmax())
    if len(odd := np.flatnonzero(lengths != usual)):
        raise InvalidValueError(
            f"{place}record {odd[0] + 1} ({names[odd[0]]}) has {lengths[odd[0]]} sites, where the "
            f"commonest length is {usual}; the sequences must be aligned. Lower case and dots "
            f"count as insertions"
        )
    if not usual:
        raise InvalidValueError(f"{place}the records have no sites")
    codes = np.frombuffer("".join(texts).encode(), np.uint8).reshape(len(texts), usual)
    counts = np.bincount(codes.ravel(), minlength=128)
    counts[ord("-")] = 0
    letters = ALPHABETS[one_of("alphabet", alphabet or _recognised(counts), ALPHABETS)]
    table = state_table(letters)
    if len(strays := np.flatnonzero(counts * (table < 0))):
        found, listed = counts[strays].sum(), ", ".join(map(chr, strays))
        if found > counts.sum() / 2:
            raise InvalidValueError(f"{place}most letters ({listed}) are not among {letters[1:]}")
        warn(f"{place}{found:,} letters outside {letters[1:]} are read as gaps ({listed})")
    return Alignment(tuple(names), table[codes].clip(0), letters)


def state_table(letters: str) -> Array:
    """Each ASCII code's state, or -1. Among nucleotides, T and U stand for each other."""
    table = np.full(128, -1, np.int8)
    table[list(letters.encode())] = np.arange(len(letters))
    if letters != ALPHABETS["protein"]:
        table[list(b"TU")] = len(letters) - 1
    return table


def _recognised(counts: Array) -> str:
    if counts[list(b"ACGTUN")].sum() < _NUCLEIC_SHARE * counts.sum():
        return "protein"
    return "dna" if counts[ord("T")] > counts[ord("U")] else "rna"


def _without_insertions(texts: list[str]) -> list[str]:
    """Case marks insertions only where both cases occur. Otherwise a dot is a gap."""
    joined = "".join(texts)
    if joined in (joined.upper(), joined.lower()):
        # Dots that fill whole columns, beside dashes, are those of A2M with no letter inserted.
        has_both = "." in joined and "-" in joined
        is_a2m = has_both and len({re.sub(r"[^.]", "-", text) for text in texts}) == 1
        return [text.upper().replace(".", "" if is_a2m else "-") for text in texts]
    return [re.sub(r"[a-z.]+", "", text) for text in texts]


def records(source: Any) -> tuple[str, list[str], list[str]]:
    """How errors about the source begin, and each record's name and text."""
    place = ""
    if isinstance(source, Mapping):
        found = [(str(name), text) for name, text in source.items()]
    elif isinstance(source, Sequence | np.ndarray) and not isinstance(source, str):
        found = [(str(number), text) for number, text in enumerate(source, 1)]
    else:
        place, found = f"{source}: ", _parsed(source)
    if not found:
        raise InvalidValueError(f"{place}there are no sequences")
    for number, (name, text) in enumerate(found, 1):
        if not isinstance(text, str):
            raise InvalidValueError(f"a sequence is a string, not {type(text).__name__}")
        if stray := re.search(r"[^A-Za-z.\-]", text):
            raise InvalidValueError(
                f"{place}record {number} ({name}) has {stray[0]!r} at position {stray.end()}; "
                f"a sequence holds letters, and - or . for gaps"
            )
    return place, [name for name, _ in found], [text for _, text in found]


def _parsed(path: FilePath) -> list[tuple[str, str]]:
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    text = read_text(path).lstrip()
    if text.startswith("# STOCKHOLM"):
        return _stockholm(path, text)
    text = re.sub(r"(?m)^[#;].*\n?", "", text).lstrip()
    if text and not text.startswith(">"):
        raise FileError(
            f"{path} starts with {text.splitlines()[0][:30]!r}, not with the > of FASTA or with "
            f"# STOCKHOLM"
        )
    return [
        (name.strip(), "".join(row.split())) for name, row in SimpleFastaParser(io.StringIO(text))
    ]


def _stockholm(path: FilePath, text: str) -> list[tuple[str, str]]:
    """As A3M. The sites are the columns that the RF line marks, or else those without lower case.

    Inserted letters are kept, since a wild type's residues are numbered with them.
    """
    from Bio import AlignIO

    try:
        found = AlignIO.read(io.StringIO(text), "stockholm")
    except (ValueError, AssertionError) as error:
        raise FileError(f"{path} is not one Stockholm alignment: {error}") from None
    cells = np.array([list(bytes(record.seq)) for record in found], np.uint8).view("S1")
    is_site: Any
    if marks := found.column_annotations.get("reference_annotation"):
        is_site = ~np.isin(list(marks), list(".-_~"))
    else:
        is_site = ~(np.char.islower(cells).any(axis=0) & np.char.isupper(cells).any())
    if not is_site.any():
        raise FileError(f"{path}: the records have no sites")
    cells = np.where(is_site, np.char.upper(cells), np.char.lower(cells))
    rows = (row[is_site | np.char.isalpha(row)].tobytes().decode("latin1") for row in cells)
    return [(record.id, row) for record, row in zip(found, rows, strict=True)]
