"""Removing products, by a mask or by the size of their weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, Seed, positive, share, whole
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model, assemble, require_numeric
from pgmbm.ir.units import Role
from pgmbm.passes.base import Pass


@dataclass(frozen=True, kw_only=True)
class Prune(Pass):
    """Remove products by a mask, or remove the weakest. Give one of the first four options.

    A product's size is |weight|, times the sigma of any Gaussian unit. Biases, tables and frozen
    products are never removed for their size.

    Parameters
    ----------
    keep : array_like of bool, optional
        Of shape (n,) over `model.factors(order)`, or a dense or sparse (visible, hidden) matrix.
    threshold : float, optional
        Remove the products of a size below this.
    fraction : float, optional
        Remove this fraction of the removable products, the smallest first.
    n_weights : int, optional
        Remove the smallest until the model has this many weights.
    order : int, optional
        Prune only products of this order. By default 2 for `keep`, and else every order from 2.

    Examples
    --------
    >>> from pgmbm import Model, passes
    >>> passes.Prune(threshold=0.5).apply(Model.from_terms({(0, 1): 0.1, (1, 2): -2.0})).terms()
    {(1, 2): -2.0}
    """

    keep: Any = None
    threshold: float | None = None
    fraction: float | None = None
    n_weights: int | None = None
    order: int | None = None

    def __post_init__(self) -> None:
        options = ("keep", "threshold", "fraction", "n_weights")
        given = [name for name in options if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidValueError(
                f"prune takes exactly one of {', '.join(options)}; "
                f"it was given {' and '.join(given) or 'none'}"
            )
        if self.threshold is not None:
            positive("threshold", self.threshold, or_zero=True)
        if self.fraction is not None:
            share("fraction", self.fraction, or_zero=True)
        if self.n_weights is not None:
            whole("n_weights", self.n_weights, minimum=0)
        if self.order is not None:
            whole("order", self.order, minimum=2 if self.keep is None else 1)
        if self.keep is not None:
            _as_mask(self.keep)

    def apply(self, model: Model, *, data: Any = None, rng: Seed = None) -> Model:
        masks = self._by_magnitude(model) if self.keep is None else self._by_mask(model)
        products = [g.take(masks.get(order, slice(None))) for order, g in model.products.items()]
        return assemble(model.units, products, model.table_groups, model.offset, model.notes)

    def _by_mask(self, model: Model) -> dict[int, Array]:
        mask, order = _as_mask(self.keep), self.order or 2
        if mask.ndim == 2 and order == 2:
            return {2: _pairs_under(model, mask)}
        count = len(model.factors(order)[0])
        if mask.shape != (count,):
            raise InvalidValueError(
                f"keep has shape {mask.shape}, but the model has {count} factors of order {order}"
            )
        return {order: mask}

    def _by_magnitude(self, model: Model) -> dict[int, Array]:
        require_numeric(model)
        groups = [g for m, g in model.products.items() if m > 1 and self.order in (None, m)]
        sigma = model.units.sigma[model.units.slot_unit]
        parts = [
            np.where(g.frozen, np.inf, np.abs(g.weights) * sigma[g.index].prod(axis=1))
            for g in groups
        ]
        sizes = np.concatenate([np.empty(0), *parts])
        if self.threshold is not None:
            keep = sizes >= self.threshold
        else:
            keep = ~_weakest(sizes, self._n_removed(model, int(np.isfinite(sizes).sum())))
        masks = np.split(keep, np.cumsum([len(g) for g in groups], dtype=int))
        return {g.order: mask for g, mask in zip(groups, masks[:-1], strict=True)}

    def _n_removed(self, model: Model, removable: int) -> int:
        if self.fraction is not None:
            return round(self.fraction * removable)
        count = max(0, model.n_weights - (self.n_weights or 0))
        if count > removable:
            raise InvalidValueError(
                f"cannot prune to {self.n_weights:,} weights: {model.n_weights - removable:,} are "
                f"frozen, in tables or of another order"
            )
        return count


def _weakest(sizes: Array, count: int) -> Array:
    """A mask of the `count` smallest, in linear time. Of equals, the first are taken."""
    if count == 0:
        return np.zeros(len(sizes), bool)
    limit = np.partition(sizes, count - 1)[count - 1]
    mask = sizes < limit
    mask[np.flatnonzero(sizes == limit)[: count - np.count_nonzero(mask)]] = True
    return mask


def _as_mask(keep: Any) -> Any:
    """An array, or a CSR array for a sparse matrix."""
    if hasattr(keep, "tocsr") and keep.ndim == 2:
        from scipy.sparse import csr_array

        mask = csr_array(keep, copy=True)
        mask.sum_duplicates()
        values = mask.data
    else:
        try:
            mask = values = np.asarray(keep.toarray() if hasattr(keep, "toarray") else keep)
        except ValueError:
            raise InvalidValueError("the rows of keep must have one length") from None
    if values.dtype.kind not in "biuf" or not ((values == 0) | (values == 1)).all():
        raise InvalidValueError("keep must hold only true and false, or 1 and 0")
    return mask.astype(bool, copy=False)


def _pairs_under(model: Model, matrix: Any) -> Array:
    """Which pairs a visible x hidden matrix keeps. It keeps all that it does not cover."""
    units = model.units
    visible = np.flatnonzero(units.role == Role.VISIBLE)
    if matrix.shape != (len(visible), len(units.hidden)):
        raise InvalidValueError(
            f"keep has shape {matrix.shape}, but the model has {len(visible)} visible "
            f"and {len(units.hidden)} hidden units"
        )
    pairs = units.owners(model.factors(2)[0])
    keep, place = np.ones(len(pairs), bool), np.zeros(len(units), np.int64)
    place[visible], place[units.hidden] = map(np.arange, matrix.shape)
    for first, second in (pairs.T, pairs.T[::-1]):
        covered = (units.role[first] == Role.VISIBLE) & (units.role[second] == Role.HIDDEN)
        if covered.any():
            keep[covered] = matrix[place[first[covered]], place[second[covered]]]
    return keep
