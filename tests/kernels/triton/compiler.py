"""Compiles what the launchers would launch, without a GPU, and describes the machine code.

``python -m tests.kernels.triton.compiler 90 float32`` prints one JSON record per kernel. The
launchers run unchanged on CPU tensors, so Triton specialises each kernel as it would on CUDA.
It needs a process of its own, since the interpreter is chosen on import.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pyg_sage_ext.kernels import triton as kernels
from pyg_sage_ext.kernels.interface import Joined, KeyedTail, LayerNorm, accumulator
from pyg_sage_ext.kernels.triton import sampling, tiles
from pyg_sage_ext.kernels.triton.adjacency import with_self
from pyg_sage_ext.kernels.triton.gather import gather_rows


def compiled(capability, group):
    """The records of one of `GROUPS`, from a new process."""
    command = [sys.executable, "-m", "tests.kernels.triton.compiler", str(capability), group]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def edges(size, index):
    """`size` rows and `size` squared edges, in vectors whose alignment changes with `size`."""
    rowptr = (torch.arange(-size, size + 1) * size)[size:]
    return rowptr, torch.zeros(size + size * size, dtype=index)[size:]


def aggregate(dtype, width, reduce, size, weighted=False, index=torch.int32, step=1, out=None):
    rowptr, col = edges(size, index)
    x = torch.zeros(size * size + 1, width * step, dtype=dtype)[:, ::step]
    weight = torch.zeros(size + len(col), dtype=accumulator(dtype))[size:] if weighted else None
    picks, mean = reduce in ("max", "min"), reduce == "mean"
    grad, winner = kernels.reduce_rows(x, rowptr, col, weight, reduce, out or dtype, picks)
    kernels.spread_rows(grad, rowptr, (rowptr, col, col), weight, mean, winner)
    if weighted:
        kernels.edge_dots(x, grad, rowptr, col, mean, winner)


def pool(dtype, width, reduce, size, weighted=False):
    rowptr, col = edges(size, torch.int32)
    sums, picks, mean = accumulator(dtype), reduce == "max", reduce == "mean"
    edge_attr = torch.zeros(size + len(col), size, dtype=sums)[size:]
    h, matrix = torch.zeros(size, width, dtype=dtype), torch.zeros(size, width, dtype=sums)
    joined, weight = Joined(h, edge_attr, matrix), edge_attr.flatten() if weighted else None
    grad, winner = kernels.pool_rows(joined, rowptr, col, weight, reduce, picks)
    kernels.spread_pooled(grad, joined, rowptr, col, (rowptr, col, col), weight, mean, winner)
    kernels.pooled_dots(grad, joined, rowptr, col, weight, mean, winner)


def finish(dtype, width, normalize, size):
    dropout = 0.0 if normalize else 1 / (size + 1)
    h = torch.zeros(size, width, dtype=dtype)
    tail = KeyedTail(None, "relu", normalize, dropout, 9**size % 2**63)
    kernels.finish(h, h[0], tail)
    kernels.finish_backward(h, h, h[0], tail)


def whole_tail(dtype, width, act, size, normalize=False):
    """As under autocast and in a CUDA graph: a wider output, and the key in memory."""
    h = torch.zeros(size, width, dtype=dtype)
    out = h.to(accumulator(dtype))
    norm, key = LayerNorm(out[0], out[0], 1 / size), torch.arange(size + 1)[size:]
    tail = KeyedTail(norm, act, normalize, 1 / (size + 1), key)
    kernels.finish(h, h[0], tail, out, out)
    kernels.finish_backward(out, h, h[0], tail)
    if act == "relu":  # as after a batch norm
        tail = tail._replace(norm=norm._replace(eps=None))
        kernels.finish(h, h[0], tail)
        kernels.finish_backward(h, h, h[0], tail)


def build(index, size):
    rowptr, col = edges(size, index)
    kernels.compress(col.long(), col.long(), size, index, False, False)
    kernels.compress(col, col, size, index, True, True)
    kernels.transpose(rowptr, col, size)
    kernels.prepend(rowptr, col, col[:size])
    with_self(rowptr, col, None, None, size, False, torch.int32)
    with_self(rowptr, col, rowptr[1:], rowptr, size, True, index)


def sample(index, other_modes, size):
    rowptr, col = edges(size, index)
    hop, seeds = sampling.Hop(size, size, other_modes, other_modes), rowptr[1:]
    batch, pointers = sampling.begin(rowptr, seeds, seeds, hop, size)
    drawn, ids = rowptr.new_empty(4, size), col if other_modes else None
    for distinct in (False, True):
        sampling.draw(rowptr, col, ids, seeds, batch, hop, pointers, drawn, size, distinct)
    for following in (None, hop):
        sampling.number(rowptr, batch, hop, pointers, drawn, size, following, size)


def fetch(dtype, width, size):
    x, rows = torch.zeros(size, width, dtype=dtype), edges(size, torch.int64)[0][1:]
    gather_rows(torch.empty_like(x), x, rows, rows[0])
    gather_rows(torch.empty_like(x, dtype=accumulator(dtype)), x, rows)


def float_cases(dtype):
    """(name, bytes that one load of features should move, call)."""
    for width in (128, 100, 602):
        vector = min(16, (width & -width) * dtype.itemsize)
        yield f"mean {width}", vector, partial(aggregate, dtype, width, "mean")
        yield f"gather {width}", vector, partial(fetch, dtype, width)
        yield f"dropout {width}", vector, partial(finish, dtype, width, False)
    for kind, columns in tiles.TILES:  # the variant that needs most registers
        if kind == f"{8 * dtype.itemsize}-bit":
            yield f"max {columns}", 16, partial(aggregate, dtype, columns, "max", weighted=True)
        elif kind == "unaligned" and (dtype.itemsize > 2 or columns == 64):
            call = partial(aggregate, dtype, columns - 1, "min", weighted=True)
            yield f"min {columns - 1}", None, call
    yield "mean pool 64", None, partial(pool, dtype, 64, "mean")
    yield "max pool 128", None, partial(pool, dtype, 128, "max", weighted=True)
    yield "max int64", 16, partial(aggregate, dtype, 128, "max", index=torch.int64)
    yield "sum strided", None, partial(aggregate, dtype, 128, "sum", weighted=True, step=2)
    other = {torch.float32: torch.bfloat16, torch.float64: torch.float64}.get(dtype, torch.float32)
    yield "mean cast", 16, partial(aggregate, dtype, 128, "mean", out=other)
    yield "normalize 256", 16, partial(finish, dtype, 256, True)
    yield "normalize 1025", None, partial(finish, dtype, 1025, True)
    yield "tail 256", 16, partial(whole_tail, dtype, 256, "gelu")
    yield "tail 1025", None, partial(whole_tail, dtype, 1025, "gelu_tanh", normalize=True)


def index_cases():
    for index in (torch.int32, torch.int64):
        yield f"adjacency {index}", None, partial(build, index)
        yield f"sampling {index}", None, partial(sample, index, index == torch.int64)


def one_of_each():
    yield "mean 100", 16, partial(aggregate, torch.float32, 100, "mean", weighted=True)
    yield "dropout 256", 16, partial(finish, torch.float32, 256, False)
    yield "tail 256", 16, partial(whole_tail, torch.float32, 256, "relu")
    yield from list(index_cases())[:2]


FLOATS = ("float32", "float64", "float16", "bfloat16")
GROUPS = {name: partial(float_cases, getattr(torch, name)) for name in FLOATS}
GROUPS |= {"indices": index_cases, "one of each": one_of_each}


def barriers_in_loops(ptx):
    """A loop runs from a label to a later branch back to it."""
    loops = re.findall(r"(?=(\$L__BB\w+):(.*)bra(?:\.uni)?\s+\1;)", ptx, re.DOTALL)
    return sum(len(re.findall(r"\bbar(?:rier)?\.sync", body)) for _, body in loops)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    used = {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    ptx = kernel.asm["ptx"]
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return {
        "kernel": kernel.name,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "widest load": max(int(count or 1) * int(bits) // 8 for count, bits in loads),
        "atomics": sorted(set(re.findall(r"\b(?:atom|red)\.[\w.:]+", ptx))),
        "barriers in loops": barriers_in_loops(ptx),
    }


def main(capability, group):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    found = {}

    def compile_only(function, *args, **kwargs):
        kernel = function.run(*args, grid=(1,), warmup=True, **kwargs)
        found.setdefault(kernel.hash, kernel)

    triton.JITFunction.__getitem__ = lambda function, grid: partial(compile_only, function)
    for case, vector, call in GROUPS[group]():
        for batch, size in enumerate((17, 1, 16, 32, 50)):
            known = len(found)
            call(size)
            for kernel in list(found.values())[known:]:
                record = {"case": case, "batch": batch, "expected load": vector}
                print(json.dumps(record | describe(kernel)))


if __name__ == "__main__":
    main(*sys.argv[1:])
