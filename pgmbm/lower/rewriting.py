"""Rewrites that keep every energy and make sweeps cheaper."""

import numpy as np

from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble
from pgmbm.passes.expansion import table_products


def with_cheapest_factors(model: Model) -> Model:
    """Turn full tables into products. Kernels skip zeros, so clauses are cheaper as they are."""
    if not model.table_groups:
        return model
    products, tables = list(model.products.values()), list[Factors]()
    for group in model.table_groups:
        entries = group.weights.reshape(len(group), -1)
        is_full = 2 * np.count_nonzero(entries, axis=1) > entries.shape[1]
        expands = is_full & np.isfinite(entries).all(axis=1)
        tables.append(group.take(~expands))
        if expands.any():
            products += table_products(model.units, group.take(expands))
    products = [group.take(group.weights != 0) for group in products]
    return assemble(model.units, products, tables, model.offset, model.notes)
