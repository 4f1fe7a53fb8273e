"""Which backend serves a tensor."""

import contextlib
import functools
import importlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import threading
import warnings
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from pyg_sage_ext.kernels.interface import Backend
from pyg_sage_ext.kernels.private_names import check_names

check_names("torch")

NAMES = ("auto", "scatter", "torch_scatter", "numba", "triton")
_HAS_TRITON = importlib.util.find_spec("triton") is not None


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Choose the kernels that this thread uses inside a ``with`` block.

    A backward pass uses the backend of its forward pass, wherever it is called. The Numba and
    Triton kernels use no floating-point atomics and make no tensor of edges by features. The other
    two backends make such a tensor, and repeat bit for bit only on the CPU.

    Args:
        name: ``"numba"`` (CPU), ``"triton"`` (CUDA), ``"scatter"`` (plain PyTorch, any device),
            ``"torch_scatter"`` (that library), or ``"auto"``: Numba on CPU, Triton on CUDA, and
            scatter elsewhere. Where Triton is missing, lacks a C compiler or Python's headers, or
            meets a GPU older than compute capability 7.0, ``"auto"`` takes scatter and warns once.

    Example:
        >>> import torch
        >>> from pyg_sage_ext import aggregate, use_backend
        >>> with use_backend("scatter"):
        ...     aggregate(torch.ones(3, 1), torch.tensor([[0, 1], [2, 2]]), "sum").tolist()
        [[0.0], [0.0], [2.0]]
    """
    if name not in NAMES:
        raise ValueError(f"Unknown backend {name!r}. Choose one of: {', '.join(NAMES)}.")
    if name in ("torch_scatter", "triton") and importlib.util.find_spec(name) is None:
        package = name.replace("_", "-")
        raise ImportError(f"The {name!r} backend needs {package}, which is not installed.")
    return _using(name)


@contextlib.contextmanager
def _using(name: str) -> Iterator[None]:
    before, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = before


def backend_name(device: torch.device) -> str:
    """The backend that serves `device` now. Never ``"auto"``."""
    name, kind = _choice.name, device.type
    if name == "auto":
        return "numba" if kind == "cpu" else _choose(kind, device.index)
    if name == "numba" and kind != "cpu":
        raise ValueError(f"The 'numba' backend runs on the CPU, but the tensors are on {device}.")
    if name == "triton" and not _triton_serves(device):
        raise ValueError(
            f"The 'triton' backend runs on CUDA, but the tensors are on {device}. To run its "
            "kernels slowly on the CPU, set TRITON_INTERPRET=1 before starting Python."
        )
    return name


@torch.compiler.assume_constant_result
def _choose(kind: str, index: int | None) -> str:
    return _choose_once(kind, index)  # the compiler would trace through a cache


@functools.cache
def _choose_once(kind: str, index: int | None) -> str:
    """What ``"auto"`` means on a device other than the CPU."""
    obstacle = _triton_obstacle(index) if kind == "cuda" else "the package has no kernels for it"
    if obstacle is None:
        return "triton"
    if kind != "meta":
        warnings.warn(
            f"The layers run on {torch.device(kind, index or 0)} with the slower 'scatter' "
            f"backend, because {obstacle}. use_backend('scatter') silences this warning.",
            stacklevel=2,
        )
    return "scatter"


def _triton_obstacle(index: int | None) -> str | None:
    if not _HAS_TRITON:
        return "Triton is not installed (pip install triton)"
    if torch.cuda.is_available() and (found := torch.cuda.get_device_capability(index)) < (7, 0):
        return f"Triton needs compute capability 7.0, and this GPU has {found[0]}.{found[1]}"
    return _build_obstacle() if os.name == "posix" else None  # on Windows it brings a compiler


def _build_obstacle() -> str | None:
    """Triton builds its launchers as extension modules. This looks where it does."""
    compiler = os.getenv("CC") or shutil.which("gcc") or shutil.which("clang")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_paths(scheme)["include"]
    command = [compiler or "gcc", "-E", f"-I{headers}", "-x", "c", "-"]
    try:
        done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError:
        return "Triton needs a C compiler (install gcc or clang, or name one in CC)"
    if done.returncode:
        return "Triton needs Python.h, which the C compiler cannot read (install python3-dev)"
    return None


def index_backend(device: torch.device) -> str:
    """The backend that checks, sorts and samples edges on `device`. A graph may stay on the host
    while the layers run on Triton."""
    if _choice.name == "triton" and device.type == "cpu" and not _triton_serves(device):
        return "numba"
    return backend_name(device)


def _triton_serves(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def kernels(name: str) -> Backend:
    """A backend's launchers, loaded on first use."""
    module = "numba.launchers" if name == "numba" else name
    return cast(Backend, importlib.import_module(f"pyg_sage_ext.kernels.{module}"))


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in the memory that is quickest to fill."""
    return kernels(index_backend(device)).empty(shape, dtype, device)


def is_mapped(grad: Tensor | None) -> bool:
    """Whether a backward pass runs under vmap, as for a vectorised Jacobian. No kernel can read
    such a `grad`, whichever backend the forward pass used."""
    return torch._C._are_functorch_transforms_active() or (
        grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def is_exporting() -> bool:
    """Torch 2.7's own function is also true under torch.compile, so then ask the tracer."""
    return torch.compiler.is_exporting() and (
        torch.compiler._is_exporting_flag or _tracer_exports()
    )


@torch.compiler.assume_constant_result
def _tracer_exports() -> bool:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export


def needs_plain_torch(x: Tensor) -> bool:
    """Whether kernels cannot serve `x`: the call is being exported, traced or transformed, or `x`
    has no memory of its own to read."""
    return (
        type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_meta
        or torch.jit.is_tracing()
        or is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (not torch.compiler.is_compiling() and get_proxy_mode() is not None)
    )
