"""The unsupervised loss of GraphSAGE."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def unsupervised_loss(z: Tensor, z_positive: Tensor, z_negative: Tensor) -> Tensor:
    """Equation 1 of the paper, averaged over the pairs of a batch.

    ``J(u) = -log sigmoid(z_u . z_v) - sum over negatives n of log sigmoid(-z_u . z_n)``

    It stays finite, with a finite gradient, however large the products are. 16-bit inputs are
    computed in float32, under autocast too.

    Args:
        z: Embeddings of the nodes, ``[B, D]``, or ``[D]`` for one.
        z_positive: Embeddings of the nodes that occur with them, in the shape of ``z``.
        z_negative: ``[Q, D]`` negatives shared by all pairs (``[D]`` for one), or ``[B, Q, D]``
            to give each pair its own.

    Returns:
        A scalar.

    Example:
        >>> import torch
        >>> from pyg_sage_ext import unsupervised_loss
        >>> z, negative = torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0])
        >>> round(float(unsupervised_loss(z, z, negative)), 4)
        1.0064
    """
    if z.dim() not in (1, 2) or z.shape != z_positive.shape:
        raise ValueError(
            f"z and z_positive must both be [B, D], not {list(z.shape)} and "
            f"{list(z_positive.shape)}."
        )
    z, z_positive, z_negative = torch.atleast_2d(z, z_positive, z_negative)
    pairs, width = z.shape
    if z_negative.shape[:-2] not in ((), (pairs,)) or z_negative.size(-1) != width:
        raise ValueError(
            f"z_negative must be [Q, {width}] or [{pairs}, Q, {width}], "
            f"not {list(z_negative.shape)}."
        )
    dtype = torch.promote_types(z.dtype, torch.float32)
    with torch.autocast(z.device.type, enabled=False):
        z = z.to(dtype)
        positive = (z * z_positive.to(dtype)).sum(-1)
        negative = z.unsqueeze(1) @ z_negative.to(dtype).mT
        return -(logsigmoid(positive).sum() + logsigmoid(-negative).sum()) / max(pairs, 1)
