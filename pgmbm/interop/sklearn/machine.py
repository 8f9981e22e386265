"""A stand-in for `BernoulliRBM`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from pgmbm.infer.runtime import Runtime
from pgmbm.interop.sklearn.estimator import (
    BoltzmannEstimator,
    is_within_unit_range,
    seeded,
    training_order,
)
from pgmbm.interop.sklearn.layers import Layers, dense
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.model import Model
from pgmbm.ir.units import Unit, type_named
from pgmbm.train.online import Online
from pgmbm.train.options import Training


def _require_two_layers(model: Model) -> None:
    is_hidden = np.isin(model.factors(2)[0], model.units.hidden)
    is_pairwise = not model.table_groups and max(model.products) <= 2
    if not is_pairwise or (is_hidden.sum(axis=1) != 1).any():
        raise InvalidValueError(
            "components_ holds weights between visible and hidden units, so the topology may add "
            "no others; use pgmbm.compile for such a model"
        )


#: What multiplies `learning_rate` for each type. A spin's flip is twice a bit's, and large steps
#: make Gaussian units diverge.
_RATE_FACTORS = {"binary": 1.0, "spin": 0.25, "gaussian": 0.05}


@dataclass(eq=False, repr=False)
class BoltzmannMachine(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BoltzmannEstimator):  # type: ignore[misc]
    """A restricted Boltzmann machine, dense or sparse, with the interface of `BernoulliRBM`.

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
    visible : {"auto", "binary", "spin", "gaussian"}
        "auto" is binary for values in [0, 1], spin for -1 and +1, and else gaussian.
    train_options : dict, optional
        Keywords of `Program.fit`, which overrule the estimator's own choices.
    backend : str
        As for `pgmbm.compile`.
    threads : int, optional
        As for `pgmbm.compile`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The weights. An edge that the topology lacks has weight 0.
    intercept_hidden_, intercept_visible_ : ndarray of shape (n_components,) and (n_features,)
        The biases.
    h_samples_ : ndarray of shape (batch_size, n_components)
        The hidden states of the chains that `partial_fit` carries on.
    visible_ : str
        The type of the visible units.
    sigma_ : ndarray of shape (n_features,)
        Their sigmas, which are 1 unless they are Gaussian.
    model_ : Model
        The trained model.
    history_ : History
        Its training.
    n_iter_ : int
        The epochs that were run.

    Examples
    --------
    >>> from pgmbm.interop.sklearn import BoltzmannMachine
    >>> X = [[0, 1, 1], [1, 0, 0]]
    >>> BoltzmannMachine(4, n_iter=1, random_state=0).fit_transform(X).shape
    (2, 4)
    """

    n_components: int = 256
    _: KW_ONLY
    learning_rate: float = 0.1
    batch_size: int = 10
    n_iter: int = 10
    verbose: int = 0
    random_state: Any = None
    topology: Any = "dense"
    visible: str = "auto"
    train_options: Mapping[str, Any] | None = None
    backend: str = "auto"
    threads: int | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train afresh by the default method, with momentum and a rate that falls to 0.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : None
            Ignored.
        sample_weight : array_like of shape (n_samples,), optional
            Whole numbers that average at most 10 act exactly as repeated rows.

        Returns
        -------
        BoltzmannMachine
            Itself.

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannMachine
        >>> X = [[0, 1, 1], [1, 0, 0]]
        >>> BoltzmannMachine(4, n_iter=1, random_state=0).fit(X).components_.shape
        (4, 3)
        """
        X = self._validated(X, reset=True)
        numbers, weights = training_order(X, sample_weight)
        X, rng = X[numbers], self._generator()
        model, rows = self._start(X, rng)
        options = self._step_options() | {"optimizer": "momentum", "center": True, "momentum": 0.8}
        if (self.train_options or {}).get("method", "auto") == "auto":
            options |= {"k": 1, "chains": self.batch_size, "sigma": "fixed"}
            # Momentum lengthens a step, which overshoots the sooner the more weights a unit has.
            fan_in = model.n_weights / self.n_components
            options["momentum"] = float(np.clip(1 - fan_in**0.5 / 56, 0, 0.8))
        options["learning_rate"] = {"start": options["learning_rate"], "end": 0}
        self._train(model, rows, weights, rng, **options)
        _require_two_layers(self.model_)
        self._publish(X.dtype)
        starts = X[rng.integers(X.shape[0], size=self.batch_size)]
        self.h_samples_ = self._layers.draw_hidden(starts, rng).astype(X.dtype)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take one step of PCD on these rows, with the chains of `h_samples_` carried on.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : None
            Ignored.

        Returns
        -------
        BoltzmannMachine
            Itself.

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannMachine
        >>> X = [[0, 1, 1], [1, 0, 0]]
        >>> BoltzmannMachine(4, random_state=0).partial_fit(X).partial_fit(X).h_samples_.shape
        (10, 4)
        """
        is_first = not hasattr(self, "model_")
        X, rng = self._validated(X, reset=is_first), self._next_generator()
        if is_first:
            model, rows = self._start(X, rng)
            self.h_samples_, self.n_iter_ = np.zeros((self.batch_size, self.n_components)), 0
        else:
            self._check_parameters()
            model, rows = self.model_, self._rows(X)
        chains, options = self.__dict__.setdefault("_chains", _Chains()), self._step_options()
        chains.hidden, chains.rng = self.h_samples_, rng
        settings = options, self.backend, self.threads
        if chains.settings != settings or not chains.online.can_take(model, rows):
            how = Training(method=chains, **options), Runtime(self.backend, self.threads)
            # Only the chains draw, so a pickled estimator goes on as the original does.
            chains.online = Online(model, rows, *how, np.random.default_rng(0))
            chains.settings = settings
        self.history_ = chains.online.step(rows)
        self.model_, self.h_samples_ = chains.online.model, chains.hidden
        self._publish(X.dtype)
        return self

    def transform(self, X: Any) -> Array:
        """P(h = 1 | v) of each hidden unit.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_components)

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannMachine
        >>> X = [[0, 1, 1], [1, 0, 0]]
        >>> machine = BoltzmannMachine(4, n_iter=1, random_state=0).fit(X)
        >>> machine.transform(X).shape
        (2, 4)
        """
        check_is_fitted(self, "components_")
        X = self._validated(X)
        return expit(self._layers.hidden_fields(X)).astype(X.dtype, copy=False)

    def gibbs(self, v: Any) -> Array:
        """One step of block Gibbs sampling: draw the hidden units, and then the visible ones.

        Parameters
        ----------
        v : array_like of shape (n_samples, n_features) or (n_features,)
            The visible states to start from.

        Returns
        -------
        ndarray
            Of the shape of `v`, and boolean if the units are binary.

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannMachine
        >>> X = [[0, 1, 1], [1, 0, 0]]
        >>> machine = BoltzmannMachine(4, n_iter=1, random_state=0).fit(X)
        >>> machine.gibbs(X).shape
        (2, 3)
        """
        check_is_fitted(self, "components_")
        is_single = not sparse.issparse(v) and np.ndim(v) == 1
        rows = np.atleast_2d(v) if is_single else v if sparse.issparse(v) else np.asarray(v)
        layers, rng = self._layers, self._next_generator()
        drawn = layers.draw_visible(layers.draw_hidden(rows, rng), rng)
        drawn = drawn.astype(bool) if self.visible_ == "binary" else drawn
        return drawn[0] if is_single else drawn

    def score_samples(self, X: Any) -> Array:
        """Each row's log pseudo-likelihood: exact up to 64 columns, and else estimated from 64.

        For Gaussian units it is the log density, short of the constant log Z.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)

        Examples
        --------
        >>> from pgmbm.interop.sklearn import BoltzmannMachine
        >>> X = [[0, 1, 1], [1, 0, 0]]
        >>> machine = BoltzmannMachine(4, n_iter=1, random_state=0).fit(X)
        >>> machine.score_samples(X).round()  # about 3 ln(1/2), as it has learnt little
        array([-2., -2.])
        """
        check_is_fitted(self, "components_")
        return self._layers.scores(self._validated(X), self.backend, self.threads)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    @property
    def _layers(self) -> Layers:
        biases = self.intercept_hidden_, self.intercept_visible_
        return Layers(self.components_, *biases, self.sigma_, type_named(self.visible_))

    def _start(self, X: Any, rng: np.random.Generator) -> tuple[Model, Any]:
        self._check_parameters()
        one_of("visible type", self.visible, ("auto", *_RATE_FACTORS))
        self.visible_ = _type_of(X) if self.visible == "auto" else self.visible
        rows = self._rows(X)
        model = self._untrained([self._features(Unit(self.visible_))], rows, rng)
        _require_two_layers(model)
        return model, rows

    def _rows(self, X: Any) -> Any:
        if self.visible_ != "binary":
            return dense(X)
        if not is_within_unit_range(X) or (X.min() >= 0 and X.max() <= 1):
            return X
        return X.maximum(0).minimum(1) if sparse.issparse(X) else X.clip(0, 1)

    def _step_options(self) -> dict[str, Any]:
        return {
            "learning_rate": self.learning_rate * _RATE_FACTORS[self.visible_],
            "momentum": 0.0,
            "weight_decay": 0.0,
            "standardize": self.visible_ == "gaussian",
        }

    def _publish(self, dtype: Any) -> None:
        *arrays, _ = Layers.of(self.model_)
        self.components_, self.intercept_hidden_, self.intercept_visible_, self.sigma_ = (
            np.array(array, dtype) for array in arrays
        )

    def _next_generator(self) -> np.random.Generator:
        if not hasattr(self, "random_state_"):
            self.random_state_ = check_random_state(self.random_state)
        return seeded(self.random_state_)


class _Chains:
    """The sampler of `partial_fit`, and the training that it serves. A copy starts afresh."""

    hidden: Array
    rng: np.random.Generator
    online: Online
    settings: tuple[Any, ...] = ()

    def __call__(self, model: Model, _: np.random.Generator) -> tuple[Array, Array]:
        layers = Layers.of(model)
        visible = layers.draw_visible(self.hidden, self.rng)
        self.hidden = layers.draw_hidden(visible, self.rng)
        return np.hstack([visible, self.hidden]), np.full(len(visible), 1 / len(visible))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Chains, ()


def _type_of(X: Any) -> str:
    if is_within_unit_range(X):
        return "binary"
    return "spin" if abs(X).min() == abs(X).max() == 1 else "gaussian"
