"""The chart: three training steps in ms, and below them every case against its best peer."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.results import FLOOR, OURS, PRODUCTS_ALONE, Row, by_case
from benchmarks.tables import TIMES, best_peer, figure, ratio

_STEPS = ("products, mean", "reddit, mean", "reddit, maxpool")
_BARS = {
    "stock": "PyG, stock",
    "compiled": "PyG, torch.compile",
    "trimmed": "PyG, trim_to_layer",
    "expert": "PyG, expertly tuned",
    "layer swapped": "ours, only the layer",
    OURS: "ours, whole pipeline",
    PRODUCTS_ALONE: PRODUCTS_ALONE,
}
_STRIPS = {
    "aggregation": "aggregation",
    "layer": "one layer",
    "lstm": "LSTM layer",
    "sampler": "sampler",
    "step": "step",
    "heap": "step, heap kept",
    "sparse": "step, sparse features",
    "inference": "inference",
    "memory": "memory of a step",
}
_BLUE, _RED, _GREY = "#1f63b5", "#d1432f", "#9aa0a8"
_COLOURS = {OURS: _BLUE, "layer swapped": "#8db8e8", PRODUCTS_ALONE: "#33373d"}


def draw(rows: list[Row], path: Path) -> None:
    cases = by_case(row for row in rows if row.contender != FLOOR)
    chart = Figure(figsize=(11, 6.6), layout="constrained")
    upper, lower = chart.subfigures(2, 1, squeeze=False, hspace=0.05).flat
    upper.suptitle("One training step, in ms (shorter is better)", fontweight="bold")
    for axes, name in zip(upper.subplots(1, len(_STEPS), sharey=True), _STEPS, strict=True):
        _bars(axes, name, cases.get(("step", name), []))
    lower.suptitle(
        "Every case but start-up: the best peer's figure over ours (red: we lose)",
        fontweight="bold",
    )
    _strips(lower.subplots(), cases)
    lower.supxlabel("; ".join(dict.fromkeys(row.hardware for row in rows)), fontsize=8)
    chart.savefig(path, dpi=110, metadata={"Software": None})


def _bars(axes: Axes, title: str, case: list[Row]) -> None:
    ms = {row.contender: row.value for row in case if row.value}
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
    for place, section in enumerate(_STRIPS):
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
    axes.set_yticks(range(len(_STRIPS)), list(_STRIPS.values()))
    axes.set_ylim(len(_STRIPS) - 0.5, -0.5)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
