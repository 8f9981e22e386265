"""A plan as the flat uint32 arrays that the kernels walk.

Pairs have records of fixed length. Higher products are a stream of records
[parameter, count, row, ..., row].
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind
from pgmbm.lower.layout import Layout, Terms
from pgmbm.lower.plan import Plan


class Wiring(NamedTuple):
    """What each row's field is made of."""

    starts: Array  # [row] -> where its pairs begin, and where its higher products do
    pairs: Array  # records [other row, parameter], flattened
    higher: Array


class TermList(NamedTuple):
    """Every product once."""

    pairs: Array  # records [row, row, parameter], flattened
    higher: Array


def site_table(layout: Layout, units: Array) -> Array:
    """Records [kind, first row, detail], flattened.

    The detail is a two-state unit's mirror, a Gaussian's square, or a number of categories.
    """
    kind = layout.units.kind[units]
    detail = np.where(
        kind == Kind.CATEGORICAL,
        layout.units.n_states[units],
        layout.mirror[units] + layout.square[units],
    )
    return _flat(kind, layout.units.first_slot[units], detail)


def wire(plan: Plan) -> Wiring:
    pairs, *higher = plan.incidences(plan.free)
    stream = _stream((part.others, part.parameter) for part in higher)
    owner = _joined(np.repeat(part.target, part.others.shape[1] + 2) for part in higher)
    by_owner = np.argsort(owner, kind="stable")
    bounds = np.arange(plan.layout.n_rows + 1)
    starts = 2 * np.searchsorted(pairs.target, bounds), np.searchsorted(owner[by_owner], bounds)
    return Wiring(_flat(*starts), _flat(pairs.others, pairs.parameter), stream[by_owner])


def list_terms(terms: Sequence[Terms]) -> TermList:
    return TermList(_flat(*terms[0]), _stream(terms[1:]))


def _stream(groups: Iterable[tuple[Array, Array]]) -> Array:
    return _joined(
        _flat(parameter, np.full(len(rows), rows.shape[1]), rows) for rows, parameter in groups
    )


def _flat(*columns: Array) -> Array:
    return np.column_stack([column.astype(np.uint32) for column in columns]).ravel()


def _joined(parts: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, np.uint32), *parts])
