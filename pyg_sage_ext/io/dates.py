"""Dates and times, as people and programs write them, into seconds since 1970."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

import numpy as np

DAY = 86_400

_TIME = re.compile(
    r"(?:T|,?\s+)([01]?\d|2[0-4]):([0-5]\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?)?$",
    re.IGNORECASE,
)
_SHAPE = re.compile(r"\d{8}|(?=.*\d)\w{1,9}([-/., ]+\w{1,9}){1,3}")
_PLAIN = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%Y%m%d", "%Y-%m"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y", "%b %Y", "%B %Y"),
    *("%a %d %b %Y", "%A %d %B %Y", "%A %B %d %Y"),
)
_ORDERED = {
    True: ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y", "%d.%m.%y"),
    False: ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"),
}


def date_seconds(cells: Sequence[str], day_first: bool | None = None) -> np.ndarray:
    """Seconds since 1970 for each cell, or NaN if it is no date. A time without a zone is UTC.
    `day_first` says how to read 01/02/2024 if no other cell does."""
    order = shown_order(cells)
    order = day_first if order is None else order
    for cell in cells if order is None else ():
        if _day(cell, True) != _day(cell, False):
            raise ValueError(
                f"{cell!r} may start with the day or with the month, and no other date shows "
                "which. Write the dates as year-month-day, such as 2024-01-31."
            )
    return np.array([_seconds(cell, bool(order)) for cell in cells], np.float64)


def shown_order(cells: Sequence[str]) -> bool | None:
    """Whether the day stands before the month, if cells such as 31/01/2024 show that."""
    lead = sum((_day(cell, False) is None) - (_day(cell, True) is None) for cell in cells)
    return lead > 0 if lead else None


def is_date(cell: str) -> bool:
    return _day(cell, True) is not None or _day(cell, False) is not None


def _seconds(cell: str, day_first: bool) -> float | None:
    day = _day(cell, day_first)
    if day is None or not (time := _TIME.search(cell)):
        return day
    hour, minute, second, half, sign, zone_hours, zone_minutes = time.groups("0")
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half.upper() == "PM")
    zone = (int(zone_hours) * 60 + int(zone_minutes)) * (-1 if sign == "-" else 1)
    return day + (hours * 60 + int(minute) - zone) * 60 + float(second.replace(",", "."))


def _day(cell: str, day_first: bool) -> float | None:
    if len(cell) > 60:
        return None
    time = _TIME.search(cell) if ":" in cell else None
    day = cell[: time.start()] if time else cell
    return _midnight(day, day_first) if _SHAPE.fullmatch(day) else None


@lru_cache(maxsize=1 << 16)  # Parsing is slow, and a column of times has few distinct days.
def _midnight(day: str, day_first: bool) -> float | None:
    day = re.sub(r",|(?<=\d)(st|nd|rd|th)\b", "", day)
    for layout in (*_PLAIN, *_ORDERED[day_first]):
        try:
            parsed = datetime.strptime(day, layout)
        except ValueError:
            continue
        return (parsed - datetime(1970, 1, 1)).total_seconds()
    return None
