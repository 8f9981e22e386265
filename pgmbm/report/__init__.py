"""Figures, each a function that returns matplotlib axes, and the page that holds them all.

matplotlib is imported when the first figure is drawn. See docs/report.md.
"""

from pgmbm.report.dependence import plot_interactions, plot_moments
from pgmbm.report.images import plot_filters, plot_samples
from pgmbm.report.page import write_report
from pgmbm.report.progress import plot_ais_weights, plot_learning_curve
from pgmbm.report.structure import plot_adjacency, plot_degrees, plot_hypergraph

__all__ = [
    "plot_adjacency",
    "plot_ais_weights",
    "plot_degrees",
    "plot_filters",
    "plot_hypergraph",
    "plot_interactions",
    "plot_learning_curve",
    "plot_moments",
    "plot_samples",
    "write_report",
]
