"""Files as bytes, and as text in any common encoding, gzipped or not."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeAlias

from pgmbm.io import limits
from pgmbm.io.atomic import replacing
from pgmbm.ir.arguments import as_path
from pgmbm.ir.errors import FileError

FilePath: TypeAlias = str | PathLike[str]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Text(NamedTuple):
    """`content` has Unix line ends; `newline` is what the file had."""

    content: str
    encoding: str
    newline: str


def read_bytes(path: FilePath, count: int = -1) -> bytes:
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


def read_text(path: FilePath, remedy: str = "is it the right file?") -> str:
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


def write_lines(path: FilePath, lines: Iterable[object]) -> None:
    """Write a text file atomically, gzipped if its name says so."""
    text = "".join(f"{line}\n" for line in lines).encode()
    with replacing(path) as file:
        file.write(gzip.compress(text, mtime=0) if str(path).lower().endswith(".gz") else text)


def plain_suffix(path: FilePath) -> str:
    """The extension in lower case, looking through .gz."""
    return Path(as_path(path).name.lower().removesuffix(".gz")).suffix
