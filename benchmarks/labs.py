"""Low-autocorrelation binary sequences: a glassy model of order four with known minima."""

import numpy as np

from pgmbm import Model, Unit
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import assemble
from pgmbm.ir.units import Group, Units


def labs(length: int) -> Model:
    """E = sum over k of C_k^2, where C_k = sum over i of s_i s_(i+k), with no wrap-around."""
    shift, i, j = np.indices((length,) * 3).reshape(3, -1)
    scopes = np.column_stack([i, i + shift, j, j + shift])
    scopes = scopes[(shift > 0) & (scopes.max(axis=1) < length)]
    return assemble(Units.uniform(Group("s"), Unit("spin"), length), [Factors.of(scopes, -1.0)])


def labs_energy(spins: np.ndarray) -> int:
    """The same from its definition, to check answers with."""
    return int((np.correlate(spins, spins, "full")[len(spins) :] ** 2).sum())
