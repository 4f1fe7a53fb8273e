"""Switching an existing model to the fused layers."""

from typing import Any, TypeVar

import torch
import torch_geometric.nn

from pyg_sage_ext.nn.internals import change_class
from pyg_sage_ext.nn.layer import set_options
from pyg_sage_ext.nn.sage_conv import SAGEConv

Model = TypeVar("Model", bound=torch.nn.Module)


def accelerate(model: Model) -> Model:
    """Turn each layer of exactly PyG's ``SAGEConv`` type into ours, in place; return `model`.

    Each stays the same object, so parameters, ties, hooks and an optimiser remain valid.

    Args:
        model: Any module. Subclasses of ``SAGEConv`` in it are left alone.

    Example:
        >>> import torch_geometric.nn
        >>> from pyg_sage_ext import SAGEConv, accelerate
        >>> model = accelerate(torch_geometric.nn.GraphSAGE(16, 32, num_layers=2))
        >>> type(model.convs[0]) is SAGEConv
        True
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}.")
    layers: list[Any] = [m for m in model.modules() if type(m) is torch_geometric.nn.SAGEConv]
    for layer in layers:
        change_class(layer, SAGEConv)
        set_options(layer, None)
    return model
