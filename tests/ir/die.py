"""The unit type that docs/architecture.md adds."""

import numpy as np

from pgmbm.ir.unit_types import Categorical


class Die(Categorical):
    name, code = "die", 200

    def refusal(self, value, n_states):
        return f"this die has {n_states} faces"

    def draw_about(self, mean, precision, rng):
        noise = rng.gumbel(size=mean.shape).astype(mean.dtype)
        return self.mode(np.log(mean) + noise, precision)
