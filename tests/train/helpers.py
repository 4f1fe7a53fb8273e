"""Small graphs, short runs and real processes for the tests of training."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch_geometric.data import HeteroData

from pyg_sage_ext import fit
from pyg_sage_ext.graph.pyg import examples_of, from_pyg
from pyg_sage_ext.io.generated import generated_graph
from pyg_sage_ext.tasks.registry import make_task
from pyg_sage_ext.tasks.task import TaskSettings
from pyg_sage_ext.train.ranks import leave
from pyg_sage_ext.train.settings import Settings

QUICK = {"hidden_channels": 16, "epochs": 3, "progress": False, "baselines": False}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
DEADLINE = 300  # Seconds after which a process counts as hung.


def small_graph(num_nodes=240, seed=0, **changes):
    """Three communities, with the first 60% of the nodes to train on. None removes a field."""
    data = generated_graph(num_nodes, num_classes=3, num_features=8, seed=seed)
    part = torch.arange(num_nodes) * 5 // num_nodes
    data.train_mask, data.val_mask, data.test_mask = part < 3, part == 3, part == 4
    data.num_nodes = num_nodes
    return changed(data, **changes)


def typed_graph():
    """Papers whose own features say nothing of their class, but whose authors' and topics do."""
    draws, data = torch.Generator().manual_seed(0), HeteroData()
    papers, part = torch.arange(240), torch.arange(240) // 48
    data["paper"].x, data["paper"].y = torch.randn(240, 4, generator=draws), papers % 3
    data["paper"].update({"train_mask": part < 3, "val_mask": part == 3, "test_mask": part == 4})
    data["author"].x = torch.eye(3).repeat(30, 1) + torch.randn(90, 3, generator=draws) / 2
    data["topic.v2"].node_ids = [f"topic {topic}" for topic in range(6)]
    authors = papers.repeat(2) % 3 + 3 * torch.randint(30, (480,), generator=draws)
    data["author", "wrote", "paper"].edge_index = torch.stack([authors, papers.repeat(2)])
    data["paper", "about", "topic.v2"].edge_index = torch.stack([papers, papers % 6])
    return data


def changed(data, **changes):
    data = data.clone()
    for name, value in changes.items():
        setattr(data, name, value)
    return data


def quick_fit(data, **options):
    return fit(data, **QUICK | options)


def task_of(data, **options):
    settings = Settings(**options).resolved()
    graph = from_pyg(data, settings.split_by)
    return make_task(settings.task, graph, examples_of(data, graph), settings.part(TaskSettings))


def weights(trained):
    """Everything learned: the model, the scaling, the node table and the probe."""
    return trained._network.state_dict()


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def _child(target, *arguments):
    torch.set_num_threads(1)  # As in the parent, whose weights it may have to match.
    target(*arguments)


@contextmanager
def running(target, *argument_lists):
    """One new process for each list of arguments. None outlives the block."""
    context = multiprocessing.get_context("forkserver")
    # Imported once, and not in each process. Optimizers load the second on first use.
    context.set_forkserver_preload(["pyg_sage_ext.train.fit", "torch._dynamo", "pytest"])
    processes = [context.Process(target=_child, args=(target, *rest)) for rest in argument_lists]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def exit_codes(target, *argument_lists):
    """Runs the processes to their end. One that hangs has the code None."""
    with running(target, *argument_lists) as processes:
        for process in processes:
            process.join(DEADLINE)
        return [process.exitcode for process in processes]


def _rank(job, folder, rank, size):
    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
    job(folder, rank)
    leave()


def launch(job, folder, size=2):
    """Runs `job(folder, rank)` in a process group, and returns the exit codes."""
    (folder / "store").unlink(missing_ok=True)
    return exit_codes(_rank, *([job, folder, rank, size] for rank in range(size)))
