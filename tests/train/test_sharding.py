"""One copy of the edges on a host, and features and activations that the ranks share out.

Starting ranks is slow, so each launch checks many things.
"""

import os
import signal
import sys
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyg_sage_ext import GraphSAGE, TrainedModel
from pyg_sage_ext.cli.main import main
from pyg_sage_ext.cli.sources import Source
from pyg_sage_ext.graph.mapped import mapped_at
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.graph.shards import ShardedFeatures
from pyg_sage_ext.model.history import History
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.nn import sharded_inference
from pyg_sage_ext.nn.inference import allocator, infer_typed
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.sampling.relation import Relation
from pyg_sage_ext.train import host
from pyg_sage_ext.train.batches import Batches
from pyg_sage_ext.train.ranks import joined
from tests.cli.helpers import ENVIRONMENT, python, read_rows, write_graph, write_rows
from tests.tasks.link_graphs import BUYS, friends, shop
from tests.train.helpers import (
    LOOPBACK,
    launch,
    quick_fit,
    same_weights,
    small_graph,
    typed_graph,
)
from tests.train.test_shared_memory import memory_files

pytest.importorskip("safetensors")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shares through /proc")

RUN = {"batch_size": 24, "epochs": 2}


@contextmanager
def _made(kind):
    """Yields a list that gains each new object of the class `kind`."""
    found, build = [], kind.__init__

    def noting(self, *args, **options):
        build(self, *args, **options)
        found.append(self)

    with mock.patch.object(kind, "__init__", noting):
        yield found


def _mapped(folder):
    return torch.from_numpy(np.load(folder / "x.npy", mmap_mode="r"))


def _cases(folder):
    x, edges = small_graph().x, small_graph().edge_index
    weights = torch.linspace(0.5, 2, edges.size(1))
    yield small_graph(x=_mapped(folder)), {"baselines": True}
    yield small_graph(x=(40 * x + 9).double(), edge_weight=weights), {"variant": "gcn"}
    yield small_graph(x=x.relu().to_sparse_csr()), {"inductive": True, "baselines": True}
    yield small_graph(x=x[:, :1]), {"variant": "maxpool", "linear_head": True}  # fewer than ranks
    yield small_graph(), {"variant": "lstm"}
    yield small_graph(edge_attr=weights[:, None].square()), {}
    # The first rank has one node more to score than the others, and so one more batch.
    scored = {"val_mask": torch.arange(240) >= 191, "test_mask": None}
    yield small_graph(**scored), {"recipe": "authors", "variant": "meanpool", "neighbor_table": 4}
    yield small_graph(x=None), {"unsupervised": True, "steps_per_epoch": 2}
    yield typed_graph(), {"num_layers": 3}
    yield friends().update({"x": x}), {"task": "link", "batch_size": 128}
    timed = shop(240, 240, 600)
    timed[BUYS].edge_time = torch.arange(timed[BUYS].num_edges)
    timed["user"].x, timed["item"].x = x, -x
    yield timed, {"task": "link", "batch_size": 128, "epochs": 1}


def _train_both_ways(folder, rank, count=None):
    sharded_inference._EDGES_AT_ONCE = 500
    for data, options in islice(_cases(folder), count):
        whole = quick_fit(data, **RUN | options)
        with _made(Batches) as made:
            sharded = quick_fit(data, shard_features=True, **RUN | options)
        given = filter(None, (each.given for each in made[0].view.features.values()))
        assert all(isinstance(each, ShardedFeatures) for each in given)
        assert same_weights(sharded, whole), options
        for part in ("val", "test", "baselines"):
            assert sharded.report[part] == whole.report[part], (options, part)
        _infer_as_one_process_does(
            sharded._network, sharded._network.checked(from_pyg(data)), folder
        )


def _on_three_ranks(folder, rank):
    _train_both_ways(folder, rank, 1)
    _infer_with_edge_features()
    with _made(Batches) as made:
        quick_fit(small_graph(x=_mapped(folder)), shard_features=True, **RUN)
    held = made[0].view.features[None].x
    assert torch.equal(held, _mapped(folder)[80 * rank :][:80])
    assert held.untyped_storage().nbytes() == held.nbytes and not mapped_at(held.data_ptr())


