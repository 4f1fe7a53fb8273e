"""Our float32 matrix multiplication beside torch's two, in the shapes and forms of a step."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.sections import HEAP_KEPT
from benchmarks.timing import Call, check_equal
from pyg_sage_ext.kernels.numba import gemm

ENVIRONMENT = HEAP_KEPT  # oneDNN allocates its result

_SHAPES = {
    "products, first layer": (120_000, 200, 256),
    "products, second layer": (16_000, 512, 256),
    "reddit, first layer": (12_000, 1204, 256),
    "2,000 nodes, 128 to 64": (2_000, 128, 64),
}
_SIZES = 1500  # more than the shapes for which oneDNN keeps a compiled kernel

_Way = Callable[[Tensor, Tensor, Tensor], Tensor]


def measure(run: Run) -> Iterator[list[Row]]:
    ways: dict[str, _Way] = {OURS: _ours, "torch.mm": lambda a, b, out: torch.mm(a, b, out=out)}
    if torch.backends.mkldnn.is_available():
        ways["oneDNN"] = _onednn
    for layer, (nodes, inner, columns) in _SHAPES.items():
        for form in ("forward", "weight gradient"):
            if run.wants(case := f"{layer}, {form}"):
                count = (64 if run.quick else nodes) + _SIZES // 2
                tensors = torch.randn(count, inner), torch.randn(count, columns)
                calls = {name: _call(name, way, form, *tensors) for name, way in ways.items()}
                yield run.time(case, calls, 1)


def _call(name: str, way: _Way, form: str, x: Tensor, h: Tensor) -> Call:
    """Each call has a new number of nodes, as each sampled batch has."""
    weight = torch.randn(h.size(1), x.size(1))
    sizes = itertools.cycle((len(x) - torch.randperm(min(_SIZES, len(x)))).tolist())

    def operands() -> tuple[Tensor, Tensor, Tensor]:
        size = next(sizes)
        if form == "forward":
            return x[:size], weight.T, h[:size]
        return h[:size].T, x[:size], weight

    a, b, out = operands()
    check_equal(name, way(a, b, out), a @ b)
    return lambda: way(*operands())


def _ours(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    gemm.product(a, b, out, False)
    return out


def _onednn(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
