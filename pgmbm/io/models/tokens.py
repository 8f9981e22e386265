"""Text files as blank-separated words that know their line, for the readers of model formats."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmbm.io.files import FilePath, read_text
from pgmbm.io.limits import MAX_UNMENTIONED
from pgmbm.ir.arguments import Array
from pgmbm.ir.constraints import NONE, Linear
from pgmbm.ir.errors import FileError, InvalidValueError
from pgmbm.ir.factors import Factors
from pgmbm.ir.model import Model, Notes, assemble
from pgmbm.ir.units import Units

#: What word processors and DOS put in place of blanks and signs.
_LOOKALIKES = {"\xa0": " ", "\u202f": " ", "\ufeff": " ", "\x1a": " ", "\u2212": "-"}


@dataclass(frozen=True)
class Tokens:
    """The words of a text. Methods take positions among those words."""

    path: FilePath
    text: bytes

    def without(self, pattern: bytes) -> Tokens:
        """The text less what matches, which must hold no line end, so that lines keep numbers."""
        return Tokens(self.path, re.sub(pattern, b"", self.text, flags=re.MULTILINE))

    @cached_property
    def words(self) -> Array:
        return np.array(self.text.split(), object)

    @cached_property
    def lines(self) -> Array:
        """The line of each word, from 1."""
        codes = np.frombuffer(b" " + self.text, np.uint8)
        is_blank = (codes == ord(" ")) | ((codes >= ord("\t")) & (codes <= ord("\r")))
        starts = np.flatnonzero(is_blank[:-1] & ~is_blank[1:]) + 1
        return np.searchsorted(np.flatnonzero(codes == ord("\n")), starts) + 1

    @cached_property
    def values(self) -> Array:
        """Each word as a number, or NaN if it is none."""
        return np.fromiter(map(_number, self.words), np.float64, len(self))

    def __len__(self) -> int:
        return len(self.words)

    def word(self, position: int) -> str:
        """The word as a message shows it; empty past the end."""
        return self.words[position][:40].decode(errors="replace") if position < len(self) else ""

    def error(self, position: int, message: str) -> FileError:
        line = self.lines[min(position, len(self) - 1)] if len(self) else 1
        return FileError(f"{self.path}, line {line}: {message}")

    def unexpected(self, position: int, what: str) -> FileError:
        found = repr(self.word(position)) if position < len(self) else "the end of the file"
        return self.error(position, f"expected {what}, found {found}")

    def require(self, is_valid: Array, positions: Array, what: str) -> None:
        if not is_valid.all():
            raise self.unexpected(int(positions[~is_valid].min()), what)

    def span(self, start: int, count: int, what: str) -> Array:
        """The positions of `count` words, which the file must hold."""
        if start + count > len(self):
            found = max(len(self) - start, 0)
            raise self.error(start + count, f"expected {count:,} {what}, but only {found:,} follow")
        return np.arange(start, start + count)

    def reals(self, positions: Array, what: str) -> Array:
        values = self.values[positions]
        self.require(np.isfinite(values), positions, f"{what} (a finite number, such as -1.5)")
        return values

    def integers(self, positions: Array, what: str, low: int = 0, high: int = 2**53 - 1) -> Array:
        values = self.values[positions]
        is_valid = (values >= low) & (values <= high) & (values == np.floor(values))
        upper = "up" if high == 2**53 - 1 else f"to {high}"
        self.require(is_valid, positions, f"{what} (a whole number from {low} {upper})")
        return values.astype(np.int64)

    def integer(self, position: int, what: str) -> int:
        if position >= len(self):
            raise self.unexpected(position, what)
        return int(self.integers(np.array([position]), what)[0])

    def check_size(self, position: int, size: float, what: str) -> None:
        """Refuse a size that would take memory out of all proportion to the file."""
        if size > len(self) + MAX_UNMENTIONED:
            message = f"{size:,.0f} {what} are declared, far more than a file this short describes"
            raise self.error(position, message)

    def records(self, start: int, layout: str) -> Array:
        """(lines, words) positions from `start` on, where every line must look like `layout`."""
        width = len(layout.split())
        firsts = np.flatnonzero(np.diff(self.lines, prepend=0))
        counts = np.diff(firsts, append=len(self))
        if len(faulty := np.flatnonzero((counts != width) & (firsts + counts > start))):
            first = int(firsts[faulty[0]])
            shown = " ".join(map(self.word, range(first, first + min(counts[faulty[0]], 8))))
            raise self.error(first, f"expected a line '{layout}', found {shown!r}")
        return np.arange(start, len(self)).reshape(-1, width)

    def header(self, layout: str, fixed: int = 0) -> int:
        """Check the first line against `layout`, whose first `fixed` words are literal.

        Returns the position after it.
        """
        expected = layout.split()
        count = np.count_nonzero(self.lines == self.lines[0]) if len(self) else 0
        found = [self.word(position) for position in range(min(count, 8))]
        if count != len(expected) or [word.lower() for word in found[:fixed]] != expected[:fixed]:
            raise self.error(0, f"expected the header '{layout}', found {' '.join(found)!r}")
        return len(expected)

    def model(
        self,
        units: Units,
        products: Iterable[Factors] = (),
        tables: Iterable[Factors] = (),
        notes: Notes | None = None,
        linear: Linear = NONE,
    ) -> Model:
        """Assemble what was read. Faults that only show in the whole are the file's too."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return assemble(units, products, tables, notes=notes, linear=linear)
        except InvalidValueError as error:
            raise FileError(f"{self.path}: {error}") from None


def read_tokens(path: FilePath) -> Tokens:
    return as_tokens(path, read_text(path))


def as_tokens(path: FilePath, text: str) -> Tokens:
    for found, meant in _LOOKALIKES.items():
        text = text.replace(found, meant)
    return Tokens(path, text.encode())


def _number(word: bytes) -> float:
    try:
        return np.nan if b"_" in word else float(word)
    except ValueError:
        return np.nan
