"""PyG's attention layers on a block. Their scores are the weights of a sum on the kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from pyg_sage_ext.nn.stock import Linear, Stock
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.dense import dense
from pyg_sage_ext.ops.loops import FILLS, loop_features, with_loops
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.per_edge import Heads, PerEdge, scores
from pyg_sage_ext.ops.rows import Rows


class _Attention(Stock):
    is_symmetric, projects_sources = False, True

    def __init__(self, conv: Any) -> None:
        super().__init__(conv)
        self.dropout = conv.dropout if conv.training else 0.0

    def is_known(self) -> bool:
        return super().is_known() and self.reduce == "sum"

    def has(self, name: str) -> bool:
        return self.modules.get(name) is not None

    def heads(self, name: str, x: Tensor, block: Block) -> Heads:
        return Heads(x, *self.linear(name, x), self.conv.heads, block)

    def edge_heads(self, block: Block, per_edge: PerEdge) -> Heads | None:
        if self.edge_values is None:
            return None
        features = block.picked(self.edge_values)
        linear = self.linear("lin_edge", features)
        return Heads(features, *linear, self.conv.heads, per_edge.into_targets)

    def projected(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.linear(name, x)
        return dense([(x, weight)], bias)

    def attention(self, per_edge: PerEdge, logits: Tensor) -> Tensor:
        return F.dropout(per_edge.softmax(logits), self.dropout, self.dropout > 0)

    def joined(self, out: Tensor) -> Tensor:
        return out.flatten(1) if self.conv.concat else out.mean(1)


class _Looped(_Attention):
    """What ``GATConv`` and ``GATv2Conv`` share."""

    def takes(self, values: Tensor | None, sizes: tuple[int, int], has_targets: bool) -> bool:
        conv = self.conv
        if not has_targets or (conv.add_self_loops and sizes[1] > sizes[0]):
            return False
        if values is None:
            return True
        fill = conv.fill_value
        fills = fill in FILLS if isinstance(fill, str) else fill is not None
        is_plain = values.dim() in (1, 2) and values.is_floating_point()
        return is_plain and self.has("lin_edge") and (fills or not conv.add_self_loops)

    def changes_edges(self) -> tuple[Any, ...] | None:
        return () if self.conv.add_self_loops else None

    def edges(self, whole: Block, values: Tensor | None) -> Block:
        return with_loops(whole) if self.conv.add_self_loops else whole

    def prepare(self, whole: Block, values: Tensor | None) -> None:
        if values is not None:
            values = values.unsqueeze(1) if values.dim() == 1 else values
            if self.conv.add_self_loops:
                values = torch.cat([values, loop_features(whole, values, self.conv.fill_value)])
        self.edge_values = values

    def finished(self, out: Tensor, own: Tensor) -> Pending:
        """Under autocast, PyG's attention vectors widen the result to their own dtype."""
        out, dtype = self.joined(out), next(self.conv.parameters()).dtype
        terms = [(own, self.linear("res", own)[0])] if self.has("res") else []
        result = Pending(terms, self.conv.bias, out)
        return result if out.dtype == dtype else Pending.of(result.value().to(dtype))

    def _without_edges(self, name: str) -> Linear | None:
        """A target's loop, if it has one, gets all the attention."""
        conv, (weight, bias) = self.conv, (self.modules[name].weight, self.modules[name].bias)
        if self.dropout or not conv.add_self_loops:
            return None
        if not conv.concat:
            weight = weight.unflatten(0, (conv.heads, -1)).mean(0)
            bias = None if bias is None else bias.view(conv.heads, -1).mean(0)
        weight = weight + conv.res.weight if self.has("res") else weight
        return weight, conv.bias if bias is None else bias + (0 if conv.bias is None else conv.bias)

    def _has_no_bias(self, *names: str) -> bool:
        return all(self.modules[name].bias is None for name in names if self.has(name))


