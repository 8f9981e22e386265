"""The mean-field fit: couplings are minus the inverse covariance (Morcos et al. 2011)."""

import numpy as np
from scipy.linalg import LinAlgError, inv

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.factors import Factors, equal_rows
from pgmbm.ir.model import Model, assemble
from pgmbm.passes.base import check_budget


def pair_frequencies(n_states: Array, numbers: Array, weights: Array) -> Array:
    """(all units' states, the same): how often two hold together. The diagonal has the singles."""
    size, shares = int(n_states.sum()), weights / weights.sum()
    found = np.zeros((size, size))
    for first in range(0, len(numbers), 4096):
        some = slice(first, first + 4096)
        hot = np.zeros((len(shares[some]), size), np.float32)
        places = np.cumsum(n_states) - n_states + numbers[some]
        np.put_along_axis(hot, places, np.sqrt(shares[some, None]), axis=1)
        found += hot.T @ hot
    return found


def mean_field_fit(model: Model, rows: Array, weights: Array, pseudocount: float) -> Model:
    """The model's units, with a table for each and for each pair. State 0 has no weights."""
    units, sizes = model.units, model.units.n_states
    check_budget("the mean-field fit", int(sizes.sum()) ** 2 // 2, 0, "use fewer columns")
    owner, firsts = np.repeat(np.arange(len(units)), sizes), np.cumsum(sizes) - sizes
    uniform = 1 / sizes[owner]
    pairs = (1 - pseudocount) * pair_frequencies(sizes, units.state_numbers(rows), weights)
    singles = np.diag(pairs) + pseudocount * uniform
    pairs += pseudocount * np.outer(uniform, uniform)
    pairs[is_own := owner == owner[:, None]] = 0
    np.fill_diagonal(pairs, singles)
    pairs -= np.outer(singles, singles)
    free = np.ix_(*[np.delete(np.arange(len(owner)), firsts)] * 2)
    couplings = np.zeros_like(pairs)
    try:
        # Frequencies have the precision of float32, so a smaller pivot is a rounded zero.
        if np.diag(np.linalg.cholesky(pairs[free])).min(initial=1) < 1e-3:
            raise LinAlgError
        couplings[free] = -inv(pairs[free])
    except LinAlgError:
        raise InvalidValueError(
            "the covariance has no inverse, as a state never occurs or columns fix each other; "
            "raise pseudocount"
        ) from None
    couplings[is_own] = 0
    fields = np.log(singles / singles[firsts][owner]) - couplings @ singles

    tables = []
    for index in np.arange(len(units))[:, None], np.column_stack(np.triu_indices(len(units), 1)):
        for shape, is_alike in equal_rows(sizes[index]) if len(index) else ():
            scopes = index[is_alike]
            at = [firsts[u, None] + np.arange(n) for u, n in zip(scopes.T, shape, strict=True)]
            found = fields[at[0]] if len(at) == 1 else couplings[at[0][..., None], at[1][:, None]]
            tables.append(Factors.of(scopes, found))
    return assemble(units, (), tables, notes=model.notes)
