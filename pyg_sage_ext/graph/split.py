"""Which nodes train, which choose the epoch, and which give the final score."""

import warnings
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Store
from pyg_sage_ext.graph.randomness import shuffled, subkey

_MASKS = ("train_mask", "val_mask", "test_mask")


@dataclass(frozen=True)
class Split:
    """Positions of the labelled nodes of each part, and a mask of all validation and test nodes."""

    train: Tensor
    val: Tensor
    test: Tensor
    held_out: Tensor


def make_split(store: Store, labelled: Tensor, seed: int, validates: bool) -> Split:
    """The split in `store`'s masks, or else a seeded 60/20/20 one of the `labelled` nodes.

    If the run `validates` and the masks have no validation set, the training nodes give one.
    """
    given = {name: _mask(name, store[name], len(labelled)) for name in _MASKS if name in store}
    for first, second in combinations(given, 2):
        if len(both := (given[first] & given[second]).nonzero()):
            raise ValueError(
                f"Node {int(both[0])} is in both {first} and {second}, which would inflate the "
                "score. Put each node in one of them at most."
            )
    key = subkey(seed, "split")
    val, test = (given.get(name, torch.zeros_like(labelled)).clone() for name in _MASKS[1:])
    train = given.get("train_mask", ~(val | test)) & labelled
    if not given:
        nodes = shuffled(_positions(train), key)
        fifth = len(nodes) // 5
        val[nodes[:fifth]] = True
        test[nodes[fifth : 2 * fifth]] = True
    elif "val_mask" not in given and validates:
        nodes = shuffled(_positions(train), key)
        val[nodes[: len(nodes) // 5]] = True
    return _split(train, val, test, labelled)


def split_in_order(order: Tensor, labelled: Tensor, name: str) -> Split:
    """The earliest 60% of the `labelled` nodes train, and the latest 20% are the test. Nodes with
    the same value in `order` stay together, and those with NaN are in no part."""
    if unordered := int((labelled & order.isnan()).sum()):
        warnings.warn(
            f"{name!r} is empty for {unordered:,} of the labelled nodes, which `split_by` "
            "therefore leaves out of training and of the scores.",
            stacklevel=2,
        )
    values, counts = order[labelled & ~order.isnan()].unique(return_counts=True)
    if len(values) < 3:
        raise ValueError(
            f"`split_by` needs three different values among the labelled nodes, one for each part, "
            f"but {name!r} has {len(values)}. Choose another column."
        )
    before = (counts.cumsum(0) - counts) / counts.sum()
    first_val = 1 + int((before[1:-1] - 0.6).abs().argmin())
    first_test = first_val + 1 + int((before[first_val + 1 :] - 0.8).abs().argmin())
    test = order >= values[first_test]
    return _split(order < values[first_val], (order >= values[first_val]) & ~test, test, labelled)


def _split(train: Tensor, val: Tensor, test: Tensor, labelled: Tensor) -> Split:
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
