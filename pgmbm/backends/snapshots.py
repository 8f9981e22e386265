"""Chains as plain arrays, for checkpoints and for carrying chains over to other factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmbm.backends.interface import Kernels
from pgmbm.ir.arguments import Array
from pgmbm.ir.unit_types import Kind

_WORD = 2**64


def snapshot(kernels: Kernels[Any], chains: Any) -> dict[str, Array]:
    layout = kernels.plan.layout
    if kernels.name == "numba":
        rows, streams = chains.unpack(chains.values), chains.streams["lanes"][:, :4].copy()
    else:
        state = chains.rng.bit_generator.state
        words = [*divmod(state["state"]["state"], _WORD), *divmod(state["state"]["inc"], _WORD)]
        rows = chains.values.T.copy()
        streams = np.array([*words, state["has_uint32"], state["uinteger"]], np.uint64)
    return {"rows": rows, "mirror": layout.mirror, "streams": streams}


def restore(kernels: Kernels[Any], chains: Any, saved: Mapping[str, Array]) -> None:
    """The units must be the same. Streams that come from another backend are left as they are."""
    layout, rows, streams = kernels.plan.layout, saved["rows"], saved["streams"]
    if not np.array_equal(saved["mirror"], layout.mirror):
        mirrored = np.flatnonzero(layout.mirror)
        high = rows[:, layout.units.first_slot[mirrored]]
        high = np.where(layout.units.kind[mirrored] == Kind.SPIN, (high + 1) / 2, high)
        indicators = np.stack([1 - high, high], axis=2).reshape(len(rows), -1)
        rows = np.hstack([rows[:, : layout.ones + 1], indicators])
    if kernels.name == "numba":
        for pack in range(chains.n_packs):
            some = rows[pack * chains.width : (pack + 1) * chains.width]
            chains.cells[pack, :, : len(some)] = some.T
        if streams.ndim > 1:
            chains.streams["lanes"][:, :4] = streams
        return
    chains.values[:] = rows.T
    if streams.ndim == 1:
        high, low, step_high, step_low, has_spare, spare = streams.tolist()
        chains.rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": high * _WORD + low, "inc": step_high * _WORD + step_low},
            "has_uint32": has_spare,
            "uinteger": spare,
        }
