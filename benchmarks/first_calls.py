"""Run in a fresh process by the startup section: prints how long each first use takes, in ms."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


def main(ours: bool) -> dict[str, float]:
    times = {}

    @contextmanager
    def timed(case: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        times[case] = (time.perf_counter() - start) * 1e3

    with timed("import"):
        if ours:
            from pyg_sage_ext import SAGEConv
        else:
            from torch_geometric.nn import SAGEConv  # type: ignore[no-redef]

    from torch_geometric.typing import WITH_PYG_LIB

    from benchmarks.peers import step
    from benchmarks.workloads import REAL

    workload = REAL["PubMed"].scaled(0.1)
    data = workload.graph()
    with timed("first layer call"):
        SAGEConv(workload.num_features, workload.width)(data.x, data.edge_index).sum().backward()
    if ours:
        with timed("first step"):
            step.our_step(workload, "mean", data.x, step.our_loader(workload, data))()
    elif WITH_PYG_LIB:
        with timed("first step"):
            model = step.Stock(workload, "mean")
            step.Step(
                model,
                lambda batch: model(batch.x, batch.edge_index)[: batch.batch_size],
                step.peer_loader(workload, data),
            )()
    return times


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1] == "ours")))
