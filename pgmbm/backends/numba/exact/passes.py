"""Fused passes."""

from pgmbm.backends.scipy.exact.passes import Passes


class FusedPasses(Passes):
    pass
