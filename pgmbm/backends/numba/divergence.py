"""A whole step of contrastive divergence as one kernel.

Launched one by one, its five parts spend a third of a small model's step in Python.
"""

from typing import Any

from pgmbm.backends.numba import sums, sweeps
from pgmbm.backends.numba.threads import threaded

_write, _sweep, _harden = sweeps.write.body, sweeps.sweep.body, sweeps.harden.body
_contrast = sums.contrast.body


@threaded
def divergence(part: int, writing: Any, phases: Any, hardening: Any, contrasting: Any) -> None:
    """Each tuple holds the arguments of one kernel; `phases` holds those of the two sweeps."""
    values, cells, pick = writing[0], writing[1], writing[5]
    n_parts = len(contrasting[-1])
    for pack in range(part * len(values) // n_parts, (part + 1) * len(values) // n_parts):
        if pack * cells.shape[2] < len(pick):
            _write(pack, *writing)
        for phase in range(2):
            if phase:
                _harden(pack, *hardening)
            _sweep(pack, *phases[phase])
    _contrast(part, *contrasting)
