"""Our float32 matrix multiplication beside torch's two, at the shapes of a step."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.sections import HEAP_KEPT
from benchmarks.timing import check_equal
from pyg_sage_ext.kernels.numba import gemm

ENVIRONMENT = HEAP_KEPT  # oneDNN allocates its result

_SHAPES = {
    "products, first layer": (120_000, 200, 256),
    "products, second layer": (16_000, 512, 256),
    "reddit, first layer": (12_000, 1204, 256),
}


def measure(run: Run) -> Iterator[list[Row]]:
    for case in filter(run.wants, _SHAPES):
        rows, inner, columns = _SHAPES[case]
        x, weight = torch.randn(64 if run.quick else rows, inner), torch.randn(columns, inner)
        out = torch.empty(len(x), columns)
        calls = {
            OURS: functools.partial(gemm.product, x, weight.T, out, False),
            "torch.mm": functools.partial(torch.mm, x, weight.T, out=out),
        }
        calls[OURS]()
        check_equal(OURS, out, x @ weight.T)
        if torch.backends.mkldnn.is_available():
            linear = torch.ops.mkldnn._linear_pointwise
            calls["oneDNN"] = functools.partial(linear, x, weight, None, "none", [], "")
        yield run.time(case, calls, 1)
