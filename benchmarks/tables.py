"""Rows of results as text: a line for the terminal, and the Markdown tables of the docs."""

from dataclasses import replace

from benchmarks.results import FLOOR, OURS, PRODUCTS_ALONE, Row, by_case

TIMES = "\N{MULTIPLICATION SIGN}"
HEADLINES = {
    ("heap", "products, mean"): "`GraphSAGE` on `products`",
    ("heap", "reddit, mean"): "`GraphSAGE` on `reddit`",
    ("models_heap", "own model"): "Your own model on `products`",
    ("models_heap", "mag"): "Your `to_hetero` model on `mag`",
}
_PEER_NAMES = {"expert": "expertly tuned PyG", "stock": "stock PyG", "trimmed": "trimmed PyG"}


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


def is_lost(row: Row, case: list[Row]) -> bool:
    return _is_peer(row) and (ratio(row, case) or 1) < 1


def cell(row: Row, case: list[Row], *, targets: bool = False) -> str:
    """Targets are the developers' concern, so the terminal shows them and the docs do not."""
    if row.value is None:
        return "none"
    text, found = figure(row.value), ratio(row, case)
    if found is None:
        return text
    # Against a bound, the telling figure is how many times it we take.
    bound = row.contender in (FLOOR, PRODUCTS_ALONE)
    remarks = [f"ours is {1 / found:.2f}{TIMES} this" if bound else f"{found:.2f}{TIMES}"]
    if is_lost(row, case):
        remarks.append("**lost**")
    if targets and row.target:
        goal = f"{1 / row.target if bound else row.target:.3g}{TIMES}"
        remarks.append(f"target {goal} {'missed' if found < row.target else 'met'}")
    return f"{text} ({', '.join(remarks)})"


def line(case: list[Row]) -> str:
    cells = "; ".join(f"{row.contender} {cell(row, case, targets=True)}" for row in _shown(case))
    return f"{case[0].case} [{case[0].unit}]: {cells}"


def section_table(rows: list[Row]) -> str:
    """One section: a row for each case, a column for each contender, and the notes below."""
    cases = [_shown(case) for case in by_case(rows).values()]
    columns = list(dict.fromkeys(row.column for case in cases for row in case))
    columns.sort(key=lambda column: column == FLOOR)
    units = {case[0].unit for case in cases}
    body = []
    for case in cases:
        cells = {row.column: _named_cell(row, case) for row in case}
        name = case[0].case if len(units) == 1 else f"{case[0].case} ({case[0].unit})"
        body.append([name, *(cells.get(column, "") for column in columns)])
    notes: dict[str, dict[str, None]] = {}
    for row in rows:
        if row.note and row.section != "aggregation":  # there, the CSV says who refused a dtype
            notes.setdefault(row.note, {})[row.column] = None
    table = _markdown([f"Case ({units.pop()})" if len(units) == 1 else "Case", *columns], body)
    remarks = (f"{', '.join(who)}: {note}." for note, who in notes.items())
    return "\n\n".join([table, *remarks, _processors({case[0].case: case for case in cases})])


def losses_table(rows: list[Row]) -> str:
    """Every case that we lose."""
    body = [
        [section, f"{name} ({row.unit})", row.contender, cell(row, case)]
        for (section, name), case in by_case(rows).items()
        for row in _shown(case)
        if is_lost(row, case)
    ]
    return _markdown(["Section", "Case", "Against", "Result"], body) if body else "None."


def headline_table(rows: list[Row]) -> str:
    """The steps with the heap kept: our lead over the best peer, and over stock PyG."""
    measured = by_case(rows)
    cases = {name: measured[key] for key, name in HEADLINES.items() if key in measured}
    body = []
    for name, case in cases.items():
        ms, best = {row.column: row.value for row in case}, best_peer(case)
        peer = best.column if best else ""
        pairs = (peer, OURS), ("stock", OURS), ("stock", "layer swapped")
        gains = [
            f"{ms[slow] / ms[fast]:.1f}{TIMES}" if ms.get(slow) and ms.get(fast) else "not run"
            for slow, fast in pairs
        ]
        gains[0] += f" ({_PEER_NAMES.get(peer, peer)})" * bool(peer)
        body.append([name, f"{figure(ms[OURS])} ms", *gains])
    header = ["Training step", "Time", "Over the best peer run", "Over stock PyG"]
    table = _markdown([*header, "Swapping only the layer, over stock PyG"], body)
    alone = [name for name, case in cases.items() if all(row.column != "DGL" for row in case)]
    caveat = f" DGL, which can be faster than PyG, was not run for: {'; '.join(alone)}."
    return f"{table}\n\n{_processors(cases)}{caveat * bool(alone)}" if cases else "Not measured."


def _processors(cases: dict[str, list[Row]]) -> str:
    """Where the cases ran. Figures from different processors must not pass for one run."""
    names: dict[str, list[str]] = {}
    for name, case in cases.items():
        names.setdefault(case[0].hardware, []).append(name)
    if len(names) == 1:
        return f"Measured on {next(iter(names))}."
    return " ".join(f"Measured on {where}: {'; '.join(what)}." for where, what in names.items())


def setup_list(rows: list[Row]) -> str:
    setups = dict.fromkeys((row.hardware, row.versions, row.date) for row in rows)
    return "\n".join(f"- {hardware}; {versions}; {date}." for hardware, versions, date in setups)


def _is_peer(row: Row) -> bool:
    return row.column not in (FLOOR, PRODUCTS_ALONE, "layer swapped") and not (
        row.contender.startswith(OURS) or row.section in ("growth", "threads", "serial", "standing")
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


def _named_cell(row: Row, case: list[Row]) -> str:
    return f"{cell(row, case)} {row.contender.partition(': ')[2]}".strip()


def _markdown(header: list[str], body: list[list[str]]) -> str:
    rows = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
