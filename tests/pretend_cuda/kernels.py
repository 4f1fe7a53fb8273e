"""Triton on the pretend device.

Kernels run in the interpreter. That is slow for those that compute on features, so outside
`interpreted` the plain PyTorch oracle stands in for their launchers, as one launch each.
"""

import contextlib
import functools
import threading

import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.pretend_cuda.memory import mark, place, tensors_in
from tests.pretend_cuda.work import Work, submit

_interpreting = [False]


@contextlib.contextmanager
def interpreted():
    _interpreting.append(True)
    try:
        yield
    finally:
        _interpreting.pop()


def _launch(name, function, args, kwargs):
    if any(t.numel() and place(t) == "cpu" for t in tensors_in([args, kwargs])):
        raise ValueError(f"Pointer argument of {name} cannot be accessed from Triton (cpu tensor?)")
    return submit("launch", name, Work(function, args, kwargs))


def _with_stand_in(launcher, oracle):
    @functools.wraps(launcher)
    def call(*args, **kwargs):
        if _interpreting[-1]:
            return launcher(*args, **kwargs)
        out = _launch(launcher.__name__, oracle, args, kwargs)
        for tensor in tensors_in(out):
            mark(tensor, "cuda")
        return out

    return call


def _oracles():
    """Unlike the kernels, the oracle expects every entry of an edge list to be in use."""
    from pyg_sage_ext.kernels import scatter

    def used(vector, pointers):
        return None if vector is None else vector[: int(pointers[-1])]

    def reduce_rows(x, rowptr, col, weight, reduce, dtype, keep_winner, longest=None):
        assert longest is None or bool((rowptr.diff() <= longest).all())
        edges = (rowptr, used(col, rowptr), used(weight, rowptr))
        return scatter.reduce_rows(x, *edges, reduce, dtype, keep_winner)

    def spread_rows(grad, rowptr, transposed, weight, *options):
        colptr, row, position = transposed
        transposed = type(transposed)(colptr, used(row, rowptr), used(position, rowptr))
        return scatter.spread_rows(grad, rowptr, transposed, used(weight, rowptr), *options)

    return {
        "reduce_rows": reduce_rows,
        "spread_rows": spread_rows,
        "edge_dots": scatter.edge_dots,
        "finish": scatter.finish,
        "finish_backward": scatter.finish_backward,
    }


def install():
    interpret, lock = InterpretedFunction.run, threading.Lock()

    def alone(*args, **kwargs):
        with lock:  # the interpreter keeps its state in globals
            return interpret(*args, **kwargs)

    def run(self, *args, **kwargs):
        return _launch(self.fn.__name__, functools.partial(alone, self), args, kwargs)

    InterpretedFunction.run = run

    from pyg_sage_ext.kernels import triton as launchers
    from pyg_sage_ext.ops import backend

    backend._triton_serves = lambda device: device.type == "cuda"  # as without the interpreter
    backend._build_obstacle = lambda: None  # the interpreter builds nothing
    for name, oracle in _oracles().items():
        setattr(launchers, name, _with_stand_in(getattr(launchers, name), torch.no_grad()(oracle)))