def _infer_as_one_process_does(network, graph, folder):
    kind, alone = network.head.node_type, Scorer(network, None)
    some = [torch.arange(240), torch.tensor([239, 3, 3, 100]), torch.tensor([7])[:0]]
    with joined("cpu", True) as ranks, mock.patch("pyg_sage_ext.model.inference.BATCH_SIZE", 70):
        view = ranks.view(network, graph)
        for nodes, embed, scratch in zip(some, (0, 1, 0), (None, folder, None), strict=True):
            found = Scorer(network, scratch, peers=ranks)(view, {kind: nodes}, embed)
            torch.testing.assert_close(found, alone(network.view(graph), {kind: nodes}, embed))


def _infer_with_edge_features():
    torch.manual_seed(0)
    data, size = small_graph(), 240
    values = torch.rand(data.num_edges), False, torch.randn(data.num_edges, 3)
    edges = {None: Adjacency.from_edge_index(data.edge_index, size, size, *values)}
    sources = {None: sharded_inference.Source(size, data.x.__getitem__, True)}
    options = {"depth": None, "batch_size": 70, "allocate": allocator(data.x.device)}
    with joined("cpu") as ranks:
        for choices in {"jk": "cat"}, {"aggr": "max"}, {"variant": "gcn"}, {"variant": "maxpool"}:
            model = GraphSAGE(8, 16, 2, edge_dim=3, **choices)
            for nodes in {None: torch.arange(size)}, {None: torch.tensor([9, 0])}:
                torch.testing.assert_close(
                    sharded_inference.infer_sharded(model, sources, edges, nodes, ranks, **options),
                    infer_typed(model, {None: data.x}, edges, nodes),
                )


def test_sharded_runs_give_the_unsharded_weights_and_one_process_outputs(tmp_path):
    np.save(tmp_path / "x.npy", torch.randn(240, 72).half().numpy())
    assert launch(_train_both_ways, tmp_path) == [0, 0]
    assert launch(_on_three_ranks, tmp_path, size=3) == [0, 0, 0]


def _share_a_host(folder, rank):
    many = torch.randint(240, (2, 60_000), generator=torch.Generator().manual_seed(0))
    data = small_graph(edge_index=many)
    with (
        _made(Batches) as made,
        mock.patch.object(Relation, "from_edges", wraps=Relation.from_edges) as compress,
    ):
        expected = quick_fit(data, inductive=True, **RUN)
    assert compress.call_count == (0 if rank else 2)
    files = [None, None]
    dist.all_gather_object(files, mapped_at(made[0].view.topology.relations[None].col.data_ptr()))
    assert files[0] == files[1] and files[0].is_shared
    del made[:], compress
    assert not memory_files()

    with mock.patch.object(host, "first_on_host", lambda: [0, 1]):  # as on two hosts
        assert same_weights(quick_fit(data, inductive=True, shard_features=True, **RUN), expected)
    with pytest.raises(ValueError, match="different graphs"):
        quick_fit(small_graph(seed=rank))
    with pytest.raises(ValueError, match="training set is empty"):
        quick_fit(small_graph(train_mask=torch.zeros(240, dtype=torch.bool)))
    data.x[200, 1] = torch.inf
    with pytest.raises(FloatingPointError, match=r"x\[200, 1\] is inf"):
        quick_fit(data, shard_features=True, standardize=False, **RUN)
    assert not memory_files()

    _fetch_a_step_ahead()
    _share_a_history(rank)
    _run_the_commands(folder, rank)


def _share_a_history(rank):
    data = small_graph(y=None, train_mask=None, val_mask=None, test_mask=None)
    data.edge_label, data.edge_time = data.edge_index[1] % 2, torch.arange(data.num_edges)
    with _made(History) as made:
        report = quick_fit(data, epochs=1, batch_size=512).report
    assert bool(made) == (rank == 0) and 0 <= report["test"] <= 1


