"""Copies from the host to a GPU that do not make the host wait."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)`` for a small dense tensor, queued behind the stream's earlier work."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A copy from memory that is not pinned may wait for all of that work.
    return tensor.pin_memory().to(device, non_blocking=True)


def key_tensor(keys: list[int]) -> Tensor:
    """The 64 bits of each key as an int64 on the host, which is how a kernel reads a key."""
    return torch.tensor([(key + 2**63) % 2**64 - 2**63 for key in keys], device="cpu").long()
