"""Fused leaves."""

from pgmbm.backends.scipy.exact.leaves import Leaves


class FusedLeaves(Leaves):
    pass
