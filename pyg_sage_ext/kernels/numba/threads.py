"""Running a serial kernel on several cores.

A threaded kernel takes ``(part, parts, ...)`` and does its own share of the output, so its result
does not depend on `parts`. One small parallel loop, compiled once, calls any kernel through a
pointer. Giving each kernel its own ``prange`` would cost seconds of compilation apiece, and a
second, serial build for forked workers.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import cache_name, cached, inline, njit, renamed, serial

_WORK_PER_THREAD = 1 << 15  # elements; below this, waking a thread costs more than it saves
_WORD = ir.IntType(64)
_THREE_WORDS = ir.FunctionType(_WORD, [_WORD] * 3)

# One caller at a time uses the pool, since Numba's workqueue layer aborts on two. Others run on
# their own thread. A forked child's pool has no threads, so there the lock is never free.
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


@intrinsic
def _call(typing: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], _THREE_WORDS.as_pointer()), values[1:])

    return types.int64(*[types.int64] * 4), generate


def _run_parts(task: int, parts: int, arguments: int) -> int:
    failures = 0
    for part in numba.prange(parts):
        failures += _call(task, numba.int64(part), parts, arguments)
    return failures


@functools.cache
def _parallel_loop() -> Any:
    threads = torch.get_num_threads()
    compiler = functools.partial(numba.cfunc, "int64(int64, int64, int64)", parallel=True)
    numba.get_num_threads()  # starts the pool, which may overwrite torch's thread count
    loop = cached(compiler, renamed(_run_parts, cache_name(_run_parts)))
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return loop


@intrinsic
def _fan_out(typing: Any, kernel: Any, loop: Any, parts: Any, arguments: Any) -> Any:
    """Hand `loop` a function that unpacks `arguments` and runs one part of `kernel`."""
    call = kernel.get_call_type(typing, (types.int64, types.int64, *arguments), {})
    compiled = kernel.dispatcher.overloads[call.args]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        packed = cgutils.alloca_once_value(builder, values[3])
        task = ir.Function(builder.module, _THREE_WORDS, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        body = ir.IRBuilder(task.append_basic_block())
        unpacked = cgutils.unpack_tuple(body, body.load(body.inttoptr(task.args[2], packed.type)))
        context.add_linking_libs([compiled.library])
        status, _ = context.call_internal_no_propagate(
            body, compiled.fndesc, compiled.signature, [*task.args[:2], *unpacked]
        )
        body.ret(body.zext(status.is_error, _WORD))
        words = [builder.ptrtoint(task, _WORD), values[2], builder.ptrtoint(packed, _WORD)]
        return builder.call(builder.inttoptr(values[1], _THREE_WORDS.as_pointer()), words)

    return types.int64(kernel, types.int64, types.int64, arguments), generate


_kernel: Any = None  # each copy of `_entry` sees its own kernel under this name


def _entry(loop: int, parts: int, *arguments: Any) -> int:
    return _fan_out(_kernel, loop, parts, arguments)


def thread_count() -> int:
    """torch's thread count, as far as Numba's pool can follow it."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """Turn ``function(part, parts, *arguments)`` into ``launch(work, *arguments)``.

    `work` is roughly the number of elements touched; it decides how many threads are worth waking.
    """
    kernel = serial(function)
    entry = cached(njit, renamed(_entry, f"{cache_name(function)}_entry", _kernel=kernel))

    def launch(work: int, *arguments: Any) -> None:
        threads = thread_count() if work >= 2 * _WORK_PER_THREAD else 1
        if threads == 1 or not _pool.acquire(blocking=False):
            return kernel(0, 1, *arguments)
        try:
            loop, before = _parallel_loop(), numba.get_num_threads()
            numba.set_num_threads(threads)
            try:
                failures = entry(loop.address, min(threads, work // _WORK_PER_THREAD), *arguments)
            finally:
                numba.set_num_threads(before)
        finally:
            _pool.release()
        if failures:
            raise RuntimeError(f"The kernel {function.__name__} failed on {failures} thread(s).")

    launch.kernel = kernel  # type: ignore[attr-defined]
    return launch


@inline
def share(size: int, part: int, parts: int) -> tuple[int, int]:
    """This part's range of `size` equal items."""
    return size * part // parts, size * (part + 1) // parts


@inline
def _first_row(pointers: Any, part: int, parts: int) -> int:
    low, high = 0, len(pointers) - 1
    goal = (pointers[high] + 2 * high) * part // parts  # writing a row costs about two edges
    while low < high:
        middle = (low + high) // 2
        if pointers[middle] + 2 * middle < goal:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def share_rows(pointers: Any, part: int, parts: int) -> tuple[int, int]:
    """This part's range of compressed rows, balanced by edges so that hubs idle no thread."""
    return _first_row(pointers, part, parts), _first_row(pointers, part + 1, parts)
