"""Passes: rewrites of the IR, and the names that specs know them by."""

from pgmbm.passes.base import Pass, Preserves

__all__ = ["Pass", "Preserves"]
