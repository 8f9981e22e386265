"""The four two-layer machines of Mocanu et al. 2016, with groups "v" and "h"; and stacks."""

import dataclasses
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array, Seed, whole
from pgmbm.ir.errors import InvalidValueError, one_of
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, assemble, require_model
from pgmbm.ir.moments import column_deviations
from pgmbm.ir.units import Group, Unit, Units
from pgmbm.passes import XBM, Dense, Stack
from pgmbm.tables.encoding.rows import named_after


def rbm(
    n_visible: int, n_hidden: int, *, data: Any = None, rng: Seed = None, **options: Any
) -> Model:
    """Binary visible and hidden units, fully joined.

    Parameters
    ----------
    n_visible, n_hidden : int
        The sizes of the groups "v" and "h".
    data : array or data frame of shape (rows, n_visible), optional
        Training rows, for `passes.Dense` to read. The model remembers a frame's column names.
    rng : int or numpy.random.Generator, optional
        For the first weights.
    **options
        Those of `passes.Dense`.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.rbm(6, 4, rng=0)
    <Model: 10 units, 24 weights>
    """
    return _machine(_visible("binary", n_visible), n_hidden, Dense, options, data, rng)


def xbm(
    n_visible: int, n_hidden: int, *, data: Any = None, rng: Seed = None, **options: Any
) -> Model:
    """Binary units on a scale-free, small-world graph.

    Parameters
    ----------
    n_visible, n_hidden : int
        The sizes of the groups "v" and "h".
    data : array or data frame of shape (rows, n_visible), optional
        Training rows, for `passes.XBM` to read. The model remembers a frame's column names.
    rng : int or numpy.random.Generator, optional
        For the graph and the first weights.
    **options
        Those of `passes.XBM`.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.xbm(100, 100, rng=0).n_weights < 100 * 100 / 4
    True
    """
    return _machine(_visible("binary", n_visible), n_hidden, XBM, options, data, rng)


def grbm(
    n_visible: int,
    n_hidden: int,
    *,
    sigma: Any = 1.0,
    data: Any = None,
    rng: Seed = None,
    **options: Any,
) -> Model:
    """An `rbm` with Gaussian visible units.

    Parameters
    ----------
    n_visible, n_hidden : int
        The sizes of the groups "v" and "h".
    sigma : float, array of shape (n_visible,) or "data"
        The visible units' deviations. "data" takes each column's.
    data : array or data frame of shape (rows, n_visible), optional
        Training rows, for `passes.Dense` to read. The model remembers a frame's column names.
    rng : int or numpy.random.Generator, optional
        For the first weights.
    **options
        Those of `passes.Dense`.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.grbm(2, 3, sigma=[0.5, 2], rng=0).units["v[1]"].sigma
    2.0
    """
    return _machine(_gaussians(n_visible, sigma, data), n_hidden, Dense, options, data, rng)


def gxbm(
    n_visible: int,
    n_hidden: int,
    *,
    sigma: Any = 1.0,
    data: Any = None,
    rng: Seed = None,
    **options: Any,
) -> Model:
    """An `xbm` with Gaussian visible units.

    Parameters
    ----------
    n_visible, n_hidden : int
        The sizes of the groups "v" and "h".
    sigma : float, array of shape (n_visible,) or "data"
        The visible units' deviations. "data" takes each column's.
    data : array or data frame of shape (rows, n_visible), optional
        Training rows, for `passes.XBM` to read. The model remembers a frame's column names.
    rng : int or numpy.random.Generator, optional
        For the graph and the first weights.
    **options
        Those of `passes.XBM`.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.gxbm(20, 20, rng=0).units["v[0]"].type
    'gaussian'
    """
    return _machine(_gaussians(n_visible, sigma, data), n_hidden, XBM, options, data, rng)


def stack(lower: Model, upper: Model, *higher: Model, share: float = 0.5) -> Model:
    """One deep machine from machines that were each trained on the hidden units of the last.

    Parameters
    ----------
    lower, upper, *higher : Model
        From the data upward. The new hidden layers are the groups "h2", "h3", ...
    share : float
        That of `passes.Stack`.

    Examples
    --------
    >>> import pgmbm
    >>> pgmbm.stack(pgmbm.rbm(6, 4, rng=0), pgmbm.rbm(4, 2, rng=1))
    <Model: 12 units, 32 weights>
    """
    for machine in (lower, upper, *higher):
        require_model("stack", machine)
    for machine in (upper, *higher):
        lower = Stack(machine, share=share).apply(lower)
    return lower


def _machine(
    visible: Units,
    n_hidden: int,
    topology: type[Dense | XBM],
    options: dict[str, Any],
    data: Any,
    rng: Seed,
) -> Model:
    valid = [field.name for field in dataclasses.fields(topology) if field.name != "between"]
    for name in options:
        one_of("option", name, valid)
    hidden = Units.uniform(Group("h"), Unit(role="hidden"), whole("n_hidden", n_hidden))
    units = Units.concatenate([visible, hidden])
    biases = Factors.of(np.arange(len(units))[:, None], 0.0)
    model = named_after(assemble(units, [biases]), data)
    return topology(("v", "h"), **options).apply(model, data=data, rng=rng)


def _visible(unit_type: str, size: int) -> Units:
    return Units.uniform(Group("v"), Unit(unit_type), whole("n_visible", size))


def _gaussians(size: int, sigma: Any, data: Any) -> Units:
    units = _visible("gaussian", size)
    if isinstance(sigma, str) and sigma == "data":
        return units.with_columns(sigma=_sigma_from_data(units, data))
    try:
        return units.with_columns(sigma=np.broadcast_to(np.asarray(sigma, float), size).copy())
    except (TypeError, ValueError):
        raise InvalidValueError(
            f'sigma must be a number, {size} numbers or "data", not {sigma!r}'
        ) from None


def _sigma_from_data(columns: Units, data: Any) -> Array:
    """Each column's standard deviation. A constant one keeps 1: a tiny sigma makes fit diverge."""
    if data is None:
        raise InvalidValueError('sigma="data" needs data')
    deviations = column_deviations(columns, data)
    return np.where(deviations > 0, deviations, 1.0)
