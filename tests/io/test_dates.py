import pytest

from pyg_sage_ext.io.cells.columns import read_columns, read_times
from pyg_sage_ext.io.cells.dates import is_date
from pyg_sage_ext.io.cells.spelling import CellError, Spelling

MIDNIGHT = 1_706_659_200  # 31 January 2024


@pytest.mark.parametrize(
    "cell, seconds",
    [
        *((day, 0) for day in ("2024-01-31", "2024/1/31", "20240131", "31.01.2024", "1/31/24")),
        *((day, 0) for day in ("31/01/2024", "31-Jan-24", "January 31, 2024", "31 Jan 2024")),
        ("Wed, 31st Jan 2024", 0),
        ("2024-01-31 00:01", 60),
        ("2024-01-31 00:00:00.25", 0.25),
        ("2024-01-31T01:00:02.5Z", 3602.5),
        ("2024-01-31 01:00:00+02", -3600),
        ("2024-01-31T00:00:00-05:30", 19800),
        ("1/31/2024 12:05 AM", 300),
        ("1/31/2024 1:00:00 pm", 46800),
    ],
)
def test_a_date_is_read_however_it_is_written(cell, seconds):
    found = read_columns({"v": [cell]}, Spelling(), {"v": "date"})["v"]
    assert found.values.tolist() == [MIDNIGHT + seconds]


@pytest.mark.parametrize("cell", ["", "May", "2024", "2024-02-30", "1.2.3", "12:30", "18-25"])
def test_other_text_is_no_date(cell):
    assert not is_date(cell)
    if cell:
        with pytest.raises(CellError, match="must be a date") as caught:
            read_times(["2024-01-31", cell], Spelling())
        assert caught.value.faults[0].index == 1


def test_the_order_of_day_and_month_is_shown_or_given_and_never_guessed():
    february = MIDNIGHT + 86_400
    assert read_times(["01/02/2024", "31/01/2024"], Spelling())[0] == february
    assert read_times(["02/01/2024", "01/31/2024"], Spelling(day_first=True))[0] == february
    assert read_times(["01/02/2024"], Spelling(day_first=True))[0] == february
    with pytest.raises(CellError, match="'01/02/2024', which may start with the day or with the"):
        read_times(["2024-01-31", "01/02/2024"], Spelling())
