"""How kernels are compiled, for which processor, and how they are cached."""

import functools
import hashlib
import inspect
import platform
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba

from pyg_sage_ext.kernels.private_names import check_names

check_names("numba")

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
IS_AMD = "+sse4a" in _FEATURES  # which no other maker has; an older LLVM lacks newer models' names
HAS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() not in ("x86_64", "amd64")

# Wrap-around and division follow the hardware; no fastmath, which would lose NaN and infinity.
_OPTIONS = {"nogil": True, "error_model": "numpy"}


@functools.cache
def _fingerprint(folder: Path) -> bytes:
    return b"".join(
        hashlib.sha256(path.read_bytes()).digest() for path in sorted(folder.glob("*.py"))
    )


def cache_name(function: Callable[..., Any]) -> str:
    """A name that changes with anything a kernel may have inlined.

    Numba notices neither edits to helpers in other files nor a change of bounds checking.
    """
    folders = (Path(__file__).parent, Path(inspect.getfile(function)).parent)
    state = b"".join(map(_fingerprint, folders)) + bytes([bool(numba.config.BOUNDSCHECK)])
    return f"{function.__qualname__}_{hashlib.sha256(state).hexdigest()[:8]}"


def renamed(function: Any, name: str, **extra_globals: Any) -> Callable[..., Any]:
    """A copy of `function` that Numba caches under `name`."""
    scope = {**function.__globals__, **extra_globals} if extra_globals else function.__globals__
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    copy.__qualname__, copy.__doc__ = name, function.__doc__
    return copy


def cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # no writable folder: compile in each process instead
        return compiler(cache=False)(function)


njit = functools.partial(numba.njit, **_OPTIONS)


def serial(function: Callable[..., Any]) -> Any:
    """Compile on first call, and keep the machine code on disk for later processes."""
    return cached(njit, renamed(function, cache_name(function)))


def inline(function: Callable[..., Any]) -> Any:
    """A helper that is compiled into the kernels that call it."""
    return njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
