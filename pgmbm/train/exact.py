"""The exact gradient of the log-likelihood, and a check of the moments that it should match."""

import itertools
from collections import deque
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from pgmbm.infer import exact
from pgmbm.infer.missing import MaskedEngine
from pgmbm.infer.prediction import refuse_fractions_in_tables
from pgmbm.ir.adjacency import unit_scopes
from pgmbm.ir.arguments import Array
from pgmbm.ir.condition import ImpossibleEvidenceError
from pgmbm.ir.errors import BudgetError, InvalidValueError, warn
from pgmbm.ir.factors import row_keys
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import split
from pgmbm.ir.printer import format_scope
from pgmbm.ir.rows import chunks, columns_of, take
from pgmbm.ir.terms import Scope, product_scopes
from pgmbm.ir.units import Role, State
from pgmbm.train.history import MomentCheck
from pgmbm.train.objective import Batch, Gradient, Job, Objective

if TYPE_CHECKING:
    from pgmbm.train.options import Training

_FALSE_ALARM_RATE = 0.05
_ROUNDING = 1e-10
#: Above this order, the 2^order joint states of a product's units are not looked through.
_MAX_TABULATED_ORDER = 4


class _Phase(NamedTuple):
    """Weighted sums over a batch: of log Z, and of the expected statistics."""

    log_z: float
    moments: Array


