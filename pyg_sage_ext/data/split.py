"""Which nodes train, which choose the epoch, and which give the final score."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.randomness import shuffled, subkey
from pyg_sage_ext.train.settings import Settings

_MASKS = ("train_mask", "val_mask", "test_mask")


@dataclass(frozen=True)
class Split:
    """Positions of the labelled nodes of each part, and a mask of all validation and test nodes."""

    train: Tensor
    val: Tensor
    test: Tensor
    held_out: Tensor


def make_split(data: Data, labelled: Tensor, settings: Settings) -> Split:
    """The split in `data`'s masks, or else a seeded 60/20/20 one of the `labelled` nodes."""
    given = {name: _mask(name, data[name], len(labelled)) for name in _MASKS if name in data}
    for first, second in combinations(given, 2):
        if len(both := (given[first] & given[second]).nonzero()):
            raise ValueError(
                f"Node {int(both[0])} is in both {first} and {second}, which would inflate the "
                "score. Put each node in one of them at most."
            )
    key = subkey(settings.seed, "split")
    val, test = (given.get(name, torch.zeros_like(labelled)).clone() for name in _MASKS[1:])
    train = given.get("train_mask", ~(val | test)) & labelled
    if not given:
        nodes = shuffled(_positions(train), key)
        fifth = len(nodes) // 5
        val[nodes[:fifth]] = True
        test[nodes[fifth : 2 * fifth]] = True
    elif "val_mask" not in given and settings.patience and not settings.unsupervised:
        nodes = shuffled(_positions(train), key)
        val[nodes[: len(nodes) // 5]] = True
    held_out = val | test
    parts = (_positions(mask & labelled) for mask in (train & ~held_out, val, test))
    return Split(*parts, held_out=held_out)  # type: ignore[misc]


def _positions(mask: Tensor) -> Tensor:
    return mask.nonzero().view(-1)


def _mask(name: str, mask: Tensor, num_nodes: int) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a boolean tensor, not {kind}.")
    if mask.shape != (num_nodes,):
        raise ValueError(
            f"{name} has shape {list(mask.shape)}, but must be [{num_nodes}]. "
            "If it holds several splits, keep one column."
        )
    return mask.cpu()
