"""A whole training step of each variant, beside PyG at four levels of tuning."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch_geometric.data import Data

from benchmarks import products
from benchmarks.peers import step as peers
from benchmarks.peers.step import COMPILED, EXPERT, STOCK, SWAPPED, TRIMMED, Step
from benchmarks.results import OURS, PRODUCTS_ALONE, Row
from benchmarks.run import Run, graph
from benchmarks.timing import Call
from benchmarks.workloads import PRODUCTS, REDDIT, Workload

# One fan-out for all hops: PyG's LSTM then pads nothing, so its values can equal ours.
_SMALL = replace(
    PRODUCTS, name="products, 128 seeds, fan-out [10, 10]", fan_out=(10, 10), batch_size=128
)
_UNCOMPILED = (STOCK, TRIMMED, EXPERT, SWAPPED)

# The slow peers run where they cost least, which keeps the whole suite to minutes.
CASES = (
    (PRODUCTS, "mean", (STOCK, COMPILED, TRIMMED, EXPERT, SWAPPED)),
    (PRODUCTS, "gcn", (EXPERT,)),
    (PRODUCTS, "meanpool", (EXPERT,)),
    (PRODUCTS, "maxpool", (EXPERT,)),
    (REDDIT, "mean", (STOCK, COMPILED, TRIMMED, EXPERT, SWAPPED)),
    (REDDIT, "gcn", _UNCOMPILED),
    (REDDIT, "meanpool", _UNCOMPILED),
    (REDDIT, "maxpool", _UNCOMPILED),
    (_SMALL, "lstm", (STOCK, TRIMMED, EXPERT)),
)
_OVER_PRODUCTS = 1.5
_OVER_EXPERT = {"meanpool": 1.3, "maxpool": 2.0}
_MEAN_OVER_EXPERT = {PRODUCTS.name: 5.0, REDDIT.name: 3.0}


def measure(run: Run) -> Iterator[list[Row]]:
    for workload, variant, names in CASES:
        if run.wants(case := f"{workload.name}, {variant}"):
            targets = {PRODUCTS_ALONE: 1 / _OVER_PRODUCTS}
            if variant == "mean":
                targets[EXPERT] = _MEAN_OVER_EXPERT[workload.name]
            elif variant in _OVER_EXPERT:
                targets[EXPERT] = _OVER_EXPERT[variant]
            yield compare(run, case, run.sized(workload), variant, names, targets)


def compare(
    run: Run,
    case: str,
    workload: Workload,
    variant: str,
    names: Sequence[str],
    targets: dict[str, float],
) -> list[Row]:
    steps = checked_steps(workload, variant, names)
    batch = next(steps[OURS].batches)
    needed = products.step_products(workload, variant, batch)
    calls: dict[str, Call] = {**steps, PRODUCTS_ALONE: products.alone(needed)}
    floor = run.floor(
        case,
        traffic=sum(batch.num_sampled_nodes) * graph(workload).x[0].nbytes,
        flops=sum(product.flops for product in needed),
    )
    return [*noted(run.time(case, calls, 1.5, targets)), floor]


def checked_steps(workload: Workload, variant: str, names: Sequence[str]) -> dict[str, Step]:
    """Our step and the named peers', from the same weights, once they agree on a small batch."""
    our_batches, peer_batches, small_batch = _loaders(workload)
    ours = peers.our_step(workload, variant, graph(workload).x, our_batches)
    steps = {OURS: ours}
    steps |= {name: peers.peer_step(name, workload, variant, ours, peer_batches) for name in names}
    peers.check_steps(steps, small_batch)
    return steps


def noted(rows: list[Row]) -> list[Row]:
    """Say so where the peers could not use PyG's own loader."""
    for row in rows:
        if row.contender not in (OURS, PRODUCTS_ALONE):
            row.note = peers.LOADER_NOTE
    return rows


@functools.lru_cache(2)
def _loaders(workload: Workload) -> tuple[Iterable[Data], Iterable[Data], Data]:
    data = graph(workload)
    small_batch = replace(workload, batch_size=8).batch(data)
    return peers.our_loader(workload, data), peers.peer_loader(workload, data), small_batch
