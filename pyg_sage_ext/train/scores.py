"""The final scores of a run, and the baselines that give them meaning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.data.labels import Labels
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.tasks.probe import fit_probe, probe_logits
from pyg_sage_ext.tasks.task import Objective
from pyg_sage_ext.tasks.walks import Unsupervised


def scores(network: Network, objective: Objective) -> dict[str, Any]:
    """The report's metric, val and test. An unsupervised network gets its probe here."""
    report: dict[str, Any] = {}
    if isinstance(objective, Unsupervised):
        val, test = (
            objective.mrr(objective.embeddings(network, pairs), pairs)
            for pairs in (objective.val_pairs, objective.test_pairs)
        )
        report = {"metric": "mrr", "val": val, "test": test, "mrr": test, "mrr_baselines": {}}
    if labels := objective.problem.labels:
        report |= _label_scores(network, objective, labels)
        if objective.settings.sampled_scores:
            nodes = objective.problem.split.test
            logits = network.logits(objective.scorer(network, objective.whole, nodes))
            report["exact_test"] = labels.score(logits, nodes)
    return report


def baselines(untrained: Network | None, objective: Objective) -> dict[str, Any]:
    """The test scores of a constant, of a node's own features, and of the `untrained` encoder."""
    report = {}
    if isinstance(objective, Unsupervised) and untrained is not None:
        report["baselines"] = report["mrr_baselines"] = _edge_baselines(untrained, objective)
    if labels := objective.problem.labels:
        report["baselines"] = objective.ranks.from_first(
            partial(_label_baselines, objective, labels)
        )
        if untrained is not None:
            report["baselines"]["untrained"] = _label_scores(untrained, objective, labels)["test"]
    return report


def _label_scores(network: Network, objective: Objective, labels: Labels) -> dict[str, Any]:
    split = objective.problem.split
    out = objective.outputs(network, objective.whole, torch.cat([split.val, split.test]))
    if network.probe is not None:
        embed = partial(objective.outputs, network, objective.seen)
        network.probe.copy_(fit_probe(embed, out.size(1), split.train, labels))
    val, test = network.logits(out).split([len(split.val), len(split.test)])
    return {
        "metric": labels.metric,
        "val": labels.score(val, split.val),
        "test": labels.score(test, split.test),
    }


def _label_baselines(objective: Objective, labels: Labels) -> dict[str, float | None]:
    split, features = objective.problem.split, objective.whole.features
    constant = labels.majority(split.train).expand(len(split.test), -1)
    found = {"majority": labels.score(constant, split.test)}
    if not features.learned and len(split.test):
        probe = fit_probe(features.rows, features.row_size, split.train, labels)
        logits = [probe_logits(probe, rows) for _, rows in features.chunks(split.test)]
        found["features"] = labels.score(torch.cat(logits), split.test)
    return found


def _edge_baselines(untrained: Network, objective: Unsupervised) -> dict[str, float | None]:
    pairs = objective.test_pairs
    rows: dict[str, Callable[[Tensor], Tensor]] = {"constant": lambda n: torch.ones(len(n), 1)}
    if not objective.view.features.learned:
        rows["features"] = objective.view.features.rows
    rows["untrained"] = objective.embeddings(untrained, pairs)
    return {name: objective.mrr(lookup, pairs) for name, lookup in rows.items()}
