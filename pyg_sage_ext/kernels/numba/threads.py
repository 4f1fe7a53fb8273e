"""Running a serial kernel on several cores.

A threaded kernel takes ``(part, parts, ...)`` and does its own share of the output, so its result
does not depend on `parts`. A team of threads calls any kernel through a pointer. Giving each kernel
its own ``prange`` would cost seconds of compilation apiece, and a second, serial build for forked
workers.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pyg_sage_ext.kernels import pool_lock
from pyg_sage_ext.kernels.numba.jit import cache_name, cached, inline, njit, renamed, serial

_WORK_PER_THREAD = 1 << 15  # elements; below this, waking a thread costs more than it saves
_WORD, _INT = ir.IntType(64), ir.IntType(32)
_TASK = ir.FunctionType(ir.VoidType(), [_WORD])
# OpenMP's `GOMP_parallel(task, job, threads, flags)`: each thread of a team calls `task(job)`.
_TEAM = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, _INT, _INT])


@functools.cache
def _torch_team() -> int | None:
    """The way to torch's own threads, unless it has none or the user chose a layer for Numba.

    They spin for a while after each of torch's operations, so a second pool would fight them for
    the cores.
    """
    team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if team is None or numba.config.THREADING_LAYER != "default":
        return None
    return ctypes.cast(team, ctypes.c_void_p).value


@intrinsic
def _call(typing: Any, task: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], _TASK.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


def _run_team(task: int, job: int, threads: int, flags: int) -> None:
    for _ in numba.prange(threads):
        _call(task, job)


@functools.cache
def _numba_team() -> Any:
    threads = torch.get_num_threads()
    compiler = functools.partial(numba.cfunc, "void(int64, int64, int32, int32)", parallel=True)
    numba.get_num_threads()  # starts the pool, which may overwrite torch's thread count
    team = cached(compiler, renamed(_run_team, cache_name(_run_team)))
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return team


def _task(context: Any, module: Any, compiled: Any, job_type: Any) -> Any:
    """A function that claims parts of a job and runs the kernel on them, until none is left."""
    task = ir.Function(module, _TASK, module.get_unique_name("task"))
    task.linkage = "internal"
    start, claim, run, done = (task.append_basic_block() for _ in range(4))
    body = ir.IRBuilder(start)
    job = body.inttoptr(task.args[0], job_type)
    claimed, failures, parts, packed = (cgutils.gep_inbounds(body, job, 0, at) for at in range(4))
    parts, arguments = body.load(parts), cgutils.unpack_tuple(body, body.load(packed))
    body.branch(claim)
    body.position_at_end(claim)
    part = body.atomic_rmw("add", claimed, _WORD(1), "monotonic")
    body.cbranch(body.icmp_signed("<", part, parts), run, done)
    body.position_at_end(run)
    status, _ = context.call_internal_no_propagate(
        body, compiled.fndesc, compiled.signature, [part, parts, *arguments]
    )
    body.atomic_rmw("add", failures, body.zext(status.is_error, _WORD), "monotonic")
    body.branch(claim)
    ir.IRBuilder(done).ret_void()
    return task


@intrinsic
def _fan_out(typing: Any, kernel: Any, team: Any, threads: Any, parts: Any, arguments: Any) -> Any:
    """Have `team` run all parts of `kernel`, and count those that fail."""
    call = kernel.get_call_type(typing, (types.int64, types.int64, *arguments), {})
    compiled = kernel.dispatcher.overloads[call.args]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = cgutils.make_anonymous_struct(builder, [_WORD(0), _WORD(0), *values[3:]])
        job = cgutils.alloca_once_value(builder, fields)
        context.add_linking_libs([compiled.library])
        task = _task(context, builder.module, compiled, job.type)
        words = [builder.ptrtoint(pointer, _WORD) for pointer in (task, job)]
        builder.call(builder.inttoptr(values[1], _TEAM.as_pointer()), [*words, values[2], _INT(0)])
        return builder.load(cgutils.gep_inbounds(builder, job, 0, 1))

    return types.int64(kernel, types.int64, types.int32, types.int64, arguments), generate


_kernel: Any = None  # each copy of `_entry` sees its own kernel under this name


def _entry(team: int, threads: int, parts: int, *arguments: Any) -> int:
    return _fan_out(_kernel, team, threads, parts, arguments)


def _on_team(entry: Any, parts: int, arguments: tuple[Any, ...]) -> int:
    if team := _torch_team():  # always at torch's size: another would stop and start threads
        return entry(team, torch.get_num_threads(), parts, *arguments)
    team, threads, before = _numba_team().address, thread_count(), numba.get_num_threads()
    numba.set_num_threads(threads)
    try:
        return entry(team, threads, parts, *arguments)
    finally:
        numba.set_num_threads(before)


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
        if threads == 1 or not pool_lock.acquire(blocking=False):
            return kernel(0, 1, *arguments)
        try:
            failures = _on_team(entry, min(threads, work // _WORK_PER_THREAD), arguments)
        finally:
            pool_lock.release()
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
