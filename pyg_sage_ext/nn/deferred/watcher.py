"""Seeing every torch function that a model calls, also those on its own real tensors."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from pyg_sage_ext.nn.deferred.tensor import current

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace

_CHECKPOINT = vars(checkpoint)


class Watcher(TorchFunctionMode):
    """A version counter misses a write through ``.data`` and any write in inference mode, and
    tells of the others only when it is too late. This tells the trace before each one."""

    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self.trace, self.is_paused = trace, False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return uncompiled(self.__torch_function__, func, types, args, kwargs)
        if self.is_paused or current.trace is not self.trace:
            return func(*args, **(kwargs or {}))
        return self.trace.call(func, args, kwargs or {})

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """For the trace's own work, which need not pay for being watched."""
        before, self.is_paused = self.is_paused, is_paused
        depth = torch._C._len_torch_function_stack()
        is_on = depth > 0 and torch._C._get_function_stack_at(depth - 1) is self
        if is_on == is_paused:
            self._switch(not is_on)
        try:
            yield
        finally:
            self.is_paused = before
            if is_on == is_paused:
                self._switch(is_on)

    def _switch(self, on: bool) -> None:
        if on:
            torch._C._push_on_torch_function_stack(self)
        else:
            torch._C._pop_torch_function_stack()


@torch.compiler.disable
def uncompiled(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps the compiler out of the trace, where the model calls a compiled function."""
    return function(*args, **kwargs)


def is_in_checkpoint() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_traced_call":
        if frame.f_globals is _CHECKPOINT:
            return True
        frame = frame.f_back
    return False


def without_checkpoint() -> Any:
    """Has autograd keep its tensors itself, so that a checkpoint never runs its function again.

    It would match what that run saves with what the first one did, by position, and the first
    one deferred some of its operations.
    """
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