class GATConv(_Looped, of=pyg.GATConv):
    linears = ("lin", "lin_src", "lin_dst", "lin_edge", "res")

    def is_known(self) -> bool:
        return super().is_known() and self._has_no_bias(*self.linears)

    def takes(self, values: Tensor | None, sizes: tuple[int, int], has_targets: bool) -> bool:
        return super().takes(values if self.has("lin_edge") else None, sizes, has_targets)

    def prepare(self, whole: Block, values: Tensor | None) -> None:
        # Without an edge, PyG returns before it reads the features.
        is_read = self.has("lin_edge") and (whole.num_edges or self.conv.add_self_loops)
        super().prepare(whole, values if is_read else None)

    def on_block(self, source: Rows, target: Rows | None, block: Block, alone: bool) -> Pending:
        assert target is not None
        conv, per_edge = self.conv, PerEdge(block)
        x, own = self.read(source, block.num_sources), self.read(target, block.num_targets)
        if self.has("res"):
            self.linear("res", own)  # lazy weights are drawn in PyG's order
        sources = self.heads("lin" if self.has("lin") else "lin_src", x, block)
        weight, _ = self.linear("lin" if self.has("lin") else "lin_dst", own)
        logits = sources.scores(conv.att_src)
        logits = logits + per_edge.of_targets(scores(own, weight, conv.att_dst))
        if (edges := self.edge_heads(block, per_edge)) is not None:
            logits = logits + scores(edges.x, edges.weight, conv.att_edge)
        attention = self.attention(per_edge, F.leaky_relu(logits, conv.negative_slope))
        return self.finished(sources.sums(attention), own)

    def without_edges(self) -> Linear | None:
        return self._without_edges("lin" if self.has("lin") else "lin_src")


class GATv2Conv(_Looped, of=pyg.GATv2Conv):
    """Its scores are not linear in the sources, so it needs a row for each of a block's edges."""

    linears = ("lin_l", "lin_r", "lin_edge", "res")

    def is_known(self) -> bool:
        conv = self.conv
        is_shared = conv.lin_r is conv.lin_l or not conv.share_weights
        return super().is_known() and is_shared and self._has_no_bias("res")

    def on_block(self, source: Rows, target: Rows | None, block: Block, alone: bool) -> Pending:
        assert target is not None
        conv, per_edge = self.conv, PerEdge(block)
        x, own = self.read(source, block.num_sources), self.read(target, block.num_targets)
        if self.has("res"):
            self.linear("res", own)
        sources = self.heads("lin_l", x, block)
        both = sources.of_edges().add_(per_edge.of_targets(self.projected("lin_r", own)))
        if (edges := self.edge_heads(block, per_edge)) is not None:
            both = dense([(edges.x, edges.weight)], edges.bias, both)
        both = F.leaky_relu(both, conv.negative_slope, inplace=conv.negative_slope > 0)
        logits = dense([(both, torch.block_diag(*conv.att[0]))])
        return self.finished(sources.sums(self.attention(per_edge, logits)), own)

    def without_edges(self) -> Linear | None:
        return self._without_edges("lin_l")


class TransformerConv(_Attention, of=pyg.TransformerConv):
    linears = ("lin_query", "lin_key", "lin_value", "lin_edge", "lin_skip", "lin_beta")

    def takes(self, values: Tensor | None, sizes: tuple[int, int], has_targets: bool) -> bool:
        if values is None:
            return has_targets and not self.has("lin_edge")
        return has_targets and self.has("lin_edge") and values.dim() == 2

    def on_block(self, source: Rows, target: Rows | None, block: Block, alone: bool) -> Pending:
        assert target is not None
        conv, per_edge = self.conv, PerEdge(block)
        x, own = self.read(source, block.num_sources), self.read(target, block.num_targets)
        query = self.projected("lin_query", own).unflatten(1, (conv.heads, conv.out_channels))
        keys, values = self.heads("lin_key", x, block), self.heads("lin_value", x, block)
        edges, logits = self.edge_heads(block, per_edge), keys.dots(query)
        logits = logits if edges is None else logits + edges.dots(query)
        attention = self.attention(per_edge, logits / math.sqrt(conv.out_channels))
        out = values.sums(attention)
        out = self.joined(out if edges is None else out + edges.sums(attention))
        if not conv.root_weight:
            return Pending([], None, out)
        if not self.has("lin_beta"):
            weight, bias = self.linear("lin_skip", own)
            return Pending([(own, weight)], bias, out)
        skip = self.projected("lin_skip", own)
        gate = self.projected("lin_beta", torch.cat([out, skip, out - skip], dim=1)).sigmoid()
        return Pending([], None, gate * skip + (1 - gate) * out)

    def without_edges(self) -> Linear | None:
        if not self.conv.root_weight or self.has("lin_beta"):
            return None
        return self.modules["lin_skip"].weight, self.modules["lin_skip"].bias
