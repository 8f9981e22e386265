"""Chains as plain arrays, for checkpoints and for carrying chains over to other factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmbm.backends.interface import Kernels
from pgmbm.ir.arguments import Array


def snapshot(kernels: Kernels[Any], chains: Any, *, with_values: bool) -> dict[str, Array]:
    saved = {f"{kernels.name}_streams": kernels.streams(chains)}
    if with_values:
        saved |= {"rows": kernels.dump(chains), "mirror": kernels.plan.layout.indicator}
    return saved


def restore(kernels: Kernels[Any], chains: Any, saved: Mapping[str, Array]) -> None:
    """The units must be the same. Streams that come from another backend are left as they are."""
    layout, rows = kernels.plan.layout, saved.get("rows")
    if rows is not None and not np.array_equal(saved["mirror"], layout.indicator):
        in_tables = np.flatnonzero(layout.indicator)
        high = rows[:, layout.units.first_slot[in_tables]]
        high = np.where(layout.units.is_spin[in_tables], (high + 1) / 2, high)
        indicators = np.stack([1 - high, high], axis=2).reshape(len(rows), -1)
        rows = np.hstack([rows[:, : layout.ones + 1], indicators])
    kernels.load(chains, rows, saved.get(f"{kernels.name}_streams"))
