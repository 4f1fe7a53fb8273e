"""The commands. Each returns its exit status, and loads torch only once its flags are good."""

import json
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyg_sage_ext.cli.arguments import checked_settings
from pyg_sage_ext.cli.console import INTERRUPTED, rank, say, show
from pyg_sage_ext.cli.outputs import check_outputs, check_plot, require, sparing
from pyg_sage_ext.cli.sources import Source
from pyg_sage_ext.train.settings import Settings

if TYPE_CHECKING:
    from pyg_sage_ext.graph.graph import Graph
    from pyg_sage_ext.model.trained import TrainedModel

_EDGE_COLUMNS = ("source_column", "target_column", "weight_column")
_NOT_SAVED = "The model is not saved; --out FILE saves it."


def train(arguments: Namespace) -> int:
    settings, source = checked_settings(arguments), Source(arguments)
    out, plot = arguments.out, arguments.plot
    lacks_labels = "edges" in source.options and not {"labels", "edge_label"} & set(source.options)
    if lacks_labels and not settings.get("unsupervised") and settings.get("task") != "link":
        raise ValueError(
            "Give --labels or --edge-label, or --unsupervised to learn from the edges alone."
        )
    if out is not None or "checkpoint" in settings:
        require("safetensors", "A model file")
    if plot is not None:
        check_plot(plot)
    if not rank():
        check_outputs([Path(path) for path in (out, plot) if path], source.files(), settings)

    from pyg_sage_ext.cli.plot import write_plot
    from pyg_sage_ext.cli.report import score_lines, summary_of
    from pyg_sage_ext.cli.warm_up import compiling_meanwhile
    from pyg_sage_ext.io.sources.matrix import scanning
    from pyg_sage_ext.kernels.compiling import compiling_announced
    from pyg_sage_ext.train.fit import fit_task
    from pyg_sage_ext.train.ranks import joined

    with joined(settings.get("device") or "cpu") as ranks:
        announced = compiling_announced(settings.get("progress", True) and not rank())
        scanned = scanning(ranks.size == 1 or not settings.get("shard_features"))
        with announced, scanned, compiling_meanwhile([] if rank() else source.files()):
            graph, examples = ranks.once(source.load)
        saver = _Saver(None if rank() else out, _edge_columns(graph))
        try:
            trained, task = fit_task(graph, examples, Settings(**settings), keep=saver.save)
        except BaseException:
            if saver.saved:
                say(f"Saved the model to {saver.path}, but its report may lack the baselines.")
            raise
    report = trained.report
    if not rank():
        summary = {"graph": found} if (found := summary_of(graph)) else {}
        show(json.dumps(report | summary) if arguments.json else "\n".join(score_lines(report)))
        if saver.error:  # Only now, since a full disk need not lose the scores too.
            raise saver.error
        say(f"Saved the model to {saver.path}." if out else _NOT_SAVED)
        if plot:
            plot = sparing(plot) if report["interrupted"] else plot
            write_plot(plot, trained, task)
            say(f"Drew {plot}.")
    return INTERRUPTED if report["interrupted"] else 0


def _edge_columns(graph: "Graph") -> dict[str, Any]:
    """The report's entry for the flags that named edge columns, if any did."""
    options = graph.read_options
    named = {name: options[name] for name in _EDGE_COLUMNS if name in options}
    return {"edge_columns": named} if named else {}


@dataclass
class _Saver:
    """Saves the model once it is scored, and again when its report has the baselines."""

    path: str | None
    notes: dict[str, Any]  # for the report
    error: OSError | None = None
    saved: bool = False

    def save(self, trained: "TrainedModel") -> None:
        trained.report |= self.notes
        if self.path is None or (self.saved and not Path(self.path).is_file()):  # as for a pipe
            return
        if trained.report["interrupted"] and not self.saved:
            self.path = sparing(self.path)
        try:
            trained.save(self.path)
            self.saved, self.error = True, None
        except OSError as error:
            self.error = error


def predict(arguments: Namespace) -> int:
    if arguments.pairs and arguments.nodes:
        raise ValueError("--pairs cannot go with --nodes. Drop one of the two.")
    return _apply(arguments, "predict")


def recommend(arguments: Namespace) -> int:
    if arguments.top < 1:
        raise ValueError(f"--top is {arguments.top}, but must be at least 1.")
    return _apply(arguments, "recommend")


def embed(arguments: Namespace) -> int:
    return _apply(arguments, "embed")


def info(arguments: Namespace) -> int:
    require("safetensors", "A model file")
    from pyg_sage_ext.cli.description import model_lines, schema_json
    from pyg_sage_ext.cli.report import score_lines
    from pyg_sage_ext.model.trained import TrainedModel

    trained = TrainedModel.load(arguments.model)
    if arguments.json:
        about = {"format_version": trained._version, "schema": schema_json(trained)}
        text = json.dumps(trained.report | about)
    else:
        text = "\n".join([*model_lines(trained), "", *score_lines(trained.report)])
    if not rank():
        show(text)
    return 0


def _apply(arguments: Namespace, method: str) -> int:
    """Runs a method of `Job`: on the first rank alone, unless the features are sharded."""
    is_sharded = getattr(arguments, "shard_features", False)
    if rank() and not is_sharded:
        return 0
    settings, source = checked_settings(arguments), Source(arguments)
    require("safetensors", "A model file")
    from pyg_sage_ext.cli.apply import Job
    from pyg_sage_ext.train.ranks import Ranks, checked_device, joined

    device = settings.get("device", "cpu")
    with (
        joined(device, True) if is_sharded else nullcontext(Ranks(checked_device(device))) as ranks
    ):
        getattr(Job(arguments, settings, source, ranks), method)()
    return 0
