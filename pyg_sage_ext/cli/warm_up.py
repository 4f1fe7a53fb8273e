"""Compiling kernels while DuckDB reads, which leaves Python free."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.sampling.topology import Topology

_LARGE_BYTES = 1 << 24  # Less is read before the first kernel would be ready.


@contextmanager
def compiling_meanwhile(files: list[Path]) -> Iterator[None]:
    """Prepares the kernels that every run needs, whatever its files hold. It ends with the block:
    a second caller of the kernels would take the threads of the first, and change its rounding."""
    with ThreadPoolExecutor(1) as pool:
        if sum(path.stat().st_size for path in files if path.is_file()) >= _LARGE_BYTES:
            pool.submit(sort_and_sample)  # What fails here fails again in the run, and is reported.
        yield


def sort_and_sample() -> None:
    edges = torch.tensor([[0, 1, 2, 1], [1, 0, 1, 2]])
    topology = Topology.from_edges({None: edges}, {None: 3})
    Sampler(topology, [1, 1]).sample({None: torch.arange(2)}, 0)
