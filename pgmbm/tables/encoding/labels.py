"""Columns with a fixed set of labels: two-valued ones, categories and codes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pgmbm.ir.arguments import Array
from pgmbm.ir.data import folded
from pgmbm.ir.units import Unit
from pgmbm.tables.column import Column
from pgmbm.tables.encoding.codec import Codec

#: Numbers with no more distinct values than this are a scale of answers, or codes.
MOST_ANSWERS = 12

_PAIRS = (("no", "yes"), ("false", "true"), ("0", "1"), ("n", "y"), ("f", "t"))
_TRUTH = {word: bool(state) for pair in _PAIRS for state, word in enumerate(pair)}
# A letter may stand for anything, so it is taken for a truth value only beside its own words.
_FAMILIES = (
    {"no", "yes", "false", "true", "0", "1"},
    {"no", "yes", "n", "y"},
    {"false", "true", "f", "t"},
)
#: A second spelling is a slip while it has at most this share of the first one's uses.
_STRAY_SHARE = 0.2
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_GENOTYPE = re.compile(r"(?i)(([a-z])[/|]?\2)+")


@dataclass(frozen=True)
class Labels(Codec):
    """State i is `labels[i]`. The labels are all text or all numbers."""

    labels: tuple[Any, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", tuple(self.labels))
        kinds = set(map(type, self.labels))
        is_numbers = kinds <= {int, float} and all(map(math.isfinite, self.labels))
        self.require(kinds == {str} or (kinds and is_numbers), "labels are text or finite numbers")
        self.require(len(set(self.labels)) == len(self.labels), "a label is there twice")
        if self.type in ("binary", "spin"):
            self.require(
                len(self.labels) == 2,
                f"a {self.type} column has two values, not {len(self.labels)} "
                f"({self.summary()}); make it categorical, or name some with `na` (--na)",
            )

    @property
    def is_text(self) -> bool:
        return isinstance(self.labels[0], str)

    def unit(self) -> Unit:
        if self.type in ("binary", "spin"):
            return Unit(self.type)
        return Unit("categorical", states=len(self.labels))

    def encode(self, column: Column) -> tuple[Array, float]:
        if not self.is_text and column.is_numeric:
            numbers, known = column.numbers(), np.array(self.labels, float)
            order = np.argsort(known)
            nearest = order[np.searchsorted(known[order], numbers).clip(max=len(known) - 1)]
            return np.where(known[nearest] == numbers, nearest, np.nan), 0.0
        states = np.array([*map(self._state, column.levels), np.nan])
        return states[column.codes], 0.0

    def spelt_as(self, column: Column) -> "Labels":
        """With the spelling that is commonest in this column for each label that it holds."""
        if not self.is_text:
            return self
        labels = list(self.labels)
        if any(isinstance(cell, bool | np.bool_) for cell in column.spellings().values()):
            labels = [label.lower() for label in labels] if _are_truths(labels) else labels
        for _, level in reversed(_by_frequency(column)):
            if not math.isnan(state := self._state(level)):
                labels[int(state)] = level
        return replace(self, labels=tuple(labels))

    def _state(self, text: str) -> float:
        for spelling, states in self._lookups:
            if (key := spelling(text)) in states:
                return states[key]
        return math.nan

    @cached_property
    def _lookups(self) -> list[tuple[Callable[[str], Hashable], dict[Hashable, int]]]:
        """Ever looser spellings. One that two labels share names neither."""
        texts = [str(label) for label in self.labels]
        spellings: list[Callable[[str], Hashable]] = [str, folded, _loose, _number]
        if _are_truths(texts):
            spellings.append(_truth)
        found = []
        for spelling in spellings:
            keys = [spelling(text) for text in texts]
            counts = Counter(keys)
            states = {key: i for i, key in enumerate(keys) if key is not None and counts[key] == 1}
            found.append((spelling, states))
        return found

    def draw(self, values: Array, rng: np.random.Generator | None = None) -> Array:
        return np.array(self.labels, object if self.is_text else None)[values.astype(np.int64)]

    def quantile(self, posterior: Array, share: float) -> Array:
        return self.draw((posterior.cumsum(axis=1) >= share).argmax(axis=1))

    def typical(self, posterior: Array) -> Array:
        return self.draw(posterior.argmax(axis=1))

    def mean(self, posterior: Array) -> Array:
        return self.typical(posterior) if self.is_text else posterior @ np.array(self.labels, float)

    def levels(self) -> Array | None:
        """A few numbers are likely answers on a scale, but many are codes."""
        if self.is_text:
            return np.arange(float(len(self.labels))) if self.type == "scale" else None
        is_scale = self.type == "scale" or len(self.labels) <= MOST_ANSWERS
        return np.array(self.labels, float) if is_scale else None

    def headings(self) -> list[Any]:
        return list(self.labels)

    def summary(self) -> str:
        shown = ", ".join(repr(label)[:30] for label in self.labels[:6])
        return shown + (f", ... ({len(self.labels)} in all)" if len(self.labels) > 6 else "")


def _loose(text: str) -> str:
    """What is left of a label without its case, spacing, letter width and final full stop."""
    return re.sub(r"(?<=\w\w)\.$", "", folded(text.translate(_FULL_WIDTH)))


def _number(text: str) -> float | None:
    """Lets 7 stand for the code 007, once a spreadsheet has dropped the zeros."""
    return float(text) if re.fullmatch(r"[+-]?\d{1,15}(\.\d*)?", text) else None


def _truth(text: str) -> bool | None:
    return _TRUTH.get(folded(text))


def _are_truths(texts: Sequence[str]) -> bool:
    return any(set(map(folded, texts)) <= family for family in _FAMILIES)


def spellings(column: Column) -> list[list[str]]:
    """The ways in which each label is written, the commonest first. Labels are sorted."""
    levels = column.levels
    key: Callable[[str], Any] = _truth if _are_truths(levels) else _loose
    groups: dict[Any, list[str]] = {}
    for _, level in _by_frequency(column):
        groups.setdefault(key(level), []).append(level)
    counts = Counter[str]()
    for count, level in _by_frequency(column):
        counts[_spaced(level)] -= count
    mixed = {name: {*map(_spaced, group)} for name, group in groups.items()}
    mixed = {name: ways for name, ways in mixed.items() if len(ways) > 1 and key is _loose}
    # Several words in two styles each, such as Male, male, Female and female, are two sources.
    is_styled = sum(not _are_symbols(ways) and len(name) > 2 for name, ways in mixed.items()) > 1
    for name, ways in mixed.items():
        most, second, *_ = sorted((counts[way] for way in ways), reverse=True)
        if _are_symbols(ways) or _are_alleles(ways, levels):
            are_apart = second > 1 or most < 10 or _are_alleles(ways, levels)
        else:
            are_apart = second > 2 and second > _STRAY_SHARE * most and not is_styled
        if are_apart and name not in ("yes", "no"):
            for level in groups.pop(name):
                groups.setdefault(f"{name}\0{_spaced(level)}", []).append(level)
    return [groups[name] for name in sorted(groups)]


def _spaced(level: str) -> str:
    return " ".join(level.split())


def _are_symbols(ways: set[str]) -> bool:
    """As mW and MW, or Co and CO: no slip of the shift key makes one of the other."""
    return any(re.search(r"(?<![^\W\d])[a-zµ][A-Z]", way) for way in ways) or (
        all(len(way) == 2 and not way.islower() for way in ways)
    )


def _are_alleles(ways: set[str], levels: list[str]) -> bool:
    """As A and a, or the genotypes AA, Aa and aa, perhaps beside a mark for a failed call."""
    words = [level for level in levels if level not in ways and level.lower() != level.upper()]
    if not all(map(_GENOTYPE.fullmatch, ways)):
        return all(len(way) == 1 for way in ways) and not words
    has_mixed = any(not (g.isupper() or g.islower()) for g in filter(_GENOTYPE.fullmatch, levels))
    return has_mixed or (len(words) < 2 and not any(map(_GENOTYPE.fullmatch, words)))


def _by_frequency(column: Column) -> list[tuple[int, str]]:
    counts = np.bincount(column.codes[~column.missing], minlength=len(column.levels))
    return sorted(zip((-counts).tolist(), column.levels, strict=True))


def with_opposite(label: Any) -> list[Any]:
    """Both truth values, if a column that never changed holds one of them."""
    if not isinstance(label, str):
        return {0: [0, 1], 1: [0, 1], -1: [-1, 1]}.get(label, [label])
    for pair in _PAIRS[:2]:
        if folded(label) in pair:
            style = str.upper if label.isupper() else str.title if label.istitle() else str
            return [style(word) for word in pair]
    return [label]
