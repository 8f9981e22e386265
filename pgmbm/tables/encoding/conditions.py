"""Evidence that allows a column several values: a range, a set, or all but some.

As text, a condition is `>5`, `>=5`, `<5`, `<=5`, `3..5` with both ends, `a|b` or `!=a|b`. Several
are joined by `&`.
"""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.ordered import Ordered

#: The longer signs come first, since the shorter ones begin them.
SIGNS: dict[str, Callable[[Any, Any], Any]] = {
    "!=": lambda cells, values: ~np.isin(cells, values),
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
    "": np.isin,
}
_CLAUSE = re.compile(rf"\s*({'|'.join(SIGNS)})\s*(.*?)\s*", re.DOTALL)


class Clause(NamedTuple):
    sign: str
    #: As they were written. A comparison has one.
    values: list[Any]


def is_condition(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.search(r"^\s*([<>]|!=)|\.\.|\|", value))
    return isinstance(value, list | set | frozenset | range | tuple) or np.ndim(value) == 1


def clauses(name: str, condition: Any) -> Iterator[Clause]:
    if isinstance(condition, tuple):
        raise InvalidValueError(
            f"{name!r}: a tuple could be a range or a set; write '3..5' or a list, [3, 5]"
        )
    if not isinstance(condition, str):
        yield Clause("", list(condition))
        return
    for text in re.split(r"&(?=\s*[<>!])", condition):
        sign, rest = _CLAUSE.fullmatch(text).groups()  # type: ignore[union-attr]
        if not sign and rest.count("..") == 1:
            low, high = rest.split("..")
            yield from (Clause(">=", [low.strip()]), Clause("<=", [high.strip()]))
        else:
            yield Clause(sign, [v.strip() for v in rest.split("|")] if sign in "!=" else [rest])


def narrowed(
    codec: Codec, found: list[Clause], read: Callable[[Any], float]
) -> tuple[Array, Codec]:
    """Each state's share in all these clauses, and a codec that draws only what they allow.

    `read` gives the number that a value stands for, or the state of a label that is text.
    """
    if not isinstance(codec, Labels | Ordered):
        raise InvalidValueError(
            f"{codec.name!r} is {codec.type}, so it takes one value; a range needs the type ordered"
        )
    is_unordered = isinstance(codec, Labels) and codec.is_text and codec.levels() is None
    if is_unordered and any(sign not in "!=" for sign, _ in found):
        raise InvalidValueError(
            f"the labels of {codec.name!r} have no order; list those to allow, as in a|b. "
            f"They are {codec.summary()}"
        )
    tests = [(SIGNS[sign], np.array(list(map(read, values)))) for sign, values in found]

    def holds(cells: Array) -> Array:
        return np.all([test(cells, values) for test, values in tests], axis=0)

    if isinstance(codec, Labels):
        cells = np.arange(len(codec.labels)) if codec.is_text else np.array(codec.labels)
        return holds(cells).astype(float), codec
    # The values that are named cut the line into points and open stretches, each in or out whole.
    points = np.unique(np.concatenate([values for _, values in tests]))
    ends = np.concatenate([[-np.inf], points, [np.inf]])
    low, high = ends[:-1] + codec.margin, ends[1:] - codec.margin
    is_in = holds(np.where(np.isfinite(low), low, high)) & (len(points) > 0)
    stretches = zip(low[is_in], high[is_in], strict=True)
    return codec.restricted([*stretches, *((point, point) for point in points[holds(points)])])
