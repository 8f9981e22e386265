"""Simulated annealing on factors of any order and units of any type."""

from pgmbm.infer.annealing.solutions import Solutions
from pgmbm.infer.annealing.solve import anneal

__all__ = ["Solutions", "anneal"]
