"""The evaluations that need no log Z: accuracy, reconstruction, imputation and topology."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pgmbm.infer.decisions import LOSSES
from pgmbm.ir.arguments import Array
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.topology import topology_statistics
from pgmbm.ir.units import Role, Units, as_label
from pgmbm.passes.codebook import distinct_values
from pgmbm.program import Program
from pgmbm.spec import schema
from pgmbm.tables.matrices import Table


class Scores(NamedTuple):
    rmse: float
    #: Pearson's correlation and its two-sided p-value; None if either side is constant.
    pcc: float | None
    p_value: float | None


class Agreement:
    """How well estimates agree with true values, gathered a few rows at a time.

    It keeps each column's means and centred sums of squares: of the truth, estimates and errors.
    """

    def __init__(self, width: int) -> None:
        self.n_rows = 0
        self._means, self._squares = np.zeros((2, 3, width))
        self._products = np.zeros(width)
        self._low, self._high = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, truth: Array, found: Array) -> None:
        """Both are (rows, width)."""
        for some in row_chunks(*truth.shape):
            self._merge(truth[some], found[some])

    def _merge(self, truth: Array, found: Array) -> None:
        """The update of Chan, Golub and LeVeque, which a large mean does not upset."""
        values = np.array([truth, found, found], float)
        values[2] -= truth
        means = values.mean(axis=1)
        values -= means[:, None]
        shift, share = means - self._means, len(truth) / (self.n_rows + len(truth))
        self._squares += np.einsum("kij,kij->kj", values, values) + shift**2 * self.n_rows * share
        self._products += np.einsum("ij,ij->j", values[0], values[1])
        self._products += shift[0] * shift[1] * self.n_rows * share
        self._means += shift * share
        self._low, self._high = np.fmin(self._low, truth.min(0)), np.fmax(self._high, truth.max(0))
        self.n_rows += len(truth)

    def scores(self, *, standardize: bool = False) -> Scores:
        """Over all values at once. `standardize` scales each column by the truth's moments."""
        from scipy.special import betainc

        is_constant = self._low == self._high
        means, squares, products = (x.copy() for x in (self._means, self._squares, self._products))
        squares[0, is_constant] = 0
        if standardize:
            variance = np.where(is_constant, 1, squares[0] / self.n_rows)
            means[:2] -= self._means[0]
            means, squares, products = (
                means / variance**0.5,
                squares / variance,
                products / variance,
            )
        rmse = float(np.sqrt(np.mean(squares[2] / self.n_rows + means[2] ** 2)))
        count, between = self.n_rows * len(products), means - means.mean(axis=1, keepdims=True)
        totals = (squares + self.n_rows * between**2).sum(axis=1)
        is_flat = is_constant.all() and (standardize or np.ptp(self._low) == 0)
        if is_flat or np.sqrt(totals[1] / count) <= 1e-9 * np.abs(means[1]).max():
            return Scores(rmse, None, None)
        product = (products + self.n_rows * between[0] * between[1]).sum()
        pcc = float(np.clip(product / np.sqrt(totals[0] * totals[1]), -1, 1))
        # Between independent normal values, 1 - r^2 follows a beta law.
        p_value = float(betainc(count / 2 - 1, 0.5, 1 - pcc**2)) if count > 2 else 1.0
        return Scores(rmse, pcc, p_value)


Metrics: TypeAlias = dict[str, Any]

_PART_CELLS = 2**23


def check_measure(model: Model, entry: schema.Evaluation) -> None:
    """Refuse what could not be measured on this model, however it were trained."""
    if isinstance(entry, schema.Accuracy) and not len(model.units.inputs):
        raise InvalidValueError("accuracy needs units whose role is input")
    if isinstance(entry, schema.Reconstruction):
        _require_unscaled(model, _numeric_columns(model.units, model.units.select("visible")))
    if isinstance(entry, schema.Imputation):
        columns = _imputed_columns(model.units, entry)
        if entry.loss != "zero_one":
            _require_unscaled(model, columns)


def _require_unscaled(model: Model, columns: Array) -> None:
    """Errors are measured on the units' values, which must then be the data's own."""
    codecs = model.encoding.codecs_of(model.units) if model.encoding else []
    for codec in (codecs[column] for column in columns if codecs):
        if codec.type not in ("binary", "spin"):
            raise InvalidValueError(
                f"the column {codec.name!r} is rescaled by its encoding; to measure this, "
                f"declare gaussian units and set train.standardize"
            )


