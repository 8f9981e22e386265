"""Figures, each a function that returns matplotlib axes, and the page that holds them all.

matplotlib is imported when the first figure is drawn. See docs/report.md.
"""

from pgmbm.report.families import plot_contacts
from pgmbm.report.figures import (
    plot_adjacency,
    plot_ais_weights,
    plot_degrees,
    plot_filters,
    plot_hypergraph,
    plot_interactions,
    plot_learning_curve,
    plot_moments,
    plot_samples,
)
from pgmbm.report.page import write_report

__all__ = [
    "plot_adjacency",
    "plot_ais_weights",
    "plot_contacts",
    "plot_degrees",
    "plot_filters",
    "plot_hypergraph",
    "plot_interactions",
    "plot_learning_curve",
    "plot_moments",
    "plot_samples",
    "write_report",
]
