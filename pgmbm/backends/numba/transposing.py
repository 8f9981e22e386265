"""Rows of data, one an example, into lanes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pgmbm.backends.numba.jit import kernel
from pgmbm.backends.numba.sites import site_at

_SIDE = 8


@kernel(inline=True)
def transpose(data: Any, pick: Any, sites: Any, cells: Any) -> None:
    """cells[each site's first row, lane] = data[pick[lane], that site's column]."""
    count = len(sites) // 3
    if count < _SIDE or cells.shape[1] < _SIDE:
        for column in range(count):
            for lane in range(len(pick)):
                cells[site_at(sites, column)[1], lane] = data[pick[lane], column]
        return
    # All lanes read their rows in step, so their cache misses overlap.
    for column in range(0, count, _SIDE):
        for lane in range(0, len(pick), _SIDE):
            _square(data, pick, sites, cells, lane, min(column, count - _SIDE))


@intrinsic
def _square(_: Any, data: Any, pick: Any, sites: Any, cells: Any, lane: Any, column: Any) -> Any:
    """Eight lanes of eight columns. Lanes past the end of `pick` repeat its last row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kinds, (lane, column) = signature.args[:4], values[4:]
        arrays = [
            context.make_array(k)(context, builder, v) for k, v in zip(kinds, values, strict=False)
        ]
        number = lane.type

        def pointer(which: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[which], arrays[which], index)

        def as_vector(address: Any) -> Any:
            return builder.bitcast(address, ir.VectorType(address.type.pointee, _SIDE).as_pointer())

        last, vectors = builder.sub(arrays[1].nitems, number(1)), []
        for offset in range(_SIDE):
            at = builder.add(lane, number(offset))
            at = builder.select(builder.icmp_signed("<", at, last), at, last)
            row = builder.load(as_vector(pointer(0, builder.load(pointer(1, at)), column)), align=1)
            floats = ir.VectorType(ir.FloatType(), _SIDE)
            vectors.append(row if row.type == floats else builder.uitofp(row, floats))
        for offset, vector in enumerate(_transposed(builder, vectors)):
            record = builder.mul(builder.add(column, number(offset)), number(3))
            row = builder.zext(builder.load(pointer(2, builder.add(record, number(1)))), number)
            builder.store(vector, as_vector(pointer(3, row, lane)), align=4)

    return types.void(data, pick, sites, cells, types.intp, types.intp), emit


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Each round swaps one bit of a vector's number with the same bit of a lane's."""
    order = ir.VectorType(ir.IntType(32), _SIDE)
    for bit in (1, 2, 4):
        lower = [_SIDE + lane - bit if lane & bit else lane for lane in range(_SIDE)]
        masks = order(lower), order([lane + bit for lane in lower])
        vectors = [
            builder.shuffle_vector(vectors[i & ~bit], vectors[i | bit], masks[bool(i & bit)])
            for i in range(_SIDE)
        ]
    return vectors
