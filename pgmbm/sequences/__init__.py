"""Potts models of protein and RNA families. See docs/sequences.md."""

from pgmbm.sequences.alignment import Alignment, read_alignment
from pgmbm.sequences.chains import sample, score
from pgmbm.sequences.comparison import pair_correlation
from pgmbm.sequences.contact_map import contacts
from pgmbm.sequences.family import fit, potts
from pgmbm.sequences.substitutions import mutations

__all__ = [
    "Alignment",
    "contacts",
    "fit",
    "mutations",
    "pair_correlation",
    "potts",
    "read_alignment",
    "sample",
    "score",
]
