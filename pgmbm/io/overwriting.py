"""The one guard that says, before any work is done, whether outputs may be written."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from pgmbm.io.text import FilePath
from pgmbm.ir.errors import FileError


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
