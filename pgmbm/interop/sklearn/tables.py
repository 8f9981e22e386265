"""scikit-learn and tables with text: the imputer, and the classifier's indicator columns."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import date, time, timedelta
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pgmbm.infer.imputation import FILLS
from pgmbm.ir.arguments import Array, mapping
from pgmbm.ir.data import as_frame, is_foreign_frame
from pgmbm.ir.errors import one_of
from pgmbm.ir.model import Notes, assemble
from pgmbm.passes import Regressions
from pgmbm.program import compile
from pgmbm.tables.cells import as_cells
from pgmbm.tables.encoding.table import infer_encoding, names_of, position_of, warn_of_guesses
from pgmbm.tables.recipes import ordered_types

#: Rarer labels share one indicator.
_MOST_LABELS = 200


def as_table(X: Any) -> Any:
    """X as a pandas frame, if it is of a kind that can hold text."""
    X = as_frame(X) if is_foreign_frame(X) else X
    if isinstance(X, list | np.ndarray) and np.asarray(X).dtype.kind in "OU" and np.ndim(X) == 2:
        return pd.DataFrame(np.array(X, object))
    return X if isinstance(X, pd.DataFrame) else None


def text_columns(table: Any) -> list[int]:
    """Where the columns are that hold words, codes such as 007, dates or times."""

    def is_text(column: Any) -> bool:
        if column.dtype.kind != "O":
            return column.dtype.kind in "Mm"
        if any(isinstance(cell, date | time | timedelta) for cell in column):
            return True
        words = pd.Series(list({cell for cell in column if isinstance(cell, str)}), dtype=object)
        is_code = words.str.fullmatch(r"0\d+")
        return bool(pd.to_numeric(words, errors="coerce").isna().any() or is_code.any())

    return [] if table is None else [i for i, (_, c) in enumerate(table.items()) if is_text(c)]


class Indicators:
    """A table's numbers, and then a column of 0 and 1 for each label of its text."""

    def __init__(self, table: Any, places: list[int]) -> None:
        self._places, self._others = places, np.delete(np.arange(table.shape[1]), places)
        self._encoder = OneHotEncoder(
            sparse_output=False, handle_unknown="ignore", max_categories=_MOST_LABELS
        ).fit(self._labels(table))
        self._encoder.set_output(transform="default")

    def _labels(self, table: Any) -> Array:
        text = table.iloc[:, self._places].astype(object)
        return text.where(text.notna(), "").to_numpy().astype(str)

    def __call__(self, table: Any) -> Array:
        numbers = table.iloc[:, self._others].astype(float)
        return np.hstack([numbers, self._encoder.transform(self._labels(table))])


@dataclass(eq=False, repr=False)
class BoltzmannImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Fills gaps in numbers, text and dates, from one machine of regressions over all columns.

    Parameters
    ----------
    how : {"mean", "mode", "draw"}
        As for `Program.impute`. "mean" gives a column of 0 and 1 its probability.
    types : dict, optional
        {column: type}, to overrule a guess. See docs/columns.md.
    regressions : Regressions, optional
        The pass that learns the machine, if not with its defaults.
    random_state : int or numpy.random.RandomState, optional

    Attributes
    ----------
    model_ : Model
        The machine, with the table's encoding.

    Examples
    --------
    >>> from pgmbm.interop.sklearn import BoltzmannImputer
    >>> X = [[1, 10], [2, 20], [3, 30]] * 20 + [[3, float("nan")]]
    >>> BoltzmannImputer(random_state=0).fit_transform(X)[-1].round()
    array([ 3., 30.])
    """

    how: str = "mean"
    _: KW_ONLY
    types: Mapping[Any, str] | None = None
    regressions: Regressions | None = None
    random_state: Any = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from all the rows, with their gaps.

        Parameters
        ----------
        X : array_like or data frame of shape (n_samples, n_features)
        y : None
            Ignored.

        Returns
        -------
        BoltzmannImputer
            Itself.
        """
        one_of("way to fill", self.how, FILLS)
        self._has_text = bool(text_columns(as_table(X)))
        table = self._validated(X, reset=True)
        cells = as_cells(table)
        names, types = names_of(cells), {}
        for key, type in mapping("types", self.types).items():
            is_position = isinstance(key, int) and -len(names) <= key < len(names)
            types[names[key if is_position else position_of(key, cells)]] = type
        # Every number is a feature here, even one that looks like an identifier.
        for name, column in zip(names, cells.columns(), strict=True):
            if (
                column.cells.dtype != object
                and column.categories is None
                and len(column.levels) > 2
            ):
                types.setdefault(name, "ordered")
        types |= ordered_types(infer_encoding(cells, types), cells, types)
        warn_of_guesses(encoding := infer_encoding(cells, types))
        model = assemble(encoding.units(), notes=Notes(encoding=encoding))
        step = self.regressions or Regressions()
        self.model_ = compile(model, [step], data=cells, rng=self._seed()).model
        return self

    def transform(self, X: Any) -> Any:
        """X with its gaps filled.

        Parameters
        ----------
        X : array_like or data frame of shape (n_samples, n_features)

        Returns
        -------
        ndarray or DataFrame of shape (n_samples, n_features)
            A data frame if the imputer was fitted on text or dates.
        """
        check_is_fitted(self, "model_")
        filled = compile(self.model_).impute(self._validated(X), self.how, rng=self._seed())
        return filled if self._has_text else filled.to_numpy(float)

    def _validated(self, X: Any, *, reset: bool = False) -> Any:
        if self._has_text and (table := as_table(X)) is not None:
            validate_data(self, table, reset=reset, skip_check_array=True)
            return table
        X = validate_data(self, X, reset=reset, dtype=float, ensure_all_finite="allow-nan")
        return pd.DataFrame(X, columns=getattr(self, "feature_names_in_", None))

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.non_deterministic = self.how == "draw"
        return tags
