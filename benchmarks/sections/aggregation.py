"""`aggregate` from `edge_index`, beside peers whose formats are already built."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

import pyg_sage_ext
from benchmarks.peers.aggregation import PYG, Aggregator, aggregation_peers, distinct_features
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.timing import Mismatch, check_equal
from benchmarks.workloads import HUBS, PRODUCTS, REAL

_SAMPLED = "products batch"
_SORTED = f"{OURS}, edges sorted"
_READY = f"{OURS}, EdgeIndex"  # built outside the time, as the peers' formats are
_INPUTS = (
    (_SAMPLED, 16, "float32"),
    (_SAMPLED, 128, "float32"),
    (_SAMPLED, 64, "bfloat16"),
    (HUBS.name, 64, "float32"),
    ("Cora", 128, "float32"),
    ("PubMed", 512, "float32"),
    ("Photo", 16, "float32"),
    ("Photo", 256, "float32"),
    ("Photo", 128, "bfloat16"),
    ("facebook", 32, "float32"),
    ("ppi", 16, "float32"),
)
_TARGETS = {"mean": 2.5, "max": 4.0}  # forward + backward in float32; otherwise, never behind
PASSES = {"forward": False, "forward + backward": True}


def measure(run: Run) -> Iterator[list[Row]]:
    for (name, width, dtype), reduce, passes in itertools.product(_INPUTS, _TARGETS, PASSES):
        label = run.label(name) if name in REAL else name
        case = f"{label}, width {width}, {dtype}, {reduce}, {passes}"
        if run.wants(case):
            data = _graph(run, name)
            x = distinct_features(data.num_nodes, width, getattr(torch, dtype))
            yield _compare(run, case, x.requires_grad_(PASSES[passes]), data.edge_index, reduce)


@functools.lru_cache(1)
def _graph(run: Run, name: str) -> Data:
    if name == _SAMPLED:
        workload = run.sized(PRODUCTS)
        return workload.batch(graph(workload))
    return run.whole(name) if name in REAL else graph(run.sized(HUBS))


def _compare(run: Run, case: str, x: Tensor, edge_index: Tensor, reduce: str) -> list[Row]:
    grad = x.detach().flip(0)
    if not run.peers:
        alone = functools.partial(pyg_sage_ext.aggregate, edge_index=edge_index, reduce=reduce)
        return run.time(case, {OURS: functools.partial(passes, alone, x, grad)}, 0.12)
    peers = aggregation_peers(edge_index, len(x), len(x), reduce, x.dtype)
    by_target = edge_index[:, edge_index[1].argsort(stable=True)]
    ready = EdgeIndex(by_target, sparse_size=(len(x), len(x)), sort_order="col").fill_cache_()
    orders = {OURS: edge_index, _SORTED: by_target, _READY: ready}
    ours: dict[str, Aggregator] = {
        name: functools.partial(pyg_sage_ext.aggregate, edge_index=edges, reduce=reduce)
        for name, edges in orders.items()
    }
    calls = {
        name: functools.partial(passes, aggregator, x, grad)
        for name, aggregator in (ours | peers).items()
    }

    exact = x.dtype == torch.float32
    expected = calls[PYG]() if exact else passes(peers[PYG], x.float(), grad.float())
    if reduce == "max" and not exact:
        expected = expected[:1]  # 16 bits tie often, and peers share a tie's gradient differently
    absent = []
    for name in [name for name in calls if name != PYG or not exact]:
        try:  # this run also warms it up
            for found, wanted in zip(calls[name](), expected, strict=False):
                check_equal(name, found, wanted)
        except (Mismatch, RuntimeError) as error:
            if name in ours or exact:
                raise
            absent.append(run.absent(case, name, str(error).splitlines()[0]))
            del calls[name]
    del expected

    target = _TARGETS[reduce] if x.requires_grad and exact else 1.0
    rows = run.time(case, calls, 0.12, dict.fromkeys(peers, target), warm_up=False)
    return [*rows, *absent, run.floor(case, traffic=_traffic(x, edge_index))]


def passes(function: Aggregator, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """The output and, if `x` takes one, its gradient."""
    out = function(x)
    return (out.detach(), *torch.autograd.grad(out, x, grad)) if x.requires_grad else (out,)


def _traffic(x: Tensor, edge_index: Tensor) -> int:
    """Each pass reads the edges and each row that they name once, and writes every row."""
    ends = edge_index if x.requires_grad else edge_index[:1]
    rows = sum(len(x) + int(end.bincount().count_nonzero()) for end in ends)
    return rows * x[0].nbytes + len(ends) * edge_index.nbytes
