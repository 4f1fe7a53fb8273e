"""The four commands. Each returns its exit status, and loads torch only once its flags are good."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyg_sage_ext.cli.arguments import checked_settings
from pyg_sage_ext.cli.console import INTERRUPTED, rank, say, show
from pyg_sage_ext.cli.outputs import check_id_list, check_outputs, check_plot, require, sparing
from pyg_sage_ext.cli.sources import Source
from pyg_sage_ext.io.atomic import naming

if TYPE_CHECKING:
    from pyg_sage_ext.model.trained import TrainedModel


def train(arguments: Namespace) -> int:
    settings, source = checked_settings(arguments), Source(arguments)
    out, plot = arguments.out, arguments.plot
    if source.options and "labels" not in source.options and not settings.get("unsupervised"):
        raise ValueError("Give --labels, or --unsupervised to learn from the edges alone.")
    if out is not None or "checkpoint" in settings:
        require("safetensors", "A model file")
    if plot is not None:
        check_plot(plot)
    if not rank():
        check_outputs([Path(path) for path in (out, plot) if path], source.files(), settings)

    from pyg_sage_ext.cli.plot import write_plot
    from pyg_sage_ext.cli.report import score_lines
    from pyg_sage_ext.train.fit import fit

    data = source.read()
    trained = fit(data, **settings)
    report = trained.report
    if columns := source.edge_columns():
        report["edge_columns"] = columns
    if report["interrupted"]:
        out, plot = (path and sparing(path) for path in (out, plot))
    if not rank():
        try:
            if out:
                trained.save(out)
        finally:  # A full disk need not lose the scores too.
            summary = {"graph": data.summary} if "summary" in data else {}
            show(json.dumps(report | summary) if arguments.json else "\n".join(score_lines(report)))
        say(f"Saved the model to {out}." if out else "The model is not saved; --out FILE saves it.")
        if plot:
            write_plot(plot, trained, data)
            say(f"Drew {plot}.")
    return INTERRUPTED if report["interrupted"] else 0


def predict(arguments: Namespace) -> int:
    return 0 if rank() else _apply(arguments, embeddings=False)


def embed(arguments: Namespace) -> int:
    return 0 if rank() else _apply(arguments, embeddings=True)


def info(arguments: Namespace) -> int:
    from pyg_sage_ext.cli.report import model_lines, score_lines
    from pyg_sage_ext.model.archive import VERSION

    trained = _load(arguments.model)
    if arguments.json:
        about = {"format_version": VERSION, "schema": asdict(trained._schema)}
        text = json.dumps(trained.report | about)
    else:
        text = "\n".join([*model_lines(trained), "", *score_lines(trained.report)])
    if not rank():
        show(text)
    return 0


def _apply(arguments: Namespace, embeddings: bool) -> int:
    settings, source = checked_settings(arguments), Source(arguments)
    out = None if arguments.out == "-" else arguments.out

    from pyg_sage_ext.io.ids import read_nodes
    from pyg_sage_ext.io.results import result_files, write_embeddings, write_predictions
    from pyg_sage_ext.io.table import counted
    from pyg_sage_ext.train.ranks import checked_device

    outputs = [] if out is None else result_files(out, embeddings=embeddings)
    inputs = [Path(path).expanduser() for path in (arguments.model, arguments.nodes) if path]
    check_outputs(outputs, [*inputs, *source.files()], settings)
    check_id_list(outputs)
    trained = _load(arguments.model)
    trained._network.to(checked_device(settings.get("device", "cpu")))
    source.doubt_edge_columns(trained.report.get("edge_columns", {}))
    data = source.read(trained._schema)
    nodes = None if arguments.nodes is None else read_nodes(arguments.nodes, data)

    ids: Any = data.node_ids if "node_ids" in data else range(data.num_nodes)
    ids = ids if nodes is None else [ids[node] for node in nodes.tolist()]
    if embeddings:
        # A result that is bound for a file need never be in memory.
        beside = outputs[0].resolve().parent if outputs and outputs[0].suffix else None
        scratch = settings.get("scratch", beside)
        with naming(scratch), _applying(arguments.model, source):
            write_embeddings(out, ids, trained.embed(data, nodes, scratch=scratch))
    else:
        with naming(settings.get("scratch")), _applying(arguments.model, source):
            result = trained.predict(data, nodes, scratch=settings.get("scratch"))
        write_predictions(out, ids, result.probabilities, result.classes, result.multilabel)
    if outputs:
        say(f"Wrote {counted(len(ids), 'node')} to {' and '.join(map(str, outputs))}.")
    return 0


@contextmanager
def _applying(model: str, source: Source) -> Iterator[None]:
    """Names the files in a mismatch, since a model sees only a graph."""
    try:
        yield
    except ValueError as error:
        graph = " and ".join(map(str, source.files())) or source.arguments.dataset
        raise ValueError(f"Cannot use {model} on {graph}. {error}") from error


def _load(path: str) -> "TrainedModel":
    require("safetensors", "A model file")
    from pyg_sage_ext.model.trained import TrainedModel

    return TrainedModel.load(path)
