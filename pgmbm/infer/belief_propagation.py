"""Loopy belief propagation: beliefs as means, and the Bethe approximation of log Z.

Tables and units exchange damped messages, all at once, until they settle. That is exact where the
tables form a tree. Elsewhere nothing tells the size of its error, so `stderr` is NaN.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pgmbm.backends.scipy.exact.folding import Folder
from pgmbm.backends.scipy.exact.solver import finite
from pgmbm.infer.estimate import Estimate, estimate
from pgmbm.infer.importance import require_discrete
from pgmbm.infer.method import Method, Question
from pgmbm.infer.minibucket import soft_max
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.factors import equal_rows
from pgmbm.ir.rows import Rows, count_missing, require_room, row_chunks
from pgmbm.lower.elimination.buckets import Tables, spread, tabulate
from pgmbm.lower.elimination.fold import fold

_SWEEPS = 1000
#: The change of a message at which sweeps end, and that above which the last sweep is warned of.
_TOLERANCE, _UNSETTLED = 1e-8, 1e-4
#: Messages are not damped at first, which is quickest on a tree. Then each keeps this of the last.
_UNDAMPED_SWEEPS, _DAMPING = 10, 0.5
#: Around a loop of hard constraints a message can fall without end.
_FLOOR = -1e6


@dataclass(frozen=True)
class BeliefPropagation(Method):
    name = "bp"
    answers = (Question.LOG_Z, Question.LOG_PROB, Question.MEANS)

    #: The most rounds of messages.
    sweeps: int | None = None

    def log_sums(self, query: Query, clamped: Array, rows: Rows, what: str) -> Estimate[Array]:
        return self._settled(query, clamped, rows, None)

    def means(self, query: Query, clamped: Array, rows: Rows, wanted: Array) -> Estimate[Array]:
        return self._settled(query, clamped, rows, wanted)

    def _settled(
        self, query: Query, clamped: Array, rows: Rows, wanted: Array | None
    ) -> Estimate[Array]:
        """Each row's log Z, or the means of the `wanted` units."""
        units, is_always = query.model.units, count_missing(rows) == 0
        # A fold needs the units of one state to be fixed.
        is_fixed = units.n_states == 1
        is_fixed[clamped[is_always]] = True
        require_discrete(query, ~is_fixed)
        folded = fold(query.model, np.flatnonzero(is_fixed))
        free = folded.reduced.units
        widest = 2 ** max(folded.reduced.products, default=0)
        require_room("belief propagation", (widest,), 64, "use a method that samples")
        tables, folder = tabulate(folded.reduced), Folder(folded, query.parameters)
        scatter = spread(tables) if len(free) else np.zeros((0, 0))
        owner = np.arange(len(free)).repeat(free.n_states)
        number = np.arange(len(owner)) - (np.cumsum(free.n_states) - free.n_states)[owner]
        parts, sweeps, change = [], 0, 0.0
        for some in row_chunks(len(rows), tables.sizes.sum() + len(units)):
            states = np.full((some.stop - some.start, len(units)), np.nan)
            states[:, clamped] = rows[some]
            found = folder.apply(np.nan_to_num(states[:, is_fixed]))
            cells = states[:, folded.free[owner]].T
            is_held_out = ~np.isnan(cells) & (np.maximum(cells, 0) != number[:, None])
            graph = _Graph(tables, scatter @ found.theta, np.where(is_held_out, -np.inf, 0))
            taken, last = graph.settle(self.sweeps or _SWEEPS)
            sweeps, change = max(sweeps, taken), max(change, last)
            log_z, beliefs = graph.bethe()
            log_z += found.constant + query.model.offset
            if wanted is None:
                parts.append(log_z)
                continue
            if (log_z == -np.inf).any():
                raise ImpossibleEvidenceError(
                    "the evidence is impossible: hard constraints forbid every state that has it"
                )
            means = units.slot_values(np.nan_to_num(states))
            means[:, units.slots(folded.free)] = free.slot_means(beliefs).T
            variances = np.zeros((len(means), len(units.take(wanted).gaussians)))
            parts.append(np.hstack([means[:, units.slots(wanted)], variances]))
        value, warning = np.concatenate(parts), None
        if change > _UNSETTLED:
            warning = (
                f"belief propagation has not settled: a message still moves by {change:.2g} after "
                f"{sweeps} sweeps; try more sweeps, or a method that samples"
            )
        unknown = np.full(value.shape, np.nan)
        return estimate(value, unknown, self.name, {"sweeps": sweeps}, [warning])


