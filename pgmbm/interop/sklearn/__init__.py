"""scikit-learn estimators. See docs/sklearn.md."""

from pgmbm.interop.sklearn.classifier import BoltzmannClassifier
from pgmbm.interop.sklearn.machine import BoltzmannMachine

__all__ = ["BoltzmannClassifier", "BoltzmannMachine"]
