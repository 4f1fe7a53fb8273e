"""The chart: the headline's steps in ms, and below them every case against its best peer."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.results import FLOOR, OURS, Row, by_case
from benchmarks.tables import HEADLINES, TIMES, best_peer, figure, ratio

_BARS = {
    "stock": "PyG, stock",
    "expert": "PyG, expertly tuned",
    "DGL": "DGL",
    "DGL GraphBolt": "DGL, GraphBolt",
    "layer swapped": "ours, only the layer",
    OURS: "ours, whole step",
}
_STRIPS = {
    "aggregation": "aggregation",
    "layer": "one layer",
    "lstm": "LSTM layer",
    "edge_features": "pool with edge features",
    "sampler": "sampler",
    "step": "step",
    "models": "own models",
    "temporal": "step with times",
    "sparse": "step, sparse features",
    "inference": "inference",
    "memory": "memory of a step",
}
_BLUE, _RED, _GREY = "#1f63b5", "#d1432f", "#9aa0a8"
_COLOURS = {OURS: _BLUE, "layer swapped": "#8db8e8"}


def draw(rows: list[Row], path: Path) -> None:
    cases = by_case(row for row in rows if row.contender != FLOOR)
    chart = Figure(figsize=(11, 6.6), layout="constrained")
    upper, lower = chart.subfigures(2, 1, squeeze=False, hspace=0.05).flat
    upper.suptitle(
        "One training step with the heap kept, in ms (shorter is better)", fontweight="bold"
    )
    steps = [key for key in HEADLINES if key in cases]
    panels = upper.subplots(1, max(len(steps), 1), sharey=True, squeeze=False).flat
    for axes, key in zip(panels, steps, strict=False):
        _bars(axes, key[1], cases[key])
    lower.suptitle(
        "Layers, samplers and steps: the best peer's figure over ours (red: we lose)",
        fontweight="bold",
    )
    _strips(lower.subplots(), cases)
    drawn = (row for row in rows if row.section in _STRIPS)
    lower.supxlabel("; ".join(dict.fromkeys(row.hardware for row in drawn)), fontsize=8)
    chart.savefig(path, dpi=110, metadata={"Software": None})


def _bars(axes: Axes, title: str, case: list[Row]) -> None:
    ms = {row.column: row.value for row in case if row.value}
    values = [ms.get(name, 0) for name in _BARS]
    colours = [_COLOURS.get(name, _GREY) for name in _BARS]
    bars = axes.barh(list(_BARS.values()), values, color=colours)
    axes.bar_label(bars, [figure(value) if value else "not run" for value in values], padding=3)
    axes.set(
        title=title, xticks=[], xlim=(0, 1.25 * max(values) or 1), ylim=(len(_BARS) - 0.5, -0.5)
    )
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False)


def _strips(axes: Axes, cases: dict[tuple[str, str], list[Row]]) -> None:
    measured = {section for section, _ in cases}
    strips = {section: label for section, label in _STRIPS.items() if section in measured}
    for place, section in enumerate(strips):
        gains = [
            gain
            for (name, _), case in cases.items()
            if name == section and (peer := best_peer(case)) and (gain := ratio(peer, case))
        ]
        colours = [_RED if gain < 1 else _BLUE for gain in gains]
        axes.scatter(gains, [place] * len(gains), color=colours, alpha=0.6, linewidths=0, s=45)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}{TIMES}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(strips)), list(strips.values()))
    axes.set_ylim(len(strips) - 0.5, -0.5)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
