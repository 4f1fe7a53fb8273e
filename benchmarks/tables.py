"""Rows of results as text: a line for the terminal, and the Markdown tables of the docs."""

from dataclasses import replace

from benchmarks.results import FLOOR, OURS, PRODUCTS_ALONE, Row, by_case

TIMES = "\N{MULTIPLICATION SIGN}"
_HEADLINES = ("products, mean", "reddit, mean", "reddit, meanpool", "reddit, maxpool")


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(row: Row, case: list[Row]) -> float | None:
    """The row's value over ours: above 1, we are ahead."""
    ours = next((other.value for other in case if other.contender == OURS), None)
    return row.value / ours if ours and row.value is not None and row.contender != OURS else None


def best_peer(case: list[Row]) -> Row | None:
    peers = [row for row in case if _is_peer(row) and row.value is not None]
    return min(peers, key=lambda row: row.value or 0, default=None)


def shortfall(row: Row, case: list[Row]) -> str:
    """Whether we lose to this row or miss its target, in a word or two."""
    found = ratio(row, case)
    if found is None:
        return ""
    if found < 1 and _is_peer(row):
        return "lost"
    return "missed" if row.target and found < row.target else ""


def cell(row: Row, case: list[Row]) -> str:
    if row.value is None:
        return "none"
    text, found = figure(row.value), ratio(row, case)
    if found is None:
        return text
    # Against a bound, the telling figure is how many times it we take.
    bound = row.contender in (FLOOR, PRODUCTS_ALONE)
    remarks = [f"ours is {1 / found:.2f}{TIMES} this" if bound else f"{found:.2f}{TIMES}"]
    if row.target:
        remarks.append(f"target {1 / row.target if bound else row.target:.3g}{TIMES}")
    if verdict := shortfall(row, case):
        remarks.append(f"**{verdict}**")
    return f"{text} ({', '.join(remarks)})"


def line(case: list[Row]) -> str:
    cells = "; ".join(f"{row.contender} {cell(row, case)}" for row in _shown(case))
    return f"{case[0].case} [{case[0].unit}]: {cells}"


def section_table(rows: list[Row]) -> str:
    """One section: a row for each case, a column for each contender, and the notes below."""
    cases = [_shown(case) for case in by_case(rows).values()]
    columns = list(dict.fromkeys(_column(row) for case in cases for row in case))
    columns.sort(key=lambda column: column == FLOOR)
    units = {row.unit for row in rows}
    body = []
    for case in cases:
        cells = {_column(row): _named_cell(row, case) for row in case}
        name = case[0].case if len(units) == 1 else f"{case[0].case} ({case[0].unit})"
        body.append([name, *(cells.get(column, "") for column in columns)])
    notes: dict[str, dict[str, None]] = {}
    for row in rows:
        if row.note and row.section != "aggregation":  # there, the CSV says who refused a dtype
            notes.setdefault(row.note, {})[row.contender] = None
    table = _markdown([f"Case ({units.pop()})" if len(units) == 1 else "Case", *columns], body)
    return "\n\n".join([table, *(f"{', '.join(who)}: {note}." for note, who in notes.items())])


def shortfalls_table(rows: list[Row]) -> str:
    """Every case that we lose, and every target that we miss."""
    body = [
        [section, f"{name} ({row.unit})", row.contender, cell(row, case)]
        for (section, name), case in by_case(rows).items()
        for row in _shown(case)
        if shortfall(row, case)
    ]
    return _markdown(["Section", "Case", "Against", "Result"], body) if body else "None."


def headline_table(rows: list[Row]) -> str:
    """The gain from swapping only the layer, apart from that of the whole pipeline."""
    comparisons = {
        "Layer swapped, over stock PyG": ("stock", "layer swapped"),
        "Whole pipeline, over stock PyG": ("stock", OURS),
        "Whole pipeline, over expertly tuned PyG": ("expert", OURS),
    }
    cases, body = by_case(rows), []
    for name in _HEADLINES:
        ms = {row.contender: row.value for row in cases.get(("step", name), [])}
        gains = [
            f"{slow / fast:.1f}{TIMES}" if slow and fast else ""
            for slow, fast in (map(ms.get, pair) for pair in comparisons.values())
        ]
        body += [[name, *gains]] * any(gains)
    return _markdown(["Training step", *comparisons], body)


def setup_list(rows: list[Row]) -> str:
    setups = dict.fromkeys((row.hardware, row.versions, row.date) for row in rows)
    return "\n".join(f"- {hardware}; {versions}; {date}." for hardware, versions, date in setups)


def _is_peer(row: Row) -> bool:
    return row.contender not in (FLOOR, PRODUCTS_ALONE, "layer swapped") and not (
        row.contender.startswith(OURS) or row.section in ("growth", "threads")
    )


def _shown(case: list[Row]) -> list[Row]:
    """Of aggregation's six peers, PyG's own and the fastest. Of other cases, everything."""
    best = best_peer(case)
    if case[0].section != "aggregation" or best is None:
        return case
    plain = [row for row in case if row.contender.startswith(OURS) or row.contender == "PyG"]
    plain = [replace(row, target=None) for row in plain]
    floor = [row for row in case if row.contender == FLOOR]
    return [*plain, replace(best, contender=f"best peer: {best.contender}"), *floor]


def _column(row: Row) -> str:
    return row.contender.partition(": ")[0]


def _named_cell(row: Row, case: list[Row]) -> str:
    return f"{row.contender.partition(': ')[2]} {cell(row, case)}".strip()


def _markdown(header: list[str], body: list[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
