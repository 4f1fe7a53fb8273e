"""Each entry of the launch table beside its neighbours, on short rows and on hubs.

The fastest replaces an entry only if it wins clearly. The result is a line of `tiles.py`, and a
further sweep goes on from there.
"""

import statistics
from collections.abc import Iterator
from unittest import mock

import torch

from benchmarks.gpu import kernels
from benchmarks.gpu.trial import Trial
from benchmarks.results import OURS, Row
from benchmarks.workloads import PRODUCTS
from pyg_sage_ext.kernels import triton as launchers
from pyg_sage_ext.kernels.triton.tiles import TILES, Tile

_DTYPES = {"32-bit": torch.float32, "16-bit": torch.bfloat16, "unaligned": torch.float32}
_CLEAR_WIN = 1.03


def neighbours(tile: Tile, columns: int) -> Iterator[Tile]:
    """`tile` with one choice halved or doubled, as far as the rules of `Tile` allow."""
    for fields in (["rows"], ["rows", "warps"], ["unroll"], ["chunk"]):
        for factor in (0.5, 2):
            other = tile._replace(**{name: int(getattr(tile, name) * factor) for name in fields})
            threads = 32 * other.warps
            if min(other) > 0 and other.rows < threads and other.rows * columns <= 16 * threads:
                yield other


def measure(trial: Trial) -> Iterator[list[Row]]:
    graphs = kernels.adjacencies(trial, PRODUCTS).values()
    entries = sorted((key for key in TILES if key[0] in _DTYPES), key=lambda key: -key[1])
    for kind, columns in entries[-1:] if trial.smoke else entries:
        width = columns - (kind == "unaligned")
        launches = [
            launch
            for edges in graphs
            for launch in kernels.aggregation(edges, width, _DTYPES[kind], "mean")[:2]
        ]
        expected = [kernels.outputs(launchers, launch) for launch in launches]
        present, ms = TILES[kind, columns], {}
        for tile in (present, *neighbours(present, columns)):
            with mock.patch.dict(TILES, {(kind, columns): tile}):
                for launch, wanted in zip(launches, expected, strict=True):
                    kernels.check(launch, wanted)
                times = [trial.device_ms(kernels.call_of(launch)) for launch in launches]
            ms[tile] = statistics.geometric_mean(map(statistics.median, times))

        best = min(ms, key=lambda tile: ms[tile] * (1 if tile == present else _CLEAR_WIN))
        case, note = f"{kind}, {columns} columns", f'-> ("{kind}", {columns}): Tile{tuple(best)},'
        yield [
            Row("sweep", case, OURS, ms.pop(present), note=note),
            *(Row("sweep", case, f"{OURS} as {tuple(tile)}", time) for tile, time in ms.items()),
        ]
