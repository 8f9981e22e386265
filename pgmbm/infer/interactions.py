"""The strongest interactions between columns, with those that hidden units induce.

A *change* sets one column of a reference state to another value, or moves a Gaussian one by a
step. With S(A) the log weight once the changes A are made and the hidden units are summed out, the
coefficient of a set M is the sum of (-1)^(|M| - |A|) S(A) over its subsets A.

`expand` rewrites the model as a polynomial in changes. A *hub* is a connected group of hidden
units. Only changes that share a factor or a hub can interact, so `Search` visits only those sets.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import comb

from pgmbm.infer import exact
from pgmbm.infer.query import Query
from pgmbm.ir.adjacency import are_independent, unit_scopes
from pgmbm.ir.arguments import Array, whole
from pgmbm.ir.data import evidence_arrays
from pgmbm.ir.errors import BudgetError, InvalidValueError
from pgmbm.ir.factors import row_keys
from pgmbm.ir.model import Model
from pgmbm.ir.rows import row_chunks
from pgmbm.ir.units import Label, Role, Units
from pgmbm.ir.views import Tabular
from pgmbm.passes import ToProducts

#: In place of a change, or of a hidden slot.
NONE = -1


@dataclass(frozen=True)
class Changes:
    #: The reference value of every unit; 0 for the hidden ones.
    reference: Array
    #: For each change, in the order of the units: its unit, and the value that it gives it.
    unit: Array
    value: Array

    def __len__(self) -> int:
        return len(self.unit)

    def states(self, sets: Array) -> Array:
        """The reference with each row of changes made: (sets, units)."""
        states = np.tile(self.reference, (len(sets), 1))
        states[np.arange(len(sets))[:, None], self.unit[sets]] = self.value[sets]
        return states


class Monomials(NamedTuple):
    """Each is weight * its changes' indicators * its hidden slots."""

    #: (n, most changes), ascending and then NONE.
    changes: Array
    #: The last of its hidden slots, or NONE.
    hidden: Array
    weights: Array

    @property
    def size(self) -> Array:
        return (self.changes != NONE).sum(axis=1)

    def take(self, rows: Array) -> "Monomials":
        return Monomials(self.changes[rows], self.hidden[rows], self.weights[rows])


def changes_about(model: Model, given: Mapping[Any, Any] | None) -> Changes:
    units = model.units
    reference, step = _usual_state(model)
    chosen, values = evidence_arrays(units, given)
    if len(hidden := np.intersect1d(chosen, units.hidden)):
        raise InvalidValueError(
            f"{units.label(hidden[0])!r} is hidden and is summed out, so it has no reference value"
        )
    reference[chosen] = values
    counts = np.where(units.is_real, 1, units.n_states - 1)
    counts[units.hidden] = 0
    unit = np.repeat(np.arange(len(units)), counts)
    rank = np.arange(len(unit)) - (np.cumsum(counts) - counts)[unit]
    old = reference[unit]
    value = np.select(
        [units.is_real[unit], units.is_spin[unit]], [old + step[unit], -old], rank + (rank >= old)
    )
    return Changes(reference, unit, value)


def _usual_state(model: Model) -> tuple[Array, Array]:
    """The training data's modes, means and standard deviations; else first states, 0 and sigma."""
    units, rates = model.units, model.notes.base_rates
    state, step = units.low.astype(float), units.sigma.copy()
    if rates is not None:
        mean, variance = rates.T
        known = units.observed[~np.isnan(mean[units.first_slot[units.observed]])]
        for batch in units.batches(known):
            means = mean[batch.slots]
            if batch.type.is_real:
                deviation = np.sqrt(variance[batch.slots[:, 0]])
                state[batch.units] = means[:, 0]
                step[batch.units] = np.where(deviation > 0, deviation, step[batch.units])
            elif batch.type.is_one_hot:
                state[batch.units] = means.argmax(axis=1)
            else:
                low = state[batch.units]
                state[batch.units] = np.where(means[:, 0] > (low + 1) / 2, 1, low)
    state[units.hidden] = 0
    return state, step


