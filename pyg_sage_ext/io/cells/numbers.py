"""Numbers as people write them: with either decimal mark, thousands separators, and units."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pyg_sage_ext.io.cells.spelling import is_missing

YES, NO = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
FLAGS = dict.fromkeys(YES, 1.0) | dict.fromkeys(NO, 0.0)
LARGEST = float(np.finfo(np.float32).max)

_SWAPPED = str.maketrans(".,", ",.")
_PLAIN = str.maketrans("\u2212\u00a0\u202f\u2019", "-  '")
_GROUPED = re.compile(r"[-+]?[1-9](\d{0,2}([, ']\d{3})+|\d?(,\d\d)+,\d{3})(\.\d*)?")
# A currency, the apostrophe of a spreadsheet's text, or any short mark before a fraction. Before a
# whole number, such a mark more often makes a name, as in Zone 3.
_PREFIX = r"[$€£¥₹%']|[A-Z]{1,2}\$|Rs\.?|(?:[(~]|[^\W\d]{1,3}(?= ))(?= ?[-\d.,]{1,20}[.,]\d)"
_AMOUNT = re.compile(rf"([-+]?)(?:({_PREFIX}) ?)?([-+]?[.,]?\d(?:[\d.,]|[ ']\d)*(?:[eE][-+]?\d+)?)")
_UNIT = re.compile(r"[^\d\0]{0,20}| ?[ck]?m[23]|/(5|10|100)")
# Marks that need not stand in every cell. Accountants put negative amounts in brackets.
_DIVISORS = dict.fromkeys("$€£¥₹'", 1) | {"%": 100, "()": -1}
_CLOCK = re.compile(r"(\d{1,4})((?::[0-5]\d){1,2}) ?([AP]M)?", re.IGNORECASE)


@dataclass
class Numerals:
    """What the distinct cells of a column are worth with a decimal point and with a decimal
    comma. NaN is no number. The other fields hold the cells that are more than plain digits."""

    point: np.ndarray
    comma: np.ndarray
    missing: np.ndarray
    flags: dict[int, str]  # yes, no and the like, in lower case
    units: dict[int, str]

    @staticmethod
    def of(texts: list[str]) -> "Numerals":
        commas, points = (np.array([mark in text for text in texts]) for mark in ",.")
        plain = _plain_numbers([t.replace(",", ".") for t in texts] if commas.any() else texts)
        # With the other decimal mark, 1.234 is a thousand times as much, and 1.5 is no number.
        other = np.full(len(texts), np.nan)
        small = np.flatnonzero((commas | points) & (np.abs(plain) >= 1) & (np.abs(plain) < 1000))
        groups = [p for p in small.tolist() if texts[p][-4:-3] in ".," and texts[p][-3:].isdigit()]
        other[groups] = np.round(plain[groups] * 1000)
        point, comma = np.where(commas, other, plain), np.where(points, other, plain)
        found = Numerals(point, comma, np.zeros(len(texts), bool), {}, {})
        for place in np.flatnonzero(np.isnan(plain)).tolist():
            text = texts[place]
            if is_missing(text):
                found.missing[place] = True
            elif text.lower() in FLAGS:
                found.flags[place] = text.lower()
            elif amount := _amount(text):
                point[place], comma[place], unit = amount
                if unit:
                    found.units[place] = unit
        return found

    @property
    def is_number(self) -> np.ndarray:
        return ~(np.isnan(self.point) & np.isnan(self.comma))

    def needing(self, mark: str) -> np.ndarray:
        """The cells that are numbers only with the decimal `mark`, as 0,5 is and 1,234 is not."""
        return self.is_number & np.isnan(self.comma if mark == "." else self.point)

    def values(self, mark: str | None) -> np.ndarray:
        values = (self.comma if mark == "," else self.point).copy()
        values[list(self.flags)] = [FLAGS[flag] for flag in self.flags.values()]
        return values


def separates_thousands(texts: list[str], numerals: Numerals, mark: str) -> bool:
    """Whether a cell such as 1.234,5 shows that the other mark than `mark` separates thousands."""
    other = mark.translate(_SWAPPED)
    return any(other in texts[place] for place in np.flatnonzero(numerals.needing(mark)).tolist())


def plain_number(text: str) -> float:
    """NaN unless `text` is a finite number as programs write it."""
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if -LARGEST <= number <= LARGEST and "_" not in text else math.nan


def _plain_numbers(texts: list[str]) -> np.ndarray:
    """`plain_number` of each, several times as fast if all are numbers or empty."""
    with suppress(ValueError):
        values = np.array([text or "nan" for text in texts], object).astype(np.float64)
        if "_" not in "".join(texts):
            return np.where(np.abs(values) <= LARGEST, values, np.nan)
    return np.fromiter(map(plain_number, texts), np.float64, len(texts))


def _grouped(text: str) -> float:
    return plain_number(re.sub("[, ']", "", text) if _GROUPED.fullmatch(text) else text)


def _amount(text: str) -> tuple[float, float, str] | None:
    """A cell's worth with a decimal point and with a decimal comma, and its unit."""
    if clock := _CLOCK.fullmatch(text):  # In its last unit, which may be minutes or seconds.
        worth = int(clock[1]) % 12 + 12 * (clock[3][0] in "Pp") if clock[3] else int(clock[1])
        for part in clock[2].split(":")[1:]:
            worth = 60 * worth + int(part)
        return worth, worth, "0" + ":00" * text.count(":")
    text = text if text.isascii() else text.translate(_PLAIN)
    if not (match := _AMOUNT.match(text)) or not _UNIT.fullmatch(text, match.end()):
        return None
    digits, unit = match[1] + match[3], (match[2] or "") + text[match.end() :].strip()
    point, comma = _grouped(digits), _grouped(digits.translate(_SWAPPED))
    if unit in _DIVISORS:
        return point / _DIVISORS[unit], comma / _DIVISORS[unit], ""
    if math.isnan(point) and math.isnan(comma):
        return None
    singular = unit.removesuffix("s") if len(unit) > 2 else unit
    return point, comma, singular
