"""Rows of results as text: a line for the terminal, and the Markdown tables of the docs."""

import statistics
from dataclasses import replace

from benchmarks.peers.job import STEPS
from benchmarks.results import FLOOR, OURS, PRODUCTS_ALONE, WHOLE_JOB, Row, by_case

TIMES = "\N{MULTIPLICATION SIGN}"
HEADLINES = {
    ("step", "products, mean"): "`GraphSAGE` on `products`",
    ("step", "reddit, mean"): "`GraphSAGE` on `reddit`",
    ("models", "own model"): "Your own model on `products`",
    ("models", "mag"): "Your `to_hetero` model on `mag`",
}
PARTS = {
    "aggregation": "One aggregation",
    "layer": "One `SAGEConv`",
    "lstm": "One `LSTMSAGEConv`",
    "edge_features": "One pool with `edge_dim`",
    "sampler": "Sampling a batch",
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
    text = f"{row.value:.0f}" if row.unit == "count" else figure(row.value)
    if (found := ratio(row, case)) is None or (row.section == "job" and row.unit != "s"):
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
    """One section: a row for each case, a column for each contender, and the notes below. The
    bounds are the developers' concern, and stay in the terminal and the CSV."""
    rows = [row for row in rows if row.contender not in (FLOOR, PRODUCTS_ALONE)]
    cases = [_shown(case) for case in by_case(rows).values()]
    columns = list(dict.fromkeys(row.column for case in cases for row in case))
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


def parts_table(rows: list[Row]) -> str:
    """For each part that has many cases, the spread of our lead over each case's best peer."""
    cases, body = by_case(rows), []
    for section, name in PARTS.items():
        own = [case for (each, _), case in cases.items() if each == section]
        leads = [lead for case in own if (peer := best_peer(case)) and (lead := ratio(peer, case))]
        if leads:
            spread = (f"{pick(leads):.2f}{TIMES}" for pick in (min, statistics.median, max))
            body.append([name, str(len(leads)), str(sum(lead < 1 for lead in leads)), *spread])
    header = ["Over the best peer", "Cases", "Lost", "Least", "Median", "Most"]
    where = {name: case for (each, _), case in cases.items() if (name := PARTS.get(each))}
    return f"{_markdown(header, body)}\n\n{_processors(where)}"


def job_table(rows: list[Row]) -> str:
    """The whole job's time for each contender, and how much of it is training."""
    cases = {name: case for (section, name), case in by_case(rows).items() if section == "job"}
    if WHOLE_JOB not in cases:
        return "Not measured."
    names = [_PEER_NAMES.get(row.contender, row.contender) for row in cases[WHOLE_JOB]]
    body = [
        [title, *(cell(row, cases[name]) for row in cases[name])]
        for name, title in ((WHOLE_JOB, "From files to predictions"), (STEPS, "Its training steps"))
    ]
    return _markdown(["Seconds", *names], body)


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


def gains_table(rows: list[Row]) -> str:
    """For each of a user's layers and norms, our lead over stock PyG."""
    body = [
        [name, f"{ratio(row, case):.1f}{TIMES}"]
        for (section, name), case in by_case(rows).items()
        for row in case
        if section == "own_layers" and row.column == "stock"
    ]
    return _markdown(["Layers and norm", "Over stock PyG"], body) if body else "Not measured."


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
        row.contender.startswith(OURS) or row.section == "standing"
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