@dataclass(eq=False, kw_only=True)
class ExactLikelihood(Objective):
    """log p(visible | input): log Z with a row clamped, less log Z with only its inputs clamped."""

    is_exact: ClassVar = True
    default_batch_size: ClassVar = "all"

    def conflict(self, options: "Training") -> str | None:
        if options.rewire:
            return "rewire would widen the model, so it cannot go with 'exact'"
        if options.parts:
            return "parts cannot go with method 'exact': each would repeat the whole sum for log Z"
        return "exact training has no noise: binarize the data first" if options.binarize else None

    def start(self, job: Job) -> None:
        super().start(job)
        refuse_fractions_in_tables(job.model, job.model.units.observed, job.rows)
        self._is_whole = job.batch_size == len(job.rows)
        self._is_complete = np.ones(len(job.rows), bool)
        if job.rows.dtype.kind == "f":
            self._is_complete = ~np.concatenate([np.isnan(c).any(axis=1) for c in chunks(job.rows)])
        try:
            self._plan_sums(job)
        except BudgetError as error:
            raise BudgetError(f'{error}. In fit, method="cd" is one that samples') from None
        #: Moments that are summed only once. Their last bits depend on the weights at that time.
        self._constant: Array | None = None
        self._last_gradients: deque[Array] = deque(maxlen=2)
        self._means = np.full(job.model.units.n_slots, np.nan)
        self._biased_slots = job.model.factors(1)[0][:, 0]

    def _plan_sums(self, job: Job) -> None:
        model, units, engine = job.model, job.model.units, job.runtime.engine
        repeats = 3 * max(1, job.n_steps)  # the more sums, the longer it pays to search for a plan
        n_free = job.batch_size if len(units.inputs) else 1
        self._free_engine = engine(model, units.inputs, n_free, repeats)
        self.backend = self._free_engine.backend
        if len(units.inputs):
            inputs = columns_of(job.rows, units.role[units.observed] == Role.INPUT)
            self._inputs = inputs[:] if self._is_whole else inputs
        complete, others = np.flatnonzero(self._is_complete), np.flatnonzero(~self._is_complete)
        if n_rows := min(job.batch_size, len(complete)):
            self._engine = engine(model, units.observed, n_rows, 1 if self._is_whole else repeats)
        if n_rows and self._is_whole:
            self._complete_rows = take(job.rows, complete)[:]
            self._varying = np.empty(0, int)
            if len(units.hidden):
                part, self._varying = _hidden_part(model)
                self._varying_engine = engine(part, units.observed, n_rows, repeats)
        if n_rows := min(job.batch_size, len(others)):
            self._masked = MaskedEngine(model, take(job.rows, others), job.runtime, n_rows, repeats)

    def gradient(self, parameters: Array, batch: Batch, k: int) -> Gradient:
        """Where Gaussian units have no distribution, it is NaN at a log-likelihood of -inf."""
        try:
            clamped, free = self._clamped(parameters, batch), self._free(parameters, batch)
        except ImpossibleEvidenceError:
            raise InvalidValueError(
                "a row of the data breaks a hard constraint; log_prob gives such rows -inf"
            ) from None
        except InvalidValueError:
            if not len(self.job.model.units.gaussians):
                raise
            return Gradient(np.full(len(parameters), np.nan), -np.inf)
        vector, biased = clamped.moments - free.moments, self._biased_slots
        self._means[biased] = clamped.moments[: len(biased)] / batch.weights.sum()
        if self._is_whole and self.job.options.optimizer == "momentum":
            self._last_gradients.append(vector.copy())
        return Gradient(vector, clamped.log_z - free.log_z)

    def _free(self, parameters: Array, batch: Batch) -> _Phase:
        if not len(self.job.model.units.inputs):
            return _solve(
                self._free_engine, parameters, np.empty((1, 0)), batch.weights.sum()[None]
            )
        inputs = self._inputs[:] if self._is_whole else self._inputs[batch.indices]
        return _solve(self._free_engine, parameters, inputs, batch.weights)

    def _clamped(self, parameters: Array, batch: Batch) -> _Phase:
        """Rows with missing values are summed apart, since each may cost as much as log Z."""
        is_complete, rows = self._is_complete[batch.indices], self.job.rows
        phase, weights = _Phase(0.0, np.zeros(len(parameters))), batch.weights[is_complete]
        if len(weights) and self._is_whole:
            phase = self._clamped_to_all(parameters, weights)
        elif len(weights):
            phase = _solve(self._engine, parameters, rows[batch.indices[is_complete]], weights)
        if is_complete.all():
            return phase
        indices, weights = batch.indices[~is_complete], batch.weights[~is_complete]
        log_z, moments = self._masked.moments(parameters, rows[indices], weights)
        return _Phase(phase.log_z + float(weights @ log_z), phase.moments + moments)

    def _clamped_to_all(self, parameters: Array, weights: Array) -> _Phase:
        """Over the same rows every time, only factors with a hidden unit change their moments."""
        rows, varying = self._complete_rows, self._varying
        if self._constant is None:
            self._constant = _solve(self._engine, parameters, rows, weights).moments
            self._constant[varying] = 0
        moments = self._constant.copy()
        log_z = float(np.where(moments != 0, parameters, 0) @ moments)
        log_z += self.job.model.offset * weights.sum()
        if not len(self.job.model.units.hidden):
            return _Phase(log_z, moments)
        rest, moments[varying] = _solve(self._varying_engine, parameters[varying], rows, weights)
        return _Phase(log_z + rest, moments)

    def clamped_means(self) -> Array:
        """NaN for a slot that has no bias."""
        return self._means

    def state(self) -> dict[str, Array]:
        return {} if self._constant is None else {"constant": self._constant}

    def restore(self, state: dict[str, Array]) -> None:
        model = self.job.model
        size = model.n_parameters + len(model.units.gaussians)
        if "constant" in state and len(state["constant"]) == size:  # unless it has been pruned
            self._constant = state["constant"]

    def check_moments(self, parameters: Array, weights: Array, fixed: Array) -> MomentCheck:
        count, size = len(weights), self.job.batch_size
        clamped, free = np.zeros((2, len(parameters)))
        for indices in np.split(np.arange(count), range(size, count, size)):
            batch = Batch(indices, weights[indices] / count)
            clamped += self._clamped(parameters, batch).moments
            free += self._free(parameters, batch).moments
        effective_rows = weights.sum() ** 2 / (weights**2).sum()
        check = _compare(self.job.model, clamped, free, effective_rows, fixed)
        last = np.delete([*self._last_gradients, clamped - free], fixed, axis=1)
        if not check.met and len(last) == 3 and ((last[1:] * last[:-1]).sum(axis=1) < 0).all():
            warn(
                "the moments are not met, and each step overshoots the last: "
                "lower learning_rate, or use optimizer='lbfgs'"
            )
        return check


