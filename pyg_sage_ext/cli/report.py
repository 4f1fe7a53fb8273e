"""A graph and a run's scores in words."""

from typing import Any

import torch

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import EdgeTable, Graph, NodeTable
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.ops.blocks import EdgeType, ends

_TITLES = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "micro_f1": "Micro-F1",
    "auc": "AUC",
    "ap": "Average precision",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
    "mrr": "MRR",
    "recall": "Recall",
    "ndcg": "NDCG",
}
_BASELINES = {
    "features": "features only",
    "majority": "majority class",
    "mean": "training mean",
    "common_neighbors": "common neighbours",
    "item_knn": "item-kNN",
    "own_items": "own most frequent",
    "untrained": "untrained model",
    "constant": "constant embedding",
}
_SPLITS = {
    "given": ", as the split says",
    "time": ", by one cut in time",
    "latest": ", the latest held out",
    "random": ", at random",
}
_MANY_REPEATS = 0.1
_LABELLED = {"nodes": "Labelled nodes", "dated nodes": "Labels", "edges": "Labelled edges"}
_COUNTS = {
    "repeated_edges": "repeated edge",
    "incomplete_edges": "incomplete edge",
    "self_loops": "self-loop",
    "isolated_nodes": "isolated node",
    "repeated_features": "repeated feature row",
    "unknown_ids": "unknown id",
}


def title_of(metric: str) -> str:
    name, _, target = metric.partition("/")
    return _TITLES.get(name, name) + (f" of {target}" if target else "")


def number(score: float | None) -> str:
    """An error in a target's own units may be of any size."""
    if score is None:
        return ""
    if abs(score) >= 1e9 or 0 < abs(score) < 1e-3:
        return f"{score:.2e}"
    if 0 < abs(score) < 0.01:
        return f"{score:.5f}"
    return f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.3f}"


def summary_of(graph: Graph) -> dict[str, Any]:
    """What `read_graph` gives as `summary`. With several types, each has its own counts."""
    if None not in graph.nodes:
        return graph.summary
    return graph.summary | graph.nodes[None].summary | graph.edges[None].summary


def graph_lines(graph: Graph, examples: Examples | None) -> list[str]:
    """What was read."""
    notes = [f"  {note}" for note in graph.summary.get("notes", ())]
    if (nodes := graph.nodes.get(None)) is not None:
        edges = graph.edges[None]
        read = f"Read {counted(nodes.count, 'node')}, {_edges(edges)}, {_features(nodes)}."
        return [
            read,
            *_labels(examples),
            *_edge_labels(graph, None),
            *_counts(summary_of(graph)),
            *notes,
        ]
    lines = []
    for node_type, nodes in graph.nodes.items():
        lines.append(f"Read {node_type}: {counted(nodes.count, 'node')}, {_features(nodes)}.")
        lines += _labels(examples) if examples and examples.node_type == node_type else []
        lines += _counts(nodes.summary)
    for name in graph.given_relations:
        edges = graph.edges[name]
        lines += [
            f"Read {' -> '.join(name or ())}: {_edges(edges)}.",
            *_edge_labels(graph, name),
            *_counts(edges.summary),
        ]
    return lines + notes


def _edges(edges: EdgeTable) -> str:
    words = "undirected" if edges.summary and not edges.directed else "directed"
    words += "" if edges.weight is None else " weighted"
    return counted(edges.summary.get("edges", edges.index.size(1)), f"{words} edge")


def _features(nodes: NodeTable) -> str:
    if (x := nodes.x) is not None:
        return counted(x.size(1), "feature" if x.layout == torch.strided else "sparse feature")
    return counted(len(nodes.columns), "feature") if nodes.columns else "no features"


def _labels(examples: Examples | None) -> list[str]:
    if examples is None or (y := examples.target) is None:
        return []
    amounts, names = (
        examples.target_names is not None,
        examples.target_names or examples.class_names,
    )
    noun = "labelled node" if examples.time is None else "dated label"
    noun = "labelled edge" if examples.nodes.dim() == 2 else noun
    count = len(names) if names else y.size(1) if y.dim() == 2 else int(y.max()) + 1
    return [
        f"  {counted(int(examples.known().sum()), noun)}, "
        + counted(count, "target" if amounts else "class")
        + (", any number to a node" if y.dim() == 2 and not amounts else "")
        + (f": {quoted(names)}" if names else "")
    ]


