"""Dates and times, as ordered units over the months, days or seconds since 1970."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, ClassVar

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.combs import FEWEST, Grid
from pgmbm.tables.encoding.ordered import RANGES, Ordered

_ISO = "%Y-%m-%d"
#: Tables hold such dates as whole numbers.
COMPACT = "%Y%m%d"
_DAYS = [
    _ISO,
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%b %Y", "%B %Y", COMPACT),
    *(
        f"{order}{year}"
        for year in ("%Y", "%y")
        for order in (
            *("%m/%d/", "%d/%m/", "%d.%m.", "%d-%m-", "%m-%d-"),
            *("%d %b ", "%d-%b-", "%d %B ", "%b %d, ", "%B %d, ", "%b %d ", "%B %d "),
        )
    ),
]
_TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p"]
_FORMATS = [
    *_DAYS,
    *_TIMES,
    *map("".join, product(_DAYS, [" ", ", "], _TIMES)),
    *map("".join, product([_ISO], " T", _TIMES[:3], ["", "Z", "%z", " UTC"])),
]
#: numpy's months, days and seconds.
_TICKS = ("M", "D", "s")
_DAY = 86_400


@dataclass(frozen=True)
class Dates(Ordered):
    is_text: ClassVar[bool] = True

    #: As `strftime` takes it. Times with a zone are kept in UTC.
    format: str
    tick: str
    #: Whether the table held them as dates, and not as text.
    is_typed: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.format in _FORMATS and self.tick in _TICKS, "its format is not known")

    @classmethod
    def of(cls, name: str, column: Column) -> "Dates | None":
        """None unless one format reads every cell."""
        if not (found := readings(column)):
            return None
        format, tick = found[0]
        law = ((0, 0, 0, 0, 1, 1),)
        whole = cls(name, "date", (), (0,), law, 0, 0.5, format, tick, holds_dates(column))
        return whole.refitted(whole.numbers(column)[~column.missing], RANGES)

    def _grids(self, values: Array) -> tuple[list[Grid], list[Grid]]:
        if self.tick == "D" and np.ptp(values) > 14:
            return [(7, weekday) for weekday in range(7)], []
        if self.tick == "s":
            # Local midnight is one time of day in UTC, and another in summer.
            times, counts = np.unique(values % _DAY, return_counts=True)
            grids: list[Grid] = [(60 * minutes, 0) for minutes in (1, 5, 10, 15, 30, 60)]
            grids += [(_DAY, times[i]) for i in np.argsort(-counts)[:2] if counts[i] >= FEWEST]
            return [(1, 0)], grids
        return [(1, 0)], [(step, values[0]) for step in (3, 12)]

    def numbers(self, column: Column) -> Array:
        """NaN for a cell that is no date. ISO 8601 is always understood.

        A moment between two ticks is a quarter past the first: it rounds to that, yet is later.
        """
        moments = _parsed(column.levels, self.format)
        if (is_unread := np.isnat(moments)).any():
            moments = np.where(is_unread, _parsed(column.levels, _ISO), moments)
        floored = moments.astype(f"M8[{self.tick}]")
        ticks = floored.astype(np.int64) + (floored != moments) / 4
        return np.append(np.where(np.isnat(moments), np.nan, ticks), np.nan)[column.codes]

    def cells(self, numbers: Array) -> Array:
        ticks, which = np.unique(np.rint(numbers).astype(np.int64), return_inverse=True)
        moments = ticks.astype(f"M8[{self.tick}]").astype("M8[s]").tolist()
        format = self.format.replace("%z", "+00:00")
        # strftime does not pad the year of 0001-01-01, which databases write for "none".
        texts = [each.strftime(format.replace("%Y", f"{each.year:04}")) for each in moments]
        return np.array(texts, object)[which]

    def as_dates(self, texts: Array) -> Any:
        """Cells of `cells` as a pandas index of timestamps."""
        import pandas as pd

        return pd.to_datetime(texts, format=self.format)

    def mean(self, posterior: Array) -> Array:
        return self.cells(super().mean(posterior))


def readings(column: Column) -> list[tuple[str, str]]:
    """Each format that reads every cell, with the tick that it needs.

    The coarsest come first, so that 01/02/2024 and 01/03/2024 are months and not days of January.
    """
    found = []
    for format in _formats_of(max(column.levels, key=len)):
        if not np.isnat(moments := _parsed(column.levels, format)).any():
            tick = next(t for t in _TICKS if (moments.astype(f"M8[{t}]") == moments).all())
            found.append((format, tick))
    return sorted(found, key=lambda each: _TICKS.index(each[1]))


def other_reading(codec: Dates, column: Column) -> str | None:
    """A format that fits as well as the codec's, and makes other dates of the cells."""
    own = _parsed(column.levels, codec.format)
    rivals = (format for format, tick in readings(column) if tick == codec.tick)
    return next((each for each in rivals if (_parsed(column.levels, each) != own).any()), None)


def are_compact_dates(column: Column) -> bool:
    """Whether a column of numbers holds only ones such as 20241231."""
    numbers = column.numbers()[~column.missing]
    return bool(((numbers > 1800_00_00) & (numbers < 2200_00_00)).all() and readings(column))


def holds_dates(column: Column) -> bool:
    return any(isinstance(cell, datetime.date) for cell in column.spellings().values())


@lru_cache(256)  # strptime compiles a pattern for every format that it is given
def _formats_of(text: str) -> list[str]:
    found = []
    for format in (each for each in _FORMATS if (":" in each) == (":" in text)):
        with suppress(ValueError):
            datetime.datetime.strptime(_bare(text, format), format)
            found.append(format)
    return found


def _bare(text: str, format: str) -> str:
    """Whole numbers with gaps among them are often written with a decimal."""
    return text.removesuffix(".0") if format == COMPACT else text


def _parsed(texts: list[str], format: str) -> Array:
    """To the second, with NaT where a text does not fit."""
    import pandas as pd

    texts = [_bare(text, format) for text in texts]
    if format.startswith(_ISO) and not re.search("%p|,|UTC", format):
        format = "ISO8601"
    found = pd.to_datetime(np.array(texts, object), format=format, errors="coerce", utc=True)
    return found.tz_localize(None).to_numpy().astype("M8[s]")
