"""A classifier with exact probabilities."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import (
    ClassifierMixin,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from pgmbm.interop.sklearn.estimator import (
    BoltzmannEstimator,
    is_within_unit_range,
    training_order,
)
from pgmbm.interop.sklearn.layers import dense
from pgmbm.interop.sklearn.tables import Indicators, as_table, text_columns
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.passes import Dense


@dataclass(eq=False, repr=False)
class BoltzmannClassifier(ClassifierMixin, BoltzmannEstimator):  # type: ignore[misc]
    """The discriminative restricted Boltzmann machine (Larochelle and Bengio 2008).

    The features are input units, and the class is a categorical unit joined to them and to the
    hidden units. p(class | features) and its gradient are exact, so nothing is sampled. Features
    outside [0, 1] are standardised, and each label of a column of text gets an input of its own.

    Parameters
    ----------
    n_components : int
        The number of hidden units.
    learning_rate : float
        The first step size, which falls to 0 over the run.
    batch_size : int
        The rows of a step.
    n_iter : int
        The number of epochs.
    verbose : int
        Show progress if it is not 0.
    random_state : int or numpy.random.RandomState, optional
    topology : {"dense", "xbm", "fixprob"} or Pass
        What joins the features "v" to the hidden units "h", such as ``XBM(("v", "h"),
        n_weights=2000)``.
    train_options : dict, optional
        Keywords of `Program.fit`, which overrule the estimator's own choices.
    backend : str
        As for `pgmbm.compile`.
    threads : int, optional
        As for `pgmbm.compile`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. One whose rows all have weight 0 gets probability 0.
    model_ : Model
        The trained model.
    history_ : History
        Its training.
    n_iter_ : int
        The epochs that were run.

    Examples
    --------
    >>> from pgmbm.interop.sklearn import BoltzmannClassifier
    >>> X, y = [[0, 1], [1, 0]], ["up", "down"]
    >>> BoltzmannClassifier(2, n_iter=10, random_state=0).fit(X, y).score(X, y)
    1.0
    """

    n_components: int = 64
    _: KW_ONLY
    learning_rate: float = 0.05
    batch_size: int = 50
    n_iter: int = 30
    verbose: int = 0
    random_state: Any = None
    topology: Any = "dense"
    train_options: Mapping[str, Any] | None = None
    backend: str = "auto"
    threads: int | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Maximise the log-probability of the labels given the features, by Adam.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : array_like of shape (n_samples,)
            The labels.
        sample_weight : array_like of shape (n_samples,), optional
            Whole numbers that average at most 10 act exactly as repeated rows.

        Returns
        -------
        BoltzmannClassifier
            Itself.

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannClassifier
        >>> X, y = [[0, 1], [1, 0]], ["up", "down"]
        >>> BoltzmannClassifier(2, n_iter=1).fit(X, y).classes_.tolist()
        ['down', 'up']
        """
        self._check_parameters()
        self._indicators = None
        if places := text_columns(table := as_table(X)):
            validate_data(self, table, y, skip_check_array=True)
            self._indicators = Indicators(table, places)
            X, y = check_X_y(self._indicators(table), y, estimator=self)
        else:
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
        unit = Unit("gaussian", "input")
        features = Units.uniform(Group("v"), unit, X.shape[1]) if places else self._features(unit)
        observed = [features, label]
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
        """The exact probability of each of `classes_`.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannClassifier
        >>> X, y = [[0, 1], [1, 0]], ["up", "down"]
        >>> classifier = BoltzmannClassifier(2, n_iter=10, random_state=0).fit(X, y)
        >>> classifier.predict_proba(X).sum(axis=1).round(6)
        array([1., 1.])
        """
        check_is_fitted(self, "model_")
        if self._indicators is not None and (table := as_table(X)) is not None:
            validate_data(self, table, reset=False, skip_check_array=True)
            X = check_array(self._indicators(table), estimator=self)
        else:
            X = self._validated(X)
        modelled = self._program(self.model_).predict_proba(X, method="exact")
        probabilities = np.zeros((len(modelled), len(self.classes_)))
        probabilities[:, self._modelled] = modelled
        return probabilities

    def predict(self, X: Any) -> Array:
        """The likeliest of `classes_`.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannClassifier
        >>> X, y = [[0, 1], [1, 0]], ["up", "down"]
        >>> classifier = BoltzmannClassifier(2, n_iter=10, random_state=0).fit(X, y)
        >>> classifier.predict(X).tolist()
        ['up', 'down']
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
