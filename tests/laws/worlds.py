"""Small random problems as a user's files, for every node and edge task.

People have a hidden group, which their answer follows. It shows in a column of their own, and in
the amounts of their events, which lead to other people or, with several types, to shops.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

from pyg_sage_ext import fit, read_graph

yaml = pytest.importorskip("yaml")

PEOPLE, SHOPS, EVENTS, DAYS = 400, 40, 2400, 100
ANSWERS = ("two", "three", "several", "amounts")
# What is predicted: nodes, also by a split in time or as of their labels' times, or events.
MODES = ("nodes", "walks", "ordered", "dated", "edges", "dated edges")
QUICK = {
    "hidden_channels": 16,
    "epochs": 12,
    "batch_size": 128,
    "lr": 0.02,
    "progress": False,
    "baselines": False,
}


@dataclass(frozen=True)
class World:
    mode: str
    answer: str
    typed: bool
    tables: dict = field(default_factory=dict, repr=False)
    more: tuple = ()  # the names of further tables of edges, in a typed world

    def __str__(self):
        return f"{self.mode}-{self.answer}-{'typed' if self.typed else 'plain'}"

    @property
    def on_edges(self):
        return "edges" in self.mode

    @property
    def timed(self):
        return self.mode in ("ordered", "dated", "dated edges")

    def filled(self, seed=0, noise=False):
        """With `noise`, the answers follow nothing."""
        draws = np.random.RandomState(seed)
        group = draws.randint(3 if self.answer == "three" else 2, size=PEOPLE)
        ids = np.array([f"p{n}" for n in range(PEOPLE)])
        people = {"id": ids, "hint": (group + draws.randn(PEOPLE) / 4).round(3)}
        source, target = (
            draws.randint(PEOPLE, size=EVENTS),
            draws.randint(SHOPS if self.typed else PEOPLE, size=EVENTS),
        )
        events = pandas.DataFrame(
            {
                "source": ids[source],
                "target": [f"{'s' if self.typed else 'p'}{n}" for n in target],
                "day": draws.randint(DAYS, size=EVENTS),
                "amount": (group[source] + draws.randn(EVENTS)).round(3),
            }
        )
        distinct = ~events[["source", "target"]].apply(frozenset, axis=1).duplicated()
        events, source = events[distinct].copy(), source[distinct]
        about = source if self.on_edges else np.tile(np.arange(PEOPLE), 1 + (self.mode == "dated"))
        truth = draws.permutation(group[about]) if noise else group[about]
        answers = {
            "several": np.where(truth, "a|b", "a|c"),
            "amounts": (100 * truth + draws.randn(len(truth))).round(2),
        }.get(self.answer, np.array(["x", "y", "z"])[truth])
        labels = pandas.DataFrame({"id": ids[about], "answer": answers})
        if self.on_edges:
            events["answer"] = answers
        labels["day"] = draws.randint(20, 60, len(labels)) + 40 * (labels.index >= PEOPLE)
        tables = {"people": pandas.DataFrame(people), "events": events, "labels": labels}
        return replace(self, tables=tables)

    def changed(self, **tables):
        return replace(self, tables=self.tables | tables)

    def options(self, folder, ending="csv"):
        """The keywords of `read_graph`, for files in `folder`. The ending None gives frames."""
        folder.mkdir(parents=True, exist_ok=True)
        paths = {name: folder / f"{name}.{ending}" for name in self.tables}
        for name, table in self.tables.items() if ending else ():
            getattr(table, f"to_{ending}")(paths[name], index=False)
        given = paths if ending else self.tables
        nodes = {"features": given["people"]}
        edges = {"edges": given["events"]} | ({"time_column": "day"} if self.timed else {})
        edges |= {} if self.mode == "walks" else {"edge_features": "amount"}
        if self.on_edges:
            edges |= {"edge_label": "answer", "directed": not self.typed}
        else:
            nodes |= {"labels": given["labels"], "label_column": "answer"}
            nodes |= {"label_time": "day"} if self.mode == "dated" else {}
        shared = {"task": "regression"} if self.answer == "amounts" else {}
        shared |= {"split_by": "day"} if self.mode == "ordered" else {}
        if not self.typed:
            return nodes | edges | shared
        types = {"source_type": "person", "target_type": "shop"}
        if not self.more and "shops" not in self.tables:
            return nodes | edges | types | shared
        time = {"time_column": "day"} if self.timed else {}
        further = [{"edges": paths[name], "name": name} | types | time for name in self.more]
        listed = {"nodes": {"person": nodes}, "edges": [edges | types, *further]}
        if "shops" in self.tables:
            listed["nodes"]["shop"] = {"features": paths["shops"]}
        Path(folder, "graph.yaml").write_text(yaml.safe_dump(_as_text(listed)))
        return {"graph": folder / "graph.yaml"} | shared

    def read(self, folder, ending="csv"):
        return read_graph(**self.options(folder, ending))

    def fit(self, data, **options):
        walks = {"unsupervised": True, "epochs": 2} if self.mode == "walks" else {}
        return fit(data, **QUICK | walks | options)

    def lead(self, trained):
        """The test score, from 0 for chance to 1."""
        scores = trained.report["scores"]["test"]
        if "auc" in scores:
            return 2 * scores["auc"] - 1
        return scores["r2"] if "r2" in scores else (3 * scores["accuracy"] - 1) / 2


def _as_text(tree):
    if isinstance(tree, dict):
        return {key: _as_text(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [*map(_as_text, tree)]
    return str(tree) if isinstance(tree, Path) else tree


def numbers(prediction):
    found = prediction.values if hasattr(prediction, "values") else prediction.probabilities
    return torch.as_tensor(found).double()


# Each mode on one type and on several, with the kinds of answer taken in turn.
WORLDS = [
    World(mode, ANSWERS[(place + 2 * typed + place // 4) % len(ANSWERS)], typed)
    for place, mode in enumerate(MODES)
    for typed in (False, True)
    if not (typed and mode == "walks")
]


def each_world(condition=lambda world: True):
    return pytest.mark.parametrize("world", [*filter(condition, WORLDS)], ids=str)
