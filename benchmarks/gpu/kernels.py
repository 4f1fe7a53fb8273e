"""Each launcher's time, beside what its bytes would take at the speed of a plain copy."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.trial import Trial
from benchmarks.results import FLOOR, OURS, Row, timed_rows
from benchmarks.timing import Call, check_equal
from benchmarks.workloads import PRODUCTS, Workload
from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels import triton as launchers
from pyg_sage_ext.kernels.interface import KeyedTail
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.batches import to_blocks

SAMPLED, WHOLE = "batch", "whole graph"

_SHARE_OF_COPY = 0.7  # the target for the forward pass
_ORACLE_CELLS = 2**28  # the oracle writes out edges x width, several times
_AGGREGATIONS = (
    (SAMPLED, 128, torch.float32, ("mean", "max")),
    (SAMPLED, 256, torch.bfloat16, ("mean",)),
    (SAMPLED, 602, torch.float32, ("mean",)),
    (WHOLE, 47, torch.float32, ("mean",)),
    (WHOLE, 128, torch.float32, ("mean", "max")),
)


class Launch(NamedTuple):
    name: str
    launcher: str
    arguments: tuple
    traffic: int  # bytes, with a row counted each time that it is gathered


def adjacencies(trial: Trial, workload: Workload) -> dict[str, Adjacency]:
    """Short rows, as in the first layer of a sampled batch, and a whole graph with hubs."""
    workload = trial.sized(workload)
    data = trial.graph(workload)
    batch = workload.batch(data)
    whole = Adjacency.from_edge_index(data.edge_index, data.num_nodes, data.num_nodes)
    return {SAMPLED: to_blocks(batch)[0], WHOLE: whole}


def aggregation(edges: Adjacency, width: int, dtype: torch.dtype, reduce: str) -> list[Launch]:
    """The forward pass, and the gradients for the features and for edge weights."""
    rowptr, col, mean = edges.rowptr, edges.col, reduce == "mean"
    x = torch.randn(edges.num_sources, width, dtype=dtype, device=col.device)
    forward = (x, rowptr, col, None, reduce, dtype, not mean)
    out, winner = launchers.reduce_rows(*forward)
    grad, transposed = torch.randn_like(out), edges.transposed("triton")
    row, winners = x[0].nbytes, 0 if winner is None else winner[0].nbytes
    gathered = len(col) * row + col.nbytes
    spread = (grad, rowptr, transposed, None, mean, winner)
    return [
        Launch("forward", "reduce_rows", forward, gathered + len(out) * (row + winners)),
        Launch("backward", "spread_rows", spread, gathered + len(col) * winners + x.nbytes),
        Launch(
            "weights' gradient",
            "edge_dots",
            (x, grad, rowptr, col, mean, winner),
            gathered + len(out) * (row + winners) + 4 * len(col),
        ),
    ]


def building(edges: Adjacency) -> list[Launch]:
    rowptr, col, targets = edges.rowptr, edges.col, edges.num_targets
    source, target = edges.edge_index()[:, torch.randperm(len(col), device=col.device)]
    ends, heads = source.nbytes + target.nbytes, torch.arange(targets).to(col)
    compress = (source, target, targets, col.dtype, False, False)
    return [
        Launch("survey", "survey", (source, target), ends),
        Launch("compress", "compress", compress, ends + col.nbytes + rowptr.nbytes),
        Launch("transpose", "transpose", (rowptr, col, edges.num_sources), 3 * col.nbytes),
        Launch("prepend", "prepend", (rowptr, col, heads), 2 * (col.nbytes + heads.nbytes)),
    ]


def finishing(h: Tensor) -> Iterator[Launch]:
    bias, grad = torch.randn_like(h[0]), torch.randn_like(h)
    for name, tail in (
        ("dropout", KeyedTail(act="relu", dropout=0.5, key=1)),
        ("norm", KeyedTail(act="relu", normalize=True)),
    ):
        yield Launch(f"ReLU and {name}", "finish", (h.clone(), bias, tail), 2 * h.nbytes)
        backward = (grad, h, bias, tail)
        yield Launch(f"ReLU and {name}, backward", "finish_backward", backward, 3 * h.nbytes)


def call_of(launch: Launch) -> Call:
    return lambda: getattr(launchers, launch.launcher)(*launch.arguments)


def outputs(backend: object, launch: Launch) -> list[Tensor]:
    first, *rest = launch.arguments
    in_place = [first := first.clone()] if launch.launcher == "finish" else []
    result = getattr(backend, launch.launcher)(first, *rest)
    returned = result if isinstance(result, tuple) else (result,)
    return [tensor for tensor in (*in_place, *returned) if tensor is not None]


def check(launch: Launch, expected: list[Tensor]) -> None:
    for found, wanted in zip(outputs(launchers, launch), expected, strict=True):
        if found.is_floating_point():
            check_equal(launch.name, found, wanted)
        else:
            torch.testing.assert_close(found, wanted)


def measure(trial: Trial) -> Iterator[list[Row]]:
    source = torch.randn(2**10 if trial.smoke else 2**28, device=trial.device)
    copy = torch.empty_like(source).copy_
    per_ms = 2 * source.nbytes / statistics.median(trial.device_ms(lambda: copy(source)))
    yield [Row("machine", "copy, bytes read and written", "torch", per_ms / 1e6, "GB/s")]

    def timed(case: str, launch: Launch, checked: bool = True) -> Iterator[list[Row]]:
        case = f"{case}, {launch.name}"
        target = _SHARE_OF_COPY if launch.launcher == "reduce_rows" else None
        with trial.going_on(case):
            if checked:
                check(launch, outputs(scatter, launch))
            rows = timed_rows("kernel", case, {OURS: trial.device_ms(call_of(launch))})
            yield [*rows, Row("kernel", case, FLOOR, launch.traffic / per_ms, target=target)]

    graphs = adjacencies(trial, PRODUCTS)
    for graph, width, dtype, reductions in _AGGREGATIONS:
        edges, width = graphs[graph], width // 8 if trial.smoke else width
        for reduce in reductions:
            case = f"{graph}, {width} {str(dtype).removeprefix('torch.')}, {reduce}"
            with trial.going_on(case):
                for launch in aggregation(edges, width, dtype, reduce):
                    yield from timed(case, launch, edges.num_edges * width < _ORACLE_CELLS)
    for graph, edges in graphs.items():
        for launch in building(edges):
            yield from timed(graph, launch)
    h = torch.randn(graphs[SAMPLED].num_targets, PRODUCTS.width, device=trial.device)
    for launch in finishing(h):
        yield from timed(f"{SAMPLED}, {h.size(1)} float32", launch)
