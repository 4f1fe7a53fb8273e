"""One picture of a run: its learning curves, and the view of its result that suits the task."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.cli.report import number, title_of
from pyg_sage_ext.graph.randomness import at_most
from pyg_sage_ext.io.atomic import replacing
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.trained import TrainedModel
from pyg_sage_ext.tasks.classification import Classification
from pyg_sage_ext.tasks.metrics import ranked
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.tasks.regression import Regression
from pyg_sage_ext.tasks.task import Task
from pyg_sage_ext.tasks.walks import Walks

_MOST_POINTS = 4000
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#7b3294", "#b5b500", "#8c510a", "#000000"),
)
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "text.parse_math": False,  # A class may be called "$5 to $10".
}


def write_plot(path: str | os.PathLike[str], trained: TrainedModel, task: Task) -> None:
    """The ending of `path` chooses the format."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings(), replacing(path) as temporary:  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(14, 5), dpi=120, layout="constrained")
        loss, score, nodes = figure.subplots(1, 3, width_ratios=(1, 1, 1.15))
        _draw_loss(loss, trained.report)
        _draw_score(score, trained.report)
        _draw_result(nodes, trained, task)
        figure.savefig(temporary, format=Path(path).suffix[1:].lower())


def _curve(axes: Any, report: dict[str, Any], key: str, label: str, colour: str) -> None:
    points = [(r["epoch"], r[key]) for r in report["history"] if r[key] is not None]
    if points:
        axes.plot(*zip(*points, strict=True), ".-", color=colour, label=label, markersize=4)


def _finish(axes: Any, report: dict[str, Any], title: str) -> None:
    best = report["best_epoch"]
    axes.axvline(best, color="0.6", linewidth=1, zorder=0, label=f"epoch {best}, kept")
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.14), ncols=2)


def _draw_loss(axes: Any, report: dict[str, Any]) -> None:
    _curve(axes, report, "loss", "training", _COLOURS[0])
    _curve(axes, report, "val_loss", "validation", _COLOURS[1])
    _finish(axes, report, "Loss")


def _draw_score(axes: Any, report: dict[str, Any]) -> None:
    metric = report["history_metric"]
    _curve(axes, report, "val", "validation", _COLOURS[1])
    test, baselines = report["test"], report["baselines"]
    if metric != report["metric"]:  # Unsupervised: the curve is of edges, not of the probe.
        test, baselines = report["mrr"], report.get("mrr_baselines", {})
    if test is not None:
        axes.plot(report["best_epoch"], test, "D", color=_COLOURS[0], label=f"test {number(test)}")
    for (name, value), style in zip(baselines.items(), (":", "--", "-."), strict=False):
        if value is not None:
            label = f"{name} baseline {number(value)}"
            axes.axhline(value, color="0.4", linestyle=style, label=label)
    _finish(axes, report, title_of(metric))


def _draw_result(axes: Any, trained: TrainedModel, task: Task) -> None:
    if isinstance(task, Walks) and task.probed:
        task = task.probed
    if isinstance(task, Regression) and len(task.split.test):
        _draw_estimates(axes, trained, task)
    elif isinstance(task, Classification) and _ranks_two_classes(trained.report):
        _draw_precision(axes, trained, task)
    else:
        _draw_map(axes, trained, task)


def _ranks_two_classes(report: dict[str, Any]) -> bool:
    return "positive_class" in report and report["scores"]["test"].get("ap") is not None


def _results(trained: TrainedModel, task: NodeTask, rows: Tensor) -> Tensor:
    """For some test examples, from what they may see."""
    prepared, examples = trained._prepared(task.visible["test"]), task.examples.take(rows)
    if task.as_of:
        return torch.cat([*trained._results_as_of(prepared, examples)])
    return torch.cat([*trained._results(Scorer(trained._network, None), prepared, examples.nodes)])


