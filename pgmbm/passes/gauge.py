"""The zero-sum gauge: an energy written so that no table holds a part of lower order."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pgmbm.ir.arguments import Seed
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, require_numeric
from pgmbm.passes.base import Pass, Preserves
from pgmbm.passes.basis import ToTables


@dataclass(frozen=True)
class ZeroSum(Pass):
    """Write discrete factors as tables that sum to zero along every axis. No energy changes.

    Many sets of weights give one distribution, so compare weights only in a fixed gauge. In this
    one, the tables of the highest order are as small as they can be. Tables that are frozen or
    forbid a state are not centred, and products that hold a Gaussian unit stay as they are.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> passes.ZeroSum().apply(Model.from_terms({("a", "b"): 4.0})).tables["a", "b"].tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """

    preserves: ClassVar[Preserves] = Preserves.DISTRIBUTION

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        require_numeric(model)
        model = ToTables().apply(model)
        for order in range(max((group.order for group in model.table_groups), default=0), 0, -1):
            tables, offset = [], model.offset
            for group in model.table_groups:
                is_finite = np.isfinite(group.weights).reshape(len(group), -1).all(axis=1)
                is_taken = is_finite & ~group.frozen & (group.order == order)
                taken = group.take(is_taken)
                weights = taken.weights.copy()
                for axis in range(order) if len(taken) else ():
                    means = weights.mean(axis=axis + 1)
                    weights -= np.expand_dims(means, axis + 1)
                    if order == 1:
                        offset += means.sum()
                    else:
                        tables.append(Factors.of(np.delete(taken.index, axis, axis=1), means))
                tables += [taken.with_weights(weights), group.take(~is_taken)]
            model = assemble(model.units, model.products.values(), tables, offset, model.notes)
        return model
