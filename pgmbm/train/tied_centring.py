"""The centred gradient for weights that are linear in their symbols, as a convolution's are."""

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from pgmbm.ir.arguments import Array
from pgmbm.ir.model import Model
from pgmbm.ir.ties import tied_positions
from pgmbm.train.parameter_map import Centring, ParameterMap


class TiedCentring(Centring):
    """A symbol's step is dealt out to its weights. A tied bias makes up their mean difference."""

    def __init__(self, model: Model, parameter_map: ParameterMap) -> None:
        arrays, tying, tied = parameter_map.arrays, parameter_map.tying, tied_positions(model)
        assert tying is not None
        assert tying.slopes is not None
        super().__init__(model, parameter_map, tied)
        n_biases, n_symbols = len(model.factors(1)[0]), tying.slopes.shape[1]
        slopes = vstack([tying.slopes, csr_array((n_symbols, n_symbols))], "csr")
        squares = slopes**2
        in_biases, in_weights = squares[:n_biases].sum(axis=0), squares[n_biases:].sum(axis=0)
        # A symbol that stands in both cannot make up for itself, and is left as it is.
        shares = (in_weights == 0) / np.where(in_biases > 0, in_biases, 1)
        self._of_biases = arrays.sparse(csr_array(slopes @ diags_array(shares)))
        self._of_weights = arrays.sparse(csr_array(slopes @ diags_array(1.0 * (in_biases == 0))))
        self._tied, self._symbols = arrays.put(tied), slice(-n_symbols, None)

    def gradient(self, gradient: Array) -> None:
        gradient += self._of_biases @ gradient[self._symbols]
        super().gradient(gradient)
        gradient[self._symbols] += self._of_weights.T @ gradient
        gradient[self._tied] = 0

    def step(self, step: Array) -> None:
        step += self._of_weights @ step[self._symbols]
        super().step(step)
        step[self._symbols] += self._of_biases.T @ step
        step[self._tied] = 0
