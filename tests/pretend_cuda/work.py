"""What the pretend device does with work: count it, order it by streams, and record it in graphs.

Work runs at once. Each stream keeps a vector clock, which tells whether a card would also have run
two uses of a buffer in that order.
"""

import contextlib
import sys
import threading
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from tests.pretend_cuda.memory import CUDA, HOST, place, poison, storage, tensors_in, unpatched


class Entry(NamedTuple):
    kind: str  # "op", "launch", "copy", "wait", "replay", "capture" or "empty_cache"
    name: str
    line: str  # the package's line that asked for it
    tensor: torch.Tensor | None = None  # what a copy moves


class _Thread(threading.local):
    stream = None
    graph = None  # the one being captured
    waits = 0


thread = _Thread()
generator = torch.Generator()  # the device's own random numbers
sync_debug_mode = ["default"]
captures = [0]  # how many have begun
_capture_broke = [False]  # torch's generator then thinks that it is still being captured
_logs = []
pools = weakref.WeakSet()
_pinned_in_use = weakref.WeakSet()  # storages
_finished = {}  # each stream's work that the host knows to be done


@contextlib.contextmanager
def logged():
    """Yields a list that gains an `Entry` for everything that the host asks of the device."""
    _logs.append(log := [])
    try:
        yield log
    finally:
        _logs.pop()


def note(kind, name, tensor=None):
    if not _logs:
        return
    frame = sys._getframe()
    while frame and "/pyg_sage_ext/" not in frame.f_code.co_filename:
        frame = frame.f_back
    file = frame.f_code.co_filename.rpartition("/pyg_sage_ext/")[2] if frame else ""
    for log in _logs:
        log.append(Entry(kind, name, f"{file}:{frame.f_lineno}" if frame else "the caller", tensor))


def wait(name, clock=None):
    """The host waits for the work in `clock`, or else for the current stream."""
    if sync_debug_mode[0] == "error":  # torch raises this before CUDA hears of the call
        raise RuntimeError("called a synchronizing CUDA operation")
    if sync_debug_mode[0] == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
    if thread.graph is not None:
        thread.graph.invalid = True
        raise RuntimeError(f"CUDA error: {name} is not permitted when stream is capturing")
    note("wait", name)
    thread.waits += 1
    _join(_finished, current_stream().clock if clock is None else clock)


@contextlib.contextmanager
def call():
    """One call of torch. If it waits at all, it also waits for its own work."""
    before = thread.waits
    yield
    if thread.waits > before:
        _join(_finished, current_stream().clock)


def _is_ordered(memory, writes, clock):
    """Whether `clock` includes each use of `memory` that conflicts with a new one."""
    read, written = vars(memory).setdefault("uses", ({}, {}))
    earlier = [*written.items(), *(read.items() if writes else ())]
    return all(time <= clock.get(stream, 0) for stream, time in earlier)


def host_uses(tensors, written=()):
    """Raise if the device may still write one of `tensors`, or read one that is `written`."""
    for tensor in tensors:
        writes = any(tensor is each for each in written)
        if place(tensor) == "pinned" and not _is_ordered(storage(tensor), writes, _finished):
            raise RuntimeError(
                f"The host {'writes' if writes else 'reads'} pinned memory that the device may "
                "still be using."
            )


def host_unpins(address, size):
    for memory in list(_pinned_in_use):
        overlaps = -memory.nbytes() < memory.data_ptr() - address < size
        if overlaps and not _is_ordered(memory, True, _finished):
            raise RuntimeError("The host unpins memory that the device may still be using.")


def _join(clock, other):
    for stream, time in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), time)


class Stream:
    device = CUDA

    def __init__(self, device=None, priority=0):
        self.clock = {}
        _streams.add(self)

    def wait_stream(self, other):
        _join(self.clock, other.clock)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait("synchronize", self.clock)

    def use(self, memories, written, what="a buffer"):
        """Raise unless each earlier use that conflicts with this one is sure to come first."""
        _join(self.clock, _finished)
        now = self.clock[self] = self.clock.get(self, 0) + 1
        for memory in memories:
            writes = id(memory) in written
            if not _is_ordered(memory, writes, self.clock):
                raise RuntimeError(f"Two streams race for {what}: neither waits for the other.")
            memory.uses[writes][self] = now


class Event:
    def __init__(self, **options):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        wait("synchronize", self.clock)

    def query(self):
        """The device is as late as it may be: only what the host has waited for is done."""
        return all(time <= _finished.get(stream, 0) for stream, time in self.clock.items())


_streams = weakref.WeakSet()
default_stream = Stream()


def current_stream(device=None):
    return thread.stream or default_stream


@contextlib.contextmanager
def in_stream(stream):
    before, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = before


def synchronize(device=None):
    wait("synchronize", {stream: stream.clock.get(stream, 0) for stream in _streams})


