"""Every sampling mode: our sampler beside PyG's on pyg-lib and on torch-sparse."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch_geometric.sampler as pyg
import torch_geometric.typing as installed
from torch_geometric.data import Data, HeteroData

from benchmarks.results import OURS
from benchmarks.timing import Call, Mismatch
from benchmarks.workloads import PRODUCTS, REDDIT, Workload
from pyg_sage_ext import NeighborSampler

MODES = Workload("modes", 100_000, 2_500_000, 0, 0, (15, 10), 1024)
TINY = Workload("tiny", 1_000, 10_000, 0, 0, (5, 5), 16)  # where the cost of a call decides
_LATEST = 1_000_000
_WRITES = ("author", "writes", "paper")

_BOTH = ("pyg-lib", "torch-sparse")
_OPTIONS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "uniform": ({}, _BOTH),
    "with replacement": ({"replace": True}, _BOTH),
    "all neighbours": ({"num_neighbors": [-1, -1]}, _BOTH),
    "disjoint": ({"disjoint": True}, ("pyg-lib",)),
    "weighted": ({"weight_attr": "weight"}, ("pyg-lib",)),
    "weighted, with replacement": ({"weight_attr": "weight", "replace": True}, ("pyg-lib",)),
    "node time": ({"time_attr": "time"}, ("pyg-lib",)),
    "edge time": ({"time_attr": "edge_time"}, ("pyg-lib",)),
    "edge time, last": ({"time_attr": "edge_time", "temporal_strategy": "last"}, ("pyg-lib",)),
    "bidirectional": ({"subgraph_type": "bidirectional"}, _BOTH),
    "induced": ({"subgraph_type": "induced"}, ("torch-sparse",)),
}
_TYPED = ("uniform", "disjoint", "node time", "bidirectional", "induced")


def cases(quick: bool) -> Iterator[tuple[str, dict[str, Call]]]:
    """Each contender samples one batch a call: no features, and the same seeds for all."""
    share = 0.02 if quick else 1
    for workload in PRODUCTS.scaled(share), REDDIT.scaled(share), TINY:
        data = Data(edge_index=workload.edges(), num_nodes=workload.num_nodes)
        yield workload.name, _contenders(data, workload, _from_nodes(workload), {}, _BOTH)

    workload = MODES.scaled(share)
    data = _attributed(workload)
    for name, (options, peers) in _OPTIONS.items():
        draw = _from_nodes(workload, timed="time_attr" in options)
        yield name, _contenders(data, workload, draw, options, peers)
    for mode in "binary", "triplet":
        draw = _from_links(data.edge_index[:, : workload.batch_size // 2], mode)
        yield f"links, {mode} negatives", _contenders(data, workload, draw, {}, _BOTH)

    data = _typed(data)
    for name in _TYPED:
        options, peers = _OPTIONS[name]
        draw = _from_nodes(workload, "paper", timed="time_attr" in options)
        yield f"heterogeneous, {name}", _contenders(data, workload, draw, options, peers)


def _attributed(workload: Workload) -> Data:
    generator, edges = torch.Generator().manual_seed(1), workload.edges()
    return Data(
        edge_index=edges,
        num_nodes=workload.num_nodes,
        weight=torch.rand(edges.size(1), generator=generator),
        time=torch.randint(_LATEST, (workload.num_nodes,), generator=generator),
        edge_time=torch.randint(_LATEST, (edges.size(1),), generator=generator),
    )


def _typed(data: Data) -> HeteroData:
    """Two node types of the graph's size, and three edge types that each have a quarter of it."""
    typed = HeteroData()
    for kind in "author", "paper":
        typed[kind].num_nodes, typed[kind].time = data.num_nodes, data.time
    cites, writes = data.edge_index.chunk(4, dim=1)[:2]
    typed["paper", "cites", "paper"].edge_index = cites.contiguous()
    typed[_WRITES].edge_index = writes.contiguous()
    typed["paper", "rev_writes", "author"].edge_index = writes.flip(0)
    return typed


def _from_nodes(workload: Workload, kind: str | None = None, timed: bool = False) -> Callable:
    seeds = torch.randperm(workload.num_nodes, generator=torch.Generator().manual_seed(2))
    seeds = seeds[: workload.batch_size]
    time = torch.full_like(seeds, _LATEST * 3 // 4) if timed else None
    return lambda sampler: sampler.sample_from_nodes(pyg.NodeSamplerInput(None, seeds, time, kind))


def _from_links(links: torch.Tensor, mode: str) -> Callable:
    inputs, negatives = pyg.EdgeSamplerInput(None, *links), pyg.NegativeSampling(mode)
    return lambda sampler: sampler.sample_from_edges(inputs, negatives)


def _contenders(
    data: Any, workload: Workload, draw: Callable, options: dict[str, Any], peers: tuple[str, ...]
) -> dict[str, Call]:
    options = {"num_neighbors": list(workload.fan_out), **options}
    contenders: dict[str, Call] = {OURS: partial(draw, NeighborSampler(data, **options))}
    present = {"pyg-lib": installed.WITH_PYG_LIB, "torch-sparse": installed.WITH_TORCH_SPARSE}
    if any(present[peer] for peer in peers):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about torch-sparse without pyg-lib
            theirs = partial(draw, pyg.NeighborSampler(data, **options))
        calls = {"pyg-lib": theirs, "torch-sparse": partial(_without_pyg_lib, theirs)}
        contenders.update({peer: calls[peer] for peer in peers if present[peer]})
    _check_sizes(contenders, repeats=max(1, 256 // workload.batch_size))
    return contenders


def _without_pyg_lib(call: Call) -> object:
    with mock.patch.object(installed, "WITH_PYG_LIB", False):
        return call()


def _check_sizes(contenders: dict[str, Call], repeats: int) -> None:
    """Draws differ, so equal work is what can be checked: as many nodes and edges on average."""
    torch.manual_seed(0)
    sizes = {
        name: torch.tensor([_size(call()) for _ in range(repeats)]).double().mean(0)
        for name, call in contenders.items()
    }
    for name, size in sizes.items():
        if not torch.allclose(size, sizes[OURS], rtol=0.05):
            raise Mismatch(
                f"{name} draws {size.tolist()} nodes and edges; we {sizes[OURS].tolist()}."
            )


def _size(out: Any) -> list[int]:
    fields = out.node, out.row
    return [sum(map(len, f.values())) if isinstance(f, dict) else len(f) for f in fields]
