"""Units that hard zeros leave with a single state."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model

# Each round follows every chain of implications one step; stopping early only fixes fewer units.
_MAX_ROUNDS = 32


def forced_states(model: Model) -> Array:
    """Each unit's only possible state number by arc consistency, or -1."""
    n_states = model.units.n_states
    first = np.cumsum(n_states) - n_states
    is_possible = np.ones(n_states.sum(), bool)
    groups = [(group.index, group.weights > -np.inf) for group in model.table_groups]
    groups = [(index, allowed) for index, allowed in groups if not allowed.all()]
    for _ in range(_MAX_ROUNDS):
        before = np.count_nonzero(is_possible)
        for index, allowed in groups:
            _strike_unsupported(is_possible, first[index], allowed)
        if np.count_nonzero(is_possible) == before:
            break
    states = np.flatnonzero(is_possible)
    owner = np.repeat(np.arange(len(n_states)), n_states)[states]
    forced = np.full(len(n_states), -1)
    forced[owner] = states - first[owner]
    return np.where(np.bincount(owner, minlength=len(n_states)) == 1, forced, -1)


def _strike_unsupported(is_possible: Array, firsts: Array, allowed: Array) -> None:
    """Rule out the states that appear in no allowed entry of some table."""
    n, *shape = allowed.shape
    states = [firsts[:, axis, None] + np.arange(size) for axis, size in enumerate(shape)]
    others = [tuple(j + 1 for j in range(len(shape)) if j != axis) for axis in range(len(shape))]
    for state, rest in zip(states, others, strict=True):
        allowed &= np.expand_dims(is_possible[state], rest)
    for state, rest in zip(states, others, strict=True):
        is_possible[state[~allowed.any(axis=rest).reshape(n, -1)]] = False
