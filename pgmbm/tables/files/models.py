"""Loading a model together with the encoding of its table."""

from dataclasses import replace

from pgmbm.io.models import formats
from pgmbm.io.text import FilePath
from pgmbm.ir.errors import FileError
from pgmbm.ir.model import Model


def load(path: FilePath, format: str | None = None) -> Model:
    """Read a model. Without `format`, the extension decides, or else the content."""
    model = formats.read(path, format)
    if (stored := model.notes.encoding) is None:
        return model
    from pgmbm.tables.encoding.table import Encoding

    try:
        encoding = Encoding.from_data(stored.to_data())
        encoding.verify(model.units)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise FileError(f"{path} is damaged: {error}") from None
    return replace(model, notes=replace(model.notes, encoding=encoding))
