"""Column moments, against numpy's."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from pgmbm.ir.moments import column_deviations, column_moments, pooled
from pgmbm.ir.rows import sparse_rows
from pgmbm.ir.units import Unit, Units


def awkward_rows(dtype):
    rng = np.random.default_rng(0)
    rows = (rng.integers(256, size=(30, 3)) * (rng.random((30, 3)) < 0.6)).astype(dtype)
    if dtype is float:
        rows[:, 0] += 1e9
        rows[:7, 1] = np.nan
    return rows


@pytest.mark.parametrize("container", ["array", "frame", "csr", "coo"])
@pytest.mark.parametrize("dtype", [np.uint8, float])
def test_column_deviations(container, dtype):
    rows = awkward_rows(dtype)
    data = {
        "array": rows,
        "frame": pd.DataFrame(rows, columns=list("abc"))[list("cab")],
        "csr": sparse.csr_matrix(rows),
        "coo": sparse.coo_array(rows),
    }[container]
    found = column_deviations(Units.listed(dict.fromkeys("abc", Unit())), data)
    np.testing.assert_allclose(found, np.nanstd(rows, axis=0), rtol=1e-7)


@pytest.mark.parametrize("container", [np.asarray, lambda x: sparse_rows(sparse.csr_array(x))])
def test_parts_pool_to_the_whole_even_if_one_lacks_a_column(container):
    rows = awkward_rows(float)
    found = pooled((column_moments(container(part)) for part in np.split(rows, [5, 9, 20])), 3)
    assert found.mass.tolist() == [30, 23, 30]
    np.testing.assert_allclose(found.mean, np.nanmean(rows, axis=0), rtol=1e-12)
    np.testing.assert_allclose(found.variance, np.nanvar(rows, axis=0), rtol=1e-7)