class _Group(NamedTuple):
    """Tables of one shape."""

    #: (states of each unit..., tables, rows)
    tables: Array
    #: For each axis: (states, tables) places among all units' states, and the messages to them.
    places: list[Array]
    messages: list[Array]


class _Graph:
    """Log-tables, and log-weights for every state of every unit, with a column for each row."""

    def __init__(self, tables: Tables, given: Array, own: Array) -> None:
        self.n_states, self.own, self.groups = tables.model.units.n_states, own, []
        self.first, starts = (
            np.cumsum(self.n_states) - self.n_states,
            np.cumsum(tables.sizes) - tables.sizes,
        )
        orders = np.diff(tables.starts)
        for order in np.unique(orders).tolist():
            which = np.flatnonzero(orders == order)
            scopes = tables.scopes[tables.starts[which, None] + np.arange(order)]
            for shape, is_alike in equal_rows(self.n_states[scopes]):
                entries = np.arange(shape.prod()).reshape(*shape, 1) + starts[which[is_alike]]
                firsts = self.first[scopes[is_alike]].T
                places = [f + np.arange(n)[:, None] for f, n in zip(firsts, shape, strict=True)]
                messages = [np.zeros((*each.shape, own.shape[1])) for each in places]
                self.groups.append(_Group(given[entries], places, messages))

    def _totals(self) -> Array:
        """Each state's messages, added up. -inf would not cancel when one is taken out again, so
        the sum of the finite ones is the real part, and the count of the others the imaginary."""
        totals = _counted(self.own)
        for group in self.groups:
            for places, message in zip(group.places, group.messages, strict=True):
                cells = places[..., None] * totals.shape[1] + np.arange(totals.shape[1])
                np.add.at(totals.reshape(-1), cells.ravel(), _counted(message).ravel())
        return totals

    def _incoming(self, group: _Group, totals: Array) -> Iterator[Array]:
        """What each unit of the tables hears from all others, in the tables' shape."""
        for axis, (places, message) in enumerate(zip(group.places, group.messages, strict=True)):
            others = [other for other in range(len(group.places)) if other != axis]
            yield np.expand_dims(_uncounted(totals[places] - _counted(message)), others)

    def settle(self, most: int) -> tuple[int, float]:
        """The sweeps taken, and the largest change of a message's probability in the last."""
        for sweep in range(1, most + 1):
            totals, change = self._totals(), 0.0
            for group in self.groups:
                incoming = list(self._incoming(group, totals))
                for axis, old in enumerate(group.messages):
                    others = [other for other in range(len(incoming)) if other != axis]
                    new = soft_max(sum((incoming[o] for o in others), group.tables), others, 1.0)
                    new = new - finite(new.max(axis=0))
                    change = max(change, np.abs(np.exp(new) - np.exp(old)).max())
                    new[(new < _FLOOR) & (new > -np.inf)] = _FLOOR
                    if sweep > _UNDAMPED_SWEEPS:
                        new = (1 - _DAMPING) * new + _DAMPING * old
                    group.messages[axis] = new - finite(new.max(axis=0))
            if change <= _TOLERANCE:
                break
        return sweep, float(change)

    def bethe(self) -> tuple[Array, Array]:
        """Each row's log Z, and the belief in every state."""
        totals, log_z = self._totals(), np.zeros(self.own.shape[1])
        scores, degree = _uncounted(totals), np.zeros(len(totals))
        sums = np.logaddexp.reduceat(scores, self.first) if len(scores) else scores
        for group in self.groups:
            joint = sum(self._incoming(group, totals), group.tables)
            log_z += soft_max(joint, list(range(len(group.places))), 1.0).sum(axis=0)
            degree += np.bincount(
                np.concatenate([p[0] for p in group.places]), minlength=len(degree)
            )
        # Each of a unit's tables has counted it once.
        log_z += (1 - degree[self.first]) @ finite(sums)
        log_z[(sums == -np.inf).any(axis=0)] = -np.inf
        return log_z, np.exp(scores - finite(sums).repeat(self.n_states, axis=0))


def _counted(logs: Array) -> Array:
    return np.ascontiguousarray(finite(logs) + 1j * (logs == -np.inf))


def _uncounted(counted: Array) -> Array:
    return np.where(counted.imag > 0, -np.inf, counted.real)
