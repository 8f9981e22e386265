"""Choosing each column's type from its cells and its name."""

import datetime
import re
from typing import Any

import numpy as np

from pgmbm.io.spelling import MISSING_NUMBER
from pgmbm.ir.data import folded
from pgmbm.ir.errors import InvalidValueError
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.bins import Bins, piled_values
from pgmbm.tables.encoding.codec import Codec, Scaled, finite_numbers
from pgmbm.tables.encoding.dates import Dates, other_reading, readings
from pgmbm.tables.encoding.labels import MOST_ANSWERS, Labels, spellings, with_opposite
from pgmbm.tables.encoding.ordered import Ordered

#: The types of column, and "ignore".
CODECS: dict[str, type[Codec]] = {
    "binary": Labels,
    "spin": Labels,
    "categorical": Labels,
    "code": Labels,
    "scale": Labels,
    "ordered": Ordered,
    "date": Dates,
    "count": Bins,
    "binned": Bins,
    "gaussian": Scaled,
    "positive": Scaled,
}

#: Why a column is left out that the type date can read.
DATES = "dates or times, which the type date models"
#: How the remark on a column of dates ends, if day and month might be the other way round.
UNCLEAR = "fits too; write ISO dates, such as 2024-12-31, to settle it"

_FEW = MOST_ANSWERS
_MOST_GUESSED_LABELS, _MOST_LABELS = 200, 10_000
_MOST_DECIMALS = 8

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(uu|gu|user|customer|patient|subject|case|order)?id$|^id[\W_])|[a-z]I[dD]$"
)
_SERIAL_NAME = re.compile(r"(?i)(^|[\W_])(key|no|nr|num|number|index|row|serial|#)\.?$")
_CODE_NAME = re.compile(r"(?i)(^|[\W_])(zip|(zip|post|postal)?code)$")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|[+-]\d\d:?\d\d)?"
_DATE = re.compile(
    rf"(?i)(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){{1,2}}"
    rf"|(\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -](\d\d){{1,2}})(,?[ t]{_TIME})?|{_TIME}"
)
_MONTH_OF_YEAR = re.compile(rf"(?i)\d{{4}}-\d\d|{_MONTH} \d{{4}}")
_STAND_IN = re.compile(r"-[1-9]|-?9+[789]|-(77+|88+)")
#: "None" is more often an answer.
_LIKE_GAPS = MISSING_NUMBER - {"none"}
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_AMOUNT = re.compile(r"[+-]?[$€£¥] ?[\d.,]+|[+-]?[\d.,]+ ?[$€£¥%]|[+-]?[\d.,]+ [^\W\d]{1,3}")


def guess(name: str, column: Column, *, is_text: bool = True) -> Codec | str:
    """The column's codec, or why it is left out. Without `is_text`, it cannot hold codes."""
    if column.missing.all():
        return "empty"
    if column.categories is not None and len(column.categories) <= _MOST_GUESSED_LABELS:
        return _labelled(name, None, _declared(column))
    if not column.is_numeric:
        return _guess_text(name, column)
    numbers = finite_numbers(column)[~column.missing]
    decimals, distinct = _decimals(numbers), np.unique(numbers)
    is_named = decimals == 0 and len(distinct) > 2 and _CODE_NAME.search(name)
    if (is_text and is_named) or _are_codes(column):
        return _too_many(name, column.levels, len(numbers)) or forced(name, "code", column)
    if reason := _identifies_rows(name, numbers, distinct, decimals):
        return reason
    is_scale = decimals == 0 and np.ptp(distinct) <= _FEW
    is_repeated = 2 * len(distinct) <= len(numbers)
    if len(distinct) <= 2 or (len(distinct) <= _FEW and (is_scale or is_repeated)):
        return _labelled(name, None, _plain(distinct))
    return _measured(name, _measure_type(numbers, decimals), numbers, decimals)


def forced(name: str, type: str, column: Column) -> Codec:
    """The codec of a column whose type the user chose."""
    if column.missing.all():
        raise InvalidValueError(f"column {name!r} is empty, so it cannot be {type}")
    if type == "code":
        return _labelled(name, type, sorted(column.levels))
    if type == "date":
        if (dates := Dates.of(name, column)) is None:
            raise InvalidValueError(
                f"column {name!r} holds no dates in one known format; write them as 2024-12-31"
            )
        return dates
    if type == "scale" and column.categories is None and not column.is_numeric:
        raise InvalidValueError(
            f"the labels of {name!r} have no known order; number them, or declare the order, as "
            f"a categorical column of pandas does"
        )
    if CODECS[type] is Labels:
        if column.categories is not None:
            return _labelled(name, type, _declared(column))
        if column.is_numeric and not _are_codes(column):
            numbers = finite_numbers(column)[~column.missing]
            return _labelled(name, type, _plain(np.unique(numbers)))
        return _labelled(name, type, [written[0] for written in spellings(column)])
    numbers = finite_numbers(column)
    is_wrong, expected = numbers <= 0, "above 0; the type binned takes zeros"
    if type != "positive":
        is_wrong, expected = (numbers < 0) | (numbers % 1 > 0), "whole, from 0 up"
    if type in ("positive", "count") and is_wrong.any():
        row = int(is_wrong.argmax())
        raise InvalidValueError(
            f"{column.place(row)}: found {numbers[row]:g}, but a {type} column is {expected}"
        )
    numbers = numbers[~column.missing]
    return _measured(name, type, numbers, _decimals(numbers))


