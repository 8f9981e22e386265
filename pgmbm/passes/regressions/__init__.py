"""A machine whose factors are regressions, each of one column on a few earlier ones.

`features` describes the columns, `graph` chooses each one's parents, and `conditional` learns its
table. The tables are log-probabilities, so Z is 1. Gaps are drawn from the last round's machine,
exactly, and all is learnt again: that is stochastic, structural EM.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pgmbm.ir.adjacency import are_independent
from pgmbm.ir.arguments import Array, Seed, generator, whole
from pgmbm.ir.data import streamed_rows
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.gaps import GapElimination
from pgmbm.ir.model import Model, assemble
from pgmbm.ir.units import Role
from pgmbm.passes.base import Pass
from pgmbm.passes.ordered import levels_of
from pgmbm.passes.regressions.conditional import Conditional
from pgmbm.passes.regressions.features import Features
from pgmbm.passes.regressions.graph import Gains, Parents, Search

#: Every pair of states is counted, in a dense matrix.
MAX_STATES = 4096
#: A few rows with gaps are each filled several times, up to this many in all, to lower the noise.
_DRAWN_ROWS, _MOST_COPIES = 4000, 8
#: Early rounds learn a table from the rows that give all its cells, if there are this many.
_ENOUGH_WHOLE_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class Regressions(Pass):
    """Learn a machine and its weights from the data, as a regression for each column.

    Its sums and samples are exact and cheap, and it needs no further training. The model must
    hold only visible discrete units that nothing joins. See docs/fit.md.

    Parameters
    ----------
    entries : int
        The most entries that the products of an exact sum may have in all.
    rounds : int
        How often gaps are filled and the machine is learnt again, if the data has many.
    max_rows : int
        More rows than this are sampled from.
    ordered : list of labels or groups, optional
        Categorical units whose states are in order, so that neighbours share what they learn. The
        encoding's columns of numbers, dates and scales need not be named.

    Examples
    --------
    >>> import pgmbm
    >>> table = {"size": [1, 2, 3, 4] * 25, "box": ["small", "small", "large", "large"] * 25}
    >>> program = pgmbm.compile(pgmbm.from_columns(table), [pgmbm.passes.Regressions()], data=table)
    >>> program.marginals({"size": 4}).value["box"].idxmax()
    'large'
    """

    entries: int = 4_000_000
    rounds: int = 6
    max_rows: int = 20_000
    ordered: list[Any] | None = field(default=None)

    def __post_init__(self) -> None:
        for name in ("entries", "rounds", "max_rows"):
            whole(name, getattr(self, name))

    def apply(
        self, model: Model, *, data: Any = None, rng: Seed = None, sample_weight: Any = None
    ) -> Model:
        """As `Pass.apply`.

        Parameters
        ----------
        model, data, rng
            As for any pass. NaN is a missing value.
        sample_weight : array_like of shape (rows,), optional
            Weights of 0 or more.

        Examples
        --------
        >>> from pgmbm import Model, passes
        >>> model, rows = Model.from_terms({"a": 0, "b": 0}), [[0, 0], [1, 1]] * 20
        >>> list(passes.Regressions().apply(model, data=rows, rng=0).tables)[-1]
        ('a', 'b')
        """
        _require_plain(model)
        units, rng, levels = model.units, generator(rng), levels_of(model, self.ordered)
        rows, weights = self._rows(model, data, sample_weight, rng)
        features = [
            Features.of(np.bincount(own + 1, weights, size + 1)[1:], levels.get(unit))
            for unit, (own, size) in enumerate(zip(rows.T, units.n_states, strict=True))
        ]
        scopes, tables = self._learn(features, rows, weights, rng)
        factors = [Factors.of([s], table[None]) for s, table in zip(scopes, tables, strict=True)]
        shares = np.concatenate([each.shares for each in features])
        means = units.slot_means(shares[:, None])[:, 0]
        rates = np.column_stack([means, units.slot_variances(means)])
        return assemble(units, (), factors, notes=replace(model.notes, base_rates=rates, ties=None))

    def _rows(
        self, model: Model, data: Any, sample_weight: Any, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """State numbers with -1 for a gap, and weights that sum to the rows that they are worth."""
        if data is None:
            raise InvalidValueError("regressions learns from rows: give data, or data.train")
        given = streamed_rows(model.units, data, missing=True)
        weights = np.ones(len(given)) if sample_weight is None else np.asarray(sample_weight, float)
        if weights.shape != (len(given),) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise InvalidValueError(f"sample_weight must be {len(given)} numbers of 0 or more")
        if not len(kept := np.flatnonzero(weights)):
            raise InvalidValueError("the data has no rows, or their weights are all zero")
        kept = np.sort(rng.permutation(kept)[: self.max_rows])
        values, weights = np.asarray(given[kept], float), weights[kept] / weights.max()
        rows = np.where(np.isnan(values), -1, np.maximum(values, 0)).astype(np.int64)
        return rows, weights * weights.sum() / (weights @ weights)

    def _learn(
        self, features: list[Features], rows: Array, weights: Array, rng: np.random.Generator
    ) -> tuple[list[Parents], list[Array]]:
        n_states, is_gap = np.array([len(each.shares) for each in features]), rows < 0
        n_given, gap_rates = (~is_gap).T @ (~is_gap * weights[:, None]), is_gap.mean(axis=0)
        n_rounds = min(self.rounds, 1 + int(np.ceil(np.sqrt(gap_rates.max()) * 2 * self.rounds)))
        n_copies = np.where(
            is_gap.any(axis=1), np.clip(_DRAWN_ROWS // len(rows), 1, _MOST_COPIES), 1
        )
        rows, weights = rows.repeat(n_copies, axis=0), (weights / n_copies).repeat(n_copies)
        filled, is_gap = rows.copy(), rows < 0
        for column, each in enumerate(features):
            gaps = is_gap[:, column]
            filled[gaps, column] = rng.choice(len(each.shares), gaps.sum(), p=each.shares)

        order, scopes, tables = None, list[Parents](), list[Array]()
        fits: dict[Parents, Conditional] = {}
        for number in range(n_rounds):
            if number:
                filled = GapElimination(n_states, scopes).draw(tables, rows, rng)[1]
            if number < max(2, n_rounds - 2):
                search = Search(Gains(features, filled, weights, n_given), self.entries, gap_rates)
                order = search.order(order)
                # Gaps drawn from their columns alone are noise, which only a tree sees through.
                parents = (
                    search.parents(order, 1)
                    if number == 0 < n_rounds - 1
                    else search.parents(order)
                )
                scopes = [(*sorted(own), child) for child, own in enumerate(parents)]
            for *own, child in scopes:
                scope = (*own, child)
                if scope not in fits:
                    pairs = [
                        _counts(rows[:, [p, child]], weights, n_states[[p, child]]) for p in own
                    ]
                    fits[scope] = Conditional(features[child], [features[p] for p in own], pairs)
                is_used = ~is_gap[:, scope].any(axis=1)
                is_used |= number >= min(2, n_rounds - 1) or weights @ is_used < _ENOUGH_WHOLE_ROWS
                fits[scope].fit(filled[is_used][:, own], filled[is_used, child], weights[is_used])
            tables = [fits[scope].table() for scope in scopes]
        return scopes, tables


def _counts(rows: Array, weights: Array, shape: Array) -> Array:
    """Of two columns' states, in the rows that give both."""
    found = np.zeros(shape + 1)
    np.add.at(found, tuple(rows.T), weights)
    return found[:-1, :-1]


def _require_plain(model: Model) -> None:
    units = model.units
    for unit in np.flatnonzero(units.is_real | (units.role != Role.VISIBLE))[:1]:
        raise InvalidValueError(
            f"regressions takes visible discrete units, and {units.label(unit)!r} is none; "
            f"give a column of numbers the type ordered"
        )
    if model.frozen or not are_independent(model, np.ones(len(units), bool)):
        raise InvalidValueError("regressions replaces all weights, so none may be frozen or joined")
    if not 0 < units.n_states.sum() <= MAX_STATES:
        raise BudgetError(
            f"regressions counts pairs of states, and takes 1 to {MAX_STATES:,} states, not "
            f"{units.n_states.sum():,}"
        )
