"""Files as bytes and as text, however they are packed and encoded."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

from xopen import xopen

from pgmbm.io import limits
from pgmbm.io.atomic import replacing
from pgmbm.ir.arguments import as_path
from pgmbm.ir.errors import FileError

FilePath: TypeAlias = str | PathLike[str]

_LINE_END = re.compile(r"\r?\r?\n|\r")
_PACKED = re.compile(r"(?i)\.(gz|bz2|xz|zst)$")
#: A few accents cannot tell one code page from another, so only the Western ones may be chosen.
_ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "cp1252",
    "latin1",
)
#: chardet takes a short file with one control character for binary.
_NO_CONTROLS = bytes.maketrans(bytes([*range(1, 9), *range(14, 32)]), b" " * 26)


class Text(NamedTuple):
    """`content` has Unix line ends; `raw` has the file's own."""

    content: str
    encoding: str
    raw: str

    def line_ends(self) -> Iterator[str]:
        return (end[0] for end in _LINE_END.finditer(self.raw))


def read_bytes(path: FilePath, count: int = -1) -> bytes:
    """A file's first `count` bytes as they are, or all of them, unpacked."""
    try:
        if as_path(path).is_char_device() and not str(path).startswith(("/dev/std", "/dev/null")):
            raise FileError(f"{path} is a device, not a file")
        with as_path(path).open("rb") as file:
            content = file.read(count)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if count >= 0:
        return content
    limit, unpacked = limits.inflation_limit(len(content)), io.BytesIO()
    with limits.parsing(path, "packed"), xopen(io.BytesIO(content), "rb", threads=0) as stream:
        while unpacked.write(stream.read(2**20)):
            limits.check_inflation(path, unpacked.tell(), limit)
    return unpacked.getvalue()


def read_text(path: FilePath, remedy: str = "is it the right file?") -> str:
    """A file's text with Unix line ends."""
    return decode(path, read_bytes(path), None, remedy).content


def decode(path: object, content: bytes, encoding: str | None, remedy: str) -> Text:
    import chardet

    how: Any = {
        "include_encodings": _ENCODINGS,
        "max_bytes": len(content) + 1,
        "compat_names": False,
    }
    name = encoding or chardet.detect(content.translate(_NO_CONTROLS), **how)["encoding"]
    try:
        if name is None or "\0" in (text := content.decode(name)):
            raise FileError(f"{path} is not a text file; {remedy}")
    except UnicodeError as error:
        raise FileError(f"{path} is truncated, damaged or not {name} ({error})") from None
    text = text.lstrip("\ufeff").rstrip("\x1a")
    return Text(_LINE_END.sub("\n", text) if "\r" in text else text, name, text)


@contextmanager
def writing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that is replaced atomically, and packed as its name says."""
    with replacing(path) as file:
        if packed := _PACKED.search(str(path)):
            with xopen(file, "wb", 6, threads=0, format=packed[1].lower()) as stream:
                yield stream
        else:
            yield file


def write_lines(path: FilePath, lines: Iterable[object]) -> None:
    with writing(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())


def plain_suffix(path: FilePath) -> str:
    """The extension in lower case, looking through that of a packer."""
    return Path(_PACKED.sub("", as_path(path).name.lower())).suffix
