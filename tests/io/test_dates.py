import math

import pytest

from pyg_sage_ext.io.dates import date_seconds

MIDNIGHT = 1_706_659_200  # 31 January 2024


@pytest.mark.parametrize(
    "cell, seconds",
    [
        *((day, 0) for day in ("2024-01-31", "2024/1/31", "20240131", "31.01.2024", "1/31/24")),
        *((day, 0) for day in ("31/01/2024", "31-Jan-24", "January 31, 2024", "31 Jan 2024")),
        ("2024-01-31 00:01", 60),
        ("2024-01-31T01:00:02.5Z", 3602.5),
        ("2024-01-31 01:00:00+02", -3600),
        ("2024-01-31T00:00:00-05:30", 19800),
        ("1/31/2024 12:05 AM", 300),
        ("1/31/2024 1:00:00 pm", 46800),
    ],
)
def test_a_date_is_read_however_it_is_written(cell, seconds):
    assert date_seconds([cell]).tolist() == [MIDNIGHT + seconds]


@pytest.mark.parametrize("cell", ["", "May", "2024", "2024-02-30", "1.2.3", "12:30", "18-25"])
def test_other_text_is_no_date(cell):
    assert math.isnan(date_seconds([cell])[0])


def test_the_order_of_day_and_month_is_shown_or_given_and_never_guessed():
    february = MIDNIGHT + 86_400
    assert date_seconds(["01/02/2024", "31/01/2024"])[0] == february
    assert date_seconds(["02/01/2024", "01/31/2024"], day_first=True)[0] == february
    assert date_seconds(["01/02/2024"], day_first=True)[0] == february
    with pytest.raises(ValueError, match="'01/02/2024' may start with the day or with the month"):
        date_seconds(["2024-01-31", "01/02/2024"])
