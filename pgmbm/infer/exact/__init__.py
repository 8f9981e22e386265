"""Exact inference: `prepare` plans once, and each query takes parameters and rows of values."""

from pgmbm.infer.exact.engine import Engine, prepare
from pgmbm.infer.exact.queries import (
    energy_moments,
    log_partition,
    marginals,
    moments,
    most_probable,
    sample,
)
from pgmbm.lower.elimination.cost import Budget, Cost

__all__ = [
    "Budget",
    "Cost",
    "Engine",
    "energy_moments",
    "log_partition",
    "marginals",
    "moments",
    "most_probable",
    "prepare",
    "sample",
]
