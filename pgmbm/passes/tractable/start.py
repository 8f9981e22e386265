"""Initial weights: a tree in each cluster, which has its best weights in closed form."""

from collections.abc import Iterator

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.factors import Factors
from pgmbm.ir.units import Units
from pgmbm.passes.expansion import table_products
from pgmbm.passes.tractable.columns import Columns

#: Rows' worth of pull: of every count towards uniform, and of a cluster towards all the rows.
_PSEUDO_COUNT, _POOLING = 0.3, 10.0


def tree_products(
    units: Units, visible: Array, hub: Array, columns: Columns, parents: Array
) -> Iterator[Factors]:
    """The products of p(hub) prod_i p(column i | its parent, hub). `hub` lists one unit or none."""
    n_clusters = columns.n_clusters
    for child, parent in enumerate(parents.tolist()):
        scope = [parent, child] if parent >= 0 else [child]
        shape = (n_clusters, *columns.n_states[scope])
        cells = np.ravel_multi_index((columns.clusters, *columns.states[scope]), shape)
        counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        pooled = _conditional(counts.sum(axis=0, keepdims=True) + _PSEUDO_COUNT)
        yield from table_products(units, Factors.of(visible[None, scope], np.log(pooled)))
        if len(hub):
            own = _conditional(counts + _POOLING * pooled)
            yield from _in_each_state(units, hub, visible[scope], np.log(own / pooled))
    if len(hub):
        sizes = np.bincount(columns.clusters, minlength=n_clusters) + 1
        yield from table_products(units, Factors.of(hub[None], np.log(sizes)[None]))


def _conditional(counts: Array) -> Array:
    return counts / counts.sum(axis=-1, keepdims=True)


def _in_each_state(units: Units, hub: Array, scope: Array, tables: Array) -> Iterator[Factors]:
    """Products that are table s over `scope` while the categorical hub is in state s."""
    for part in table_products(units, Factors.of(np.tile(scope, (len(tables), 1)), tables)):
        slots = np.repeat(units.slots(hub), len(part) // len(tables))
        yield part.with_index(np.column_stack([part.index, slots]))
