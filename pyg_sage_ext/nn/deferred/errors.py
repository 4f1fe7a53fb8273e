"""Naming the line of a user's model that is at fault."""

import inspect
import linecache
import os
from collections.abc import Iterator
from types import FrameType

import torch
import torch_geometric

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TRACER = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYG = os.path.dirname(torch_geometric.__file__) + os.sep


class UntraceableError(RuntimeError):
    pass


def frames() -> Iterator[FrameType]:
    """The calls from here out to the model's forward, without our own."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_traced_call":
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def is_called_by_us() -> bool:
    """Whether the torch function that the trace is handling was called by this package's code."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith((_TRACER, _TORCH)):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_OURS)


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith((_TORCH, _PYG))


def line() -> str:
    """The innermost line of the user's own or, in one of PyG's models, of PyG's."""
    outside = [frame for frame in frames() if not frame.f_code.co_filename.startswith(_TORCH)]
    for frame in [*filter(is_users, outside), *outside]:
        name, number = frame.f_code.co_filename, frame.f_lineno
        text = linecache.getline(name, number, frame.f_globals).strip()
        return f'File "{name}", line {number}' + (f": {text}" if text else "")
    return ""


def untraceable(what: str, where: str | None = None) -> UntraceableError:
    """`where` is the line at fault, if that is not the one being run."""
    where = line() if where is None else where
    return UntraceableError(
        f"to_minibatch cannot trace this model, because it {what}."
        + (f"\n  {where}\n" if where else " ")
        + "Give each layer its block from to_blocks(batch) instead, which works in any model."
    )
