"""Finds the places where the host would wait for a GPU, with or without one."""

import contextlib
import traceback
import warnings
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_UNSEEN_BY_DISPATCH = (torch.Tensor.tolist, torch.Tensor.numpy)
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _needs_values(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return kwargs.get("output_size") is None and any(tag in op.tags for tag in _READS_VALUES)


@contextlib.contextmanager
def recorded_waits():
    """Yields a list that gains an entry for each wait.

    CUDA reports its own. On the CPU, every operation that reads a tensor's values into Python or
    into a shape counts, unless its line makes the tensor on the CPU by name.
    """
    if torch.cuda.is_available():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield caught
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return

    waits = []

    def note():
        ours = [f for f in traceback.extract_stack() if "pyg_sage_ext" in Path(f.filename).parts]
        place = f"{Path(ours[-1].filename).name}: {ours[-1].line}" if ours else "the caller"
        if 'device="cpu"' not in place:
            waits.append(place)

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in _UNSEEN_BY_DISPATCH:
                note()
            return function(*args, **kwargs or {})

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if _needs_values(op, args, kwargs or {}):
                note()
            return op(*args, **kwargs or {})

    with Functions(), Operations():
        yield waits
