"""The fields of a run of rows: the only part of a sweep that knows the graph."""

from typing import Any

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import cast, filled, load, store
from pgmbm.backends.numba.lookup import look_up, shade
from pgmbm.backends.numba.sites import ONE, THREE, TWO, product_at, unsigned


@kernel(inline=True)
def fill_fields(
    rows: Any, wiring: Any, weights: Any, memory: Any, packs: Any, shaded: int, updates: bool
) -> None:
    """memory.fields[pack, n] = the field of rows[n], for the packs of one team.

    `shaded` has a bit for each of them that is set if its shadow can stand for its rows. `updates`
    says whether the caller goes on to write the rows.
    """
    starts, pairs, higher = wiring
    if shaded:
        look_up(rows, wiring, weights, memory.shadows, memory, packs, updates)
    for pack in range(*packs):
        x, fields, outside = memory.values[pack], memory.fields[pack], memory.outside[pack]
        for number in range(unsigned(0 if shaded >> (pack - packs[0]) & 1 else len(rows))):
            row = rows[number]
            found = cast(load(outside, row) if len(outside) else filled(x, 0), weights.dtype)
            at, end = unsigned(starts[TWO * row]), starts[TWO * row + TWO]
            while at < end:
                found += cast(load(x, pairs[at]), weights.dtype) * weights[pairs[at + ONE]]
                at += TWO
            store(fields, number, found)
        for number in range(unsigned(len(rows) if len(higher) else 0)):
            row, found = rows[number], load(fields, number)
            at, end = unsigned(starts[TWO * row + ONE]), starts[TWO * row + THREE]
            while at < end:
                weight = weights[higher[at]]
                product, at = product_at(x, higher, at)
                found += cast(product, weights.dtype) * weight
            store(fields, number, found)


@kernel(inline=True)
def begin(team: int, memory: Any, runs: Any) -> Any:
    """The team's first and stop packs, and a bit for each whose shadow is fit to read."""
    first = team * memory.team_size
    packs = first, min(first + memory.team_size, len(memory.values))
    shaded = 2 ** (packs[1] - first) - 1 if memory.team_size == 2 else 0
    for pack in range(*packs):
        shaded = reshade(runs.read_first, memory, pack, packs, shaded)
    return packs, shaded


@kernel(inline=True)
def reshade(rows: Any, memory: Any, pack: int, packs: Any, shaded: int) -> int:
    bit = 1 << pack - packs[0]
    if shaded & bit and not shade(memory.values[pack], rows, memory.shadows, pack):
        return shaded - bit
    return shaded


@kernel(inline=True)
def run_at(runs: Any, number: int) -> Any:
    begin, end = runs.bounds[number], runs.bounds[number + 1]
    return runs.sites[begin[0] : end[0]], runs.rows[begin[1] : end[1]]
