"""Simulated annealing on factors of any order and units of any type."""

from pgmbm.infer.annealing.solve import Solutions, anneal

__all__ = ["Solutions", "anneal"]
