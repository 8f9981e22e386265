"""pgmbm and its peers at exact inference.

A solver takes a model with its evidence applied, and does what is not timed. It returns a function
that plans and gives log Z or all state probabilities, or None if it cannot take the model.
"""

import math
from functools import partial

import numpy as np

from pgmbm.infer import exact
from pgmbm.ir.adjacency import primal_edges
from pgmbm.ir.parameters import parameters

MEMORY_CAP = 6 * 2**30
NO_ROW = np.empty((1, 0))
# Well inside float64's range, in logs.
_LOWEST_UNSCALED = -600


def pgmbm_solver(model, task, threads=None):
    """A `Program` would keep its plan. This one is made afresh each time, as a peer's is."""

    def solve():
        engine = exact.prepare(model, [], backend="numba", threads=threads)
        theta = parameters(model)
        if task == "log_z":
            return exact.log_partition(engine, theta, NO_ROW)[0]
        return exact.marginals(engine, theta, NO_ROW)[0][0]

    return solve


def dwave_solver(model, task):
    """It is given, free of charge, the better of its own order and one from our search."""
    import dimod
    from dwave.samplers import TreeDecompositionSampler
    from dwave.samplers.tree.utilities import elimination_order_width, min_fill_heuristic

    from pgmbm.backends.exact import FUSED
    from pgmbm.lower.elimination.order import find_order

    groups = model.table_groups
    if any(
        g.order > 2 or max(g.weights.shape[1:]) > 2 or np.isinf(g.weights).any() for g in groups
    ):
        return None
    bqm = dimod.BQM(dict.fromkeys(range(model.n_units), 0.0), {}, 0.0, "BINARY")
    offset = model.offset
    for scope, table in tables(model):
        offset += table.flat[0]
        bqm.add_linear(scope[-1], table.flat[0] - table.flat[1])
        if len(scope) == 2:
            bqm.add_linear(scope[0], table[0, 0] - table[1, 0])
            bqm.add_quadratic(*scope, table[0, 1] + table[1, 0] - table[0, 0] - table[1, 1])
    ours = find_order(primal_edges(model), np.ones(model.n_units), FUSED.machine, float, 0.2)
    orders = ours.units.tolist(), list(min_fill_heuristic(bqm)[1])
    order = min(orders, key=lambda order: elimination_order_width(bqm, order))

    def solve():
        options = {"elimination_order": order, "beta": 1.0, "marginals": task == "marginals"}
        info = TreeDecompositionSampler().sample(bqm, num_reads=1, **options).info
        if task == "log_z":
            return info["log_partition_function"] + offset
        return [info["variable_marginals"][unit] for unit in range(model.n_units)]

    return solve


def cotengra_solver(model, task, search):
    """It is spared the rescaling of its products wherever Z is known to be in range."""
    import cotengra

    scopes, logs = zip(*tables(model), strict=True)
    inputs = [tuple(map(cotengra.get_symbol, scope)) for scope in scopes]
    arrays = [np.exp(table - table.max()) for table in logs]
    alone = np.setdiff1d(np.arange(model.n_units), np.concatenate(scopes))
    offset = model.offset + sum(t.max() for t in logs) + np.log(model.units.n_states[alone]).sum()
    is_in_range = pgmbm_solver(model, task)() - offset > _LOWEST_UNSCALED

    def solve():
        shapes = [array.shape for array in arrays]
        # The preset "auto" would remember its plan from one run to the next.
        optimize = cotengra.AutoOptimizer(cache=False) if search == "auto" else search
        tree = cotengra.array_contract_tree(inputs, (), shapes=shapes, optimize=optimize)
        if tree.max_size() * 8 > MEMORY_CAP:
            raise MemoryError
        if is_in_range:
            return np.log(tree.contract(arrays)) + offset
        mantissa, exponent = tree.contract(arrays, strip_exponent=True)
        return np.log(mantissa) + exponent * math.log(10) + offset

    return solve


def pyagrum_solver(model, task):
    import pyagrum

    field = pyagrum.MarkovRandomField()
    for unit, n_states in enumerate(model.units.n_states.tolist()):
        field.add(f"u{unit}", n_states)
    given = dict(tables(model))
    for unit, n_states in enumerate(model.units.n_states.tolist()):
        given.setdefault((unit,), np.zeros(n_states))
    for scope, table in given.items():
        factor = field.addFactor([f"u{unit}" for unit in scope])
        # Its first variable runs fastest.
        axes = [scope.index(int(name[1:])) for name in reversed(factor.names)]
        factor.fillWith(np.exp(table - table.max()).transpose(axes).ravel().tolist())

    def solve():
        inference = pyagrum.ShaferShenoyMRFInference(field)
        inference.makeInference()
        found = [inference.posterior(f"u{unit}").toarray() for unit in range(model.n_units)]
        return np.concatenate([p if len(p) > 2 else p[1:] for p in found])

    return solve


#: task -> peer -> its variants
PEERS = {
    "log_z": {
        "cotengra": [
            partial(cotengra_solver, search=s) for s in ("greedy", "random-greedy", "auto")
        ],
        "dwave-samplers": [dwave_solver],
    },
    "marginals": {"pyAgrum": [pyagrum_solver], "dwave-samplers": [dwave_solver]},
}


def tables(model):
    for group in model.table_groups:
        yield from zip(map(tuple, group.index.tolist()), group.weights, strict=True)
