"""A classifier: the discriminative restricted Boltzmann machine (Larochelle and Bengio 2008)."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from pgmbm.interop.sklearn.base import (
    BoltzmannEstimator,
    dense,
    is_within_unit_range,
    training_order,
)
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.passes import Dense


class BoltzmannClassifier(ClassifierMixin, BoltzmannEstimator):  # type: ignore[misc]
    """Features are input units and the class is one categorical unit, joined by hidden units.

    p(class | features) and its gradient are exact, so nothing is sampled. Features outside
    [0, 1] are standardised.

    Parameters
    ----------
    n_components : int
        The number of hidden units.
    learning_rate, batch_size, n_iter
        Adam's first step size, which falls to 0; the rows of a step; and the number of epochs.
    topology : "dense", "xbm", "fixprob", or a pass such as ``XBM(("v", "h"), n_weights=2000)``
        Joins the features "v" to the hidden units "h". The class is joined to all of both.
    train_options : dict, optional
        Keywords of `Program.fit`, which overrule the choices made in `fit`.
    backend, threads
        As for `pgmbm.compile`.

    Attributes
    ----------
    classes_ : the labels, sorted, and with probability 0 if all their rows have weight 0
    model_, history_, n_iter_ : the `pgmbm.Model`, its training history, and the epochs run
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        learning_rate: float = 0.05,
        batch_size: int = 50,
        n_iter: int = 30,
        verbose: int = 0,
        random_state: Any = None,
        topology: Any = "dense",
        train_options: Mapping[str, Any] | None = None,
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.verbose = verbose
        self.random_state = random_state
        self.topology = topology
        self.train_options = train_options
        self.backend = backend
        self.threads = threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Maximise the log-probability of the labels, given the features."""
        self._check_parameters()
        X, y = self._validated(X, y, reset=True)
        check_classification_targets(y)
        by_class = np.argsort(y, kind="stable")
        numbers, weights = training_order(X, sample_weight, by_class)
        X, rng = X[numbers], self._generator()
        self.classes_, classes = np.unique(y, return_inverse=True)
        # A class without weight gets no state, since training would never bring it down to 0.
        self._modelled, states = np.unique(classes[numbers], return_inverse=True)
        if len(self.classes_) < 2:
            raise InvalidValueError("the rows hold one class, but a classifier needs at least two")
        needs_scaling = not is_within_unit_range(X)
        parts = [dense(X) if needs_scaling else X, states[:, None].astype(X.dtype)]
        rows = sparse.hstack(parts, "csr") if sparse.issparse(parts[0]) else np.hstack(parts)

        label = Units.uniform(Group("y"), Unit("categorical", states=len(self._modelled)), 1)
        observed = [self._features(Unit("gaussian", "input")), label]
        # Small weights would leave the hidden units on a plateau, where the classifier is linear.
        model = self._untrained(observed, rows, rng, scale=2 / X.shape[1] ** 0.5)
        model = Dense(("y", ["v", "h"]), scale=0.1).apply(model, rng=rng)
        if len(self._modelled) == 1:  # it is certain, whatever the weights
            self._train(model, rows, weights, rng, epochs=0)
            return self
        self._train(
            model,
            rows,
            weights,
            rng,
            method="exact",
            optimizer="adam",
            center=True,
            learning_rate={"start": self.learning_rate, "end": 0},
            standardize=needs_scaling,
        )
        return self

    def predict_proba(self, X: Any) -> Array:
        """The exact probability of each of `classes_`."""
        check_is_fitted(self, "model_")
        modelled = self._program(self.model_).predict_proba(self._validated(X), method="exact")
        probabilities = np.zeros((len(modelled), len(self.classes_)))
        probabilities[:, self._modelled] = modelled
        return probabilities

    def predict(self, X: Any) -> Array:
        """The likeliest of `classes_`."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
