"""A training step on tables with times, where each seed reads its latest earlier neighbours."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import torch
from torch_geometric.data import HeteroData

from benchmarks.peers import models
from benchmarks.peers import step as peers
from benchmarks.peers.step import EXPERT, STOCK
from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.sections import HEAP_KEPT
from benchmarks.sections.step import noted
from benchmarks.timing import Call
from benchmarks.workloads import Workload
from pyg_sage_ext import NeighborLoader, read_graph
from pyg_sage_ext.graph.pyg import examples_of, from_pyg
from pyg_sage_ext.tasks.registry import make_task
from pyg_sage_ext.tasks.task import TaskSettings
from pyg_sage_ext.train.history_run import HistoryRun
from pyg_sage_ext.train.ranks import joined
from pyg_sage_ext.train.replay import make_steps
from pyg_sage_ext.train.settings import Settings
from pyg_sage_ext.train.setup import new_network

ENVIRONMENT = HEAP_KEPT

_DEFAULT = Workload("fan-out [12, 4]", 75_000, 0, 32, 2, (12, 4), 512, 64, "driver")
_RELBENCH = replace(_DEFAULT, name="fan-out [128, 64]", fan_out=(128, 64), width=128)
_FIT = f"{OURS}, fit"  # It also computes every row's ages and counts, and two more dense layers.
_KEYS = {"result": ("driver", "race", "team"), "standing": ("driver", "race")}
_SECONDS = 3


def measure(run: Run) -> Iterator[list[Row]]:
    for workload in (_DEFAULT, _RELBENCH):
        if run.wants(case := f"{run.label('f1')}, {workload.name}"):
            yield _compare(run, case, run.sized(workload))


def _compare(run: Run, case: str, workload: Workload) -> list[Row]:
    tables = read_graph(graph=run.data / "f1" / "dnf.yaml") if run.data else _generated(workload)
    data, seeds = _with_features(tables, workload), tables["driver"]
    options = {
        "num_neighbors": list(workload.fan_out),
        "input_nodes": ("driver", seeds.label_index),
        "input_time": seeds.label_time.long(),
        "time_attr": "node_time",
        "temporal_strategy": "last",
    }
    small_batch = next(iter(NeighborLoader(data, batch_size=64, shuffle=True, **options)))
    options |= {"batch_size": workload.batch_size, "shuffle": True, "drop_last": True}
    ours = NeighborLoader(data, fetch_features=False, **options)
    theirs = peers.peer_loader_class(data)(data, **options)
    steps = models.mag_steps(workload, data, ours, theirs)
    steps = {name: steps[name] for name in (OURS, STOCK, EXPERT)}
    peers.check_steps(steps, small_batch)
    dated = data.clone()
    dated["driver"].update({key: seeds[key] for key in ("label_index", "label_time", "y")})
    with _step_of_fit(dated, workload) as step:
        rows = noted(run.time(case, {**steps, _FIT: step}, _SECONDS))
    return [replace(row, target={STOCK: 8, EXPERT: 1}.get(row.column)) for row in rows]


def _generated(workload: Workload) -> HeteroData:
    """Events that each name a driver, a race and perhaps a team, and labels at random times."""
    data, events = HeteroData(), workload.num_nodes // 2
    for kind, share in {"driver": 40, "race": 30, "team": 170}.items():
        data[kind].num_nodes = max(events // share, 4)
    data["race"].node_time = torch.arange(data["race"].num_nodes)
    for kind, keys in _KEYS.items():
        data[kind].num_nodes = events
        for key in keys:
            edges = torch.stack(
                [torch.arange(events), torch.randint(data[key].num_nodes, (events,))]
            )
            data[kind, "to", key].edge_index = edges
            data[key, "rev_to", kind].edge_index = edges.flip(0)
        data[kind].node_time = data[kind, "to", "race"].edge_index[1]
    labels, drivers = (events // 3,), data["driver"]
    drivers.label_index = torch.randint(drivers.num_nodes, labels)
    drivers.label_time = torch.rand(labels, dtype=torch.float64) * data["race"].num_nodes
    drivers.y = torch.randint(2, labels)
    return data


def _with_features(tables: HeteroData, workload: Workload) -> HeteroData:
    """The tables' keys and times, with features of one width, so that no encoder is timed."""
    data = HeteroData()
    for kind, store in tables.node_items():
        data[kind].x = torch.randn(store.num_nodes, workload.num_features)
        if "node_time" in store:
            data[kind].node_time = store.node_time.long()
    for relation, store in tables.edge_items():
        data[relation].edge_index = store.edge_index
    data["driver"].y = torch.randint(2, (data["driver"].num_nodes,))
    return data


@contextmanager
def _step_of_fit(data: HeteroData, workload: Workload) -> Iterator[Call]:
    given = Settings(
        task="classification",
        variant="mean",
        num_neighbors=list(workload.fan_out),
        hidden_channels=workload.width,
        batch_size=workload.batch_size,
        steps_per_epoch=1,
    )
    graph, keys = from_pyg(data, None), count()
    task = make_task(
        given.task, graph, examples_of(data, graph), given.resolved().part(TaskSettings)
    )
    with joined("cpu", False) as ranks:
        run = HistoryRun(task, *new_network(task, given, None, ranks), ranks)
        with make_steps(run) as steps:
            yield lambda: steps.epoch(1, next(keys), threading.Event(), lambda: None)
