"""A graph, a model and its scores in words."""

import textwrap
from typing import TYPE_CHECKING, Any

import torch
from torch_geometric.data import Data

from pyg_sage_ext.cli.flags import flag
from pyg_sage_ext.io.table import counted, quoted
from pyg_sage_ext.train.settings import Settings

if TYPE_CHECKING:
    from pyg_sage_ext.model.trained import TrainedModel

_METRICS = {"accuracy": "Accuracy", "micro_f1": "Micro-F1", "mrr": "MRR of held-out edges"}
_BASELINES = {
    "features": "features only",
    "majority": "majority class",
    "untrained": "untrained model",
    "constant": "constant embedding",
}
_COUNTS = {
    "repeated_edges": "repeated edge",
    "self_loops": "self-loop",
    "isolated_nodes": "isolated node",
    "repeated_features": "repeated feature row",
    "unknown_ids": "unknown id",
}


def graph_lines(data: Data) -> list[str]:
    """What was read."""
    summary = data.summary if "summary" in data else {}
    kind = "undirected" if summary and not data.directed else "directed"
    kind += "" if data.edge_weight is None else " weighted"
    edges = counted(summary.get("edges", data.num_edges), f"{kind} edge")
    parts = [counted(data.num_nodes, "node"), edges, "no features"]
    if data.x is not None:
        sparse = "" if data.x.layout == torch.strided else "sparse "
        parts[-1] = counted(data.x.size(1), f"{sparse}feature")
    lines = [f"Read {', '.join(parts)}."]
    if data.y is not None:
        many = data.y.dim() == 2
        known = int((data.y >= 0).reshape(len(data.y), -1).any(1).sum())
        names = data.class_names if "class_names" in data else None
        count = len(names) if names else data.y.size(1) if many else int(data.y.max()) + 1
        lines.append(
            f"  {counted(known, 'labelled node')}, {counted(count, 'class')}"
            + (", any number to a node" if many else "")
            + (f": {quoted(names)}" if names else "")
        )
    if counts := [counted(summary[key], noun) for key, noun in _COUNTS.items() if key in summary]:
        lines.append(f"  {', '.join(counts)}")
    return lines + [f"  {note}" for note in summary.get("notes", ())]


def score_lines(report: dict[str, Any]) -> list[str]:
    settings, nodes = report["settings"], report["nodes"]
    ending = "Ran all"
    if report["interrupted"] or report["epochs"] < settings["epochs"]:
        ending = "Interrupted after" if report["interrupted"] else "Stopped early, after"
    ranks = f", {report['processes']} processes" if report["processes"] > 1 else ""
    lines = [
        f"{ending} {counted(report['epochs'], 'epoch')} in {report['seconds']:.1f} s "
        f"({report['backend']} on {report['device']}{ranks}); kept epoch {report['best_epoch']}."
    ]
    if report["metric"] != "mrr":
        lines.append(
            f"Labelled nodes: {nodes['train']:,} training, {nodes['val']:,} validation, "
            f"{nodes['test']:,} test."
        )
    model = f"GraphSAGE ({settings['variant']})"
    probed = settings["unsupervised"] and report["metric"] != "mrr"
    title = _METRICS[report["metric"]] + (" of a probe" if probed else "")
    baselines = report["baselines"] or (not probed and report.get("mrr_baselines")) or {}
    lines += _table(title, model, report["val"], report["test"], baselines)
    if report["test"] is None:
        lines.append("No test score: the split leaves nothing to test on.")
    if report.get("exact_test") is not None:
        exact = report["exact_test"]
        lines.append(f"Scored on sampled neighbours. With all of them, test is {exact:.3f}.")
    if probed:
        lines += _table(
            _METRICS["mrr"], model, None, report["mrr"], report.get("mrr_baselines", {})
        )
    return lines


def _table(
    title: str, model: str, val: float | None, test: float | None, baselines: dict[str, Any]
) -> list[str]:
    def row(name: str, *scores: float | None) -> str:
        cells = ("" if score is None else f"{score:.3f}" for score in scores)
        return "  {:<22}{:>10}{:>8}".format(name, *cells).rstrip()

    return [
        "",
        f"{title:<24}{'validation':>10}{'test':>8}",
        row(model, val, test),
        *(row(name, None, baselines[key]) for key, name in _BASELINES.items() if key in baselines),
    ]


def model_lines(trained: "TrainedModel") -> list[str]:
    schema, settings = trained._schema, trained.report["settings"]
    inputs = {
        "features": counted(schema.num_features, "feature"),
        "degree": "no features (it uses degrees)",
        "table": f"no features (it has a row for each of {schema.table_rows:,} known nodes)",
    }[schema.inputs]
    inputs += f": {quoted(schema.feature_names)}" if schema.feature_names else ""
    edges = {None: "as given", True: "directed", False: "undirected"}[schema.directed]
    classes = "none, so it only embeds"
    if schema.classes:
        classes = quoted(schema.classes, 20) + (", any number to a node" * schema.multilabel)
    size = sum(parameter.numel() for parameter in trained._network.parameters())
    facts = {
        "Model": f"GraphSAGE ({settings['variant']}), {counted(settings['num_layers'], 'layer')} "
        f"of width {settings['hidden_channels']}, {counted(size, 'parameter')}",
        "Inputs": inputs + ("; standardized" if schema.standardized else ""),
        "Edges": edges + (", weighted" if schema.weighted else ""),
        "Classes": classes,
        "Settings": " ".join(_flags(settings)),
    }
    return [
        textwrap.fill(
            text,
            100,
            initial_indent=f"{name:<10}",
            subsequent_indent=" " * 10,
            break_on_hyphens=False,
        )
        for name, text in facts.items()
    ]


def _flags(settings: dict[str, Any]) -> list[str]:
    """Flags that would train with `settings` again."""
    flags = []
    for name, value in settings.items():
        if value is None or value is getattr(Settings, name) is False:
            continue
        if isinstance(value, bool):
            flags.append(flag(name if value else f"no_{name}"))
        else:
            flags += [flag(name), *map(str, value if isinstance(value, list) else [value])]
    return flags
