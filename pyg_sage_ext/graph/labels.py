"""A graph's `y`, checked: classes to tell apart, or amounts to estimate."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import AnyData, Graph, Store, store_of
from pyg_sage_ext.graph.schema import names_of
from pyg_sage_ext.ops.blocks import NodeType

MAX_CLASSES = 100_000
_MAX_AMOUNT = 1e100  # The squares of larger ones could overflow.


@dataclass(frozen=True)
class Labels:
    """Classes are int64 [N], or int8 [N, C] of 0 and 1 if multi-label, and -1 is missing. Amounts
    are float64 [N, T], and NaN is missing. There is a name for each class or kind of amount."""

    y: Tensor
    names: list[Any]

    def known(self) -> Tensor:
        """Mask of the nodes that have a label."""
        cells = ~self.y.isnan() if self.y.is_floating_point() else self.y >= 0
        return cells.any(1) if cells.dim() == 2 else cells


def labelled_types(data: AnyData, graph: Graph) -> list[NodeType]:
    """The one node type that has `y`, if any has."""
    found = [k for k in graph.num_nodes if getattr(store_of(data, k), "y", None) is not None]
    if len(found) > 1:
        raise ValueError(
            f"Both {found[0]!r} and {found[1]!r} have labels (y), but a model predicts one node "
            "type. Keep the labels of one."
        )
    return found


def read_classes(store: Store, num_nodes: int) -> Labels:
    y, names = _checked(store.y, num_nodes), getattr(store, "class_names", None)
    if "target_names" in store:
        raise ValueError("The labels are amounts, not classes. Give `task='regression'`.")
    if y.dim() == 2 and y.size(1) == 1 and (names is None or len(names) != 1):
        y = y[:, 0]  # The form of the OGB data sets.
    y = torch.where(y.isnan(), -1, y) if y.is_floating_point() else y.long()

    if y.dim() == 2:
        _check_range(y, 2, "multi-label targets are 0 or 1")
        if names is not None and len(names) != y.size(1):
            raise ValueError(f"y has {y.size(1)} columns, but class_names has {len(names)} names.")
        y, count = y.to(torch.int8), y.size(1)
    else:
        limit = MAX_CLASSES if names is None else len(names)
        _check_range(y, limit, f"classes are whole numbers from 0 to {limit - 1}")
        y, count = y.long(), int(y.max()) + 1
    return Labels(y, list(range(count)) if names is None else [str(name) for name in names])


def read_amounts(store: Store, num_nodes: int) -> Labels:
    """Labels that were read as classes give the numbers that their names spell."""
    y = _checked(store.y, num_nodes)
    if "class_names" in store:
        classes = read_classes(store, num_nodes)
        numbers = _as_numbers(classes.names) if classes.y.dim() == 1 else None
        if numbers is None:
            raise ValueError(
                f"A regression needs numbers, but the labels are classes such as "
                f"{classes.names[-1]!r}. Give `task='classification'`, or another label column."
            )
        y = torch.where(classes.y >= 0, numbers[classes.y], torch.nan)
    y = y.double().reshape(num_nodes, -1)
    if len(bad := (y.abs() > _MAX_AMOUNT).nonzero()):
        node, column = bad[0].tolist()
        name = f"Node {store.node_ids[node]!r}" if "node_ids" in store else f"y[{node}]"
        raise ValueError(
            f"{name} has the amount {float(y[node, column]):g}, but the limit is "
            f"{_MAX_AMOUNT:g} either way. Mark a missing target with NaN or an empty cell."
        )
    return Labels(y, names_of(store, "target_names", y.size(1)) or list(range(y.size(1))))


def _as_numbers(names: list[Any]) -> Tensor | None:
    """The numbers that `names` spell, if all do."""
    try:
        return torch.tensor([float(name) for name in names], dtype=torch.float64)
    except ValueError:
        return None


def _checked(y: Any, num_nodes: int) -> Tensor:
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a tensor, not {type(y).__name__}.")
    if y.dim() not in (1, 2) or len(y) != num_nodes or y.numel() == 0:
        raise ValueError(
            f"y has shape {list(y.shape)}, but must be [{num_nodes}], or [{num_nodes}, columns] "
            "for several targets. Mark a missing class with -1, and a missing amount with NaN."
        )
    return y.detach().cpu()


def _check_range(y: Tensor, limit: int, rule: str) -> None:
    bad = (y < -1) | (y >= limit) | (y % 1 != 0)
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(
            f"y{where} is {y[tuple(where)].item()}, but {rule}. Mark missing labels with -1. "
            "To estimate amounts, give `task='regression'`."
        )
