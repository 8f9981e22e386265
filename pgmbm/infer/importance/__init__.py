"""Annealed importance sampling: its path, the fitting of its start, and the sums along it."""

from pgmbm.infer.importance.sums import forward, reverse

__all__ = ["forward", "reverse"]
