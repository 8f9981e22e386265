"""Figures, each a function that returns matplotlib axes, and the page that holds them all.

matplotlib is imported when the first figure is drawn. See docs/report.md.
"""

from pgmbm.report.diagnostics import (
    plot_ais_weights,
    plot_interactions,
    plot_learning_curve,
    plot_moments,
)
from pgmbm.report.families import plot_contacts
from pgmbm.report.images import plot_filters, plot_samples
from pgmbm.report.page import write_report
from pgmbm.report.structure import plot_adjacency, plot_degrees, plot_hypergraph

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
