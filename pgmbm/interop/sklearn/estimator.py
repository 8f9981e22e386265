"""What the machine and the classifier share: their parameters, their model, and its training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from pgmbm.ir.arguments import Array, mapping, positive, whole
from pgmbm.ir.errors import one_of
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.passes import XBM, Dense, FixProb
from pgmbm.program import Program, compile
from pgmbm.train.options import with_ignored_reset
from pgmbm.train.preparation import weighted_rows

_TOPOLOGIES = {"dense": Dense, "xbm": XBM, "fixprob": FixProb}
#: Whole-number weights are repeats while that makes an epoch at most this many times longer.
_MOST_REPEATS = 10


class BoltzmannEstimator(BaseEstimator):  # type: ignore[misc]
    n_components: int
    topology: Any
    learning_rate: float
    batch_size: int
    n_iter: int
    train_options: Mapping[str, Any] | None
    backend: str
    threads: int | None
    verbose: int
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validated(self, X: Any, y: Any = "no_validation", *, reset: bool = False) -> Any:
        dtypes = (np.float64, np.float32)
        return validate_data(self, X, y, accept_sparse="csr", dtype=dtypes, reset=reset)

    def _check_parameters(self) -> None:
        whole("n_components", self.n_components)
        whole("batch_size", self.batch_size)
        whole("n_iter", self.n_iter, minimum=0)
        positive("learning_rate", self.learning_rate)
        mapping("train_options", self.train_options)

    def _generator(self) -> np.random.Generator:
        return seeded(check_random_state(self.random_state))

    def _untrained(
        self, observed: list[Units], X: Any, rng: np.random.Generator, scale: float = 0.01
    ) -> Model:
        """The features are the group "v", joined to the hidden group "h" by the topology."""
        hidden = Units.uniform(Group("h"), Unit(role="hidden"), self.n_components)
        units = Units.concatenate([*observed, hidden])
        modelled = np.setdiff1d(np.arange(len(units)), units.inputs)
        model = assemble(units, [Factors.of(units.slots(modelled)[:, None], 0.0)])
        step = self.topology
        if isinstance(step, str):
            step = _TOPOLOGIES[one_of("topology", step, _TOPOLOGIES)](("v", "h"), scale=scale)
        return compile(model, [step], data=X, rng=rng).model

    def _features(self, unit: Unit) -> Units:
        """Named as the DataFrame's columns, if there were any."""
        names = getattr(self, "feature_names_in_", None)
        group = Group("v", None if names is None else tuple(map(str, names)))
        return Units.uniform(group, unit, self.n_features_in_)

    def _program(self, model: Model) -> Program:
        return compile(model, backend=self.backend, threads=self.threads)

    def _train(
        self, model: Model, rows: Any, weights: Any, rng: np.random.Generator, **defaults: Any
    ) -> None:
        defaults = {"epochs": self.n_iter, "batch_size": self.batch_size} | defaults
        given = dict(self.train_options or {})
        # The user's method or optimizer may have no use for some of the estimator's own choices.
        options = with_ignored_reset(defaults | given) | given
        program = self._program(model)
        self.history_ = program.fit(
            rows, rng=rng, sample_weight=weights, progress=bool(self.verbose), **options
        )
        self.model_, self.n_iter_ = program.model, len(self.history_)


def seeded(state: np.random.RandomState) -> np.random.Generator:
    return np.random.default_rng(state.randint(2**31 - 1, size=4))


def training_order(
    X: Any, sample_weight: Any, ties: Array | None = None
) -> tuple[Array, Array | None]:
    """The numbers of the rows to train on, and their weights if any.

    Rows are put in an order that depends on their contents alone, and whole weights become
    repeats, so that a row of weight 2 gives the very fit that two such rows give. Equal rows come
    in the order of `ties`, a permutation.
    """
    numbers, weights = np.arange(X.shape[0]), None
    if sample_weight is not None:
        given = np.asarray(sample_weight)
        given = np.full(len(numbers), given) if given.ndim == 0 else given
        kept, weights = weighted_rows(numbers, given)
        numbers = kept[:]
        counts = given.astype(float)[numbers]
        if not (counts % 1).any() and counts.mean() <= _MOST_REPEATS:
            numbers, weights = numbers.repeat(counts.astype(np.int64)), None
    # Unlike BLAS, einsum rounds equal rows alike wherever they stand.
    direction = np.random.default_rng(0).random(X.shape[1])
    keys = X @ direction if sparse.issparse(X) else np.einsum("ij,j", X, direction)
    order = np.lexsort([(numbers if ties is None else np.argsort(ties)[numbers]), keys[numbers]])
    return numbers[order], None if weights is None else weights[order]


def is_within_unit_range(X: Any) -> bool:
    """With room for the rounding of a scaler."""
    return bool(X.min() >= -1e-6 and X.max() <= 1 + 1e-6)
