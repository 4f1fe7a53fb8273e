"""Features that stay on the host, pinned in place so that a kernel on the GPU can gather them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.mapped import mapped_at
from pyg_sage_ext.ops.backend import backend_name, kernels

_PORTABLE_AND_MAPPED, _READ_ONLY = 3, 8  # the flags of cudaHostRegister


class Pinned:
    """The rows of `features`, for nodes that only `device` knows."""

    def __init__(self, features: Features, device: torch.device) -> None:
        self._launchers = kernels(backend_name(device))
        small = replace(features, x=features.x[:0]).to(device)
        self._features = replace(small, x=features.x)

    def rows(self, nodes: Tensor, count: Tensor | None = None) -> Tensor:
        """As `Features.rows`, on the device. Rows beyond `count` are finite filler."""
        x = self._features.x
        out = nodes.new_empty((len(nodes), x.size(1)), dtype=torch.float32)
        return self._features.encoded(self._launchers.gather_rows(out, x, nodes, count))


@contextlib.contextmanager
def pinning(features: Features, device: torch.device) -> Iterator[Pinned | None]:
    """Pins a dense matrix on the host for the block. Yields None if that cannot be done.

    ``pin_memory`` would make a second copy. A mapped file may be larger than the memory.
    """
    x = features.x
    is_plain = not features.sparse and features.offset is None and x.is_cpu and x.is_contiguous()
    if not (is_plain and kernels(backend_name(device)).offers.host_rows):
        yield None
    elif x.is_pinned():  # first, because CUDA's own pinned memory is listed as a mapped file
        yield Pinned(features, device)
    elif (mapped := mapped_at(x.data_ptr())) is not None and mapped.on_disk:
        yield None
    elif _register(x, _PORTABLE_AND_MAPPED | (_READ_ONLY if mapped else 0)):
        with contextlib.suppress(RuntimeError):  # CUDA reports the error again at the next launch
            torch.ones(1, device=device)
        yield None
    else:
        try:
            yield Pinned(features, device)
        finally:
            torch.cuda.synchronize(device)  # a gather may still be running
            torch.cuda.cudart().cudaHostUnregister(x.data_ptr())


def _register(x: Tensor, flags: int) -> int:
    """CUDA's error code."""
    return int(torch.cuda.cudart().cudaHostRegister(x.data_ptr(), x.nbytes, flags))
