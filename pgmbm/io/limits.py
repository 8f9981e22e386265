"""How much a file may ask of its reader. docs/data.md states each of these."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from pgmbm.ir.errors import FileError, PgmbmError

#: Packed content may grow to the larger of this size and this multiple of the file's.
INFLATED_BYTES = 2**26
INFLATION = 250
#: Columns of a table that is read cell by cell.
MAX_COLUMNS = 10**6
#: Units, states, or rows or columns of a sparse matrix, declared beyond what a file mentions.
MAX_UNMENTIONED = 10**7
#: Lists and mappings inside one another.
MAX_DEPTH = 100
TOO_DEEP = f"it is nested too deeply (the limit is {MAX_DEPTH} levels), or holds itself"
#: Characters in a spec, and the values that its YAML aliases may add.
MAX_SPEC_LENGTH = 2**24
MAX_ALIASED = 10**6


def inflation_limit(packed_size: int) -> int:
    return max(INFLATED_BYTES, INFLATION * packed_size)


def check_inflation(path: object, size: int, limit: int) -> None:
    if size > limit:
        raise FileError(
            f"{path} unpacks to more than {limit:,} bytes, the limit for a file of its size; "
            f"if it is sound, save it without compression"
        )


def check_columns(path: object, count: int) -> None:
    if count > MAX_COLUMNS:
        raise FileError(f"{path} has {count:,} columns; the limit is {MAX_COLUMNS:,}")


def check_sparse_shape(path: object, shape: tuple[int, ...], n_entries: int) -> None:
    if max(shape) > n_entries + MAX_UNMENTIONED:
        raise FileError(
            f"{path} declares a matrix of shape {shape} and holds only {n_entries:,} entries; "
            f"the limit is {MAX_UNMENTIONED:,} rows or columns beyond those"
        )


def check_depth(content: object) -> None:
    """Refuse parsed JSON or TOML, with a `ValueError` like their parsers'."""
    level = [content]
    for _ in range(MAX_DEPTH + 1):
        members = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [member for group in members for member in group]):
            return
    raise ValueError(TOO_DEEP)


def inflate(path: object, packed: bytes, limit: int) -> bytes:
    """The content of a zlib stream, of which no more than `limit` bytes are ever unpacked."""
    stream = zlib.decompressobj()
    content = stream.decompress(packed, limit + 1)
    check_inflation(path, len(content), limit)
    if not stream.eof:
        raise EOFError("the compressed data end early")
    return content


@contextmanager
def parsing(path: object, what: str) -> Iterator[None]:
    """Around a library's parser, which may raise any exception for a damaged file."""
    try:
        yield
    except PgmbmError:
        raise
    except MemoryError:
        raise FileError(f"{path} asks for more memory than there is") from None
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise FileError(f"{path} is truncated, damaged or not {what}: {reason}") from None