def _labelled(name: str, type: str | None, labels: list[Any]) -> Labels:
    if len(labels) > _MOST_LABELS:
        raise InvalidValueError(
            f"column {name!r} has {len(labels):,} labels, and the limit is {_MOST_LABELS:,}"
        )
    if len(labels) == 1 and type not in ("categorical", "code"):
        labels = [-1, 1] if type == "spin" and labels == [1] else with_opposite(labels[0])
    if type is None:
        type = "spin" if labels == [-1, 1] else "binary" if len(labels) == 2 else "categorical"
    return Labels(name, type, tuple(labels))


def _measured(name: str, type: str, numbers: Any, decimals: int | None) -> Codec:
    kind: Any = CODECS[type]
    return kind.fitted(name, type, numbers, decimals)


def _declared(column: Column) -> list[Any]:
    """The labels that the file lists, in its order; as numbers if that loses nothing."""
    labels = list(column.categories or ())
    if all(re.fullmatch(r"0|-?[1-9]\d{0,14}", label) for label in labels):
        return sorted(map(int, labels))
    return labels


def _plain(numbers: Any) -> list[Any]:
    return [int(n) if n.is_integer() and abs(n) < 2**53 else n for n in numbers.tolist()]


def _decimals(numbers: Any) -> int | None:
    if np.abs(numbers).max() >= 2**52:
        return None
    fitting = (d for d in range(_MOST_DECIMALS + 1) if (np.round(numbers, d) == numbers).all())
    return next(fitting, None)


def _has_leading_zeros(column: Column) -> bool:
    return any(re.fullmatch(r"0\d+", level) for level in column.levels)


def _are_codes(column: Column) -> bool:
    """Whether numbers would lose what tells cells apart: 007, a 17th digit, 250.1 and 250.10."""
    if column.cells.dtype != object:
        values = column.cells
        return values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53
    texts = "\n".join(column.levels)
    if not re.search("[.,]", texts) and _has_leading_zeros(column):
        return True
    if any(int(digits) > 2**53 for digits in re.findall(r"(?m)^-?(\d{16,99})$", texts)):
        return True
    if len(column.levels) > _MOST_GUESSED_LABELS:
        return False
    _, first, counts = np.unique(column.codes, return_index=True, return_counts=True)
    # 1 and 1.0 are one number from two programs, and so are 1.5 and 1.50 if most have such a twin.
    is_used = (counts > 1) & [bool(re.search(r"\d[.,eE]\d", str(c))) for c in column.cells[first]]
    is_used &= column.parsed[first] != 0  # rounding leaves -0.0 beside 0.0
    _, twins = np.unique(column.parsed[first[is_used]], return_counts=True)
    return 0 < (twins > 1).sum() <= max(3, len(twins) / 3)


def _identifies_rows(name: str, numbers: Any, distinct: Any, decimals: int | None) -> str | None:
    """Why a column of numbers seems to name its rows, or None."""
    count, is_unique = len(distinct), len(distinct) == len(numbers) > 2
    if _ID_NAME.search(name) and (is_unique or count > _FEW):
        return "an identifier, by its name"
    if not is_unique:
        return None
    steps = np.diff(numbers)
    if count >= 10 and np.allclose(steps, steps[0], rtol=1e-6, atol=0):
        return "an identifier: it counts the rows"
    if (np.rint(distinct) != distinct).any():
        return None
    # By chance, so many whole numbers in so short a span would hold repeats.
    is_dense = count >= 20 and count**2 > 20 * np.ptp(distinct)
    is_long = distinct[0] >= 1e8 and len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
    if is_dense or (is_long and count > _FEW) or _SERIAL_NAME.search(name):
        return "an identifier: every row has another whole number"
    return None


def _measure_type(numbers: Any, decimals: int | None) -> str:
    """Ranges if values pile up, a log-normal if they are skewed, and else a Gaussian."""
    lowest, size = numbers.min(), np.abs(numbers).max()
    is_count, deviation = decimals == 0 and lowest >= 0, size * (numbers / size).std()
    in_ranges = "count" if is_count else "binned"
    # A Gaussian's density stands for a whole number's probability only if it spans several.
    if len(piled_values(numbers)) or (decimals == 0 and deviation < 5 and len(numbers) >= 50):
        return in_ranges
    if (numbers < 0).mean() > 0.02:  # a few losses leave incomes as skewed as they were
        return "gaussian"
    above = numbers[numbers > 0] / size
    if len(np.unique(above)) < 2:
        return "gaussian"
    logs = np.log(above)
    # The gain in log-likelihood a row from a log-normal over a normal, against its noise.
    is_skewed = np.log(above.std() / logs.std()) - logs.mean() > 0.05 + 1 / len(above)
    if is_skewed and (lowest <= 0 or (is_count and np.median(numbers) < 10)):
        return in_ranges
    return "positive" if is_skewed else "gaussian"


