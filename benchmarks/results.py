"""Results as rows of a CSV file: one row for each contender in each case."""

import csv
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from pyg_sage_ext.io.atomic import replacing

OURS = "ours"
PRODUCTS_ALONE = "matrix products alone"
WHOLE_JOB = "whole job"
FLOOR = "floor"  # what the machine's limits imply; computed, not timed


@dataclass
class Row:
    section: str
    case: str
    contender: str
    value: float | None  # the median; None if the contender could not take part
    unit: str = "ms"
    runs: int = 1
    low: float | None = None
    high: float | None = None
    target: float | None = None  # the least that this row's value over ours should be
    note: str = ""
    hardware: str = ""
    versions: str = ""
    date: str = ""

    @property
    def column(self) -> str:
        """The contender without the detail that may follow a colon, as in "stock: 2 workers"."""
        return self.contender.partition(": ")[0]


_NUMBERS = ("value", "low", "high", "target")


def timed_rows(
    section: str,
    case: str,
    times: Mapping[str, list[float]],
    targets: Mapping[str, float] | None = None,
) -> list[Row]:
    """Rows for what `timing.measure` returned."""
    targets = targets or {}
    return [
        Row(section, case, name, statistics.median(ms), "ms", len(ms), min(ms), max(ms), target)
        for name, ms in times.items()
        for target in [targets.get(name)]
    ]


def fastest_row(section: str, case: str, name: str, times: Mapping[int, list[float]]) -> Row:
    """A contender at its best number of loader workers. `times` is keyed by that number."""
    workers = min(times, key=lambda count: statistics.median(times[count]))
    detail = f": {workers} worker{'s' * (workers > 1)}" if workers else ""
    return timed_rows(section, case, {name + detail: times[workers]})[0]


def by_case(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        cases.setdefault((row.section, row.case), []).append(row)
    return cases


def read(path: Path) -> list[Row]:
    with open(path, encoding="utf-8", newline="") as file:
        records: list[dict] = list(csv.DictReader(file))
    for record in records:
        record.update({key: float(record[key]) if record[key] else None for key in _NUMBERS})
        record["runs"] = int(record["runs"])
    return [Row(**record) for record in records]


def write(path: Path, rows: Iterable[Row]) -> None:
    with replacing(path) as temporary, open(temporary, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [field.name for field in fields(Row)], lineterminator="\n")
        writer.writeheader()
        for record in map(asdict, rows):
            numbers = {key: f"{record[key]:.5g}" for key in _NUMBERS if record[key] is not None}
            writer.writerow(record | numbers)


def update(path: Path, rows: list[Row], *, whole_sections: bool) -> None:
    """Replace the cases that `rows` hold. With `whole_sections`, their sections keep no others."""
    dropped = {row.section for row in rows} if whole_sections else set()
    kept = [row for row in read(path) if row.section not in dropped] if path.exists() else []
    write(path, (row for case in (by_case(kept) | by_case(rows)).values() for row in case))
