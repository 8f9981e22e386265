"""scikit-learn estimators: a stand-in for `BernoulliRBM`, a classifier and an imputer."""

from pgmbm.interop.sklearn.classifier import BoltzmannClassifier
from pgmbm.interop.sklearn.machine import BoltzmannMachine
from pgmbm.interop.sklearn.tables import BoltzmannImputer

__all__ = ["BoltzmannClassifier", "BoltzmannImputer", "BoltzmannMachine"]
