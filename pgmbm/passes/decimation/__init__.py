"""Removing units exactly: Farguell, Gómez-Ramírez and Mazzanti 2006, for any order and type."""

from pgmbm.passes.decimation.decimate import Decimate, is_decimatable, maximise_low_degree
from pgmbm.passes.decimation.reduction import Rewrite

__all__ = ["Decimate", "Rewrite", "is_decimatable", "maximise_low_degree"]
