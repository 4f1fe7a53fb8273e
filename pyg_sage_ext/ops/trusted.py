"""What our device sampler knows of the tensors that it hands to a user, for as long as they stay
as they were. Checking them again would make the host wait for the device.

A tensor's identity and version do not show a write through ``.data`` or by a foreign kernel. So a
fact may stand in for a check only where it has memory of its own: after such a write the layers
would read the batch as it was drawn, and never out of bounds. A copy of a tensor has no fact.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_facts = WeakIdKeyDictionary()


def trust(tensor: Any, fact: object) -> None:
    """Remember `fact`, which must not refer to `tensor`, until `tensor` changes or is freed."""
    if type(tensor) is Tensor and not tensor.is_inference():  # which keeps no version
        _facts[tensor] = tensor._version, fact


def trusted(tensor: Any) -> Any:
    """The fact about `tensor`, or None."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor not in _facts:
        return None
    version, fact = _facts[tensor]
    return fact if version == tensor._version else None
