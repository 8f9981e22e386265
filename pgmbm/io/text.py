"""Files as bytes, as text in any common encoding, and as rows of delimited cells."""

import codecs
import csv
import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import NamedTuple

from pgmbm.io import limits
from pgmbm.io.tables.read_options import setting
from pgmbm.io.tables.spelling import is_value
from pgmbm.ir.arguments import as_path
from pgmbm.ir.errors import FileError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_QUOTED = re.compile(r'(?<![^\s,;|])"[^"]*(?:""[^"]*)*"')
_END = "\0"


class Record(NamedTuple):
    """The cells of one row, and the number (from 1) of the line on which it ends."""

    line: int
    cells: list[str]


class Text(NamedTuple):
    """`content` has Unix line ends; `newline` is what the file had."""

    content: str
    encoding: str
    newline: str


def read_bytes(path: str | PathLike[str], count: int = -1) -> bytes:
    """A file's first `count` bytes as they are, or all of them, unpacked if they are gzipped."""
    try:
        if as_path(path).is_char_device() and not str(path).startswith(("/dev/std", "/dev/null")):
            raise FileError(f"{path} is a device, not a file")
        with as_path(path).open("rb") as file:
            content = file.read(count)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if count >= 0 or not content.startswith(b"\x1f\x8b"):
        return content
    limit, parts, size = limits.inflation_limit(len(content)), [], 0
    with limits.parsing(path, "gzipped"), gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
        while part := stream.read(2**20):
            parts.append(part)
            size += len(part)
            limits.check_inflation(path, size, limit)
    return b"".join(parts)


def read_text(path: str | PathLike[str], remedy: str = "is it the right file?") -> str:
    """A file's text with Unix line ends, however it was encoded or gzipped."""
    return decode(path, read_bytes(path), None, remedy).content


def decode(path: object, content: bytes, encoding: str | None, remedy: str) -> Text:
    for name in [encoding] if encoding else _encodings(content):
        try:
            text = content.decode(name)
            break
        except ValueError as error:
            fault = f"it is truncated, damaged or not {name} ({error})"
    else:
        raise FileError(f"cannot read {path}: {fault}")
    if "\0" in text:
        raise FileError(f"{path} is not a text file; {remedy}")
    end = re.search(r"\r\n?|\n", text)
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\r" in text:
        text = re.sub(r"\r\r?\n|\r", "\n", text)
    return Text(text, name, end[0] if end else "\n")


def _encodings(content: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return [encoding]
    for encoding, high_bytes in (("utf-16-le", content[1:64:2]), ("utf-16-be", content[0:64:2])):
        if high_bytes.count(0) > 0.75 * len(high_bytes):
            return [encoding]
    # Latin-1 takes the five bytes that Windows-1252 leaves out, so each is written back as it was.
    return ["utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8", "cp1252", "latin-1"]


def find_delimiter(lines: Iterable[str]) -> str | None:
    """What splits most lines alike outside quotes. " " is any white space; None, one column."""
    head = itertools.islice((line for line in lines if line.strip()), 200)
    sample = _QUOTED.sub("x", "\n".join(head)).split("\n")
    sample = [line for line in sample if not line.startswith("# ")] or sample
    best, most = None, 0
    for delimiter in ";\t|,":
        # Beside another delimiter, a comma between digits is a decimal mark.
        lines = [re.sub(r"\d,\d", "0", line) for line in sample] if best else sample
        holding = [line for line in lines if delimiter in line]
        if not holding or (2 * len(holding) <= len(sample) and delimiter not in sample[-1]):
            continue
        if delimiter == "\t" and all(map(_is_padded_with_tabs, holding)):
            continue
        alike = Counter(line.count(delimiter) for line in holding).most_common(1)[0][1]
        if alike > most:
            best, most = delimiter, alike
    if best in (None, ",") and _are_spaced_numbers(sample[len(sample) // 2 :]):
        return " "
    return best


def _is_padded_with_tabs(line: str) -> bool:
    parts = re.split("[,;]", line)
    return "\t" not in "".join(map(str.strip, parts)) and len(parts) > 1


def _are_spaced_numbers(lines: list[str]) -> bool:
    rows = [line.split(None, 50)[:50] for line in lines]
    return all(
        len(row) > 1 and all(is_value(cell) and cell[-1] != "," != cell[0] for cell in row)
        for row in rows
    )


def raw_records(
    path: object, lines: Iterable[str], delimiter: str, first_line: int = 1, padded: bool = True
) -> Iterator[Record]:
    """Each row as written, less its quotes. `padded` lets spaces stand before an opening quote."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    ended = itertools.chain((line + "\n" for line in lines), [_END])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=padded or delimiter == " ")
    line = first_line - 1
    try:
        for row in reader:
            if row and row[-1].endswith(_END):
                if row != [_END]:
                    raise csv.Error("the file ends inside a cell")
                return
            line = first_line + reader.line_num - 1
            if row:
                yield Record(line, row)
    except csv.Error as error:
        remedy = (
            f"is a quote left open? If the line is no part of the table, {setting('skip_rows')}"
        )
        raise FileError(f"{path}, line {line + 1}: {error}; {remedy}") from None


def records(path: object, lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    """The rows that are neither blank nor comments, with quotes and padding removed."""
    lines = ("" if line.lstrip().startswith("#") else line for line in lines)
    for line, row in raw_records(path, lines, delimiter):
        if any(cells := [cell.strip() for cell in row]):
            yield Record(line, cells)
