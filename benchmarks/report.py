"""Draw the chart beside a CSV of results, and rewrite the pages' tables from it."""

import argparse
import re
from pathlib import Path

from benchmarks import ROOT, results, sections, tables
from benchmarks.chart import draw
from benchmarks.results import Row
from pyg_sage_ext.io.atomic import replacing

PUBLISHED = ROOT / "docs" / "benchmarks" / "results.csv"
PAGES = (
    *(ROOT / "docs" / f"{name}.md" for name in ("benchmarks", "performance", "own-models")),
    ROOT / "README.md",
)

_MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SUMMARIES = {
    "setup": tables.setup_list,
    "headline": tables.headline_table,
    "parts": tables.parts_table,
    "whole_job": tables.job_table,
    "gains": tables.gains_table,
}


def render(page: str, rows: list[Row]) -> str:
    """Fill in what stands between ``<!-- results: NAME -->`` and ``<!-- end -->``."""

    def fill(marked: re.Match[str]) -> str:
        name = marked[2]
        if name not in (known := (*_SUMMARIES, *sections.NAMES)):
            raise ValueError(f"There is no table {name!r}. Choose from {', '.join(known)}.")
        chosen = [row for row in rows if name in _SUMMARIES or row.section == name]
        table = _SUMMARIES.get(name, tables.section_table)(chosen) if chosen else "Not measured."
        return f"{marked[1]}{table}\n{marked[3]}"

    return _MARKED.sub(fill, page)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES, metavar="PAGE")
    parser.add_argument("--csv", type=Path, default=PUBLISHED, help="default: the published one")
    options = parser.parse_args(arguments)
    if not options.csv.is_file():
        parser.error(f"there is no file {options.csv}; `python -m benchmarks --out DIR` writes one")
    rows = results.read(options.csv)
    draw(rows, options.csv.with_name("chart.png"))
    for page in options.pages:
        with replacing(page) as temporary:
            temporary.write_text(render(page.read_text("utf-8"), rows), "utf-8")


if __name__ == "__main__":
    main()