def _guess_text(name: str, column: Column) -> Codec | str:
    levels, count = column.levels, int((~column.missing).sum())
    sample = levels[:500]
    if sum(bool(_DATE.fullmatch(level)) for level in sample) >= 0.8 * len(sample):
        return DATES if readings(column) else "dates or times that no one format reads"
    _refuse_stray_words(name, column)
    if len(levels) > _FEW and all(map(_AMOUNT.fullmatch, sample)):
        return "amounts with units; remove the units to use them"
    labels = [written[0] for written in spellings(column)]
    if not (reason := _too_many(name, labels, count)):
        return _labelled(name, None, labels)
    if any(isinstance(cell, datetime.timedelta) for cell in column.spellings().values()):
        return "durations; give them as numbers to use them"
    # A few months such as 2024-12 are labels, since they may be seasons or codes.
    return DATES if _MONTH_OF_YEAR.fullmatch(levels[0]) and readings(column) else reason


def _too_many(name: str, labels: list[str], n_cells: int) -> str | None:
    count, is_prose = len(labels), np.mean([len(label.split()) for label in labels[:500]]) >= 3
    is_unique = count == n_cells and (count > 4 or is_prose)
    if is_unique or (count > _FEW and 2 * count > n_cells):
        what = "free text" if is_prose else "an identifier"
        return f"{what}: {count:,} different values in {n_cells:,} cells"
    if _ID_NAME.search(name) and (count > _FEW or count == n_cells > 2):
        return "an identifier, by its name"
    if count > _MOST_GUESSED_LABELS:
        return f"{count:,} labels, and at most {_MOST_GUESSED_LABELS} are taken unasked"
    return None


def _refuse_stray_words(name: str, column: Column) -> None:
    """A few words among measurements would make categories of them all, or lose the column."""
    words = [level for level in column.levels if not _NUMBER.fullmatch(level)]
    if not 0 < len(set(map(folded, words))) <= 5 or len(column.levels) - len(words) <= _FEW:
        return
    if _ID_NAME.search(name) or _CODE_NAME.search(name) or _has_leading_zeros(column):
        return
    row = int((column.codes == column.levels.index(words[0])).argmax())
    raise InvalidValueError(
        f"{column.place(row)}: found {words[0][:40]!r} among numbers; correct it, name it with "
        f"`na` (--na) if it means missing, or choose categorical or ignore in `types` (--type)"
    )


def require_clear_gaps(columns: list[Column], modelled: list[Column]) -> None:
    """Refuse NA among codes such as US and DE, unless other columns show it to be a gap."""
    unclear = [column for column in modelled if column.may_be_called_na]
    if unclear and not any("NA" in c.na_found and not c.may_be_called_na for c in columns):
        place = unclear[0].place(int(unclear[0].missing.argmax()))
        raise InvalidValueError(
            f"{place}: among codes or regions, 'NA' may be one of them or a missing value; give "
            f'`na` as an empty text (--na "") to keep it as a label, or as NA (--na NA)'
        )


def remarks(codec: Codec, column: Column) -> list[str]:
    """What was assumed about a column that its owner may not expect."""
    found = []
    if column.na_found:
        found.append(f"read {', '.join(map(repr, column.na_found))} as missing")
    if isinstance(codec, Labels) and column.missing.any() and len(column.levels) == 1:
        found.append(
            f"every gap would be filled with {column.levels[0]!r}, the only value; "
            f"if a gap means no, write that in"
        )
    suspects: list[Any] = []
    if isinstance(codec, Labels) and codec.is_text:
        if column.categories is None and column.origin.na != ("",):
            suspects = [label for label in codec.labels if label.lower() in _LIKE_GAPS]
        merged = [other for label, *rest in spellings(column) for other in rest]
        if merged := [other for other in merged if other not in codec.labels]:
            found.append(f"took {', '.join(map(repr, merged[:5]))} for other spellings")
    elif isinstance(codec, Dates):
        if other := other_reading(codec, column):
            found.append(f"read as {codec.format}, though {other} {UNCLEAR}")
        elif not codec.format.startswith(("%Y", "%H", "%I")):
            found.append(f"read as {codec.format}")
    elif column.is_numeric:
        suspects = _stand_ins(np.unique(column.numbers()[~column.missing]))
    if suspects:
        shown = ", ".join(map(repr, suspects))
        found.append(f"kept {shown} as a value; if it means missing, give `na` (--na)")
    return found


def _stand_ins(values: Any) -> list[Any]:
    """Of sorted, distinct numbers, those such as -9 or 98 that stand apart from the rest."""
    ends = np.unique(np.concatenate([values[:3], values[-3:]]))
    codes = np.array([end for end in ends if _STAND_IN.fullmatch(f"{end:.15g}")])
    rest = np.setdiff1d(values, codes)
    if len(rest) < 2:
        return []
    is_far = np.maximum(rest[0] - codes, codes - rest[-1]) > np.ptp(rest)
    return _plain(codes[(is_far & (codes != -1)) | ((codes < 0) & (rest[0] > 0))])
