"""The strongest interactions between columns, with those that hidden units induce."""

from pgmbm.infer.interactions.result import Interaction, Interactions, interactions

__all__ = ["Interaction", "Interactions", "interactions"]
