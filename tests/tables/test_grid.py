"""Which rows below a header are data."""

import warnings

import numpy as np
import pytest

from pgmbm import PgmbmWarning
from pgmbm.tables.files.data_file import read_cells

#: The counts sum to 135, with mean 22.5 and deviation 13.46; the weights have mean 51.5.
SALES = "north,12,50.5\nsouth,31,48.0\nnorth,7,55.5\nsouth,44,53.0\nnorth,18,49.5\nsouth,23,52.5\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "t.csv").write_text(text)
        return read_cells(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize(
    "footer",
    [
        ",135,51.5",
        "Yhteensa,135,51.5",
        "Total (6 rows),135,51.5",
        "Overall,22.5,51.5",
        "Total,135,\nStd dev,13.46,2.70",
        "Mean,22.5,51.5\nSD,13.46,2.7\nN,6,6",
        "Total,=SUM(B2:B7),",
        "```",
    ],
)
def test_rows_of_statistics_are_no_data(read, footer):
    with pytest.warns(PgmbmWarning, match="line 8: left out"):
        cells = read(f"region,n,kg\n{SALES}{footer}\n")
    assert cells.column(1).numbers().tolist() == [12, 31, 7, 44, 18, 23]


@pytest.mark.parametrize(
    "rows",
    [
        SALES + "east,22.5,51.5",
        SALES + "Max,7,48.0",
        "average,3,1\nlow,5,2\nhigh,2,2\nlow,1,7\naverage,4,1\naverage,9,1",
        "ok,1,0\nTotal loss,1,0\nok,4,1\nok,2,1",
        "ok,1,\nok,2,\nTotal loss,3,\nok,4,\nTotal loss,9,\nok,1,",
        'a,x,y\nb,x,y\na,x,z\nb,"two\nlines",z\na,x,y\nb,x,z\nc,,',
    ],
)
def test_data_that_resembles_a_footer_is_kept(read, rows):
    with warnings.catch_warnings(action="error"):
        cells = read(f"name,n,kg\n{rows}\n")
    assert len(cells) == rows.count(",") // 2


def test_a_subtotal_may_sum_one_row(read):
    with pytest.warns(PgmbmWarning, match="line 3: left out this row of totals and 2 more"):
        cells = read("area,n\nEast,4\nEast Total,4\nWest,2\nWest,5\nTotal West,7\nGrand Total,11\n")
    assert cells.column(1).numbers().tolist() == [4, 2, 5]


def test_a_long_table_may_have_total_as_a_label(read):
    counts = np.random.default_rng(0).integers(1, 99, 30_000)
    rows = (f"{('Men', 'Women', 'Total')[i % 3]},{n}\n" for i, n in enumerate(counts))
    assert len(read("sex,rate\n" + "".join(rows))) == len(counts)


def test_a_title_above_no_header_is_announced(read):
    with pytest.warns(PgmbmWarning, match="passed over 'customer' as a title"):
        read("customer\n" + "Li, Bo\nKim, Cy\nLi, Cy\nKim, Bo\n" * 3)


def test_a_possible_header_below_a_blank_line_is_announced(read):
    with pytest.warns(PgmbmWarning, match="line 4: read 'town, colour' as data"):
        read("Made by,Ann\nOn,Monday\n\ntown,colour\nOslo,blue\nOslo,red\nRome,red\nLima,blue\n")
