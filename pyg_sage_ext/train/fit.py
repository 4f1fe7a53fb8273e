"""From a graph to a trained model and its report."""

import copy
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pyg_sage_ext.graph.edge_examples import LabelledEdges
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.labels import usual_task
from pyg_sage_ext.graph.pyg import AnyData, examples_of, from_pyg
from pyg_sage_ext.io.keywords import keywords_of
from pyg_sage_ext.kernels.compiling import compiling_announced
from pyg_sage_ext.model.migrations.links import FormerLink
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.model.recommend import remember_targets
from pyg_sage_ext.model.trained import TrainedModel
from pyg_sage_ext.ops.backend import backend_name
from pyg_sage_ext.ops.transfer import host_by_default
from pyg_sage_ext.tasks.link import needs_two_hops
from pyg_sage_ext.tasks.registry import make_task
from pyg_sage_ext.tasks.task import Task, TaskSettings
from pyg_sage_ext.train.checkpoint import Checkpoint
from pyg_sage_ext.train.history_run import HistoryRun
from pyg_sage_ext.train.interrupts import deferred_interrupt
from pyg_sage_ext.train.loop import OnEpoch, train
from pyg_sage_ext.train.ranks import Ranks, joined
from pyg_sage_ext.train.run import Run
from pyg_sage_ext.train.settings import Settings
from pyg_sage_ext.train.setup import new_network
from pyg_sage_ext.train.timing import for_history


@keywords_of(Settings)
def fit(data: AnyData, *, on_epoch: OnEpoch | None = None, **options: Any) -> TrainedModel:
    """Train GraphSAGE on sampled batches of one graph, and score it by exact inference.

    The same graph, settings and seed give the same weights. Neither `data` nor torch's random
    state is changed. Under ``torchrun``, or inside a process group, the ranks train one model
    together. Ctrl-C ends training early: the best model so far is returned, and its report says
    ``interrupted``.

    Args:
        data: What `read_graph` returns, or a `Data` with ``edge_index`` and, optionally, ``x``
            (dense, sparse or a memory map), ``edge_weight``, ``y`` and ``train_mask``,
            ``val_mask`` and ``test_mask``. ``y`` holds ``[N]`` classes or ``[N, C]`` zeros and
            ones, where -1 is missing, or for a regression ``[N]`` or ``[N, T]`` amounts, where NaN
            is missing. Zeros and ones may be sparse, where one -1 marks a node without labels.
            Without masks, the labelled nodes are split 60/20/20. A `HeteroData` has these
            attributes for each type, and ``y`` for one. Link prediction needs no ``y``. It holds
            out the latest links by ``edge_time``, if there is one, and of several relations it
            predicts the edge type in ``data.predict``. Edges may have ``edge_attr``, and
            ``edge_label`` in place of ``y``. With ``edge_time`` or ``node_time``, the nodes' labels
            need ``label_time``, and ``label_index`` lists their nodes if one has several.
        on_epoch: Is called after each epoch with its record: ``epoch``, ``loss``, ``val``,
            ``val_loss`` and ``seconds``. If it returns True, training ends there.
        **options: The settings listed below, which are also the flags of ``pyg-sage train``. The
            main ones are ``task``, ``metric``, ``variant`` and ``epochs``. A "tall table" there
            has one node type, at least 1,000 training nodes, and 20 for each encoded input.

    Returns:
        The model of the best validation epoch, with the scores in its ``report``.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from pyg_sage_ext import fit
        >>> trained = fit(KarateClub()[0], epochs=5, metric="macro_f1", progress=False)
        >>> trained.report["metric"], trained.report["epochs"]
        ('macro_f1', 5)
    """
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function of an epoch's record, not {on_epoch!r}.")
    settings = Settings(**options)
    with host_by_default():
        graph = from_pyg(data, settings.split_by)
        examples = None if settings.task == "link" else examples_of(data, graph)
    return fit_task(graph, examples, settings, on_epoch)[0]


