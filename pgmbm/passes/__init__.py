"""Passes: rewrites of the IR, and the names that specs know them by."""

from pgmbm.ir.printer import format_terms
from pgmbm.passes.base import Pass, Preserves
from pgmbm.passes.basis import ToBinary, ToProducts, ToSpin, ToTables
from pgmbm.passes.codebook import Codebook
from pgmbm.passes.decimation import Decimate, is_decimatable
from pgmbm.passes.gauge import ZeroSum
from pgmbm.passes.graph import Graph
from pgmbm.passes.hardware import ToOneHot, ToPairs, ToPenalties, ToQubo
from pgmbm.passes.neighborhoods import Neighborhoods
from pgmbm.passes.ordered import TieOrdered
from pgmbm.passes.prune import Prune
from pgmbm.passes.prune_by_effect import PruneByEffect
from pgmbm.passes.receptive_fields import ReceptiveFields
from pgmbm.passes.registry import register
from pgmbm.passes.regressions import Regressions
from pgmbm.passes.stack import Stack
from pgmbm.passes.topology import AllFactors, Dense
from pgmbm.passes.tractable import Tractable
from pgmbm.passes.translations import TieTranslations
from pgmbm.passes.xbm import XBM, FixProb

__all__ = [
    "XBM",
    "AllFactors",
    "Codebook",
    "Decimate",
    "Dense",
    "FixProb",
    "Graph",
    "Neighborhoods",
    "Pass",
    "Preserves",
    "Prune",
    "PruneByEffect",
    "ReceptiveFields",
    "Regressions",
    "Stack",
    "TieOrdered",
    "TieTranslations",
    "ToBinary",
    "ToOneHot",
    "ToPairs",
    "ToPenalties",
    "ToProducts",
    "ToQubo",
    "ToSpin",
    "ToTables",
    "Tractable",
    "ZeroSum",
    "format_terms",
    "is_decimatable",
    "register",
]