def _solve(engine: exact.Engine, parameters: Array, rows: Array, weights: Array) -> _Phase:
    log_z, moments = exact.moments(engine, parameters, rows, weights)
    return _Phase(float(weights @ log_z), moments)


def _hidden_part(model: Model) -> tuple[Model, Array]:
    """The model of only the factors that hold a hidden unit, and its parameters' positions."""
    is_hidden = model.units.role == Role.HIDDEN
    is_kept = np.ones(model.n_parameters + len(model.units.gaussians), bool)
    groups = []
    for group, scope, mask in zip(
        model.factor_groups, unit_scopes(model), split(model, is_kept)[0], strict=True
    ):
        holds_hidden = is_hidden[scope].any(axis=1)
        mask[~holds_hidden] = False
        groups.append(group.take(holds_hidden))
    products = {group.order: group for group in groups[: len(model.products)] if len(group)}
    tables = tuple(filter(len, groups[len(model.products) :]))
    return Model(model.units, 0.0, products, tables), np.flatnonzero(is_kept)


def _compare(model: Model, clamped: Array, free: Array, n_rows: float, fixed: Array) -> MomentCheck:
    """Judge the moments from `n_rows` rows. `fixed` lists the parameters that were not trained."""
    gaps = _gaps_in_errors(model, clamped, free, n_rows)
    is_trained = np.ones(len(gaps), bool)
    is_trained[fixed] = False
    allowed = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / 2 / max(1, len(gaps)))
    wide = np.flatnonzero(gaps > allowed)
    wide = wide[np.argsort(-gaps[wide], kind="stable")]
    unbounded = _scopes(model, _unbounded(model, np.where(is_trained, clamped, np.nan)))
    if unbounded:
        named = "; ".join(map(format_scope, unbounded[:5])) + "; ..." * (len(unbounded) > 5)
        warn(
            f"the best weight is infinite for {len(unbounded)} of the terms ({named}), as a state "
            f"of their units never occurs in the data; weight_decay and epochs decide those weights"
        )
    return MomentCheck(
        largest_gap=float(gaps[is_trained].max(initial=0)),
        allowed_gap=allowed,
        unmet=_scopes(model, wide[is_trained[wide]]),
        unmet_frozen=_scopes(model, wide[~is_trained[wide]]),
        unbounded=unbounded,
    )


def _gaps_in_errors(model: Model, clamped: Array, free: Array, n_rows: float) -> Array:
    """|clamped - free|, over the standard error that the moment would have in `n_rows` rows.

    A statistic's mean square is exact for indicators and for spins. For other mixtures of types
    it is taken as a bound, or from its factors, so the error is an approximation there.
    """
    units = model.units
    assert model.notes.base_rates is not None
    mean, variance = model.notes.base_rates.T
    may_be_negative = (units.is_spin | units.is_real)[units.slot_unit]
    real_square = mean**2 + variance
    real_square[units.first_slot[units.gaussians]] = split(model, clamped)[1]
    slot_square = np.where(units.is_real[units.slot_unit], real_square, 1)

    middle = (clamped + free) / 2
    mean_square = middle.copy()  # an indicator is its own square
    parts, squares = split(model, mean_square)
    scale = np.ones(len(middle))  # of one row's statistic
    scales, square_scales = split(model, scale)
    for group, part, size in zip(model.products.values(), parts, scales, strict=False):
        is_signed = may_be_negative[group.index].any(axis=1)
        part[is_signed] = size[is_signed] = slot_square[group.index[is_signed]].prod(axis=1)
    gaussian_mean = np.nan_to_num(mean[units.first_slot[units.gaussians]])
    square_scales[:] = squares**2
    squares[:] = 3 * squares**2 - 2 * gaussian_mean**4
    spread = np.maximum(mean_square - middle**2, 0) + scale / n_rows  # one row's worth, at least
    return np.abs(clamped - free) / np.sqrt(np.maximum(spread / n_rows, np.finfo(float).tiny))