def expand(model: Model, changes: Changes, most: int) -> Monomials:
    """Multiply out the model's products, and keep the terms with at most this many changes."""
    empty = Monomials(np.empty((0, most), np.int64), np.empty(0, np.int64), np.empty(0))
    parts = [empty, *_expanded(model, _slots_in_changes(model, changes), most)]
    return Monomials(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _expanded(model: Model, sums: csr_array, most: int) -> Iterator[Monomials]:
    is_hidden = model.units.role[model.units.slot_unit] == Role.HIDDEN
    for group in model.products.values():
        source = np.flatnonzero(group.weights)
        weights, size = group.weights[source], np.zeros(len(source), np.int64)
        made = np.full((len(source), most), NONE)
        for slots in group.index.T:
            parts = sums[slots[source]].tocoo()
            size = size[parts.row] + (parts.col > 0)
            fits = size <= most
            row, change, size = parts.row[fits], parts.col[fits] - 1, size[fits]
            source, made, weights = source[row], made[row], weights[row] * parts.data[fits]
            moved = np.flatnonzero(change != NONE)
            made[moved, size[moved] - 1] = change[moved]
        hidden = np.where(is_hidden[group.index], group.index, NONE).max(axis=1)
        yield Monomials(made, hidden[source], weights)


def _slots_in_changes(model: Model, changes: Changes) -> csr_array:
    """(slots, 1 + changes): a slot is its reference value plus what each change adds to it."""
    units, unit = model.units, changes.unit
    base = units.slot_values(changes.reference[None])[0]
    base[units.slots(units.hidden)] = 1
    first, old, column = units.first_slot[unit], changes.reference[unit], np.arange(len(unit)) + 1
    has_states = units.is_one_hot[unit]
    entered = (first + has_states * changes.value).astype(np.int64)
    left = (first + old)[has_states].astype(np.int64)
    values = [base, np.where(has_states, 1, changes.value - old), np.full(len(left), -1)]
    rows = [np.arange(units.n_slots), entered, left]
    columns = [np.zeros(units.n_slots, np.int64), column, column[has_states]]
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    matrix = csr_array(entries, shape=(units.n_slots, len(unit) + 1))
    matrix.eliminate_zeros()
    return matrix


#: Entries of the grid that is worked on at once: few enough to stay in the cache.
_GRID = 2**16


@dataclass(frozen=True)
class Hubs:
    units: Units
    #: (hubs, changes): how hard each change pulls on each hub.
    strength: csr_array
    #: (slots, 1 + changes): a hidden slot's field at the reference, and what each change adds.
    #: None unless every hub is one unit, numbered as that unit, with a field that is such a sum.
    fields: csr_array | None

    @property
    def degrees(self) -> Array:
        return np.diff(self.strength.indptr)

    def count(self, order: int, keep: int) -> float:
        """How many sets there are among the `keep` strongest changes of each hub."""
        degrees, hubs = np.unique(np.minimum(self.degrees, keep), return_counts=True)
        return float(comb(degrees, order) @ hubs)

    def most_within(self, order: int, limit: float) -> int:
        """The largest `keep` whose `count` is within the limit, and at least `order`."""
        low, high = order, max(order, int(self.degrees.max(initial=0)))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.count(order, middle) <= limit else (low, middle - 1)
        return low

    def sets(self, order: int, keep: int) -> Iterator[Array]:
        """Those sets, as (n, order) ascending changes. One that hubs share comes more than once."""
        for _, links in self._links(order, keep):
            places = np.array(list(itertools.combinations(range(links.shape[1]), order)))
            yield links[:, places].reshape(-1, order)

    def contributions(self, order: int, keep: int) -> Iterator[tuple[list[Array], Array]]:
        """`order` axes of changes, which broadcast to a grid of what one hub adds to each set.

        The grid is 0 wherever the changes do not ascend.
        """
        for hubs, links in self._links(order, keep):
            for batch in self.units.batches(hubs):
                rows, first = np.searchsorted(hubs, batch.units), 0
                while (rest := links.shape[1] - first) >= order:
                    each = batch.slots.shape[1] * rest ** (order - 1)
                    length = int(np.clip(_GRID // each, min(4, rest), rest))
                    step = max(1, _GRID // (each * length))
                    for start in range(0, len(rows), step):
                        some = rows[start : start + step]
                        yield self._grid(hubs[some], links[some, first:], length, order)
                    first += length

    def _grid(
        self, hubs: Array, links: Array, length: int, order: int
    ) -> tuple[list[Array], Array]:
        """The finite differences of the hubs' log normalisers, for sets that start early."""
        assert self.fields is not None
        (batch,) = self.units.batches(hubs)
        columns = np.pad(links + 1, ((0, 0), (1, 0)))[:, None]
        slots, columns = np.broadcast_arrays(batch.slots[..., None], columns)
        shifts = self.fields[slots.ravel(), columns.ravel()].reshape(slots.shape)
        field, axes = shifts[..., 0].copy(), []
        shifts[..., 0] = 0
        for axis in range(order):
            stop = length if axis == 0 else links.shape[1]
            new_axes = (*range(-axis - 1, -1),)
            field = field[..., None] + np.expand_dims(shifts[..., : stop + 1], new_axes)
            axes.append(
                links[:, :stop].reshape(len(hubs), *[1] * axis, -1, *[1] * (order - axis - 1))
            )
        precision = self.units.sigma[hubs, None, None] ** -2
        grid = batch.type.log_normaliser(field.reshape(*batch.slots.shape, -1), precision)
        grid = grid.reshape(len(hubs), *field.shape[2:])
        for axis in range(1, order + 1):
            before = (slice(None),) * axis
            grid = grid[*before, 1:] - grid[*before, :1]
        for left, right in itertools.pairwise(axes):
            grid *= left < right
        return axes, grid

    def _links(self, order: int, keep: int) -> Iterator[tuple[Array, Array]]:
        """Hubs of one degree, and the ascending (hubs, up to keep) changes that pull hardest."""
        degrees, matrix = self.degrees, self.strength
        for degree in np.unique(degrees[degrees >= order]).tolist():
            hubs = np.flatnonzero(degrees == degree)
            places = matrix.indptr[hubs, None] + np.arange(degree)
            if degree > keep:
                ranks = np.argpartition(-matrix.data[places], keep, axis=1)[:, :keep]
                places = np.take_along_axis(places, ranks, axis=1)
            yield hubs, np.sort(matrix.indices[places], axis=1).astype(np.int64)


def find_hubs(model: Model, monomials: Monomials, n_changes: int) -> Hubs:
    units = model.units
    changes, slots, weights = terms = monomials.take(monomials.hidden != NONE)
    is_hidden, hub, fields = units.role == Role.HIDDEN, np.arange(len(units)), None
    if not are_independent(model, is_hidden):
        hub = _components(model, is_hidden)
    elif terms.size.max(initial=0) <= 1:
        entries = weights, (slots, changes[:, 0] + 1)
        fields = csr_array(entries, shape=(units.n_slots, n_changes + 1))
    row, place = np.nonzero(changes != NONE)
    # A change of category adds one weight and takes another away: only their sum pulls.
    pulls = weights[row] if fields is not None else np.abs(weights[row])
    by_slot = coo_array((pulls, (slots[row], changes[row, place])), (units.n_slots, n_changes))
    by_slot = by_slot.tocsr().tocoo()
    entries = np.abs(by_slot.data), (hub[units.slot_unit[by_slot.row]], by_slot.col)
    return Hubs(units, csr_array(entries, shape=(len(units), n_changes)), fields)


def _components(model: Model, is_hidden: Array) -> Array:
    pairs = []
    for scopes in unit_scopes(model):
        row, place = np.nonzero(is_hidden[scopes])
        last = np.where(is_hidden[scopes], scopes, NONE).max(axis=1)
        pairs.append(np.stack([scopes[row, place], last[row]]))
    ends = np.hstack(pairs)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(model.n_units,) * 2)
    return connected_components(graph, directed=False)[1]


#: Seconds for one hub's part of one set, when totals have a table and when they must be sorted.
_TABLE_SECONDS, _SORT_SECONDS = 4e-8, 4e-7
_MAX_TABLE = 2**25
#: The shares of the budget for a complete search of one order, and for one that cannot be.
_COMPLETE_SHARE, _PARTIAL_SHARE = 0.5, 0.05
#: Of a partial search, this many candidates are computed in full for each one that is wanted.
_SHORTLIST = 5
#: Differences of sums are noise below this.
_ROUNDING = 1e-10


class Found(NamedTuple):
    #: (n, order) changes, the strongest set first.
    sets: Array
    coefficients: Array
    is_complete: bool


class Search:
    def __init__(
        self, query: Query, changes: Changes, monomials: Monomials, hubs: Hubs, *, every_state: bool
    ) -> None:
        self._query, self._changes, self._hubs = query, changes, hubs
        self._direct = monomials.take(monomials.hidden == NONE)
        self._units = query.model.units
        #: The most changes of one column that compete for a single place in the answer.
        self._rivals = 1 if every_state else int(np.bincount(changes.unit).max(initial=1))

    def strongest(self, order: int, count: int) -> Found:
        direct = self._direct.take(self._direct.size == order)
        sets, weights = _summed_by_set(direct.changes[:, :order], direct.weights)
        if self._hubs.fields is None:
            sets, is_complete = self._candidates(sets[np.argsort(-np.abs(weights))])
            return Found(*self._top(sets, self._coefficients(sets), count), is_complete)
        has_table = len(self._changes) ** order <= _MAX_TABLE
        each = _TABLE_SECONDS * (order - 1) ** 2 if has_table else _SORT_SECONDS
        keep, is_complete = self._reach(order, each)
        sets, totals = self._totals(sets, weights, keep, has_table)
        if not is_complete:
            sets = self._top(sets, totals, _SHORTLIST * max(count, 10))[0]
            totals = self._coefficients(sets)
        return Found(*self._top(sets, totals, count), is_complete)

    def _reach(self, order: int, seconds_each: float) -> tuple[int, bool]:
        """How many of each hub's changes to combine, and whether that is all of them."""
        hubs, limit = self._hubs, self._query.runtime.budget.seconds / seconds_each
        everything = max(order, int(hubs.degrees.max(initial=0)))
        if hubs.count(order, everything) <= _COMPLETE_SHARE * limit:
            return everything, True
        keep = hubs.most_within(order, _PARTIAL_SHARE * limit)
        return keep, keep == everything

    def _totals(
        self, sets: Array, weights: Array, keep: int, has_table: bool
    ) -> tuple[Array, Array]:
        """Add the hubs' contributions to the direct weights of these sets."""
        order = sets.shape[1]
        contributions = self._hubs.contributions(order, keep)
        if has_table:
            table = np.zeros((len(self._changes),) * order)
            table[*sets.T] = weights
            for axes, grid in contributions:
                keys = sum(axis * len(table) ** power for power, axis in enumerate(axes[::-1]))
                np.add.at(table.reshape(-1), np.ravel(keys), grid.ravel())
            return np.argwhere(table), table[table != 0]
        parts = [(sets, weights)]
        for axes, grid in contributions:
            is_used = grid != 0
            members = [np.broadcast_to(axis, grid.shape)[is_used] for axis in axes]
            parts.append((np.column_stack(members), grid[is_used]))
        return _summed_by_set(*map(np.concatenate, zip(*parts, strict=True)))

    def _candidates(self, direct: Array) -> tuple[Array, bool]:
        """The sets that may have a coefficient, or as many as the exact engine has time for."""
        order, rows = direct.shape[1], 64
        row_seconds = self._engine(rows).cost.seconds / rows + 2e-8 * len(self._units)
        each = 2 * row_seconds + order * _SORT_SECONDS
        keep, is_complete = self._reach(order, each)
        room = int(_COMPLETE_SHARE * self._query.runtime.budget.seconds / each) + 1
        sets = np.concatenate([direct[:room], *self._hubs.sets(order, keep)])
        sets = _summed_by_set(sets, np.zeros(len(sets)))[0]
        return sets[self._is_meaningful(sets)], is_complete and len(direct) <= room

    def _coefficients(self, sets: Array) -> Array:
        order, totals = sets.shape[1], np.zeros(len(sets))
        for size in range(order + 1) if len(sets) else ():
            places = np.array(list(itertools.combinations(range(order), size)), np.int64)
            subsets = sets[:, places].reshape(len(sets) * len(places), size)
            (keys,) = row_keys(subsets)
            _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
            scores = self._scores(subsets[first])[inverse].reshape(len(sets), -1)
            totals += (-1) ** (order - size) * scores.sum(axis=1)
        return totals

    def _scores(self, sets: Array) -> Array:
        observed, parameters = self._units.observed, self._query.parameters
        chunks = list(row_chunks(len(sets), len(self._units)))
        rows = (self._changes.states(sets[chunk])[:, observed] for chunk in chunks)
        engine = self._engine(chunks[0].stop)
        return np.concatenate([exact.log_partition(engine, parameters, some) for some in rows])

    def _engine(self, n_rows: int) -> exact.Engine:
        try:
            return self._query.runtime.engine(self._query.model, self._units.observed, n_rows)
        except BudgetError as error:
            cost = str(error).partition(". Give")[0]
            raise BudgetError(
                f"interactions need the hidden units summed out exactly, but these are joined to "
                f"each other and {cost}. Give a larger budget"
            ) from None

    def _is_meaningful(self, sets: Array) -> Array:
        """A column has one value at a time, and what inputs do alone is normalised away."""
        units = self._changes.unit[sets]
        has_visible = (self._units.role[units] == Role.VISIBLE).any(axis=1)
        return has_visible & (units[:, 1:] != units[:, :-1]).all(axis=1)

    def _top(self, sets: Array, coefficients: Array, count: int) -> tuple[Array, Array]:
        sizes = np.abs(coefficients) * self._is_meaningful(sets)
        enough = count * self._rivals ** sets.shape[1]
        least = np.partition(sizes, -enough)[-enough] if len(sizes) > enough else 0
        rows = np.flatnonzero(sizes >= max(least, _ROUNDING))
        rows = rows[np.argsort(-sizes[rows], kind="stable")]
        if self._rivals > 1:
            (keys,) = row_keys(self._changes.unit[sets[rows]])
            rows = rows[np.sort(np.unique(keys, return_index=True)[1])]
        return sets[rows[:count]], coefficients[rows[:count]]


def _summed_by_set(sets: Array, weights: Array) -> tuple[Array, Array]:
    """The distinct sets, and the total weight of each."""
    (keys,) = row_keys(sets)
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return sets[order[starts]], np.add.reduceat(weights[order], starts)


_MAX_ORDER = 4
_ORDER_NAMES = {2: "pairs", 3: "triplets", 4: "quadruplets"}


@dataclass(frozen=True)
class Interaction:
    """What making some changes together adds to log p, beyond what their subsets add.

    Attributes
    ----------
    changes, labels
        {label: (reference value, changed value)}, and its keys.
    coefficient
        In nats. For two bits, it is their log odds ratio with all other columns at the reference.
    stderr
        The coefficient's standard error, if `data` was given.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> program.interactions()[0]
    Interaction(changes={'a': (0, 1), 'b': (0, 1)}, coefficient=1.0, stderr=None)
    """

    changes: Mapping[Label, tuple[Any, Any]]
    coefficient: float
    stderr: float | None = None

    @property
    def labels(self) -> tuple[Label, ...]:
        return tuple(self.changes)

    def describe(self, arrow: str = "->") -> list[str]:
        """A phrase for each change."""
        return [
            f"{label}: {_shown(old)} {arrow} {_shown(new)}"
            for label, (old, new) in self.changes.items()
        ]


@dataclass(frozen=True)
class Interactions(Tabular, Sequence[Interaction]):
    """The strongest pairs, then triplets, and so on, as a sequence. Each coefficient is exact.

    Attributes
    ----------
    terms
        Each `Interaction`, in that order.
    reference
        {label: value} of the columns outside a term.
    complete
        {order: whether all sets were searched}. If not, a stronger term may exist.
    errors_from
        How the terms' standard errors were found, if they have any.

    Examples
    --------
    >>> import pgmbm
    >>> program = pgmbm.compile(pgmbm.Model.from_terms({("a", "b"): 1.0}))
    >>> found = program.interactions()
    >>> len(found.of_order(2)), found.complete
    (1, {2: True, 3: True})
    """

    terms: tuple[Interaction, ...]
    reference: Mapping[Label, Any]
    complete: Mapping[int, bool]
    errors_from: str | None = None

    def of_order(self, order: int) -> list[Interaction]:
        """The terms of this many columns, the strongest first."""
        return [term for term in self.terms if len(term.changes) == order]

    def heading(self, order: int) -> str:
        among = "all" if self.complete[order] else "candidates only; a stronger one may exist"
        return f"strongest {_ORDER_NAMES[order]} (searched {among})"

    def reference_line(self, most: int = 12) -> str:
        shown = {str(label): _shown(value) for label, value in self.reference.items()}
        if len(set(shown.values())) == 1:
            return f"every column at {next(iter(shown.values()))}"
        first = [f"{label} = {value}" for label, value in list(shown.items())[:most]]
        return ", ".join(first) + f" and {len(shown) - most:,} more" * (len(shown) > most)

    def _records(self) -> Any:
        return {
            "labels": [term.labels for term in self.terms],
            "changes": [", ".join(term.describe()) for term in self.terms],
            "coefficient": [term.coefficient for term in self.terms],
            "stderr": np.array([term.stderr for term in self.terms], float),
        }

    def _caption(self) -> str:
        return "; ".join([*map(self.heading, self.complete), f"about {self.reference_line()}"])

    def __len__(self) -> int:
        return len(self.terms)

    def __getitem__(self, index: Any) -> Any:
        return self.terms[index]

    def __str__(self) -> str:
        lines = [f"reference: {self.reference_line()}"]
        lines += [f"standard errors from {self.errors_from}"] * bool(self.errors_from)
        for order in self.complete:
            terms = self.of_order(order)
            found = [f"{t.coefficient:+10.4g}{_error(t)}  {', '.join(t.describe())}" for t in terms]
            lines += [self.heading(order), *(found or ["      none"])]
        return "\n".join(lines)


def interactions(
    query: Query,
    count: int,
    order: int,
    reference: Mapping[Any, Any] | None,
    every_state: bool = False,
) -> Interactions:
    count, order = whole("n", count), whole("order", order, minimum=2)
    if order > _MAX_ORDER:
        raise InvalidValueError(f"order must be at most {_MAX_ORDER}, not {order}")
    model, units = query.model, query.model.units
    changes = changes_about(model, reference)
    monomials = expand(ToProducts().apply(model) if model.table_groups else model, changes, order)
    hubs = find_hubs(model, monomials, len(changes))
    search = Search(query, changes, monomials, hubs, every_state=every_state)

    def named(change: int) -> tuple[Label, tuple[Any, Any]]:
        unit = changes.unit[change]
        old, new = changes.reference[unit], changes.value[change]
        return units.label(unit), (_value(model, unit, old), _value(model, unit, new))

    terms, complete = [], {}
    for size in range(2, order + 1):
        sets, coefficients, complete[size] = search.strongest(size, count)
        for members, coefficient in zip(sets.tolist(), coefficients.tolist(), strict=True):
            terms.append(Interaction(dict(map(named, members)), coefficient))
    values = {units.label(i): _value(model, i, changes.reference[i]) for i in units.observed}
    return Interactions(tuple(terms), values, complete)


def as_differences(found: Interactions, units: Units) -> tuple[csr_array, Array]:
    """(signs, rows): the coefficients are signs @ the log weights of these rows of data."""
    columns, reference = units.take(units.observed), np.array([*found.reference.values()], float)
    rows, signs = [np.empty((0, len(columns)))], [np.empty(0)]
    for term in found:
        made = np.array(list(itertools.product((False, True), repeat=len(term.changes))))
        old, new = np.transpose(list(term.changes.values()))
        rows.append(np.tile(reference, (len(made), 1)))
        rows[-1][:, list(map(columns.index, term.labels))] = np.where(made, new, old)
        signs.append((-1.0) ** (~made).sum(axis=1))
    ends = np.cumsum([len(each) for each in signs])
    entries = np.concatenate(signs), np.arange(ends[-1]), ends
    return csr_array(entries, shape=(len(found), ends[-1])), np.vstack(rows)


def _value(model: Model, unit: int, value: float) -> Any:
    return float(value) if model.units.is_real[unit] else int(value)


def _error(term: Interaction) -> str:
    return "" if term.stderr is None else f" +/- {term.stderr:<6.2g}"


def _shown(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)
