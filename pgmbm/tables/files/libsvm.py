"""LIBSVM files: on each line a label, then `index:value` for each feature that is not zero."""

import re
from typing import Any

import numpy as np

from pgmbm.io import limits
from pgmbm.io.models.tokens import as_tokens
from pgmbm.ir.errors import FileError
from pgmbm.tables.read_options import setting


def read_libsvm(path: Any, content: str, n_features: int | None) -> Any:
    """A CSR array of the features and then the label. Indices start at 1, unless one is 0."""
    from scipy import sparse

    words = as_tokens(path, content).without(rb"#.*|\bqid:\S+")
    # Each colon becomes a word, so that the numbers on either side of it do too.
    tokens = type(words)(path, re.sub(rb"(?<=\S):(?=\S)", b" : ", words.text))
    if not len(tokens):
        raise FileError(f"{path} is empty")
    is_first = np.diff(tokens.lines, prepend=0) > 0
    row = np.cumsum(is_first) - 1
    colons = np.flatnonzero(tokens.words[:-1] == b":")
    tokens.require(~is_first[colons] & ~is_first[colons + 1], colons, "index:value")
    uses = np.bincount(np.concatenate([colons - 1, colons, colons + 1]), minlength=len(tokens))
    tokens.require((uses == 1) | (is_first & (uses == 0)), np.arange(len(tokens)), "index:value")
    labelled = np.flatnonzero(uses == 0)
    if len(labelled):
        firsts = np.flatnonzero(is_first)
        tokens.require(uses[firsts] == 0, firsts, "a label, as on the other lines")

    index = tokens.integers(colons - 1, "an index")
    index -= index.min(initial=1)
    width = n_features or int(index.max(initial=-1)) + 1
    if (beyond := np.flatnonzero(index >= width)).size:
        fault = f"index {tokens.word(colons[beyond[0]] - 1)} is beyond the {width} features"
        raise tokens.error(colons[beyond[0]], f"{fault}; {setting('n_features')} higher")
    shape = int(row[-1]) + 1, width + bool(len(labelled))
    limits.check_sparse_shape(path, shape, len(colons))

    given = np.concatenate([colons + 1, labelled])
    values = tokens.values[given]
    for position in given[~np.isfinite(values)]:
        if tokens.word(position).lower() != "nan":
            raise tokens.unexpected(position, "a finite number, or nan")
    columns = np.concatenate([index, np.full(len(labelled), width)])
    matrix = sparse.coo_array((values, (row[given], columns)), shape).tocsr()
    if matrix.nnz < len(given):
        keys = row[colons] * width + index
        order = np.argsort(keys, kind="stable")
        again = colons[order[1:][np.diff(keys[order]) == 0]].min() - 1
        raise tokens.error(again, f"index {tokens.word(again)} is given twice")
    matrix.eliminate_zeros()
    return matrix
