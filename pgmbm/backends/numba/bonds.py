"""Fields, scores and gradients of `lower.bonds`, whose weights are picked by state.

Beside its one-hot rows, a pack keeps each categorical unit's state as a number. A panel's weights
for one partner fill a register or two, and one permutation picks from them for 16 chains (8, with
AVX2). Other processors load them lane by lane. A partner that is at its means is multiplied out.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.lanes import (
    REGISTER,
    Lanes,
    absolute,
    cast,
    filled,
    joined,
    lanes_at,
    load,
    permuted,
    store,
    total,
)
from pgmbm.backends.numba.sites import CATEGORICAL, ONE, THREE, site_at, unsigned
from pgmbm.backends.numba.threads import threaded
from pgmbm.ir.arguments import Array
from pgmbm.lower.bonds import NO_WEIGHT, Bonds

#: What a pack's rows for a unit hold. Bonds with an IGNORED unit count for nothing.
IGNORED, ONE_HOT, MEANS = range(3)
#: The most weights that are picked from in registers. As many spare ones follow the last panel.
MOST_IN_REGISTERS = 32
_WORD = ir.IntType(32)


class ByState(NamedTuple):
    bonds: Bonds
    #: The weights, as `spread` leaves them.
    panels: Array
    #: (packs, units): a vector of states, and the form of the rows that they were read from.
    numbers: Array
    forms: Array


@threaded
def spread(item: int, units: Any, bonds: Any, weights: Any, panels: Any) -> None:
    unit = units[item]
    for cell in range(bonds.panels[unit], bonds.panels[unit + 1]):
        parameter = bonds.parameter[cell]
        panels[cell] = 0 if parameter == NO_WEIGHT else weights[unsigned(parameter)]


@kernel(inline=True)
def _number(by_state: Any, unit: Any, x: Any, pack: int) -> None:
    first = by_state.bonds.first_row[unit]
    number = mass = stray = filled(x, 0)
    for state in range(by_state.bonds.width[unit]):
        value = load(x, first + state)
        number += value * state
        mass += value
        stray += absolute(value * value - value)
    store(by_state.numbers[pack], unit, number)
    by_state.forms[pack, unit] = ONE_HOT if total(stray + absolute(mass - 1)) == 0 else MEANS


@kernel(inline=True)
def number_all(by_state: Any, x: Any, pack: int) -> None:
    if by_state is None:
        return
    starts = by_state.bonds.starts
    for unit in range(unsigned(len(starts) - 1)):
        if starts[unit] < starts[unit + ONE]:
            _number(by_state, unit, x, pack)


@kernel(inline=True)
def renumber(by_state: Any, sites: Any, x: Any, pack: int) -> None:
    """After a run's rows have changed."""
    if by_state is None:
        return
    for site in range(_count_categorical(sites)):
        _number(by_state, by_state.bonds.owner[site_at(sites, site)[1]], x, pack)


@kernel(inline=True)
def ignore(by_state: Any, sites: Any, pack: int) -> None:
    """Until they are renumbered."""
    if by_state is None:
        return
    for site in range(_count_categorical(sites)):
        by_state.forms[pack, by_state.bonds.owner[site_at(sites, site)[1]]] = IGNORED


@kernel(inline=True)
def _count_categorical(sites: Any) -> int:
    return len(sites) // 3 if sites[0] == CATEGORICAL else 0


@kernel(inline=True)
def add_fields(by_state: Any, sites: Any, x: Any, fields: Any, pack: int) -> None:
    """To those of a run."""
    if by_state is None:
        return
    for site in range(unsigned(_count_categorical(sites))):
        _, row, width = site_at(sites, site)
        unit, first = unsigned(by_state.bonds.owner[row]), site * width
        stop = by_state.bonds.starts[unit + ONE]
        for state in range(unsigned(0), width, THREE):
            at = first + state
            for field in _three_fields(by_state, unit, state, stop, x, pack):
                if at < first + width:
                    store(fields, at, load(fields, at) + field)
                at += ONE


