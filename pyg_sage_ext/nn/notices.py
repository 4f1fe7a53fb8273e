"""Warnings that a training loop would otherwise repeat at every step."""

import warnings
import weakref

import torch

_said: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def say_once(model: torch.nn.Module, message: str, stacklevel: int) -> None:
    """Warn, unless this was said of `model` before. `stacklevel` counts from the caller."""
    if message not in _said.setdefault(model, set()):
        _said[model].add(message)
        warnings.warn(message, stacklevel=stacklevel + 2)
