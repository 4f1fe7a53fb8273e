"""A whole training step of each variant, with the heap kept, beside DGL and PyG."""

import copy
import functools
import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch_geometric.data import Data

from benchmarks import products
from benchmarks.peers import step as peers
from benchmarks.peers.dgl import dgl_rows
from benchmarks.peers.step import EXPERT, STOCK, SWAPPED, TRIMMED, Step
from benchmarks.results import FLOOR, OURS, PRODUCTS_ALONE, Row, fastest_row
from benchmarks.run import Run, graph
from benchmarks.sections import HEAP_KEPT
from benchmarks.tables import best_peer
from benchmarks.timing import Call, measure_alone, release_heap
from benchmarks.workloads import PRODUCTS, REDDIT, Workload

# One fan-out for all hops: PyG's LSTM then pads nothing, so its values can equal ours.
_SMALL = replace(
    PRODUCTS, name="products, 128 seeds, fan-out [10, 10]", fan_out=(10, 10), batch_size=128
)

ENVIRONMENT = HEAP_KEPT

# The slow peers run where they cost least, which keeps the whole suite to minutes.
CASES = (
    (PRODUCTS, "mean", (STOCK, EXPERT, SWAPPED)),
    (PRODUCTS, "gcn", (EXPERT,)),
    (PRODUCTS, "maxpool", (EXPERT,)),
    (REDDIT, "mean", (STOCK, TRIMMED, EXPERT, SWAPPED)),
    (REDDIT, "gcn", (EXPERT,)),
    (REDDIT, "meanpool", (EXPERT,)),
    (REDDIT, "maxpool", (EXPERT,)),
    (_SMALL, "lstm", (STOCK, EXPERT)),
)
_SECONDS = 1.5
_OVER_FLOOR = 1.3
_OVER_BEST_PEER = {"products, mean": 2.8, "reddit, mean": 3}


def measure(run: Run) -> Iterator[list[Row]]:
    for workload, variant, names in CASES:
        if run.wants(case := f"{workload.name}, {variant}"):
            rows = compare(run, case, run.sized(workload), variant, names)
            best = best_peer(rows)
            for row in rows:
                if row is best:
                    row.target = _OVER_BEST_PEER.get(case)
                elif row.contender == FLOOR:
                    row.target = 1 / _OVER_FLOOR
            yield rows


def compare(
    run: Run, case: str, workload: Workload, variant: str, names: Sequence[str]
) -> list[Row]:
    data = graph(workload)
    if not run.peers:
        ours = peers.our_step(workload, variant, data.x, peers.our_loader(workload, data))
        return run.time(case, {OURS: ours}, _SECONDS)
    steps = checked_steps(workload, variant, names)
    batch = next(steps[OURS].batches)
    needed = products.step_products(workload, variant, batch)
    calls: dict[str, Call] = {**steps, PRODUCTS_ALONE: products.alone(needed)}
    floor = run.floor(
        case,
        traffic=sum(batch.num_sampled_nodes) * data.x[0].nbytes,
        flops=sum(product.flops for product in needed),
    )
    rows = with_workers(run, run.time(case, calls, _SECONDS), workload, steps, _SECONDS)
    return [*noted(rows), *dgl_rows(run, case, workload, variant, steps[OURS], _SECONDS), floor]


def with_workers(
    run: Run, rows: list[Row], workload: Workload, steps: dict[str, Step], seconds: float
) -> list[Row]:
    """`rows`, in which each peer has the number of loader workers that makes it fastest."""
    sampler, found = loaders(workload)[1].node_sampler, []
    for row in rows:
        times = {}
        for workers in run.workers if _is_on_pygs_loader(row) else ():
            release_heap()
            options = {"num_workers": workers, "persistent_workers": True}
            loader = peers.peer_loader(
                workload, graph(workload), neighbor_sampler=sampler, **options
            )
            step = copy.copy(steps[row.contender])
            step.batches = peers.endless(loader)
            times[workers] = measure_alone(step, run.budget(seconds), workers)
            del step, loader
            gc.collect()  # ends the workers
        tried = [fastest_row(run.section, row.case, row.contender, times)] if times else []
        found.append(min([row, *tried], key=lambda each: each.value or 0))
    return found


def checked_steps(workload: Workload, variant: str, names: Sequence[str]) -> dict[str, Step]:
    """Our step and the named peers', from the same weights, once they agree on a small batch."""
    our_batches, peer_batches, small_batch = loaders(workload)
    ours = peers.our_step(workload, variant, graph(workload).x, our_batches)
    steps = {OURS: ours}
    steps |= {name: peers.peer_step(name, workload, variant, ours, peer_batches) for name in names}
    peers.check_steps(steps, small_batch)
    return steps


def noted(rows: list[Row]) -> list[Row]:
    """Say so where the peers could not use PyG's own loader."""
    for row in rows:
        if _is_on_pygs_loader(row):
            row.note = peers.LOADER_NOTE
    return rows


def _is_on_pygs_loader(row: Row) -> bool:
    return row.contender != PRODUCTS_ALONE and not row.contender.startswith(OURS)


@functools.lru_cache(2)
def loaders(workload: Workload) -> tuple[Iterable[Data], Iterable[Data], Data]:
    """Ours, the peers', and a small batch with features on which to compare scores."""
    data = graph(workload)
    small_batch = replace(workload, batch_size=8).batch(data)
    return peers.our_loader(workload, data), peers.peer_loader(workload, data), small_batch
