"""Stopping a run that has diverged, before its weights can be kept."""

import numpy as np

from pgmbm.ir.errors import DivergenceError, InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.ir.parameters import with_parameters
from pgmbm.ir.verify import check_normalisable
from pgmbm.train.coordinates import Coordinates


class Guard:
    def __init__(self, model: Model, coordinates: Coordinates) -> None:
        self._model, self._coordinates = model, coordinates
        # Discrete statistics are bounded, so their weights can only drift. Gaussian ones feed back.
        self._limit, self._is_scaled = 1e15, True
        if coordinates.n_gaussians:
            assert model.notes.base_rates is not None
            mean, variance = np.nan_to_num(model.notes.base_rates.T)
            largest = float(np.abs(coordinates.values).max())
            scales = (10, largest, (abs(mean) + variance**0.5).max())
            self._limit = 100 * max(scales)
            real = model.units.first_slot[model.units.is_real]
            # Hidden units have no rates, and NaN is past no bound.
            self._is_scaled = not (abs(model.notes.base_rates[real] - (0, 1)) > 0.5).any()

    def check_size(self, epoch: int, step: int, rate: float) -> None:
        values = self._coordinates.values
        if not len(values):  # pruning may leave nothing
            return
        largest = float(np.maximum(values.max(), -values.min()))
        if not largest < self._limit:
            raise self._error(epoch, step, rate, f"a parameter reached {largest:.3g}")
        if self._coordinates.n_gaussians and np.abs(values[self._model.n_parameters :]).max() > 40:
            raise self._error(epoch, step, rate, "a sigma left the range of float32")

    def check_model(self, epoch: int, step: int, rate: float) -> None:
        self.check_size(epoch, step, rate)
        if self._coordinates.n_gaussians:
            coordinates = self._coordinates
            parameters = coordinates.arrays.get(coordinates.parameters(coordinates.values))
            try:
                check_normalisable(with_parameters(self._model, parameters))
            except InvalidValueError:
                cause = "couplings between Gaussian units grew until Z was not finite"
                raise self._error(epoch, step, rate, cause) from None

    def _error(self, epoch: int, step: int, rate: float, cause: str) -> DivergenceError:
        remedy = "" if self._is_scaled else ", and set standardize"
        return DivergenceError(
            f"training diverged by step {step} (epoch {epoch}): {cause}. "
            f"Lower learning_rate (now {rate:g}){remedy}. The model is as it was before."
        )
