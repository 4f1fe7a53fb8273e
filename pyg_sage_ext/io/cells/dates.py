"""Dates and times, as people and programs write them, into seconds since 1970."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np

DAY = 86_400

_LONGEST = 60  # No date is longer, which bounds the time that the patterns take.
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?Z?)?", re.ASCII)
_TIME = re.compile(
    r"(?:T|,?\s+)([01]?\d|2[0-4]):([0-5]\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?)?$",
    re.IGNORECASE,
)
_LAYOUTS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%Y%m%d", "%Y-%m"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y", "%b %Y", "%B %Y"),
    *("%a %d %b %Y", "%A %d %B %Y", "%A %B %d %Y"),
)
_MONTH_FIRST = ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y")
_DAY_FIRST = ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y", "%d.%m.%y")


def date_readings(texts: Sequence[str]) -> np.ndarray:
    """[cells, 2]: the seconds if the month stands before the day, and if the day stands first.
    NaN is no date, and a time without a zone is UTC."""
    seconds = np.full((len(texts), 2), np.nan)
    standard = [place for place, text in enumerate(texts) if _ISO.fullmatch(text)]
    with suppress(ValueError):  # Such as 30 February, which the slow way then finds.
        moments = np.array([texts[place].rstrip("Z") for place in standard], "datetime64[us]")
        seconds[standard] = moment_seconds(moments)[:, None]
    if rest := np.flatnonzero(np.isnan(seconds[:, 0])).tolist():
        seconds[rest] = [_readings(texts[place]) for place in rest]
    return seconds


def shown_order(readings: np.ndarray) -> bool | None:
    """Whether the day stands before the month, if cells such as 31/01/2024 show that."""
    not_month_first, not_day_first = np.isnan(readings).sum(0).tolist()
    return None if not_month_first == not_day_first else not_month_first > not_day_first


def moment_seconds(moments: np.ndarray) -> np.ndarray:
    """Of datetime64 values."""
    return (moments.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def is_date(text: str) -> bool:
    return not text.isdecimal() and any(seconds == seconds for seconds in _readings(text))


def _readings(text: str) -> tuple[float, float]:
    if len(text) > _LONGEST:
        return np.nan, np.nan
    if not (time := ":" in text and _TIME.search(text)):
        return _midnights(text)
    hour, minute, second, half, sign, zone_hours, zone_minutes = time.groups("0")
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half.upper() == "PM")
    zone = (int(zone_hours) * 60 + int(zone_minutes)) * (-1 if sign == "-" else 1)
    later = (hours * 60 + int(minute) - zone) * 60 + float(second.replace(",", "."))
    month_first, day_first = _midnights(text[: time.start()])
    return month_first + later, day_first + later


@lru_cache(maxsize=1 << 16)  # A column of times has few distinct days.
def _midnights(day: str) -> tuple[float, float]:
    day = " ".join(re.sub(r",|(?<=\d)(st|nd|rd|th)\b", "", day).split())
    shape = re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", day))
    return _midnight(day, _layouts(shape, False)), _midnight(day, _layouts(shape, True))


@lru_cache(maxsize=1 << 10)
def _layouts(shape: str, day_first: bool) -> list[str]:
    """Those with digits and letters where a cell of this `shape` has them. Trying one is slow."""
    layouts = (*_LAYOUTS, *(_DAY_FIRST if day_first else _MONTH_FIRST))
    return [x for x in layouts if re.sub("%.", "a", re.sub("(%[Yymd])+", "9", x)) == shape]


def _midnight(day: str, layouts: list[str]) -> float:
    for layout in layouts if len(day) == 8 or not day.isdecimal() else ():
        with suppress(ValueError):
            return (datetime.strptime(day, layout) - datetime(1970, 1, 1)).total_seconds()
    return np.nan
