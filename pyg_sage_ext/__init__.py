"""Fast, repeatable GraphSAGE for PyTorch Geometric.

The names in ``__all__`` are the whole public interface. Every subpackage is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyg_sage_ext.model.migrations.modules import register_moved_modules

if TYPE_CHECKING:
    from pyg_sage_ext.io.read import read_graph
    from pyg_sage_ext.loader.link_neighbor_loader import LinkNeighborLoader
    from pyg_sage_ext.loader.neighbor_loader import NeighborLoader
    from pyg_sage_ext.loader.neighbor_sampler import NeighborSampler
    from pyg_sage_ext.model.trained import TrainedModel
    from pyg_sage_ext.nn.accelerate import accelerate
    from pyg_sage_ext.nn.deferred.module import to_minibatch
    from pyg_sage_ext.nn.gcn_conv import GCNSAGEConv
    from pyg_sage_ext.nn.loss import unsupervised_loss
    from pyg_sage_ext.nn.lstm_conv import LSTMSAGEConv
    from pyg_sage_ext.nn.model import GraphSAGE
    from pyg_sage_ext.nn.pool_conv import MaxPoolSAGEConv, MeanPoolSAGEConv
    from pyg_sage_ext.nn.sage_conv import SAGEConv
    from pyg_sage_ext.ops.aggregate import aggregate
    from pyg_sage_ext.ops.backend import use_backend
    from pyg_sage_ext.ops.batches import to_blocks
    from pyg_sage_ext.train.fit import fit

__version__ = "0.2.0"

__all__ = [
    "GCNSAGEConv",
    "GraphSAGE",
    "LSTMSAGEConv",
    "LinkNeighborLoader",
    "MaxPoolSAGEConv",
    "MeanPoolSAGEConv",
    "NeighborLoader",
    "NeighborSampler",
    "SAGEConv",
    "TrainedModel",
    "accelerate",
    "aggregate",
    "fit",
    "read_graph",
    "to_blocks",
    "to_minibatch",
    "unsupervised_loss",
    "use_backend",
]

# Names load on first use, so `pyg-sage --help` needs no torch and a layer no file reader.
_HOMES = {
    "GCNSAGEConv": "nn.gcn_conv",
    "GraphSAGE": "nn.model",
    "LSTMSAGEConv": "nn.lstm_conv",
    "LinkNeighborLoader": "loader.link_neighbor_loader",
    "MaxPoolSAGEConv": "nn.pool_conv",
    "MeanPoolSAGEConv": "nn.pool_conv",
    "NeighborLoader": "loader.neighbor_loader",
    "NeighborSampler": "loader.neighbor_sampler",
    "SAGEConv": "nn.sage_conv",
    "TrainedModel": "model.trained",
    "accelerate": "nn.accelerate",
    "aggregate": "ops.aggregate",
    "fit": "train.fit",
    "read_graph": "io.read",
    "to_blocks": "ops.batches",
    "to_minibatch": "nn.deferred.module",
    "unsupervised_loss": "nn.loss",
    "use_backend": "ops.backend",
}

register_moved_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
