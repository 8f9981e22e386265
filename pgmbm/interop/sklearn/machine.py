"""A transformer that stands in for `sklearn.neural_network.BernoulliRBM`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from pgmbm.interop.sklearn.base import (
    BoltzmannEstimator,
    dense,
    is_within_unit_range,
    require_two_layers,
    seeded,
    training_order,
)
from pgmbm.interop.sklearn.layers import Layers
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import one_of
from pgmbm.ir.model import Model
from pgmbm.ir.unit_types import type_named
from pgmbm.ir.units import Unit

#: Each type's share of `learning_rate`. Spins move twice as far as bits, and Gaussians' steps
#: feed back on themselves.
_RATE_SHARES = {"binary": 1.0, "spin": 0.25, "gaussian": 0.05}


class BoltzmannMachine(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BoltzmannEstimator):  # type: ignore[misc]
    """A restricted Boltzmann machine, dense or sparse, with the interface of `BernoulliRBM`.

    Parameters
    ----------
    n_components, learning_rate, batch_size, n_iter, verbose, random_state
        As for `BernoulliRBM`.
    topology : "dense", "xbm", "fixprob", or a pass such as ``XBM(n_weights=2000)``
    visible : "auto", "binary", "spin" or "gaussian"
        "auto" is binary for values in [0, 1], spin for -1 and +1, and else gaussian.
    train_options : dict, optional
        Keywords of `Program.fit`, which overrule the choices made in `fit`.
    backend, threads
        As for `pgmbm.compile`.

    Attributes
    ----------
    components_, intercept_hidden_, intercept_visible_, h_samples_
        As for `BernoulliRBM`. An edge that the topology lacks has weight 0.
    visible_, sigma_ : the type of the visible units, and their sigma (1 unless gaussian)
    model_, history_, n_iter_ : the `pgmbm.Model`, its training history, and the epochs run
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float = 0.1,
        batch_size: int = 10,
        n_iter: int = 10,
        verbose: int = 0,
        random_state: Any = None,
        topology: Any = "dense",
        visible: str = "auto",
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
        self.visible = visible
        self.train_options = train_options
        self.backend = backend
        self.threads = threads

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train afresh by PCD with a centred gradient, momentum and a rate that falls to 0."""
        X = self._validated(X, reset=True)
        numbers, weights = training_order(X, sample_weight)
        X, rng = X[numbers], self._generator()
        model, rows = self._start(X, rng)
        options = self._step_options() | {"method": "pcd", "center": True, "momentum": 0.8}
        options["learning_rate"] = {"start": options["learning_rate"], "end": 0}
        self._train(model, rows, weights, rng, **options)
        require_two_layers(self.model_)
        self._publish(X.dtype)
        starts = X[rng.integers(X.shape[0], size=self.batch_size)]
        self.h_samples_ = self._layers.draw_hidden(starts, rng).astype(X.dtype)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take one step on these rows, with the chains of `h_samples_` carried on."""
        is_first = not hasattr(self, "model_")
        X, rng = self._validated(X, reset=is_first), self._next_generator()
        if is_first:
            model, rows = self._start(X, rng)
            self.h_samples_, self.n_iter_ = np.zeros((self.batch_size, self.n_components)), 0
        else:
            self._check_parameters()
            model, rows = self.model_, self._rows(X)
        program, options = self._program(model), self._step_options()
        options |= {"method": self._advance_chains, "epochs": 1, "batch_size": "all"}
        self.history_ = program.fit(rows, rng=rng, progress=False, **options)
        self.model_ = program.model
        self._publish(X.dtype)
        return self

    def transform(self, X: Any) -> Array:
        """P(h = 1 | v) of each hidden unit."""
        check_is_fitted(self, "components_")
        X = self._validated(X)
        return expit(self._layers.hidden_fields(X)).astype(X.dtype, copy=False)

    def gibbs(self, v: Any) -> Array:
        """Draw hidden units given `v`, and then visible ones; booleans if they are binary."""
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
        """
        check_is_fitted(self, "components_")
        return self._layers.scores(self._validated(X))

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
        one_of("visible type", self.visible, ("auto", *_RATE_SHARES))
        self.visible_ = _type_of(X) if self.visible == "auto" else self.visible
        rows = self._rows(X)
        model = self._untrained([self._features(Unit(self.visible_))], rows, rng)
        require_two_layers(model)
        return model, rows

    def _rows(self, X: Any) -> Any:
        if self.visible_ != "binary":
            return dense(X)
        if not is_within_unit_range(X) or (X.min() >= 0 and X.max() <= 1):
            return X
        return X.maximum(0).minimum(1) if sparse.issparse(X) else X.clip(0, 1)

    def _step_options(self) -> dict[str, Any]:
        return {
            "learning_rate": self.learning_rate * _RATE_SHARES[self.visible_],
            "momentum": 0.0,
            "weight_decay": 0.0,
            "standardize": self.visible_ == "gaussian",
        }

    def _publish(self, dtype: Any) -> None:
        *arrays, _ = Layers.of(self.model_)
        self.components_, self.intercept_hidden_, self.intercept_visible_, self.sigma_ = (
            np.asarray(array, dtype) for array in arrays
        )

    def _next_generator(self) -> np.random.Generator:
        if not hasattr(self, "random_state_"):
            self.random_state_ = check_random_state(self.random_state)
        return seeded(self.random_state_)

    def _advance_chains(self, model: Model, rng: np.random.Generator) -> tuple[Array, Array]:
        layers = Layers.of(model)
        visible = layers.draw_visible(self.h_samples_, rng)
        self.h_samples_ = layers.draw_hidden(visible, rng)
        return np.hstack([visible, self.h_samples_]), np.full(len(visible), 1 / len(visible))


def _type_of(X: Any) -> str:
    if is_within_unit_range(X):
        return "binary"
    return "spin" if abs(X).min() == abs(X).max() == 1 else "gaussian"