@host_by_default()
def fit_task(
    graph: Graph,
    examples: Examples | None,
    given: Settings,
    on_epoch: OnEpoch | None = None,
    keep: Callable[[TrainedModel], None] = lambda trained: None,
) -> tuple[TrainedModel, Task]:
    """`keep` gets the model as soon as it is scored, and again once the baselines are in its
    report. So a command can save it before anything else has the chance to fail or hang."""
    started, examples = time.perf_counter(), _to_learn(given, graph, examples)
    given = _as_read(given, graph, examples)
    device = given.device or str(graph.device)
    with (
        joined(device, given.shard_features) as ranks,
        torch.enable_grad(),
        compiling_announced(given.progress and ranks.rank == 0),
    ):
        checkpoint = _checkpoint(given, ranks, "checkpoint")
        make: Callable[..., Task] = partial(make_task, given.resolved().task)
        if checkpoint and checkpoint.has_former_links and given.task == "link":
            make = FormerLink
        elif given.task == "link" and not (given.num_layers or given.num_neighbors):
            given = replace(given, num_neighbors=[15, 10]) if needs_two_hops(graph) else given
        settings = given.resolved()
        make = partial(make, graph, examples, settings.part(TaskSettings))
        task = ranks.once(make, (graph, examples), writable=True)
        report = {
            "task": settings.task,
            "baselines": {},
            "nodes": {"train": 0, "val": 0, "test": 0},
            "backend": backend_name(ranks.device),
            "device": str(ranks.device),
            "processes": ranks.size,
            "history_metric": task.metric.name,
        }
        run = _prepared(task, given, ranks, checkpoint)
        settings = run.settings
        report["settings"] = settings.of_model()
        wants_untrained = settings.unsupervised and settings.baselines
        untrained = run.outputs(copy.deepcopy(run.network).eval()) if wants_untrained else None

        with deferred_interrupt() as stop:
            state, interrupted = train(run, checkpoint, stop, on_epoch)
            report |= task.scores(run.outputs()) | run.notes
            report |= {
                "epochs": len(state.history),
                "best_epoch": state.best_epoch,
                "interrupted": interrupted,
                "history": state.history,
                "seconds": time.perf_counter() - started,
            }
            del state  # Adam's moments and the best weights would crowd a refit.
            trained = TrainedModel(run.network, report, writes=ranks.rank == 0)
            if not interrupted and (final := ranks.once(task.refit, task.graph, writable=True)):
                _refit(trained, final, settings, ranks, stop)
            remember_targets(trained._network, task.graph)
            keep(trained)
            if settings.baselines and not ranks.any(stop.is_set()):
                if not run.quiet:
                    print("Scoring the baselines.", file=sys.stderr)
                report |= task.baselines(run.outputs(), untrained)
                report["seconds"] = time.perf_counter() - started
                keep(trained)
    return trained, task


def _to_learn(given: Settings, graph: Graph, examples: Examples | None) -> Examples | None:
    """The labels of the nodes or else of the edges, unless the task is to predict links."""
    if "link" in (given.task, graph.read_options.get("task")) or not (
        pairs := LabelledEdges.of(graph)
    ):
        return examples
    if examples is not None and examples.target is not None:
        raise ValueError("Both nodes and edges have labels, but a model predicts one. Keep one.")
    return pairs.examples(graph)


def _as_read(given: Settings, graph: Graph, examples: Examples | None) -> Settings:
    """What `read_graph` was told about the task and the split holds for training too."""
    read = graph.read_options
    task = given.task or read.get("task") or usual_task(examples)
    given = replace(given, task=task, split_by=given.split_by or read.get("split_by"))
    if task == "link" or examples is None or (examples.time is None and examples.nodes.dim() == 1):
        return given
    return for_history(given, graph, examples)


def _checkpoint(given: Settings, ranks: Ranks, name: str) -> Checkpoint | None:
    folder = given.checkpoint
    return None if folder is None else Checkpoint(folder, name, given.resume, ranks)


def _prepared(
    task: Task,
    given: Settings,
    ranks: Ranks,
    checkpoint: Checkpoint | None,
    start: Network | None = None,
) -> Run:
    """With a new network, or a copy of `start`."""
    given = checkpoint.settings(given) if checkpoint else given
    schema = checkpoint.schema(task) if checkpoint else None
    if start is None:
        network, settings = new_network(task, given, schema, ranks)
    else:
        network, settings = copy.deepcopy(start), given
    if checkpoint:
        checkpoint.restore_scales(network)
    return (HistoryRun if task.as_of else Run)(task, network.to(ranks.device), settings, ranks)


def _refit(
    trained: TrainedModel, task: Task, settings: Settings, ranks: Ranks, stop: threading.Event
) -> None:
    """Gives `trained` its network after more epochs on `task`, unless those are interrupted."""
    # So the held-out links, which are the latest, get as many passes as the others have had.
    best = trained.report["best_epoch"]
    settings = replace(settings, epochs=best, patience=0)
    # A run that is extended finds another best epoch, from which its refit must start again.
    name, start = ("refit", None) if task.refits_anew else (f"refit_{best}", trained._network)
    checkpoint = _checkpoint(settings, ranks, name)
    run = _prepared(task, settings, ranks, checkpoint, start)
    if checkpoint:
        checkpoint.remove_others("refit_[0-9]*")
    _, trained.report["interrupted"] = train(run, checkpoint, stop)
    if not trained.report["interrupted"]:
        trained._network, trained.report["refitted"] = run.network, True