def _draw_estimates(axes: Any, trained: TrainedModel, task: Regression) -> None:
    rows, names = at_most(task.split.test, _MOST_POINTS, key=0), task.head.names
    truth = task.y[rows]
    found, unit = _results(trained, task, rows), ""
    if len(names) > 1:  # Their units differ.
        mean, scale = truth.new_tensor(task.head.mean), truth.new_tensor(task.head.scale)
        truth, found = (truth - mean) / scale, (found - mean) / scale
        unit = ", in standard deviations"
    handles = [
        axes.scatter(x.numpy(), y.numpy(), s=7, c=colour, alpha=0.5, linewidths=0)
        for x, y, colour in zip(truth.T, found.T, _COLOURS, strict=False)
    ]
    axes.axline([float(truth.nanmean())] * 2, slope=1, color="0.4", linewidth=1)
    axes.set(
        title=f"Prediction against truth, {len(rows):,} test {'edges' if task.pairs else 'nodes'}"
    )
    axes.set(xlabel=f"truth{unit}", ylabel=f"prediction{unit}")
    if len(names) > 1:
        shown = [str(name)[:24] for name in names[: len(handles)]]
        axes.legend(handles, shown, loc="upper left", bbox_to_anchor=(1, 1), markerscale=2)


def _draw_precision(axes: Any, trained: TrainedModel, task: Classification) -> None:
    head = task.head
    scores = _results(trained, task, task.split.test)[:, head.positive]
    truth = task.y[task.split.test] == (head.positive or 0)
    values, hits, false = ranked(scores, truth)
    recall, precision = (hits / hits[-1]).numpy(), (hits / (hits + false)).numpy()
    label = f"average precision {number(trained.report['scores']['test']['ap'])}"
    axes.step([0, *recall], [precision[0], *precision], where="pre", color=_COLOURS[0], label=label)
    axes.axhline(precision[-1], color="0.4", linestyle=":", label=f"chance {precision[-1]:.3f}")
    if above := int((values > head.threshold).sum()):
        label = f"threshold {number(head.threshold)}"
        axes.plot(recall[above - 1], precision[above - 1], "D", color=_COLOURS[1], label=label)
    name = str(trained.report["positive_class"])[:24]
    axes.set(title=f"Precision against recall for {name!r}, test nodes")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.14), ncols=2)


def _draw_map(axes: Any, trained: TrainedModel, task: Task) -> None:
    nodes = at_most(torch.arange(task.graph.num_nodes[task.head.node_type]), _MOST_POINTS, key=0)
    points = _two_dimensions(trained._embed(task.graph, task.head.node_type, nodes))
    colours, handles, names = [_COLOURS[0]] * len(nodes), [], []
    if isinstance(task, Classification) and not task.head.multilabel and not task.as_of:
        y = task.examples.by_node(task.y, task.graph.num_nodes[task.node_type])[nodes]
        counts = torch.bincount(y[y >= 0])
        commonest = counts.argsort(descending=True, stable=True)[: len(_COLOURS)]
        palette = dict(
            zip(sorted(commonest[counts[commonest] > 0].tolist()), _COLOURS, strict=False)
        )
        colours = [palette.get(label, "0.75") for label in y.tolist()]
        keys = {colour: str(task.head.names[label])[:24] for label, colour in palette.items()}
        keys |= {"0.75": "other or none"} if "0.75" in colours else {}
        handles = [axes.scatter([], [], color=colour) for colour in keys]
        names = list(keys.values())
    axes.scatter(*points.T.numpy(), s=7, c=colours, alpha=0.6, linewidths=0, rasterized=True)
    axes.set(title=f"Embeddings of {len(nodes):,} nodes", xticks=[], yticks=[])
    axes.set(xlabel="first principal component", ylabel="second")
    if handles:
        axes.legend(handles, names, title="true label", loc="upper left", bbox_to_anchor=(1, 1))


def _two_dimensions(embeddings: Tensor) -> Tensor:
    # At unit length, a few nodes with long embeddings cannot squeeze the rest into a corner.
    rows = torch.nn.functional.normalize(embeddings.float())
    rows = rows - rows.mean(0)
    points = rows @ torch.linalg.svd(rows, full_matrices=False).Vh[:2].T
    return torch.nn.functional.pad(points, (0, 2 - points.size(1)))