def _edge_labels(graph: Graph, name: EdgeType) -> list[str]:
    labels = graph.edges[name].labels
    if labels is None or labels.target is None:
        return []
    both_ways = not graph.edges[name].directed and len(set(ends(name))) == 1
    return _labels(labels.take(labels.nodes[:, 0] <= labels.nodes[:, 1]) if both_ways else labels)


def _counts(summary: dict[str, Any]) -> list[str]:
    counts = [counted(summary[key], noun) for key, noun in _COUNTS.items() if key in summary]
    return [f"  {', '.join(counts)}"] if counts else []


def _gpu_lines(report: dict[str, Any]) -> list[str]:
    def place(where: str | dict[str, str]) -> str:
        if isinstance(where, str):
            return where
        return ", ".join(f"{each} for {kind}" for kind, each in where.items())

    steps = "Each step was one replay of a CUDA graph."
    if report["steps"] == "eager":
        steps = f"The steps ran without a CUDA graph, because {report['eager_because']}."
    places = "; ".join(f"{part}: {place(where)}" for part, where in report["placement"].items())
    return [steps, f"Placement of {places}."]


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
    if "placement" in report:
        lines += _gpu_lines(report)
    if nodes["train"]:
        lines.append(
            f"{_LABELLED[report.get('examples', 'nodes')]}: "
            f"{nodes['train']:,} training, {nodes['val']:,} validation, "
            f"{nodes['test']:,} test"
            + (f", {report['unused_labels']:,} in no part." if "unused_labels" in report else ".")
        )
    if links := report.get("links"):
        lines.append(
            f"Links: {links['train']:,} training, {links['val']:,} validation, {links['test']:,} "
            f"test{_SPLITS.get(report.get('split', ''), '')}."
            + " The model then trained on all of them."
            * report["refitted"]
        )
        if report.get("repeated", 0) >= _MANY_REPEATS and not settings.get("repeats"):
            lines.append(
                f"{report['repeated']:.0%} of the links repeat an earlier one. To score and "
                "recommend the targets that a source already has, add --repeats."
            )
    model = f"GraphSAGE ({settings['variant']})"
    if nodes["train"] or not settings["unsupervised"]:
        suffix = f"@{report['k']}" if links else " of a probe" * settings["unsupervised"]
        lines += _tables(report, model, suffix)
    if report.get("examples", "nodes") != "nodes" and "features" in report["baselines"]:
        lines += [
            "",
            "The features baseline also has the counts and means of the earlier neighbours.",
        ]
    if settings["unsupervised"]:
        val, baselines = None if nodes["train"] else report["val"], report["mrr_baselines"]
        lines += _table("MRR of held-out edges", model, val, report["mrr"], baselines)
    if "positive_class" in report:
        lines += [
            "",
            f"A node is {report['positive_class']!r}, the positive class, if that has a "
            f"probability above {number(report['threshold'])}.",
        ]
    if report["test"] is None and nodes["test"]:
        metric = title_of(report["metric"])
        lines.append(f"No test score: {metric} is undefined, as the test labels are all the same.")
    elif report["test"] is None:
        lines.append("No test score: the split leaves too little to test on.")
    if report.get("exact_test") is not None:
        exact = number(report["exact_test"])
        lines.append(f"Scored on sampled neighbours. With all of them, test is {exact}.")
    return lines


def _tables(report: dict[str, Any], model: str, suffix: str) -> list[str]:
    """The run's own metric first. F1 is shown only if it was asked for."""
    own, scores = report["metric"], report.get("scores", {"test": {}})
    baselines = report["baselines"]
    lines = _table(title_of(own) + suffix, model, report["val"], report["test"], baselines)
    beside = report.get("baseline_scores", {})
    for metric, test in scores["test"].items():
        if metric != own and not metric.endswith("_f1"):
            others = {k: found.get(metric) for k, found in beside.items()}
            val = scores["val"].get(metric)
            lines += _table(title_of(metric) + suffix, model, val, test, others)
    return lines


def _table(
    title: str, model: str, val: float | None, test: float | None, baselines: dict[str, Any]
) -> list[str]:
    def row(name: str, *scores: float | None) -> str:
        return "  {:<26}{:>12}{:>12}".format(name, *map(number, scores)).rstrip()

    if val is None and test is None:
        return []
    return [
        "",
        f"{title:<28}{'validation':>12}{'test':>12}",
        row(model, val, test),
        *(row(_BASELINES.get(key, key), None, score) for key, score in reversed(baselines.items())),
    ]