class Work(NamedTuple):
    """One call on the device."""

    function: Any
    args: Any
    kwargs: dict
    writes: list | None = None  # the arguments that it changes; None: compare them to find out
    random: bool = False

    def run(self, outputs=()):
        """Returns the result, which also goes to the recorded `outputs` in a replay."""
        inputs = tensors_in([self.args, self.kwargs])
        with unpatched(), _drawing_on_device() if self.random else contextlib.nullcontext():
            before = [_bytes(tensor) for tensor in inputs] if self.writes is None else []
            result = self.function(*self.args, **self.kwargs)
            changed = [t for t, old in zip(inputs, before, strict=False) if _bytes(t) != old]
            known = {id(storage(tensor)) for tensor in inputs}
            new = [tensor for tensor in tensors_in(result) if id(storage(tensor)) not in known]
            for output, value in zip(outputs, new, strict=False):
                output.copy_(value)
        if thread.graph is None:
            written = [*(self.writes or changed), *(outputs or new)]
            used = [*inputs, *written]
            current_stream().use(map(storage, used), {id(storage(t)) for t in written})
            _pinned_in_use.update(storage(t) for t in used if place(t) == "pinned")
        return result, new


def _bytes(tensor):
    return tensor.detach().clone().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


@contextlib.contextmanager
def _drawing_on_device():
    host = torch.default_generator
    if _capture_broke[0] and thread.graph is None:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    state = host.get_state()
    host.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(host.get_state())
        host.set_state(state)


def submit(kind, name, work):
    """Run `work` in the current stream, or record it if that is being captured."""
    if thread.graph is not None:
        return thread.graph.record(work)
    if kind:
        note(kind, name, tensors_in(work.args)[-1] if kind == "copy" else None)
    return work.run()[0]


def allocated(tensor):
    """`tensor`, which is new on the device and holds nothing yet."""
    with unpatched():
        poison(tensor)
    if thread.graph is not None:
        thread.graph.pool[id(storage(tensor))] = storage(tensor)
    return tensor


class _Address:
    """What a graph knows of a tensor. It does not keep the memory alive."""

    def __init__(self, tensor):
        self.memory, self.dtype = weakref.ref(storage(tensor)), tensor.dtype
        self.layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (memory := self.memory()) is None:
            raise RuntimeError("The CUDA graph uses a buffer that was freed after the capture.")
        return torch.empty(0, dtype=self.dtype).set_(memory, *self.layout)


class Pool:
    """The memory that some graphs share, with the counts that torch's allocator keeps."""

    def __init__(self):
        self.graphs, self.holders, self.is_recording = [], 0, False
        pools.add(self)

    def enter(self, graph):
        if self.is_recording or (self.graphs and not self.holders):
            raise RuntimeError("The pool is still being recorded to, or its last graph has gone.")
        self.graphs.append(weakref.ref(graph))
        self.holders, self.is_recording = self.holders + 1, True

    def leave(self):
        if not self.is_recording:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.is_recording = False

    def release(self):
        assert self.holders > 0
        self.holders -= 1

    def replay(self, graph):
        """A graph's temporaries may lie where a later capture has put its results."""
        current_stream().use([self], {id(self)}, "a memory pool")
        graphs = [each() for each in self.graphs]
        for later in filter(None, graphs[graphs.index(graph) + 1 :]):
            later.spoil()


class Graph:
    """``torch.cuda.CUDAGraph``. Work does run during the capture, since later calls need its
    outputs' shapes, but all its effects are undone at the end."""

    complete = False

    def __init__(self):
        self.reset()

    def reset(self):
        if self.complete:
            self._shared.release()
        self.calls, self.pool, self.invalid, self.complete = [], {}, False, False

    def spoil(self):
        with unpatched():
            for memory in self.pool.values():
                memory.fill_(0xFF)  # NaN, or -1

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if current_stream() is default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        with unpatched():
            self._stream, self._found, self._random = current_stream(), {}, generator.get_state()
        self._shared = pool or Pool()
        self._shared.enter(self)
        note("capture", "graph")
        thread.graph = self
        captures[0] += 1

    def record(self, work):
        if current_stream() is not self._stream:
            raise RuntimeError("The pretend device cannot capture work from a second stream.")
        with unpatched():
            for memory in map(storage, tensors_in([work.args, work.kwargs])):
                if id(memory) not in self.pool and id(memory) not in self._found:
                    self._found[id(memory)] = memory, memory.clone()
            remembered = tree_map_only(torch.Tensor, _remembered, work)
        result, new = work.run()
        self.pool |= {id(storage(tensor)): storage(tensor) for tensor in new}
        self.calls.append((remembered, list(map(_Address, new))))
        return result

    def capture_end(self):
        thread.graph = None
        with unpatched():
            generator.set_state(self._random)
            for memory, contents in self._found.values():
                memory.copy_(contents)
        self.spoil()
        self._found, self.complete = {}, not self.invalid
        _capture_broke[0] = self.invalid
        if self.invalid:  # as torch 2.11 does, before it leaves the pool
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self._shared.leave()

    def replay(self):
        if not self.complete:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        note("replay", "graph")
        self._shared.replay(self)
        for recorded in self.calls:
            with unpatched():
                work, outputs = tree_map_only(_Address, _Address.tensor, recorded)
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                work.run(outputs)


def _remembered(tensor):
    """A host scalar is passed to its kernel by value. Any other tensor is an address."""
    by_value = tensor.dim() == 0 and place(tensor) in HOST and place(tensor) != "pinned"
    return tensor.detach().clone() if by_value else _Address(tensor)
