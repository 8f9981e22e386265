"""One column of a table, predicted from whatever its rows give of the others."""

from dataclasses import replace
from typing import Any

import numpy as np

from pgmbm.infer import imputation
from pgmbm.infer.prediction import warn_if_sampled
from pgmbm.infer.query import Query
from pgmbm.ir.arguments import Array
from pgmbm.ir.errors import InvalidValueError
from pgmbm.ir.model import Model
from pgmbm.tables.cells import Cells
from pgmbm.tables.encoding.codec import Codec
from pgmbm.tables.encoding.labels import Labels
from pgmbm.tables.encoding.rows import cells_of, positions, unit_rows
from pgmbm.tables.encoding.table import names_of
from pgmbm.tables.filling import INTERVAL, by_relations, overruled
from pgmbm.tables.matrices import values_of
from pgmbm.tables.queries import as_typed


def predict(query: Query, data: Any, column: Any) -> Any:
    import pandas as pd

    codec, posterior = _posterior(query, data, column)
    best = _best(query.model, cells_of(query.model, data), codec, posterior)
    return pd.Series(as_typed(codec, best), index_of(data), name=codec.name)


def predict_proba(query: Query, data: Any, column: Any) -> Any:
    import pandas as pd

    codec, posterior = _posterior(query, data, column)
    if not codec.unit().n_states:
        raise InvalidValueError(f"{codec.name!r} is {codec.type}; predict gives its mean")
    is_label, headings = isinstance(codec, Labels), np.array(codec.headings())
    return pd.DataFrame(
        posterior, index_of(data), as_typed(codec, headings) if is_label else headings
    )


def _posterior(query: Query, data: Any, column: Any) -> tuple[Codec, Array]:
    model = query.model
    codec, number = _place(model, column)
    rows = unit_rows(model, blanked(model, cells_of(model, data), column))
    found = imputation.impute(query, values_of(rows), "mode")
    warn_if_sampled(query, found.means)
    return codec, found.posterior(number)


def _place(model: Model, column: Any) -> tuple[Codec, int]:
    """The column's codec, and its number among the observed units."""
    if model.encoding is None:
        raise InvalidValueError(
            "a column can be predicted only by a model of a table's columns, such as fit gives; "
            "with any other, blank it and use impute"
        )
    if (codec := model.encoding[column]).name not in model.units:
        raise InvalidValueError(f"a pass has removed {codec.name!r} from the model")
    return codec, model.observed_labels.index(codec.name)


def blanked(model: Model, cells: Cells, column: Any) -> Cells:
    """With the column there and empty, so that what the data holds in it is never read."""
    (codec, number), blank = _place(model, column), np.full(len(cells), np.nan)
    if cells.names is not None and model.encoding.has_header and cells.find(codec.name) is None:
        return replace(cells.extended({codec.name: blank}), frame=None)
    arrays = [each.cells for each in cells.columns()]
    arrays[positions(model.units, model.encoding, cells)[number]] = blank
    return replace(cells, arrays=arrays, matrix=None)


def _best(model: Model, cells: Cells, codec: Codec, posterior: Array) -> Array:
    best = (codec.typical if isinstance(codec, Labels) else codec.mean)(posterior)
    settled = by_relations(model, blanked(model, cells, codec.name)).get(codec.name)
    return best if settled is None else overruled(codec, best, settled)[1]


def in_columns(model: Model, cells: Cells, codec: Codec, posterior: Array) -> dict[str, Array]:
    """The prediction, and then each label's probability or the ends of a number's interval."""
    found = {codec.name: _best(model, cells, codec, posterior)}
    if isinstance(codec, Labels):
        shares = zip(codec.labels, posterior.T, strict=True)
        return found | {f"p({codec.name}={label})": own for label, own in shares}
    return found | {f"{codec.name}_{e}": codec.quantile(posterior, s) for e, s in INTERVAL.items()}


def index_of(data: Any) -> Any:
    return data.index if hasattr(data, "iloc") and data.ndim == 2 else None


def beside_unused(model: Model, cells: Cells, results: dict[str, Any]) -> Cells:
    """The columns that the model does not use, such as identifiers, and then these results."""
    used = set(positions(model.units, model.encoding, cells))
    columns = {
        name: cells.column(i).cells for i, name in enumerate(names_of(cells)) if i not in used
    }
    for name, values in results.items():
        while name in columns:
            name += "_"
        columns[name] = values
    return replace(Cells.of(columns, like=cells), row_names=cells.row_names)