def _fetch_a_step_ahead():
    events, fetch = [], ShardedFeatures.fetch
    with (
        mock.patch.object(ShardedFeatures, "fetch", lambda *a: events.append("f") or fetch(*a)),
        register_optimizer_step_pre_hook(lambda *_: events.append("s")),
    ):
        quick_fit(small_graph(), shard_features=True, standardize=False, **RUN)
    assert "".join(events) == "ffsfss" * 2


FILES = "--edges edges.csv --features x.npy"
TRAIN = f"train {FILES} --labels labels.csv --epochs 2 --batch-size 16 --no-progress"


def _write_files():
    data, _ = write_graph()
    np.save("x.npy", data.x.repeat(1, 40).numpy())
    np.save(
        "nan.npy", np.where(np.arange(150 * 160) == 140 * 160 + 3, np.nan, 0.5).reshape(150, -1)
    )
    write_rows("edges.csv", [("source", "target"), *data.edge_index.T.tolist()])
    write_rows("labels.csv", [("id", "label"), *enumerate(data.y.tolist())])


def _commands(name, flag):
    yield f"{TRAIN} --out {name}.sage {flag}"
    yield f"predict {name}.sage {FILES} --probabilities --out {name}.csv {flag}"
    yield f"embed {name}.sage {FILES} --out {name}.npy {flag}"


def _run_the_commands(folder, rank):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK=str(rank))
    with mock.patch.object(Source, "load", autospec=True, side_effect=Source.load) as load:
        for command in (*_commands("whole", ""), *_commands("sharded", "--shard-features")):
            assert main(command.split()) == 0
            dist.barrier()
    assert load.call_count == (0 if rank else 6)
    with (
        mock.patch("pyg_sage_ext.cli.main._SECONDS_FOR_RANK_0", 0),
        redirect_stderr(StringIO()) as said,
    ):
        assert main(f"{TRAIN} --shard-features".replace("x.npy", "nan.npy").split()) == 1
    assert "x[140, 3] is nan" in said.getvalue()


def _assert_same_results():
    assert same_weights(TrainedModel.load("sharded.sage"), TrainedModel.load("whole.sage"))
    sharded, whole = (read_rows(f"{name}.csv") for name in ("sharded", "whole"))
    assert [row["label"] for row in sharded] == [row["label"] for row in whole]
    chances = [[float(row["p_0"]) for row in rows] for rows in (sharded, whole)]
    assert len(whole) == 150 and chances[0] == pytest.approx(chances[1], abs=1e-5)
    np.testing.assert_allclose(np.load("sharded.npy"), np.load("whole.npy"), atol=1e-5)


def test_one_rank_prepares_a_hosts_graph_and_the_commands_shard(tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    _write_files()
    assert launch(_share_a_host, tmp_path) == [0, 0]
    _assert_same_results()


def _killed_then_resumed(folder, rank):
    options = RUN | {"epochs": 3, "checkpoint": folder / "run", "resume": True}
    if not (folder / "run" / "checkpoint.safetensors").exists():
        steps = iter(range(1, 100))
        register_optimizer_step_pre_hook(
            lambda *_: (
                os.kill(os.getpid(), signal.SIGKILL) if not rank and next(steps) > 4 else None
            )
        )
    resumed = quick_fit(small_graph(), shard_features=True, **options)
    assert same_weights(resumed, quick_fit(small_graph(), **RUN | {"epochs": 3}))


def test_killed_rank_ends_the_job_and_a_resumed_one_is_whole(tmp_path):
    assert launch(_killed_then_resumed, tmp_path) == [-signal.SIGKILL, 1]
    assert launch(_killed_then_resumed, tmp_path) == [0, 0]


@pytest.mark.slow
def test_torchrun_trains_and_predicts_from_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _write_files()
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d "
    torchrun += "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 -m pyg_sage_ext"
    with mock.patch.dict(ENVIRONMENT, LOOPBACK):
        for command in (*_commands("whole", ""), *_commands("sharded", "--shard-features")):
            python(*torchrun.split(), *command.split())
    _assert_same_results()
