"""The commands. Each returns its exit status, and loads torch only once its flags are good."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyg_sage_ext.cli.arguments import checked_settings
from pyg_sage_ext.cli.console import INTERRUPTED, rank, say, show
from pyg_sage_ext.cli.outputs import check_id_list, check_outputs, check_plot, require, sparing
from pyg_sage_ext.cli.sources import Source
from pyg_sage_ext.io.atomic import naming
from pyg_sage_ext.train.settings import Settings

if TYPE_CHECKING:
    from pyg_sage_ext.data.graph import AnyData
    from pyg_sage_ext.model.trained import TrainedModel

_EDGE_COLUMNS = ("source_column", "target_column", "weight_column")
_NOT_SAVED = "The model is not saved; --out FILE saves it."


def train(arguments: Namespace) -> int:
    settings, source = checked_settings(arguments), Source(arguments)
    out, plot = arguments.out, arguments.plot
    lacks_labels = "edges" in source.options and "labels" not in source.options
    if lacks_labels and not settings.get("unsupervised") and settings.get("task") != "link":
        raise ValueError("Give --labels, or --unsupervised to learn from the edges alone.")
    if out is not None or "checkpoint" in settings:
        require("safetensors", "A model file")
    if plot is not None:
        check_plot(plot)
    if not rank():
        check_outputs([Path(path) for path in (out, plot) if path], source.files(), settings)

    from pyg_sage_ext.cli.plot import write_plot
    from pyg_sage_ext.cli.report import score_lines
    from pyg_sage_ext.train.fit import fit_task

    data, saver = source.load(), _Saver(None if rank() else out)
    trained, task = fit_task(data, Settings(**settings), keep=saver.save)
    report = trained.report
    if not rank():
        show(json.dumps(report | _read(data)) if arguments.json else "\n".join(score_lines(report)))
        if saver.error:  # Only now, since a full disk need not lose the scores too.
            raise saver.error
        say(f"Saved the model to {saver.path}." if out else _NOT_SAVED)
        if plot:
            plot = sparing(plot) if report["interrupted"] else plot
            write_plot(plot, trained, task)
            say(f"Drew {plot}.")
    return INTERRUPTED if report["interrupted"] else 0


def _read(data: "AnyData") -> dict[str, Any]:
    """What was read from a user's files, and the flags that named edge columns."""
    found = {"graph": data.summary} if hasattr(data, "summary") else {}
    options = getattr(data, "read_options", {})
    named = {name: options[name] for name in _EDGE_COLUMNS if name in options}
    return found | ({"edge_columns": named} if named else {})


@dataclass
class _Saver:
    """Saves the model once it is scored, and again when its report has the baselines."""

    path: str | None
    error: OSError | None = None
    saved: bool = False

    def save(self, trained: "TrainedModel") -> None:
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
    if arguments.pairs and (arguments.nodes or arguments.probabilities):
        other = "--nodes" if arguments.nodes else "--probabilities"
        raise ValueError(f"--pairs cannot go with {other}. Drop one of the two.")
    return 0 if rank() else _apply(arguments)


def recommend(arguments: Namespace) -> int:
    if arguments.top < 1:
        raise ValueError(f"--top is {arguments.top}, but must be at least 1.")
    return 0 if rank() else _apply(arguments)


def embed(arguments: Namespace) -> int:
    return 0 if rank() else _apply(arguments)


def info(arguments: Namespace) -> int:
    from pyg_sage_ext.cli.description import model_lines, schema_json
    from pyg_sage_ext.cli.report import score_lines

    trained = load_model(arguments.model)
    if arguments.json:
        about = {"format_version": trained._version, "schema": schema_json(trained)}
        text = json.dumps(trained.report | about)
    else:
        text = "\n".join([*model_lines(trained), "", *score_lines(trained.report)])
    if not rank():
        show(text)
    return 0


def _apply(arguments: Namespace) -> int:
    settings, source = checked_settings(arguments), Source(arguments)
    out = None if arguments.out == "-" else arguments.out
    embeddings, listed = arguments.command == "embed", getattr(arguments, "pairs", None)

    from pyg_sage_ext.cli.links import write_best, write_pairs
    from pyg_sage_ext.data.graph import store_of
    from pyg_sage_ext.data.nodes import ids_at, positions
    from pyg_sage_ext.io.ids import read_nodes, read_pairs
    from pyg_sage_ext.io.results import result_files, write_embeddings
    from pyg_sage_ext.io.table import counted
    from pyg_sage_ext.model.inference import Scorer
    from pyg_sage_ext.model.recommend import linker_of
    from pyg_sage_ext.train.ranks import checked_device

    outputs = [] if out is None else result_files(out, embeddings=embeddings)
    inputs = [
        Path(path).expanduser() for path in (arguments.model, arguments.nodes, listed) if path
    ]
    check_outputs(outputs, [*inputs, *source.files()], settings)
    check_id_list(outputs)
    trained = load_model(arguments.model)
    trained._network.to(checked_device(settings.get("device", "cpu")))
    node_type = trained._node_type(arguments.node_type if embeddings else None)
    linker = linker_of(trained._network) if listed or arguments.command == "recommend" else None
    data = read_for(trained, source)
    store = store_of(data, node_type)
    with applying(arguments.model, source):
        graph = trained._graph(data)
    nodes = None if arguments.nodes is None else read_nodes(arguments.nodes, store)
    ids = ids_at(store, graph.num_nodes[node_type], nodes)
    written = counted(len(ids), "node")
    if linker and listed:
        pairs = read_pairs(listed, store, store_of(data, linker.target_type))
        written = counted(pairs.size(1), "pair")

    # Embeddings that are bound for a file need never be in memory.
    beside = outputs[0].resolve().parent if embeddings and outputs and outputs[0].suffix else None
    scratch = settings.get("scratch", beside)
    with naming(scratch), applying(arguments.model, source):
        scorer, view = Scorer(trained._network, scratch), trained._network.view(data, graph)
        wanted = positions(nodes, store, graph.num_nodes[node_type])
        if embeddings:
            found = view.finite(scorer(view, {node_type: wanted}, embed=True))
            write_embeddings(out, ids, found[node_type])
        elif listed:
            write_pairs(out, scorer, view, data, pairs)
        elif linker:
            write_best(out, scorer, view, data, graph, wanted, arguments.top)
        else:
            results = trained._results(scorer, view, wanted)
            trained._node_head().write(out, ids, results, arguments.probabilities)
    if outputs:
        say(f"Wrote {written} to {' and '.join(map(str, outputs))}.")
    return 0


def read_for(trained: "TrainedModel", source: Source) -> "AnyData":
    """The graph of `source`, read as the model's training files were."""
    schema = trained._network.schema
    remembered: dict[str, Any] = {"directed": bool(schema.directed)}
    if None in schema.relations:
        remembered["weighted"] = schema.relations[None] is not None
    vocabularies = {
        kind: node.encoder.kinds if node.encoder else node.feature_names
        for kind, node in schema.nodes.items()
    }
    return source.load(remembered | schema.read_options, vocabularies.get(None, vocabularies))


@contextmanager
def applying(model: str, source: Source) -> Iterator[None]:
    """Names the files in a mismatch, since a model sees only a graph."""
    try:
        yield
    except ValueError as error:
        graph = " and ".join(map(str, source.files())) or source.arguments.dataset
        raise ValueError(f"Cannot use {model} on {graph}. {error}") from error


def load_model(path: str) -> "TrainedModel":
    require("safetensors", "A model file")
    from pyg_sage_ext.model.trained import TrainedModel

    return TrainedModel.load(path)
