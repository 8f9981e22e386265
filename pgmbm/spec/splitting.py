"""Which rows of the training data are held out."""

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.spec.data_schema import CrossValidation, Validation


def in_fold(plan: CrossValidation, n_rows: int) -> Array:
    """Files are often sorted, so deal at random."""
    if n_rows < plan.folds:
        raise InvalidValueError(f"{n_rows} rows cannot make {plan.folds} folds")
    return np.random.default_rng(plan.seed).permutation(n_rows) % plan.folds == plan.fold


def in_share(plan: Validation, n_rows: int, groups: Array | None) -> Array:
    """Whole groups, blocks or rows, drawn until they come nearest to the share; never all."""
    what = "rows"
    if groups is not None:
        groups, what = np.unique(groups, return_inverse=True)[1], f"groups in {plan.group!r}"
    elif plan.blocks is not None:
        groups = np.arange(n_rows) * min(plan.blocks, n_rows) // n_rows
    else:
        groups = np.arange(n_rows)
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        raise InvalidValueError(f"holding some out needs two or more {what}, not {len(sizes)}")
    order = np.random.default_rng(plan.seed).permutation(len(sizes))
    # A group that is most of the data would leave little to train on, so it is drawn last.
    order = order[np.argsort(sizes[order] > max(plan.share, 0.5) * n_rows, kind="stable")]
    wanted = min(plan.share * n_rows, plan.max_rows or n_rows)
    count = 1 + np.abs(sizes[order].cumsum()[:-1] - wanted).argmin()
    return np.isin(groups, order[:count])
