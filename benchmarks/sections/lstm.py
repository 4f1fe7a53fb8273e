"""`LSTMSAGEConv` beside PyG's ``SAGEConv(aggr="lstm")``, forward and backward."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch_geometric

import pyg_sage_ext
from benchmarks.peers.aggregation import PYG
from benchmarks.peers.step import copy_weights
from benchmarks.products import linear
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.sections.layer import layer_call
from benchmarks.timing import check_equal
from benchmarks.workloads import PRODUCTS

# PyG pads every row to the largest degree, so its memory sets the number of seeds.
_BATCHES = {"32 seeds, every row": (32, False), "256 seeds, target rows only": (256, True)}
_WIDTH = 128


def measure(run: Run) -> Iterator[list[Row]]:
    for name, (seeds, targets_only) in _BATCHES.items():
        if run.wants(case := f"products, fan-out [25, 10], {name}"):
            yield _sampled(run, case, seeds, targets_only)
    if run.wants(case := f"{run.label('Photo')}, whole, width {_WIDTH}"):
        data = run.whole("Photo")
        x, grad = torch.randn(2, data.num_nodes, _WIDTH)
        call = layer_call(pyg_sage_ext.LSTMSAGEConv(_WIDTH, _WIDTH), x, data.edge_index, grad)
        padded = x.nbytes * int(data.edge_index[1].bincount().max()) / 1e9
        yield [
            *run.time(case, {OURS: call}, 1),
            run.absent(case, PYG, f"not run: its padded input alone is {padded:.2g} GB"),
            _floor(run, case, x, data.edge_index),
        ]


def _sampled(run: Run, case: str, seeds: int, targets_only: bool) -> list[Row]:
    workload = run.sized(replace(PRODUCTS, fan_out=(25, 10), batch_size=seeds))
    batch = workload.batch(graph(run.sized(PRODUCTS)))
    rows = sum(batch.num_sampled_nodes[:-1]) if targets_only else batch.num_nodes
    x = (batch.x, batch.x[:rows]) if targets_only else batch.x
    ours = pyg_sage_ext.LSTMSAGEConv(workload.num_features, _WIDTH)
    theirs = torch_geometric.nn.SAGEConv(workload.num_features, _WIDTH, aggr="lstm")
    copy_weights(ours, theirs)

    # PyG reads its state after the padding, so only the rows without any can agree.
    degree = batch.edge_index[1].bincount(minlength=rows)
    full = degree == degree.max()
    with torch.no_grad():
        check_equal(OURS, ours.eval()(x, batch.edge_index)[full], theirs(x, batch.edge_index)[full])

    grad = torch.randn(rows, _WIDTH)
    calls = {
        name: layer_call(conv.train(), x, batch.edge_index, grad)
        for name, conv in ((OURS, ours), (PYG, theirs))
    }
    return [*run.time(case, calls, 1, {PYG: 3}), _floor(run, case, batch.x, batch.edge_index)]


def _floor(run: Run, case: str, x: torch.Tensor, edge_index: torch.Tensor) -> Row:
    """The LSTM's own products: one for each source, and one for each edge but a target's first."""
    (sources, width), later_edges = x.shape, edge_index.size(1) - len(edge_index[1].unique())
    products = linear(sources, width, 4 * width, 0) + linear(later_edges, width, 4 * width, width)
    return run.floor(case, flops=sum(product.flops for product in products))
