"""What `benchmarks.tables` compares with: two imputers, a Gaussian copula and gradient boosting.

A table's *labels* are its columns of text or of two values, and its *numbers* are the others.
"""

import warnings

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.ensemble import (
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import Ridge


def numbers_of(table):
    return [name for name in table.select_dtypes("number") if table[name].nunique() > 2]


def as_codes(table):
    """Labels as their ranks, which trees can split on. Also the labels of each such column."""
    names = table.columns.difference(numbers_of(table))
    labels = {name: np.sort(table[name].dropna().unique()) for name in names}
    ranks = {n: table[n].map({label: i for i, label in enumerate(labels[n])}) for n in labels}
    return table.assign(**ranks).astype(float), labels


def miss_forest(blanked, seed):
    """Stekhoven and Bühlmann 2012, with 100 trees: the table after each of up to five rounds."""
    table, labels = as_codes(blanked)
    is_gap = table.isna()
    table = table.fillna({n: table[n].mode()[0] if n in labels else table[n].mean() for n in table})
    last = np.full(2, np.inf)
    for _ in range(5):
        before = table.copy()
        for name in is_gap.sum().loc[lambda count: count > 0].sort_values().index:
            forest = RandomForestRegressor(max_features=0.5, min_samples_leaf=3, random_state=seed)
            forest = RandomForestClassifier(random_state=seed) if name in labels else forest
            others, gap = table.drop(columns=name), is_gap[name]
            table.loc[gap, name] = forest.fit(others[~gap], table[name][~gap]).predict(others[gap])
        yield table.assign(**{n: labels[n][table[n].astype(int)] for n in labels})
        moved = ((table - before) / table.std()).drop(columns=list(labels)) ** 2
        change = np.array([moved.sum().sum(), (table != before)[list(labels)].sum().sum()])
        if (change >= last).all():
            return
        last = change


def iterative(blanked, seed):
    """On scaled numbers and one-hot labels: the table under each of three settings."""
    numbers = blanked[numbers_of(blanked)]
    parts = {None: (numbers - numbers.mean()) / numbers.std()}
    for name in blanked.columns.difference(numbers.columns):
        ones = pd.get_dummies(blanked[name], dtype=float)
        parts[name] = ones.where(blanked[name].notna(), axis=0)
    ends = np.cumsum([part.shape[1] for part in parts.values()])[:-1]
    for estimator in (None, Ridge(10), Ridge(100)):
        with warnings.catch_warnings(action="ignore"):  # it seldom meets its own tolerance
            imputer = IterativeImputer(estimator, random_state=seed)
            values = imputer.fit_transform(np.hstack(list(parts.values())))
        found = dict(zip(parts, np.split(values, ends, axis=1), strict=True))
        filled = pd.DataFrame(found.pop(None), columns=numbers.columns)
        chosen = {name: parts[name].columns[part.argmax(axis=1)] for name, part in found.items()}
        yield (filled * numbers.std() + numbers.mean()).assign(**chosen)


def copula(train, count, rng):
    """Each column's own values, tied together by the correlation of their normal scores."""
    ranks = as_codes(train)[0].rank()
    scores = stats.norm.ppf(ranks / (len(train) + 1))
    drawn = rng.multivariate_normal(np.zeros(train.shape[1]), np.corrcoef(scores.T), count)
    places = (stats.norm.cdf(drawn) * len(train)).astype(int).clip(max=len(train) - 1)
    return pd.DataFrame(
        {
            name: np.sort(train[name].to_numpy())[at]
            for name, at in zip(train, places.T, strict=True)
        }
    )


def boosting(train, test, column, seed):
    """Its predictions of a column of numbers, under the squared and the Poisson loss."""
    inputs = pd.concat([train, test]).drop(columns=column)
    inputs = inputs.astype(dict.fromkeys(inputs.columns.difference(numbers_of(inputs)), "category"))
    for loss in ("squared_error", "poisson"):
        trees = HistGradientBoostingRegressor(loss, random_state=seed)
        yield trees.fit(inputs[: len(train)], train[column]).predict(inputs[len(train) :])