def _parts(model: Model, table: Table, *, missing: bool = False) -> Iterator[Array]:
    """The rows, made dense a part at a time. Each part is long enough to repay its plan."""
    rows = streamed_rows(model.units, table, missing=missing)
    step = max(1, max(_PART_CELLS, 2 * model.n_weights) // rows.shape[1])
    return (rows[first : first + step] for first in range(0, len(rows), step))


def _accuracy(program: Program, entry: schema.Accuracy, table: Table, seed: int) -> Metrics:
    units, rng, n_right = program.model.units, np.random.default_rng(seed), 0
    is_input = units.role[units.observed] == Role.INPUT
    for rows in _parts(program.model, table):
        is_right = program.predict(rows[:, is_input], rng=rng) == rows[:, ~is_input]
        n_right += int(is_right.all(axis=1).sum())
    return {entry.metric: n_right / len(table)}


def _columns(units: Units, chosen: Array) -> Array:
    """The data's columns for these units, which must be visible."""
    for unit in chosen[units.role[chosen] != Role.VISIBLE][:1]:
        raise InvalidValueError(f"{units.label(unit)!r} is not a visible unit")
    return np.searchsorted(units.observed, chosen)


def _numeric_columns(units: Units, chosen: Array) -> Array:
    """The same, for units that must also have an order."""
    columns = _columns(units, chosen)
    for unit in chosen[units.is_one_hot[chosen]][:1]:
        raise InvalidValueError(
            f"{units.label(unit)!r} is categorical, and its states have no distance between them"
        )
    return columns


def _reconstruction(
    program: Program, entry: schema.Reconstruction, table: Table, seed: int
) -> Metrics:
    units = program.model.units
    columns, rng = _numeric_columns(units, units.select("visible")), np.random.default_rng(seed)
    agreement = Agreement(len(columns))
    for rows in _parts(program.model, table):
        agreement.add(rows[:, columns], program.reconstruct(rows, rng=rng)[:, columns])
    return _named(entry, agreement.scores(standardize=entry.standardize))


def _named(entry: schema.Evaluation, scores: Scores) -> Metrics:
    return {f"{entry.metric}_{name}": value for name, value in scores._asdict().items()}


def _imputed_columns(units: Units, entry: schema.Imputation) -> Array:
    chosen = np.concatenate([units.select(as_label(name)) for name in entry.units])
    if len(np.unique(chosen)) < len(chosen):
        raise InvalidValueError("units names a unit twice")
    if entry.is_on_globe and len(chosen) != 2:
        raise InvalidValueError(
            f"great_circle needs two units, latitude and then longitude, not {len(chosen)}"
        )
    return _columns(units, chosen) if entry.loss == "zero_one" else _numeric_columns(units, chosen)


def imputation(
    program: Program, entry: schema.Imputation, table: Table, seed: int, train: Table | None
) -> Metrics:
    units, rng = program.model.units, np.random.default_rng(seed)
    columns = _imputed_columns(units, entry)
    chosen, agreement, total = units.observed[columns], Agreement(len(columns)), 0.0
    labels = [units.label(unit) for unit in chosen]
    among = distinct_values(units, train, chosen)[0] if entry.loss else None
    loss = LOSSES.get("great_circle" if entry.is_on_globe else entry.loss or "")
    for part in _parts(program.model, table, missing=True):
        rows = part[~np.isnan(part[:, columns]).any(axis=1)].astype(float)
        if not len(rows):
            continue
        truth, rows[:, columns] = rows[:, columns], np.nan
        if entry.loss:
            found = program.decide(rows, labels, entry.loss, among=among, rng=rng)
        else:
            found = program.impute(rows, how="mean", rng=rng, **entry.keywords())[:, columns]
        agreement.add(truth, found)
        total += float(loss(truth, found).sum()) if loss else 0
    if not agreement.n_rows:
        raise InvalidValueError(f"no row of data.{entry.on} has values for all of these units")
    if loss is None:
        return _named(entry, agreement.scores())
    return {f"{entry.metric}_{'km' if entry.is_on_globe else 'loss'}": total / agreement.n_rows}


def _topology(program: Program, entry: schema.Topology, _: None, seed: int) -> Metrics:
    found, units = topology_statistics(program.model, rng=seed), program.model.units
    names = ("exponent", "mean_path", "mean_path_exact", "clustering", "clustering_exact")
    metrics = {name: getattr(found, name) for name in names}
    if found.n_edges and len(units.hidden):
        metrics["savings"] = len(units.observed) * len(units.hidden) / found.n_edges
    return {f"{entry.metric}_{name}": value for name, value in metrics.items()}


MEASURES: dict[type, Callable[[Program, Any, Any, int], Metrics]] = {
    schema.Accuracy: _accuracy,
    schema.Reconstruction: _reconstruction,
    schema.Topology: _topology,
}