@kernel(inline=True)
def bond_score(by_state: Any, x: Any, pack: int) -> Any:
    """Each bond is counted at its later unit."""
    found = cast(filled(x, 0), np.float64)
    if by_state is None:
        return found
    bonds = by_state.bonds
    for unit in range(unsigned(len(bonds.width))):
        first, width, stop = bonds.first_row[unit], bonds.width[unit], bonds.middles[unit]
        if bonds.starts[unit] == stop or by_state.forms[pack, unit] == IGNORED:
            continue
        for state in range(unsigned(0), width, THREE):
            row = first + state
            for field in _three_fields(by_state, unit, state, stop, x, pack):
                if row < first + width:
                    found += cast(field * load(x, row), np.float64)
                row += ONE
    return found


@kernel(inline=True)
def _three_fields(by_state: Any, unit: Any, state: Any, stop: Any, x: Any, pack: int) -> Any:
    """What the partners up to `stop` give this state and the next two, which share the loads."""
    bonds, panels = by_state.bonds, by_state.panels
    numbers, forms, width = by_state.numbers[pack], by_state.forms[pack], bonds.width[unit]
    length = (bonds.panels[unit + ONE] - bonds.panels[unit]) // width
    a = bonds.panels[unit] + state * length
    b = a + length if state + ONE < width else a
    c = b + length if state + ONE + ONE < width else b
    one = two = three = cast(filled(x, 0), panels.dtype)
    for at in range(bonds.starts[unit], stop):
        partner = bonds.partners[at]
        size = bonds.width[partner]
        if forms[partner] == ONE_HOT:
            picks = _picked(panels, (a, b, c), size, load(numbers, partner))
            one, two, three = one + picks[0], two + picks[1], three + picks[2]
        elif forms[partner] == MEANS:
            for other in range(size):
                value = cast(load(x, bonds.first_row[partner] + other), panels.dtype)
                one += value * panels[a + other]
                two += value * panels[b + other]
                three += value * panels[c + other]
        a, b, c = a + size, b + size, c + size
    return one, two, three


@intrinsic
def _picked(_: Any, panels: Any, firsts: Any, size: Any, index: Any) -> Any:
    """For each of `firsts`, panels[first + index]. Every lane's index is below `size`."""
    result = types.UniTuple(Lanes(panels.dtype, index.width), len(firsts))
    in_registers = REGISTER and panels.dtype == types.float32 and index.width > 1

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(panels)(context, builder, values[0]).data
        rows = [builder.gep(data, [first]) for first in cgutils.unpack_tuple(builder, values[1])]
        found = cgutils.alloca_once(builder, context.get_value_type(result))
        done = builder.append_basic_block()

        def finish(vectors: list[Any]) -> None:
            builder.store(context.make_tuple(builder, result, vectors), found)
            builder.branch(done)

        for most in range(8, MOST_IN_REGISTERS + 1, 8) if in_registers else ():
            fits = builder.icmp_unsigned("<=", values[2], values[2].type(most))
            with builder.if_then(fits):
                finish([_from_registers(builder, row, most, values[3]) for row in rows])
        finish([_from_memory(builder, row, values[3]) for row in rows])
        builder.position_at_end(done)
        return builder.load(found)

    return result(panels, firsts, size, index), emit


def _from_memory(builder: Any, row: Any, index: Any) -> Any:
    vector = ir.VectorType(row.type.pointee, index.type.count)(None)
    for lane in map(_WORD, range(index.type.count)):
        place = builder.gep(row, [builder.extract_element(index, lane)])
        vector = builder.insert_element(vector, builder.load(place), lane)
    return vector