def _unbounded(model: Model, moments: Array) -> Array:
    """The parameters, over visible discrete units, that can rule out a state unseen in the data.

    `moments` is NaN for a parameter that was not trained.
    """
    units = model.units
    is_plain = (units.role == Role.VISIBLE) & ~units.is_real
    found = np.zeros(len(moments), bool)
    masks, parts = split(model, found)[0], split(model, moments)[0]
    by_order = dict(zip(model.products, parts, strict=False))
    for group, mask in zip(model.products.values(), masks, strict=False):
        rows = np.flatnonzero(is_plain[units.slot_unit[group.index]].all(axis=1))
        index, moment = group.index[rows], by_order[group.order][rows]
        is_spin = units.is_spin[units.slot_unit[index]]
        mask[rows] = (moment > 1 - _ROUNDING) | (moment < _ROUNDING - is_spin.any(axis=1))
        if len(rows) and group.order <= _MAX_TABULATED_ORDER:
            frequencies = _joint_frequencies(model, by_order, index, is_spin)
            mask[rows] |= (frequencies < _ROUNDING).any(axis=1)
    tables = slice(len(model.products), None)
    for group, mask, part in zip(model.table_groups, masks[tables], parts[tables], strict=True):
        mask[:] = ((part < _ROUNDING).T & is_plain[group.index].all(axis=1)).T
    return np.flatnonzero(found)


def _joint_frequencies(
    model: Model, moments: dict[int, Array], index: Array, is_spin: Array
) -> Array:
    """(products, 2^order): how often the slots of each product take each joint state.

    A state's indicator is a sum of products of those slots. Its entry is NaN if one of them is not
    trained, because then no change of weights lowers that state alone.
    """
    count, order = index.shape
    table = np.ones((*[2] * order, count))
    for subset in itertools.islice(itertools.product((0, 1), repeat=order), 1, None):
        table[subset] = _look_up(model, moments, index[:, np.flatnonzero(subset)])
    for axis, spin in enumerate(is_spin.T):
        without, having = np.moveaxis(table, axis, 0)
        on = np.where(spin, (without + having) / 2, having)
        table = np.stack([without - on, on], axis)
    return table.reshape(-1, count).T


def _look_up(model: Model, moments: dict[int, Array], index: Array) -> Array:
    """The moments of these products, or NaN where the model has none."""
    order = index.shape[1]
    if order not in moments:
        return np.full(len(index), np.nan)
    known, wanted = row_keys(model.products[order].index, index)
    place = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    return np.where(known[place] == wanted, moments[order][place], np.nan)


def _scopes(model: Model, positions: Array) -> tuple[Scope, ...]:
    """The keys that `Program.moments` has for these parameters, without spelling out the rest."""
    units, first = model.units, 0
    found: dict[int, Scope] = {}
    for group in model.factor_groups:
        inside = positions[(first <= positions) & (positions < first + group.weights.size)]
        rows, *states = np.unravel_index(inside - first, group.weights.shape)
        if states:
            scopes: list[Scope] = [
                tuple(State(units.label(i), int(s)) for i, s in zip(row, state, strict=True))
                for row, state in zip(group.index[rows], np.transpose(states), strict=True)
            ]
        else:
            scopes = product_scopes(units, group.index[rows])
        found.update(zip(inside.tolist(), scopes, strict=True))
        first += group.weights.size
    for position in positions[positions >= first].tolist():
        found[position] = (units.label(units.gaussians[position - first]),) * 2
    return tuple(found[position] for position in positions.tolist())
