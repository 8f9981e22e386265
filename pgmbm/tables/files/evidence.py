"""Evidence files, and labels as text spells them."""

from typing import Any

from pgmbm.io.models.uai import read_evidence
from pgmbm.io.spelling import composed
from pgmbm.io.strict_json import from_json
from pgmbm.io.text import FilePath, plain_suffix, read_text
from pgmbm.ir.data import evidence_arrays
from pgmbm.ir.errors import FileError
from pgmbm.ir.model import Model
from pgmbm.ir.units import Label, Units, as_label
from pgmbm.tables.encoding.evidence import encode_evidence


def load_evidence(path: FilePath, model: Model) -> dict[Label, Any]:
    """{label: value} for this model's queries, from a UAI evidence file or a JSON object."""
    text = read_text(path)
    if plain_suffix(path) != ".json" and not text.lstrip().startswith("{"):
        if model.encoding is not None:
            raise FileError(f'{path}: a model of columns takes JSON, as in {{"smoker": "yes"}}')
        return dict(read_evidence(path, model))
    try:
        named = from_json(text)
        if not isinstance(named, dict):
            raise ValueError('expected labels and their values, as in {"a": 1}')
        found = {label_for(model.units, name): value for name, value in named.items()}
        evidence_arrays(model.units, encode_evidence(model, found).values)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: {error}") from None
    return found


def label_for(units: Units, text: str) -> Label:
    """The label that this text spells: itself, or else the integer or tuple that it is in JSON."""
    for spelling in (text, composed(text)):
        if spelling in units:
            return spelling
    try:
        return as_label(from_json(text))
    except ValueError:
        return text
