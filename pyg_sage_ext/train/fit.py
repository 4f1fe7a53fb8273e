"""From a graph to a trained model and its report."""

import copy
import inspect
import time
from dataclasses import replace
from typing import Any

import torch
from torch_geometric.data import Data

from pyg_sage_ext.data.features import scaling
from pyg_sage_ext.data.problem import Problem
from pyg_sage_ext.data.randomness import seeded, subkey
from pyg_sage_ext.data.schema import Schema
from pyg_sage_ext.model.network import Network, raw_features
from pyg_sage_ext.model.trained import TrainedModel
from pyg_sage_ext.ops.backend import backend_name
from pyg_sage_ext.tasks.classification import Supervised
from pyg_sage_ext.tasks.task import Objective
from pyg_sage_ext.tasks.walks import Unsupervised
from pyg_sage_ext.train.checkpoint import Checkpoint, digest
from pyg_sage_ext.train.loop import deferred_interrupt, train
from pyg_sage_ext.train.ranks import Ranks, joined
from pyg_sage_ext.train.scores import baselines, scores
from pyg_sage_ext.train.settings import Settings


def fit(data: Data, **options: Any) -> TrainedModel:
    """Train GraphSAGE on sampled batches of one graph, and score it by exact inference.

    The same graph, settings and seed give the same weights. Neither `data` nor torch's random
    state is changed. Under ``torchrun``, or inside a process group, the ranks train one model
    together. Ctrl-C ends training early: the best model so far is returned, and its report says
    ``interrupted``.

    Args:
        data: A graph with ``edge_index`` and, optionally, ``x`` (dense, sparse or a memory map),
            ``edge_weight``, ``y`` (``[N]`` classes or ``[N, C]`` zeros and ones; -1 is missing)
            and ``train_mask``, ``val_mask`` and ``test_mask``. Without masks, the labelled nodes
            are split 60/20/20.
        options: The flags of ``pyg-sage train``, such as ``variant``, ``epochs`` or
            ``unsupervised``. docs/training.md lists them. None means the recipe's value.

    Returns:
        The model of the best validation epoch, with the scores in its ``report``.
    """
    started = time.perf_counter()
    settings = Settings(**options).resolved()
    problem = Problem.of(data, settings)
    device = settings.device or str(problem.graph.edge_index.device)
    with joined(device) as ranks, torch.enable_grad():
        backend = backend_name(ranks.device)
        network = _network(problem, settings).to(ranks.device)
        if _belongs_on(ranks.device, problem, settings):
            problem = problem.to(ranks.device)
        wants_untrained = settings.unsupervised and settings.baselines
        untrained = copy.deepcopy(network).eval() if wants_untrained else None
        task = Unsupervised if settings.unsupervised else Supervised
        objective = task(problem, network, ranks)

        with deferred_interrupt() as stop:
            state, interrupted = train(network, objective, _checkpoint(objective, ranks), stop)
            report = scores(network, objective)
            report["baselines"] = {}
            if settings.baselines and not ranks.any(stop.is_set()):
                report |= baselines(untrained, objective)

    split = problem.split
    report |= {
        "backend": backend,
        "device": str(ranks.device),
        "processes": ranks.size,
        "seconds": time.perf_counter() - started,
        "epochs": len(state.history),
        "best_epoch": state.best_epoch,
        "interrupted": interrupted,
        "nodes": {"train": len(split.train), "val": len(split.val), "test": len(split.test)},
        "history_metric": objective.metric,
        "history": state.history,
        "settings": settings.of_model(),
    }
    return TrainedModel(network, report, writes=ranks.rank == 0)


# So that help() and editors show the keywords with their defaults.
fit.__signature__ = inspect.signature(fit).replace(  # type: ignore[attr-defined]
    parameters=[
        inspect.signature(fit).parameters["data"],
        *inspect.signature(Settings).parameters.values(),
    ]
)


def _belongs_on(device: torch.device, problem: Problem, settings: Settings) -> bool:
    """Whether to move the graph to the GPU, which saves copying each batch. Half the free memory
    is left for the steps."""
    if device.type != "cuda" or settings.scratch is not None:
        return False
    return 2 * problem.bytes_needed(settings) < torch.cuda.mem_get_info(device)[0]


def _network(problem: Problem, settings: Settings) -> Network:
    """A new network, whose feature scaling comes from the nodes that training may see."""
    schema, moments = Schema.of(problem.data, problem.graph, problem.labels, settings), None
    if schema.inputs != "table" and settings.standardize is not False:
        features = raw_features(schema, problem.data, problem.seen)
        moments = scaling(features, problem.seen_nodes(), always=bool(settings.standardize))
    with seeded(subkey(settings.seed, "weights")):
        network = Network(settings, replace(schema, standardized=moments is not None))
    if moments is not None:
        network.mean, network.scale = moments
    return network


def _checkpoint(objective: Objective, ranks: Ranks) -> Checkpoint | None:
    settings, problem = objective.settings, objective.problem
    if settings.checkpoint is None:
        return None
    y = None if problem.labels is None else problem.labels.y
    fingerprint = digest(objective.whole, y, problem.split.train, problem.split.val)
    return Checkpoint(settings.checkpoint, settings, ranks, fingerprint)
