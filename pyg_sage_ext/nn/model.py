"""The drop-in for PyG's GraphSAGE."""

import copy
from typing import Any, Final, Optional, Union

import torch
import torch.nn.functional as F
import torch_geometric.nn
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import Linear
from torch_geometric.typing import Adj, OptTensor

from . import batches
from .inference import BATCH_SIZE, infer, sees_whole_graph
from .layer import Activation, Channels, Layer
from .recipes import build_layer, check_choices, use_glorot
from .stages import is_direct, run_whole


class GraphSAGE(torch_geometric.nn.GraphSAGE):
    """PyG's ``GraphSAGE`` on fused layers, with a fast path for sampled batches.

    It takes PyG's arguments, whose further keywords go to each layer, and two of its own.

    Args:
        variant: ``"mean"`` (``SAGEConv``, which takes `aggr`), ``"gcn"``, ``"meanpool"``,
            ``"maxpool"`` or ``"lstm"``.
        recipe: ``"pyg"``; ``"paper"``, where every layer ends in the activation and an L2 norm;
            or ``"authors"``, the model behind the paper's Table 1, whose layers are all
            `hidden_channels` wide and are followed by one L2 norm and a linear ``classifier``.
    """

    supports_edge_weight: Final[bool] = True  # type: ignore[misc]
    supports_edge_attr: Final[bool] = False  # type: ignore[misc]
    supports_norm_batch: Final[bool]  # type: ignore[misc]

    def __init__(
        self,
        in_channels: Channels,
        hidden_channels: int,
        num_layers: int,
        out_channels: Optional[int] = None,
        dropout: float = 0.0,
        act: Activation = "relu",
        act_first: bool = False,
        act_kwargs: Optional[dict[str, Any]] = None,
        norm: Any = None,
        norm_kwargs: Optional[dict[str, Any]] = None,
        jk: Optional[str] = None,
        *,
        variant: str = "mean",
        recipe: str = "pyg",
        **kwargs: Any,
    ) -> None:
        check_choices(variant, recipe, kwargs)
        if recipe == "authors" and jk is not None:
            raise ValueError("recipe='authors' ends in its own classifier, so it takes no jk.")
        self.variant, self.recipe = variant, recipe
        last = None if recipe == "authors" else out_channels
        options = (dropout, act, act_first, act_kwargs, norm, norm_kwargs, jk)
        super().__init__(in_channels, hidden_channels, num_layers, last, *options, **kwargs)
        self.classifier: Optional[torch.nn.Module] = None
        self.act: Any
        if recipe == "paper":
            for conv in self.convs:
                conv._act = copy.deepcopy(self.act)
            self.act = None
        if recipe == "authors" and out_channels is not None:
            self.out_channels = out_channels
            self.classifier = Linear(hidden_channels, out_channels)
            use_glorot(self.classifier)

    def init_conv(self, in_channels: Channels, out_channels: int, **kwargs: Any) -> Layer:
        return build_layer(self.variant, self.recipe, in_channels, out_channels, kwargs)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.recipe != "pyg" and self.classifier is not None:
            self.classifier.reset_parameters()  # type: ignore[operator]

    def forward(
        self,
        x: Tensor,
        edge_index: Adj,
        edge_weight: OptTensor = None,
        edge_attr: OptTensor = None,
        batch: OptTensor = None,
        batch_size: Optional[int] = None,
        num_sampled_nodes_per_hop: Optional[list[int]] = None,
        num_sampled_edges_per_hop: Optional[list[int]] = None,
    ) -> Tensor:
        """As PyG's, except that `edge_weight` multiplies the messages. `edge_attr` is unused."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if num_sampled_nodes_per_hop is None and self._shares_adjacency(x, edge_index):
                adjacency = self.convs[0]._adjacency((x, x), edge_index, None, edge_weight)
                return run_whole(self, x, adjacency, batch, batch_size)

        # The same stages, spelled out for TorchScript and to_hetero.
        outs: list[Tensor] = []
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms)):  # noqa: B905
            if not torch.jit.is_scripting() and num_sampled_nodes_per_hop is not None:
                counts = (num_sampled_nodes_per_hop, num_sampled_edges_per_hop)
                x, edge_index, edge_weight = self._trim(index, *counts, x, edge_index, edge_weight)
            if edge_weight is None:
                x = conv(x, edge_index)
            else:
                x = conv(x, edge_index, edge_weight=edge_weight)
            if index < self.num_layers - 1 or self.jk_mode is not None:
                if self.act is not None and self.act_first:
                    x = self.act(x)
                if self.supports_norm_batch:  # noqa: SIM108
                    x = norm(x, batch, batch_size)
                else:
                    x = norm(x)
                if self.act is not None and not self.act_first:
                    x = self.act(x)
                x = self.dropout(x)
                if hasattr(self, "jk"):
                    outs.append(x)
        return self._head(x, outs)

    _forward = forward  # for forward_batch, which a subclass's forward may be calling

    def _shares_adjacency(self, x: Any, edge_index: Any) -> bool:
        """Whether one conversion of `edge_index` can serve all layers."""
        first = self.convs[0]
        return all(
            is_direct(conv, x) and (conv.flow, conv.fuse) == (first.flow, first.fuse)
            for conv in self.convs
        ) and first._follows((x, x), edge_index)

    def _head(self, x: Tensor, outs: list[Tensor]) -> Tensor:
        """What follows the last stage, whose output is `x`. `outs` is for jumping knowledge."""
        if hasattr(self, "jk"):
            x = self.jk(outs)
        if hasattr(self, "lin"):
            x = self.lin(x)
        return self._classified(self._embedding(x))

    def _embedding(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1) if self.recipe == "authors" else x

    def _classified(self, x: Tensor) -> Tensor:
        # With PyG's recipe, a `classifier` belongs to a subclass, which applies it itself.
        if self.classifier is not None:  # noqa: SIM102
            if self.recipe != "pyg":
                x = self.classifier(x)
        return x

    def forward_batch(self, batch: Data, x: Optional[Tensor] = None) -> Tensor:
        """The outputs of a sampled batch's seeds, computing only the rows that lead to them.

        ``batch.edge_weight`` is used if there is one. Dropout has its own masks, which follow
        ``torch.manual_seed``.

        Args:
            batch: From our or PyG's neighbour loaders, with one hop per layer. The seeds of a link
                batch are the nodes that its ``edge_label_index`` or triplets point to.
            x: For a batch without features, the whole graph's, which are read in place. They may
                be sparse, or stored in fewer bits than the model.
        """
        return batches.forward_batch(self, batch, x)

    def inference(
        self,
        loader: NeighborLoader,
        device: Union[str, torch.device, None] = None,
        embedding_device: Union[str, torch.device] = "cpu",
        progress_bar: bool = False,
        cache: bool = False,
        *,
        edge_weight: OptTensor = None,
    ) -> Tensor:
        """As PyG's: the outputs of the loader's nodes, computed layer by layer.

        With ``num_neighbors=[-1]`` the result is exact, and the loader's graph is read directly.
        The loader may then have `input_nodes`, and the graph an `edge_weight`, to be given here.
        """
        is_own = type(self).inference_per_layer is torch_geometric.nn.GraphSAGE.inference_per_layer
        if is_own and sees_whole_graph(loader):
            if self.training:
                raise AssertionError("inference needs evaluation mode. Call model.eval() first.")
            data, nodes = loader.data, loader.input_data.node
            return infer(
                self,
                data.x.to(embedding_device),
                data.edge_index.to(embedding_device),
                edge_weight=None if edge_weight is None else edge_weight.to(embedding_device),
                nodes=nodes.to(embedding_device),
                batch_size=loader.batch_size or BATCH_SIZE,
                progress_bar=progress_bar,
            )
        if edge_weight is not None:
            raise ValueError("edge_weight needs a plain loader with num_neighbors=[-1].")
        out = super().inference(loader, device, embedding_device, progress_bar, cache)
        if self.recipe == "pyg":
            return out
        with torch.no_grad():
            return self._classified(self._embedding(out.to(device))).to(embedding_device)
