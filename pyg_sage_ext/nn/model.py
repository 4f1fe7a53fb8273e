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

from pyg_sage_ext.nn import batches
from pyg_sage_ext.nn.calls import is_direct
from pyg_sage_ext.nn.fused import fused
from pyg_sage_ext.nn.inference import BATCH_SIZE, infer
from pyg_sage_ext.nn.layer import Activation, Channels, Layer
from pyg_sage_ext.nn.loaders import in_node_order, infer_with_edge_attr, sees_whole_graph
from pyg_sage_ext.nn.plans import WholeGraph
from pyg_sage_ext.nn.recipes import build_layer, check_choices, use_glorot
from pyg_sage_ext.nn.stages import Stack, Stage, TailModules, run
from pyg_sage_ext.ops.rows import Rows


class GraphSAGE(torch_geometric.nn.GraphSAGE):
    """PyG's ``GraphSAGE`` on fused layers, with a fast path for sampled batches.

    It takes PyG's arguments and state dicts, and three arguments of its own.

    Args:
        in_channels: The input width, or -1 to take it from the first input.
        hidden_channels: The width between the layers.
        num_layers: The number of layers.
        out_channels: The output width; by default `hidden_channels`.
        dropout: The probability of dropping an element between the layers.
        act: The activation between the layers, or its name.
        act_first: Apply the activation before the norm.
        act_kwargs: Arguments of the activation.
        norm: The norm between the layers, or its name.
        norm_kwargs: Arguments of the norm.
        jk: Jumping knowledge: ``"last"``, ``"cat"``, ``"max"`` or ``"lstm"``.
        variant: ``"mean"`` (``SAGEConv``, which takes `aggr`), ``"gcn"``, ``"meanpool"``,
            ``"maxpool"`` or ``"lstm"``.
        recipe: ``"pyg"``; ``"paper"``, where every layer ends in the activation and an L2 norm;
            or ``"authors"``, the model behind the paper's Table 1, whose layers are all
            `hidden_channels` wide and are followed by one L2 norm and a linear ``classifier``.
        edge_dim: The width of `edge_attr`, which every layer then reads, or -1 to take it from the
            first input.
        **kwargs: Arguments of each layer.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from pyg_sage_ext import GraphSAGE, NeighborLoader
        >>> data = Data(torch.randn(100, 16), torch.randint(100, (2, 500)))
        >>> model = GraphSAGE(16, 32, num_layers=2, out_channels=4, variant="maxpool")
        >>> model(data.x, data.edge_index).shape
        torch.Size([100, 4])
        >>> model.forward_batch(next(iter(NeighborLoader(data, [5, 5], batch_size=8)))).shape
        torch.Size([8, 4])
    """

    supports_edge_weight: Final[bool] = True  # type: ignore[misc]
    supports_edge_attr: Final[bool] = False  # type: ignore[misc]
    supports_norm_batch: Final[bool]  # type: ignore[misc]
    _sage_classifies: Final[bool]  # type: ignore[misc]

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
        edge_dim: Optional[int] = None,
        **kwargs: Any,
    ) -> None:
        check_choices(variant, recipe, kwargs)
        if recipe == "authors" and jk is not None:
            raise ValueError("recipe='authors' ends in its own classifier, so it takes no jk.")
        self._sage_variant, self._sage_recipe = variant, recipe
        self._sage_classifies = recipe != "pyg"
        if edge_dim is not None:
            self.supports_edge_attr, kwargs["edge_dim"] = True, edge_dim  # type: ignore[misc]
        last = None if recipe == "authors" else out_channels
        options = (dropout, act, act_first, act_kwargs, norm, norm_kwargs, jk)
        super().__init__(in_channels, hidden_channels, num_layers, last, *options, **kwargs)
        for name, value in ("variant", variant), ("recipe", recipe), ("classifier", None):
            if not hasattr(self, name):  # else a subclass has its own use for the name
                setattr(self, name, value)
        self.classifier: Any
        self.act: Any
        if recipe == "paper":
            for conv in self.convs:
                conv._sage_act = copy.deepcopy(self.act)
            self.act = None
        if recipe == "authors" and out_channels is not None:
            self.out_channels = out_channels
            self.classifier = Linear(hidden_channels, out_channels)
            use_glorot(self.classifier)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sage_recipe" not in state:  # pickled by version 0.1
            state |= {"_sage_variant": state["variant"], "_sage_recipe": state["recipe"]}
            state["_sage_classifies"] = state["recipe"] != "pyg"
        super().__setstate__(state)

    def init_conv(self, in_channels: Channels, out_channels: int, **kwargs: Any) -> Layer:
        return build_layer(self._sage_variant, self._sage_recipe, in_channels, out_channels, kwargs)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self._sage_classifies and self.classifier is not None:
            self.classifier.reset_parameters()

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
        """Compute every node's output, ``[nodes, out_channels]``.

        Args:
            x: The features, ``[nodes, in_channels]``, dense or sparse.
            edge_index: ``[2, edges]``, an ``EdgeIndex``, or a sparse matrix of targets by sources.
            edge_weight: ``[edges]``, a factor on each message. PyG's model ignores it.
            edge_attr: ``[edges, edge_dim]``. A model without `edge_dim` ignores it, as in PyG.
            batch: Each node's graph, for a norm that works on each graph alone.
            batch_size: The number of graphs in `batch`.
            num_sampled_nodes_per_hop: A sampled batch's ``num_sampled_nodes``, for PyG's trimming.
                `forward_batch` skips more rows.
            num_sampled_edges_per_hop: That batch's ``num_sampled_edges``.

        Example:
            >>> import torch
            >>> from pyg_sage_ext import GraphSAGE
            >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 500))
            >>> GraphSAGE(16, 32, num_layers=2)(x, edge_index, torch.rand(500)).shape
            torch.Size([100, 32])
        """
        if not torch.jit.is_scripting():  # noqa: SIM102
            if num_sampled_nodes_per_hop is None and _shares_edges(self.convs, x, edge_index):
                values = edge_weight, edge_attr if self.supports_edge_attr else None
                adjacency = fused(self.convs[0]).adjacency((x, x), edge_index, None, *values)
                plan = WholeGraph(adjacency, (batch, batch_size))
                return run(self._sage_stack(), {None: Rows(x)}, plan)[None]

        # The same stages, spelled out for TorchScript and to_hetero.
        outs: list[Tensor] = []
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms)):  # noqa: B905
            if not torch.jit.is_scripting() and num_sampled_nodes_per_hop is not None:
                counts = (num_sampled_nodes_per_hop, num_sampled_edges_per_hop)
                if self.supports_edge_attr:
                    edge_attr = self._trim(index, *counts, x, edge_index, edge_attr)[2]
                x, edge_index, edge_weight = self._trim(index, *counts, x, edge_index, edge_weight)
            if self.supports_edge_attr:
                if edge_weight is None:
                    x = conv(x, edge_index, edge_attr=edge_attr)
                else:
                    x = conv(x, edge_index, edge_weight=edge_weight, edge_attr=edge_attr)
            elif edge_weight is None:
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
        return self._sage_head(x, outs)

    def _sage_head(self, x: Tensor, outs: list[Tensor]) -> Tensor:
        """What follows the last stage, whose output is `x`. `outs` is for jumping knowledge."""
        if hasattr(self, "jk"):
            x = self.jk(outs)
        if hasattr(self, "lin"):
            x = self.lin(x)
        return self._sage_classified(self._sage_embedding(x))

    def _sage_embedding(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1) if self._sage_recipe == "authors" else x

    def _sage_classified(self, x: Tensor) -> Tensor:
        # With PyG's recipe, a `classifier` belongs to a subclass, which applies it itself.
        if self._sage_classifies:  # noqa: SIM102
            if self.classifier is not None:
                x = self.classifier(x)
        return x

    def _sage_stack(self) -> Stack:
        stages, shared = [], (self.act, self.dropout, self.act_first, self.supports_norm_batch)
        for index, (conv, norm) in enumerate(zip(self.convs, self.norms)):  # noqa: B905
            has_tail = index < self.num_layers - 1 or self.jk_mode is not None
            stages.append(
                Stage({None: conv}, {None: TailModules(norm, *shared)} if has_tail else {}, {})
            )
        return Stack(stages, self._sage_head, self._sage_embedding, "jk" in self._modules)

    def forward_batch(
        self, batch: Data, x: Optional[Tensor] = None, *, use_edge_weight: bool = True
    ) -> Tensor:
        """The outputs of a sampled batch's seeds, computing only the rows that lead to them.

        Dropout has its own masks, which follow ``torch.manual_seed``. A subclass's ``forward``
        and the model's hooks are run, unless the caller is that subclass's own ``forward`` or
        ``forward_batch``. Use `to_minibatch` for a heterogeneous batch, and inside
        ``DistributedDataParallel``.

        Args:
            batch: From our or PyG's neighbour loaders, with one hop per layer. The seeds of a link
                batch are its first nodes, up to the last that its links or triplets point to.
                A model with ``edge_dim`` reads ``batch.edge_attr``.
            x: For a batch without features, the whole graph's, which are read in place. They may
                be sparse, or stored in fewer bits than the model.
            use_edge_weight: Whether ``batch.edge_weight``, if there is one, scales the messages.
                Turn it off where the weights are only for sampling.

        Returns:
            ``[seeds, out_channels]``.

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from pyg_sage_ext import GraphSAGE, NeighborLoader
            >>> data = Data(torch.randn(100, 16), torch.randint(100, (2, 500)))
            >>> loader = NeighborLoader(data, [5, 5], batch_size=8, fetch_features=False)
            >>> GraphSAGE(16, 32, num_layers=2).forward_batch(next(iter(loader)), data.x).shape
            torch.Size([8, 32])
        """
        return batches.forward_batch(self, GraphSAGE, batch, x, use_edge_weight)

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
        """Compute the outputs of a loader's nodes layer by layer, in evaluation mode.

        With ``num_neighbors=[-1]`` the result is exact, and the loader's graph is read without
        sampling. Memory then holds one layer's input and output, and a row per source for a layer
        that transforms its sources first (a pool, the LSTM, or a mean that narrows). A norm that
        takes statistics of the whole graph is refused. Any other loader is run as PyG runs it.
        A model with ``edge_dim`` reads the ``edge_attr`` of the loader's graph.

        Args:
            loader: A ``NeighborLoader`` of one hop. If exact, it may have ``input_nodes``.
            device: Where PyG's way of running a loader computes. Exact inference computes on the
                model's device.
            embedding_device: Where the layers' outputs are kept.
            progress_bar: Show the progress.
            cache: Keep the sampled batches for the later layers. Exact inference needs none.
            edge_weight: ``[edges]``, a factor on each message of the whole graph. Only if exact.

        Returns:
            ``[nodes, out_channels]``, in the order of ``input_nodes``.

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from pyg_sage_ext import GraphSAGE, NeighborLoader
            >>> data = Data(torch.randn(100, 16), torch.randint(100, (2, 500)))
            >>> model = GraphSAGE(16, 32, num_layers=2).eval()
            >>> out = model.inference(NeighborLoader(data, [-1], input_nodes=torch.tensor([7, 3])))
            >>> torch.allclose(out, model(data.x, data.edge_index)[[7, 3]], atol=1e-5)
            True
        """
        graph = getattr(loader, "data", None)
        if isinstance(graph, Data) and graph.x is None and loader.transform is None:
            raise ValueError("The loader's graph has no features (x), which inference reads.")
        is_own = type(self).inference_per_layer is torch_geometric.nn.GraphSAGE.inference_per_layer
        if is_own and sees_whole_graph(loader):
            if self.training:
                raise AssertionError("inference needs evaluation mode. Call model.eval() first.")
            data, nodes = loader.data, loader.input_data.node
            edge_attr = data.edge_attr if self.supports_edge_attr else None
            return infer(
                self,
                data.x.to(embedding_device),
                data.edge_index.to(embedding_device),
                edge_weight=None if edge_weight is None else edge_weight.to(embedding_device),
                edge_attr=None if edge_attr is None else edge_attr.to(embedding_device),
                nodes=nodes.to(embedding_device),
                batch_size=loader.batch_size or BATCH_SIZE,
                progress_bar=progress_bar,
            )
        if edge_weight is not None:
            raise ValueError("edge_weight needs a plain loader with num_neighbors=[-1].")
        in_order, nodes = in_node_order(loader)
        options = (in_order, device, embedding_device, progress_bar, cache)
        if self.supports_edge_attr:
            out = infer_with_edge_attr(self, *options)
        else:
            out = super().inference(*options)
        out = out if nodes is None else out[nodes.to(out.device)]
        if not self._sage_classifies:
            return out
        with torch.no_grad():
            return self._sage_classified(self._sage_embedding(out.to(device))).to(embedding_device)


def _shares_edges(convs: Any, x: Any, edge_index: Any) -> bool:
    """Whether one conversion of `edge_index` can serve all layers."""
    first = convs[0]
    return all(
        is_direct(conv, x) and (conv.flow, conv.fuse) == (first.flow, first.fuse) for conv in convs
    ) and fused(first).follows((x, x), edge_index)
