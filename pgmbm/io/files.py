"""Reading files however they are packed and encoded, and writing them without losing any."""

import io
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TypeAlias

from xopen import xopen

from pgmbm.io import limits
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
            raise FileError(f"{path} is not a text file, or holds NUL bytes; {remedy}")
    except UnicodeError as error:
        raise FileError(f"{path} is truncated, damaged or not {name} ({error})") from None
    text = text.lstrip("\ufeff").rstrip("\x1a")
    plain = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return Text(plain, name, text)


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


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` if the block ends without an exception."""
    target = as_path(path)
    try:
        if target.exists() and not target.is_file():
            # A device or pipe must be written to, not replaced; a folder fails here.
            with target.open("wb") as file:
                yield file
        else:
            with _beside(Path(os.path.realpath(path))) as file:
                yield file
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _beside(target: Path) -> Iterator[BinaryIO]:
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        with suppress(OSError):
            temporary.unlink()


# The one guard that says, before any work is done, whether outputs may be written.


def check_outputs(
    outputs: Iterable[Path], inputs: Iterable[FilePath | None], remedy: str = ""
) -> None:
    """Refuse an output that is one of the inputs, by any name or link, or that has no place."""
    read = [Path(path) for path in inputs if path is not None]
    for output in outputs:
        try:
            is_file = output.is_file()
            if output.is_dir():
                raise FileError(f"cannot write {output}: it is a folder")
        except OSError as error:
            raise FileError(f"cannot write {output}: {error.strerror}") from None
        for path in read:
            if is_file and path.is_file() and output.samefile(path):
                raise FileError(
                    f"writing {output} would overwrite the input {path}; "
                    f"name another output{remedy}"
                )


def check_file(output: Path | None, inputs: Iterable[FilePath | None], remedy: str = "") -> None:
    """For a command that writes one file, if it is asked to."""
    if output is not None:
        check_outputs([output], inputs, remedy)
        if not output.absolute().parent.is_dir():
            raise FileError(f"cannot write {output}: there is no folder {output.parent}")


def check_folder(folder: Path, names: Iterable[str], inputs: Iterable[FilePath | None]) -> None:
    """For a command that writes these files to a folder, which is not made yet."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        for name in folder.parts:
            (existing / name).exists()  # raises if it is too long
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from None
    check_outputs((folder / name for name in names), inputs)