def _from_registers(builder: Any, row: Any, most: int, index: Any) -> Any:
    tables = []
    for first in range(0, most, REGISTER):
        # A short load is less likely to straddle two cache lines.
        kind = ir.VectorType(row.type.pointee, min(REGISTER, most - first))
        address = builder.bitcast(builder.gep(row, [_WORD(first)]), kind.as_pointer())
        table = builder.load(address, align=4)
        padded = [min(lane, kind.count) for lane in range(REGISTER)]
        mask = ir.VectorType(_WORD, REGISTER)(padded)
        tables.append(builder.shuffle_vector(table, kind(ir.Undefined), mask))
    firsts = range(0, index.type.count, REGISTER)
    parts = (lanes_at(builder, index, range(first, first + REGISTER)) for first in firsts)
    return joined(builder, [permuted(builder, tables, part) for part in parts])


@threaded
def number_packs(pack: int, by_state: Any, values: Any) -> None:
    number_all(by_state, values[pack], pack)


@threaded
def clear(unit: int, bonds: Any, gradient: Any) -> None:
    """Zero the unit's bonds with earlier ones."""
    corner, width, used = bonds.panels[unit], bonds.width[unit], unsigned(0)
    for at in range(bonds.starts[unit], bonds.middles[unit]):
        used += bonds.width[bonds.partners[at]]
    for state in range(width):
        first = corner + state * ((bonds.panels[unit + 1] - corner) // width)
        for cell in range(first, first + used):
            if bonds.parameter[cell] != NO_WEIGHT:
                gradient[unsigned(bonds.parameter[cell])] = 0


@threaded
def count(
    unit: int, by_state: Any, values: Any, numbers: Any, vectors: Any, scalars: Any, gradient: Any
) -> None:
    """Add the statistics of the unit's bonds with earlier ones, under signed sample weights.

    Those are given as `vectors` and as `scalars`, and `numbers` are those of `by_state` as scalars.
    """
    bonds = by_state.bonds
    corner = bonds.panels[unit]
    panel = bonds.parameter[corner:], (bonds.panels[unit + 1] - corner) // bonds.width[unit]
    for pack in range(len(values)):
        shares, forms = load(vectors, pack), by_state.forms[pack]
        if total(absolute(shares)) != 0:
            _add_means(bonds, unit, panel, forms, values[pack], shares, gradient)
            if forms[unit] == ONE_HOT:
                _add_states(bonds, unit, panel, forms, numbers[pack], scalars[pack], gradient)


@kernel(inline=True)
def _add_states(
    bonds: Any, unit: int, panel: Any, forms: Any, numbers: Any, shares: Any, gradient: Any
) -> None:
    """Chain by chain: the next chain often has the same cell, and would wait for this one's sum."""
    parameters, length = panel
    for lane in range(unsigned(len(shares))):
        cell, share = unsigned(numbers[unit, lane]) * length, shares[lane]
        for at in range(bonds.starts[unit], bonds.middles[unit]):
            partner = bonds.partners[at]
            if forms[partner] == ONE_HOT:
                parameter = parameters[cell + unsigned(numbers[partner, lane])]
                if parameter != NO_WEIGHT:
                    gradient[unsigned(parameter)] += share
            cell += bonds.width[partner]


@kernel(inline=True)
def _add_means(
    bonds: Any, unit: int, panel: Any, forms: Any, x: Any, shares: Any, gradient: Any
) -> None:
    (parameters, length), column = panel, unsigned(0)
    for at in range(bonds.starts[unit], bonds.middles[unit]):
        partner = bonds.partners[at]
        if forms[unit] == MEANS or forms[partner] == MEANS:
            for state in range(bonds.width[unit]):
                own = load(x, bonds.first_row[unit] + state) * shares
                for other in range(bonds.width[partner]):
                    parameter = parameters[state * length + column + other]
                    if parameter != NO_WEIGHT:
                        value = load(x, bonds.first_row[partner] + other)
                        gradient[unsigned(parameter)] += total(own * value)
        column += bonds.width[partner]
