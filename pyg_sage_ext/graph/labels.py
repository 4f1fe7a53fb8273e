"""The targets of examples, checked: classes to tell apart, or amounts to estimate."""

from dataclasses import replace

import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import NodeTable

MAX_CLASSES = 100_000
_MAX_AMOUNT = 1e100  # The squares of larger ones could overflow.
# So many classes, with so few nodes in each, may just as well be amounts.
_MANY_CLASSES, _FEW_NODES = 50, 20


def as_classes(examples: Examples) -> Examples:
    """With a target of int64 [K], or of int8 [K, classes] if multi-label."""
    y, names = examples.target, examples.class_names
    assert y is not None
    if examples.target_names is not None:
        raise ValueError("The labels are amounts, not classes. Give `task='regression'`.")
    if y.dim() == 2 and names is not None and 1 != y.size(1) != len(names):
        raise ValueError(f"y has {y.size(1)} columns, but class_names has {len(names)} names.")
    if y.is_sparse_csr:
        if not torch.isin(y.values(), torch.tensor([-1, 0, 1])).all():
            raise ValueError("A sparse y holds 1 for each label, or -1 in a row without labels.")
        return replace(examples, target=y.to(torch.int8))
    if y.dim() == 2 and y.size(1) == 1 and (names is None or len(names) != 1):
        y = y[:, 0]  # The form of the OGB data sets.
    y = torch.where(y.isnan(), -1, y) if y.is_floating_point() else y.long()
    if y.dim() == 1:
        limit = MAX_CLASSES if names is None else len(names)
        _check_range(y, limit, f"classes are whole numbers from 0 to {limit - 1}")
        return replace(examples, target=y.long())
    _check_range(y, 2, "multi-label targets are 0 or 1")
    return replace(examples, target=y.to(torch.int8))


def as_amounts(examples: Examples, nodes: NodeTable) -> Examples:
    """With a target of float64 [K, targets]. Classes give the numbers that their names spell."""
    y, names = examples.target, examples.target_names
    assert y is not None
    if examples.class_names is not None:
        y = _spelt_numbers(as_classes(examples))
    y = y.to_dense().double().reshape(len(y), y.shape[1:].numel())
    if len(bad := (y.abs() > _MAX_AMOUNT).nonzero()):
        row, column = bad[0].tolist()
        who = nodes.called(int(examples.nodes[row])) if examples.nodes.dim() == 1 else "An edge"
        raise ValueError(
            f"{who} has the amount {float(y[row, column]):g}, "
            f"but the limit is {_MAX_AMOUNT:g} either way. Mark a missing target with NaN or an "
            "empty cell."
        )
    if names is not None and not len(names) == len(set(names)) == y.size(1):
        raise ValueError(f"target_names must hold {y.size(1)} distinct names, but is {names}.")
    return replace(examples, target=y, class_names=None)


def usual_task(examples: Examples | None) -> str:
    """The task that the labels call for, if the user has named none."""
    if examples is None or examples.target is None or examples.class_names is not None:
        return "classification"
    if examples.target_names is not None:
        return "regression"
    classes = as_classes(examples)
    assert classes.target is not None
    if classes.target.dim() == 2:
        return "classification"
    known = classes.target[classes.known()]
    if (count := len(known.unique())) > max(_MANY_CLASSES, len(known) / _FEW_NODES):
        raise ValueError(
            f"The labels are {count:,} different whole numbers on {len(known):,} nodes, so they "
            "may be amounts or classes. Give `task='regression'` or `task='classification'`."
        )
    return "classification"


def _spelt_numbers(classes: Examples) -> Tensor:
    y, names = classes.target, classes.class_names
    assert y is not None and names is not None
    try:
        numbers = torch.tensor([float(name) for name in names], dtype=torch.float64)
    except ValueError:
        numbers = None
    if numbers is None or y.dim() == 2:
        raise ValueError(
            f"A regression needs numbers, but the labels are classes such as {names[-1]!r}. Give "
            "`task='classification'`, or give `task='regression'` to read_graph too."
        )
    return torch.where(y >= 0, numbers[y], torch.nan)


def _check_range(y: Tensor, limit: int, rule: str) -> None:
    bad = (y < -1) | (y >= limit) | (y % 1 != 0)
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(
            f"y{where} is {y[tuple(where)].item()}, but {rule}. Mark missing labels with -1. "
            "To estimate amounts, give `task='regression'`."
        )
