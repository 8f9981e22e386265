"""A topology of bounded elimination width, learnt from data."""

from pgmbm.passes.tractable.tractable import Tractable

__all__ = ["Tractable"]
